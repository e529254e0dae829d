"""The ledger entries of a torch candidate that are neither a compared result nor a layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor, nn

from lab.engine.budget.reference import in_float64
from lab.engine.judge.subject import Remarks
from lab.engine.tape.weights import are_equal, is_partly_equal
from lab.files.pairing import pair_names
from lab.frontends.pytorch.arguments import is_same
from lab.frontends.pytorch.candidate import Candidate
from lab.frontends.pytorch.devices import device_name
from lab.frontends.pytorch.foreign import Foreign
from lab.frontends.pytorch.lengths import unreached_lengths
from lab.frontends.pytorch.resizing import notes_on_mask
from lab.frontends.pytorch.trial import Trial
from lab.results import Cause, Entry, gradient_name, role_of, state_name
from lab.results.ledger import waived

_FORWARD_ONLY = "gradients=False"
_UNWRITTEN = "only the reference writes it"
_OTHER_START = "the two sides start from other values in it"
_OTHER_SHAPE = "the candidate keeps it in another shape"
_DETACHED = Cause(
    name="missing_gradient",
    text="its outputs are detached, or computed under no_grad",
    fix="Remove the detach or no_grad between its inputs and its outputs.",
)


def remarks_on(trial: Trial, judged: Mapping[str, Tensor]) -> Remarks:
    """What was asked for and is not among the `judged` results, and what the candidate did."""
    gradients, writes = list(_gradients(trial, judged)), list(_writes(trial, judged))
    entries = [*_outputs(trial), *writes, *_counters(trial), *gradients, *_weights(trial)]
    if trial.mask.kept is not None:
        entries.append(waived("masked positions", "mask"))
    further = []
    if unwritten := [entry.name for entry in writes if entry.reason == _UNWRITTEN]:
        text = f"it never writes {unwritten[0].removeprefix('new(').removesuffix(')')}"
        fix = "Write it as the reference does, or ignore it if it is only scratch space."
        further.append(Cause(name="missing_write", text=text, fix=fix))
    if any(entry.advice for entry in gradients) and not trial.run.has_gradients:
        further.append(_DETACHED)
    sides = trial.modules, trial.candidate.modules
    caveats = list(unreached_lengths(trial.inputs, *sides, mask=trial.mask.kept))
    if isinstance(reference := trial.definition.function, Foreign):
        caveats.append(f"the budget is an estimate, as the reference is {reference.framework} code")
    if trial.arithmetic.name == "tf32" and not trial.declared:
        caveats.append("the device has TF32 switched on, so its products were judged as that")
    devices = tuple(sorted(map(device_name, trial.run.devices)))
    notes = notes_on_mask(trial.mask)
    return Remarks(entries=entries, further=further, caveats=caveats, notes=notes, devices=devices)


def _exempt(name: str, allowance: str, reason: str) -> Entry:
    return Entry(name=name, status="exempt", reason=reason, allowance=allowance)


def _open(name: str, reason: str, advice: str = "") -> Entry:
    return Entry(name=name, status="open", reason=reason, advice=advice)


def _outputs(trial: Trial) -> Iterator[Entry]:
    """An object such as a cache is one entry, unless some of the tensors in it are judged."""
    judged = trial.run.outputs.tensors.keys() - trial.spare_outputs
    entered = {name.partition("].")[0] for name in judged}
    for name in trial.spare_outputs:
        container, is_inside, _ = name.partition("].")
        is_whole = is_inside and container not in entered and name not in trial.waivers
        whole = f"{container}]" if is_whole else name
        yield _exempt(whole, "optional_output", "only one side returns it")
    for name in trial.run.outputs.unread:
        yield _exempt(name, "optional_output", "it holds no numbers")


def _writes(trial: Trial, judged: Mapping[str, Tensor]) -> Iterator[Entry]:
    """Those that only one side makes. A write that is returned is judged as that output."""
    for name in trial.reference_writes:
        if state_name(name) not in judged and not trial.is_memoised(name):
            is_unpaired = name in trial.run.attributes  # which has the candidate's other buffers
            yield _open(state_name(name), _OTHER_START if is_unpaired else _UNWRITTEN)
    for name in trial.unpaired_attributes:
        is_unlike = name in trial.run.attributes
        yield _open(state_name(name), _OTHER_SHAPE if is_unlike else _UNWRITTEN)
    for name in trial.inputs.plain:
        before, after = trial.inputs.tensors[name], trial.run.results.get(state_name(name))
        is_written = (
            after is not None and after.shape == before.shape and not is_same(before, after)
        )
        if is_written and state_name(name) not in judged:
            reason = f"the candidate overwrites its input {name}"
            yield _exempt(state_name(name), "scratch_input", reason)


def _counters(trial: Trial) -> Iterator[Entry]:
    """An entry for each counter that a side advances. Those that the reference reads must agree."""
    before, held = trial.modules.counters(), trial.candidate.modules.counters()
    for name, expected in trial.reference_counters.items():
        is_advanced = not is_same(before[name], expected)
        if (own := trial.counter_namesakes.get(name)) is None:
            if is_advanced:
                yield _exempt(state_name(name), "no_weight", "only the reference has that counter")
            continue
        actual = trial.run.counters.get(own, held[own])
        if not is_advanced and is_same(held[own], actual):
            continue
        if is_same(expected, actual):
            yield Entry(name=state_name(name))
        elif _give_the_same_outputs(trial, name, actual, expected):
            yield _exempt(state_name(name), "no_weight", "the reference does not read that counter")
        elif is_same(before[name], held[own]):
            yield _open(state_name(name), "the two sides leave other values in it")
        else:
            yield _open(state_name(name), _OTHER_START)


def _gradients(trial: Trial, judged: Mapping[str, Tensor]) -> Iterator[Entry]:
    """A candidate of which nothing requires a gradient asks for none."""
    run, held = trial.run, trial.candidate.state
    asked = [name for name, t in (trial.inputs.tensors | held).items() if t.requires_grad]
    if trial.gradients and not asked and trial.candidate.modules.offloaded_weights():
        yield _exempt(gradient_name("*"), "no_backward", "the candidate's weights are offloaded")
    if not (asked or run.trains_outside) or not any(
        t.is_floating_point() for t in run.outputs.tensors.values()
    ):
        return
    if not trial.gradients:
        yield waived(gradient_name("*"), _FORWARD_ONLY)
    elif run.fills_gradients and all(t.numel() == 1 for t in run.outputs.tensors.values()):
        reason = "the candidate calls backward itself, and returns no gradient"
        yield _open(gradient_name("*"), reason, _FORWARD_ONLY)
    elif not run.has_gradients and not run.leaves_torch and _trains(trial):
        yield _open(gradient_name("*"), "the candidate drops its gradients", _FORWARD_ONLY)
    elif not run.has_gradients:
        yield _exempt(gradient_name("*"), "no_backward", "the candidate has no gradient")
    elif any(role_of(name) == "gradient" for name in run.results) and not any(
        role_of(name) == "gradient" for name in judged
    ):
        yield _exempt(gradient_name("*"), "no_backward", "the reference has no gradient")
    else:
        yield from _weight_gradients(trial, judged)


def _weight_gradients(trial: Trial, judged: Mapping[str, Tensor]) -> Iterator[Entry]:
    held, sources = trial.candidate.state, trial.swapped
    paired = {name for source in sources.values() for name in source.names}
    offloaded = trial.candidate.modules.offloaded_weights()
    alone = {
        n: "the reference" for n, t in trial.state.items() if t.requires_grad and n not in sources
    }
    for name in held if alone else ():  # one of them may stand for a weight that should train
        if (
            name not in paired | offloaded
            and isinstance(held[name], nn.Parameter)
            and not held[name].requires_grad
        ):
            yield _open(gradient_name(name), "the candidate has frozen that weight")
    alone |= {n: "the candidate" for n, t in held.items() if t.requires_grad and n not in paired}
    if trial.run.trains_outside:
        alone["weights of modules that it does not name"] = "the candidate"
    for name, side in alone.items():
        reason = f"only {side} has that weight"
        if trial.run.has_plain_backward:
            yield _exempt(gradient_name(name), "own_weight", reason)
        else:
            reason += ", and the backward pass is not torch's own"
            yield _open(gradient_name(name), reason, _FORWARD_ONLY)
    for name, source in sources.items():
        if not trial.state[name].requires_grad or gradient_name(name) in judged:
            continue
        if all(held[own].requires_grad for own in source.names):
            yield _exempt(gradient_name(name), "unused_weight", "one side does not use that weight")
        elif offloaded.intersection(source.names):
            yield _exempt(gradient_name(name), "no_backward", "that weight is offloaded")
        else:
            yield _open(gradient_name(name), "the candidate has frozen that weight")


def _trains(trial: Trial) -> bool:
    """Whether the reference's outputs have gradients."""
    reference = Candidate(trial.definition.function, trial.inputs, trial.seed)
    try:
        returned = reference.call({}, lambda outputs: {}, []).outputs.tensors
    except Exception:  # it runs only when promoted, and nearly every reference has gradients
        return True
    return any(tensor.requires_grad for tensor in returned.values())


def _weights(trial: Trial) -> Iterator[Entry]:
    """A weight equals its source, or is judged by what it does. One that does nothing is open."""
    held = trial.candidate.state
    namesakes = {name: own for own, name in pair_names(held, trial.state, lone=False).pairs}
    for name, weight in trial.state.items():
        stored = None if name in trial.sources or name not in namesakes else held[namesakes[name]]
        is_other = (
            stored is not None and stored.shape == weight.shape and not are_equal(stored, weight)
        )
        if stored is not None and is_other and _changes_nothing(trial, name, stored):
            yield _open(name, "its values differ where these inputs do not reach")
        else:
            yield Entry(name=name)


def _changes_nothing(trial: Trial, name: str, stored: Tensor) -> bool:
    """Whether the reference gives the very same outputs with the candidate's weight as without."""
    weight = trial.state[name]
    is_read = trial.run.is_opaque or id(stored) in trial.run.read
    if not isinstance(weight, nn.Parameter) or (is_read and not is_partly_equal(stored, weight)):
        return False
    rounded = nn.Parameter(weight.detach().to(stored.dtype), requires_grad=False)
    return _give_the_same_outputs(trial, name, stored, rounded)


def _give_the_same_outputs(trial: Trial, name: str, *versions: Tensor) -> bool:
    """Whether the reference's outputs are equal under two versions of one weight or buffer."""

    def outputs(tensor: Tensor) -> dict[str, Tensor]:
        state = {**trial.definition.state, name: tensor}
        definition = replace(trial.definition, state=state, wanted=(), upstream={})
        return in_float64(definition.without_copies, trial.seed)

    try:
        first, second = map(outputs, versions)
    except (IndexError, RuntimeError):  # as when a position has passed the end of its cache
        return False
    return all(is_same(second[key], tensor) for key, tensor in first.items())
