"""One piece of a weight, held against its source."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights.search import Piece
from lab.frontends.weights.stored import CHUNK, Decoded, chunks
from lab.frontends.weights.tally import Standing, Tally

_RELEASE_EVERY = (1 << 25) // CHUNK  # chunks of a very large tensor, between dropping its pages


@dataclass(frozen=True, eq=False)
class Scaling:
    """Factors that are meant to multiply a weight's lines, and the positions along them."""

    lines: Array | None = None
    positions: Array | None = None
    slack: float = 0.0  # how well they are known, as a share
    shift: float = 0.0  # the lines' factors multiply the weight plus this, as in Gemma's norms
    loss: Array | float = 0.0  # further slack, for each position
    is_proven: bool = True  # whether the model is known to cancel them
    meant_for: str = ""  # the matrix whose factors a norm took in vain


@dataclass(frozen=True, eq=False)
class Finding:
    """A piece, and how far its stored values lie from the source's."""

    piece: Piece
    scaling: Scaling = field(default_factory=Scaling)
    is_source_rounded: bool = False  # whether the reference was cast after the candidate was made
    is_rounded_as_sum: bool = False  # whether 1 was added for the cast, and then taken away

    @cached_property
    def tally(self) -> Tally:
        total = self.empty_tally()
        for _, decoded, expected in self.blocks():
            total.add(decoded, expected)
        return total

    @cached_property
    def standing(self) -> Standing:
        return self.tally.standing

    @property
    def is_rescaled(self) -> bool:
        return self.scaling.lines is not None or self.scaling.positions is not None

    def empty_tally(self) -> Tally:
        grid = self.piece.candidate.grid
        return Tally(replace(grid, roundoff=grid.roundoff + self.scaling.slack / 2))

    def blocks(self) -> Iterator[tuple[Array, Decoded, Array]]:
        """Positions among the piece's lines, what is stored there, and what is expected."""
        piece = self.piece
        for done, at in enumerate(chunks(np.arange(len(piece.lines)), piece.length), 1):
            yield at, *self.block(at)
            if done % _RELEASE_EVERY == 0 and piece.reference.array is not None:
                piece.reference.on_release()
        piece.release()

    def proven(self) -> "Finding":
        """The same, with its scaling known to cancel."""
        finding = replace(self, scaling=replace(self.scaling, is_proven=True))
        vars(finding)["tally"] = self.tally  # which saves reading the weight again
        return finding

    def stored(self, at: Array) -> Array:
        """What the candidate holds in some of the piece's lines."""
        return self.piece.candidate.lines(self.piece.view, self.piece.lines[at])

    def expected(self, at: Array) -> Array:
        """What it should hold there, with the scales that were moved."""
        scaling, expected = self.scaling, self.piece.expected(at)
        if scaling.lines is not None:
            expected = (expected + scaling.shift) * scaling.lines[at, None] - scaling.shift
        if scaling.positions is not None:
            expected = expected * scaling.positions
        return expected

    def block(self, at: Array) -> tuple[Decoded, Array]:
        piece, scaling = self.piece, self.scaling
        decoded, expected = piece.candidate.decoded(piece.view, piece.lines[at]), self.expected(at)
        steps = decoded.steps
        if scaling.slack:
            steps = steps + 2 * (scaling.slack + scaling.loss) * np.abs(expected + scaling.shift)
        if piece.offset and (source := piece.reference.grid.format):
            steps = steps + source.spacing(expected)  # the 1 may be added before the cast
        if self.is_rounded_as_sum and not piece.offset and (own := piece.candidate.grid.format):
            steps = steps + own.spacing(expected + 1)
        if self.is_source_rounded and (source := piece.reference.grid.format):
            steps = steps + source.spacing(expected - piece.offset)
        return decoded._replace(steps=steps), expected
