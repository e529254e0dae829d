"""A user's file as an op's inputs, and as one more candidate if it holds a device's results."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from lab.errors import LabError
from lab.files import limits
from lab.files.layout import listed
from lab.files.reading import read_contents
from lab.formats import format_of
from lab.ops.case import UPSTREAM, Case, make_case
from lab.ops.op import Source, Tensors, op_for
from lab.ops.roles import Arrays, Placement, place, roles_of
from lab.requests import Arithmetic, Comparison, get_arithmetic
from lab.requests.comparison import UNUSED
from lab.results import Entry, gradient_name, role_of

Changes = dict[str, Any]

# Of several settings that fit the shapes, a less plain one must come this many times closer.
_CLOSER = 2


@dataclass(frozen=True)
class Dump:
    """A file's tensors, and the role of each."""

    request: Comparison
    arrays: Arrays
    roles: Mapping[str, str]  # all that the op has, with their kinds
    placed: Mapping[str, Placement]
    training: bool
    notes: list[str]
    unread: list[str]  # entries that may be results, and that nobody has marked unused

    def names(self, *kinds: str) -> dict[str, str]:
        """The file's name for each role of these kinds that it fills."""
        filled = {role: name for name, (role, _) in self.placed.items() if role}
        return {r: filled[r] for r, kind in self.roles.items() if kind in kinds and r in filled}


@dataclass(frozen=True)
class Upload:
    """The case that a file describes, and the results that a device computed from it."""

    case: Case
    results: Tensors
    revealed: Changes  # the settings that the file changed
    drawn: list[str]  # the inputs that it lacks
    strays: list[str]  # the roles that it fills, but which these settings do not have
    would_fit: Changes  # what the results' shapes ask for, against the user's own settings
    arithmetic: Arithmetic | None = None
    obstacles: dict[str, str] = field(default_factory=dict)  # why a variant cannot judge them


def read_dump(request: Comparison) -> Dump:
    """The request's file. Nothing is yet asked of its shapes."""
    contents, roles = read_contents(str(request.file)), roles_of(request)
    placed, training = place(request, contents.tensors, roles)
    notes = list(contents.notes)
    if absent := [name for name in request.chosen_roles if name not in [*placed, *contents.unread]]:
        notes.append(f"A role is set for {listed(absent)}, which the file does not hold.")
    unread = [name for name in contents.unread if request.chosen_roles.get(name) != UNUSED]
    return Dump(request, contents.tensors, roles, placed, training, notes, unread)


def check_roles(dump: Dump) -> None:
    """Refuse a file that gives no input, or two tensors for one role."""
    seen: dict[str, str] = {}
    for name, (role, _) in dump.placed.items():
        if role and role != UNUSED and seen.setdefault(role, name) != name:
            raise LabError(
                f"file: {seen[role]} and {name} both mean {role}. Give one of them another role."
            )
    if not dump.names("input"):
        inputs = [role for role, kind in dump.roles.items() if kind == "input"]
        raise LabError(
            f"file: it holds {listed(list(dump.arrays)) or 'nothing'}, and none of them is an "
            f"input of this op. Set their roles, or name them {listed(inputs, 12)}."
        )


def interpret(dump: Dump) -> Upload:
    """The case and results in a file whose tensors all have their roles."""
    request, stated = dump.request, _stated(dump)
    inputs, results = _tensors(dump, "input"), _tensors(dump, "output", "gradient", "state")
    case, inferred, would_fit = _fit(request, stated, inputs, results)
    expected = {variant: _results(case, variant) for variant in case.variants}
    shapes = {name: t.shape for each in expected.values() for name, t in each.items()}
    drawn = [name for name in case.tensors if name not in inputs]
    strays = [name for name in inputs | results if name not in (*case.tensors, UPSTREAM, *shapes)]
    revealed = {n: v for n, v in stated.items() if v != getattr(request, n)} | inferred
    upload = Upload(case, {}, revealed, drawn, strays, would_fit)
    if strays or not results:
        return upload
    results = {
        name: t.reshape(shapes[name]) if t.numel() == 1 == shapes[name].numel() else t
        for name, t in results.items()
    }
    is_upstream_drawn = UPSTREAM not in inputs and request.upstream_gradient is None
    lacking = [*drawn, UPSTREAM] if is_upstream_drawn and case.upstream.ndim else drawn
    reseeded = _make(request.replace(seed=request.seed ^ 1), stated | inferred, inputs)
    obstacles = {
        variant: obstacle
        for variant in case.variants
        if (obstacle := _obstacle(case, reseeded, variant, lacking, list(results)))
    }
    if len(obstacles) == len(case.variants):
        raise LabError(f"file: {obstacles[case.variants[0]]}.")
    return replace(upload, results=results, arithmetic=_arithmetic(dump), obstacles=obstacles)


def missing_results(upload: Upload, variant: str) -> Iterator[Entry]:
    """A ledger entry for each result of the op that the file lacks.

    As in torch, a backward pass need give no gradient of the data, and none of frozen weights.
    """
    case, held = upload.case, upload.results.keys()
    of_weights = {gradient_name(name) for name in case.named("parameter")}
    for name in _results(case, variant):
        if name in held:
            continue
        is_asked = name in of_weights and not of_weights.isdisjoint(held)
        entry = Entry(name=name, status="open", reason="the file has no such result")
        if role_of(name) == "gradient" and not is_asked:
            entry = entry.model_copy(update={"status": "exempt", "allowance": "no_backward"})
        yield entry


def spelt(changes: Changes) -> str:
    """Settings as a phrase: "stride 2, padding valid"."""
    words = {float: "{:.6g}".format, bool: lambda on: "on" if on else "off"}
    return ", ".join(f"{n} {words.get(type(v), str)(v)}" for n, v in changes.items())


def _tensors(dump: Dump, *kinds: str) -> Tensors:
    tensors = {}
    for role, name in dump.names(*kinds).items():
        array = dump.arrays[name]
        limits.check_elements(array.size, f"file: {name}")
        if array.dtype.kind == "c":
            raise LabError(f"file: {name} is complex. Give real numbers.")
        tensors[role] = torch.from_numpy(np.array(array, dtype=np.float64, order="C"))
    return tensors


def _stated(dump: Dump) -> Changes:
    """The settings that the file gives by a tensor's name, or as a number."""
    stated: Changes = {"training": dump.training} if hasattr(dump.request, "training") else {}
    for setting, tensor in _tensors(dump, "setting").items():
        if len(values := tensor.unique().tolist()) != 1:
            name = dump.names("setting")[setting]
            raise LabError(f"file: {name} must be one number to set {setting}, or else {UNUSED}.")
        (value,) = values
        stated[setting] = int(value) if value.is_integer() else value
    return stated


def _fit(
    request: Comparison, stated: Changes, inputs: Tensors, results: Tensors
) -> tuple[Case, Changes, Changes]:
    """The case, the settings that the shapes changed, and those that they may not change.

    A setting that the user chose stands, since a device that ignores it has a bug.
    """
    fields, op = type(request).model_fields, op_for(request)
    with suppress(LabError):
        case = _make(request, stated, inputs, bool(results))
        # If the defaults would not fit, then one setting may leave others open: a stride of 2
        # gives the same shape under `same` padding as under a padding of 1.
        by_default = _make(type(request)(variants=request.variants), stated, inputs, bool(results))
        if all(_distance(each, results) is not None for each in (case, by_default)):
            return case, {}, {}
    chosen = {*stated, *(n for n in fields if getattr(request, n) != fields[n].default)}
    fits = []
    others = op.readings(inputs | results, request.replace(**stated)) if op.readings else ()
    for changes in ({}, *others):
        with suppress(LabError):
            distance = _distance(_make(request, stated | changes, inputs, True), results)
            if distance is not None:
                fits.append((distance, changes))
    best = _plainest(fits, chosen)
    inferred, would_fit = ({}, best) if chosen & best.keys() else (best, {})
    try:
        return _make(request, stated | inferred, inputs, bool(results)), inferred, would_fit
    except LabError as error:
        hint = f" The shapes would fit {spelt(would_fit)}." if would_fit else ""
        raise type(error)(f"file: {error}{hint}") from None


def _plainest(fits: list[tuple[float, Changes]], chosen: set[str]) -> Changes:
    least = min((distance for distance, _ in fits), default=0.0)
    close = (changes for distance, changes in fits if distance <= _CLOSER * least)
    return min(close, key=lambda changes: (len(chosen & changes.keys()), len(changes)), default={})


def _make(request: Comparison, changes: Changes, inputs: Tensors, is_judged: bool = True) -> Case:
    case = make_case(request, Source("", changes, inputs))
    is_open = UPSTREAM not in inputs and request.upstream_gradient is None
    if is_judged and is_open and case.upstream.ndim == 0:  # a loss gets a gradient of 1
        return replace(case, upstream=torch.ones_like(case.upstream))
    return case


def _results(case: Case, variant: str) -> Tensors:
    return case.program(case.op.form(variant))(torch.float64)


def _distance(case: Case, results: Tensors) -> float | None:
    """How far the first of the results is from the case's, or None if some shape differs."""
    expected = _results(case, case.variants[0])
    pairs = [(results[name], tensor) for name, tensor in expected.items() if name in results]
    if any(a.shape != b.shape and not a.numel() == b.numel() == 1 for a, b in pairs):
        return None
    return sum(float((a - b).norm().nan_to_num(math.inf)) for a, b in pairs[:1])


def _obstacle(
    case: Case, reseeded: Case, variant: str, lacking: list[str], results: list[str]
) -> str:
    """Whether a result depends on an input that the file lacks, as another seed reveals."""
    expected = _results(case, variant)
    if foreign := [name for name in results if name not in expected]:
        return f"{variant} gives no {listed(foreign)}"
    for name in lacking:
        if name == UPSTREAM:
            other = replace(case, upstream=reseeded.upstream)
        else:
            other = replace(case, tensors={**case.tensors, name: reseeded.tensors[name]})
        moved = _results(other, variant)
        for result in results:
            if not torch.allclose(moved[result], expected[result], atol=1e-9, equal_nan=True):
                return (
                    f"its {result} depends on {name}, which it lacks. Add the {name} that the "
                    "device was given"
                )
    return ""


def _arithmetic(dump: Dump) -> Arithmetic:
    if dump.request.file_arithmetic:
        return get_arithmetic(dump.request.file_arithmetic)
    names = dump.names("output", "gradient", "state").values()
    dtypes = [dump.arrays[name].dtype for name in names]
    if any(dtype.kind in "biu" for dtype in dtypes):
        raise LabError("file_arithmetic: the results are integers. Say what computed them.")
    return get_arithmetic(min(map(format_of, dtypes), key=lambda f: f.mantissa_bits).name)
