"""The facts on a candidate's tensors: how far each is off, against what rounding allows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.engine.budget.reference import widen
from lab.engine.budget.residual import Residual, rms, special_mismatches
from lab.engine.causes.hypotheses import faint_mistakes
from lab.engine.causes.ranking import causes_of, formula_causes, instability
from lab.engine.judge.subject import Display, Subject
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.requests import Arithmetic
from lab.results import BudgetUse, Cause, Element, ErrorMap, TensorDiff, Tolerance, Verdict, role_of
from lab.results.maps import reduce_blocks
from lab.results.metrics import compare_tensors, measure

FIRST_LOOK = (1, *T.pairs)
"""Counts of noisy pairs. The first settles an error that is far inside its budget."""


@dataclass(frozen=True)
class Policy:
    """How much work to spend on some tensors, given what is known of them already."""

    explain: bool = True
    samples: Sequence[int] = FIRST_LOOK  # the counts of noisy pairs to try in turn
    is_vouched: bool = False  # by the layers, so that any pass will do
    is_faulty: bool = False  # in a layer, so that a clear excess needs no second look
    stray: float = 1.0  # budgets that an element may be off, if its tensor as a whole is within


@dataclass(frozen=True)
class Judgement:
    """What was found of some tensors. It is final."""

    arithmetic: Arithmetic
    tensors: tuple[TensorDiff, ...]
    causes: tuple[Cause, ...] = ()
    notes: tuple[str, ...] = ()
    is_faint: bool = False  # every tensor is within its budget, but leans like a known mistake
    formula: tuple[str, float] | None = None  # or it is off by this much with no rounding at all
    allowances: Mapping[str, str] = field(default_factory=dict)  # that a tensor needed to pass

    @property
    def verdict(self) -> Verdict:
        if self.is_faint or self.formula:
            return Verdict.MISMATCH
        return Verdict.worst(tensor.verdict for tensor in self.tensors if tensor.verdict)


def assess(subject: Subject, policy: Policy) -> Judgement:
    """Hold each of a candidate's tensors to the budget of the reference's of the same name."""
    reference = subject.reference
    if strangers := [name for name in subject.results if name not in reference.expected]:
        raise LabError(f"The reference has no {strangers[0]!r}: only {list(reference.expected)}.")
    actual = widen(subject.results)
    residual = Residual.of(
        actual, reference, policy.samples, is_vouched=policy.is_vouched, is_faulty=policy.is_faulty
    )
    tensors = tuple(_diff(name, t, residual, subject.display, policy) for name, t in actual.items())
    tensors, notes = (*subject.unpaired, *tensors), reference.notes
    is_within = not any(tensor.verdict is Verdict.MISMATCH for tensor in tensors)
    exact = subject.exact(residual) if is_within or policy.explain else None
    if exact and not exact.stands_for(residual):
        exact = None
    causes, faint, formula, explanations = list[Cause](), False, None, subject.explanations
    if not is_within:
        if policy.explain and (residual.broken or residual.beyond):
            causes = causes_of(residual, subject.suspects, explanations, subject.rerun, exact)
    elif exact and exact.is_other_formula:
        formula = exact.name, exact.error
        causes = formula_causes(exact, residual, explanations) if policy.explain else []
    else:
        causes = faint_mistakes(residual, subject.suspects)
        faint, causes = bool(causes), causes or (instability(residual) if policy.explain else [])
        if exact and not exact.is_same_formula:
            notes.append(exact.remark)
    strays = [t.name for t in tensors if t.name in residual.beyond and t.verdict != "mismatch"]
    allowances = dict.fromkeys(residual.widened, "reference_error")
    allowances |= dict.fromkeys(strays, "stray_element")
    findings = tensors, tuple(causes), tuple(notes), faint, formula, allowances
    return Judgement(reference.arithmetic, *findings)


def measured(
    name: str, actual: Tensor, expected: Tensor, arithmetic: Arithmetic, **facts: Any
) -> TensorDiff:
    """The errors of a tensor whose verdict was settled without a budget of its own."""
    if actual.dtype not in (torch.float32, torch.float64):  # a wider copy is as large as the logits
        actual = actual.detach().float() if actual.is_floating_point() else actual.long()
    actual, expected = actual.detach(), widen({name: expected})[name]
    storage = arithmetic.storage_format if expected.is_floating_point() else None
    return compare_tensors(name, actual.numpy(), expected.numpy(), storage, **facts)


def _diff(
    name: str, actual: Tensor, residual: Residual, display: Display, policy: Policy
) -> TensorDiff:
    reference, plain = residual.reference, display.unquantised
    expected = reference.expected[name]
    shown = widen({name: plain[name]})[name] if plain and name in plain else expected
    storage = reference.arithmetic.storage_format if expected.is_floating_point() else None
    sizes = compare_tensors(
        name,
        actual.numpy(),
        shown.numpy(),
        storage,
        tolerance=display.tolerance,
        cells=display.cells,
    )
    facts = dict(sizes)
    if len(axes := display.axes.get(name, ())) == actual.ndim:
        facts["axes"] = axes
    if display.tolerance_against is not None:
        facts["outside_tolerance"] = _outside(name, actual, display)
    if name not in residual.errors:
        facts["verdict"] = None if actual.shape == expected.shape else Verdict.MISMATCH
        return TensorDiff(**facts)
    facts["budget"], facts["map"] = _use(name, actual, shown, residual, sizes.map)
    facts["verdict"] = _verdict(name, facts["budget"], residual, policy)
    if shown is not expected:
        facts["quantisation"] = measure(expected.numpy(), shown.numpy(), storage)
    elif reference.arithmetic.scales_operands and name in reference.quantised:
        facts["quantisation"] = measure(reference.quantised[name].numpy(), shown.numpy(), storage)
    return TensorDiff(**facts)


def _verdict(name: str, use: BudgetUse, residual: Residual, policy: Policy) -> Verdict:
    budget, expected = residual.budgets[name], residual.reference.expected[name]
    is_wide = _hidden(name, residual) > T.too_wide
    # Rounding that a model amplifies that far is no small noise, and sets no limit to one element.
    is_stray = use.rms <= 1 and (use.worst <= policy.stray or (policy.is_vouched and is_wide))
    if name in residual.broken or (name in residual.beyond and not is_stray):
        return Verdict.MISMATCH
    if is_wide or not budget.is_known or expected.isnan().all():
        return Verdict.INCONCLUSIVE
    return Verdict.ROUNDING


def _use(
    name: str, actual: Tensor, shown: Tensor, residual: Residual, errors: ErrorMap | None
) -> tuple[BudgetUse, ErrorMap | None]:
    """How much of its budget a tensor uses: in sum, and as one more measure of its map."""
    budget, error = residual.budgets[name], residual.errors[name]
    expected = residual.reference.expected[name]
    shares, rms_share = budget.use(error)
    can_flip = budget.limit > 1.5 * budget.smooth_limit
    flips = can_flip & (error.abs() > budget.smooth_limit) & (shares.abs() <= 1)
    if name in residual.broken:
        shares = torch.where(special_mismatches(actual, expected), actual - expected, shares)
    sizes = shares.abs().nan_to_num(math.inf, math.inf)
    index = tuple(int(i) for i in np.unravel_index(int(sizes.argmax()), sizes.shape))
    use = BudgetUse(
        worst=float(sizes[index]),
        rms=rms_share,
        element=Element(index=index, actual=float(actual[index]), expected=float(expected[index])),
        beyond=int((sizes > 1).sum()),
        flips=int(flips.sum()),
        hidden=_hidden(name, residual) if _signal(name, residual) == rms(expected) else 0.0,
        supported=_supported(budget.limit + (expected - shown).abs(), shown),
    )
    if errors is None:
        return use, None
    block = errors.block
    measures = {**errors.measures, "budgets": reduce_blocks(shares.numpy(), block)}
    flipped = reduce_blocks(flips.numpy(), block) > 0 if use.flips else None
    return use, ErrorMap(block=block, measures=measures, flips=flipped)


def _outside(name: str, actual: Tensor, display: Display) -> int | None:
    if (other := (display.tolerance_against or {}).get(name)) is None:
        return None
    arrays = actual.double().numpy(), other.double().numpy()
    return compare_tensors(
        name, *arrays, None, tolerance=display.tolerance, cells=0
    ).outside_tolerance


def _hidden(name: str, residual: Residual) -> float:
    """The largest fault that could pass, as a share of the signal.

    A quantiser of a few bits has a wide budget, but little hides in its emulation's own result.
    """
    reference, budget, signal = residual.reference, residual.budgets[name], _signal(name, residual)
    hidden, arithmetic = budget.largest_hidden(signal), reference.arithmetic
    if hidden <= T.too_wide or arithmetic.operands == arithmetic.storage:
        return hidden
    emulated = residual.of_run(reference.own_runs[False]).get(name)
    gap = math.inf if emulated is None else rms(residual.errors[name] - emulated)
    if gap > T.same_quantiser * budget.noise:
        return hidden
    return max(T.widening * gap / signal, T.scale * arithmetic.storage_format.unit_roundoff)


def _signal(name: str, residual: Residual) -> float:
    """The size against which a tensor's budget counts as wide or narrow."""
    expected, noise = residual.reference.expected, residual.budgets[name].noise
    own = rms(expected[name])
    if not expected[name].is_floating_point():
        return own
    # A true zero is judged by its absolute budget. No candidate reproduces what float64 left of it.
    is_real = role_of(name) == "output" and rms(residual.errors[name]) < own / 2
    finer = 2.0**-53 / residual.reference.arithmetic.storage_format.unit_roundoff
    if own <= min(T.true_zero, T.float64_residue * finer) * noise and not is_real:
        return math.inf
    if role_of(name) == "output" or noise <= T.cancelled * own:
        return own
    # A gradient that all but cancels, as a scale's does before a norm, is small beside its peers.
    return max(rms(t) for other, t in expected.items() if role_of(other) == role_of(name))


def _supported(limit: Tensor, expected: Tensor) -> Tolerance:
    """A tolerance that covers every element's limit, with as much in `rtol` as is typical."""
    size = expected.abs().double()
    if not (finite := (limit + size).isfinite()).all():
        limit, size = limit[finite], size[finite]
    if not limit.numel():
        return Tolerance()
    large = size > size.mean()
    rtol = _rounded_up(float((limit * large).sum() / (size * large).sum())) if large.any() else 0.0
    rtol = rtol if rtol < 1 else 0.0
    return Tolerance(rtol=rtol, atol=_rounded_up(float((limit - rtol * size).max())))


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    if not 1e-300 < value < math.inf:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit) * unit:.2g}")
