"""The comparison on an op's page: each variant on each candidate, beside the reference."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product

import torch

from lab.backends import Backend, backend_for, isolated
from lab.engine.budget.promotion import repeatable
from lab.engine.judge.driver import Execution
from lab.engine.judge.subject import Remarks
from lab.errors import LabError, UnavailableError, first_line
from lab.experiments import own_file
from lab.experiments.judging import Judge
from lab.experiments.op_curves import op_curves
from lab.experiments.op_values import Values, value_tables
from lab.experiments.own_file import YOUR_FILE
from lab.files import limits
from lab.files.layout import listed
from lab.formats import Format
from lab.ops.case import Case, make_case
from lab.ops.dumps import Upload, check_roles, interpret, missing_results, read_dump
from lab.ops.op import Tensors, op_for
from lab.progress import SILENT, Progress
from lab.requests import Comparison
from lab.results import Exhibit, Outcome, Result, Table, Tolerance, Verdict
from lab.results.environment import environment
from lab.results.ledger import Waivers
from lab.results.outcome import overall_verdict

_JUDGING = 0.8  # of the time; the loss curves take the rest


@dataclass(frozen=True)
class Judged:
    """One candidate's outcome, with what later steps need of it."""

    outcome: Outcome
    variant: str
    runner: Backend | None = None  # None for results that were supplied
    values: Values | None = None


def run(request: Comparison, progress: Progress = SILENT) -> Result:
    """Judge every candidate, then train those that can be trained."""
    limits.STEPS.check(request.steps, "steps: the loss curve")
    with repeatable(request.seed), isolated(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        if request.file is not None:
            return _run_file(request, progress)
        judging = progress.part(0, _JUDGING)
        if request.inputs == "designed":
            case, candidates, exhibits, notes = _most_revealing(request, judging)
        else:
            make_source = op_for(request).sources.get(request.inputs)
            source = make_source(request) if make_source else None
            case, exhibits, notes = make_case(request, source), [], [source.about] if source else []
            candidates = _run_candidates(case, _Tolerance(request), judging)
        result = _result(request, case, candidates, exhibits, notes)
        return _trained(result, case, candidates, progress)


def _run_file(request: Comparison, progress: Progress) -> Result:
    """The verdict is on the file's results, and there is none while a tensor would be left out."""
    dump = read_dump(request)
    # A page offers the roles from this, even if what follows refuses the file.
    progress(0, f"Reading {YOUR_FILE}", own_file.unjudged(dump))
    check_roles(dump)
    if gap := own_file.gap_in(dump) or own_file.gap_in(dump, upload := interpret(dump)):
        return own_file.unjudged(dump, gap)
    case, tolerance = upload.case, _Tolerance(request)
    supplied = dict(_supplied(upload, tolerance, progress))
    tried = {variant: judged.outcome for variant, judged in supplied.items()}
    candidates = [supplied[own_file.best_fitting(tried)]] if tried else []
    candidates += _run_candidates(case, tolerance, progress.part(0, _JUDGING))
    if not candidates:
        raise LabError("file: it holds no result to judge. Add the output, or choose a candidate.")
    exhibits: list[Exhibit] = [own_file.variant_table(upload, tried)] if tried else []
    exhibits += own_file.role_tables(dump)
    result = _result(request, case, candidates, exhibits, list(own_file.notes_on(dump, upload)))
    if tried:
        verdict = candidates[0].outcome.verdict
        answer = own_file.answer_on_results(dump, upload, tried)
    else:
        verdict, answer = result.verdict, f"{result.answer} {own_file.remark_on_inputs(upload)}"
    result = Result(**{**dict(result), "verdict": verdict, "answer": answer})
    return _trained(result, case, candidates, progress)


def _result(
    request: Comparison,
    case: Case,
    candidates: list[Judged],
    exhibits: list[Exhibit],
    notes: list[str],
) -> Result:
    values = value_tables(case, [judged.values for judged in candidates if judged.values])
    on_mistake = _mistake_notes(case)
    runners = [each.runner for each in candidates if each.runner and each.outcome.status == "ran"]
    result = Result.of(
        request.title,
        [judged.outcome for judged in candidates],
        environment=environment([name for runner in runners for name in runner.devices]),
        exhibits=(*exhibits, *values),
        notes=(*notes, *on_mistake),
        request=request.to_dict(),
        seed=request.seed,
    )
    if on_mistake and result.verdict is Verdict.ROUNDING:
        answer = f"Inconclusive: every candidate passes despite a planted mistake. {on_mistake[0]}"
        return result.model_copy(update={"verdict": Verdict.INCONCLUSIVE, "answer": answer})
    return result


def _trained(result: Result, case: Case, candidates: list[Judged], progress: Progress) -> Result:
    """The result with its loss curves, which have no say in the verdict, and its origin."""
    mismatches = (c for c in candidates if c.runner and c.outcome.verdict is Verdict.MISMATCH)
    if wrong := next(mismatches, None):
        result = result.with_origin("op", case=case, variant=wrong.variant, runner=wrong.runner)
    trainable = [
        (judged.outcome.label, judged.variant, judged.runner)
        for judged in candidates
        if judged.runner and judged.runner.trains and judged.outcome.status == "ran"
    ]
    if not (case.request.steps and trainable):
        return result
    training = progress.part(_JUDGING, 1)
    training(0, "Training", result)
    curves = op_curves(case, trainable, training)
    return result.model_copy(update={"exhibits": (*result.exhibits, *curves)})


def _most_revealing(
    request: Comparison, progress: Progress
) -> tuple[Case, list[Judged], list[Exhibit], list[str]]:
    """Run every designed input, and keep the one that exposes most."""
    designs = {name: d for name, d in op_for(request).designs.items() if d.when(request)}
    if not designs:
        raise LabError("inputs: this op has no designed inputs. Choose a distribution.")
    runs, rows = {}, []
    for index, (name, design) in enumerate(designs.items()):
        case = make_case(request, design)
        part = progress.part(index / len(designs), (index + 1) / len(designs))
        runs[name] = case, _run_candidates(case, _Tolerance(request), part)
        for outcome in (c.outcome for c in runs[name][1] if c.outcome.status == "ran"):
            cause = outcome.causes[0].text if outcome.causes else ""
            rows.append((name, outcome.label, str(outcome.verdict), cause, design.about))
    shown = _most_telling({name: [e.outcome for e in each] for name, (_, each) in runs.items()})
    table = Table(
        name="designed_inputs",
        title="Designed inputs",
        help="Each is small, and made to expose mistakes that hide on random data.",
        columns=("input", "candidate", "verdict", "cause", "what it is"),
        rows=tuple(rows),
    )
    note = f"Of {len(designs)} designed inputs, {shown} is shown. {designs[shown].about}"
    return *runs[shown], [table], [note]


def _most_telling(outcomes: dict[str, list[Outcome]]) -> str:
    """The design with the gravest verdict, the most mismatches, and the causes most agreed on."""
    wrong = {
        name: [outcome for outcome in each if outcome.verdict is Verdict.MISMATCH]
        for name, each in outcomes.items()
    }
    causes = {name: [o.causes[0] for o in each if o.causes] for name, each in wrong.items()}
    support: defaultdict[str, float] = defaultdict(float)
    for cause in chain.from_iterable(causes.values()):
        support[cause.name] += cause.fit

    def rank(name: str) -> tuple[int, int, float]:
        agreement = sum(support[cause.name] * round(cause.fit, 2) for cause in causes[name])
        return list(Verdict).index(overall_verdict(outcomes[name])), len(wrong[name]), agreement

    return max(outcomes, key=rank)


def _supplied(
    upload: Upload, tolerance: "_Tolerance", progress: Progress
) -> Iterator[tuple[str, Judged]]:
    """A file's results as each variant that could have given them."""
    if upload.arithmetic is None:
        return
    waivers = Waivers.of(upload.case.request.ignore)
    for variant in (name for name in upload.case.variants if name not in upload.obstacles):
        heartbeat = partial(progress, 0, f"Judging {YOUR_FILE} as {variant}")
        missing, ways = waivers.applied(missing_results(upload, variant)), {}
        for caveat, case in _ways_to_read_data(upload.case, upload.arithmetic.storage_format):
            judge = Judge(case, variant, upload.arithmetic, heartbeat)
            remarks = Remarks(missing, caveats=[caveat] if caveat else [])
            outcome = tolerance.judged(judge, upload.results, YOUR_FILE, "supplied", remarks)
            values = Values.of(YOUR_FILE, upload.results, judge.reference.expected)
            ways[caveat] = Judged(outcome, variant, values=values)
            if outcome.verdict is Verdict.ROUNDING:
                break
        yield variant, ways[own_file.best_fitting({c: way.outcome for c, way in ways.items()})]


def _ways_to_read_data(case: Case, storage: Format) -> Iterator[tuple[str, Case]]:
    """The data as given, and then as a device would have it that begins by casting it.

    One budget for both would hide faults where the data cancels, as in a loss. Weights are left
    as given, and the budget allows for casting them.
    """
    cast = case.rounded(storage, case.named("data"))
    changed = [n for n in case.named("data") if not torch.equal(cast.tensors[n], case.tensors[n])]
    yield "", replace(case, exact=changed)
    if changed and not case.overflowing(storage, "data"):
        yield f"that holds if the device cast {listed(changed)} to {storage.name} first", cast


def _run_candidates(case: Case, tolerance: "_Tolerance", progress: Progress) -> list[Judged]:
    runners = [backend_for(candidate) for candidate in case.request.candidates]
    for variant in case.variants:
        case.op.form(variant, case.request)  # an unknown name is no candidate's fault
    # One judge at a time serves all the runners of its arithmetic, since each holds many tensors.
    groups = list(product(case.variants, dict.fromkeys(runner.arithmetic for runner in runners)))
    found = {}
    for index, (variant, arithmetic) in enumerate(groups):
        heartbeat = partial(progress, index / len(groups), f"Judging {variant} in {arithmetic}")
        # These candidates are given the inputs in their own format, and so is their reference.
        storage = arithmetic.storage_format
        judge = Judge(case.rounded(storage), variant, arithmetic, heartbeat)
        too_large = case.overflowing(storage, "data", "parameter", "state")
        for runner in (runner for runner in runners if runner.arithmetic == arithmetic):
            progress(index / len(groups), f"Running {variant}, {runner.name}")
            found[variant, runner] = _run_one(judge, runner, tolerance, too_large)
    return [found[pair] for pair in product(case.variants, runners)]


def _run_one(
    judge: Judge, runner: Backend, tolerance: "_Tolerance", too_large: list[str]
) -> Judged:
    case, variant = judge.case, judge.variant
    label = f"{variant}, {runner.name}"

    def absent(status: str, reason: str) -> Judged:
        fields = {"execution": runner.execution, "arithmetic": runner.arithmetic.name}
        outcome = Outcome.model_validate(
            {"label": label, "status": status, "reason": reason, **fields}
        )
        return Judged(outcome, variant, runner)

    try:
        function = runner.prepare(case.bind(case.op.form(variant, case.request)))
        if too_large:
            limit = f"{runner.storage.name}, whose largest value is {runner.storage.max_value:.5g}"
            return absent("failed", f"{too_large[0]} overflows {limit}, before the op starts")
        ran = runner.run(partial(case.run, function), case.request.seed)
        remarks = Remarks(notes=ran.notes, seconds=ran.seconds)
        outcome = tolerance.judged(judge, ran.results, label, runner.execution, remarks)
    except UnavailableError as error:
        return absent("unavailable", str(error))
    except Exception as error:
        return absent("failed", first_line(error))
    return Judged(outcome, variant, runner, Values.of(label, ran.results, judge.reference.expected))


class _Tolerance:
    """The user's own, against the reference or against the first candidate that ran."""

    def __init__(self, request: Comparison) -> None:
        is_given = request.rtol is not None or request.atol is not None
        self.given = Tolerance(rtol=request.rtol or 0, atol=request.atol or 0) if is_given else None
        self.is_against_first = is_given and request.tolerance_against == "first"
        self.first: tuple[str, Tensors] | None = None

    def judged(
        self, judge: Judge, results: Tensors, label: str, execution: Execution, remarks: Remarks
    ) -> Outcome:
        if not self.is_against_first:
            return judge.outcome(results, label, execution, remarks, self.given)
        against = self.first[1] if self.first and self.first[0] != label else {}
        self.first = self.first or (label, results)
        notes = [*remarks.notes, f"The tolerance is checked against {self.first[0]}."]
        return judge.outcome(
            results, label, execution, replace(remarks, notes=notes), self.given, against
        )


def _mistake_notes(case: Case) -> list[str]:
    """Where the planted mistake is, or why it shows nowhere."""
    request, op = case.request, case.op
    if request.mistake == "none":
        return []
    if changed := [variant for variant in case.variants if case.mistake_effect(variant) > 0]:
        return [f"The mistake {request.mistake} is planted in: {', '.join(changed)}."]
    needed = op.mistake(request.mistake).variants
    cure = "Run the designed inputs to expose it."
    if needed and not set(needed) & set(case.variants):
        cure = f"It can be made only in the variants {', '.join(needed)}."
    return [f"The mistake {request.mistake} changes nothing with these settings. {cure}"]
