"""Copies of users' modules, for work that must leave the original as it was."""

import copy
from typing import Any

from torch import Tensor, nn

from lab.errors import LabError, first_line
from lab.frontends.pytorch.closures import Rebinder
from lab.frontends.pytorch.devices import OnCpu, accelerators_of, on_cpu, require_usable
from lab.frontends.pytorch.offloading import execution_device, gather, hooks_of


def copy_module(module: nn.Module, *, to_cpu: bool = False) -> nn.Module:
    """A deep copy, even of a module with weight norm, which `copy.deepcopy` refuses.

    One that is made `to_cpu` runs there, whatever devices its code names or holds tensors on.
    One that accelerate has spread or offloaded becomes a plain module on a single device.
    """
    loose = [v for layer in module.modules() for v in vars(layer).values() if isinstance(v, Tensor)]
    copies = {id(tensor): tensor.detach().clone() for tensor in loose if not tensor.is_leaf}
    held = [*module.parameters(), *module.buffers(), *loose]
    require_usable(held)
    moved = {id(tensor): on_cpu(tensor) for tensor in held if to_cpu and accelerators_of([tensor])}
    hooks = hooks_of(module)
    memo: dict[int, Any] = copies | moved | {id(hook): hook for hook in hooks}
    try:
        copied = copy.deepcopy(module, memo)
    except Exception as error:
        raise LabError(
            f"The module cannot be copied: {first_line(error)}. Remove what holds that object."
        ) from error
    if hooks:
        gather(copied, module)
    if hooks and not to_cpu:
        copied.to(execution_device(module))
    parts = {id(part) for part in (*module.modules(), *held)}
    Rebinder({key: memo[key] for key in parts & memo.keys()}).rebind(copied)
    if moved:
        boundary = _Boundary()
        copied.register_forward_pre_hook(boundary.enter, prepend=True)
        copied.register_forward_hook(boundary.leave, always_call=True)
    return copied


class _Boundary:
    """Hooks that keep each call of a module on the CPU."""

    def __init__(self) -> None:
        self._open: list[OnCpu] = []

    def enter(self, *_: Any) -> None:
        self._open.append(OnCpu().__enter__())  # type: ignore[no-untyped-call]

    def leave(self, *_: Any) -> None:
        self._open.pop().__exit__(None, None, None)
