"""Mistakes that only a step on several ranks or micro-batches can make. Each is fitted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lab.engine.judge.driver import Examination
from lab.engine.layers.alignment import TapeRegion
from lab.files.layout import listed
from lab.frontends.parallel.assembly import Assembly
from lab.frontends.parallel.errors import Errors, factor_between
from lab.frontends.parallel.examination import LOSS
from lab.frontends.parallel.splits import PARTIAL, Part, divisors
from lab.results import Cause, gradient_name

_MOST_SHARES = 32  # of the batch, whose contributions to a gradient are each computed
_OTHER_WEIGHT = 2.0**-6  # between two samples of a weight; storing it in 16 bits moves it less


@dataclass(frozen=True)
class Diagnosis:
    """A cause, and its place if that is not where the first error shows."""

    cause: Cause
    culprit: str | None = None


def ranks_named(ranks: Sequence[int], size: int) -> str:
    numbers = [str(rank) for rank in dict.fromkeys(ranks)]
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    return "every rank" if len(numbers) == size else f"ranks {listed(numbers, 4)}"


class Diagnoser:
    """`errors` holds those of every finding that has them, by its region's name."""

    def __init__(
        self,
        assembly: Assembly,
        found: Examination,
        errors: Mapping[str, Errors],
        biases: Mapping[str, Tensor],
    ) -> None:
        self._assembly, self._step, self._errors = assembly, assembly.step, errors
        self._biases = biases
        self._names = [f.region.name for f in found.layers.findings if f.is_fault]
        self._parameters = {gradient_name(name) for name in assembly.gradients}

    def diagnosis(self) -> Diagnosis | None:
        """The first of the mistakes that explains the first fault."""
        return next(self._diagnoses(), None)

    def _diagnoses(self) -> Iterator[Diagnosis]:
        yield from self._missing_data()
        faults = [self._errors[name] for name in self._names if name in self._errors]
        is_loss_first = self._names[:1] == [LOSS]
        if not faults or not (is_loss_first or self._names[0] in self._errors):
            return
        first = faults[0]
        # A sum that was never reduced may be wrong itself, by the bias that each term holds.
        for errors in faults[:2]:
            yield from self._missing_reduction(errors, first)
        if first.finding.region.name in self._parameters:
            yield from self._unreduced_gradient(first)
            yield from self._factors(first)
            # A short bias has too few values to fit a weight to each part of the batch.
            leading = [e for e in faults[:2] if e.finding.region.name in self._parameters]
            yield from self._lost_contributions(max(leading, key=lambda e: e.expected.numel()))
        elif first.finding.region.role == "gradient":
            yield from self._unequal_weights(first)
            yield from self._factors(first)
        else:
            yield from self._other_weights(first)
            yield from self._repeated_bias(first)
            yield from self._factors(first)

    def _missing_data(self) -> Iterator[Diagnosis]:
        batches = self._assembly.batches
        if batches and batches.unseen and not self._step.missing:
            rows = listed([str(row) for row in batches.unseen], 4)
            text = f"no rank was given these rows of the inputs: {rows}"
            fix = "Give each rank its own part of the batch, or give lab.check the batch they had."
            yield Diagnosis(Cause(name="missing_data", text=text, fix=fix), "inputs")

    def _missing_reduction(self, errors: Errors, first: Errors) -> Iterator[Diagnosis]:
        """Each rank went on from its own term of a sum."""
        region, split = errors.finding.region, errors.split
        if not isinstance(region, TapeRegion) or split.within.kind == "sharded":
            return
        pinned = partial(region.alignment.region, unpinned=frozenset())
        piece, splits = pinned(region.site).piece, self._assembly.splits
        for source in pinned(region.site).sources:
            terms = splits.get(source.name)
            if terms is None or terms.within.kind != "partial":
                continue
            counts = {len(group) for group in (*split.groups, *terms.groups)}
            if len(counts) > 1 or first.finding.region.name not in (region.name, source.name):
                continue
            pairs = []
            for position in range(counts.pop()):
                term = terms.member(position).reshape(piece.feeds[source.value].shape)
                predicted = region.run(replace(piece, feeds={**piece.feeds, source.value: term}))
                actual = split.member(position)
                pairs.append((actual, predicted[region.name].reshape(actual.shape)))
            if errors.is_explained(pairs):
                text = f"each rank goes on from its own partial sum of {source.name}"
                cause = Cause(name="not_reduced", text=text, fix="All-reduce it before it is used.")
                yield Diagnosis(cause, pinned(source).layer)

    def _unreduced_gradient(self, errors: Errors) -> Iterator[Diagnosis]:
        """Replicas differ, and their sum or mean is right."""
        split = errors.split
        for field in ("within", "across") if split.has_unequal_replicas else ():
            if getattr(split, field).kind != "replicated":
                continue
            total = replace(split, **{field: PARTIAL}).value  # type: ignore[arg-type]
            for count in divisors(self._step.size):
                if errors.is_explained([(total.double() / count, errors.expected)]):
                    text = (
                        "each rank keeps only its own part of that gradient, and their "
                        f"{'sum' if count == 1 else 'mean'} is right{self._others()}"
                    )
                    fix = "All-reduce it, and see that the last backward is not under no_sync."
                    yield Diagnosis(Cause(name="not_reduced", text=text, fix=fix))

    def _factors(self, errors: Errors) -> Iterator[Diagnosis]:
        """One factor for the whole tensor, or one for each rank."""
        whole = factor_between(errors.split.value.double(), errors.expected)
        name = "constant_factor"
        if errors.is_explained([(actual, whole * expected) for actual, expected in errors.pairs]):
            hint, fix = self._meaning(whole, errors)
            text = f"it is {whole:.3g} times what it should be{self._others()}{hint}"
            yield Diagnosis(Cause(name=name, text=text, estimate=whole, fix=fix))
            return
        by_rank = {}
        for rank in dict.fromkeys(part.rank for part in errors.split.parts):
            own = [
                pair
                for p, pair in zip(errors.split.parts, errors.pairs, strict=True)
                if p.rank == rank
            ]
            actual, expected = (
                torch.cat([t.flatten() for t in side]) for side in zip(*own, strict=True)
            )
            by_rank[rank] = factor_between(actual, expected) if expected.any() else 1.0
        scaled = zip(errors.split.parts, errors.pairs, strict=True)
        if errors.is_explained(
            [(actual, by_rank[p.rank] * expected) for p, (actual, expected) in scaled]
        ):
            wrong = {part.rank: by_rank[part.rank] for part in errors.wrong}
            each = listed([f"{factor:.3g} on rank {rank}" for rank, factor in wrong.items()], 4)
            fix = "Look for a scale that each rank finds alone, such as the norm of its own shards."
            worst = max(wrong.values(), key=lambda factor: abs(factor - 1))
            text = f"it is multiplied by {each}{self._others()}"
            yield Diagnosis(Cause(name=name, text=text, estimate=worst, fix=fix))

    def _meaning(self, factor: float, errors: Errors) -> tuple[str, str]:
        """A clause on where a factor may come from, and what to change."""
        step, meanings = self._step, []
        is_parameter = errors.finding.region.name in self._parameters
        for what, counts in (
            ("ranks", divisors(step.size)[1:]),
            ("micro-batches", [step.micro_batches] if is_parameter else []),
            ("ranks and micro-batches", [step.size * step.micro_batches] if is_parameter else []),
        ):
            for count in (count for count in counts if count > 1):
                if math.isclose(factor, count, rel_tol=errors.allowed):
                    meanings.append((f"a sum over {count} {what}", "a mean"))
                if math.isclose(factor * count, 1, rel_tol=errors.allowed):
                    meanings.append((f"a mean over {count} {what}", "a sum"))
        if step.size == 1 or step.micro_batches == 1:
            meanings = [each for each in meanings if " and " not in each[0]]
        if meanings:
            done, wanted = " or ".join(done for done, _ in meanings), meanings[0][1]
            return f", as from {done} in place of {wanted}", f"Take {wanted} there."
        if is_parameter and step.ranks[0].manifest.max_norm is not None:
            return (
                ", after clipping",
                "Take the norm over all ranks, with each replica counted once.",
            )
        if is_parameter and factor < 1:
            return "", "If the step clips its gradients, give lab.recording that max_norm."
        return "", "Look for a scale or a divisor that only the step has."

    def _others(self) -> str:
        """A clause on how many parameters are at fault."""
        count, total = len(self._parameters.intersection(self._names)), len(self._parameters)
        if self._names[0] not in self._parameters or count < 2:
            return ""
        return f" ({'all' if count == total else f'{count} of'} {total} gradients are wrong)"

    def _unequal_weights(self, errors: Errors) -> Iterator[Diagnosis]:
        """The loss's own gradient has another factor in each part of the batch."""
        region = errors.finding.region
        if any(getattr(source, "role", "") == "gradient" for source in region.sources):
            return
        factors = [factor_between(*pair) if pair[1].any() else 1.0 for pair in errors.pairs]
        pairs = [
            (actual, f * expected)
            for f, (actual, expected) in zip(factors, errors.pairs, strict=True)
        ]
        if max(factors) - min(factors) > errors.allowed and errors.is_explained(pairs):
            parts = [errors.split.parts[group[0]] for group in errors.split.groups]
            each = [
                f"{factors[group[0]]:.3g} in {self._called(part)}"
                for group, part in zip(errors.split.groups, parts, strict=True)
            ]
            text = (
                f"parts of the batch count unequally, as when means are averaged: {listed(each, 4)}"
            )
            fix = "Sum the losses of all counted tokens, and divide by their number over all parts."
            worst = max(factors, key=lambda factor: abs(factor - 1))
            yield Diagnosis(
                Cause(name="loss_normalisation", text=text, estimate=worst, fix=fix), LOSS
            )

    def _lost_contributions(self, errors: Errors) -> Iterator[Diagnosis]:
        """A gradient is linear in those that reach its layer, so each share can be fitted."""
        region = errors.finding.region
        if not isinstance(region, TapeRegion):
            return
        sources = [source for source in region.sources if source.role == "gradient"]
        splits = {s.value: self._errors[s.name].split for s in sources if s.name in self._errors}
        if len(splits) < len(sources) or len({split.groups for split in splits.values()}) != 1:
            return
        example = next(iter(splits.values()))
        if not 1 < len(example.groups) <= _MOST_SHARES:
            return
        shares = []
        for group in example.groups:
            feeds = dict(region.piece.feeds)
            for value, split in splits.items():
                kept = [part.value * (index in group) for index, part in enumerate(split.parts)]
                feeds[value] = split.with_values(kept).value.reshape(feeds[value].shape)
            shares.append(region.run(replace(region.piece, feeds=feeds))[region.name].flatten())
        basis, actual = torch.stack(shares, 1), errors.split.value.double().flatten()
        if len(actual) < 4 * len(shares) or not (
            basis.isfinite().all() and actual.isfinite().all()
        ):
            return
        weights = torch.linalg.lstsq(basis, actual[:, None]).solution.flatten()
        if errors.is_explained([(actual, basis @ weights)]):
            each = [
                f"{round(float(weight), 2) + 0:g} for {self._called(example.parts[group[0]])}"
                for weight, group in zip(weights, example.groups, strict=True)
            ]
            text = f"it takes the parts of the batch with unequal weights: {listed(each, 4)}"
            fix = "Zero the gradients only before the first micro-batch, and reduce after the last."
            yield Diagnosis(Cause(name="accumulation", text=text + self._others(), fix=fix))

    def _repeated_bias(self, errors: Errors) -> Iterator[Diagnosis]:
        layer, split = errors.finding.layer or "", errors.split
        is_unreduced = split.within.kind == "replicated" and split.has_unequal_replicas
        terms = replace(split, within=PARTIAL) if is_unreduced else None
        for name, bias in self._biases.items():
            if not name.startswith(layer) or bias.shape != errors.expected.shape[-1:]:
                continue
            for count in divisors(self._step.size)[1:]:
                predicted = errors.expected + (count - 1) * bias.double()
                if terms and errors.is_explained([(terms.value.double(), predicted)]):
                    text = "each rank returns its own partial sum, with the whole bias"
                    fix = "All-reduce the products, and then add the bias."
                    yield Diagnosis(Cause(name="not_reduced", text=text, fix=fix))
                if errors.is_explained([(errors.split.value.double(), predicted)]):
                    text = f"{name} is added on each of {count} ranks, before their sum"
                    fix = "Add the bias once, after the all-reduce."
                    yield Diagnosis(Cause(name="repeated_bias", text=text, estimate=count, fix=fix))

    def _other_weights(self, errors: Errors) -> Iterator[Diagnosis]:
        """Seen in samples of the layer's weights, which were taken as the step began."""
        layer, wrong = errors.finding.layer, {part.rank for part in errors.wrong}
        wanted = self._assembly.reference.of_kind("sample")
        for name, own in self._assembly.parameters.items():
            split = self._assembly.gradients[name]
            if own.rpartition(".")[0] != layer or name not in wanted:
                continue
            held = {rank.number: rank.of_kind("sample").get(own) for rank in self._step.ranks}
            samples = {rank: sample for rank, sample in held.items() if sample is not None}
            if "sharded" not in split.kinds:
                stale = [rank for rank, each in samples.items() if _differ(each, wanted[name])]
                if stale and set(stale) == wrong:
                    where = ranks_named(stale, self._step.size)
                    text = f"{own} is not the reference's on {where}"
                    fix = "Start every rank, and the reference, from the same weights."
                    yield Diagnosis(Cause(name="parameter", text=text, fix=fix))
            elif split.kinds == {"sharded"} and len(samples) > 1:
                first, *rest = samples.values()
                if len(first.unique()) > 1 and all(torch.equal(first, each) for each in rest):
                    text = f"every rank holds the same shard of {own}"
                    fix = "Give each rank its own slice of that weight."
                    yield Diagnosis(Cause(name="parameter", text=text, fix=fix))

    def _called(self, part: Part) -> str:
        words = [f"rank {part.rank}"] if self._step.size > 1 else []
        if self._step.micro_batches > 1:
            words.append(f"micro-batch {part.micro_batch}")
        return "'s ".join(words)


def _differ(sample: Tensor, other: Tensor) -> bool:
    is_alike = sample.shape == other.shape
    return is_alike and bool((sample - other).norm() > _OTHER_WEIGHT * other.norm())
