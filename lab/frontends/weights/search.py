"""Finding one side's matrices in the other's by their values, through small sketches.

A matrix may be a whole tensor of the other side, or some lines of one. Those lines must lie as
slicing, reshaping and permuting axes leave them, which covers fusions and interleaved heads but no
arbitrary shuffle.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import names
from lab.frontends.weights.stored import Stored, View, chunks

_SKETCH = 64  # values from the start of each line
_SAMPLED = 32  # lines that stand for a whole tensor
_PROBES = 8  # lines that are looked for in every larger tensor
MOST_PAIRS = 1 << 30  # of lines that are compared to find an order


@dataclass(frozen=True, eq=False)
class Piece:
    """Lines of a candidate's tensor that stand for lines of a weight of the reference's."""

    reference: Stored
    reference_view: View
    reference_lines: Array
    candidate: Stored
    view: View
    lines: Array
    offset: float = 0.0  # 1 for a norm that is stored as 1 + weight
    score: float = 0.0  # how alike the sketches are, up to 1

    @classmethod
    def whole(cls, reference: Stored, seen: View, candidate: Stored, view: View) -> "Piece":
        lines = np.arange(view.shape(candidate.shape)[0])
        return cls(reference, seen, lines, candidate, view, lines)

    @classmethod
    def by_shape(cls, reference: Stored, candidate: Stored) -> "Piece | None":
        """The plainest way in which one could be all of the other."""
        for view in candidate.views():
            for seen in reference.views():
                if seen.shape(reference.shape) == view.shape(candidate.shape):
                    return cls.whole(reference, seen, candidate, view)
        return None

    @property
    def length(self) -> int:
        return self.view.shape(self.candidate.shape)[1]

    @property
    def is_transposed(self) -> bool:
        return self.view.is_transposed != self.reference_view.is_transposed

    @property
    def is_reordered(self) -> bool:
        return bool(np.any(np.diff(self.lines) < 0))

    @property
    def ranks(self) -> Array:
        """The position of each line among the piece's own, as the candidate has them."""
        return np.argsort(np.argsort(self.lines))

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for two pieces that lie in the same way."""
        lines = hash(self.lines.tobytes()), hash(self.reference_lines.tobytes())
        return self.view, self.reference_view, lines, self.offset

    def overlaps(self, other: "Piece") -> bool:
        """Whether two pieces have elements of the candidate's in common."""
        return self.candidate is other.candidate and (
            self.view != other.view or bool(np.isin(self.lines, other.lines).any())
        )

    def shares_source(self, other: "Piece") -> bool:
        """Whether they have elements of the reference's in common."""
        return self.reference is other.reference and self.swapped().overlaps(other.swapped())

    def swapped(self) -> "Piece":
        """With the two sides exchanged, and the lines again in the reference's order."""
        order = np.argsort(self.lines)
        other = self.reference, self.reference_view, self.reference_lines[order]
        return Piece(self.candidate, self.view, self.lines[order], *other, -self.offset, self.score)

    def expected(self, at: slice | Array = slice(None)) -> Array:
        """The reference's values for some of the lines, as the candidate should store them."""
        values = self.reference.lines(self.reference_view, self.reference_lines[at])
        return values + self.offset if self.offset else values

    def release(self) -> None:
        self.reference.release()
        self.candidate.release()


def find_matrices(reference: Sequence[Stored], candidate: Sequence[Stored]) -> list[Piece]:
    """Every way in which a matrix of one side is found in the other, the likest first."""
    found = list(_whole(reference, candidate))
    settled = {tensor for piece in found for tensor in (piece.reference, piece.candidate)}
    # An embedding may be held a second time, and then in another way.
    left, spare = (
        [tensor for tensor in side if tensor not in settled or not names.numbers(tensor.name)]
        for side in (reference, candidate)
    )
    if not settled.issuperset([*reference, *candidate]):
        found += _within(left, spare, settled, same_size=True)
        found += [piece.swapped() for piece in _within(spare, left, settled, same_size=False)]
    best: dict[tuple[Stored, Stored], Piece] = {}
    for piece in sorted(found, key=_preference, reverse=True):
        best.setdefault((piece.reference, piece.candidate), piece)
    return list(best.values())


def _preference(piece: Piece) -> float:
    """Rows and columns of a square matrix show the same place, and noise must not choose."""
    return round(piece.score, 4) + (0.05 if piece.candidate.is_own(piece.view) else 0)


@np.errstate(all="ignore")
def sketch(lines: Array) -> Array:
    """Unit vectors whose products say how alike two lines are, whatever their scale and offset.

    The square root keeps a few large or rescaled columns from deciding alone.
    """
    values = np.nan_to_num(lines.astype(np.float32), posinf=0, neginf=0)
    values -= np.median(values, axis=1, keepdims=True)
    values = np.sign(values) * np.sqrt(np.abs(values))
    return np.asarray(values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-30))


def _is_alike(score: float | Array, values: int) -> Array:
    """Unrelated sketches of so many values agree by chance to about 1 / sqrt(values)."""
    return np.asarray(score > np.clip(6 / np.sqrt(values), 0.6, 0.97))


def _sample(tensor: Stored, view: View, count: int) -> tuple[Array, Array]:
    lines = view.shape(tensor.shape)[0]
    index = np.sort(np.random.default_rng(0).choice(lines, min(count, lines), replace=False))
    return index, sketch(tensor.lines(view, index, _SKETCH))


def _sketch_all(tensor: Stored, view: View) -> Array:
    count, length = view.shape(tensor.shape)
    parts = []
    for index in chunks(np.arange(count), length // 32 + 1):
        parts.append(sketch(tensor.lines(view, index, _SKETCH)))
        if tensor.array is not None:
            tensor.on_release()
    tensor.release()
    return np.concatenate(parts)


def _whole(reference: Sequence[Stored], candidate: Sequence[Stored]) -> Iterator[Piece]:
    def samples(side: Sequence[Stored]) -> dict[tuple[int, int], list[tuple[Stored, View, Array]]]:
        by_shape = defaultdict(list)
        for tensor in side:
            for view in tensor.views():
                values = _sample(tensor, view, _SAMPLED)[1].ravel()
                unit = values / max(float(np.linalg.norm(values)), 1e-30)
                by_shape[view.shape(tensor.shape)].append((tensor, view, unit))
            tensor.release()
        return by_shape

    wanted, held = samples(reference), samples(candidate)
    found = []
    for shape in (shape for shape in held if shape in wanted):
        left, right = (np.stack([each[2] for each in side[shape]]) for side in (wanted, held))
        scores = left @ right.T
        for i, j in np.argwhere(_is_alike(scores, left.shape[1])):
            piece = Piece.whole(*wanted[shape][i][:2], *held[shape][j][:2])
            found.append(replace(piece, score=float(scores[i, j])))
    # Of the views that say the same, that of the candidate's own rows is the cheapest to read.
    plainest: dict[tuple[Stored, Stored, bool], Piece] = {}
    for piece in sorted(found, key=lambda piece: not piece.candidate.is_own(piece.view)):
        plainest.setdefault((piece.reference, piece.candidate, piece.is_transposed), piece)
    yield from sorted(plainest.values(), key=lambda piece: piece.is_transposed)


def _within(
    parts: Sequence[Stored], wholes: Sequence[Stored], settled: set[Stored], *, same_size: bool
) -> Iterator[Piece]:
    """Each of the `parts` that is found among the lines of one of the `wholes`."""
    probes = defaultdict(list)
    for part in parts:
        for view in part.views():
            probes[view.shape(part.shape)[1]].append((part, view, *_sample(part, view, _PROBES)))
        part.release()
    orders: dict[tuple[int, int], list[Array]] = defaultdict(list)
    for whole, view in [(tensor, view) for tensor in wholes for view in tensor.views()]:
        fitting = [
            probe
            for probe in probes[view.shape(whole.shape)[1]]
            if probe[0].size < whole.size + same_size and not {whole, probe[0]} <= settled
            if not {whole, probe[0]} & settled or 2 * probe[0].size > whole.size
        ]
        among = _sketch_all(whole, view) if fitting else np.empty(0)
        for part, seen, index, probed in fitting:
            scores = probed @ among.T
            if np.median(scores.max(1)) < 0.7:
                continue
            starts = scores.argmax(1) - index
            own = _sketch_all(part, seen)
            if found := _lines_of(own, among, starts, orders[len(own), len(among)]):
                lines, score = found
                yield Piece(part, seen, np.arange(len(own)), whole, view, lines, score=score)


def _lines_of(
    own: Array, among: Array, starts: Array, known: list[Array]
) -> tuple[Array, float] | None:
    """Where each line lies. Consecutive lines are tried first, with the orders found before."""
    telling = max(int(own.any(1).sum()), 1)

    def score(lines: Array) -> float:
        return float(np.einsum("ij,ij->", own, among[lines])) / telling

    fitting = (start for start in np.unique(starts) if 0 <= start <= len(among) - len(own))
    tried = [*known, *(start + np.arange(len(own)) for start in fitting)]
    if max(map(score, tried), default=0) < 0.85 and len(own) * len(among) <= MOST_PAIRS:
        order = _strided(nearest_lines(own, among), len(among))
        if order is not None and _is_alike(score(order), own.size):
            known.append(order)
            tried.append(order)
    best = max(tried, key=score, default=None)
    return (best, score(best)) if best is not None and _is_alike(score(best), own.size) else None


def nearest_lines(own: Array, among: Array) -> Array:
    """For each sketch, the position of the one that is most like it."""
    parts = chunks(np.arange(len(own)), len(among) // 32 + 1)
    return np.concatenate([(own[index] @ among.T).argmax(1) for index in parts])


def _strided(nearest: Array, count: int) -> Array | None:
    """The order of a strided view that most of the matches follow, built from its inmost axis."""
    order = nearest[:1]
    while len(order) < len(nearest):
        blocks = nearest.reshape(-1, len(order))
        stride = int(np.median(blocks[1] - order))
        expected = order + stride * np.arange(len(blocks))[:, None]
        follows = np.mean(blocks == expected, axis=1) > 0.5
        run = len(blocks) if follows.all() else int(follows.argmin())
        size = next((n for n in range(run, 1, -1) if len(blocks) % n == 0), None)
        if size is None:
            return None
        order = expected[:size].ravel()
    is_possible = order.min() >= 0 and order.max() < count and len(set(order)) == len(order)
    return order if is_possible else None
