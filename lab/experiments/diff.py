"""Two sets of tensors, paired by name and judged. It needs no torch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lab.diffing import sentences
from lab.diffing.arrays import Standard
from lab.diffing.columns import (
    with_counts,
    with_small_columns,
    with_titles_apart,
    with_typed_values,
    with_whole_columns,
    with_wide_values,
)
from lab.diffing.digits import at_written_digits
from lab.diffing.findings import Finding, Pair
from lab.diffing.series import with_small_values
from lab.errors import LabError
from lab.experiments.diff_ledger import (
    apply_waivers,
    module_entries,
    skipped_entries,
    unpaired_entries,
    unread_entries,
    with_advice,
    with_extra_records,
)
from lab.experiments.diff_literals import Literals, split_literals
from lab.experiments.diff_sides import (
    Side,
    is_path,
    label_of,
    pair_of,
    with_baselines,
)
from lab.experiments.diff_tables import Tables
from lab.experiments.example_dumps import example_dumps
from lab.files import Hints
from lab.files.layout import listed
from lab.files.pairing import Pairing
from lab.progress import SILENT, Progress
from lab.requests import Arithmetic, Diff, get_arithmetic
from lab.results import Outcome, Result, Table, TensorDiff, Tolerance, Verdict
from lab.results.ledger import Entry, Waivers
from lab.results.maps import CELLS
from lab.results.values import is_small, values_table

_ALL_CELLS = 8 * CELLS  # shared by the heatmaps of the pairs that pass
_FEWEST_CELLS = 64  # a smaller heatmap shows nothing
_EXPLAINED = 8  # this many that fail get their causes and a full heatmap


def diff(
    actual: Any,
    expected: Any,
    arithmetic: str | Arithmetic | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    baseline: Any = None,
    same_names: bool = False,
    ignore: str | Sequence[str] | None = None,
    actual_subtree: str | None = None,
    expected_subtree: str | None = None,
    dtype: str | None = None,
    expected_dtype: str | None = None,
    shape: Sequence[int] | None = None,
    decimal: Literal["auto", "point", "comma"] = "auto",
) -> Result:
    """Compare two arrays, two nested dicts of them, or two files or folders.

    The verdict follows `rtol` and `atol` if either is given. A `baseline` is trusted code's result
    in the actual's precision; `expected` is then a precise run, and the baseline's own error
    against it sets the budget. Otherwise the verdict follows a rule from the arithmetic, by default
    the coarser dtype of each pair, and the tensor's scale; an error beyond it that depth could
    explain is inconclusive.

    NaNs on both sides agree. Nothing is broadcast. A pass needs each expected entry to be judged,
    unless a pattern in `ignore` covers it or it is outside the subtree chosen on its side. With
    `same_names`, a name on one side only is a mismatch. The rest describe raw and text files.
    """
    request = Diff(
        arithmetic=arithmetic,
        rtol=rtol,
        atol=atol,
        same_names=same_names,
        ignore=Waivers.of(ignore).patterns,
        actual_subtree=actual_subtree,
        expected_subtree=expected_subtree,
        dtype=_dtype_name(dtype),
        expected_dtype=_dtype_name(expected_dtype),
        shape=shape,
        decimal=decimal,
    )
    if is_path(actual) and is_path(expected) and (baseline is None or is_path(baseline)):
        paths = {"actual": actual, "expected": expected, "baseline": baseline}
        return run(request.replace(**{k: os.fspath(v) for k, v in paths.items() if v is not None}))
    outcome, values = _compare(actual, expected, baseline, request, SILENT)
    return Result.of(Diff.title, [outcome], exhibits=values)


def run(request: Diff, progress: Progress = SILENT) -> Result:
    """Compare the request's files, or else its example."""
    actual, expected = request.actual, request.expected
    if actual is not None and expected is not None:
        outcome, values = _compare(actual, expected, request.baseline, request, progress)
        notes = []
    else:
        dumps = example_dumps(request.example)
        outcome, values = _compare(*dumps, None, request, progress, label="built-in example")
        notes = ["This dump is from a simulated device. Give two files of your own."]
    return Result.of(Diff.title, [outcome], exhibits=values, request=request.to_dict(), notes=notes)


def _dtype_name(dtype: Any) -> str | None:
    """From a name, a NumPy type or dtype, or a torch dtype."""
    return None if dtype is None else getattr(dtype, "__name__", str(dtype))


def _compare(
    actual: Any,
    expected: Any,
    baseline: Any,
    request: Diff,
    progress: Progress,
    label: str = "actual",
) -> tuple[Outcome, tuple[Table, ...]]:
    standard = _standard(request, baseline=baseline is not None)
    progress(0.0, "Reading")
    hints = Hints(request.dtype, request.shape, request.decimal, plain_numbers=True)
    left = Side(actual, replace(hints, other_side=_path_of(expected)))
    dtype = request.expected_dtype or request.dtype
    right = Side(expected, replace(hints, dtype=dtype, other_side=_path_of(actual)))
    waived = left.choose(request.actual_subtree, "actual_subtree")
    waived += right.choose(request.expected_subtree, "expected_subtree")
    for side, other in ((left, right), (right, left)):
        side.name_columns_like(other)
        side.split_rows_like(other)
    waivers = Waivers.of(request.ignore)
    pairing, literal_names = split_literals(left, right)
    pairing, ignored = apply_waivers(pairing, left, right, waivers)
    literal_names, ignored_literals = apply_waivers(literal_names, left, right, waivers)
    notes = left.contents.notes + right.contents.notes
    literals = Literals(left, right, waivers, request.same_names)
    tables = [Tables(literals, *both, label_of(left, right, *both)) for both in pairing.pairs]
    for table in tables:
        table.align()
    pairs = [pair_of(left, right, name, partner, notes) for name, partner in pairing.pairs]
    if baseline is not None and pairs:
        pairs = with_baselines(pairs, pairing, _baseline(baseline, hints, request), right, notes)
    pairs = [part for table, pair in zip(tables, pairs, strict=True) for part in table.split(pair)]
    _refuse_nothing(pairs, pairing, ignored + [e for e in literals.entries if e.status == "waived"])
    findings, tensors = _judge_all(pairs, standard, progress)
    literals.compare(literal_names, pairing)
    others = [
        *unread_entries(left, right, pairing, notes, same_names=request.same_names),
        *unpaired_entries(pairing, left, right, notes),
        *literals.entries,
        *skipped_entries(left, right, pairing),
        *module_entries(left, right),
    ]
    others = with_extra_records(others, [*pairing.pairs, *literal_names.pairs])
    if request.same_names:  # the names are judged too, and have their rows
        lone = {*pairing.only_actual, *pairing.only_expected}
        others = [Entry(name=entry.name) if entry.name in lone else entry for entry in others]
    ledger = (
        *(Entry(name=pair.name) for pair in pairs),
        *waivers.applied(others),
        *ignored,
        *ignored_literals,
        *waived,
    )
    judged = [entry.name for entry in ledger if entry.status == "judged"]
    for name, partner in pairing.pairs:
        judged += [*left.spellings(name), *right.spellings(partner)]
    ledger = with_advice(ledger, judged)
    unpaired = _unpaired_rows(pairing, left, right) if request.same_names else []
    unpaired += literals.mismatches
    verdicts = [tensor.verdict for tensor in (*tensors, *unpaired) if tensor.verdict]
    if any(entry.status == "open" for entry in ledger):
        verdicts.append(Verdict.INCONCLUSIVE)
    mismatches = [finding for finding in findings if finding.verdict is Verdict.MISMATCH]
    notes += [*waivers.notes(ledger), *sentences.notes(findings, tensors)]
    outcome = Outcome(
        label=Path(actual).absolute().name if is_path(actual) else label,
        execution="supplied",
        arithmetic=str(request.arithmetic or ""),
        verdict=Verdict.worst(verdicts),
        reason=sentences.reason(findings, tensors, pairing, ledger, unpaired),
        tensors=(*tensors, *unpaired),
        causes=tuple(sentences.causes(mismatches[:_EXPLAINED])),
        notes=tuple(dict.fromkeys(notes)),
        ledger=ledger,
    )
    return outcome, _values(pairs, findings)


def _baseline(source: Any, hints: Hints, request: Diff) -> Side:
    """It is cut to the subtree of the expected or of the actual, if it has one of them."""
    side = Side(source, hints)
    subtrees = filter(None, (request.expected_subtree, request.actual_subtree))
    side.choose(next(filter(side.has, subtrees), None), "baseline")
    return side


def _unpaired_rows(pairing: Pairing, actual: Side, expected: Side) -> list[TensorDiff]:
    """Under `same_names`, each is a mismatch."""
    sides = (("expected", expected, pairing.only_expected), ("actual", actual, pairing.only_actual))
    return [
        TensorDiff(
            name=name,
            shape=side.tensors[name].shape,
            verdict=Verdict.MISMATCH,
            note=f"it is only in {called}",
        )
        for called, side, names in sides
        for name in names
    ]


def _values(pairs: list[Pair], findings: list[Finding]) -> tuple[Table, ...]:
    """Small pairs side by side, the gravest first."""
    small = [
        (pair, list(Verdict).index(finding.verdict))
        for pair, finding in zip(pairs, findings, strict=True)
        if finding.same_shape and is_small(pair.expected.shape)
    ]
    tables = []
    for pair, _ in sorted(small, key=lambda each: -each[1])[:_EXPLAINED]:
        sides = {"expected": pair.expected, "actual": pair.actual, "baseline": pair.baseline}
        plain = {
            name: side if side.dtype.kind in "iu" else side.astype(np.float64)
            for name, side in sides.items()
            if side is not None
        }
        tables.append(values_table(pair.name, plain))
    return tuple(tables)


def _refuse_nothing(pairs: list[Pair], pairing: Pairing, ignored: list[Entry]) -> None:
    is_empty = all(p.actual.shape == p.expected.shape and not p.actual.size for p in pairs)
    if is_empty and ignored:
        raise LabError("There is nothing to compare, since no pair is left by ignore. Narrow it.")
    if not pairs:
        actual, expected = (
            listed([name or "one with no name" for name in names]) or "no tensors"
            for names in (pairing.only_actual, pairing.only_expected)
        )
        raise LabError(
            f"There is nothing to compare, since no name is on both sides. Actual has {actual}; "
            f"expected has {expected}. Give tensors that belong together the same name, or "
            "choose a subtree on each side."
        )
    if is_empty:
        raise LabError("There is nothing to compare: every tensor is empty. Check the dumps.")


def _standard(request: Diff, *, baseline: bool) -> Standard:
    given = request.rtol is not None or request.atol is not None
    if given and baseline:
        raise LabError("Give either a baseline or rtol and atol, since each sets the budget.")
    return Standard(
        arithmetic=get_arithmetic(request.arithmetic) if request.arithmetic else None,
        tolerance=Tolerance(rtol=request.rtol or 0, atol=request.atol or 0) if given else None,
        baseline=baseline,
    )


def _judge_all(
    pairs: list[Pair], standard: Standard, progress: Progress
) -> tuple[list[Finding], list[TensorDiff]]:
    cells = min(CELLS, _ALL_CELLS // len(pairs))
    cells = cells if cells >= _FEWEST_CELLS else 0

    def judge_part(part: Pair) -> Finding:
        return at_written_digits(standard.judge(part, 0, explain=True)[0], standard, explain=True)

    findings, tensors, failed = [], [], 0
    for done, pair in enumerate(pairs):
        progress(done / len(pairs), f"Comparing {pair.name}")
        explain = failed < _EXPLAINED
        finding, measured = standard.judge(pair, cells, explain=explain and cells == CELLS)
        if finding.verdict is Verdict.MISMATCH and explain and cells < CELLS:
            finding, measured = standard.judge(pair, CELLS, explain=True)
        finding = at_written_digits(finding, standard, explain=explain)
        if measured.metrics and measured.metrics.max_error:
            for look_closer in (
                with_counts,
                with_titles_apart,
                with_whole_columns,
                with_small_columns,
                with_small_values,
                with_typed_values,
                with_wide_values,
            ):
                finding = look_closer(finding, judge_part)
        failed += finding.verdict is Verdict.MISMATCH
        findings.append(finding)
        tensors.append(_tensor(finding, measured))
    return findings, tensors


def _tensor(finding: Finding, measured: TensorDiff) -> TensorDiff:
    by_tolerance = isinstance(finding.rule, Tolerance)
    return TensorDiff(
        name=measured.name,
        role=measured.role,
        shape=measured.shape,
        verdict=finding.verdict,
        note=sentences.tensor_note(finding),
        metrics=measured.metrics,
        map=measured.map,
        budget=finding.use,
        outside_tolerance=measured.outside_tolerance if by_tolerance else None,
    )


def _path_of(side: Any) -> Path | None:
    return Path(side) if is_path(side) else None
