"""The mistakes to try on a piece of the reference: the table's, and what the two models show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from lab.arithmetic.internals import pytree
from lab.arithmetic.precision import Precision
from lab.engine.causes.hypotheses import Rank, Suspect
from lab.engine.causes.mistakes import Site, suspects
from lab.engine.causes.mistakes.weights import weight_with_values
from lab.engine.judge.driver import Examination
from lab.engine.judge.first_token import first_token
from lab.engine.judge.localise import Finding, Layers
from lab.engine.layers.alignment import Finish, TapeRegion, finished
from lab.engine.tape.tape import Piece
from lab.engine.tape.trace import Trace, trace
from lab.engine.tape.weights import are_equal
from lab.files.layout import listed
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.references import names_in
from lab.frontends.pytorch.rotary_tables import other_frequencies
from lab.frontends.pytorch.trial import Trial
from lab.results import role_of

_CHANNEL_ORDER = {
    "name": "channel_order",
    "text": "it rearranges a tensor's channels into an order that the next step does not allow for",
    "fix": "Permute or reshape that tensor as the reference does.",
}


class Explainer:
    """`trial` is None where the candidate's own modules cannot be seen."""

    def __init__(self, found: Trace, trial: Trial | None = None) -> None:
        self.trace, self.trial = found, trial
        self.losses = trial.run.losses if trial else ()

    def of_whole(self, piece: Piece, finish: Finish) -> Iterator[Suspect]:
        """Most mistakes are made in the forward pass alone, and are tested on its results."""
        outputs = {name: v for name, v in piece.results.items() if role_of(name) != "gradient"}
        forward = Piece.of(piece.tape, outputs, {})
        run = partial(finished, finish=finish)
        yield from suspects(self._site(forward, self._own_weights("")), run)
        if len(outputs) < len(piece.results):
            yield from suspects(self._site(piece, {}), run)

    def of_region(self, region: TapeRegion) -> Iterator[Suspect]:
        own = self._own_weights(region.layer, region.site.columns) if region.layer else {}
        site = self._site(region.piece, own, region.nearby(), region.as_held())
        yield from suspects(site, region.run)
        yield from other_frequencies(region)
        if self.trial:
            yield from _weights_out_of_place(self.trial, region)
            parts = (region.layer or "").split(".")
            for depth in range(len(parts), -1, -1) if region.layer else [0]:
                yield from _settings(self.trial, region, ".".join(parts[:depth]))

    def _site(self, piece: Piece, own: dict[str, torch.Tensor], *more: Any) -> Site:
        site = Site(piece, self.trace, own, self.losses, *more)
        declared = self.trial.arithmetic if self.trial else None
        return replace(site, quantised=declared.stored) if isinstance(declared, Precision) else site

    def _own_weights(self, layer: str, rows: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """The candidate's, in one layer. Of a fused weight, the rows that the region uses."""
        state = self.trial.candidate.state if self.trial else {}
        held = {n: t.detach() for n, t in state.items() if not layer or n.startswith(f"{layer}.")}
        if rows is None:
            return held
        return {
            n: t[rows.to(t.device)] if t.ndim and len(t) > rows.max() else t
            for n, t in held.items()
        }


def telling_fault(layers: Layers) -> Finding | None:
    """The first fault, or if that is in indices or state, an explained fault in what they lead to.

    Indices are judged by their scores, so no hypothesis can be tested on them. State, such as
    rotary frequencies, is best explained by what it is used for.
    """
    first = next(iter(layers.faults), None)
    if first is None or not isinstance(first.region, TapeRegion):
        return first
    if not (first.region.site.choice or first.region.role == "state"):
        return first
    scores = first.region.piece.tape.producers.get(first.region.site.value)
    for finding in layers.findings:
        region = finding.region
        if isinstance(region, TapeRegion) and not region.site.choice and finding is not first:
            is_explained = finding.is_fault and any(cause.fit for cause in finding.causes)
            if is_explained and scores in region.piece.nodes:
                return finding
    return first


def with_further_causes(found: Examination, token_shape: Sequence[int]) -> Examination:
    """Adds the first wrong token, and the causes of a fault that tells more than the first."""
    findings = tuple(map(_with_channel_order, found.layers.findings))
    found = replace(found, layers=replace(found.layers, findings=findings))
    fault, remarks = telling_fault(found.layers), found.remarks
    of_values = fault.causes if fault and fault is not found.first_fault else ()
    return found.with_remarks(
        causes=[*remarks.causes, *(cause for cause in of_values if cause.fit)],
        further=[*first_token(fault, token_shape), *remarks.further],
    )


def _with_channel_order(finding: Finding) -> Finding:
    """Permuted channels are placed alike whatever permuted them, but it need not be a weight."""
    region, causes = finding.region, finding.causes
    if not isinstance(region, TapeRegion) or all(c.name != "permuted_weight" for c in causes):
        return finding
    if not region.as_held() or _is_permuted_by_weight(region):
        return finding
    renamed = (
        cause.model_copy(update=_CHANNEL_ORDER) if cause.name == "permuted_weight" else cause
        for cause in causes
    )
    return replace(finding, causes=tuple(renamed))


def _is_permuted_by_weight(region: TapeRegion) -> bool:
    """Whether a weight was applied since the region's permuted sources were last in order."""
    weights, held = set(region.setting.trace.weights.values()), region.as_held()
    for source in (source for source in region.sources if source.value in held):
        before = region.alignment.region(source, region.pins.unpinned)
        if any(weights.intersection(node.reads) for node in before.piece.nodes):
            return True
        if _is_permuted_by_weight(before):
            return True
    return False


def _weights_out_of_place(trial: Trial, region: TapeRegion) -> Iterator[Suspect]:
    """Under the reference's names, the candidate holds other weights of the reference.

    Its tensors were then paired by value with those of other layers. So this goes by names alone,
    and uses no pin from the first such weight on.
    """
    found, state = region.setting.trace, trial.candidate.state
    tape, result = found.tape, found.layers.get(region.name, region.site.value)
    names = {value: name for name, value in found.weights.items() if value in tape.leaves}
    origins, edits, start = dict[str, str](), {}, result
    for node in tape.between((), [result]):
        for value in names.keys() & node.reads:
            name, weight = names[value], tape.leaves[value]
            if name in state and state[name].shape == weight.shape:
                if are_equal(state[name], weight):
                    continue
                if (origin := weight_with_values(found, state[name])) is None:
                    return
                origins[name], start = origin, min(start, node.results[0])
                edits[value] = partial(lambda own, _: own.detach().cpu().double(), state[name])
    if origins:
        pins = {value: region.pins[value] for value in region.pins if value < start}
        piece = replace(Piece.of(tape, {region.name: result}, pins), edits=edits)
        moves = [f"{origin} in place of {name}" for name, origin in origins.items()]
        text = f"it has the reference's {listed(moves, 2)}"
        fix = "Load each weight under its own name."
        yield Suspect("parameter", text, partial(region.run, piece), fix=fix, rank=Rank.SEEN)


def _settings(trial: Trial, region: TapeRegion, layer: str) -> Iterator[Suspect]:
    """The reference with its layer of this name made like the candidate's: in kind or settings.

    The layer is the culprit, or one that holds it.
    """
    candidate = trial.candidate.modules.by_name().get(layer)
    reference = trial.modules.by_name().get(layer)
    if candidate is None or reference is None:
        return

    def suspect(text: str, changes: dict[str, Any], fix: str, rank: Rank) -> Suspect:
        piece = cache(partial(_retraced, trial, region, reference, changes))
        return Suspect("setting", text, lambda: region.run(piece()), fix=fix, rank=rank)

    is_stock = all(type(m).__module__.startswith("torch.nn.") for m in (candidate, reference))
    is_other_kind = layer == region.layer and type(candidate) is not type(reference)
    if is_other_kind and is_stock and not Modules(candidate).state():
        kinds = type(candidate).__name__, type(reference).__name__
        text = "it is {}, where the reference has {}".format(*kinds)
        fix = "Use the reference's kind of layer."
        yield suspect(text, {"forward": candidate.forward}, fix, Rank.SEEN)
        return
    held, wanted = _plain_attributes(candidate), _plain_attributes(reference)
    differing = [name for name in held if name in wanted and held[name] != wanted[name]]
    singly = [[name] for name in differing[:4]]
    for names in (*singly, differing) if len(differing) > 1 else singly:
        subject = "it" if layer == region.layer else layer or "the model"
        sides = (", ".join(f"{n}={values[n]!r}" for n in names) for values in (held, wanted))
        text = "{} has {}, and the reference {}".format(subject, *sides)
        # A float that the table fits, such as an epsilon, goes by the table's name first.
        is_fitted = all(isinstance(held[name], float) for name in names)
        rank = Rank.GENERAL if is_fitted else Rank.SEEN
        changes = {name: held[name] for name in names}
        yield suspect(text, changes, "Give it the reference's setting.", rank)


def _retraced(trial: Trial, region: TapeRegion, layer: nn.Module, changes: dict[str, Any]) -> Piece:
    """The region on a new tape, made with other attributes in one layer of the reference.

    The values of the old tape are found on the new one by the names of their layers.
    """
    before = region.setting.trace
    with Modules(layer).kept():
        vars(layer).update(changes)
        after = trace(trial.definition.traceable(trial.mask), trial.seed, taps=trial.run.taps)
    moved = {v: after.layers[name] for name, v in before.layers.items() if name in after.layers}
    moved |= {v: after.results[name] for name, v in before.results.items() if name in after.results}
    moved |= {
        g: after.gradients[moved[v]]
        for v, g in before.gradients.items()
        if moved.get(v) in after.gradients
    }
    earlier = [value for value in region.pins if value in moved and value < region.site.value]
    pins = {moved[value]: region.pins[value] for value in earlier}
    return Piece.of(after.tape, {region.name: moved[region.site.value]}, pins)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """A text that the layer's own code never mentions is a label, such as where it came from."""
    kinds = (kind for kind in type(module).__mro__ if "forward" in vars(kind))
    mentioned = {name for kind in kinds for name in names_in(kind)}
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (name in mentioned or not isinstance(value, str))
        and all(isinstance(part, int | float | str | None) for part in pytree.tree_leaves(value))
    }
