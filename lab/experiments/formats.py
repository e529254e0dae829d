"""Formats and accumulators by themselves: a tensor, a number, long sums and an unknown device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.matmul import matmul
from lab.errors import LabError
from lab.experiments import format_ranges as ranges
from lab.experiments.format_sums import long_sums
from lab.experiments.identify import identify
from lab.files import limits, read_tensors
from lab.files.layout import listed
from lab.formats import Format, get_any_format, round_to
from lab.formats.arrays import to_numpy
from lab.progress import SILENT, Progress
from lab.requests import ARITHMETICS, Arithmetic, Formats, get_arithmetic
from lab.requests.base import suggestion
from lab.results import Exhibit, Result, Verdict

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
    name, values, notes = _tensor(request)
    fits = []
    for position, format in enumerate(formats):
        progress(0.3 * position / len(formats), f"Rounding to {format.name}")
        fits.append(ranges.fit(values, format))
    elements = [f if isinstance(f, Format) else f.element for f in formats if "int8" not in f.name]
    exhibits: list[Exhibit] = [
        ranges.distribution(values, scalars),
        ranges.snr_against_scale(values, formats),
        ranges.fit_table(fits),
        ranges.neighbours(request.number, list(dict.fromkeys(elements))),
    ]
    if arithmetics:
        exhibits += long_sums(arithmetics, request.longest, request.seed, progress.part(0.3, 0.6))
    device = _identify(request, arithmetics, progress.part(0.6, 1.0))
    if request.recording:
        verdict, answer = device.verdict, device.answer
        exhibits, notes = [*device.exhibits, *exhibits], [*device.notes, *notes]
    else:
        held = all(fit.holds for fit in fits)
        verdict = Verdict.ROUNDING if held else Verdict.MISMATCH
        answer = f"{'Fits' if held else 'Does not fit'}: {_finding(name, values, fits)}."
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


def _tensor(request: Formats) -> tuple[str, Array, list[str]]:
    """What to call the tensor, its finite values times the scale, and notes on those choices."""
    notes = []
    values: Array
    if request.file is None:
        name = f"the generated {request.example.replace('normal', 'values')}"
        values = _EXAMPLES[request.example](np.random.default_rng(request.seed)).astype(np.float32)
    else:
        tensors = read_tensors(request.file)
        name = request.tensor or max(tensors, key=lambda key: tensors[key].size)
        if name not in tensors:
            raise LabError(f"tensor: the file has no {name!r}. {suggestion(name, tensors)}")
        if len(tensors) > 1 and not request.tensor:
            notes.append(f"The file holds {len(tensors)} tensors, and {name} is the largest.")
        limits.check_elements(tensors[name].size, f"file: {name}")
        values = to_numpy(tensors[name], f"file: {name}")
    with np.errstate(over="ignore"):
        values = np.atleast_1d(values).astype(np.float64) * request.scale
    finite = np.isfinite(values)
    if not finite.any():
        raise LabError(f"file: {name} holds no finite value. Choose another tensor.")
    if not finite.all():
        notes.append(f"{np.count_nonzero(~finite):,} values are NaN or infinite, and are left out.")
        values = values[finite]
    return name + _times(request.scale), values, notes


def _times(scale: float) -> str:
    fraction, exponent = math.frexp(scale)
    if fraction != 0.5:
        return f" times {scale:g}"
    return f" times 2^{exponent - 1}" if scale != 1 else ""


def _finding(name: str, values: Array, fits: Sequence[ranges.Fit]) -> str:
    held = ", ".join(f"{fit.format.name} ({fit.snr_db:.0f} dB)" for fit in fits if fit.holds)
    held = held.replace("inf dB", "exactly")
    failed = [fit for fit in fits if not fit.holds]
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
        if ranges.fit(np.ldexp(values, power), format).holds:
            text += f", which a scale of 2^{power} cures"
    if failed[1:]:
        text += f"; also too narrow: {listed([fit.format.name for fit in failed[1:]])}"
    return f"{text}; wide enough: {held}" if held else text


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
