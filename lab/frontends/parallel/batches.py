"""Which rows of the whole batch each rank had in each pass, going by the model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lab.frontends.parallel.splits import Grouping, Part
from lab.frontends.parallel.step import Step

Pass = tuple[int, int]  # a rank, and one of its micro-batches


@dataclass(frozen=True)
class Batches:
    """Passes with the same rows are ranks that share a model."""

    rows: dict[Pass, tuple[int, ...]]
    size: int

    @classmethod
    def of(cls, step: Step, inputs: Sequence[Tensor]) -> Batches | None:
        """None unless every pass was given whole rows of the inputs."""
        rows, size = dict[Pass, tuple[int, ...]](), 0
        given: dict[bytes, tuple[int, ...]] = {}
        for rank in step.ranks:
            for index in range(len(rank.manifest.passes)):
                fits = _fits(list(rank.of_kind("input", index).values()), inputs)
                if fits is None or not fits.any(1).all():
                    return None
                content, size = fits.numpy().tobytes(), fits.shape[1]
                if content not in given:
                    taken = {row for each in given.values() for row in each}
                    given[content] = _assigned(fits, taken)
                rows[rank.number, index] = given[content]
        return cls(rows, size) if rows else None

    @property
    def unseen(self) -> list[int]:
        """Rows that no pass had."""
        seen = {row for rows in self.rows.values() for row in rows}
        return [row for row in range(self.size) if row not in seen]

    @property
    def shares(self) -> int:
        """How many different parts of the batch there are."""
        return len(set(self.rows.values()))

    @property
    def is_partition(self) -> bool:
        return not self.unseen and sum(map(len, set(self.rows.values()))) == self.size

    def grouping(self, parts: Sequence[Part]) -> Grouping | None:
        """None if the parts do not cover the batch once."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, part in enumerate(parts):
            groups.setdefault(self.rows[part.rank, part.micro_batch], []).append(index)
        order = tuple(row for rows in groups for row in rows)
        if sorted(order) != list(range(self.size)):
            return None
        return Grouping(tuple(map(tuple, groups.values())), order)


def _fits(recorded: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor | None:
    """True where a row of the pass equals a row of the batch, in each input that both have."""
    fits = None
    for part in recorded:
        for whole in inputs:
            is_alike = whole.is_floating_point() == part.is_floating_point()
            if not (is_alike and whole.ndim and whole.shape[1:] == part.shape[1:]):
                continue
            narrow = min(part.dtype, whole.dtype, key=lambda dtype: dtype.itemsize)
            rows = whole.detach().cpu().to(narrow).reshape(len(whole), -1)
            equal = torch.stack([(rows == row.flatten()).all(1) for row in part.to(narrow)])
            if equal.any(1).all() and (fits is None or fits.shape == equal.shape):
                fits = equal if fits is None else fits & equal
                break
    return fits


def _assigned(fits: Tensor, taken: set[int]) -> tuple[int, ...]:
    """Equal rows of the batch are given out in turn."""
    rows: list[int] = []
    for equal in fits:
        options = equal.nonzero().flatten().tolist()
        rows.append(next((r for r in options if r not in taken and r not in rows), options[0]))
    return tuple(rows)
