"""Whether a bug that is in no table of mistakes leads to its source line and to a true cause."""

import argparse
from collections import Counter

import lab
from benchmarks.measure import show
from benchmarks.models import DTYPES
from benchmarks.ports.source_bugs import BUGS

PRECISION = {"coarser_arithmetic", "unstable", "overflow"}
# They say where the error lies and claim no mechanism, so they count as neither true nor false.
PLACES = {"one_channel", "one_element", "one_stretch", "borders", "first_token", "unknown"}
# The causes and the search for the line were developed on the first part alone.
PARTS = {
    "developed": [bug for index, bug in enumerate(BUGS) if index % 3 != 2],
    "held-out": BUGS[2::3],
    "all": BUGS,
}


def measure(bug, dtype):
    """What was right and wrong in one check. It is also printed."""
    result = lab.check(*bug.sides(dtype), gradients=False)
    source, cause = result.source, next(iter(result.causes), None)
    is_stated = cause is not None and cause.name not in PLACES
    facts = {
        "caught": result.verdict == "mismatch",
        "line": bug.is_at(source),
        "true": is_stated and bug.is_true(cause),
        "false": is_stated and not bug.is_true(cause),
        "precision": any(each.name in PRECISION for each in result.causes),
    }
    print(f"{bug.name[:60]:<60} {' '.join(name for name, holds in facts.items() if holds)}")
    if not facts["line"]:
        print(f"    line: {source} {source.text if source else ''}")
    if cause:
        print(f"    {cause.name}: {cause.text}", flush=True)
    return facts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="all")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--only", default=[""], nargs="+", help="parts of bugs' names")
    options = parser.parse_args()
    bugs = [bug for bug in PARTS[options.part] if any(part in bug.name for part in options.only)]
    if not bugs:
        parser.error(f"no bug's name contains any of {options.only}")
    for dtype in options.dtype:
        counts = Counter()
        for bug in bugs:
            counts.update(name for name, holds in measure(bug, DTYPES[dtype]).items() if holds)
        share = {name: 100 * counts[name] / len(bugs) for name in ("line", "true", "false")}
        show(f"Caught in {dtype}, of {len(bugs)}", counts["caught"], at_least=len(bugs))
        show("  with the right source line", share["line"], at_least=80, unit="%")
        show("  with a true first cause", share["true"], at_least=50, unit="%")
        show("  with a false first cause", share["false"], at_most=2, unit="%")
        show("  blamed on precision, by any of their causes", counts["precision"], at_most=0)


if __name__ == "__main__":
    main()
