"""A candidate's random numbers, such as dropout's masks, which the reference takes over.

A device has a generator of its own, and another thread may draw from the CPU's.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call, tensors_in
from lab.arithmetic.internals import OpOverload, TorchDispatchMode, pytree
from lab.engine.tape.taps import snapshot
from lab.errors import LabError

Draws = dict[Hashable, list[Tensor]]
"""In their order, by distribution and size."""

_STANDARD = {"rand": ("uniform", 0, 1), "randn": ("normal", 0, 1), "randperm": ("randperm",)}
_PARAMETERS = {
    "bernoulli": ("p",),
    "exponential": ("lambd",),
    "normal": ("mean", "std"),
    "randint": ("low", "high"),
    "uniform": ("from", "to"),
}


class DrawRecorder(TorchDispatchMode):
    """Keeps what is drawn from a default generator."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: Draws = {}

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        _require_open_dropout(call)
        result = call.run()
        if call.name == "native_dropout":  # a device's fused kernel, which returns its mask
            key = ("bernoulli", round(1 - call["p"], 12)), result[1].numel()
            self.draws.setdefault(key, []).append(snapshot(result[1]))
        elif distribution := _distribution(call):
            self.draws.setdefault((distribution, result.numel()), []).append(snapshot(result))
        return result


class DrawReplay(TorchDispatchMode):
    """Gives each draw the values of the recorded one of the same distribution, size and turn.

    Any other comes from a generator of its own where the op takes one, so that every run agrees.
    """

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws = {key: iter(recorded) for key, recorded in draws.items()}
        self._generator = torch.Generator().manual_seed(torch.initial_seed())

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, dict(kwargs or {}))
        if not (distribution := _distribution(call)):
            return call.run()
        if "generator" in call.named():
            call.kwargs["generator"] = self._generator
        result = call.run()
        recorded = next(self._draws.get((distribution, result.numel()), iter(())), None)
        return result if recorded is None else result.copy_(recorded.reshape(result.shape))


class DrawnOnCpu(TorchDispatchMode):
    """Gives code on a device the numbers that it would draw on the CPU."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, dict(kwargs or {}))
        _require_open_dropout(call)
        if call.name != "native_dropout" and not _distribution(call):
            return call.run()
        given = list(tensors_in(args))
        device = call.kwargs.get("device") or (given[0].device if given else "cpu")
        named = call.kwargs | {"device": torch.device("cpu")} if call["device"] else call.kwargs
        results = func(*pytree.tree_map_only(Tensor, Tensor.cpu, args), **named)
        if written := call.written():
            return written[0].copy_(results)
        return pytree.tree_map_only(Tensor, lambda result: result.to(device), results)


def _require_open_dropout(call: Call) -> None:
    """A GPU's fused attention and recurrent kernels show no mask, so right code would mismatch."""
    drops = call["dropout_p"] or (call["dropout"] and call["train"])
    if drops and not all(tensor.is_cpu for tensor in call.tensors()):
        raise LabError(
            f"The device's {call.name} draws its dropout inside, where the reference cannot "
            "follow. Set that dropout to 0, or call eval() on both models."
        )


def _distribution(call: Call) -> tuple[Any, ...] | None:
    """The name and parameters of a draw from a default generator. None if they are tensors."""
    name = call.name.removesuffix("_like")
    if (name not in _STANDARD and name not in _PARAMETERS) or call["generator"] is not None:
        return None
    if name in _STANDARD:
        return _STANDARD[name]
    parameters = [call[key] or 0 if key == "low" else call[key] for key in _PARAMETERS[name]]
    if not all(isinstance(parameter, int | float) for parameter in parameters):
        return None
    return name, *(round(parameter, 12) for parameter in parameters)
