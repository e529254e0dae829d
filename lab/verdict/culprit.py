"""The first submodule whose own error is beyond its budget."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lab.errors import LabError
from lab.results import Outcome, Verdict
from lab.verdict.promotion import rehearsal
from lab.verdict.subject import Inputs, buffers_kept, state_of, unwrapped
from lab.verdict.trial import Trial


def find_culprit(trial: Trial) -> tuple[str, Outcome] | None:
    """Each submodule is judged on the inputs that it really received, innermost and earliest first.

    One that fails is passed over if its parent passes: the two sides only split the work otherwise.
    """
    candidate, reference = trial.candidate, trial.reference
    if not (isinstance(candidate, nn.Module) and isinstance(reference, nn.Module)):
        return None
    own = {unwrapped(name): module for name, module in candidate.named_modules()}
    twins = dict(_twins(own, reference))
    calls = _calls(trial, {name: own[name] for name in twins})

    def judged(name: str, args: Any, kwargs: Any) -> Outcome | None:
        try:
            inputs = Inputs(args, kwargs, twins[name])
            return Trial(own[name], twins[name], inputs, trial.arithmetic, trial.seed).outcome(name)
        except LabError:  # the two take different arguments, so they are no twins
            return None

    for position, (name, args, kwargs) in enumerate(calls):
        outcome = judged(name, args, kwargs)
        if outcome is None or outcome.verdict is not Verdict.MISMATCH:
            continue
        enclosing = next((c for c in calls[position:] if name.startswith(f"{c[0]}.")), None)
        parent = judged(*enclosing) if enclosing else None
        if parent is None or parent.verdict is not Verdict.ROUNDING:
            return name, outcome
    return None


def _twins(own: dict[str, nn.Module], reference: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The reference's submodules by name. One that was folded away joins the one before it."""
    for prefix, parent in reference.named_modules():
        children = [(unwrapped(f"{prefix}.{n}").strip("."), m) for n, m in parent.named_children()]
        folded = {n for n, module in children if state_of(module) and not state_of(own.get(n))}
        for (name, module), (following, after) in pairwise([*children, ("", parent)]):
            if name and name in own and name not in folded:
                yield name, nn.Sequential(module, after) if following in folded else module


def _calls(trial: Trial, modules: dict[str, nn.Module]) -> list[tuple[str, Any, Any]]:
    """The arguments of every call of these submodules, in the order in which the calls end."""
    started: list[Any] = []
    calls: list[tuple[str, Any, Any]] = []

    def keep(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        started.append(pytree.tree_map_only(Tensor, keep, (args, kwargs)))

    def after(name: str, *_: Any) -> None:
        args, kwargs = started.pop()
        calls.append((name, args, kwargs))

    hooks = []
    try:
        for name, module in modules.items():
            hooks.append(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.append(module.register_forward_hook(partial(after, name)))
        with buffers_kept(trial.candidate), rehearsal(trial.seed):
            args, kwargs = trial.inputs.arguments(
                {n: keep(t).clone() for n, t in trial.inputs.tensors.items()}
            )
            trial.candidate(*args, **kwargs)
    except RuntimeError:  # it takes no hooks, or leaves torch part of the way: judge what was seen
        pass
    finally:
        for hook in hooks:
            hook.remove()
    return calls
