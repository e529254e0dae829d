"""Formats and accumulators by themselves: a tensor, a number, long sums and an unknown device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.matmul import matmul
from lab.errors import LabError
from lab.experiments import format_ranges as ranges
from lab.experiments.format_sums import long_sums
from lab.experiments.identify import identify
from lab.files import Hints, limits, read_tensors
from lab.files.layout import listed
from lab.files.reading import read_contents
from lab.formats import BlockFormat, Format, get_any_format, round_to
from lab.formats.arrays import to_numpy
from lab.progress import SILENT, Progress
from lab.requests import ARITHMETICS, Arithmetic, Formats, get_arithmetic
from lab.requests.base import suggestion
from lab.requests.formats import SCALE_POWER
from lab.results import Exhibit, Result, Verdict
from lab.results.outcome import all_of

Array = NDArray[Any]

_SHAPE = (256, 256)
_EXAMPLES: dict[str, Callable[[np.random.Generator], Array]] = {
    "gradients": lambda draw: draw.choice((-1, 1), _SHAPE) * 2 ** draw.normal(-24, 2.5, _SHAPE),
    # A few channels far larger than the rest, as in trained transformers.
    "activations": lambda draw: draw.normal(size=_SHAPE) * np.where(np.arange(256) % 100, 1, 300),
    "weights": lambda draw: draw.normal(0, 0.02, _SHAPE),
    "normal": lambda draw: draw.normal(size=_SHAPE),
}


def run(request: Formats, progress: Progress = SILENT) -> Result:
    """The answer is about the tensor, or about the device if a recording of one is given."""
    formats = [get_any_format(name) for name in request.formats]
    scalars = [format for format in formats if isinstance(format, Format)]
    arithmetics = [get_arithmetic(candidate) for candidate in request.candidates]
    progress(0.0, "Rounding the tensor")
    survey = _survey(request, formats, progress.part(0.0, 0.3))
    values, fits, notes = survey.values, survey.fits, survey.notes
    elements = [f if isinstance(f, Format) else f.element for f in formats if "int8" not in f.name]
    sums, snrs = long_sums(arithmetics, request.longest, request.seed, progress.part(0.3, 0.6))
    exhibits: list[Exhibit] = [
        ranges.distribution(values, scalars),
        ranges.snr_against_scale(values, formats),
        ranges.fit_table(fits, snrs),
        ranges.neighbours(request.number, list(dict.fromkeys(elements))),
        *sums,
    ]
    device = _identify(request, arithmetics, progress.part(0.6, 1.0))
    if request.recording:
        verdict, answer = device.verdict, device.answer
        exhibits, notes = [*device.exhibits, *exhibits], [*device.notes, *notes]
    else:
        verdict, answer = _verdict(survey, request.scale)
        title = f"An emulated {request.stand_in} as the unknown device: {_clause(device.answer)}"
        exhibits.append(device.exhibits[0].model_copy(update={"title": title}))
    return Result(
        title=request.title,
        verdict=verdict,
        answer=answer,
        exhibits=tuple(exhibits),
        notes=tuple(notes),
        request=request.to_dict(),
        seed=request.seed,
    )


@dataclass(slots=True)
class _Survey:
    """The tensor that fits worst, and what is known of the others."""

    name: str
    values: Array  # its finite ones, times the scale
    fits: list[ranges.Fit]
    count: int = 1
    failing: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # clauses on what could not be judged
    notes: list[str] = field(default_factory=list)


def _survey(
    request: Formats, formats: Sequence[Format | BlockFormat], progress: Progress
) -> _Survey:
    tensors, gaps, notes = _tensors(request)
    worst, failing = None, []
    for position, (name, tensor) in enumerate(tensors.items()):
        progress(position / len(tensors), f"Rounding {name}")
        with np.errstate(over="ignore"):
            values = np.atleast_1d(to_numpy(tensor, f"file: {name}")).astype(np.float64)
            values *= request.scale
        if lost := np.count_nonzero(~np.isfinite(values)):
            gaps.append(f"{lost:,} of the {values.size:,} values of {name} are NaN or infinite")
            values = values[np.isfinite(values)]
        if values.size:
            found = _Survey(name, values, [ranges.fit(values, format) for format in formats])
            if not all(fit.holds for fit in found.fits):
                failing.append(name)
            worst = max(worst or found, found, key=_gravity)
    if worst is None:
        raise LabError(f"file: {listed(list(tensors))} holds no finite value. Choose another.")
    if len(tensors) > 1:
        which = "fits worst" if failing else "is the largest"
        notes.append(f"Of the {len(tensors)} tensors, the charts show {worst.name}, which {which}.")
    name = worst.name if request.scale == 1 else f"{worst.name} times {_spelt(request.scale)}"
    others = [each for each in failing if each != worst.name]
    return _Survey(name, worst.values, worst.fits, len(tensors), others, gaps, notes)


def _gravity(survey: _Survey) -> tuple[int, int, int]:
    overflowing = sum(bool(fit.overflow) for fit in survey.fits)
    return overflowing, sum(not fit.holds for fit in survey.fits), survey.values.size


def _tensors(request: Formats) -> tuple[dict[str, Array], list[str], list[str]]:
    """The tensors to round, a clause on any that could not be read, and notes."""
    if request.file is None:
        name = f"the generated {request.example.replace('normal', 'values')}"
        values = _EXAMPLES[request.example](np.random.default_rng(request.seed))
        return {name: values.astype(np.float32)}, [], []
    contents = read_contents(request.file, Hints(request.dtype, request.shape))
    tensors, notes, gaps = contents.tensors, contents.notes, []
    if name := request.tensor or "":
        if name not in tensors:
            raise LabError(f"tensor: the file has no {name!r}. {suggestion(name, tensors)}")
        tensors = {name: tensors[name]}
    elif contents.unread:
        gaps.append(f"{listed(list(contents.unread), 3)} could not be read")
    whole = [n for n, t in tensors.items() if t.dtype.kind in "biu" and n not in contents.text]
    if 0 < len(whole) < len(tensors):  # counters and indices, which nobody stores as floats
        notes.append(f"Left out, since they are integers: {listed(whole)}.")
        tensors = {name: tensor for name, tensor in tensors.items() if name not in whole}
    for name, tensor in tensors.items():
        limits.check_elements(tensor.size, f"file: {name}")
    return tensors, gaps, notes


def _verdict(survey: _Survey, scale: float) -> tuple[Verdict, str]:
    """A value that is not finite may have overflowed already, so it is never a fit."""
    finding, gaps = _finding(survey, scale), listed(survey.gaps, 2)
    if not all(fit.holds for fit in survey.fits):
        if survey.failing:
            finding += f"; others that do not fit: {listed(survey.failing, 3)}"
        return Verdict.MISMATCH, f"Does not fit: {'; '.join(filter(None, [finding, gaps]))}."
    if gaps:
        return Verdict.INCONCLUSIVE, f"Inconclusive: {gaps}; apart from that, {finding}."
    return Verdict.ROUNDING, f"Fits: {finding}."


def _spelt(scale: float) -> str:
    """A scale as its setting takes it."""
    fraction, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if fraction == 0.5 else f"{scale:g}"


def _finding(survey: _Survey, scale: float) -> str:
    name, values, fits = survey.name, survey.values, survey.fits
    held = ", ".join(f"{fit.format.name} ({fit.snr_db:.0f} dB)" for fit in fits if fit.holds)
    held = held.replace("inf dB", "exactly")
    failed = [fit for fit in fits if not fit.holds]
    if not failed and survey.count > 1:
        names = ", ".join(fit.format.name for fit in fits)
        return f"the range is wide enough for {all_of(survey.count)} tensors in {names}"
    if not failed:
        return f"the range is wide enough for {name} in {held}"
    first, format = failed[0], failed[0].format
    shares = {"overflow": first.overflow}
    if not first.overflow:
        shares = {"become zero": first.underflow, "go subnormal": first.subnormal or 0}
    loss = " and ".join(f"{100 * share:.3g}% {fate}" for fate, share in shares.items() if share)
    text = f"{format.name} is too narrow for {name}: {loss}"
    if isinstance(format, Format):
        power = ranges.fitting_power(values, format)
        is_allowed = abs(math.log2(scale) + power) <= SCALE_POWER
        if is_allowed and ranges.fit(np.ldexp(values, power), format).holds:
            text += f", which a scale of {_spelt(math.ldexp(scale, power))} cures"
    if failed[1:]:
        text += f"; also too narrow: {listed([fit.format.name for fit in failed[1:]])}"
    enough = "wide enough for it" if survey.count > 1 else "wide enough"
    return f"{text}; {enough}: {held}" if held else text


def _identify(request: Formats, own: Sequence[Arithmetic], progress: Progress) -> Result:
    candidates = [*ARITHMETICS.values(), *own]
    if request.recording is None:
        draw = np.random.default_rng(request.seed)
        a, b = (round_to(draw.normal(size=shape), "bf16") for shape in ((16, 256), (256, 32)))
        result = matmul(a, b, None, request.stand_in)
        return identify(a, b, result, None, [*candidates, request.stand_in], progress=progress)
    tensors = read_tensors(request.recording)
    if missing := [name for name in "abd" if name not in tensors]:
        raise LabError(
            f"recording: the file lacks {' and '.join(missing)}. Name the operands a and b, and "
            f"the result d. It has: {listed(list(tensors))}."
        )
    for name, tensor in tensors.items():
        limits.check_elements(tensor.size, f"recording: {name}")
    a, b, d = (tensors[name] for name in "abd")
    return identify(a, b, d, tensors.get("c"), candidates, progress=progress)


def _clause(answer: str) -> str:
    return answer.partition(": ")[2].rstrip(".")
