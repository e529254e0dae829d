"""The reference's run, on tape, with the places at which a candidate's taps could match it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import without_dispatch, without_function_modes
from lab.arithmetic.scopes import Timeline
from lab.engine.budget.promotion import Watch, dry_run, promoted
from lab.engine.budget.reference import Tensors
from lab.engine.tape.choices import Choice, Chooser, is_valid
from lab.engine.tape.layouts import Sketch, sketch
from lab.engine.tape.masks import Mask, Positions
from lab.engine.tape.tape import Piece, Tape
from lab.engine.tape.taps import Recorder, Tap, numbered
from lab.engine.tape.tracing import Tracer

Forward = Callable[[], AbstractContextManager[None]]
"""A program runs its forward pass inside this."""


class UntraceableError(Exception):
    """A tape would not replay the reference truly. The message is a clause that says why."""


@dataclass(frozen=True)
class Traceable:
    """A reference. `run` takes the dtype to compute in, and a `Forward`."""

    run: Callable[[torch.dtype, Forward], Tensors]
    modules: Mapping[str, nn.Module]
    inputs: Sequence[Tensor]
    state: Mapping[str, Tensor]  # parameters and buffers, which `run` reads or copies
    tables: Sequence[Tensor] = ()  # those of them that stay wide
    mask: Mask = field(default_factory=Mask)
    resized: Traceable | None = None  # the same on the mask's resized inputs


@dataclass(frozen=True)
class Trace:
    """Values are the tape's."""

    tape: Tape
    results: dict[str, int]
    layers: dict[str, int]  # what the reference's own layers received and returned, by name
    sketches: dict[int, Sketch]  # of every activation that the reference's code held
    gradients: dict[int, int]  # of those activations
    weights: dict[str, int]
    choices: list[Choice]
    layer_inputs: dict[int, int | None]  # by each layer's result; None for an input of the model
    positions: dict[int, Positions] = field(default_factory=dict)  # those that a mask keeps

    def positions_of(self, value: int) -> Positions:
        return self.positions.get(value, Positions())

    def whole(self, names: Sequence[str]) -> Piece:
        """The program that gives some results from the model's inputs."""
        return Piece.of(self.tape, {name: self.results[name] for name in names}, {})


def trace(
    reference: Traceable,
    seed: int,
    dtype: torch.dtype = torch.float32,
    taps: Sequence[Tap] = (),
    outputs: Mapping[str, Tap] | None = None,
) -> Trace:
    """Run the reference once. Its choices follow the candidate's, where those are among the taps.

    Indices among the `outputs` are taken over however unlike they are, to be judged by score.
    """
    watched = Watch()
    found = _trace(reference, seed, dtype, Chooser(taps, {}), watched)
    has_lstm = any(node.name.startswith("mkldnn") for node in found.tape.nodes)
    if dtype != torch.float64 and (has_lstm or watched.needs_float64):
        return trace(reference, seed, torch.float64, taps, outputs)  # where an LSTM comes apart
    forced = {}
    for ordinal, choice in enumerate(found.choices):
        size = found.tape.shapes[choice.scores].numel()
        size = size if choice.dim is None else found.tape.shapes[choice.scores][choice.dim]
        for name, tap in (outputs or {}).items():
            is_this = found.results.get(name) == choice.indices and choice.tap is not tap
            if is_this and is_valid(tap.value, choice.own, choice.dim or 0, size):
                forced[ordinal] = tap
    if forced:
        found = _trace(reference, seed, dtype, Chooser(taps, forced), watched)
    return replace(found, positions=_positions(reference, found, seed, dtype))


def _positions(
    reference: Traceable, found: Trace, seed: int, dtype: torch.dtype
) -> dict[int, Positions]:
    """Layers and results are known by name in any run, and a gradient is like its activation."""
    mask, shapes, positions = reference.mask, found.tape.shapes, dict[int, Positions]()
    if reference.resized is None:
        return positions
    with suppress(UntraceableError):
        resized = _trace(reference.resized, seed, dtype, Chooser((), {}), Watch())
        positions = mask.on_tape(found.tape, resized.tape)
        repeated = {name.partition("#")[0] for name in found.layers.keys() ^ resized.layers.keys()}
        for name in found.layers:
            if name.partition("#")[0] not in repeated:
                value, other = found.layers[name], resized.layers[name]
                positions[value] = mask.positions(shapes[value], resized.tape.shapes[other])
    for name, value in found.results.items():
        if (own := mask.in_result(name, shapes[value])).kept is not None:
            positions[value] = own
    return positions | {g: positions[v] for v, g in found.gradients.items() if v in positions}


def _trace(
    reference: Traceable, seed: int, dtype: torch.dtype, chooser: Chooser, watched: Watch
) -> Trace:
    tracer = Tracer(reference.inputs, reference.tables, chooser)
    tape, sketches, gradients = tracer.tape, dict[int, Sketch](), dict[int, int]()
    booleans = set[int]()

    def note_gradient(value: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            gradients[value] = tracer.value_of(gradient)

    def watch(tensor: Tensor) -> int:
        with without_function_modes(), without_dispatch():
            value = tracer.value_of(tensor)
            if tensor.dtype is torch.bool:
                booleans.add(value)
            node = tape.producers.get(value)
            is_new = (
                value not in sketches and node and (value in tape.activations or not node.is_view)
            )
            if is_new and tensor.is_floating_point() and tensor.numel():
                sketches[value] = sketch(reference.mask(tensor.detach()))
                if tensor.requires_grad:
                    tensor.register_hook(partial(note_gradient, value))
        return value

    recorder = Recorder(watch, watch)
    timeline = Timeline("")
    tracer.scope = lambda: timeline.label(recorder.frame.layer)

    @contextmanager
    def forward() -> Iterator[None]:
        with recorder.recording(reference.modules, functions=True):
            yield

    # Before the run, in which a view such as a transpose's transpose would take a weight's place.
    weights = {name: tracer.value_of(tensor) for name, tensor in reference.state.items()}
    with dry_run(seed), promoted(dtype, watched), tracer:
        results = reference.run(dtype, forward)
        with without_function_modes():
            values = {name: tracer.value_of(tensor) for name, tensor in results.items()}
    if flaw := "the reference computes outside torch" if watched.leaves_torch else tracer.flaw:
        raise UntraceableError(flaw)
    # Each kernel spells its mask in its own way, so that is judged only by what it lets through.
    layers = {
        name: value
        for name, tap in numbered(recorder.taps).items()
        if (value := cast(int, tap.value)) not in booleans or tap.is_result
    }
    layer_inputs = dict[int, int | None]()
    for tap in (tap for tap in recorder.taps if tap.is_result):
        source = cast(int, tap.frame.source.value) if tap.frame.source else None
        layer_inputs[cast(int, tap.value)] = source if source in tape.producers else None
    return Trace(tape, values, layers, sketches, gradients, weights, chooser.choices, layer_inputs)
