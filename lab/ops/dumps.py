"""A user's file as an op's inputs, and as one more candidate if it holds a device's results."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lab.errors import LabError
from lab.files import limits
from lab.files.reading import read_contents
from lab.formats import format_of
from lab.ops.case import LABEL, UPSTREAM, Case, make_case
from lab.ops.op import Source, Tensors, op_for
from lab.requests import Arithmetic, Comparison, get_arithmetic
from lab.results import gradient_name, state_name

_UPSTREAM_ALIASES = dict.fromkeys(("dy", "grad_output", "grad_out", "grad(y)"), UPSTREAM)


@dataclass(frozen=True)
class Dump:
    """Results that a device computed from a case's inputs."""

    results: Tensors
    arithmetic: Arithmetic


def read_case(request: Comparison) -> tuple[Case, Dump | None, list[str]]:
    """The case in the request's file, the results found with it, and notes on what was assumed."""
    contents = read_contents(str(request.file))
    spelt = _spellings(request, list(contents.tensors))
    given = {}
    for name, spelling in spelt.items():
        array = contents.tensors[spelling]
        limits.check_elements(array.size, f"file: {spelling}")
        if array.dtype.kind == "c":
            raise LabError(f"file: {spelling} is complex. Give real numbers.")
        given[name] = torch.from_numpy(np.array(array, dtype=np.float64, order="C"))
    case = _make(request, given)
    expected = _results(case)
    results = {name: given[name] for name in expected if name in given}
    inputs = [name for name in (*case.tensors, UPSTREAM) if name in given]
    if not inputs:
        raise LabError(
            f"file: it holds {_listed(list(spelt.values()))}, and none of them is an input of this "
            f"op. Name them {_listed(list(case.tensors))}."
        )
    notes = list(contents.notes)
    if unused := [spelt[name] for name in given if name not in (*inputs, *results)]:
        notes.append(f"The file's {_listed(unused)} went unused.")
    drawn = [name for name in case.tensors if name not in given]
    if not results:
        if drawn:
            notes.append(f"The file has no {_listed(drawn)}, so the seed supplied them.")
        return case, None, notes
    if UPSTREAM not in given and request.upstream_gradient is None:
        if case.upstream.ndim == 0:  # a loss is differentiated with a gradient of 1
            given[UPSTREAM] = torch.ones(())
            case = _make(request, given)
        else:
            drawn.append(UPSTREAM)
    _require(drawn, case, _make(request.replace(seed=request.seed ^ 1), given), list(results))
    results = {
        name: t.reshape(expected[name].shape) if t.numel() == 1 == expected[name].numel() else t
        for name, t in results.items()
    }
    dtypes = [contents.tensors[spelt[name]].dtype for name in results]
    return case, Dump(results, _arithmetic(request, dtypes)), notes


def _make(request: Comparison, given: Tensors) -> Case:
    try:
        return make_case(request, Source("", tensors=given))
    except LabError as error:
        raise type(error)(f"file: {error}") from None


def _results(case: Case) -> Tensors:
    return case.program(case.op.form(case.variants[0]))(torch.float64)


def _spellings(request: Comparison, names: list[str]) -> dict[str, str]:
    """The file's name for each tensor, under the lab's: "eval_dx" is the gradient of x."""
    aliases = {**_UPSTREAM_ALIASES, **op_for(request).aliases}
    prefix = "train_" if getattr(request, "training", False) else "eval_"
    known = {aliases.get(name, name) for name in names} - {UPSTREAM, LABEL}
    spelt: dict[str, str] = {}
    for spelling in names:
        name = spelling.removeprefix(prefix)
        name = aliases.get(name, name)
        for start, named in (("grad_", gradient_name), ("d", gradient_name), ("new_", state_name)):
            rest = name.removeprefix(start)
            if name != UPSTREAM and rest != name and aliases.get(rest, rest) in known:
                name = named(aliases.get(rest, rest))
        if name in spelt:
            raise LabError(f"file: {spelt[name]} and {spelling} both mean {name}. Keep one.")
        spelt[name] = spelling
    return spelt


def _require(drawn: list[str], case: Case, reseeded: Case, results: list[str]) -> None:
    """Refuse results that depend on an input which the file lacks, as another seed reveals."""
    expected = _results(case)
    for name in drawn:
        if name == UPSTREAM:
            other = _results(replace(case, upstream=reseeded.upstream))
        else:
            other = _results(replace(case, tensors={**case.tensors, name: reseeded.tensors[name]}))
        for result in results:
            if not torch.allclose(other[result], expected[result], atol=1e-9, equal_nan=True):
                raise LabError(
                    f"file: its {result} depends on {name}, which it lacks. Add the {name} that "
                    "the device was given."
                )


def _arithmetic(request: Comparison, dtypes: list[np.dtype]) -> Arithmetic:
    if request.file_arithmetic:
        return get_arithmetic(request.file_arithmetic)
    if any(dtype.kind in "biu" for dtype in dtypes):
        raise LabError("file_arithmetic: the results are integers. Say what computed them.")
    return get_arithmetic(min(map(format_of, dtypes), key=lambda f: f.mantissa_bits).name)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(names[:12]) + more or "nothing"
