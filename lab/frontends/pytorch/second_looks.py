"""Mismatches that may come from how the two sides were paired, and so are looked at again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from lab.arithmetic.mode import eagerly
from lab.engine.budget.reference import Tensors, in_float64
from lab.engine.budget.units import rms
from lab.engine.judge.driver import Examination
from lab.engine.judge.localise import Finding
from lab.engine.judge.measures import relative_error
from lab.engine.layers.alignment import TapeRegion
from lab.engine.tape.masks import Mask
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.pytorch.arguments import Inputs, is_same
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.next_call import with_counts_tested, with_other_state_tested
from lab.frontends.pytorch.starting_state import with_one_start
from lab.frontends.pytorch.sums import reducing_switch, sums_in_fp32
from lab.frontends.pytorch.trial import NewTrial, Trial
from lab.progress import Progress
from lab.requests import Arithmetic
from lab.results import Cause, Verdict, gradient_name, role_of
from lab.results.ledger import Waivers


def examine_thoroughly(new_trial: NewTrial, progress: Progress) -> Examination:
    """Examine a trial, and another if a weight was paired wrongly or the layers were hidden."""
    trial = new_trial()
    seen = *trial.run.outputs.tensors.values(), *(tap.value for tap in trial.run.taps)
    seen += tuple(trial.inputs.tensors.values())
    if trial.mask.kept is not None and not any(trial.mask.possible_axes(t.shape) for t in seen):
        raise LabError(
            f"mask: its shape {tuple(trial.mask.kept.shape)} fits the first axes of no input, "
            "output or layer. Give one value for each position of the inputs."
        )
    found, afterwards = examine_trial(trial, progress), progress.part(1, 1)
    found = with_one_start(trial, with_sums_tested(trial, found), new_trial)
    found = with_other_state_tested(trial, found, new_trial)
    found = with_counts_tested(trial, found)
    if found.verdict is not Verdict.MISMATCH:
        return found
    if misread := _misread_weights(trial, found):
        return examine_trial(new_trial(unpaired=misread), afterwards)
    if misshapen := _outputs_that_hide_the_layers(trial, found):
        waivers = Waivers((*trial.waivers.patterns, *misshapen))
        others = examine_trial(new_trial(waivers=waivers), afterwards)
        return replace(found, layers=others.layers) if others.layers.faults else found
    if not trial.candidate.is_compiled:
        return found
    with eagerly():
        eager = examine_trial(new_trial(), afterwards)
    if not any(fault.layer for fault in eager.layers.faults):
        return found
    notes = [*found.remarks.notes, "It is compiled, so its layers were seen in an eager run."]
    return replace(found.with_remarks(notes=notes), layers=eager.layers)


def with_sums_tested(trial: Trial, found: Examination) -> Examination:
    """A GPU's reduced-precision sums widen the budget only of code that is right without them."""
    switch = reducing_switch(trial.run.devices, trial.arithmetic)
    if switch is None or found.verdict is not Verdict.MISMATCH:
        return found

    def again(arithmetic: Arithmetic | None) -> Trial:
        given = trial.candidate.function, trial.definition.function, trial.inputs, arithmetic
        return Trial(
            *given, trial.seed, gradients=trial.gradients, mask=trial.mask, waivers=trial.waivers
        )

    with sums_in_fp32():
        if examine_trial(again(trial.declared), explain=False).verdict is Verdict.MISMATCH:
            return found
    repeated = again(switch.arithmetic)
    first, last = trial.run.outputs.tensors, repeated.run.outputs.tensors
    if not all(name in last and is_same(first[name], last[name]) for name in first):
        return found  # a fault that comes and goes would pass for the switch's doing
    reduced = examine_trial(repeated, explain=False)
    if reduced.verdict is not Verdict.MISMATCH:
        caveat = f"the device has {switch.name} switched on, so its sums were judged as that"
        return reduced.with_remarks(caveats=[*reduced.remarks.caveats, caveat])
    cause = Cause(
        name="reduced_sums",
        text=f"it is right once the device's {switch.name} is switched off",
        fix=f"Set torch.backends.cuda.matmul.{switch.name} to False.",
    )
    return found.with_remarks(causes=[cause, *found.remarks.causes])


def with_padding_tested(
    found: Examination, inputs: Inputs, examine_under: Callable[[Mask], Examination]
) -> Examination:
    """Right attention kernels differ at padded positions, which the user may not care about."""
    for name, tensor in inputs.tensors.items():
        is_mask = name.endswith("mask") and tensor.ndim == 2
        if not is_mask or set(tensor.to_dense().unique().tolist()) != {0, 1}:
            continue
        try:
            masked = examine_under(Mask(tensor.detach().cpu().bool()))
        except LabError:  # it masks something else
            continue
        first, unmasked = masked.first_fault, found.first_fault
        if first and not (unmasked and unmasked.name == first.name):
            since = f" from {unmasked.name} on" if unmasked else ""
            note = f"Positions that {name} masks differ{since}, and are left out."
            return masked.with_remarks(notes=[note, *masked.remarks.notes])
        if masked.verdict is Verdict.ROUNDING:
            text = f"only positions that {name} masks differ"
            fix = f"If they do not count, pass mask={name}."
            return found.with_remarks(causes=[Cause(name="masked_positions", text=text, fix=fix)])
    return found


def _outputs_that_hide_the_layers(trial: Trial, found: Examination) -> list[str]:
    """Those of another shape or of one side only, such as a cache's, if some other corresponds."""
    outputs = [tensor for tensor in found.whole.tensors if tensor.role == "output"]
    misshapen = [t.name for t in outputs if t.verdict is Verdict.MISMATCH and t.metrics is None]
    has_layers = any(tap.is_layer for tap in trial.run.taps)
    return misshapen if has_layers and len(misshapen) < len(outputs) else []


def _misread_weights(trial: Trial, found: Examination) -> list[str]:
    """Weights with a wrong gradient that play another part in the candidate, though equal.

    The direction of a weight norm starts out equal to the weight that it stands for, fresh norms
    are all alike, and a zero bias stays zero when its layer is rescaled.
    """
    failing = {t.name for t in found.whole.tensors if t.verdict is Verdict.MISMATCH}
    failing |= {finding.region.name for finding in found.layers.findings if finding.is_fault}
    if any(role_of(name) == "output" for name in failing):
        return []
    # One name on both sides is no guess, unless the layer's result is another than the reference's.
    unlike = {
        each.layer for each in found.layers.findings if each.is_dropped or _is_elsewhere(each)
    }
    guessed = [
        name
        for name, source in trial.swapped.items()
        if gradient_name(name) in failing
        if source.names != (name,) or trial.owners[gradient_name(name)] in unlike
    ]
    return [] if not guessed or _play_the_same_part(trial, guessed) else guessed


def _is_elsewhere(finding: Finding) -> bool:
    """Whether a layer's result was matched in another place than its namesake's."""
    if not isinstance(region := finding.region, TapeRegion) or region.name != finding.layer:
        return False
    return region.setting.trace.layers.get(region.name, region.site.value) != region.site.value


def _play_the_same_part(trial: Trial, names: list[str]) -> bool:
    """Whether the outputs of both sides move alike when some weights move on both."""
    generator, moved = torch.Generator().manual_seed(trial.seed), dict[str, Tensor]()
    for own in dict.fromkeys(own for name in names for own in trial.swapped[name].names):
        weight = on_cpu(trial.candidate.state[own]).detach().double()
        step = torch.randn(weight.shape, generator=generator) * (rms(weight) or 1) / 8
        moved[own] = nn.Parameter(1.25 * weight + step, requires_grad=False)
    state = {name: on_cpu(tensor) for name, tensor in trial.candidate.state.items()} | moved
    counterparts = {  # a fused weight stands for several, which all move with it
        name: nn.Parameter(source(state).detach(), requires_grad=False)
        for name, source in trial.swapped.items()
        if not moved.keys().isdisjoint(source.names)
    }
    reference = replace(trial.definition, wanted=(), upstream={})
    candidate = trial.candidate.in_place_of(reference, trial.candidate.state)

    def outputs(side: str, changes: Tensors) -> Tensors:
        definition = candidate if side == "candidate" else reference
        definition = replace(definition, state={**definition.state, **changes})
        return in_float64(definition.without_copies, trial.seed)

    try:
        before, expected = outputs("reference", {}), outputs("reference", counterparts)
        actual = outputs("candidate", moved)
    except Exception:  # a candidate owes us only its own dtype, so the pairing stands
        return True
    return all(
        relative_error(actual[key] - before[key], tensor - before[key]) < T.same_part
        for key, tensor in expected.items()
        if key in actual and tensor.is_floating_point() and not torch.equal(tensor, before[key])
    )
