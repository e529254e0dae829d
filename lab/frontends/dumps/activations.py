"""Activations that some engine wrote out, as a candidate."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.engine.budget.tables import is_table
from lab.engine.judge.driver import Examination
from lab.engine.judge.subject import Remarks
from lab.engine.layers.alignment import Setting, TapeRegion
from lab.engine.layers.end_to_end import EndToEnd
from lab.engine.layers.layering import Layering, Observed
from lab.engine.layers.partial_sums import Steps, rounded_at
from lab.engine.layers.position_tables import PositionTable, position_tables
from lab.engine.tape.lineage import Lineage
from lab.engine.tape.masks import Mask
from lab.engine.tape.tape import Piece
from lab.engine.tape.taps import Frame, Tap
from lab.engine.tape.trace import Trace, UntraceableError, trace
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, first_line
from lab.files.layout import listed
from lab.formats import round_to
from lab.frontends.dumps import stock
from lab.frontends.dumps.coverage import OUTPUT_NAME, entries_of
from lab.frontends.dumps.files import Dumps, read_dumps
from lab.frontends.dumps.split_sums import SplitSum, split_sums
from lab.frontends.pytorch.arguments import Inputs, coarsest
from lab.frontends.pytorch.definition import Definition
from lab.frontends.pytorch.explanations import Explainer
from lab.frontends.pytorch.lengths import unreached_lengths
from lab.frontends.pytorch.memory import check_model, check_tape
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs
from lab.frontends.pytorch.resizing import Resizing, notes_on_mask
from lab.progress import Progress
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Entry
from lab.results.ledger import Waivers

_GLANCE = 4096  # elements that tell a format from chance


def examine_dumps(
    source: Dumps,
    reference: Callable[..., Any],
    inputs: Inputs,
    declared: Arithmetic | None,
    seed: int,
    mask: Mask,
    waivers: Waivers,
    progress: Progress,
    *,
    is_whole: bool = False,
    weights: Mapping[str, Tensor] | None = None,
    copies: Collection[str] = (),
    align: Callable[[Setting, Observed, Progress], Layering] = Layering,
) -> Examination:
    """Each dumped tensor is judged on the ones before it, and the last from the inputs too.

    `is_whole` says that the dumps are of a run that the lab watched, which must give every output.
    `weights` stand in for the reference's own, and `align` matches the dumps with its tape.
    `copies` names dumps that are rows of a weight, whose few bits say nothing of the arithmetic.
    """
    tensors, contents = read_dumps(source)
    stock.check_tokens(tensors, inputs)
    taps = [_tap(name, tensor) for name, tensor in tensors.items() if tensor.numel()]
    taps = [replace(tap, lineage=Lineage()) if tap.name in copies else tap for tap in taps]
    floats = {tap.name: tap.value for tap in taps if tap.value.is_floating_point()}
    if not floats:
        raise LabError("The dumps hold no floating-point tensor. Give activations or logits.")
    stored = _coarsest([tap.lineage.dtypes for tap in taps], coarsest(floats) or torch.float32)
    arithmetic = declared or get_arithmetic(stored)
    mask = Resizing(mask, reference, inputs, seed).mask
    found = _traced(reference, weights or {}, inputs, taps, seed, mask, progress)
    check_tape(found.tape)
    sums = Steps()  # filled once a mismatch shows products that were added up from parts
    setting = Setting(
        found,
        arithmetic,
        seed,
        mask,
        Explainer(found).of_region,
        _stored_tables(arithmetic),
        arithmetic_in=None if declared else lambda made: get_arithmetic(_coarsest([made.dtypes])),
        partial_sums=sums,
    )
    layering = align(setting, Observed(taps, {}, is_dump=True), progress.part(0.1, 0.5))
    outputs = _outputs_by_shape(layering) | _outputs_by_name(found, taps)
    if not layering.matched and not outputs:
        raise LabError(_unlike(floats, inputs))
    results = {
        name: tap.value.reshape(found.tape.shapes[found.results[name]])
        for name, tap in outputs.items()
    }
    layering.seen = replace(layering.seen, results=results, outputs=outputs)
    entries = [*entries_of(layering), *map(_unread, contents.unread)]
    caveats = list(unreached_lengths(inputs, Modules(reference, inputs.others)))
    if is_whole:
        reason, missing = "the candidate returns nothing like it", found.results.keys() - results
        entries += [Entry(name=name, status="open", reason=reason) for name in sorted(missing)]
    if not declared and stock.LOGITS in floats:
        caveats.append(stock.DEFAULTS)
    elif not declared and stored != coarsest(floats):
        caveats.append(f"dumps whose every value is {arithmetic} were judged as that")
    remarks = Remarks(
        entries=entries, caveats=caveats, notes=[*contents.notes, *notes_on_mask(mask)]
    )
    ends, values = _ends(layering)
    tables = _possibly_rounded(found, stored)

    def finish(name: str, tensor: Tensor) -> Tensor:
        return found.positions_of(values[name])(tensor)

    whole = EndToEnd(layering, ends, values, finish, waivers, tables)
    examination = whole.examined(remarks, progress.part(0.5, 1), explain=True)
    if not (splits := _split_sums(examination)):
        return examination
    sums |= {split.value: partial(rounded_at, split.size) for split in splits}
    counts = " or ".join(map(str, sorted({split.parts for split in splits})))
    caveats.append(f"products that show the rounding of {counts} parts were judged as such sums")
    return whole.examined(replace(remarks, caveats=caveats), progress.part(1, 1), explain=True)


def _split_sums(found: Examination) -> list[SplitSum]:
    """They are sought along the whole model only if the first fault has one."""
    first = found.first_fault.region if found.first_fault else None
    if not isinstance(first, TapeRegion) or not any(split_sums(first)):
        return []
    regions = (finding.region for finding in found.layers.findings)
    return [split for r in regions if isinstance(r, TapeRegion) for split in split_sums(r)]


def _tap(name: str, tensor: Tensor) -> Tap:
    """A dump was computed in its dtype, or in a narrower one that holds all of its many values."""
    root, dtypes = Frame("", ""), list[torch.dtype]()
    if name == stock.LOGITS:
        dtypes.append(torch.float16)
    elif tensor.is_floating_point() and len(tensor.flatten()[:_GLANCE].double().unique()) > T.few:
        narrower = (
            d
            for d in (torch.bfloat16, torch.float16, torch.float32)
            if d.itemsize < tensor.itemsize
        )
        holding = (
            d for d in narrower if (tensor.to(d).to(tensor.dtype).eq(tensor) | tensor.isnan()).all()
        )
        dtypes.append(next(holding, tensor.dtype))
    return Tap([name], tensor, root, root, is_layer=True, lineage=Lineage(frozenset(dtypes)))


def _coarsest(
    groups: Iterable[Collection[torch.dtype]], default: torch.dtype = torch.float32
) -> torch.dtype:
    dtypes = (dtype for group in groups for dtype in group)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=default)


def _ends(layering: Layering) -> tuple[dict[str, Tensor], dict[str, int]]:
    """What to judge end to end, with its values on the tape: the outputs, or else the last dump."""
    pins = {pin.value: pin for pin in layering.pins}
    ends, values = dict(layering.seen.results), layering.trace.results
    ends |= {name: pins[v].actual() for name, v in values.items() if v in pins and name not in ends}
    if ends:
        return ends, {name: values[name] for name in ends}
    last = pins[max(pins)]
    name = f"{last.name}[end to end]"
    return {name: last.actual()}, {name: last.value}


def _possibly_rounded(found: Trace, dtype: torch.dtype) -> list[PositionTable]:
    """An engine's tables cannot be seen, so their rounding is only a hypothesis."""
    leaves, tables = found.tape.leaves, found.tape.tables
    exact = {name: leaves[value] for name, value in found.weights.items() if value in tables}
    versions = {n: (t, t.to(dtype)) for n, t in exact.items() if dtype.itemsize < t.itemsize}
    return position_tables(found, versions)


def _unlike(dumps: Mapping[str, Tensor], inputs: Inputs) -> str:
    """Why no dump matches. The commonest cause is a token that only one side adds."""
    shapes = listed([f"{name} {list(tensor.shape)}" for name, tensor in dumps.items()], 4)
    message = f"None of the dumps is like any tensor of the reference: {shapes}."
    tokens = inputs.token_shape[-1:]
    lengths = {tensor.shape[-2] for tensor in dumps.values() if tensor.ndim > 1}
    if tokens and lengths and tokens[0] not in lengths:
        return (
            f"{message} They hold {max(lengths)} positions and the inputs {tokens[0]}. Give the "
            "token ids that the engine had, with any that it added at the start."
        )
    return f"{message} Check that both had the same inputs and weights."


def _unread(name: str) -> Entry:
    return Entry(name=name, status="open", reason="it could hold tensors and could not be read")


def _traced(
    reference: Callable[..., Any],
    weights: Mapping[str, Tensor],
    inputs: Inputs,
    taps: list[Tap],
    seed: int,
    mask: Mask,
    progress: Progress,
) -> Trace:
    sizes = {tap.value.numel() for tap in taps}

    def select(outputs: Outputs) -> dict[str, Tensor]:
        """An engine that generates often keeps only the last position's logits."""
        found = outputs.without_extras
        is_last = {
            n: t.ndim == 3 and t.numel() not in sizes and t[:, -1].numel() in sizes
            for n, t in found.items()
        }
        return {
            f"{n}[:, -1]" if is_last[n] else n: _last_token(t, mask) if is_last[n] else t
            for n, t in found.items()
        }

    modules = Modules(reference, inputs.others)
    state = {**modules.state(), **weights}
    check_model(state, inputs.tensors, trains=False, dumped=sum(t.value.numel() for t in taps))
    progress(0, "Tracing the reference")
    tables = [name for name, tensor in state.items() if is_table(tensor)]
    definition = Definition(reference, modules, inputs, state, select, tables=tables)
    try:
        return trace(definition.traceable(mask), seed, taps=taps)
    except UntraceableError as reason:
        raise LabError(
            f"Dumps cannot be judged, as {reason}. Use lab.diff on the outputs."
        ) from None
    except LabError:
        raise
    except Exception as error:
        raise LabError(f"The reference fails on these inputs: {first_line(error)}") from error


def _last_token(logits: Tensor, mask: Mask) -> Tensor:
    """Of each row, the last position that is no padding."""
    if mask.kept is None or mask.kept.shape != logits.shape[:2] or mask.kept[:, -1].all():
        return logits[:, -1]
    places = (mask.kept * torch.arange(logits.shape[1])).argmax(1)
    return logits[torch.arange(len(logits)), places]


def _outputs_by_name(found: Trace, taps: list[Tap]) -> dict[str, Tap]:
    """A dump that is called an output is held to be one, whatever else it is like."""
    spare = [tap for tap in taps if OUTPUT_NAME.fullmatch(tap.name)]
    outputs = {}
    for name, value in found.results.items():
        keyed = [tap for tap in taps if tap.name == name or name == f"output[{tap.name}]"]
        sized = [
            tap for tap in keyed or spare if tap.value.numel() == found.tape.shapes[value].numel()
        ]
        if sized := [tap for tap in sized if keyed or tap.name not in found.results]:
            outputs[name] = sized[0]
            spare = [tap for tap in spare if tap is not sized[0]]
    return outputs


def _outputs_by_shape(layering: Layering) -> dict[str, Tap]:
    """A dump that is like nothing is still an output, if no other tensor has that size."""
    shapes, found = layering.tape.shapes, {}
    for name, value in layering.trace.results.items():
        size = shapes[value].numel()
        alike = [tap for tap in layering.unmatched if tap.value.numel() == size]
        inner = {v for v in layering.trace.layers.values() if shapes[v].numel() == size} - {value}
        if value not in layering.found.matches and alike and len(inner) < 2:
            found[name] = alike[-1]
    return found


def _stored_tables(arithmetic: Arithmetic) -> Callable[[Piece], Iterator[Piece]]:
    """An engine's buffers cannot be seen, and `model.to(dtype)` rounds them with the weights."""

    def ports(piece: Piece) -> Iterator[Piece]:
        stored = piece.tape.tables & piece.tape.leaves.keys()
        yield replace(piece, edits=dict.fromkeys(stored, lambda t: round_to(t, arithmetic.storage)))

    return ports
