"""`lab.check_consistency` on transformers' causal models, shrunk and in bf16.

The truth comes from plain torch in fp32, with no part of the lab: each way's logits beside those
of the sequence alone.
"""

import argparse
import inspect
import warnings
from itertools import accumulate, pairwise

import torch
import transformers

import lab
from benchmarks.causal_models import MODEL_TYPES, DoesNotShrinkError, shrunk
from benchmarks.measure import show

LENGTH, EXTRA = 20, 7
STEPS = [8, *[1] * (LENGTH - 8)]  # a prompt, and then single tokens
DIFFERS = 1e-5  # of the logits' RMS, at any token; fp32 rounding stays near 1e-6
CACHES = ("cache", "cache_params", "state", "mems")


def _size(actual, expected):
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(1).max())


class PlainTorch:
    """Each way gives pairs of logits that should agree, or raises."""

    def __init__(self, model, ids):
        self.model, self.ids, self.other = model, ids, ids.flip(1)
        self.pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        self.positions = torch.arange(LENGTH)[None]

    def logits(self, ids, **arguments):
        return self.model(input_ids=ids, use_cache=False, **arguments).logits

    def batch(self):
        rows, expected = torch.cat([self.other, self.ids]), self.logits(self.ids)
        yield self.logits(rows)[1:], expected
        if _size(self.decoded(self.ids, STEPS), expected) <= DIFFERS:
            yield self.decoded(rows, STEPS)[1:], expected

    def padding(self):
        longer = torch.cat([self.other, self.ids[:, :EXTRA]], 1)
        for sides, kept in (((EXTRA, 0), slice(EXTRA, None)), ((0, EXTRA), slice(LENGTH))):
            ids = torch.cat([longer, torch.nn.functional.pad(self.ids, sides, value=self.pad)])
            mask = torch.ones_like(ids)
            mask[1] = torch.nn.functional.pad(torch.ones(LENGTH), sides)
            padded, alone = {"attention_mask": mask}, {}
            if sides[0] and "position_ids" in inspect.signature(self.model.forward).parameters:
                padded["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
                alone["position_ids"] = self.positions
            yield self.logits(ids, **padded)[1:, kept], self.logits(self.ids, **alone)
            if sides[0]:
                on_left = ids, padded, self.logits(self.ids, **alone)
        ids, padded, expected = on_left
        if _size(self.decoded(self.ids, STEPS), self.logits(self.ids)) <= DIFFERS:
            yield self.decoded(ids, [EXTRA + 8, *STEPS[1:]], **padded)[1:, EXTRA:], expected

    def decoded(self, ids, sizes, attention_mask=None, position_ids=None):
        cache, parts = {}, []
        for start, stop in pairwise([0, *accumulate(sizes)]):
            given = {}
            if attention_mask is not None:
                given["attention_mask"] = attention_mask[:, :stop]
            if position_ids is not None:
                given["position_ids"] = position_ids[:, start:stop]
            output = self.model(input_ids=ids[:, start:stop], use_cache=True, **given, **cache)
            name = next(name for name in CACHES if output.get(name) is not None)
            cache = {name: output[name]}
            parts.append(output.logits)
        return torch.cat(parts, 1)

    def packing(self):
        ids = torch.cat([self.other[:, :EXTRA], self.ids], 1)
        positions = torch.cat([self.positions[:, :EXTRA], self.positions], 1)
        packed = self.logits(ids, position_ids=positions)[:, EXTRA:]
        yield packed, self.logits(self.ids, position_ids=self.positions)

    def cache(self):
        for sizes in (STEPS, [8, 5, LENGTH - 13], [2, 2, 3, LENGTH - 7]):
            yield self.decoded(self.ids, sizes), self.logits(self.ids)

    def causality(self):
        yield self.logits(self.ids)[:, :EXTRA], self.logits(self.ids[:, :EXTRA])

    def repeat(self):
        yield self.logits(self.ids), self.logits(self.ids)

    def difference(self, way):
        """The largest at any token, or None if the model refuses the way."""
        sizes = []
        try:
            with torch.no_grad():
                for actual, expected in getattr(self, way)():
                    if actual.shape == expected.shape:
                        sizes.append(_size(actual, expected))
        except Exception:  # what ran before the refusal still counts
            pass
        return max(sizes, default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take every Nth architecture")
    parser.add_argument("--start", type=int, default=0, help="and begin with this one")
    parser.add_argument("--only", nargs="+", help="these model types, such as llama qwen3_5_text")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    kinds = options.only or MODEL_TYPES[options.start :: options.every]
    ids = torch.randint(3, 90, (1, LENGTH), generator=torch.Generator().manual_seed(0))
    agreed, models = [], 0
    for kind in kinds:
        try:
            (model, _), (narrow, _) = shrunk(kind), shrunk(kind, torch.bfloat16)
        except DoesNotShrinkError:
            print(f"{kind:<24} does not shrink", flush=True)
            continue
        models += 1
        truth, found = PlainTorch(model, ids), []
        for outcome in lab.check_consistency(narrow, ids).candidates:
            size = truth.difference(outcome.label)
            expected = "unavailable" if size is None else ("rounding", "mismatch")[size > DIFFERS]
            given = outcome.verdict if outcome.tensors else "unavailable"  # nothing was compared
            if (expected, given) != ("unavailable", "unavailable"):
                agreed.append(given == expected)
            if given != expected:
                found.append(f"{outcome.label} DISAGREES, fp32 differs by {size}: {outcome.reason}")
            if given == "mismatch":
                found.append(f"{outcome.label}: {outcome.causes[0].name} at {outcome.culprit}")
        print(f"{kind:<24} {'; '.join(found) or 'sound'}", flush=True)
    what = f"Verdicts that agree with fp32, of {len(agreed)} ways of {models} architectures"
    show(what, 100 * sum(agreed) / len(agreed), at_least=98, unit="%")


if __name__ == "__main__":
    main()
