"""A whole model in some arithmetics, or another engine's dumps of it, beside its float64 self."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab import experiments
from lab.arithmetic.emulation import emulate
from lab.backends.eager import DTYPES
from lab.backends.emulated import emulation_of
from lab.errors import LabError
from lab.experiments import example_port
from lab.experiments.check import check
from lab.experiments.pretrained import Pretrained, decode_cached
from lab.progress import Progress
from lab.requests import ARITHMETICS, YourModel
from lab.requests.check import Check
from lab.requests.your_model import Variant
from lab.results import Curves, Exhibit, Grid, Result, Series


@dataclass(frozen=True)
class _Subject:
    title: str
    reference: nn.Module
    load: Callable[[torch.dtype, str], nn.Module]  # a candidate, by its dtype and attention
    inputs: dict[str, Tensor]
    tokens: Sequence[str]
    note: str
    only_logits: bool = False  # whether those alone are its output, and no caches


def run(request: YourModel, progress: Progress) -> Result:
    """Each variant is a `lab.check` of the forward pass."""
    if request.file is not None:
        return _check_file(request, request.file, progress)
    if not request.prompt.strip() and not (request.model and request.token_ids):
        raise LabError("prompt: type a few words for the model to read.")
    progress(0, "Loading the model")
    subject = _example(request) if request.model is None else _pretrained(request, request.model)
    if request.dumps:
        given = request.dumps, subject.reference, subject.inputs, request.dumps_arithmetic
        checks = [check(*given, progress=progress.part(0.1, 1))]
    else:
        count = len(request.variants)
        checks = [
            _checked(subject, variant, request, progress.part(i / count, (i + 1) / count))
            for i, variant in enumerate(request.variants)
        ]
    merged = Result.of(
        subject.title,
        [each.candidates[0] for each in checks],
        exhibits=tuple(_exhibits(checks, subject.tokens)),
        notes=(subject.note,),
        request=request.to_dict(),
        seed=0,
    )
    origin = next((each.origin for each in checks if each.origin.entry_point), merged.origin)
    return merged.with_origin(origin.entry_point, **origin.given)


def _check_file(request: YourModel, file: str, progress: Progress) -> Result:
    inner = Check(file=file, solution=request.solution, dtype=request.dtype, probe=request.probe)
    return experiments.run(inner, progress).model_copy(update={"request": request.to_dict()})


def _example(request: YourModel) -> _Subject:
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        reference = example_port.Transformer().eval()

    def load(dtype: torch.dtype, attention: str) -> nn.Module:
        return example_port.Port(reference, request.bug).to(dtype).eval()

    words = request.prompt.split()
    planted = f"The bug {request.bug} is planted in blocks.{example_port.BUGGY_BLOCK}."
    note = (
        f"The built-in port has {example_port.BLOCKS} blocks and random weights, and shares no "
        f"name with its reference. {'It has no bug.' if request.bug == 'none' else planted}"
    )
    inputs = {"input_ids": example_port.token_ids(words)}
    return _Subject("A port of a small transformer", reference, load, inputs, words, note)


def _pretrained(request: YourModel, name: str) -> _Subject:
    model = Pretrained(name)
    if not request.dumps:
        model.require_room()
    ids, tokens = model.tokens(request.prompt, request.token_ids)
    if "cached" in request.decodings and not request.dumps:
        model.require_cache(len(ids))
    reference = model.on_disk() if request.dumps else model.load(torch.float32, "eager")
    attention = "" if request.dumps else " with eager attention"
    note = f"The reference is transformers' {name}{attention}, on the token ids {ids}."
    # Whole and cached decoding can be ranked only by an output that both have.
    only_logits = model.generates and not request.dumps
    if only_logits:
        reference.register_forward_hook(lambda _module, _inputs, output: output.logits)
    return _Subject(name, reference, model.load, model.inputs(ids), tokens, note, only_logits)


def _checked(subject: _Subject, variant: Variant, request: YourModel, progress: Progress) -> Result:
    arithmetic = variant.arithmetic
    is_native = arithmetic.name in DTYPES and arithmetic == ARITHMETICS[arithmetic.name]
    dtype = DTYPES[arithmetic.name] if is_native else emulation_of(arithmetic).dtype
    model = subject.load(dtype, variant.attention)
    is_cached = variant.decoding == "cached"

    def candidate(**inputs: Tensor) -> Any:
        with nullcontext() if is_native else emulate(arithmetic):
            if is_cached:
                return decode_cached(model, **inputs)
            output = model(**inputs)
            return output.logits if subject.only_logits else output

    given = candidate, subject.reference, subject.inputs, arithmetic
    result = check(*given, gradients=False, progress=progress)
    words = [arithmetic.name if is_native else f"emulated {arithmetic.name}"]
    if request.model:
        words.append(variant.attention)
    if is_cached:
        words.append("cached")
    how = {
        "label": ", ".join(words),
        "execution": "native" if is_native else "emulated",
        "evidence": "" if is_native else arithmetic.evidence,
    }
    return result.model_copy(update={"candidates": (result.candidates[0].model_copy(update=how),)})


def _exhibits(checks: Sequence[Result], tokens: Sequence[str]) -> Iterator[Exhibit]:
    """Several candidates share their first charts, and then have a section each."""
    if len(checks) > 1:
        yield from _side_by_side(checks)
    for position, result in enumerate(checks):
        label = result.candidates[0].label
        for exhibit in result.exhibits:
            changes: dict[str, Any] = {"title": exhibit.title.partition(": ")[0]}
            if isinstance(exhibit, Grid):
                changes["columns"] = tuple(tokens)
            if len(checks) > 1:
                changes |= {"name": f"{exhibit.name}_{position + 1}", "section": label}
            yield exhibit.model_copy(update=changes)


def _side_by_side(checks: Sequence[Result]) -> Iterator[Curves]:
    charts = {
        result.candidates[0].label: exhibit
        for result in checks
        for exhibit in result.exhibits
        if isinstance(exhibit, Curves) and exhibit.name == "errors"
    }
    layers = _merged([chart.series[0].hover for chart in charts.values()])
    positions = {layer: position for position, layer in enumerate(layers)}

    def aligned(series: Series, label: str) -> Series:
        """Each run has its own list of layers, and one x must be one layer in all."""
        x = np.array([positions[layer] for layer in series.hover])
        order = np.argsort(x, kind="stable")
        hover = tuple(series.hover[index] for index in order)
        changes = {"label": label, "x": x[order], "y": series.y[order], "hover": hover}
        return series.model_copy(update=changes)

    marks = {
        mark.label: mark.model_copy(update={"x": positions[chart.series[0].hover[int(mark.x)]]})
        for chart in charts.values()
        for mark in chart.marks
    }
    for kind in ("inherited", "own") if charts else ():
        changes = {
            "name": kind,
            "title": f"{kind.capitalize()} error along the model",
            "series": tuple(aligned(chart[kind], label) for label, chart in charts.items()),
            "marks": tuple(marks.values()),
        }
        yield next(iter(charts.values())).model_copy(update=changes)


def _merged(orders: Sequence[Sequence[str]]) -> list[str]:
    """Every name once. One that the earlier lists lack comes after its predecessor in its own."""
    merged: list[str] = []
    for order in orders:
        place = 0
        for name in order:
            if name in merged:
                place = merged.index(name) + 1
            else:
                merged.insert(place, name)
                place += 1
    return merged
