"""How alike two graphs' tensors are in value, and whether that bears out a pairing by structure."""

import math
from collections import deque
from collections.abc import Container, Iterable
from functools import lru_cache

import numpy as np
from torch import Tensor

from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.onnx.interpreting.interpreter import Interpreter, NodeError
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Array, Graph
from lab.frontends.onnx.measures import rms

REACH = 64  # tensors to look through for a partner or a witness
_CLEARLY = 4  # times as near
_SAMPLE = 4096
_HUGE = 1e4  # masks are -1e4 in one file and -3e38 in another


def distance(first: Array, second: Array) -> float:
    """Relative to the larger of the two, from a sample. It is infinite if their shapes differ."""
    if first.shape != second.shape:
        return math.inf
    return _between_samples(_sample(first), _sample(second))


def following(graph: Graph, names: Iterable[str], taken: Container[str] = ()) -> list[str]:
    """The nearest tensors that are computed from some, not counting or passing those `taken`."""
    found: dict[str, None] = {}
    pending = deque(names)
    while pending and len(found) < REACH:
        for node in graph.users(pending.popleft()):
            fresh = [n for n in node.outputs if n and n not in taken and n not in found]
            found |= dict.fromkeys(fresh)
            pending.extend(fresh)
    return list(found)


def is_refuted(candidate: Run, partner: str, reference: Run, name: str, close: float) -> bool:
    """Whether a tensor that differs from the reference's is something else, and no faulty copy.

    The candidate goes on from a faulty copy as the reference would. From a shard, a reordered or a
    rescaled tensor it comes back to values that the reference reaches only without that tensor.
    """
    later = [
        (values.shape, _sample(values))
        for values in map(candidate.real, _held(candidate, following(candidate.graph, [partner])))
        if values.dtype.kind == "f" and values.size >= T.few
    ]

    def nearest(values: Array) -> float:
        sample = _sample(values)
        alike = (other for shape, other in later if shape == values.shape)
        return min([1.0, *(_between_samples(sample, other) for other in alike)])

    graph = reference.graph
    free = {n: nearest(reference.values[n]) for n in _held(reference, following(graph, [name]))}
    witnesses = [n for n, gap in free.items() if _CLEARLY * gap < 1]
    moved = graph.downstream([name]) - {name}
    nodes = graph.between(
        lambda n: n == name or (n in reference.values and n not in moved), witnesses
    )
    given = _held(reference, {read for node in nodes for read in node.reads} - moved)
    feeds = {n: reference.values[n] for n in given} | {name: candidate.real(partner)}
    try:
        pinned = Interpreter(graph).run(feeds, wanted=witnesses, nodes=nodes)
    except NodeError:  # the reference cannot go on from it at all
        return bool(witnesses)
    return any(
        isinstance(values, Tensor) and nearest(values.numpy()) > max(_CLEARLY * free[n], close)
        for n, values in pinned.items()
    )


def _held(run: Run, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in run.values]


def _between_samples(a: Array, b: Array) -> float:
    return rms(a - b) / (max(rms(a), rms(b)) or 1)


def _sample(array: Array) -> Array:
    values = array.flat[_positions(array.size)].astype(np.float64)
    return np.asarray(np.nan_to_num(values).clip(-_HUGE, _HUGE))


@lru_cache(maxsize=256)
def _positions(size: int) -> Array:
    if size <= _SAMPLE:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(0, size, _SAMPLE))
