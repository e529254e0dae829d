"""What a narrower precision costs an output: relative error, SNR, and for logits top-1 and KL."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Kind = Literal["values", "logits", "probabilities"]  # the classes lie along the last axis

_MASK = 1e30  # an expected value this large is a mask's, and no signal
_LEAST_PROBABILITY = 1e-12  # a quantised softmax gives exact zeros, whose KL would be infinite


@dataclass(frozen=True)
class OutputCost:
    """Over all the samples. It prints as a phrase, such as `16% (16 dB SNR)`."""

    relative_error: float  # RMS, over the expected values' RMS
    top1: float | None = None  # the share of rows whose likeliest class is the expected one
    kl: float | None = None  # KL(expected, actual) in nats, averaged over the rows
    rows: int = 0

    @property
    def snr_db(self) -> float:
        return -20 * math.log10(self.relative_error) if self.relative_error else math.inf

    def __str__(self) -> str:
        if not 0 < self.relative_error < math.inf:
            return "a NaN, an infinity or a shape" if self.relative_error else "nothing"
        details = f"{round(self.snr_db)} dB SNR"
        if self.top1 is not None:
            agreeing = f"{round(self.top1 * self.rows):,} of {self.rows:,}"
            details += f", top-1 agreement {agreeing}, KL {self.kl:.2g} nats"
        return f"{float(f'{100 * self.relative_error:.2g}'):g}% ({details})"


def output_cost(samples: Iterable[tuple[Array, Array]], kind: Kind = "values") -> OutputCost:
    """The cost over pairs of an actual and an expected output.

    It is infinite if the shapes differ, or only the actual output has a NaN or an infinity.
    Elements where a NaN, an infinity or a mask is expected are left out.
    """
    noise = signal = divergence = 0.0
    rows = agreeing = 0
    for pair in samples:
        actual, expected = (np.asarray(values, np.float64) for values in pair)
        counted = np.abs(expected) < _MASK
        if actual.shape != expected.shape or not np.isfinite(actual[counted]).all():
            return OutputCost(math.inf)
        noise += float(np.square(actual[counted] - expected[counted]).sum())
        signal += float(np.square(expected[counted]).sum())
        if kind != "values" and expected.ndim and expected.shape[-1] > 1:
            q, p = (_log_probabilities(values, counted, kind) for values in (actual, expected))
            rows += len(p)
            agreeing += int((q.argmax(-1) == p.argmax(-1)).sum())
            divergence += float((np.exp(p) * (p - q)).sum())
    error = math.sqrt(noise / signal) if signal else math.inf if noise else 0.0
    if not rows:
        return OutputCost(error)
    return OutputCost(error, agreeing / rows, max(divergence / rows, 0.0), rows)


def _log_probabilities(values: Array, counted: Array, kind: Kind) -> Array:
    """A row for each position that has any class left."""
    logits = np.log(values.clip(_LEAST_PROBABILITY)) if kind == "probabilities" else values
    rows = np.where(counted, logits, -_MASK)[counted.any(-1)]
    rows -= rows.max(-1, keepdims=True)
    return np.asarray(rows - np.log(np.exp(rows).sum(-1, keepdims=True)))
