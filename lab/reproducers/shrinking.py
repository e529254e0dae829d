"""Cutting a fault's tensors down for as long as the same fault shows.

A cut is *exact* if both sides then give a window of what they gave before, as fewer rows of a
matmul do. Shorter sums are not exact, and count only if the error keeps its kind and size.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from lab.engine.budget.reference import Reference, widen
from lab.engine.budget.residual import difference, rms, special_mismatches
from lab.progress import Progress
from lab.reproducers.tolerance import Tolerance

_SHORTEST_LAST_AXIS = 4
_SHORTEST_SUM = 8
_SMALL_ENOUGH = 16_000  # bytes, below which an inexact cut of recorded ops is not worth its doubt
_ALIKE = 4.0  # the factor by which an inexact cut may move the relative error
_CLEAR = 3.0  # times its tolerance that a fault must stay, unless it is fainter than that uncut
_MOST_TRIES = 200

_Case = TypeVar("_Case", bound="Case")


@dataclass(frozen=True)
class Cut:
    """A window on every axis of one size, or only on the leading axes of activations."""

    size: int
    start: int
    length: int
    only_leading: bool

    def index(self, shape: tuple[int, ...], is_activation: bool) -> tuple[slice, ...]:
        reach = len(shape) if not self.only_leading else (len(shape) - 1) * is_activation
        window = slice(self.start, self.start + self.length)
        return tuple(
            window if size == self.size and axis < reach else slice(None)
            for axis, size in enumerate(shape)
        )

    def window(self, result: Tensor, shape: torch.Size) -> Tensor:
        """The part of an earlier result that one of this shape would stand for."""
        for axis, (before, now) in enumerate(zip(result.shape, shape, strict=True)):
            start = min(self.start * before // self.size, before - now)
            result = result.narrow(axis, start, now)
        return result


class Case(ABC):
    """A candidate and a reference with their data, and the one tensor in which they differ."""

    tensors: Mapping[str, Any]  # or arrays
    activations: Collection[str]
    got: Tensor  # both as `widened` gives them
    expected: Tensor
    is_live = False  # it calls both sides' own code, so that any size means what it should

    @abstractmethod
    def cut(self, cut: Cut) -> Self:
        """It may raise anything, if a side cannot run so."""

    @abstractmethod
    def budget(self) -> Reference: ...

    def cuts_both_sides(self, cut: Cut) -> bool:
        """Whether a cut leaves them with one task, so that mended code would still agree."""
        return True

    def is_cut(self, name: str, cut: Cut) -> bool:
        index = cut.index(tuple(self.tensors[name].shape), name in self.activations)
        return any(part != slice(None) for part in index)

    def constants(self) -> Iterable[float]:
        """The numbers that are baked into either side."""
        return ()

    @cached_property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.budget(), self.got)

    @cached_property
    def excess(self) -> float:
        return self.tolerance.excess(self.got)

    @cached_property
    def kind(self) -> tuple[bool, bool, bool]:
        """Whether its shape is wrong, a NaN or an infinity is, and the expected is finite."""
        is_misshapen = self.got.shape != self.expected.shape
        is_broken = not is_misshapen and bool(special_mismatches(self.got, self.expected).any())
        return is_misshapen, is_broken, bool(self.expected.isfinite().all())

    @cached_property
    def error(self) -> Tensor:
        if self.got.shape != self.expected.shape:
            return torch.ones_like(self.expected, dtype=torch.float64)
        is_special = special_mismatches(self.got, self.expected)
        return (is_special if is_special.any() else difference(self.got, self.expected)).double()

    @property
    def bytes(self) -> int:
        return sum(t.nbytes for t in self.tensors.values()) + 12 * self.expected.numel()

    def is_like(self, got: Tensor) -> bool:
        """Whether another run of the candidate has much the same error."""
        if got.shape != self.got.shape or special_mismatches(got, self.got).any():
            return False
        return any(self.kind[:2]) or rms(difference(got, self.got)) <= rms(self.error) / 4


def widened(tensor: Tensor) -> Tensor:
    return widen({"": tensor})[""]


def cut_from(full: Case, small: Case) -> str:
    """The end of a sentence on what a reproducer holds."""
    before, now = list(full.expected.shape), list(small.expected.shape)
    return f". Its result is cut down from {before} to {now}." if now != before else "."


def smallest(case: _Case, progress: Progress) -> _Case | None:
    """The last cut in which the fault is clear. None if it does not show even uncut."""
    if not case.expected.numel():
        return None
    history = list(_cuts_of(case, progress))[::-1]
    if clear := next((each for each in history if each.excess > _CLEAR), None):
        return clear
    if case.excess <= 1:
        return None
    return next((each for each in history if each.excess > case.excess**0.5), case)


def _cuts_of(case: _Case, progress: Progress) -> Iterator[_Case]:
    tries = 0
    for must_be_exact in (True, False):
        failed: set[Cut] = set()
        while must_be_exact or case.is_live or case.bytes > _SMALL_ENOUGH:
            cuts = _exact_cuts(case) if must_be_exact else _inexact_cuts(case)
            cut = next((cut for cut in cuts if cut not in failed), None)
            if cut is None or (tries := tries + 1) > _MOST_TRIES:
                break
            progress(tries / _MOST_TRIES, f"Shrinking the reproducer: {case.bytes:,} bytes")
            try:
                smaller = case.cut(cut)
                is_same = _is_window(smaller, case, cut) or (
                    not must_be_exact and _is_alike(smaller, case)
                )
            except Exception:  # whatever a kernel raises at sizes that do not fit
                is_same = False
            if is_same and smaller.bytes < case.bytes:
                yield (case := smaller)
            else:
                failed.add(cut)


def _exact_cuts(case: Case) -> Iterator[Cut]:
    """Of the result's axes, and first around its worst element."""
    shape = case.expected.shape
    worst = torch.unravel_index(case.error.abs().argmax(), shape) if shape else ()
    places = dict(zip(shape, map(int, worst), strict=True))
    for size, length, only_leading in _lengths(case, 1):
        if size in places:
            for start in dict.fromkeys((min(places[size] // length * length, size - length), 0)):
                yield Cut(size, start, length, only_leading)


def _inexact_cuts(case: Case) -> Iterator[Cut]:
    """Recorded ops keep their start, as one side may count positions that the other was given."""
    constants = {abs(number) for number in case.constants()}
    for size, length, only_leading in _lengths(case, _SHORTEST_SUM):
        powers = (n**power for n in (size, size - 1) for power in (1, -1, 0.5, -0.5))
        if not any(math.isclose(a, b, rel_tol=1e-6) for a in powers for b in constants):
            starts = (0, size - length) if case.is_live else (0,)
            cuts = (Cut(size, start, length, only_leading) for start in starts)
            yield from filter(case.cuts_both_sides, cuts)


def _lengths(case: Case, least: int) -> Iterator[tuple[int, int, bool]]:
    """Each size with shorter lengths, beginning with the size that holds the most bytes."""
    shapes = {name: tuple(tensor.shape) for name, tensor in case.tensors.items()}
    leading = {size for name in case.activations for size in shapes[name][:-1]}

    def held(size: int) -> tuple[int, int]:
        return sum(case.tensors[n].nbytes for n, shape in shapes.items() if size in shape), size

    for size in sorted({size for shape in shapes.values() for size in shape}, key=held)[::-1]:
        is_last = any(shape[-1:] == (size,) for shape in shapes.values())
        for only_leading in (False, True) if size in leading else (False,):
            shortest = max(least, _SHORTEST_LAST_AXIS if is_last and not only_leading else 1)
            for length in dict.fromkeys(max(size // share, shortest) for share in (8, 2)):
                length += (size - length) % 2 * (length > 2)  # strides and padding go by parity
                if length < size:
                    yield size, length, only_leading


def _is_window(smaller: Case, case: Case, cut: Cut) -> bool:
    if smaller.kind[:2] != case.kind[:2] or not smaller.expected.numel():
        return False
    expected, got = cut.window(case.expected, smaller.expected.shape), smaller.got
    noise = 1e-9 * rms(expected.double().nan_to_num(0, 0, 0))
    return (
        torch.allclose(smaller.expected, expected, 1e-9, noise, equal_nan=True)
        and smaller.is_like(cut.window(case.got, got.shape))
        and rms(smaller.error) >= rms(case.error) / 2
    )


def _is_alike(smaller: Case, case: Case) -> bool:
    if smaller.kind != case.kind or not smaller.expected.numel():
        return False
    now, before = (rms(each.error) / (rms(each.expected) or 1) for each in (smaller, case))
    # An error that grows may be the cut's doing, unless the code itself was run again.
    return any(case.kind[:2]) or (now > before / _ALIKE and (case.is_live or now < before * _ALIKE))
