"""A model's culprit: the ops between the tensors that were matched, or else its submodule."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from lab.engine.layers.alignment import TapeRegion
from lab.engine.layers.sites import Site
from lab.engine.tape import trees
from lab.engine.tape.tape import Piece
from lab.engine.tape.taps import snapshot
from lab.frontends.pytorch.trial import Trial
from lab.reproducers.calls import CallWriter, places
from lab.reproducers.folder import UncapturedError
from lab.reproducers.pairs import Pair, call_program, masked, reference_program
from lab.reproducers.programs import Data, Program, is_equal
from lab.reproducers.recording import Recording
from lab.reproducers.shrinking import widened


def recorded(trial: Trial, region: TapeRegion) -> Pair:
    site, data = region.site, Data()
    target = site.held[0] if site.held else site.actual()
    if site.is_repeat:  # a step is left out, so the candidate has no op here
        candidate = Program.of_leaf(data.add("x", target, is_activation=True))
        return _pair(trial, region, site, region.piece, candidate, data)
    known: dict[str, Tensor] = {}
    for pin in region.alignment.pinned.values():
        if pin.held and pin not in region.pins.unpinned:
            known |= _calls(trial, pin.name, pin.held[0])
    targets = _calls(trial, f"{site.name} itself", target)
    recording = Recording.of(trial, known | targets)
    actual, _ = region.values() or (None, None)
    for candidate in recording.programs(list(targets), data):
        pair = _pair(trial, region, site, region.piece, candidate, data)
        if actual is not None and pair.is_like(widened(actual)):
            return pair
    raise UncapturedError("its recorded ops give another result than it does")


def imported(trial: Trial, region: TapeRegion, layer: str, why: str) -> Pair:
    """The submodule's own call, beside the reference's ops from its arguments to its result."""
    pins = [pin for pin in region.alignment.pinned.values() if pin.held and pin.role == "output"]
    later = sorted(
        (pin for pin in pins if pin.value >= region.site.value), key=lambda pin: pin.value
    )
    module = trial.candidate.modules.by_name().get(layer)
    if module is None or region.role != "output":
        raise UncapturedError(why)
    calls = _watched(trial, module)
    found = (
        (site, arguments, code)
        for site in later
        for arguments, returned in calls
        for code, tensor in returned
        if site.held and is_equal(site.held[0], tensor)
    )
    if (first := next(found, None)) is None:
        raise UncapturedError(why)
    site, (args, kwargs), code = first
    data, given = Data(), trees.tensors((args, kwargs)).values()
    names = {id(t): data.add("x", t, is_activation=True) for t in given}
    writer = CallWriter(module, names)
    call = writer.written(trial.seed, False, [writer.call(args, kwargs), f"return {code}"], why)
    sources = [p for p in pins if p.held and any(is_equal(p.held[0], t) for t in given)]
    feeds = {pin.value: pin.actual() for pin in sources if pin is not site}
    piece = Piece.of(region.piece.tape, {site.name: site.value}, feeds)
    candidate = call_program(call, writer.parameters, data, trial.run.devices)
    return _pair(trial, region, site, piece, candidate, data)


def _pair(
    trial: Trial, region: TapeRegion, site: Site, piece: Piece, candidate: Program, data: Data
) -> Pair:
    if site.choice:
        raise UncapturedError("its fault is in the indices that it picks")
    if site.held:
        candidate = candidate.laid_out(site.held[1], site.held[0].shape, data)
    reference = _reference(trial, region, piece, data)
    kept = region.setting.trace.positions_of(site.value).kept
    sides = masked(candidate, kept, data), masked(reference, kept, data)
    return Pair(*sides, data.tensors, data.activations, trial.arithmetic, trial.seed)


def _reference(trial: Trial, region: TapeRegion, piece: Piece, data: Data) -> Program:
    """It reads each pin as the candidate holds it, so that one cut serves both."""
    pins, weights = region.alignment.pinned, region.setting.trace.weights
    read: dict[int, Program] = {}
    for value, feed in piece.feeds.items():
        held = pins[value].held
        if held and is_equal(held[1](held[0]), feed) and not is_equal(held[0], feed):
            name = data.share(pins[value].name, held[0], is_activation=True)
            read[value] = Program.of_leaf(name).laid_out(held[1], held[0].shape, data)

    def label(value: int) -> tuple[str, bool]:
        if value in piece.feeds:
            return pins[value].name, True
        name = next((name for name, each in weights.items() if each == value), "constant")
        return f"reference_{name}", value in piece.tape.activations

    feeds = {value: feed for value, feed in piece.feeds.items() if value not in read}
    program = reference_program(replace(piece, feeds=feeds), label, data)
    nodes, leaves = [], dict(program.leaves)
    for value, steps in read.items():
        nodes += [*steps.nodes[:-1], replace(steps.nodes[-1], results=(value,))]
        leaves |= steps.leaves
    return replace(program, nodes=[*nodes, *program.nodes], leaves=leaves)


def _calls(trial: Trial, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The tensor, or the steps of cached decoding that were joined to make it."""
    parts = next((tap.parts for tap in trial.run.taps if tap.value is tensor), ())
    return {f"{name} {step}": tap.value for step, tap in enumerate(parts, 1)} or {name: tensor}


def _watched(trial: Trial, module: Any) -> list[tuple[Any, list[tuple[str, Tensor]]]]:
    """What each call of a submodule was given, and the tensors that it returned."""
    given, returned = list[Any](), list[list[tuple[str, Tensor]]]()

    def copied(_: str, leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    def results(output: Any) -> Iterator[tuple[str, Tensor]]:
        return ((code, snapshot(t)) for code, t in places(output) if isinstance(t, Tensor))

    def before(_: Any, args: Any, kwargs: Any) -> None:
        given.append(trees.rebuilt((args, kwargs), copied))

    with (
        module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
        module.register_forward_hook(lambda _, __, out: returned.append(list(results(out)))),
    ):
        trial.rerun()
    return list(zip(given, returned, strict=False))
