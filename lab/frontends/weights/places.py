"""Where the candidate should hold each of the reference's weights.

Values say where a weight is. Names, where they say anything, say where it belongs, and so do the
same weights of the other blocks. A weight is judged where it belongs, which is how one that was
swapped, or never loaded, fails.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import conventions, llama_cpp, names
from lab.frontends.weights.search import Piece, find_matrices
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Stored

_NEAR = 0.05  # of its size, within which one vector may be another
_CHOICES = 8  # vectors kept for each, of the many that fresh norms and biases equal


@dataclass(frozen=True)
class Places:
    """The pairing of two checkpoints."""

    pieces: dict[Stored, list[Piece]]  # for each of the reference's tensors; copies come last
    found: list[Piece]  # wherever the values alone were found
    namesakes: dict[Stored, Stored]

    def covers(self, weight: Stored) -> bool:
        """Whether every element of a weight has a place."""
        pieces = self.pieces[weight]
        lines = [piece.reference_lines for piece in pieces if piece.length == pieces[0].length]
        return (
            bool(lines) and len(np.unique(np.concatenate(lines))) * pieces[0].length == weight.size
        )


def find_places(reference: Checkpoint, candidate: Checkpoint) -> Places:
    """Matrices are placed first, since a bias lies as its matrix does."""
    wanted, held = (
        [
            tensor
            for tensor in side.tensors.values()
            if not names.is_derived(tensor.name, tensor.shape)
        ]
        for side in (reference, candidate)
    )
    matrices, vectors = ([t for t in wanted if t.is_vector == each] for each in (False, True))
    held_matrices = [tensor for tensor in held if not tensor.is_vector]
    found = find_matrices(matrices, held_matrices)
    namesakes = _namesakes(reference, candidate, found)
    pieces = _assigned(matrices, held_matrices, found, namesakes, [])
    pieces = conventions.plainly_laid_out(pieces)

    taken = {piece.candidate for piece in pieces}
    spare = [tensor for tensor in held if tensor not in taken]
    near = list(_find_vectors(vectors, spare, pieces))
    biases = list(_biases(vectors, spare, pieces, namesakes))
    others = _assigned(vectors, spare, near, namesakes, biases)
    pieces += conventions.with_one_offset(others, namesakes)
    pieces = [llama_cpp.as_llama_cpp_reads(piece, candidate.metadata) for piece in pieces]
    if _have_one_reader(reference, candidate, namesakes):
        pieces = [_as_in_the_source(piece, namesakes) for piece in pieces]

    taken |= {piece.candidate for piece in pieces}
    tables = (Piece.by_shape(w, own) for w, own in namesakes.items() if w not in {*wanted})
    for piece in (*found, *near, *filter(None, tables)):  # copies, as of a tied embedding
        if piece.candidate not in taken and piece.candidate.size >= piece.reference.size:
            taken.add(piece.candidate)
            pieces.append(piece)
    by_weight = conventions.grouped(pieces, lambda piece: piece.reference)
    return Places({w: by_weight[w] for w in reference.tensors.values()}, found + near, namesakes)


def _namesakes(
    reference: Checkpoint, candidate: Checkpoint, found: Sequence[Piece]
) -> dict[Stored, Stored]:
    pairs = names.same_names(reference.tensors, candidate.tensors)
    pairs |= llama_cpp.gguf_names(reference.tensors, candidate.tensors, candidate.metadata)
    back = llama_cpp.gguf_names(candidate.tensors, reference.tensors, reference.metadata)
    pairs |= {name: own for own, name in back.items()}
    namesakes = {reference.tensors[name]: candidate.tensors[own] for name, own in pairs.items()}
    owners = {own: weight for weight, own in namesakes.items()}
    confirmed = {p.candidate for p in found if namesakes.get(p.reference) is p.candidate}
    # Two Sequentials that number their layers differently share names that mean nothing.
    is_renumbered = any(
        piece.reference not in namesakes
        and piece.candidate in owners
        and piece.candidate not in confirmed
        and names.kind(piece.reference.name) == names.kind(owners[piece.candidate].name)
        for piece in found
    )
    return {} if is_renumbered else namesakes


def _have_one_reader(
    reference: Checkpoint, candidate: Checkpoint, namesakes: dict[Stored, Stored]
) -> bool:
    """Whether the same code reads both sides, perhaps within a wrapper, and so in one layout."""
    fewer, more = sorted((reference.classes, candidate.classes), key=len)
    has_same_shapes = all(weight.shape == own.shape for weight, own in namesakes.items())
    return bool(fewer) and fewer <= more and has_same_shapes


def _as_in_the_source(piece: Piece, namesakes: dict[Stored, Stored]) -> Piece:
    if namesakes.get(piece.reference) is not piece.candidate:
        return piece
    return Piece.by_shape(piece.reference, piece.candidate) or piece


class _Claims:
    """The lines of both sides that have been paired."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._on: dict[Stored, list[Piece]] = defaultdict(list)

    def of(self, tensor: Stored) -> list[Piece]:
        return self._on[tensor]

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self._on[piece.reference].append(piece)
        self._on[piece.candidate].append(piece)

    def offer(self, piece: Piece, *, may_share: bool = False) -> None:
        """Add it, unless its lines are taken. Tied weights may share the candidate's."""
        if any(map(piece.shares_source, self.of(piece.reference))):
            return
        rivals = [other for other in self.of(piece.candidate) if piece.overlaps(other)]
        if not rivals or (may_share and all(_are_tied(piece, other) for other in rivals)):
            self.add(piece)


def _are_tied(piece: Piece, other: Piece) -> bool:
    """Equal norms or cloned blocks are no ties, and a candidate that lacks one must not pass."""
    first, second = piece.reference, other.reference
    if first.array is not None and second.array is not None:
        address = (tensor.__array_interface__["data"][0] for tensor in (first.array, second.array))
        if len(set(address)) == 1:
            return True
    is_other_kind = names.kind(first.name) != names.kind(second.name)
    return is_other_kind and not first.is_vector and abs(piece.score - other.score) < 1e-4


def _assigned(
    wanted: Sequence[Stored],
    held: Sequence[Stored],
    found: Sequence[Piece],
    namesakes: dict[Stored, Stored],
    settled: Sequence[Piece],
) -> list[Piece]:
    claims, by_pair = _Claims(), {(p.reference, p.candidate): p for p in reversed(found)}
    for piece in settled:
        claims.add(piece)
    for weight in wanted:
        if own := namesakes.get(weight):
            named = by_pair.get((weight, own)) or Piece.by_shape(weight, own)
            if named:
                claims.offer(named)
    fixed = {piece.reference for piece in claims.pieces}
    position = {t: at / len(side) for side in (wanted, held) for at, t in enumerate(side)}

    def likeness(piece: Piece) -> tuple[float, ...]:
        distance = abs(position[piece.reference] - position[piece.candidate])
        affinity = _affinity(piece.reference, piece.candidate)
        return round(piece.score, 3), -abs(piece.offset), affinity, -distance

    ranked = sorted(found, key=likeness, reverse=True)
    for may_share in (False, True):
        for piece in ranked:
            claims.offer(piece, may_share=may_share)
    moved = _Claims()
    for piece in conventions.in_their_places(claims.pieces, wanted, held, fixed):
        moved.offer(piece, may_share=True)
    pieces = moved.pieces
    taken = {tensor for piece in pieces for tensor in (piece.reference, piece.candidate)}
    left, spare = ([tensor for tensor in side if tensor not in taken] for side in (wanted, held))
    return conventions.laid_out_alike([*pieces, *_by_elimination(left, spare)])


def _affinity(weight: Stored, own: Stored) -> int:
    """How much two names suggest that their tensors belong together."""
    tests = (names.numbers, names.numbers, names.is_bias, names.role)
    return sum(test(weight.name) == test(own.name) for test in tests)


def _by_elimination(wanted: Sequence[Stored], held: Sequence[Stored]) -> Iterator[Piece]:
    """What is left on both sides is paired where its shape and its name leave one choice."""
    options = [piece for w in wanted for own in held if (piece := Piece.by_shape(w, own))]
    ranks = [(_affinity(p.reference, p.candidate), not p.is_transposed) for p in options]
    best: dict[Stored, list[tuple[int, bool]]] = defaultdict(list)
    for piece, rank in zip(options, ranks, strict=True):
        for tensor in (piece.reference, piece.candidate):
            best[tensor] = sorted([*best[tensor], rank])[-2:]
    for piece, rank in zip(options, ranks, strict=True):
        tops = best[piece.reference], best[piece.candidate]
        if all(top[-1] == rank and top.count(rank) == 1 for top in tops):
            yield piece


class _Vector(NamedTuple):
    """Elements of a candidate's tensor that could be a vector of the reference's."""

    tensor: Stored
    lines: Array


def _find_vectors(
    wanted: Sequence[Stored], held: Sequence[Stored], matrices: Sequence[Piece]
) -> Iterator[Piece]:
    heads = {conventions.head_size(piece): piece.lines - piece.lines[0] for piece in matrices}
    for size in dict.fromkeys(weight.size for weight in wanted):
        weights = [weight for weight in wanted if weight.size == size]
        vectors = list(_vectors_among(held, size, heads.get(size)))
        if not vectors:
            continue
        expected = np.stack([weight.lines(weight.flat)[:, 0] for weight in weights])
        values = np.stack([tensor.lines(tensor.flat, lines)[:, 0] for tensor, lines in vectors])
        offsets = np.array([0.0, 1.0, -1.0])
        distances = np.stack([_distances(expected + offset, values) for offset in offsets])
        for weight, own in zip(weights, distances.transpose(1, 0, 2), strict=True):
            options = own[:1] if names.is_bias(weight.name) else own
            least, which = options.min(0).round(3), options.argmin(0)

            near = np.flatnonzero(least < _NEAR).tolist()
            ranks = [(least[at], -_affinity(weight, vectors[at].tensor), at) for at in near]
            for *_, at in sorted(ranks)[:_CHOICES]:
                tensor, lines = vectors[at]
                piece = Piece(weight, weight.flat, np.arange(size), tensor, tensor.flat, lines)
                yield replace(piece, offset=float(offsets[which[at]]), score=1 - float(least[at]))


def _vectors_among(held: Iterable[Stored], size: int, head: Array | None) -> Iterator[_Vector]:
    """Whole vectors, rows of a stack with one for each block, and a head's norm as interleaved."""
    for tensor in held:
        if tensor.size == size and tensor.is_vector:
            yield _Vector(tensor, np.arange(size))
            if head is not None:
                yield _Vector(tensor, head[:size])
        elif tensor.shape[1:] == (size,) and tensor.shape[0] <= 256:
            yield from (
                _Vector(tensor, lines) for lines in np.arange(tensor.size).reshape(-1, size)
            )


@np.errstate(all="ignore")
def _distances(expected: Array, values: Array) -> Array:
    """Between each pair of rows, as a share of the first's length. NaNs are infinitely far."""
    left, right = expected.astype(np.float64), values.astype(np.float64)
    sizes = np.square(left).sum(1, keepdims=True)
    squares = np.maximum(sizes + np.square(right).sum(1) - 2 * left @ right.T, 0)
    return np.asarray(np.nan_to_num(np.sqrt(squares / np.maximum(sizes, 1e-60)), nan=np.inf))


def _biases(
    wanted: Sequence[Stored],
    held: Sequence[Stored],
    matrices: Sequence[Piece],
    namesakes: dict[Stored, Stored],
) -> Iterator[Piece]:
    """A bias belongs beside its matrix, fused and interleaved in the same way."""
    biases, own_biases = (
        {names.layer(t.name): t for t in side if names.is_bias(t.name)} for side in (wanted, held)
    )
    for piece in matrices:
        if (bias := biases.get(names.layer(piece.reference.name))) is None:
            continue
        own = own_biases.get(names.layer(piece.candidate.name)) or namesakes.get(bias)
        count = piece.view.shape(piece.candidate.shape)[0]
        is_plain = piece.candidate.size == piece.reference.size and not piece.is_reordered
        if is_plain:
            if own and own.size == bias.size and own.is_vector:
                yield Piece.whole(bias, bias.flat, own, own.flat)
        elif piece.reference_view.shape(piece.reference.shape)[0] == bias.size:
            options = [
                Piece(bias, bias.flat, piece.reference_lines, tensor, tensor.flat, piece.lines)
                for tensor in ([own] if own else held)
                if tensor.size == count
            ]
            if options and (own or _distance(min(options, key=_distance)) < _NEAR):
                yield min(options, key=_distance)


def _distance(piece: Piece) -> float:
    stored = piece.candidate.lines(piece.view, piece.lines)
    return float(_distances(piece.expected().T, stored.T).item())
