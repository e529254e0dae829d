"""Whether the ops' known mistakes are caught and named, and their correct candidates left alone.

Run as `python -m benchmarks.mistakes [causes] [alarms] [--seeds N] [--first-seed N]`. Every case
that goes wrong is printed with the fields that reproduce it.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import product

from benchmarks.measure import show
from lab.experiments import run
from lab.ops import OPS
from lab.ops.case import make_case
from lab.ops.inputs import DISTRIBUTIONS
from lab.results import Verdict

NATIVE = ("torch-fp32", "torch-fp16", "torch-bf16")
OTHERS = (
    "channels-last",
    "onnxruntime-optimised",
    "tf32",
    "bf16-stochastic",
    "xpu-int16",
    "h100-fp16",
)

# A mistake is planted, on random inputs, under the first of these that it changes.
SETTINGS = {
    "conv_bn_fold": [
        {},
        {"training": True},
        {"stride": 2, "convention": "keras", "affine": False},
        {"transposed": True, "groups": 2, "stride": 2},
        {"depthwise": True, "dilation": 2, "padding": "valid", "bias": False, "training": True},
        {"training": True, "quantiser": {"observer": "moving_average", "stored_range": "initial"}},
        {"quantiser": {"bits": 4, "symmetric": True, "narrow_range": True, "per_channel": True}},
    ],
    "residual_block": [
        {},
        {"stride": 2, "out_channels": 16, "convention": "paddle"},
        {"training": False},
    ],
    "smooth_l1": [
        {"beta": 2.0},
        {"beta": 0.25, "convention": "huber", "reduction": "mean"},
        {"beta": 3.0, "convention": "sigma", "reduction": "sum"},
        {"beta": 0.0},
    ],
}


def changes_anything(request) -> bool:
    return make_case(request).mistake_effect(request.variants[0]) > 0


def planted(seeds: range) -> Iterator[tuple[str, dict]]:
    """Each mistake on random and on designed inputs. Seeds take turns among the variants."""
    for (kind, op), seed in product(OPS.items(), seeds):
        for mistake in op.mistakes:
            variants = mistake.variants or [v for v in op.variants if v not in op.unquantised]
            fields = {
                "mistake": mistake.name,
                "variants": variants[seed % len(variants)],
                "seed": seed,
            }
            every = ({**fields, **settings} for settings in SETTINGS[kind])
            if active := next((f for f in every if changes_anything(op.request(**f))), None):
                yield kind, active
            yield kind, {**fields, "inputs": "designed"}


def causes(seeds: range) -> None:
    tallies = {"random": Counter(), "designed": Counter()}
    for (kind, fields), candidate in product(list(planted(seeds)), NATIVE):
        result = run(OPS[kind].request(**fields, candidates=candidate, steps=0))
        first = result.causes[0].name if result.causes else None
        caught = result.verdict is Verdict.MISMATCH
        named = caught and first == fields["mistake"]
        tallies[fields.get("inputs", "random")].update(planted=1, caught=caught, named=named)
        if not named:
            print(f"  {result.verdict} ({first}): {kind} {candidate} {fields}", flush=True)
    for inputs, tally in tallies.items():
        caught = 100 * tally["caught"] / tally["planted"]
        show(f"Caught, of {tally['planted']} mistakes planted on {inputs} inputs", caught, unit="%")
        named = 100 * tally["named"] / tally["caught"]
        show("  of those, the first cause is right", named, at_least=90, unit="%")


def alarms(seeds: range) -> None:
    tallies = {"ordinary inputs": Counter(), "stress presets": Counter()}
    for (kind, op), seed in product(OPS.items(), seeds):
        for settings, inputs in product(SETTINGS[kind], DISTRIBUTIONS):
            quantised = "quantiser" in settings
            variants = [v for v in op.variants if (v in op.unquantised) == quantised]
            fields = {**settings, "inputs": inputs, "seed": seed}
            candidates = NATIVE + OTHERS if inputs == "normal" else NATIVE
            result = run(op.request(**fields, variants=variants, candidates=candidates, steps=0))
            tally = tallies[
                "ordinary inputs" if inputs in ("normal", "uniform") else "stress presets"
            ]
            for outcome in (o for o in result.candidates if o.status != "unavailable"):
                # A real overflow is a finding, though the formula is right.
                overflows = any(cause.name == "overflow" for cause in outcome.causes[:1])
                tally["overflow" if overflows else outcome.verdict] += 1
                if outcome.verdict is not Verdict.ROUNDING:
                    print(f"  {outcome.verdict}: {kind} {outcome.label} {fields}: {outcome.reason}")
    for inputs, tally in tallies.items():
        total = tally.total()
        share = 100 * (tally[Verdict.MISMATCH] + tally[Verdict.INCONCLUSIVE]) / total
        show(
            f"False alarms, of {total} correct candidates on {inputs}", share, at_most=0.5, unit="%"
        )
        show("  mismatches among them", tally[Verdict.MISMATCH])
        show("  not counted: real overflows, named as such", tally["overflow"])


def main() -> None:
    parts = {"causes": causes, "alarms": alarms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](range(options.first_seed, options.first_seed + options.seeds))


if __name__ == "__main__":
    main()
