"""An assembled step's facts, handed to the driver."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from lab.engine.budget.promotion import repeatable
from lab.engine.budget.tables import is_table
from lab.engine.judge.driver import Examination
from lab.engine.judge.judgement import Judgement
from lab.engine.judge.subject import Remarks
from lab.engine.layers.alignment import Setting
from lab.engine.layers.end_to_end import EndToEnd
from lab.engine.layers.layering import Layering, Observed
from lab.engine.layers.partial_sums import accumulation_size, rounded_at
from lab.engine.tape.masks import Mask
from lab.engine.tape.tape import Piece
from lab.engine.tape.taps import Frame, Tap
from lab.engine.tape.trace import Trace, UntraceableError, trace
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, first_line
from lab.formats import format_of
from lab.frontends.dumps.activations import examine_dumps
from lab.frontends.parallel.assembly import Assembly
from lab.frontends.parallel.recorder import StepRecorder
from lab.frontends.parallel.splits import Split
from lab.frontends.parallel.step import Manifest, Rank, Step
from lab.frontends.pytorch.arguments import Inputs, coarsest
from lab.frontends.pytorch.definition import Definition
from lab.frontends.pytorch.explanations import Explainer
from lab.frontends.pytorch.memory import check_model, check_tape
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs
from lab.frontends.pytorch.resizing import Resizing
from lab.progress import Progress
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Entry, gradient_name, state_name
from lab.results.ledger import Waivers

LOSS = "loss"
_WEIGHTS = 2**22  # whose gradients are also judged end to end; each is judged on its own layer
_CLIP_ROUNDINGS = 4  # of the norms, their total and the quotient


@dataclass(frozen=True)
class Terms:
    """What `lab.check` was given besides the step."""

    reference: Callable[..., Any]
    inputs: Inputs
    declared: Arithmetic | None
    seed: int
    mask: Mask
    waivers: Waivers


def assembled(step: Step, terms: Terms) -> Assembly:
    """The reference is recorded as a step on one rank, to show what the whole tensors are like."""
    modules, inputs = Modules(terms.reference, terms.inputs.others), terms.inputs
    check_model(modules.state(), inputs.tensors, trains=step.trains)
    recorder = StepRecorder(modules.by_name(), Manifest(rank=0, ranks=1))
    args, kwargs = inputs.arguments({n: t.detach().clone() for n, t in inputs.tensors.items()})
    try:
        with (
            repeatable(terms.seed),
            modules.kept(),
            torch.set_grad_enabled(step.trains),
            recorder.watching(),
        ):
            outputs = Outputs.of(terms.reference(*args, **kwargs))
            if step.trains:
                _loss_among(outputs)[LOSS].backward()
    except LabError:
        raise
    except Exception as error:
        raise LabError(f"The reference fails on these inputs: {first_line(error)}") from error
    # The model's own inputs come first, since a reference may shift or cut what it is given.
    given = [*recorder.rank.of_kind("input").values(), *inputs.tensors.values()]
    return Assembly(step, recorder.rank, given)


def examine_step(
    assembly: Assembly, terms: Terms, progress: Progress, *, explain: bool
) -> Examination:
    """Without a backward pass, the whole tensors are dumps like any others."""
    arithmetic = terms.declared or _arithmetic(assembly.step)
    if assembly.step.trains:
        return _examine_training(assembly, terms, arithmetic, progress, explain)
    if not assembly.activations:
        return _unjudged(assembly, arithmetic)
    dumps = {tap.name: tap.value for tap in _taps(assembly)}
    given = terms.reference, terms.inputs, arithmetic, terms.seed, terms.mask, terms.waivers
    found = examine_dumps(dumps, *given, progress)
    return found.with_remarks(
        entries=[*found.remarks.entries, *assembly.entries],
        notes=[*found.remarks.notes, *assembly.step.notes],
    )


def _examine_training(
    assembly: Assembly, terms: Terms, arithmetic: Arithmetic, progress: Progress, explain: bool
) -> Examination:
    taps, loss = _taps(assembly), assembly.loss
    if not assembly.gradients and loss is None:
        return _unjudged(assembly, arithmetic)
    progress(0, "Tracing the reference")
    terms = replace(
        terms, mask=Resizing(terms.mask, terms.reference, terms.inputs, terms.seed).mask
    )
    found = _traced(assembly, terms, taps)
    check_tape(found.tape)
    sums: dict[int, Callable[[Tensor], Tensor]] = {}
    setting = Setting(
        found, arithmetic, terms.seed, terms.mask, Explainer(found).of_region, partial_sums=sums
    )
    owners = {gradient_name(name): own for name, own in assembly.parameters.items()}
    # Later tensors mix the replicas, and so cannot confirm a fault in one of them.
    unequal = {tap for tap in taps if assembly.activations[tap.name].has_unequal_replicas}
    seen = Observed(taps, {}, owners=owners, certain=unequal)
    layering = Layering(setting, seen, progress.part(0.1, 0.4))
    _undo_clipping(assembly, layering, arithmetic)
    results = {} if loss is None else {LOSS: torch.tensor(loss, dtype=torch.float64)}
    for name in map(gradient_name, assembly.gradients):
        results[name] = _as_stored(assembly.splits[name].value, arithmetic)
    results |= {state_name(name): buffer for name, buffer in assembly.written.items()}
    results = {n: t.reshape(found.tape.shapes[found.results[n]]) for n, t in results.items()}
    layering.seen = replace(layering.seen, results=results)
    for value, size in _sizes_of_partial_sums(assembly, layering, arithmetic):
        sums[value] = partial(rounded_at, size.reshape(found.tape.shapes[value]))
    narrow = {
        name: format_of(tensor.dtype)
        for name, tensor in results.items()
        if 8 * tensor.itemsize < arithmetic.storage_format.bits
    }
    ends = _end_to_end(results)
    whole = EndToEnd(
        layering,
        ends,
        {name: found.results[name] for name in ends},
        lambda name, tensor: tensor,
        terms.waivers,
        stored_in=narrow,
    )
    remarks = _remarks(assembly, {each.name for each in narrow.values()})
    return whole.examined(remarks, progress.part(0.4, 1), explain=explain)


def _loss_among(outputs: Outputs) -> dict[str, Tensor]:
    scalars = {n: t for n, t in outputs.tensors.items() if t.numel() == 1 and t.is_floating_point()}
    if not scalars:
        raise LabError(
            "The reference must return the loss of the whole batch, as in "
            "`lambda x, y: criterion(model(x), y)`. Pass gradients=False to judge only activations."
        )
    return {LOSS: scalars.get("output[loss]", next(iter(scalars.values()))).reshape(())}


def _traced(assembly: Assembly, terms: Terms, taps: list[Tap]) -> Trace:
    modules = Modules(terms.reference, terms.inputs.others)
    state = modules.state()
    definition = Definition(
        terms.reference,
        modules,
        terms.inputs,
        state,
        _loss_among,
        wanted=[
            *map(gradient_name, assembly.reference.of_kind("gradient")),
            *map(state_name, assembly.written),
        ],
        upstream={LOSS: torch.ones(())},
        tables=[name for name, tensor in state.items() if is_table(tensor)],
    )
    try:
        return trace(definition.traceable(terms.mask), terms.seed, taps=taps)
    except UntraceableError as reason:
        raise LabError(f"A recorded step cannot be judged, as {reason}.") from None


def _taps(assembly: Assembly) -> list[Tap]:
    """A gathered tensor repeats its shards, and only the first copy gets the whole gradient."""
    root, taps = Frame("", ""), list[Tap]()
    alike: dict[Any, Tap] = {}
    for name, split in assembly.activations.items():
        place, upstream = assembly.places[name], assembly.upstream.get(name)
        frame = Frame(place.layer, place.layer, root)
        tap = Tap(
            [name, *place.names[1:]], split.value, frame, frame, place.is_layer, place.is_layer
        )
        tap.is_choice = not split.value.is_floating_point()
        first = alike.setdefault((split.value.shape, tap.fingerprint), tap)
        if first is not tap and torch.equal(first.value.double(), tap.value.double()):
            first.names += tap.names if tap.is_layer else []
            continue
        tap.gradient = upstream.value if upstream else None
        taps.append(tap)
    return taps


def _arithmetic(step: Step) -> Arithmetic:
    """That of the coarsest activation or, if none was recorded, of the backward pass."""
    rank: Rank = step.ranks[0]
    passes = range(len(rank.manifest.passes))
    kept = [t for index in passes for t in rank.of_kind("activation", index).values()]
    # A mask may be narrower than the model.
    data = {str(i): t for i, t in enumerate(kept) if len(t.flatten()[:4096].unique()) > T.few}
    dtype = coarsest(data) or rank.manifest.narrow or coarsest(rank.of_kind("gradient"))
    return get_arithmetic(dtype or torch.float32)


def _as_stored(gradient: Tensor, arithmetic: Arithmetic) -> Tensor:
    """One that was reduced in 16 bits and then widened still has only those values."""
    if arithmetic.storage_format.bits < 32 or len(gradient[gradient != 0][:4096].unique()) < T.few:
        return gradient
    narrow = (gradient.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrow if torch.equal(each.to(gradient), gradient)), gradient)


def _end_to_end(results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All but the largest gradients, whose budgets would not fit in memory together."""
    kept, room = set[str](), _WEIGHTS
    for name in sorted(results, key=lambda name: results[name].numel()):
        if (room := room - results[name].numel()) >= 0 or not kept:
            kept.add(name)
    return {name: tensor for name, tensor in results.items() if name in kept}


def _undo_clipping(assembly: Assembly, layering: Layering, arithmetic: Arithmetic) -> None:
    """Divide by what clipping should have multiplied by, or by the step's own rounding of that."""
    if (max_norm := assembly.step.ranks[0].manifest.max_norm) is None:
        return
    values = {
        n: layering.trace.results[gradient_name(n)] for n in assembly.reference.of_kind("gradient")
    }
    pins = {pin.value: pin.actual() for pin in layering.pins}
    expected = Piece.of(layering.tape, values, pins)()
    norm = math.hypot(*(float(gradient.norm()) for gradient in expected.values()))
    factor = min(max_norm / (norm + 1e-6), 1.0)  # as torch's clip_grad_norm_ has it
    ratios = [
        float(split.value.double().norm() / expected[name].norm())
        for name, split in assembly.gradients.items()
        if expected[name].norm() > norm / len(expected) / 10
    ]
    slack = _CLIP_ROUNDINGS * arithmetic.storage_format.unit_roundoff
    if ratios and abs(median(ratios) / factor - 1) <= max(slack, 2.0**-18):
        factor = median(ratios)
    for name, split in assembly.gradients.items():
        assembly.gradients[name] = replace(split, scale=1 / factor)


def _sizes_of_partial_sums(
    assembly: Assembly, layering: Layering, arithmetic: Arithmetic
) -> Iterator[tuple[int, Tensor]]:
    """Values of the tape that the step added up from stored parts, and how large those were."""
    step, splits = assembly.step, assembly.splits
    for pin in layering.pins:
        split = splits.get(pin.name)
        if split and "partial" in split.kinds and pin.held and pin.held[1].is_plain:
            yield pin.value, _size_of_parts(split)
    targets = assembly.reference.of_kind("gradient")
    weight = next((split.scale for split in assembly.upstream.values()), assembly.loss_weight)
    for name, split in assembly.gradients.items():
        is_wider = 8 * split.parts[0].value.itemsize > arithmetic.storage_format.bits
        count = step.size * (1 if is_wider else step.micro_batches)
        if count == 1:
            continue
        own = assembly.parameters[name]
        added = weight**2 * sum(rank.manifest.added.get(own, 0.0) for rank in step.ranks)
        size = accumulation_size(targets[name].double(), count, added)
        yield layering.trace.results[gradient_name(name)], size


def _size_of_parts(split: Split) -> Tensor:
    squares = split.with_values([part.value.double().square() for part in split.parts])
    return (squares.value * split.scale).nan_to_num(0, 0, 0).sqrt()


def _remarks(assembly: Assembly, narrow: set[str]) -> Remarks:
    step, entries = assembly.step, list(assembly.entries)
    caveats = [f"gradients whose every value is {name} were judged as that" for name in narrow]
    if assembly.batches and assembly.batches.unseen and not step.missing:
        reason = f"{len(assembly.batches.unseen)} of {assembly.batches.size} rows were on no rank"
        entries.append(Entry(name="inputs", status="open", reason=reason))
    if step.trains and assembly.loss is None:
        reason = "backward was called on no scalar" if assembly.is_complete else "a part is missing"
        entries.append(Entry(name=LOSS, status="open", reason=reason))
    if not any(rank.manifest.passes for rank in step.ranks):
        reason = "the forward pass was outside lab.recording, or in a compiled function"
        if any(rank.manifest.is_compiled for rank in step.ranks):
            reason = "torch.compile hides the model's layers"
        entry = Entry(
            name="activations", status="exempt", reason=reason, allowance="judged_together"
        )
        entries.append(entry)
    return Remarks(entries=entries, caveats=caveats, notes=step.notes)


def _unjudged(assembly: Assembly, arithmetic: Arithmetic) -> Examination:
    """Nothing could be put together, as when a rank of a sharded step is missing."""
    if not assembly.step.trains and assembly.is_complete and not assembly.entries:
        raise LabError(
            "The recording holds neither a forward pass nor a gradient. Call the model, and "
            "backward, inside `with lab.recording(model, folder):`."
        )
    return Examination(Judgement(arithmetic, ()), remarks=_remarks(assembly, set()))
