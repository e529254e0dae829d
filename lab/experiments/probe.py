"""`lab.probe`: the search for an input that tells a candidate from its reference."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from os import PathLike
from typing import Any
from warnings import catch_warnings

import torch

from lab.arithmetic.emulation import checked_seed
from lab.arithmetic.internals import may_compile
from lab.engine.budget.promotion import exclusively
from lab.engine.judge.driver import Examination
from lab.engine.judge.exhibits import layer_exhibits
from lab.errors import LabError
from lab.experiments.check import check_arguments, name_of
from lab.experiments.pretrained import as_reference
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.devices import device_name
from lab.frontends.pytorch.foreign import Jax
from lab.frontends.pytorch.frameworks import on_tensors
from lab.probing import calls, coverage
from lab.probing.attempts import Bench, Status
from lab.probing.axes import read_sizes, require_input
from lab.probing.example import Example
from lab.probing.failure import Failure
from lab.probing.search import Scope, Search
from lab.probing.sources import read_ranges
from lab.probing.space import FAMILIES, Space
from lab.probing.witness import fatal_outcome
from lab.progress import Listener, Progress
from lab.progress_bar import progress_bar
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Entry, Result, Verdict
from lab.results.environment import environment


def probe(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str | PathLike[str],
    inputs: Any,
    arithmetic: str | Arithmetic | Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, Mapping[int, int | tuple[int, int] | range | str]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    skip: Collection[str] = (),
    nonfinite: bool = False,
    mixtures: int = 10,
    seconds: float = 60,
    gradients: bool | None = None,
    mask: Any = None,
    seed: int = 0,
    progress: Progress | Listener | None = None,
) -> Result:
    """Take the inputs as an example, and search for one on which `check` finds a mismatch.

    The Result is that of the smallest failing input, which `result.inputs` holds, or else says
    what was covered. The arguments that are not listed here are those of `check`.

    Args:
        sizes: Fixes or bounds axes, as in `{"x": {0: (1, 512), -1: 64}}`. A `range` also sets
            a step, and axes that are given the same string stay equal.
        ranges: Bounds values, as in `{"p": (0, 1)}`.
        skip: Kinds of input to leave out, such as "strides" or "ties".
        nonfinite: Whether to try NaNs and infinities too.
        mixtures: How many random combinations to try, after each variation has had its turn.
        seconds: No further input is tried after this long.
        mask: The name of the input that says which positions count, or that input itself.
        seed: Fixes the whole search, unless time runs out.
    """
    if not callable(candidate):
        raise LabError(
            f"The candidate must be a function or module, not {type(candidate).__name__}: "
            "a probe runs it on other inputs. To judge dumps, use lab.check."
        )
    reference = as_reference(reference)
    check_arguments(candidate, reference, gradients, is_dump=False)
    is_late, scope = _deadline(seconds), _scope(skip, nonfinite, mixtures)
    declared = None if arithmetic is None else get_arithmetic(arithmetic)
    given, seed = Inputs.of(inputs, reference), checked_seed(seed)
    quietly = catch_warnings(action="ignore")  # about inputs that the user never gave
    with exclusively(), quietly, _always_compiling(), progress_bar(progress) as report:
        runnable = on_tensors(candidate, given)
        if isinstance(runnable, Jax) or given.has_jax:  # its arrays have none
            scope = replace(scope, skip={*scope.skip, "strides"})
        example = Example(inputs, on_tensors(reference, given, is_reference=True))
        shapes = {name: tensor.shape for name, tensor in example.tensors.items()}
        bounds = read_sizes({} if sizes is None else sizes, shapes)
        limits = read_ranges({} if ranges is None else ranges, example.tensors)
        space = Space(example, None if "sizes" in scope.skip else bounds, limits, runnable, is_late)
        bench = Bench(runnable, space, declared, gradients, _mask(mask, given), seed)
        return _searched(Search(bench, scope, is_late), report, candidate, reference)


def _searched(search: Search, progress: Progress, *sides: Callable[..., Any]) -> Result:
    """Once a device is dead, whatever touches it next raises, or is taken to refuse an input."""
    witness = search.bench.space.witness
    devices = sorted(map(device_name, witness.devices))  # while they can still answer
    try:
        search.run(progress)
        progress(0.9, "Looking for the cause" if search.failures else "Summing up")
        result = (_failed if search.failures else _passed)(search, *sides)
    except Exception:
        if not (witness.last and witness.fault):
            raise
    if not (witness.last and (fault := witness.fault)):
        return result
    label, other = map(name_of, sides)
    outcome = fatal_outcome(label, witness.last, fault)
    seed, ran_on = search.bench.seed, environment(devices)
    result = Result.of(f"{label} against {other}, probed", [outcome], seed=seed, environment=ran_on)
    return result.with_origin("dead device", inputs=witness.last.inputs)


def _passed(search: Search, *sides: Callable[..., Any]) -> Result:
    found = search.bench.verdict_on_example
    passed, remarks = len(coverage.having(search, Status.ROUNDING)), found.remarks
    opening = f"none of {passed} inputs tells them apart in {found.whole.arithmetic.name}"
    others = Entry(name="other inputs")
    if passed <= 1:
        reason = "no input but the one given could be judged"
        others = Entry(name=others.name, status="open", reason=reason, advice="it to lab.check")
    found = found.with_remarks(
        opening=opening if found.verdict is Verdict.ROUNDING and passed > 1 else "",
        entries=[*remarks.entries, others],
        caveats=[*coverage.caveats(search), *remarks.caveats],
        notes=[*remarks.notes, "The errors shown are those on the inputs given."],
    )
    return _result(search, found, *sides)


def _failed(search: Search, *sides: Callable[..., Any]) -> Result:
    (candidate, reference), failure = sides, Failure.of(search)
    bench, case, trial = search.bench, failure.case, failure.trial
    called = bench.within(case, bench.candidate) if case.context else candidate
    found = failure.explained()
    if any(cause.name == "unwritten" for cause in found.remarks.causes):
        called = partial(calls.in_poisoned_memory, bench.within(case, bench.candidate))
    return _result(search, found, candidate, reference).with_origin(
        "check",
        candidate=called,
        reference=reference,
        inputs=trial.inputs,
        arithmetic=bench.arithmetic,
        gradients=trial.gradients,
        mask=trial.mask,
        seed=bench.seed,
    )


def _result(search: Search, found: Examination, *sides: Callable[..., Any]) -> Result:
    label, other = map(name_of, sides)
    notes = [*found.remarks.notes, *coverage.notes(search)]
    outcome = found.with_remarks(notes=notes).outcome(label, "supplied")
    exhibits = *coverage.tables(search), *layer_exhibits(found.layers, label)
    title = f"{label} against {other}, probed"
    seed, ran_on = search.bench.seed, environment(found.remarks.devices)
    return Result.of(title, [outcome], exhibits=exhibits, seed=seed, environment=ran_on)


def _always_compiling() -> AbstractContextManager[Any]:
    """Past its limit on recompiling, compiled code would run eagerly in its own place."""
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=2**8) if may_compile() else nullcontext()


def _deadline(seconds: Any) -> Callable[[], bool]:
    if type(seconds) not in (int, float) or not 0 < seconds <= inf:
        raise LabError(f"seconds: give a number above 0, not {seconds!r:.80}.")
    end: float = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def _scope(skip: Any, nonfinite: Any, mixtures: Any) -> Scope:
    skipped = list(skip) if isinstance(skip, Collection) and not isinstance(skip, str) else [skip]
    if unknown := [name for name in skipped if name not in FAMILIES]:
        raise LabError(f"skip: {unknown[0]!r:.80} is none of {', '.join(FAMILIES)}.")
    if not isinstance(nonfinite, bool):
        raise LabError(f"nonfinite: give True or False, not {nonfinite!r:.80}.")
    if type(mixtures) is not int or not 0 <= mixtures < 2**31:
        raise LabError(f"mixtures: give a count, not {mixtures!r:.80}.")
    return Scope(skipped, nonfinite, mixtures)


def _mask(mask: Any, inputs: Inputs) -> str | None:
    """A mask must follow the inputs' sizes, so it has to be one of them."""
    if mask is None:
        return None
    name = mask if isinstance(mask, str) else inputs.name_of(mask)
    if name is None:
        raise LabError("mask: a probe changes the sizes, so name one of the inputs as the mask.")
    require_input("mask", name, inputs.tensors)
    if not (inputs.tensors[name].eq(0) | inputs.tensors[name].eq(1)).all():
        raise LabError("mask: give 1 or True at each position that counts, and 0 at the others.")
    return name
