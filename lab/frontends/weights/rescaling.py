"""Scales that AWQ and SmoothQuant move from one layer to the next, which is no fault.

A norm, or the outputs of a matrix, are divided by a factor for each channel, and the inputs of the
matrices that follow are multiplied by it. Factors count as moved only if both halves are found,
and are proven only if the model's wiring is known to join them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import names
from lab.frontends.weights.findings import Finding, Scaling
from lab.frontends.weights.search import Piece
from lab.frontends.weights.stored import slope
from lab.frontends.weights.wiring import Wiring

_SAME_INPUT = ({"q", "k", "v"}, {"gate", "up"})


class _Factors(NamedTuple):
    """By which the outputs of a layer were multiplied, and how well they are known."""

    values: Array
    slack: float
    piece: Piece | None = None  # None for those that a matrix applies to its own inputs
    shift: float = 0.0  # what a norm adds to its stored weight before it multiplies
    loss: Array | float = 0.0  # further slack for each channel, where that sum cancels


class _Move(NamedTuple):
    source: _Factors
    inputs: Array  # the factors that undo it, one for each input of the matrix that follows


def with_moved_scales(findings: Sequence[Finding], wiring: Wiring) -> list[Finding]:
    """The findings, with those that moved scales explain judged again."""
    suspects = [each.piece for each in findings if not each.tally.is_nearest]
    matrices = [piece for piece in suspects if not piece.reference.is_vector]
    norms = [factors for piece in suspects for factors in _norm_factors(piece, wiring)]
    failing = [each.piece for each in findings if each.standing != "rounded"]
    prescaled = any(piece.candidate.input_scales is not None for piece in matrices)
    if len(failing) + len(norms) + prescaled < 2:
        return list(findings)
    pieces = [each.piece for each in findings]
    fitted = {piece: _fit_inputs(piece) for piece in matrices if piece in failing}
    moves = _moves(fitted, norms, wiring)
    moves |= dict(_shared_inputs(moves, pieces))
    outputs = [
        factors
        for piece in fitted
        if names.role(piece.reference.name) in ("v", "up", None)
        if (factors := _output_factors(piece, moves.get(piece)))
    ]
    left = {piece: fit for piece, fit in fitted.items() if piece not in moves}
    moves |= _moves(left, outputs, wiring)
    unproven = _reach_all_readers(moves, pieces, wiring)
    used = {move.source.piece: move.source for move in moves.values() if move.source.piece}
    by_layer = {names.layer(piece.reference.name): factors for piece, factors in used.items()}

    in_vain = _folded_in_vain({p: fit for p, fit in left.items() if p not in moves}, failing)

    def judged(finding: Finding) -> Finding:
        piece, name = finding.piece, finding.piece.reference.name
        own, move = used.get(piece), moves.get(piece)
        if names.is_bias(name) and (beside := by_layer.get(names.layer(name))):
            own = beside._replace(shift=0.0) if len(beside.values) == len(piece.lines) else None
        if own is None and move is None:
            return (
                Finding(piece, Scaling(meant_for=in_vain[piece])) if piece in in_vain else finding
            )
        slack = (own.slack if own else 0.0) + (move.source.slack if move else 0.0)
        scaling = Scaling(
            lines=own and own.values,
            positions=move and move.inputs,
            slack=slack,
            shift=own.shift if own else 0.0,
            loss=move.source.loss if move else 0.0,
            is_proven=not any(f and f.piece in unproven for f in (own, move and move.source)),
        )
        return Finding(piece, scaling)

    return [judged(finding) for finding in findings]


def _folded_in_vain(fitted: dict[Piece, Array], failing: Sequence[Piece]) -> dict[Piece, str]:
    """Norms that would undo a matrix's factors in another place or convention, with that matrix."""
    unknown = Wiring({}, ())
    norms = [factors for piece in failing for factors in _norm_factors(piece, unknown)]
    moves = _moves(fitted, norms, unknown).items()
    return {m.source.piece: piece.reference.name for piece, m in moves if m.source.piece}


def _roundoff(piece: Piece) -> float:
    grids = piece.candidate.grid, piece.reference.grid
    return 3 * max((grid.format.unit_roundoff for grid in grids if grid.format), default=0.0)


def _norm_factors(piece: Piece, wiring: Wiring) -> Iterator[_Factors]:
    """Those on what a norm multiplies by, in each convention that it may have."""
    if not piece.reference.is_vector or names.is_bias(piece.reference.name):
        return
    values, expected = piece.candidate.lines(piece.view, piece.lines)[:, 0], piece.expected()[:, 0]
    roundoff = _roundoff(piece)
    for shift in (offset - piece.offset for offset in wiring.offsets(piece.reference.name)):
        with np.errstate(all="ignore"):
            factors = np.where(values == expected, 1, (values + shift) / (expected + shift))
            cancelled = np.nan_to_num(np.abs(values / (values + shift)), posinf=0)
        if _is_plausible(factors):
            loss = roundoff / 3 * np.maximum(cancelled - 1, 0) if shift else 0.0
            yield _Factors(factors, roundoff, piece, shift, loss)


def _is_plausible(factors: Array) -> bool:
    return bool(np.all(np.isfinite(factors) & (factors > 0)) and np.ptp(factors) > 0)


@np.errstate(all="ignore")
def _fit_inputs(piece: Piece) -> Array:
    """The logarithm of the factor on each input, from up to a thousand lines."""
    at = np.arange(0, len(piece.lines), -(-len(piece.lines) // 1024))
    values, expected = piece.candidate.lines(piece.view, piece.lines[at]), piece.expected(at)
    piece.release()
    # Each line gets the same say, so that factors on the outputs do not disturb the fit.
    values, expected = (
        each / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 1e-30)
        for each in (values, expected)
    )
    return np.asarray(np.log(slope(values, expected, 0)))


@np.errstate(all="ignore")
def _output_factors(piece: Piece, move: _Move | None) -> _Factors | None:
    parts = []
    for _, decoded, expected in Finding(piece, Scaling(None, move and move.inputs)).blocks():
        source = expected.astype(np.float64)
        size = np.square(source).sum(1)
        factors = np.where(size > 0, (decoded.values * source).sum(1) / size, 1)
        left = np.square(decoded.values - factors[:, None] * source).mean(1)
        parts.append((factors, np.sqrt(left / size) / factors))
    factors, errors = (np.concatenate(each) for each in zip(*parts, strict=True))
    if not _is_plausible(factors):
        return None
    return _Factors(factors, 5 * float(np.nanmedian(errors)) + _roundoff(piece), piece)


def _moves(
    fitted: dict[Piece, Array], sources: Sequence[_Factors], wiring: Wiring
) -> dict[Piece, _Move]:
    """For each matrix, the source whose inverse accounts for most of its inputs' factors."""
    moves = {}
    for piece, logs in fitted.items():
        known = np.isfinite(logs)
        if known.mean() < 0.5:
            continue
        least = 0.6 * float(np.std(logs[known]))
        for source in _sources_of(piece, sources, wiring):
            is_known = wiring.writer(piece.reference.name) is not None
            for inputs in _repeated(
                1 / source.values, len(logs), wiring.queries if is_known else None
            ):
                left = float(np.std((logs - np.log(inputs))[known]))
                if left < least and (len(inputs) == len(source.values) or not source.shift):
                    least, moves[piece] = left, _Move(source, inputs)
    return moves


def _sources_of(piece: Piece, sources: Sequence[_Factors], wiring: Wiring) -> Iterator[_Factors]:
    """The factors that may reach a matrix's inputs."""
    if (scales := piece.candidate.input_scales) is not None:
        yield _Factors(scales, piece.candidate.grid.roundoff)
        return
    for source in sources:
        writer = source.piece or piece
        if writer is not piece and wiring.may_feed(writer.reference.name, piece.reference.name):
            yield source


def _repeated(factors: Array, count: int, queries: int | None) -> Iterator[Array]:
    """As they are, or with each head's repeated for the query heads that share its values."""
    if len(factors) == count:
        yield factors
    elif count % len(factors) == 0:
        for head in (count // queries,) if queries else (8, 16, 32, 64, 80, 96, 128, 256):
            if head and len(factors) % head == 0:
                yield factors.reshape(-1, head).repeat(count // len(factors), 0).ravel()


def _reach_all_readers(
    moves: dict[Piece, _Move], pieces: Sequence[Piece], wiring: Wiring
) -> set[Piece]:
    """Give each known reader its writer's move, and return the writers that are left in doubt."""
    by_name = {m.source.piece.reference.name: m for m in moves.values() if m.source.piece}
    unproven = set()
    for piece in pieces:
        wired = by_name.get(wiring.writer(piece.reference.name) or "")
        move = wired or moves.get(piece)
        if not (move and (writer := move.source.piece)):
            continue
        # The factors must lie along the reader's inputs, and along the writer's outputs.
        is_turned = piece.reference_view.is_transposed or writer.reference_view.is_transposed
        is_prescaled = piece.candidate.input_scales is not None
        if wired and piece.length == len(move.inputs) and not (is_turned or is_prescaled):
            moves[piece] = wired
        else:
            unproven.add(writer)
    return unproven


def _shared_inputs(
    moves: dict[Piece, _Move], pieces: Sequence[Piece]
) -> Iterator[tuple[Piece, _Move]]:
    """A matrix that reads a rescaled norm needs its factors, whether or not it got them."""

    def input_of(piece: Piece) -> tuple[str, int, int] | None:
        name = names.plain(piece.reference.name)
        group = next(
            (at for at, roles in enumerate(_SAME_INPUT) if names.role(name) in roles), None
        )
        return None if group is None else (name.rsplit(".", 2)[0], group, piece.length)

    known = {input_of(piece): move for piece, move in moves.items() if move.source.piece}
    for piece in pieces:
        if piece not in moves and (key := input_of(piece)) and key in known:
            yield piece, known[key]
