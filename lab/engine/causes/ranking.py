"""Why a candidate is beyond its budget: an overflow, a coarser arithmetic, or a pattern."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from lab.engine.budget.audit import Audit
from lab.engine.budget.promotion import dry_run
from lab.engine.budget.reference import Reference
from lab.engine.budget.residual import Residual, rms, special_mismatches
from lab.engine.causes.exact import ExactRun
from lab.engine.causes.hypotheses import Rank, Suspect, complete_causes, leaves_rounding
from lab.engine.causes.patterns import factor_clause, find_patterns, offset_clause
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import get_format, round_to
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Cause, role_of

UNKNOWN = Cause(name="unknown", text="no known mistake, arithmetic or pattern fits", fit=0.0)
_TRY_FP32 = "Narrow it down: check a smaller part, or the same code in fp32."
_IN_BACKWARD = Cause(
    name="backward",
    text="the outputs are right, and only gradients differ; no known cause fits",
    fit=0.0,
)
_DTYPE_DEPENDENT = Cause(
    name="dtype_dependent",
    text="run in float64 it agrees with the reference, so the error depends on its dtype",
    fit=0.0,
)

_AFFINE = ("constant_factor", "constant_offset")

# What a candidate may really be computing in, and how to say so. Earlier ones win a tie.
_COARSER: tuple[tuple[Arithmetic, str], ...] = (
    (get_arithmetic("tf32"), "TF32, which keeps 10 mantissa bits of each matmul operand"),
    (
        Arithmetic(operands="tf32", operand_rounding="toward_zero"),
        "TF32, which cuts each matmul operand to 10 mantissa bits",
    ),
    (get_arithmetic("fp16"), "fp16"),
    (get_arithmetic("bf16"), "bf16"),
    (Arithmetic(operands="bf16"), "matmuls on operands rounded to bf16"),
    (get_arithmetic("xpu-int16"), "matmuls on int16 operands"),
    (get_arithmetic("int8"), "matmuls on int8 operands"),
    (get_arithmetic("e4m3"), "matmuls on fp8 (e4m3) operands"),
    (get_arithmetic("e5m2"), "matmuls on fp8 (e5m2) operands"),
)


def causes_of(
    residual: Residual,
    suspects: Sequence[Suspect],
    explanations: Iterable[Suspect],
    rerun: Callable[[], object] | None,
    exact: ExactRun | None = None,
) -> list[Cause]:
    """The causes of a mismatch, likeliest first."""
    if exact and exact.is_other_formula and not residual.broken:
        return formula_causes(exact, residual, explanations)
    worst = (residual.broken or residual.beyond)[0]
    if exact and exact.is_same_formula:
        explanations = (each for each in explanations if each.name == "coarser_arithmetic")
    tested = complete_causes(residual, chain(_affine(residual, worst), suspects, explanations))
    mistakes = [cause for cause in tested if cause.name not in _AFFINE]
    causes = _missing_gradient(residual, worst)
    if residual.broken or all(cause.name == "coarser_arithmetic" for cause in mistakes):
        causes += _out_of_range(residual, worst, rerun)
    causes += [*mistakes, *instability(residual)]
    causes.sort(key=lambda cause: cause.name == "undefined")  # it says where, and the others why
    if not residual.broken and all(cause.name == "coarser_arithmetic" for cause in causes):
        emulated = _coarser_arithmetic(residual, may_cast=not exact or exact.casts)
        causes = sorted([*emulated, *causes], key=lambda cause: -round(cause.fit, 2))[:1]
    # A factor or an offset follows what is known of range and precision, unless it led the tests.
    leads = tested[:1] if mistakes and tested[0].name in _AFFINE else []
    causes = list(dict.fromkeys([*leads, *causes, *(c for c in tested if c.name in _AFFINE)]))
    named = {cause.name for cause in causes}
    if tested:
        named.add("toward_zero")  # it hints at a truncation that is not there
    causes += [cause for cause in _patterns(residual, worst) if cause.name not in named]
    if exact and exact.is_same_formula:
        causes.append(_DTYPE_DEPENDENT)
    return causes or [_unexplained(worst, residual.reference.arithmetic)]


def formula_causes(
    exact: ExactRun, residual: Residual, explanations: Iterable[Suspect]
) -> list[Cause]:
    """Of a difference that float64 keeps. It is no matter of precision, and is free of noise."""
    coarse = residual.reference
    fine = (
        Reference(coarse.program, "fp32", coarse.seed)
        if coarse.arithmetic.storage_format.bits < 32
        else coarse
    )
    sharp = Residual.of(exact.results, fine, T.pairs[:1])
    if not sharp.beyond:
        return [UNKNOWN]
    worst = sharp.beyond[0]
    logic = (each for each in explanations if each.name != "coarser_arithmetic")
    causes = _missing_gradient(sharp, worst)
    causes += complete_causes(sharp, chain(_affine(sharp, worst), logic))
    named = {"toward_zero", *(cause.name for cause in causes)}
    causes += [cause for cause in _patterns(sharp, worst) if cause.name not in named]
    return causes or [_unexplained(worst, fine.arithmetic)]


def _unexplained(name: str, arithmetic: Arithmetic) -> Cause:
    if role_of(name) == "gradient":
        return _IN_BACKWARD
    if arithmetic.storage_format.bits < 32:
        return UNKNOWN.model_copy(update={"fix": _TRY_FP32})
    return UNKNOWN


def _missing_gradient(residual: Residual, name: str) -> list[Cause]:
    if role_of(name) == "gradient" and not residual.actual[name].any():
        return [Cause(name="missing_gradient", text=f"{name} is never computed")]
    return []


def instability(residual: Residual) -> list[Cause]:
    """Names the op, if the reference itself errs as much in this arithmetic."""
    reference = residual.reference
    for native, names in residual.unstable.items():
        op = reference.audit(native).least_accurate
        text = (
            f"{op or 'it'} is unstable in this arithmetic: the reference itself, run in "
            f"{reference.arithmetic.name}, errs as much in {names[0]}"
        )
        return [Cause(name="unstable", text=text)]
    return []


def _out_of_range(residual: Residual, name: str, rerun: Callable[[], object] | None) -> list[Cause]:
    """The first op to overflow, in the candidate if it can be watched, or else in the reference."""
    reference, audit = residual.reference, Audit()
    storage = reference.arithmetic.storage_format
    if rerun is not None:
        try:
            with dry_run(reference.seed), audit:
                rerun()
        except Exception:  # it cannot be watched, so the reference speaks for it
            audit = Audit()
    op = audit.overflow
    # A candidate that was seen to hold such values works in a wider format there.
    if not op and audit.largest <= storage.max_value and _overflows_alike(residual, name):
        op = reference.overflow
    # An overflow leaves infinities or, once divided by, values that have lost the signal.
    wrong = residual.errors[name].abs() > residual.budgets[name].limit
    lost = residual.errors[name][wrong].abs() >= 0.5 * reference.expected[name][wrong].abs()
    if op and (residual.broken or (lost.numel() and lost.double().mean() > 0.5)):
        storage = min(storage, audit.overflowed or storage, key=lambda format: format.max_value)
        after = "" if residual.broken else ", and a later step hides the infinity"
        text = f"{op} overflows {storage.name}, whose largest value is {storage.max_value:g}{after}"
        return [Cause(name="overflow", text=text)]
    if audit.undefined and residual.broken:
        text = f"the first NaN or infinity comes from {audit.undefined}, on finite inputs"
        return [Cause(name="undefined", text=text)]
    return []


def _overflows_alike(residual: Residual, name: str) -> bool:
    """Whether the reference overflows in this arithmetic, and that gives the candidate's error."""
    reference = residual.reference
    if not reference.overflow or name not in (runs := reference.own_runs[False]):
        return False
    emulated, actual = runs[name], residual.actual[name]
    if emulated.shape != actual.shape:
        return False
    if residual.broken:
        broken = special_mismatches(actual, reference.expected[name])
        return not emulated[broken].isfinite().any()
    # Both runs have rounding errors of their own, so the midpoint is held to the budget.
    return leaves_rounding(residual, {name: (emulated + actual) / 2})


def _affine(residual: Residual, name: str) -> Iterator[Suspect]:
    """The factor and the offset that fit one tensor best, with each element in units of noise."""
    expected, budget = residual.reference.expected[name], residual.budgets[name]
    finite = expected.double().nan_to_num(0, 0, 0)
    if expected.numel() < T.fitted_values or residual.broken:
        return
    for kind, direction in zip(_AFFINE, (finite, torch.ones_like(finite)), strict=True):
        size = budget.dot(direction, direction)
        change = budget.dot(residual.errors[name], direction) / size if size else math.nan
        if not math.isfinite(change):
            continue
        if kind == "constant_offset":
            estimate, text = change, offset_clause(change)
        elif residual.actual[name].any() and finite.min() < finite.max():
            estimate, text = 1 + change, factor_clause(1 + change)
        else:
            continue
        run = partial(_alone, name, expected + change * direction)
        yield Suspect(kind, text, run, rank=Rank.PATTERN, estimate=estimate)


def _alone(name: str, tensor: Tensor) -> dict[str, Tensor]:
    return {name: tensor}


def _patterns(residual: Residual, name: str) -> list[Cause]:
    """What shows in the error alone. A factor or an offset must mend every wrong value."""
    expected, limit = residual.reference.expected[name], residual.budgets[name].limit

    def is_complete(cause: Cause) -> bool:
        if cause.name not in _AFFINE or cause.estimate is None:
            return True
        is_factor = cause.name == "constant_factor"
        changed = expected * cause.estimate if is_factor else expected + cause.estimate
        is_nearer = (residual.actual[name] - changed).abs() < residual.errors[name].abs()
        return leaves_rounding(residual, {name: changed.where(is_nearer, expected)})

    found = find_patterns(residual.actual[name].numpy(), expected.numpy(), limit.numpy())
    found = list(filter(is_complete, found))
    return found if residual.broken else sorted(found, key=lambda cause: -cause.fit)


def _coarser_arithmetic(residual: Residual, may_cast: bool) -> list[Cause]:
    """The arithmetic whose errors are the candidate's own, or whose format holds all its values."""
    reference, name = residual.reference, residual.beyond[0]
    error, declared = residual.errors[name], reference.arithmetic
    options = [option for option in _COARSER if _could_lose_more(option[0], declared)]
    if declared.storage_format.bits == 16 and declared.sums_natively:
        narrow_sums = get_arithmetic(f"{declared.storage}-sequential")
        options.insert(0, (narrow_sums, f"sums that accumulate in {declared.storage}"))
    found = []
    for arithmetic, words in options:
        if reference.overflow and arithmetic.storage == declared.storage:
            continue  # its errors would be the overflow's
        try:
            own = residual.of_run(reference.emulated(arithmetic))
        except Exception:  # the reference cannot run in it, so the candidate did not
            continue
        if name not in own or residual.budgets[name].covers(own[name]):
            continue
        fit = residual.explained_by(own, [name])
        size = min(rms(own[name]) / rms(error), rms(error) / rms(own[name]))
        if error.numel() < T.few and rms(own[name] - error) > T.exact_fit * rms(error):
            continue  # a few numbers resemble anything by chance
        if fit > T.same_rounding:
            found.append((fit, f"it behaves like {words}"))
        elif may_cast and size > T.same_size and _stores_in(residual, name, arithmetic):
            found.append(
                (T.same_rounding + size / 10, f"it behaves like {words}, which holds every value")
            )
    best = max(found, key=lambda pair: round(pair[0], 3), default=None)
    if best is None:
        return []
    text = f"{best[1]}, though it is judged as {declared.name}"
    return [Cause(name="coarser_arithmetic", text=text, fit=best[0])]


def _could_lose_more(arithmetic: Arithmetic, declared: Arithmetic) -> bool:
    """A candidate's values that are stored in fp16 lose nothing when TF32 cuts them."""
    if arithmetic.scales_operands:
        return True
    return not get_format(arithmetic.operands).holds(declared.storage_format)


def _stores_in(residual: Residual, name: str, arithmetic: Arithmetic) -> bool:
    storage, actual = get_format(arithmetic.storage), residual.actual[name].double()
    if storage.mantissa_bits >= residual.reference.arithmetic.storage_format.mantissa_bits:
        return False
    return bool((round_to(actual, storage.name) == actual).all())
