"""Mistakes in rotary embeddings. A rotation is recognised by its cosines and sines."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Node, Piece

_MOVES = ("neg", "cat", "stack", "flip", "roll", "index_select")
_JOINS = ("add", "sub", "cat", "stack")


@dataclass(frozen=True)
class _Rotation:
    """One tensor, such as the queries, turned from `x` into `y`."""

    x: int
    y: int
    angles: Tensor
    terms: Mapping[Node, tuple[int, Callable[[Tensor], Tensor]]]  # which operand is cos or sin

    @property
    def axis(self) -> int | None:
        """Of the positions."""
        return max((i for i, n in enumerate(self.angles.shape[:-1]) if n > 1), default=None)

    @property
    def frequencies(self) -> Tensor:
        assert self.axis is not None
        steps = self.angles.diff(dim=self.axis)
        steps = (steps + math.pi).remainder(2 * math.pi) - math.pi
        steps = steps.reshape(-1, steps.shape[-1])
        is_step = (steps[:, 0] - steps[:, 0].median()).abs() < 0.1  # positions may stall in padding
        return steps[is_step].mean(0)

    @property
    def positions(self) -> Tensor:
        slowest = int(self.frequencies.abs().argmin())
        return (self.angles[..., slowest, None] / self.frequencies[slowest]).round()

    def turned(self, angles: Tensor) -> dict[Node, Callable[..., Tensor]]:
        def term(slot: int, wave: Callable[[Tensor], Tensor], *operands: Tensor) -> Tensor:
            return operands[1 - slot] * wave(angles)

        return {node: partial(term, *each) for node, each in self.terms.items()}


def _rotations(site: Site) -> list[_Rotation]:
    factors = [
        (node, slot)
        for node in site.nodes("mul")
        for slot, value in enumerate(node.reads if len(node.reads) == 2 else ())
        if value in site.values and site.values[value].ndim and site.values[value].numel() > 1
        if site.is_data(node.reads[1 - slot]) and site.values[value].abs().max() < 1.01
    ]
    found, used = [], set[Node]()
    for position, (node, slot) in enumerate(factors):
        if node not in used and (
            rotation := _rotation(site, node, slot, factors[position : position + 6])
        ):
            found.append(rotation)
            used |= rotation.terms.keys()
    return found


def _rotation(
    site: Site, first: Node, slot: int, factors: list[tuple[Node, int]]
) -> _Rotation | None:
    def table(node: Node, slot: int) -> Tensor:
        return site.values[node.reads[slot]]

    def origins(node: Node, slot: int) -> list[int]:
        return site.ancestors(node.reads[1 - slot], lambda n: n.is_view or n.name in _MOVES)

    own = table(first, slot)
    alike = [each for each in factors if table(*each).shape == own.shape]
    other = next((e for e in alike if (own**2 + table(*e) ** 2 - 1).abs().max() < 0.02), None)
    if other is None:
        return None
    shared = [value for value in origins(first, slot) if value in origins(*other)]
    widths = own.shape[-1], 2 * own.shape[-1]
    x = next((value for value in shared if site.shape(value)[-1] in widths), None)
    if x is None:
        return None
    cos, sin = sorted((own, table(*other)), key=lambda t: -float(t.mean()))
    terms = {
        node: (slot, torch.cos if torch.equal(table(node, slot), cos) else torch.sin)
        for node, slot in alike
        if x in origins(node, slot)
    }
    made = {node.results[0] for node in terms}
    for node in site.piece.nodes:
        y = node.results[0]
        is_after = y > max(made) and site.shape(y) == site.shape(x)
        if is_after and made <= set(site.ancestors(y, lambda n: n.is_view or n.name in _JOINS)):
            return _Rotation(x, y, torch.atan2(sin, cos), terms)
    return None


@known_mistake(
    "rotary_layout",
    "its rotary embedding pairs the other channels: interleaved for half-split, or the reverse",
    "Rotate the same pairs as the reference, or permute the rows of the q and k weights to suit.",
)
def rotary_layout(site: Site) -> Iterator[Piece]:
    rotations = _rotations(site)
    for is_inverse in (False, True) if rotations else ():
        edits = {}
        for rotation in rotations:
            order = torch.arange(site.shape(rotation.x)[-1]).view(-1, 2).T.flatten()
            there, back = (order.argsort(), order) if is_inverse else (order, order.argsort())
            edits[rotation.x] = partial(torch.index_select, dim=-1, index=there)
            edits[rotation.y] = partial(torch.index_select, dim=-1, index=back)
        yield site.with_edits(edits)


@known_mistake("rotary_base", "", "Take the rotary base (rope_theta) from the reference's config.")
def rotary_base(site: Site) -> Iterator[Variant]:
    rotations = [rotation for rotation in _rotations(site) if rotation.axis is not None]
    pairs = site.shape(rotations[0].x)[-1] // 2 if rotations else 0
    if pairs < 2 or not 0 < (slowest := float(rotations[0].frequencies.abs().min())) < 1:
        return
    base = slowest ** (-pairs / (pairs - 1))

    def make(other: float) -> Piece:
        ops: dict[Node, Callable[..., Tensor]] = {}
        for rotation in rotations:
            own = rotation.frequencies
            changed = own.sign() * own.abs() ** (math.log(other) / math.log(base))
            ops |= rotation.turned(rotation.angles + rotation.positions * (changed - own))
        return site.with_ops(ops)

    guesses = tuple(g for g in (1e3, 1e4, 5e4, 1e5, 5e5, 1e6) if abs(g / base - 1) > 0.05)
    yield Variant(
        make, f"it behaves as if the rotary base were {{}}, not about {base:,.0f}", guesses
    )


@known_mistake(
    "rotary_scaling",
    "it leaves out the reference's scaling of the rotary frequencies",
    "Scale the frequencies as rope_scaling or rope_parameters in the reference's config says.",
)
def rotary_scaling(site: Site) -> Iterator[Piece]:
    """Unscaled, they are the powers of one ratio, which the two fastest keep under any scaling."""
    ops: dict[Node, Callable[..., Tensor]] = {}
    for rotation in (each for each in _rotations(site) if each.axis is not None):
        own = rotation.frequencies
        speeds, ranks = own.abs().unique(return_inverse=True)
        base = float(f"{(speeds[-1] / speeds[-2]) ** len(speeds):.4g}")
        plain = own.sign() * base ** ((ranks.double() + 1) / len(speeds) - 1)
        if not torch.allclose(plain, own, rtol=0.01, atol=0):
            ops |= rotation.turned(rotation.angles + rotation.positions * (plain - own))
    if ops:
        yield site.with_ops(ops)


@known_mistake(
    "rotary_offset", "", "Count positions as the reference does, from the length of the cache."
)
def rotary_offset(site: Site) -> Iterator[Variant]:
    rotations = [rotation for rotation in _rotations(site) if rotation.axis is not None]

    def make(moved: list[_Rotation], offset: float) -> Piece:
        turned = (each.turned(each.angles + offset * each.frequencies) for each in moved)
        return site.with_ops({node: op for ops in turned for node, op in ops.items()})

    if rotations:
        start, length = (
            float(rotations[0].positions.min()),
            rotations[0].angles.shape[rotations[0].axis or 0],
        )
        reach = (1, 2) if site.is_deep else (1, 2, 3, 4, 5, 6, 7, 8, 16, length)
        guesses = tuple({float(sign * n) for n in reach for sign in (1, -1)} | {-start or 1.0})
        yield Variant(partial(make, rotations), "its rotary positions are off by {}", guesses)
    if len(rotations) > 1:
        text = "the rotary positions of its queries are off by {} against those of its keys"
        yield Variant(partial(make, rotations[::2]), text, guesses)
