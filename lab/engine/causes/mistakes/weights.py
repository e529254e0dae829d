"""Weights that were loaded wrongly."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from lab.engine.causes.fitting import Rank
from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Piece
from lab.engine.tape.trace import Trace
from lab.engine.tape.weights import are_equal
from lab.files.layout import listed

_MOST = 8  # weights to try, one by one
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_NO_LOGIT = -1e4


def _matrices(site: Site) -> list[tuple[str, int]]:
    """Those that a matmul takes as its second operand: weights, or a kernel's inputs."""
    names = {value: name for name, value in site.weights.items()}
    operands = (
        site.ancestors(n.reads[-1], lambda n: n.is_view)[-1] for n in site.nodes("mm", "addmm")
    )
    leaves = dict.fromkeys(
        v for v in operands if v in site.piece.tape.leaves and len(site.shape(v)) == 2
    )
    return [] if site.is_deep else [(names.get(v, "a weight"), v) for v in leaves][-_MOST:]


@known_mistake("transposed_weight", "", "Transpose that weight as it is loaded.")
def transposed_weight(site: Site) -> Iterator[Variant]:
    for name, value in _matrices(site):
        if len(set(site.shape(value))) == 1:
            yield Variant(partial(site.with_edits, {value: torch.t}), f"it has {name} transposed")
        else:
            edit = {value: lambda w: w.T.reshape(w.shape)}
            yield Variant(
                partial(site.with_edits, edit), f"it has {name} transposed, and reshaped to fit"
            )
            edit = {value: lambda w: w.reshape(w.shape[::-1]).T}
            yield Variant(
                partial(site.with_edits, edit), f"it has {name} reshaped instead of transposed"
            )


@known_mistake(
    "permuted_weight",
    "a projection has its output channels in an order that the next step does not allow for",
    "Order that weight's rows as the reference does, or permute what reads them alike.",
)
def permuted_weight(site: Site) -> Iterator[Piece]:
    if site.are_exchanged:
        return
    held = site.held_edits
    singly = [{value: edit} for value, edit in held.items()] if len(held) > 1 else []
    for edits in [*singly, held] if held else ():
        yield site.with_edits(edits)


@known_mistake("parameter", "", "Load that tensor again from the reference's checkpoint.")
def parameter(site: Site) -> Iterator[Variant]:
    yield from _own_weights(site)
    yield from _unused_weights(site)
    yield from _misplaced_weights(site)


def _own_weights(site: Site) -> Iterator[Variant]:
    """The reference with the candidate's own weights, where those have other values."""
    leaves, differing = site.piece.tape.leaves, {}
    for name, value in site.weights.items():
        found = _counterpart(site, name, leaves[value])
        if found and not are_equal(found[1], leaves[value]):
            differing[name] = found
    if not differing:
        return
    make = partial(_with_weights, site, {name: own for name, (_, own) in differing.items()})
    (name, (own_name, own)), *others = differing.items()
    if not others and (kind := _rearrangement(own, leaves[site.weights[name]])):
        yield Variant(make, f"it has {own_name} {kind[1]}", name=kind[0], rank=Rank.SEEN)
    own_names = [own_name for own_name, _ in differing.values()]
    if site.quantised and all(
        are_equal(site.quantised(n, t), leaves[site.weights[n]]) for n, (_, t) in differing.items()
    ):
        text = f"it has not quantised {listed(own_names, 3)} to the declared format"
        fix = "Quantise the candidate, or leave the weights' format out of arithmetic."
        yield Variant(make, text, name="not_quantised", rank=Rank.SEEN, fix=fix)
        return
    if (origin := weight_with_values(site.trace, own)) == own_name:
        text = f"it uses {origin}, where {name} belongs"
    elif origin:
        text = f"its {own_name} holds the reference's {origin}, where {name} belongs"
    elif own_names == list(differing):
        text = f"it holds other values than the reference in {listed(own_names, 3)}"
    else:
        text = f"it uses {listed(own_names, 3)}, with other values, for {listed([*differing], 3)}"
    yield Variant(make, text, rank=Rank.SEEN)


def weight_with_values(trace: Trace, tensor: Tensor) -> str | None:
    """The name of the reference's only weight that has these values."""
    names = [
        name
        for name, weight in _stored(trace).items()
        if weight.shape == tensor.shape and are_equal(tensor, weight)
    ]
    return names[0] if len(names) == 1 else None


def _stored(trace: Trace) -> dict[str, Tensor]:
    leaves = trace.tape.leaves
    return {name: leaves[value] for name, value in trace.weights.items() if value in leaves}


def _with_weights(site: Site, tensors: Mapping[str, Tensor]) -> Piece:
    def instead(tensor: Tensor, own: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float64)

    return site.with_edits({site.weights[n]: partial(instead, t) for n, t in tensors.items()})


def _unused_weights(site: Site) -> Iterator[Variant]:
    """Each vector in turn has the value at which it does nothing."""
    vectors = [name for name, value in site.weights.items() if len(site.shape(value)) <= 1]
    fix = "Use that parameter where the reference does."
    for name in site.affordable(vectors[::-1]):
        value = site.weights[name]
        edit = partial(torch.full_like, fill_value=_neutral(site, name))
        make = partial(site.with_edits, {value: edit})
        yield Variant(make, f"it leaves out {name}", rank=Rank.GENERAL, fix=fix)


def _neutral(site: Site, name: str) -> float:
    """A term does nothing at 0, a factor at 1, and a logit that joins others far below them."""
    value = site.weights[name]
    uses = {
        node.name
        for node in site.steps
        if any(value in site.ancestors(read, lambda n: n.is_view) for read in node.reads)
    }
    if "cat" in uses:
        return _NO_LOGIT
    return 0.0 if name.endswith(("bias", "mean")) or uses & {"add", "sub"} else 1.0


def _misplaced_weights(site: Site) -> Iterator[Variant]:
    """Other weights of the reference stand in the place of the region's own."""
    stored = _stored(site.trace)
    options = [
        (text, {name: stored[other] for name, other in moves.items()})
        for text, moves in (*_other_blocks(site), *_exchanges(site), *_substitutes(site))
        if all(o in stored and stored[o].shape == stored[n].shape for n, o in moves.items())
    ]
    for text, tensors in site.affordable(options):
        yield Variant(partial(_with_weights, site, tensors), text, rank=Rank.SEARCHED)


_Moves = Iterator[tuple[str, dict[str, str]]]  # words, and the weight that stands in each place


def _other_blocks(site: Site) -> _Moves:
    own = {_block(name) for name in site.weights} - {""}
    if len(own) != 1 or len(site.weights) == 1:
        return
    block = own.pop()
    inside = [name for name in site.weights if _block(name) == block]
    for other in dict.fromkeys(map(_block, site.trace.weights)):
        if other != block:
            text = f"it has the weights of {other[:-1]}, where those of {block[:-1]} belong"
            yield text, {name: other + name.removeprefix(block) for name in inside}


def _block(name: str) -> str:
    """A weight's name as far as its block's number, such as `layers.3.`, or nothing."""
    number = _BLOCK_NUMBER.search(name)
    return name[: number.end() + 1] if number else ""


def _exchanges(site: Site) -> _Moves:
    for first, second in () if site.is_deep else combinations(site.weights, 2):
        yield f"it has {first} and {second} exchanged", {first: second, second: first}


def _substitutes(site: Site) -> _Moves:
    """Weights whose names differ least come first, as neighbours are the likeliest mix-ups."""
    names = list(site.weights)[-_MOST:]
    pairs = [(name, other) for name in names for other in site.trace.weights if other != name]
    pairs.sort(key=lambda pair: len(set(pair[0].split(".")) ^ set(pair[1].split("."))))
    for name, other in pairs:
        yield f"it uses {other}, where {name} belongs", {name: other}


def _counterpart(site: Site, name: str, weight: Tensor) -> tuple[str, Tensor] | None:
    """The candidate's tensor of that name, or else its only one of that part and shape."""
    fitting = {n: t for n, t in site.own_weights.items() if t.shape == weight.shape}
    if name in fitting:
        return name, fitting[name]
    part = name.rpartition(".")[2]
    rivals = [
        n for n, v in site.weights.items() if n.endswith(part) and site.shape(v) == weight.shape
    ]
    if len(rivals) > 1:
        return None
    alike = [
        (n, t)
        for n, t in fitting.items()
        if n.rpartition(".")[2] == part or len(site.own_weights) == 1
    ]
    return alike[0] if len(alike) == 1 else None


def _rearrangement(own: Tensor, weight: Tensor) -> tuple[str, str] | None:
    """The cause's name and some words, if the values are the same in another order."""
    if own.ndim == 2 and own.shape[0] == own.shape[1] and are_equal(own.T, weight):
        return "transposed_weight", "transposed"
    for axis, size in enumerate(own.shape):
        if are_equal(own.roll(size // 2, axis), weight):
            return "swapped_halves", "with its halves swapped"
    if are_equal(own.flatten().sort().values, weight.detach().flatten().sort().values):
        return "permuted_weight", "with the right values in another order"
    return None
