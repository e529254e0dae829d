"""The verdict on two arrays when nothing is known of the function that made them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, permutations
from typing import Any

import numpy as np

from lab.diffing import depth
from lab.diffing.baseline import Budget
from lab.diffing.default_tolerance import Allowance
from lab.diffing.findings import (
    Doubt,
    ElementsBeyond,
    Excess,
    Finding,
    Pair,
    RmsBeyond,
    Unused,
)
from lab.diffing.local_error import LocalError, Yardstick
from lab.diffing.narrow_values import narrow_format
from lab.diffing.scales import scale_of
from lab.diffing.thresholds import LIMITS
from lab.engine.causes.layout_errors import find_axis_order
from lab.engine.causes.patterns import BIASES, find_patterns
from lab.engine.causes.samples import Allowed
from lab.errors import LabError
from lab.formats import FORMATS, Format, format_of
from lab.requests import Arithmetic
from lab.results import Cause, Metrics, TensorDiff, Tolerance, Verdict
from lab.results.metrics import compare_tensors, measure

_ORDERS = 5040  # all of seven axes


def stored_format(dtype: np.dtype[Any]) -> tuple[Format, ...]:
    """The format of a dtype, if it rounds at all."""
    try:
        return (format_of(dtype),)
    except LabError:
        return (FORMATS["fp64"],) if dtype.type is np.longdouble else ()


@dataclass(frozen=True, slots=True)
class Standard:
    """The user's tolerance, else a baseline's error, else the rule for an arithmetic or a dtype."""

    arithmetic: Arithmetic | None = None
    tolerance: Tolerance | None = None
    baseline: bool = False  # one was given, though perhaps not for every tensor

    def judge(self, pair: Pair, cells: int, *, explain: bool) -> tuple[Finding, TensorDiff]:
        """The facts, and the measurements with a heatmap of at most `cells` cells.

        Without `explain`, patterns are sought only where the verdict depends on them.
        """
        allowance = self._allowance(pair)
        if allowance is None or self.tolerance:
            trial: _Trial = _Trial(pair, allowance, self.tolerance or Tolerance(), cells, explain)
        else:
            trial = _RuleTrial(pair, allowance, cells, explain)
        if trial.tensor.metrics is None:
            order = find_axis_order(pair.actual, pair.expected, trial.limit)
            patterns = self._once_reordered(pair, order) if order else ()
            finding = Finding(pair, None, trial.limit, patterns=patterns)
        elif not isinstance(trial, _RuleTrial):
            finding = trial.by_tolerance(self.tolerance, baseline=self.baseline)
        elif not self.baseline:
            finding = trial.by_rule()
        else:
            budget = trial.budget()
            finding = (
                trial.by_budget(budget) if isinstance(budget, Budget) else trial.by_rule(budget)
            )
        return finding, trial.tensor

    def _once_reordered(self, pair: Pair, order: Cause) -> tuple[Cause, ...]:
        """A sample has shown that the axes are in another order. All the values must agree too."""
        views = map(pair.actual.transpose, permutations(range(pair.actual.ndim)))
        fitting = (view for view in islice(views, _ORDERS) if view.shape == pair.expected.shape)
        nearest = None
        for view in fitting:
            finding, tensor = self.judge(replace(pair, actual=view), 0, explain=True)
            if finding.verdict is Verdict.ROUNDING:
                return (order,)
            if nearest is None or (tensor.outside_tolerance or 0) < nearest[0]:
                nearest = tensor.outside_tolerance or 0, finding.patterns
        text = "the axes are in another order, and some values still differ once that is undone"
        return (order.model_copy(update={"text": text}), *(nearest[1] if nearest else ()))

    def _allowance(self, pair: Pair) -> Allowance | None:
        if not pair.formats:
            return None
        if self.arithmetic:
            return Allowance.of_arithmetic(self.arithmetic)
        return Allowance.of_formats(*pair.formats)


class _Trial:
    """A pair, measured against one tolerance for all its elements."""

    def __init__(
        self, pair: Pair, allowance: Allowance | None, limit: Tolerance, cells: int, explain: bool
    ) -> None:
        self.pair, self.limit, self.explain = pair, limit, explain
        self.unit = allowance.unit if allowance else np.inf
        storage = allowance.storage if allowance else None
        self.tensor = compare_tensors(
            pair.name, pair.actual, pair.expected, storage, tolerance=limit, cells=cells
        )

    @property
    def metrics(self) -> Metrics:
        assert self.tensor.metrics, "arrays of different shapes are not measured"
        return self.tensor.metrics

    @property
    def only_nan(self) -> bool:
        """A plain number that is not set yet, such as a checkpoint's best loss, does not count."""
        is_number = self.pair.is_plain and not self.pair.actual.ndim
        return not is_number and 0 < self.pair.actual.size == self.metrics.nans

    def by_tolerance(self, tolerance: Tolerance | None, *, baseline: bool) -> Finding:
        """By the user's tolerance; with none, integers must be equal."""
        pair = self.pair
        missing = Unused.MISSING if baseline and pair.baseline is None else None
        found = partial(Finding, pair, tolerance, self.limit, unused=missing)
        if not (excess := self._outside(self.tensor.outside_tolerance)):
            return found(doubt=Doubt.ONLY_NAN if self.only_nan else None)
        if pair.baseline is not None:
            wrong = compare_tensors("", pair.baseline, pair.expected, None, tolerance=self.limit)
            if excess.count <= LIMITS.noise_line * (wrong.outside_tolerance or 0):
                return found(excess, Doubt.BASELINE_DIFFERS)
        narrow, narrow_expected = self._narrow_formats() if self.explain else (None, None)
        explains = bool(narrow and not narrow_expected and not self._narrowed(narrow).excess)
        return found(
            excess,
            patterns=self._patterns(self.limit, biases_only=explains),
            narrow=narrow,
            narrow_expected=narrow_expected,
            narrow_explains=explains,
        )

    def _outside(self, count: int | None) -> ElementsBeyond | None:
        worst = self.metrics.worst
        return ElementsBeyond(count, worst) if count and worst else None

    def _patterns(self, allowed: Allowed, *, biases_only: bool = False) -> tuple[Cause, ...]:
        found = find_patterns(self.pair.actual, self.pair.expected, allowed) if self.explain else []
        if any(cause.name == "one_element" for cause in found):  # which any constant would fit
            found = [cause for cause in found if cause.name not in BIASES]
        return tuple(cause for cause in found if not biases_only or cause.name in BIASES)

    def _narrow_formats(self) -> tuple[Format | None, Format | None]:
        """Those of actual and of expected. Expected's is left out if actual's is narrower."""
        actual, expected = (
            narrow_format(array, self.unit) for array in (self.pair.actual, self.pair.expected)
        )
        finer = actual and expected and expected.unit_roundoff < actual.unit_roundoff
        return actual, None if finer else expected

    def _narrowed(self, format: Format) -> "_RuleTrial":
        return _RuleTrial(self.pair, Allowance.of_formats(format), 0, self.explain)


class _RuleTrial(_Trial):
    """A pair of floating-point arrays, measured against the size of their values."""

    def __init__(self, pair: Pair, allowance: Allowance, cells: int, explain: bool) -> None:
        self.allowance, self.scale = allowance, scale_of(pair.expected, allowance)
        self.yardstick = Yardstick(self.scale, allowance)
        super().__init__(pair, allowance, allowance.tolerance(self.scale.typical), cells, explain)

    @cached_property
    def local(self) -> LocalError:
        pair = self.pair
        return self.yardstick.measure(pair.actual, pair.expected, self.allowance.local_limit)

    @cached_property
    def excess(self) -> Excess | None:
        """The first of the default rule's tests that fails."""
        metrics, uneven = self.metrics, self.scale.gains is not None
        if not uneven:
            elements = self._outside(self.tensor.outside_tolerance)
        elif metrics.special_mismatches:
            elements = self._outside(metrics.special_mismatches + self.local.beyond)
        else:
            local = self.local
            elements = ElementsBeyond(local.beyond, local.element) if local.beyond else None
        if elements or metrics.max_ulps <= 1:
            return elements
        times = metrics.rms_error / self.allowance.rms_limit(metrics.rms_expected)
        if uneven:
            times = max(times, self.local.rms / (LIMITS.local_rms_units * self.allowance.unit))
        return RmsBeyond(times) if times > 1 else None

    @property
    def too_wide(self) -> bool:
        """One rounding of the expected values is rounding, however coarse the format."""
        loose = self.allowance.floor if self.metrics.max_ulps <= 1 else self.limit.atol
        return bool(self.metrics.rms_error) and loose >= LIMITS.vacuous * self.scale.typical

    def by_rule(self, unused: Unused | None = None) -> Finding:
        """By the default rule. A failure is judged further in the format that the values fit."""
        pair = self.pair
        found = partial(Finding, pair, self.allowance, self.limit, self.excess, unused=unused)
        if not self.excess:
            wide = Doubt.WIDE_RULE if self.too_wide else None
            return found(Doubt.ONLY_NAN if self.only_nan else wide)
        narrow, narrow_expected = self._narrow_formats()
        found = partial(found, narrow=narrow, narrow_expected=narrow_expected)
        trial = self._narrowed(fitted) if (fitted := narrow_expected or narrow) else self
        if not trial.excess and not narrow_expected:
            return found(
                patterns=self._patterns(self.limit, biases_only=True), narrow_explains=True
            )
        if self.metrics.special_mismatches or not depth.within_depth(trial.local, trial.allowance):
            local = trial.yardstick.allowed(trial.allowance.local_limit)
            return found(patterns=self._patterns(local if trial.scale.gains else trial.limit))
        row = depth.first_differing_row(trial.local, pair.actual.shape)
        patterns = depth.distinct_patterns(
            pair.actual, pair.expected, trial.yardstick, trial.local, places=row is None
        )
        if patterns:
            return found(patterns=tuple(patterns))
        return found(Doubt.DEPTH, error=trial.local.relative, differs_from_row=row)

    def budget(self) -> Budget | Unused:
        """The baseline's, or why it sets none."""
        baseline, expected = self.pair.baseline, self.pair.expected
        if baseline is None:
            return Unused.MISSING
        # Where only zeros are expected, the baseline's error is the one scale there is.
        typical = self.scale.typical or measure(baseline, expected, None).rms_error
        yardstick = Yardstick(replace(self.scale, typical=typical), self.allowance)
        error = yardstick.measure(baseline, expected)
        if error.special:
            return Unused.NOT_FINITE
        if not error.peak:
            return Unused.EQUAL
        budget = Budget.of(baseline, expected, yardstick, error)
        finer = all(
            format.unit_roundoff < self.allowance.storage.unit_roundoff
            for format in self.pair.baseline_formats
        )
        if finer and budget.noise < LIMITS.least_noise * self.allowance.unit:
            return Unused.TOO_PRECISE
        return budget

    def by_budget(self, budget: Budget) -> Finding:
        """By the baseline's own error."""
        pair, metrics, local = self.pair, self.metrics, self.local
        use, line = budget.use(pair.actual, pair.expected)
        found = partial(Finding, pair, budget, self.limit, error=local.relative, use=use)
        excess: Excess | None = None
        if metrics.special_mismatches:
            excess = self._outside(metrics.special_mismatches + use.beyond)
        elif metrics.max_ulps <= 1:
            pass
        elif use.rms > 1:
            excess = RmsBeyond(use.rms)
        elif use.beyond and use.element:
            excess = ElementsBeyond(use.beyond, use.element)
        elif line.share > 1:
            excess = line
        if not excess:
            wild = local.lines.rows.max() > LIMITS.hidden_row_most * local.signal
            noisy = wild or budget.hidden > LIMITS.hidden_most
            return found(doubt=Doubt.NOISY_BASELINE if noisy else None)
        allowed = budget.yardstick.allowed(LIMITS.noise_element / LIMITS.contrast)
        if pair.actual.size < LIMITS.noise_values:
            by_chance = depth.within_depth(local, self.allowance)
        else:
            by_chance = use.rms <= budget.chance and max(use.worst, line.share) <= 1
        if by_chance and not metrics.special_mismatches:
            return found(excess, Doubt.FEW_VALUES)
        narrow, narrow_expected = self._narrow_formats() if self.explain else (None, None)
        return found(
            excess, patterns=self._patterns(allowed), narrow=narrow, narrow_expected=narrow_expected
        )
