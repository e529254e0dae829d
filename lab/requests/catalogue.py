"""The arithmetics that have names, each with its evidence."""

import difflib
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from lab.errors import LabError
from lab.formats import BLOCK_FORMATS, format_of, get_format
from lab.formats.grouped import WeightSpec, weights_only
from lab.requests.arithmetic import Arithmetic, Evidence, MatrixUnit
from lab.requests.devices import DEVICES, UNITS

if TYPE_CHECKING:
    import torch

DType: TypeAlias = "torch.dtype | np.dtype[Any] | type[np.generic]"


class Entry(NamedTuple):
    """An arithmetic, and what is known about it."""

    arithmetic: Arithmetic
    evidence: Evidence
    stands_for: str = ""


def _entry(name: str, evidence: Evidence, stands_for: str, **fields: Any) -> Entry:
    return Entry(Arithmetic(name=name, **fields), evidence, stands_for)


def _general() -> Iterator[Entry]:
    yield _entry("fp32", "library", "CPUs, and the IPU's default.")
    yield _entry("tf32", "documented", "fp32 on recent GPUs.", operands="tf32")
    for half in ("fp16", "bf16"):
        yield _entry(half, "library", "Half precision on GPUs, Ascend and the IPU.", storage=half)
    for half in ("fp16", "bf16"):
        about = "The IPU's stochastic rounding."
        yield _entry(f"{half}-stochastic", "documented", about, storage=half, rounding="stochastic")
    exact = partial(_entry, accumulator="exact")
    yield exact("xpu-int16", "documented", "Paddle on XPU.", operands="int16")
    yield exact("int8", "documented", "Dynamic symmetric quantisation.", operands="int8")
    about = "int8 on x86 without VNNI."
    yield exact("int8-pair16", "documented", about, operands="int8", saturate_pairs=True)
    for fp8 in ("e4m3", "e5m2"):
        yield _entry(fp8, "library", "fp8 scaled per tensor.", storage="bf16", operands=fp8)
    for name, format in BLOCK_FORMATS.items():
        checked = format.rule == "floor" and name != "mxint8"
        about = f"Blocks of {format.size} under one scale."
        grade: Evidence = "library" if checked else "documented"
        yield _entry(name, grade, about, storage="bf16", operands=name)
    for kept in ("fp16", "bf16", "fp32"):
        for order in ("sequential", "pairwise", "split"):
            about = f"A kernel that keeps its sums in {kept}."
            fields = {"storage": kept, "accumulator": kept, "order": order}
            yield _entry(f"{kept}-{order}", "documented", about, **fields)
    yield _entry("fp64", "library", "Double precision.", storage="fp64", accumulator="fp64")


def _devices() -> Iterator[Entry]:
    for device, title in DEVICES.items():
        for row in (row for row in UNITS if device in row.devices):
            shape = {key: getattr(row, key) for key in MatrixUnit.model_fields if key != "floor"}
            for operands in row.inputs:
                for accumulator, floor in row.floors.items():
                    half, recorded = accumulator == "fp16", accumulator in row.recorded
                    endings = ("-acc16" if half else "") + ("-warp" if row.warp else "")
                    caveat = row.caveat if recorded else ""
                    yield _entry(
                        f"{device}-{operands}{endings}",
                        "hardware" if recorded else "model",
                        f"NVIDIA {title}'s matrix unit. {caveat}".rstrip(),
                        storage={"fp16": "fp16", "tf32": "fp32"}.get(operands, "bf16"),
                        operands=operands,
                        # The unit ignores the low 13 bits of a 32-bit word.
                        operand_rounding="toward_zero" if operands == "tf32" else "nearest_even",
                        accumulator=accumulator,
                        accumulator_rounding="nearest_even" if half else "toward_zero",
                        unit=MatrixUnit(floor=floor, **shape),
                    )


def _promoted(base: Arithmetic, terms: int) -> Entry:
    arithmetic = base.replace(name=f"{base.name}-promote{terms}", promote_every=terms)
    return Entry(arithmetic, "documented", f"{base.name}, with its sums promoted to fp32.")


_ENTRIES = {entry.arithmetic.name: entry for entry in (*_general(), *_devices())}
_ENTRIES |= {
    f"{name}-promote128": _promoted(_ENTRIES[name].arithmetic, 128)
    for name in ("ada-e4m3", "h100-e4m3", "h100-e5m2")
}
ARITHMETICS: Mapping[str, Arithmetic] = {name: e.arithmetic for name, e in _ENTRIES.items()}


def get_arithmetic(given: "str | Mapping[str, Any] | Arithmetic | DType") -> Arithmetic:
    """The arithmetic with this name or these fields, or that of a torch or NumPy dtype.

    Beside the names in `ARITHMETICS`, a scalar format's name stores in that format and sums in
    fp32, and the ending `-promote64` adds the parts of a sum in fp32 every 64 terms.
    """
    if isinstance(given, Arithmetic):
        return given
    if isinstance(given, Mapping):
        return Arithmetic(**{str(key): value for key, value in given.items()})
    if _is_dtype(given):
        given = _dtype_name(given)
    if not isinstance(given, str):
        raise LabError(
            f"An arithmetic is a name such as 'bf16', a dtype, or fields, not {given!r:.80}."
        )
    if entry := _look_up(given.strip().lower()):
        return entry.arithmetic
    raise LabError(f"{given!r:.80} is no known arithmetic. {_hint(given.lower())}")


def split_weights(given: Any) -> tuple[Arithmetic, WeightSpec | None]:
    """An arithmetic, and the format of a model's weights if the name has one.

    `int4` is four-bit weights multiplied in fp32, and `bf16+int4` the same multiplied in bf16.
    """
    if isinstance(given, str):
        rest, plus, last = given.strip().lower().rpartition("+")
        if plus:
            return get_arithmetic(rest), weights_only(last) or WeightSpec.of(last)
        if weights := weights_only(last):
            return get_arithmetic("fp32"), weights
    return get_arithmetic(given), None


def entry_of(arithmetic: Arithmetic) -> Entry:
    """What is known about an arithmetic. A name alone earns no grade."""
    entry = _look_up(arithmetic.name)
    return entry if entry and entry.arithmetic == arithmetic else Entry(arithmetic, "user")


def _is_dtype(given: object) -> bool:
    is_torch = (type(given).__module__, type(given).__name__) == ("torch", "dtype")
    is_scalar_type = isinstance(given, type) and issubclass(given, np.generic)
    return is_torch or is_scalar_type or isinstance(given, np.dtype)


def _dtype_name(dtype: object) -> str:
    try:
        return format_of(dtype).name
    except (LabError, TypeError):  # NumPy raises the latter for an abstract type
        raise LabError(
            f"{dtype} is no floating-point dtype. Give one, or a name such as 'bf16' or 'int8'."
        ) from None


@lru_cache(maxsize=256)
def _look_up(name: str) -> Entry | None:
    if name in _ENTRIES:
        return _ENTRIES[name]
    if match := re.fullmatch(r"(.+)-promote([1-9][0-9]{0,8})", name):
        return _promoted(ARITHMETICS[match[1]], int(match[2])) if match[1] in _ENTRIES else None
    try:
        format = get_format(name)
    except LabError:
        return None
    accumulator = "fp32" if get_format("fp32").holds(format) else "fp64"
    own = _entry(format.name, "user", "", storage=format.name, accumulator=accumulator)
    return _ENTRIES.get(format.name, own)


def _hint(name: str) -> str:
    if "+" in name or weights_only(name):
        return "It names a format of weights, which check, check_weights, emulate and plan take."
    device = name.partition("-")[0]
    if device in DEVICES:
        offered = (known for known in ARITHMETICS if known.startswith(f"{device}-"))
        return f"{DEVICES[device]} has: {', '.join(offered)}."
    if close := difflib.get_close_matches(name, ARITHMETICS, n=1):
        return f"Did you mean {close[0]!r}?"
    return "Try fp32, tf32, fp16, bf16, xpu-int16, mxfp8, or a device such as h100-bf16."
