"""Constants that a conversion to fp16 had to clamp, being too large or too small for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lab.frontends.onnx.loading.graph import Array, Graph

_LARGE = 1e4  # converters clamp to this or to 65504
_TINY = 1.2e-7  # and to 1e-7 or to the smallest subnormal, so that nothing becomes zero
_ROUNDING = 2.0**-10


@dataclass(frozen=True)
class Clamp:
    """One of the reference's constants, with the elements that the candidate has clamped."""

    name: str
    values: Array
    count: int
    example: str


def find_clamps(candidate: Graph, reference: Graph) -> list[Clamp]:
    """A constant pairs with the fp16 one that agrees with it wherever it is not clamped."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, entry in candidate.weights.data.items():
        if entry.dtype == np.float16:
            by_shape.setdefault(entry.shape, []).append(name)
    clamps = []
    for name, weight in reference.weights.items():
        if weight.dtype.name not in ("float32", "float64") or weight.shape not in by_shape:
            continue
        size = np.abs(weight)
        if not ((size > _LARGE) | ((size > 0) & (size < _TINY))).any():
            continue
        halves = by_shape[weight.shape]
        for half in [name] if name in halves else halves:
            if clamp := clamp_of(name, weight, candidate.weights[half]):
                clamps.append(clamp)
                break
    return clamps


def clamp_of(name: str, weight: Array, half: Array) -> Clamp | None:
    """How a constant was clamped, if that and rounding are all that set its fp16 copy apart."""
    stored = half.astype(weight.dtype)
    before, after = np.abs(weight), np.abs(stored)
    cut = (after >= _LARGE) & (before * (1 - _ROUNDING) > after)
    raised = (after <= _TINY) & (before > 0) & (before < after / 2)
    clamped = (cut | raised) & (np.sign(weight) == np.sign(stored))
    if not clamped.any() or not (clamped | np.isclose(stored, weight, _ROUNDING, _TINY)).all():
        return None
    first = clamped.argmax()
    example = f"{weight.flat[first]:.3g} to {stored.flat[first]:.3g}"
    return Clamp(name, np.where(clamped, stored, weight), int(clamped.sum()), example)


def with_clamps(reference: Graph, clamps: list[Clamp]) -> Graph:
    return replace(reference, weights=reference.weights | {c.name: c.values for c in clamps})


def harmless(clamps: list[Clamp], moves: Callable[[list[Clamp]], bool]) -> list[Clamp]:
    """Those that leave the output alone, found by halving."""
    if not clamps or not moves(clamps):
        return clamps
    half = len(clamps) // 2
    return harmless(clamps[:half], moves) + harmless(clamps[half:], moves) if half else []


def clamp_note(clamps: list[Clamp]) -> str:
    first = min(clamps, key=lambda clamp: clamp.values.size)
    return (
        f"The conversion to fp16 clamped {sum(c.count for c in clamps):,} values in {len(clamps)} "
        f"constants (in {first.name}, {first.example}). This does not move the output."
    )
