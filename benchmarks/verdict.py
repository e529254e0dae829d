"""How often the verdict is right, beside the rules in common use.

python -m benchmarks.verdict [--compiled] [--every N]
"""

import argparse
import warnings
from collections import defaultdict

from benchmarks.corpus.cases import cases
from benchmarks.corpus.rules import RULES, score
from benchmarks.measure import show

KINDS = ("correct", "clear bug", "faint bug")
GROUPS = ("tuning", "held out")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="add torch.compile's kernels")
    parser.add_argument("--every", type=int, default=1, help="run only every Nth case")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    alarms = defaultdict(list)
    for case in list(cases(compiled=options.compiled))[:: options.every]:
        scored = score(case)
        kind = KINDS[(1 if scored.is_clear else 2) if case.is_bug else 0]
        for rule, alarm in scored.alarms.items():
            alarms[rule, kind, GROUPS[case.family.held_out]].append(alarm)
        if kind != "faint bug" and scored.alarms["lab.check"] != case.is_bug:
            print(f"wrong on a {kind} case: {case}: {scored.outcome.reason}", flush=True)

    print("\nAlarms raised:")
    for rule in ("lab.check", *RULES):
        for group in GROUPS:
            counts = [(kind, alarms[rule, kind, group]) for kind in KINDS]
            print(f"{rule:<20} {group:<9}", *(f"{k}: {sum(a)} of {len(a)};" for k, a in counts))

    def share(kind):
        both = [alarm for group in GROUPS for alarm in alarms["lab.check", kind, group]]
        return 100 * sum(both) / len(both)

    show("False alarms, inconclusive included", share("correct"), at_most=0.5, unit="%")
    show("Clear bugs caught", share("clear bug"), at_least=99, unit="%")
    show("Faint bugs caught", share("faint bug"), unit="%")


if __name__ == "__main__":
    main()
