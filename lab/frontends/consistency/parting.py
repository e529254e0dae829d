"""The first layer and token at which two runs of one sequence part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lab.engine.budget.residual import difference, special_mismatches
from lab.engine.tape.taps import Frame, Tap
from lab.frontends.consistency.runs import Baseline, token_axis


@dataclass(frozen=True)
class Place:
    """Where a difference enters."""

    tensor: str
    layer: str | None  # None in the model's own forward
    token: int | None  # None for a tensor that has no tokens
    size: float  # at the token where it is largest, as a share of that token's RMS

    def __str__(self) -> str:
        return self.layer or self.tensor


class Differences:
    """For each tensor of two runs, the RMS difference at each token over that token's RMS."""

    def __init__(
        self, baseline: Baseline, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]
    ) -> None:
        self.baseline = baseline
        self.by_token = {
            name: _by_token(actual[name], expected[name], baseline.length)
            for name in baseline.taps
            if name in actual and name in expected
        }
        self.largest = {name: float(sizes.max()) for name, sizes in self.by_token.items()}
        self._compared = {baseline.taps[name] for name in self.by_token}

    @cached_property
    def outputs(self) -> list[str]:
        """Those that were compared. For outputs without tokens, the last layer with them too."""
        outputs = [name for name in self.baseline.outputs if name in self.largest]
        if not (self.lacks_output or self._is_cut_from_last_layer):
            return outputs
        return [*outputs, self._last_layer or next(reversed(self.largest))]

    @property
    def lacks_output(self) -> bool:
        return self.baseline.outputs[0] not in self.largest

    @property
    def reaches_output(self) -> bool:
        """False if tokens could still be mixed after the last tensor that was compared."""
        return not self.lacks_output or self._is_cut_from_last_layer

    @property
    def in_outputs(self) -> float:
        return max(self.largest[name] for name in self.outputs)

    @cached_property
    def _last_layer(self) -> str | None:
        """The last tensor with tokens that was compared, unless the first output is such a one."""
        taps, length = self.baseline.taps, self.baseline.length
        names = [name for name, sizes in self.by_token.items() if len(sizes) == length]
        if self.baseline.outputs[0] in names:
            return None
        return next((name for name in names[::-1] if taps[name].value.is_floating_point()), None)

    @cached_property
    def _is_cut_from_last_layer(self) -> bool:
        """Whether the model goes on with just that tensor's last token, as nanoGPT does."""
        if self._last_layer is None:
            return False
        names, tensors = list(self.baseline.taps), self.baseline.tensors
        whole = tensors[self._last_layer]
        axis = token_axis(whole.shape, self.baseline.length) or 0
        last = whole.select(axis, -1).flatten()
        later = names[names.index(self._last_layer) + 1 :]
        return any(torch.equal(tensors[name].flatten(), last) for name in later)

    def first(self, above: float) -> Place | None:
        """The first difference of this size that leaves every submodule around it."""
        names = list(self.largest)
        for index, name in enumerate(names):
            is_float = self.baseline.taps[name].value.is_floating_point()
            if is_float and self.largest[name] > above and not self._ends(names[index:], above):
                return self.place(name, above)
        return None

    def place(self, name: str, above: float) -> Place:
        sizes = self.by_token[name]
        token = None
        if len(sizes) == self.baseline.length:
            token = int((sizes > min(above, self.largest[name] / 2)).int().argmax())
        return Place(name, self._layer(self.baseline.taps[name]), token, self.largest[name])

    def _ends(self, names: list[str], above: float) -> bool:
        """Whether a submodule around the first tensor still returns the same.

        Tokens that are sorted by expert, for one, lie elsewhere in each run.
        """
        taps = self.baseline.taps
        if names[0] in self.outputs:
            return False
        for frame in _frames(taps[names[0]]):
            result = next((name for name in names if frame.label in taps[name].names), None)
            if result is not None and self.largest[result] <= above:
                return True
        return False

    def _layer(self, tap: Tap) -> str | None:
        """The innermost submodule whose input was compared, and which so holds the difference."""
        for frame in _frames(tap):
            if frame.source is None or frame.source in self._compared:
                return frame.layer or None
        return None


def _frames(tap: Tap) -> Iterator[Frame]:
    frame: Frame | None = tap.frame
    while frame is not None and frame.parent is not None:
        yield frame
        frame = frame.parent


def _by_token(actual: Tensor, expected: Tensor, length: int) -> Tensor:
    """A NaN or an infinity on one side only is an infinite difference."""
    axis = token_axis(expected.shape, length)
    actual, expected = (
        t.double().reshape(1, -1)
        if axis is None
        else t.double().movedim(axis, 0).reshape(length, -1)
        for t in (actual, expected)
    )
    error = difference(actual, expected).norm(dim=1)
    signal = expected.nan_to_num(0, 0, 0).norm(dim=1)
    # A token that is all but zero is no scale for its own rounding.
    sizes: Tensor = (error / torch.maximum(signal, signal.median() / 10)).nan_to_num(0, 1)
    return sizes.masked_fill(special_mismatches(actual, expected).any(1), math.inf)
