"""Training steps on two gloo ranks: right ones, and planted faults, in fp32 and bf16.

SGLang's comparator is given the best case: the tensors as the lab put them together, each beside
the reference's under its right name. It passes one whose 1 - 2xy / (xx + yy) is below 1e-3.
"""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import lab
from benchmarks.measure import show
from benchmarks.ranks.model import batch, reference
from benchmarks.ranks.scenarios import DTYPES, FAULTS, RIGHT, SCENARIOS, record_all
from lab.engine.tape.masks import Mask
from lab.frontends.parallel.examination import Terms, assembled
from lab.frontends.parallel.step import read_step
from lab.frontends.pytorch.arguments import Inputs
from lab.results.ledger import NO_WAIVERS

BLOCKS = 2
SGLANG_LIMIT = 1e-3


def sglang_objects(folder):
    """To any activation or parameter's gradient. Clipping is undone for it, as it knows of none."""
    function = reference(BLOCKS)
    terms = Terms(function, Inputs.of(batch(), function), None, 0, Mask(), NO_WAIVERS)
    assembly = assembled(read_step(folder), terms)
    activations, gradients = (assembly.reference.of_kind(k) for k in ("activation", "gradient"))
    norm = math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))
    clip = min((assembly.step.ranks[0].manifest.max_norm or math.inf) / norm, 1)
    pairs = [(split.value, clip * gradients[name]) for name, split in assembly.gradients.items()]
    pairs += [
        (s.value, activations[n]) for n, s in assembly.activations.items() if n in activations
    ]
    flat = [
        (x.double().flatten(), y.double().flatten()) for x, y in pairs if x.numel() == y.numel()
    ]
    return any(1 - 2 * (x @ y) / (x @ x + y @ y) > SGLANG_LIMIT for x, y in flat)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--keep", type=Path, help="a folder in which the recordings stay")
    options = parser.parse_args()
    runs = [(name, dtype) for dtype in options.dtypes for name in options.only]
    with TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        if new := [run for run in runs if not (folder / "-".join(run)).exists()]:
            record_all(folder, new, BLOCKS)
        for dtype in options.dtypes:
            report(folder, dtype, options.only)


def report(folder, dtype, names):
    counts = dict.fromkeys(("alarms", "placed", "named", "peer's alarms", "peer's catches"), 0)
    for name in names:
        scenario, path = SCENARIOS[name], folder / f"{name}-{dtype}"
        result, objects = lab.check(path, reference(BLOCKS), batch()), sglang_objects(path)
        if name in RIGHT:
            counts["alarms"] += not result
            counts["peer's alarms"] += objects
            outcome = "passed" if result else "FALSE ALARM"
        else:
            place = scenario.place.format(f"blocks.{BLOCKS - 1}")
            is_placed = result.verdict == "mismatch" and (result.culprit or "").startswith(place)
            is_named = is_placed and result.causes[0].name == scenario.cause
            if is_named and scenario.factor:
                is_named = math.isclose(result.causes[0].estimate, scenario.factor, rel_tol=0.01)
            counts["placed"] += is_placed
            counts["named"] += is_named
            counts["peer's catches"] += objects
            outcome = "named" if is_named else "PLACED ONLY" if is_placed else "MISSED"
        peer = "objects" if objects else "passes"
        print(f"{dtype} {name}: {outcome}; SGLang's rule {peer}\n    {result}", flush=True)
    right, faults = (sum(name in group for name in names) for group in (RIGHT, FAULTS))
    show(f"{dtype}: alarms on {right} right steps", counts["alarms"], at_most=0)
    show(f"{dtype}: faults placed, of {faults}", counts["placed"], at_least=12)
    show(f"{dtype}: and given their cause", counts["named"], at_least=10)
    show(f"{dtype}: SGLang's rule, alarms on right steps", counts["peer's alarms"])
    show(f"{dtype}: SGLang's rule, faults caught", counts["peer's catches"])


if __name__ == "__main__":
    main()
