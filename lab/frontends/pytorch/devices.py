"""The boundary between a candidate's device and the CPU, where all of the reference runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lab.arithmetic.internals import (
    TorchFunctionMode,
    without_autocast,
    without_function_modes,
    without_modes,
)
from lab.errors import LabError, first_line

_CPU = torch.device("cpu")
_CONVOLUTIONS = ("conv", "lstm", "gru", "rnn_")  # what cuDNN runs
_MATMULS = ("linear", "matmul", "mm", "einsum", "attention", "tensordot")


def on_cpu(tensor: Tensor) -> Tensor:
    """The tensor itself if it is there, and else a leaf of the same kind that no mode saw made."""
    with without_function_modes():
        if tensor.is_cpu:
            return tensor
        with without_modes(), torch.inference_mode(False):
            copy = tensor.detach().to(_CPU)
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(copy, tensor.requires_grad)
            return copy.requires_grad_(tensor.requires_grad)


def moved_with_strides(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on a device, with the gaps and the offset that `to` would drop."""
    if tensor.device == device or tensor.layout != torch.strided or not tensor.numel():
        return tensor.to(device)
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.as_strided((last + 1,), (1,), 0).to(device).as_strided(shape, strides, offset)


class OnCpu(TorchFunctionMode):
    """Runs code on the CPU, whatever devices it names or holds tensors on. Each moves once."""

    def __init__(self) -> None:
        super().__init__()
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}  # holds each original, and so its id

    def moved(self, tensor: Tensor) -> Tensor:
        with without_function_modes():
            if tensor.is_cpu or tensor.is_meta:
                return tensor
        if id(tensor) not in self._moved:
            self._moved[id(tensor)] = tensor, on_cpu(tensor)
        return self._moved[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cuda, Tensor.xpu):
            func, args, kwargs = Tensor.cpu, args[:1], None
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int):
            args = (args[0], _CPU, *args[2:])
        with without_function_modes():
            args = self._here(args)
            named = {key: self._here(value) for key, value in (kwargs or {}).items()}
        if named.get("device") is not None and str(named["device"]) != "meta":
            named["device"] = _CPU
        return func(*args, **named)

    def _here(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.moved(value)
        if type(value) in (list, tuple):
            return type(value)([self._here(item) for item in value])
        return _CPU if isinstance(value, torch.device) and value.type != "meta" else value


def call_on_cpu(function: Callable[..., Any], /, *args: Any) -> Any:
    with OnCpu():
        return function(*args)


def accelerators_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    """The devices other than the CPU that hold any of the tensors."""
    return {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}


def device_name(device: torch.device) -> str:
    """Its model and its place, such as "NVIDIA H100 (cuda:0)"."""
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{name_of(device)} ({device})" if name_of else str(device)


def fault_of(devices: Iterable[torch.device]) -> str:
    """What a device says that can run nothing more, as after an illegal access. Else empty."""
    for device in devices:
        try:
            with without_function_modes(), without_modes():
                torch.ones(1, dtype=torch.float32, device=device).cpu()
        except torch.OutOfMemoryError:
            continue
        except RuntimeError as error:
            return first_line(error).rstrip(".")
    return ""


def require_usable(tensors: Iterable[Tensor]) -> None:
    """Refuse tensors on a device that earlier work has killed."""
    for device in accelerators_of(tensors):
        if fault := fault_of([device]):
            raise LabError(f"{device} is unusable: {fault}. Start a new process.")


class Tf32:
    """Tells which of a device's float32 products round their operands to TF32."""

    def __init__(self) -> None:
        self._measured: dict[tuple[torch.device, bool], bool] = {}

    def applies(self, function: str, result: Tensor) -> bool:
        """Whether the torch function of this name may have used it for a result."""
        if result.is_cpu or result.is_meta or result.dtype != torch.float32:
            return False
        if function.lstrip("_").startswith(_CONVOLUTIONS):
            return self._is_on(result.device, convolves=True)
        is_matmul = any(word in function for word in _MATMULS)
        return is_matmul and self._is_on(result.device, convolves=False)

    def may_apply(self, devices: Collection[torch.device], *, convolves: bool) -> bool:
        """The same for code whose functions cannot be seen."""
        kinds = {False, convolves}
        return any(self._is_on(device, convolves=kind) for device in devices for kind in kinds)

    def _is_on(self, device: torch.device, *, convolves: bool) -> bool:
        """CUDA's libraries choose a kernel by size, so its switches are read. Others are tried."""
        if device.type == "cuda":
            backend: Any = torch.backends.cudnn if convolves else torch.backends.cuda
            switch = backend.conv if convolves else backend.matmul
            has_units = torch.cuda.get_device_capability(device) >= (8, 0)
            return has_units and switch.fp32_precision == "tf32"
        if (device, convolves) not in self._measured:
            self._measured[device, convolves] = _drops_low_bits(device, convolves)
        return self._measured[device, convolves]


def _drops_low_bits(device: torch.device, convolves: bool) -> bool:
    """Whether multiplying by the identity loses a bit that float32 holds and TF32 does not."""
    with suppress(RuntimeError), without_modes(), without_autocast():  # it may lack the kernel
        x, identity = torch.full((64, 64), 1 + 2.0**-16).to(device), torch.eye(64).to(device)
        if convolves:
            product = functional.conv2d(x.view(1, 64, 8, 8), identity.view(64, 64, 1, 1))
        else:
            product = x @ identity
        return bool(product.cpu().eq(1).any())
    return False
