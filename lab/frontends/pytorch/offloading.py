"""Modules that accelerate has spread over devices, or whose weights it keeps elsewhere."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lab.arithmetic.internals import unwrapped
from lab.errors import LabError
from lab.files import limits
from lab.frontends.pytorch.holders import packing_kept

_PER_LOADED = 12  # bytes for an offloaded element: its values, and a copy in float64


def offloaded(root: nn.Module, name: str) -> Tensor:
    """The values of a tensor that is on the meta device between calls."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        owner, key = root.get_submodule(".".join(parts[:depth])), ".".join(parts[depth:])
        for hook in _hooks(owner):
            if getattr(hook, "offload", False) and hook.weights_map is not None:
                try:
                    values: Tensor = hook.weights_map[key]
                except (OSError, KeyError) as error:
                    why = f"{unwrapped(name)} is offloaded, and cannot be read back: {error}"
                    raise LabError(why) from None
                return values
    raise LabError(
        f"{unwrapped(name)} is on the meta device, and has no values. Load them, or give a "
        "transformers model's folder as the reference."
    )


def state_dict_of(root: nn.Module) -> dict[str, Any]:
    """With the values of what is offloaded."""
    with packing_kept(root):
        state = root.state_dict()
    return {
        name: offloaded(root, name).to(value.dtype) if getattr(value, "is_meta", False) else value
        for name, value in state.items()
    }


def is_offloaded(root: nn.Module) -> bool:
    return any(getattr(hook, "offload", False) for part in root.modules() for hook in _hooks(part))


def execution_device(root: nn.Module) -> Any:
    """The first device to which a hook moves a submodule's inputs, or None."""
    hooks = (hook for part in root.modules() for hook in _hooks(part))
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return next((device for device in devices if device is not None), None)


def hooks_of(root: nn.Module) -> list[Any]:
    return [vars(part)["_hf_hook"] for part in root.modules() if "_hf_hook" in vars(part)]


def bypass_hooks(root: nn.Module) -> None:
    """Have each submodule run its own forward, which neither loads weights nor moves tensors."""
    for module in root.modules():
        if "_hf_hook" in vars(module) and "_old_forward" in vars(module):
            vars(module)["forward"] = vars(module)["_old_forward"]


def gather(copied: nn.Module, original: nn.Module) -> None:
    """Make a plain module of a copy: without hooks, and with what is offloaded on the CPU."""
    from accelerate.hooks import remove_hook_from_module

    for part in copied.modules():
        vars(part).pop("_hf_hook", None)  # it is the original's, and must not be detached
        vars(part).pop("hf_device_map", None)
        remove_hook_from_module(part)
    if is_offloaded(original):
        _load(copied, original)


@contextmanager
def frozen_if_offloaded(root: nn.Module) -> Iterator[None]:
    """An offloaded weight is dropped after use, and its gradient would be dropped with it."""
    with ExitStack() as undo:
        for placeholder in root.parameters():
            if placeholder.is_meta and placeholder.requires_grad:
                undo.callback(placeholder.requires_grad_, True)
                placeholder.requires_grad_(False)
        yield


def _load(copied: nn.Module, original: nn.Module) -> None:
    held = dict(copied.named_parameters(remove_duplicate=False))
    state = held | dict(copied.named_buffers(remove_duplicate=False))
    absent = {name: tensor for name, tensor in state.items() if tensor.is_meta}
    size = _PER_LOADED * sum(tensor.numel() for tensor in absent.values())
    advice = "lab.check and lab.check_weights take an offloaded model as it is."
    limits.check_memory(size, "Loading the offloaded weights into a copy", advice)
    values = state | {name: offloaded(original, name) for name in absent}
    # Offloading unties weights. They still share their memory, or else transformers names them.
    ties = getattr(copied, "all_tied_weights_keys", None) or {}
    for target, source in ties.items():
        if {target, source} <= values.keys() and values[target].cpu().equal(values[source].cpu()):
            values[target] = values[source] = values[source if target in absent else target]
    loaded = {_memory(tensor): tensor for tensor in state.values() if not tensor.is_meta}
    for name, placeholder in absent.items():
        if (memory := _memory(values[name])) not in loaded:
            own = values[name].detach().to("cpu", placeholder.dtype, copy=True)
            loaded[memory] = nn.Parameter(own, placeholder.requires_grad) if name in held else own
        owner, _, attribute = name.rpartition(".")
        setattr(copied.get_submodule(owner), attribute, loaded[memory])


def _memory(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _hooks(module: nn.Module) -> list[Any]:
    found = [vars(module).get("_hf_hook")]
    for hook in found:  # which grows by those that a sequence of hooks holds
        found += getattr(hook, "hooks", ())
    return found
