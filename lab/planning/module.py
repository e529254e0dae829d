"""A torch module to plan for. Its plans are Precisions, and are judged under emulation."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lab.arithmetic.emulation import Emulation
from lab.arithmetic.internals import uncompiled
from lab.arithmetic.precision import Precision
from lab.engine.budget.promotion import repeatable
from lab.errors import LabError, first_line
from lab.formats import INTEGER_BITS
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.copies import copy_module
from lab.planning.ladders import Ladder, Rung
from lab.planning.module_survey import Survey, owners_of
from lab.planning.native import applied, is_native
from lab.planning.sensitivity import Sensitivity
from lab.planning.subject import COSTS, NARROW, WIDE, Built, Choices, Layer, Runner

_T = TypeVar("_T")
_SHARES_OF = {"weights": "weights", "products": "products", "everything": "work"}


class ModuleSubject:
    """It works on a copy in float32, on the CPU and in evaluation mode."""

    def __init__(self, module: nn.Module, precision: Any, seed: int) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise LabError("model: a scripted module shows no submodules. Give the original.")
        self.ladder, self.seed = Ladder.of(precision), seed
        self.share_of = _SHARES_OF[self.ladder.narrows]
        self.overhead = float(self.ladder.narrows == "everything")
        self.dtypes = {n: weight.dtype for n, weight in uncompiled(module).named_parameters()}
        self.module = copy_module(uncompiled(module), to_cpu=True).float().eval()
        self.module.requires_grad_(False)
        self.owners = owners_of(self.module)
        size = sum(weight.nbytes for weight in module.parameters())
        self.original = Built([Runner("torch, CPU", partial(self._call, self.module))], size)

    def sample(self, given: Any) -> Any:
        return given

    def survey(self, samples: Sequence[Any], sensitivity: Sensitivity) -> list[Layer]:
        survey = Survey(self.module, self.ladder, sensitivity)

        def watched(*args: Any, **kwargs: Any) -> Any:
            with survey.calls.following(), survey:
                return self.module(*args, **kwargs)

        sensitivity.measure(partial(self._call, watched), samples)
        if not survey.work:
            raise LabError(f"The model has nothing that {self.ladder.name} would change.")
        return [self._layer(name, work) for name, work in survey.work.items()]

    def build(self, choices: Choices) -> Built:
        precision = self.precision(choices)
        mode = Emulation(precision, self.seed)  # one for all samples, so weights are rounded once

        def emulated(*args: Any, **kwargs: Any) -> Any:
            with mode:
                return self.module(*args, **kwargs)

        label = f"emulated {self.ladder.name}"
        runners = [Runner(label, partial(self._call, emulated), is_native=False)]
        if is_native(precision):
            copy = cache(partial(applied, precision, self.module))
            runners.append(Runner("torch, CPU", lambda sample: self._call(copy(), sample)))
        size = sum(self._size(precision, *item) for item in self.module.named_parameters())
        return Built(runners, size, precision=precision)

    def precision(self, choices: Choices) -> Precision:
        """Narrow by default, with an entry for each submodule that differs from its parent."""
        rungs = {name: self.ladder.rungs[choice] for name, choice in choices.items()}
        narrow = self.ladder.rungs[NARROW]
        if self.ladder.narrows == "weights":
            for first, *tied in self.owners.values():
                rungs |= {name: rungs[first] for name in tied if first in rungs}
        arithmetics = _exceptions({n: r.arithmetic for n, r in rungs.items()}, narrow.arithmetic)
        formats = _exceptions({n: _format(rung) for n, rung in rungs.items()}, _format(narrow))
        weights = {name: format for name, format in formats.items() if name or format}
        return Precision(arithmetics.pop(""), arithmetics, weights)

    def notes(self, choices: Choices) -> list[str]:
        notes = []
        if not is_native(self.precision(choices)):
            notes.append(
                "torch has no kernels for this plan, so it was emulated and not timed. Its size "
                "is that of its parameters in their formats."
            )
        if others := {str(dtype) for dtype in self.dtypes.values()} - {"torch.float32"}:
            notes.append(
                f"The module holds {' and '.join(sorted(others))}. The figures are of a float32 "
                "copy, so call `.float()` on it before you emulate the plan."
            )
        return notes

    def _call(self, function: Callable[..., Any], sample: Any) -> Any:
        inputs = Inputs.of(sample, self.module)
        tensors = {name: _prepared(tensor) for name, tensor in inputs.tensors.items()}
        args, kwargs = inputs.arguments(tensors)
        try:
            with repeatable(self.seed):
                return function(*args, **kwargs)
        except LabError:
            raise
        except Exception as error:
            raise LabError(
                f"The model fails on a sample: {first_line(error).rstrip('.')}. Each sample is a "
                "tensor, a tuple of arguments or a dict of named ones, without any labels."
            ) from error

    def _layer(self, name: str, work: float) -> Layer:
        part = self.module.get_submodule(name)
        own = list(part.parameters(recurse=False))
        if self.ladder.narrows != "weights":
            costs = {choice: COSTS[choice] for choice in self.ladder.rungs}
            return Layer(name, type(part).__name__, sum(w.numel() for w in own), work, costs)
        matrices = [weight for weight in own if self.owners.get(weight, [None])[0] == name]
        count = sum(weight.numel() for weight in matrices)
        dtype = next(self.dtypes[n] for n, w in self.module.named_parameters() if w is matrices[0])
        costs = {
            choice: sum(rung.weights.size(*w.flatten(1).shape) for w in matrices)
            / (count * dtype.itemsize)
            for choice, rung in self.ladder.rungs.items()
            if rung.weights
        }
        return Layer(name, type(part).__name__, count, count, costs | {WIDE: 1.0})

    def _size(self, precision: Precision, name: str, weight: Tensor) -> float:
        if format := precision.format_of(name, weight):
            return format.size(*weight.flatten(1).shape)
        if self.ladder.narrows == "weights":
            return weight.numel() * self.dtypes[name].itemsize
        arithmetic = precision.of(name)
        bits: float = arithmetic.storage_format.bits
        holders = [self.module.get_submodule(owner) for owner in self.owners.get(weight, ())]
        if holders and not any(isinstance(holder, nn.Embedding) for holder in holders):
            operands = arithmetic.operand_format
            bits = min(bits, operands.bits if operands else INTEGER_BITS[arithmetic.operands])
        return weight.numel() * bits / 8


def _prepared(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _format(rung: Rung) -> str | None:
    return rung.weights.name if rung.weights else None


def _exceptions(wanted: Mapping[str, _T], default: _T) -> dict[str, _T]:
    """The model's own value, and those of the submodules that would inherit another."""
    kept = {"": wanted.get("", default)}
    for name in sorted(wanted, key=len):
        parent = name
        while parent not in kept:
            parent = parent.rpartition(".")[0]
        if wanted[name] != kept[parent]:
            kept[name] = wanted[name]
    return {name: kept[name] for name in ("", *wanted) if name in kept}
