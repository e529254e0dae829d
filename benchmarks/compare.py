"""How long each op's default comparison takes in a warm process.

Run as `python -m benchmarks.compare`.
"""

import time

from benchmarks.measure import best_time, show
from lab.experiments import run
from lab.ops import OPS


def main() -> None:
    for kind, op in OPS.items():
        request = op.request()
        show(
            f"{kind}: default comparison",
            best_time(lambda r=request: run(r)),
            at_most=0.5,
            unit="s",
        )
        spent = best_time(lambda r=request: run(r), clock=time.process_time)
        show(f"{kind}: the same in CPU time", spent, unit="s")


if __name__ == "__main__":
    main()
