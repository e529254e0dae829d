"""Put generated cases through the lab's entry points, and print each violation of the laws."""

import argparse
import time
import warnings
from collections import Counter
from pathlib import Path

import lab
from benchmarks.generated.cases import draw
from benchmarks.generated.entry_points import ENTRY_POINTS
from benchmarks.generated.laws import checks_of
from benchmarks.measure import show


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def report(checks):
    for name in dict.fromkeys(check.entry_point for check in checks):
        found = Counter(check.violation for check in checks if check.entry_point == name)
        counts = ", ".join(f"{kind} {count}" for kind, count in found.items() if kind)
        print(f"{name:<12} {found.total():>5} checks  {counts}")

    def rate(what, truths, violation, at_most):
        among = [check for check in checks if check.truth in truths]
        failed = [check for check in among if check.violation == violation]
        cases = f"{len({c.seed for c in failed})} of {len({c.seed for c in among})} cases"
        share = 100 * len(failed) / max(len(among), 1)
        show(
            f"{what}: {len(failed)} of {len(among)} checks, {cases}",
            share,
            at_most=at_most,
            unit="%",
        )

    rate("Clear faults passed", ["clear"], "passed fault", 0)
    rate("Rewrites with an alarm", ["rewrite"], "false alarm", 0.5)
    rate("Rewrites inconclusive", ["rewrite"], "inconclusive", 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:100", help="A:B, or one seed")
    parser.add_argument("--entry-points", nargs="+", choices=ENTRY_POINTS, default=[*ENTRY_POINTS])
    parser.add_argument("--device", default="cpu", help="where the models and inputs are placed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"Checking the lab in {Path(lab.__file__).parent}")
    checks, start = [], time.process_time()
    for seed in options.seeds:
        for check in checks_of(draw(seed, options.device), options.entry_points):
            checks.append(check)
            if check.violation:
                print(check, flush=True)
    print(f"{len(options.seeds)} cases in {time.process_time() - start:.0f} CPU-seconds")
    report(checks)


if __name__ == "__main__":
    main()
