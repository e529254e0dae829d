"""One function for another, and one constant for another."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lab.arithmetic.calls import Call
from lab.engine.causes.fitting import Rank
from lab.engine.causes.mistakes.attention import scalings
from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Node, Piece

Formula = Callable[[Tensor], Tensor]
_MOST_CONSTANTS = 6  # each costs several runs
_EPSILONS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12)
_UNTAGGED = ("gelu", "leaky_relu", "hardtanh", "hardswish", "elu", "mish", "softplus")
_GELUS = ("GELU", "tanh GELU")
_ACTIVATIONS: dict[str, Formula] = {
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "tanh GELU": partial(functional.gelu, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": functional.silu,
    "squared ReLU": lambda x: x.relu().square(),
    "leaky ReLU": functional.leaky_relu,
    "ReLU6": functional.relu6,
    "ELU": functional.elu,
    "Mish": functional.mish,
    "hard swish": functional.hardswish,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def _rounding(name: str, does: str, formula: Formula) -> None:
    @known_mistake(name, f"it {does}", "Round ties to even, as torch.round does.")
    def variants(site: Site) -> Iterator[Piece]:
        return site.calling(lambda _, x: formula(x), "round")


_TO_EVEN = "where the reference rounds them to even"
_rounding(
    "ties_away_from_zero",
    f"rounds ties away from zero, {_TO_EVEN}",
    lambda x: x.sign() * (x.abs() + 0.5).floor(),
)
_rounding("ties_up", f"rounds ties up, {_TO_EVEN}", lambda x: (x + 0.5).floor())
_rounding("truncation", "truncates where the reference rounds", Tensor.trunc)


def _with_argument(
    name: str, change: Callable[[Any], Any], op: Any, *args: Any, **kwargs: Any
) -> Any:
    call = Call(op, args, kwargs)
    return call.with_argument(name, change(call[name])).run()


@known_mistake(
    "huber", "it computes Huber's loss, which is smooth L1 times beta", "Divide the loss by beta."
)
def huber(site: Site) -> Iterator[Piece]:
    return site.calling(lambda _, *args: torch.ops.aten.huber_loss(*args), "smooth_l1_loss")


@known_mistake(
    "align_corners",
    "the two sides differ in align_corners",
    "Set align_corners as the reference does.",
)
def align_corners(site: Site) -> Iterator[Piece]:
    names = {n.name for n in site.piece.nodes if n.name.startswith(("upsample_", "grid_sampler"))}
    flip = partial(_with_argument, "align_corners", lambda given: not given)
    return site.calling(flip, *(name for name in names if "nearest" not in name))


@known_mistake(
    "gelu_approximation",
    "one side computes GELU exactly, and the other by its tanh approximation",
    "Set GELU's approximation as the reference does.",
    backward=True,
)
def gelu_approximation(site: Site) -> Iterator[Piece]:
    if site.is_backward:
        flip = partial(_with_argument, "approximate", lambda a: "tanh" if a == "none" else "none")
        yield from site.calling(flip, "gelu_backward")
        return
    for own, other in (_GELUS, _GELUS[::-1]):
        if places := _activations(site).get(own):
            yield site.with_formulas((x, y, _ACTIVATIONS[other]) for x, y in places)


@known_mistake("activation", "it has another activation", "Use the reference's activation.")
def activation(site: Site) -> Iterator[Variant]:
    for own, places in _activations(site).items():
        for other, formula in _ACTIVATIONS.items():
            if other != own and (own, other) not in (_GELUS, _GELUS[::-1]):
                make = partial(site.with_formulas, [(x, y, formula) for x, y in places])
                yield Variant(make, f"it computes {other} where the reference computes {own}")


def _activations(site: Site) -> dict[str, list[tuple[int, int]]]:
    """Where each known activation goes from and to. It is known by value, however written."""

    def is_pointwise(node: Node) -> bool:
        return torch.Tag.pointwise in getattr(node.aten, "tags", ()) or node.name in _UNTAGGED

    found: dict[str, list[tuple[int, int]]] = {}
    for node in filter(is_pointwise, site.piece.nodes):
        y = node.results[0]
        for x in site.ancestors(y, is_pointwise)[1:12]:
            if name := _activation_between(site, x, y):
                found.setdefault(name, []).append((x, y))
    return found


def _activation_between(site: Site, x: int, y: int) -> str | None:
    if site.shape(x) != site.shape(y) or not all(
        v in site.values and site.is_data(v) for v in (x, y)
    ):
        return None
    before, after = (site.values[value].flatten()[:512] for value in (x, y))
    # On positive values alone, a plain square would pass for a squared ReLU.
    if before.is_complex() or not (before < 0).any() or torch.equal(before, after):
        return None
    fits = (
        name for name, f in _ACTIVATIONS.items() if torch.allclose(f(before), after, 1e-6, 1e-7)
    )
    return next(fits, None)


@known_mistake("constant", "", "Use the reference's value.", backward=True)
def constant(site: Site) -> Iterator[Variant]:
    """One for each float that the reference passes to torch."""
    named = set(scalings(site))
    nodes = [node for node in site.piece.nodes if node not in named]
    found = dict.fromkeys(each for node in nodes for each in _constants(node).values())
    if site.is_deep:
        found = {each: None for each in found if each[0] == "epsilon"}
    for name, value in sorted(found, key=lambda each: each[0] != "epsilon")[:_MOST_CONSTANTS]:
        if name == "epsilon":
            guesses = tuple(guess for guess in _EPSILONS if guess != value)
        else:
            guesses = (value / 2, value * 2, 1 - value) if value else (0.1,)
        what = f"the constant {value:g}" if name == "constant" else name
        make = partial(_with_constant, site, nodes, (name, value))
        fix = f"Set {'it' if name == 'constant' else name} to {value:g}, as the reference has it."
        rank = Rank.GENERAL if name == "constant" else Rank.KNOWN
        yield Variant(make, f"it behaves as if {what} were {{}}", guesses, name, rank, fix)


def _constants(node: Node) -> dict[str, tuple[str, float]]:
    """What to call each float among a node's arguments, and its value, by its schema name."""
    found = {}
    for key, value in node.named_arguments.items():
        if type(value) is float and abs(value) < 1e4:  # a mask's fill has no best fit
            guards = any(word in node.name for word in ("add", "clamp", "norm"))
            is_small = guards and 0 < value <= 1e-2 and key != "momentum"
            is_plain = key in (
                "other",
                "self",
                "exponent",
                "min",
                "max",
                "value",
                "s",
                "fill_value",
            )
            found[key] = (
                "epsilon" if key == "eps" or is_small else "constant" if is_plain else key,
                value,
            )
    return found


def _with_constant(
    site: Site, nodes: list[Node], constant: tuple[str, float], other: float
) -> Piece:
    keys = {
        node: [key for key, each in _constants(node).items() if each == constant] for node in nodes
    }
    return site.with_ops(
        {n: partial(n.run_with, dict.fromkeys(each, other)) for n, each in keys.items() if each}
    )
