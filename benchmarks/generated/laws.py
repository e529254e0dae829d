"""The three laws, held against the answers that one case gets."""

from dataclasses import dataclass

from benchmarks.generated.cases import Case
from benchmarks.generated.entry_points import DISGUISES, ENTRY_POINTS, Answer

# These are given, or judge, only what the whole model returns.
_WITHOUT_LAYERS = ("upload", "training")
# These see the very same run as `module`, so even a faint fault must get the same verdict.
_LIKE_MODULE = ("wrapped", *(disguise.__name__ for disguise in DISGUISES))
_LIKE_MODULE_FORWARD = ("function", "dumps")


@dataclass(frozen=True)
class Check:
    """One case at one entry point."""

    seed: int
    entry_point: str
    truth: str  # "rewrite", "clear" or "faint"
    answer: Answer
    violation: str | None
    description: str

    def __str__(self):
        return (
            f"seed {self.seed} {self.entry_point}: {self.violation} [{self.description}] "
            f"{self.answer.sentence}"
        )


def checks_of(case: Case, entry_points=tuple(ENTRY_POINTS)) -> list[Check]:
    answers = {name: found for name in entry_points if (found := _ask(name, case))}
    checks = []
    for name, answer in answers.items():
        is_clear = case.is_clear(sees_layers=name not in _WITHOUT_LAYERS)
        truth = "rewrite" if not case.fault else "clear" if is_clear else "faint"
        violation = _violation(case, name, truth, answer) or _disagreement(case, name, answers)
        checks.append(Check(case.seed, name, truth, answer, violation, str(case)))
    return checks


def _ask(entry_point, case):
    try:
        return ENTRY_POINTS[entry_point](case)
    except Exception as error:
        return Answer("raised", f"{type(error).__name__}: {' '.join(str(error).split()):.300}")


def _violation(case, entry_point, truth, answer):
    if answer.verdict in ("raised", "inconclusive"):
        return answer.verdict
    if truth == "rewrite" and answer.verdict == "mismatch":
        return "false alarm"
    if truth == "clear" and answer.verdict == "rounding":
        return "passed fault"
    if truth == "clear" and case.layer and entry_point != "upload":
        # After a rewrite, the faulty layer may have no counterpart of its own.
        right = ("layer", "block") if case.rewrites else ("layer",)
        return None if answer.place in right else "misplaced"
    return None


def _disagreement(case, entry_point, answers):
    """The first two laws already fix the answer, but for a faint fault."""
    comparable = _LIKE_MODULE if case.gradients else (*_LIKE_MODULE, *_LIKE_MODULE_FORWARD)
    if not case.fault or case.is_clear() or "module" not in answers:
        return None
    differs = answers[entry_point].verdict != answers["module"].verdict
    return "differs from module" if differs and entry_point in comparable else None
