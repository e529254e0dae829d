"""Reading candidates and optimisers in the forms in which users give them."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lab.arithmetic.internals import pytree, uncompiled
from lab.arithmetic.precision import Precision
from lab.backends import Backend, backend_for
from lab.backends.eager import FLOAT64
from lab.errors import LabError
from lab.formats import format_of
from lab.frontends.pytorch.copies import copy_module
from lab.frontends.pytorch.offloading import is_offloaded
from lab.requests import Arithmetic, get_arithmetic
from lab.requests.base import suggestion
from lab.requests.policy import Descent, Policy, read_candidate
from lab.training.curves import REFERENCE
from lab.training.layers import with_mistake, with_variant
from lab.training.learner import Setup
from lab.training.on_device import where_it_is
from lab.training.passes import copy_state, trainable
from lab.training.policy import MakeOptimiser, optimiser_for
from lab.training.side_by_side import Entrant
from lab.training.wide_steps import for_module

_KEYS = ("label", "arithmetic", "module", "optimiser")
_SPELLINGS = {"optimizer": "optimiser", "lr": "learning_rate", "eps": "epsilon", "name": "label"}
_SPELLINGS |= dict.fromkeys(("clip", "max_norm", "max_grad_norm"), "clip_norm")


def respelled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings under the lab's names, where torch has others for them."""
    renamed = {_SPELLINGS.get(name, name): value for name, value in settings.items()}
    if "betas" in renamed:
        try:
            renamed["beta1"], renamed["beta2"] = renamed.pop("betas")
        except (TypeError, ValueError):
            raise LabError("betas: should be two numbers, such as (0.9, 0.999).") from None
    return renamed


def entrants_for(
    candidates: Any, reference: Setup, policy: Policy, descent: Descent | None
) -> list[Entrant]:
    """`descent` is the reference's optimiser, if it was given by name and so can be varied."""
    if isinstance(candidates, Mapping) and not {"base", "storage", *_KEYS} & candidates.keys():
        described = [_describe(spec) | {"label": label} for label, spec in candidates.items()]
    else:
        is_one = isinstance(candidates, str | Mapping | Arithmetic | nn.Module)
        is_one = is_one or not isinstance(candidates, Iterable)
        described = [_describe(spec) for spec in ([candidates] if is_one else candidates)]
    if not described:
        raise LabError("candidates: give at least one, such as 'bf16'.")
    entrants: list[Entrant] = []
    for description in described:
        entrant = _entrant(description, reference, policy, descent)
        label, taken = entrant.label, {REFERENCE, *(other.label for other in entrants)}
        if label in taken:
            label = f"{label} ({len(entrants) + 1})"
        entrants.append(replace(entrant, label=label))
    return entrants


def given_optimiser(given: Any, module: nn.Module, learning_rate: float | None) -> MakeOptimiser:
    """Makes each run's own optimiser from a class, a function of the parameters, or an instance."""
    if isinstance(given, Optimizer):
        if learning_rate is not None:
            raise LabError("learning_rate: this optimiser has its own. Set it there, not in both.")
        return _like(given, module)
    if not callable(given):
        raise LabError(
            f"optimiser: give a name, a torch optimiser, or a function from parameters to one, not "
            f"{given!r:.80}."
        )
    return given if learning_rate is None else partial(given, lr=learning_rate)


def plain_module(module: Any, field: str = "module") -> nn.Module:
    """The module itself, without `torch.compile`, which no emulation can see into.

    An offloaded one is loaded into a copy.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        found = type(module).__name__
        raise LabError(f"{field}: give a torch.nn.Module that is not scripted, not a {found}.")
    inner = uncompiled(module)
    if not trainable(inner):
        raise LabError(f"{field}: it has no parameter that requires a gradient, so none to train.")
    if any(nn.parameter.is_lazy(parameter) for parameter in inner.parameters()):
        raise LabError(
            f"{field}: it has lazy layers. Call it once, so that they get their weights."
        )
    return copy_module(inner) if is_offloaded(inner) else inner


def _describe(spec: Any) -> dict[str, Any]:
    if isinstance(spec, nn.Module):
        return {"module": spec, "label": type(spec).__name__}
    if not isinstance(spec, Mapping):
        return {"arithmetic": spec}
    return {"arithmetic": spec} if {"base", "storage"} & spec.keys() else respelled(spec)


def _entrant(
    given: dict[str, Any], reference: Setup, policy: Policy, descent: Descent | None
) -> Entrant:
    known = (*_KEYS, *Policy.model_fields, *Descent.model_fields)
    for key in given.keys() - known:
        raise LabError(f"candidates: a candidate has no {key!r}. {suggestion(str(key), known)}")
    entry = read_candidate(_runner(given.get("arithmetic", "torch-fp32")), policy)
    stored = {key: value for key, value in given.items() if key in Policy.model_fields}
    changes = entry.descent | {k: v for k, v in given.items() if k in Descent.model_fields}
    execution = backend_for(f"torch-{entry.arithmetic.name}" if entry.native else entry.arithmetic)
    module, arithmetic = reference.module, entry.arithmetic
    if "module" in given:
        own = plain_module(given["module"], "candidates")
        if entry.native and (on_device := where_it_is(own, execution)):
            execution, arithmetic = on_device, on_device.arithmetic
        module = _paired(own, reference.module, execution)
    optimiser = _optimiser(changes, given.get("module", module), descent) or reference.optimiser
    if "variant" in entry.layers:
        module = with_variant(module, entry.layers["variant"])
    if "mistake" in entry.layers:
        module = with_mistake(module, entry.layers["mistake"])
    if isinstance(entry.arithmetic, Precision):
        entry.arithmetic.require(dict(module.named_modules()))
    setup = replace(
        reference,
        module=module,
        optimiser=optimiser,
        execution=for_module(execution, promotes=reference.execution.promotes and not entry.native),
        policy=entry.policy.replace(**stored),
    )
    if setup.policy.clip_scaled and not setup.policy.clip_norm:
        raise LabError("clip_scaled: nothing is clipped. Set clip_norm too, or add +clip=1.")
    words = [f"{key}={value}" for key, value in given.items() if key not in _KEYS]
    label = str(given.get("label", "+".join([entry.label, *words])))
    return Entrant(label, setup, arithmetic)


def _runner(given: Any) -> str | Arithmetic:
    if isinstance(given, torch.dtype):
        return f"torch-{format_of(given)}"
    return given if isinstance(given, str) else get_arithmetic(given)


def _optimiser(
    changes: dict[str, Any], module: nn.Module, descent: Descent | None
) -> MakeOptimiser | None:
    """A candidate's own optimiser, if it has one."""
    if not changes:
        return None
    if not isinstance(changes.get("optimiser", ""), str):
        if others := changes.keys() - {"optimiser", "learning_rate"}:
            raise LabError(f"candidates: set {min(others)} on the candidate's own optimiser.")
        is_class = isinstance(changes["optimiser"], type)
        rate = changes.get("learning_rate", descent.learning_rate if descent and is_class else None)
        return given_optimiser(changes["optimiser"], module, rate)
    if descent is None and "optimiser" not in changes:
        raise LabError(
            f"candidates: to change {min(changes)}, name the optimiser, as in optimiser='adam', or "
            "give the candidate an optimiser of its own."
        )
    return optimiser_for((descent or Descent()).varied(**changes))


def _paired(given: nn.Module, reference: nn.Module, execution: Backend) -> nn.Module:
    """A copy of a candidate's own module, with the reference's weights."""
    module = execution.adopt(given, torch.float32) if execution.devices else FLOAT64.adopt(given)
    own, needed = ({(n, p.shape) for n, p in trainable(m).items()} for m in (module, reference))
    if unpaired := sorted(name for name, _ in own ^ needed):
        raise LabError(
            f"candidates: to start from the same weights, a module needs the reference's parameter "
            f"names and shapes, but {unpaired[0]} differs. Rename it, or use lab.check."
        )
    copy_state(reference, module)
    return module


def _like(optimiser: Optimizer, module: nn.Module) -> MakeOptimiser:
    """Copies of an optimiser, with its groups and state, that update other tensors."""
    own = list(trainable(module).values())
    held = [p for group in optimiser.param_groups for p in group["params"] if p.requires_grad]
    if any(parameter.is_meta for parameter in held):
        raise LabError("optimiser: its parameters are offloaded. Give its name or its class.")
    if not {id(p) for p in held} <= {id(p) for p in own}:
        raise LabError(
            "optimiser: it holds parameters of another module. Build it from this one's."
        )

    def make(parameters: list[nn.Parameter]) -> Optimizer:
        state = [t for t in pytree.tree_leaves([*optimiser.state.values()]) if torch.is_tensor(t)]
        replaced = {id(tensor): tensor.to("cpu", copy=True) for tensor in state}
        replaced |= {id(p): new for p, new in zip(own, parameters, strict=True)}
        duplicate = copy.deepcopy(optimiser, replaced)
        duplicate.load_state_dict(duplicate.state_dict())  # which casts the state to the new dtype
        return duplicate

    return make
