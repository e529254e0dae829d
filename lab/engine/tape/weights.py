"""Where a candidate holds each of the reference's weights: under any name, fused or permuted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lab.files.pairing import pair_names

State = Mapping[str, Tensor]
_Place = tuple[str, bool, int]  # a matrix, whether it is transposed, and one of its rows


@dataclass(frozen=True)
class Source:
    """The candidate's tensors that make up one of the reference's. It serves gradients alike."""

    names: tuple[str, ...]
    flips: tuple[bool, ...] = ()  # which of them are transposed before their rows are stacked
    rows: Tensor | None = None  # of that stack
    columns: Tensor | None = None
    is_transposed: bool = False

    def __call__(self, tensors: State) -> Tensor:
        if self.rows is None:
            return tensors[self.names[0]]
        parts = [
            tensors[n].T if flip else tensors[n]
            for n, flip in zip(self.names, self.flips, strict=True)
        ]
        matrix = (torch.cat(parts) if len(parts) > 1 else parts[0])[self.rows]
        matrix = matrix if self.columns is None else matrix[:, self.columns]
        return matrix.T if self.is_transposed else matrix


def pair_state(candidate: State, reference: State, *, rearranged: bool) -> dict[str, Source]:
    """The source of each of the reference's tensors that the candidate also holds.

    Tensors pair by name, shape and value. Under different names they pair if the values leave no
    doubt. `rearranged` is for gradients: it also looks for the rows of each matrix among those of
    all others, which takes a few passes over them, and guesses at constants by their order.
    """
    namesakes = pair_names(candidate, reference, lone=False).pairs
    pairs = {name: own for own, name in namesakes if same_values(candidate[own], reference[name])}
    # One that has a namesake of its shape stands in that weight's place, whatever it holds.
    renamed = {
        n: t for n, t in candidate.items() if n not in reference or reference[n].shape != t.shape
    }
    pairs |= _by_value(
        {name: t for name, t in renamed.items() if t.numel()},
        {name: t for name, t in reference.items() if name not in pairs and t.numel()},
    )
    sources = {name: Source((own,)) for name, own in pairs.items()}
    if rearranged:
        left = {n: t for n, t in candidate.items() if n not in set(pairs.values())}
        sources |= _by_rows(left, {n: t for n, t in reference.items() if n not in pairs})
    sources |= dict(_biases(candidate, reference, sources))
    sources |= dict(_siblings(candidate, reference, sources))
    if rearranged:
        sources |= dict(_constants_in_order(candidate, reference, sources))
        sources |= dict(_siblings(candidate, reference, sources))
    return sources


def _constants_in_order(
    candidate: State, reference: State, sources: Mapping[str, Source]
) -> Iterator[tuple[str, Source]]:
    """A guess at parameters such as a fresh norm's, if both sides have as many of one kind."""
    taken = {own for source in sources.values() for own in source.names}
    kinds: dict[object, tuple[list[str], list[str]]] = {}
    for side, (state, paired) in enumerate(((candidate, taken), (reference, sources.keys()))):
        for name, tensor in state.items():
            is_spare = name not in paired and isinstance(tensor, nn.Parameter) and tensor.numel()
            if is_spare and not _is_telling(tensor):
                kind = tensor.shape, float(tensor.detach().flatten()[0])
                kinds.setdefault(kind, ([], []))[side].append(name)
    for held, wanted in kinds.values():
        if len(held) == len(wanted):
            yield from ((name, Source((own,))) for own, name in zip(held, wanted, strict=True))


def _by_value(candidate: State, reference: State) -> dict[str, str]:
    """The candidate's name for each tensor that equals one of its own, and no other."""
    by_glance: dict[object, list[str]] = {}
    for name, tensor in candidate.items():
        by_glance.setdefault(_glance(tensor), []).append(name)
    equals = {
        name: [own for own in by_glance[_glance(tensor)] if same_values(candidate[own], tensor)]
        for name, tensor in reference.items()
        if _glance(tensor) in by_glance and _is_telling(tensor)
    }
    claims = Counter(own for names in equals.values() for own in names)
    return {name: own[0] for name, own in equals.items() if len(own) == 1 and claims[own[0]] == 1}


def _siblings(
    candidate: State, reference: State, sources: Mapping[str, Source]
) -> Iterator[tuple[str, Source]]:
    """Two layers that share one tensor share their other equal ones, such as fresh statistics."""
    layers = {
        name.rpartition(".")[0]: source.names[0].rpartition(".")[0]
        for name, source in sources.items()
        if source.rows is None
    }
    taken = {own for source in sources.values() for own in source.names}
    for name, tensor in reference.items():
        layer, _, part = name.rpartition(".")
        own = f"{layers.get(layer)}.{part}".removeprefix(".")
        is_free = name not in sources and layer in layers and own in candidate and own not in taken
        if is_free and same_values(candidate[own], tensor):
            yield name, Source((own,))


def is_partly_equal(stored: Tensor, weight: Tensor) -> bool:
    """Whether most elements of two weights of one shape are equal, in the narrower dtype."""
    narrow = min(stored.dtype, weight.dtype, key=lambda dtype: dtype.itemsize)
    equal = stored.detach().cpu().to(narrow) == weight.detach().cpu().to(narrow)
    return int(equal.sum()) >= equal.numel() / 2


def same_values(own: Tensor, other: Tensor) -> bool:
    """Equal once both are in the narrower dtype, as a module and its `.half()` copy are."""
    if own.shape != other.shape or isinstance(own, nn.Parameter) != isinstance(other, nn.Parameter):
        return False
    return are_equal(own, other)


def are_equal(own: Tensor, other: Tensor) -> bool:
    """The first row is tried first, and no large tensor is converted at once."""
    narrow = min(own.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    pair = torch.atleast_1d(own.detach(), other.detach())
    step = max(2**18 // max(pair[0][:1].numel(), 1), 1)
    return all(
        torch.equal(*(t[rows].cpu().to(narrow) for t in pair))
        for rows in (slice(1), *(slice(i, i + step) for i in range(1, len(pair[0]), step)))
    )


def _glance(tensor: Tensor) -> tuple[object, ...]:
    """Equal for equal tensors, in whatever dtypes."""
    return tensor.shape, *tensor.detach()[(0,) * (tensor.ndim - 1)].flatten()[
        :32
    ].signbit().tolist()


def _is_telling(tensor: Tensor) -> bool:
    """A constant tensor, such as a zero bias, equals many that play another part."""
    values = tensor.detach().reshape(-1)
    return any(bool((part != values[:1]).any()) for part in values.split(2**16))


def _by_rows(candidate: State, reference: State) -> dict[str, Source]:
    own, wanted = ({n: t for n, t in s.items() if t.ndim == 2} for s in (candidate, reference))
    if not own or not wanted:
        return {}
    narrow = min((t.dtype for t in (*own.values(), *wanted.values())), key=lambda d: d.itemsize)
    places: dict[tuple[int, int], _Place | None] = {}
    for name, matrix in own.items():
        for flip in (False, True):
            for row, key in enumerate(_row_keys(matrix.T if flip else matrix, narrow)):
                places[key] = None if key in places else (name, flip, row)
    found = {name: _assembled(matrix, own, places, narrow) for name, matrix in wanted.items()}
    return {name: source for name, source in found.items() if source}


def _assembled(
    matrix: Tensor, own: State, places: Mapping[tuple[int, int], _Place | None], narrow: torch.dtype
) -> Source | None:
    for is_transposed in (False, True):
        wanted = matrix.T if is_transposed else matrix
        found = [place for key in _row_keys(wanted, narrow) if (place := places.get(key))]
        if len(found) < len(wanted):
            continue
        starts, total = {}, 0
        for name, flip in dict.fromkeys(place[:2] for place in found):
            starts[name, flip], total = total, total + own[name].shape[flip]
        rows = torch.tensor([starts[name, flip] + row for name, flip, row in found])
        names, flips = zip(*starts, strict=True)
        source = Source(names, flips, rows)
        if not are_equal(source(own), wanted):
            held = {key: column for column, key in enumerate(_row_keys(source(own).T, narrow))}
            columns = [held.get(key, 0) for key in _row_keys(wanted.T, narrow)]
            source = replace(source, columns=torch.tensor(columns))
        if are_equal(source(own), wanted):
            return replace(source, is_transposed=is_transposed)
    return None


def _row_keys(matrix: Tensor, narrow: torch.dtype) -> list[tuple[int, int]]:
    """A hash of each row that ignores the order within it."""
    keys = []
    for rows in matrix.detach().split(max(2**20 // matrix.shape[1], 1)):
        bits = rows.cpu().to(narrow).float().view(torch.int32).long()
        mixed = bits * 0x2545F4914F6CDD1D
        keys += ((mixed ^ (mixed >> 29)) * 0x1B873593CC9E2D51).sum(1).tolist()
    return [(matrix.shape[1], key) for key in keys]


def _biases(
    candidate: State, reference: State, sources: Mapping[str, Source]
) -> Iterator[tuple[str, Source]]:
    """A bias lies as its weight's rows do, even if it is all zeros."""
    for name, weight in sources.items():
        bias, *own = (n.removesuffix("weight") + "bias" for n in (name, *weight.names))
        if bias in reference and bias not in sources and all(n in candidate for n in own):
            rows = weight.rows
            stacked = Source(tuple(own), (False,) * len(own), rows)
            fits = rows is None or int(rows.max()) < sum(len(candidate[n]) for n in own)
            whole = Source((own[0],))
            for source in (stacked, whole) if fits else (whole,):
                held = source(candidate)
                if held.shape == reference[bias].shape and are_equal(held, reference[bias]):
                    yield bias, source
                    break
