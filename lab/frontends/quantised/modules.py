"""Torch modules whose weights are quantised: telling them from others, and their checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lab.arithmetic.precision import Precision
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.offloading import state_dict_of
from lab.frontends.weights.sources import open_checkpoint
from lab.frontends.weights.subclasses import is_quantised
from lab.requests import Arithmetic

_PACKAGES = ("bitsandbytes", "optimum.quanto")  # of weights; torchao's are `is_quantised`
_CODES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


def has_quantised_storage(candidate: Any, reference: Any, declared: Arithmetic | None) -> bool:
    """Whether a package holds its weights, or it has codes where the reference has floats."""
    if not callable(candidate):
        return False
    held = Modules(candidate)
    if any(is_quantised(w) or type(w).__module__.startswith(_PACKAGES) for w in held.parameters()):
        return True
    source = Modules(reference)
    if _has_quantised_layers(held) and not _has_quantised_layers(source):
        return True
    stored = [*held.parameters(), *held.buffers()]
    codes = [tensor for tensor in stored if tensor.dtype in _CODES and tensor.ndim > 1]
    lacking = _count_floats(source.parameters()) - _count_floats(stored)
    if not codes or 2 * lacking < sum(map(Tensor.numel, codes)):
        return False  # they are masks or indices, or the reference has codes too
    if declared is None and not all(map(torch.is_floating_point, codes)):
        return True  # even in a form that the audit cannot read, which it then says
    tensors = open_checkpoint(checkpoint_of(candidate), "candidate").tensors
    return any(tensor.grid.absolute for tensor in tensors.values())


def is_on_another_grid(candidate: Any, reference: Any, declared: Arithmetic | None) -> bool:
    """Whether a module's float weights, declared as narrow, were rounded otherwise than by the lab.

    Where they are all as `lab.emulate` takes them or all as it rounds them, no audit is needed.
    """
    if not (isinstance(declared, Precision) and declared.weights and callable(candidate)):
        return False
    held, source = Modules(candidate).state(), Modules(reference).state()
    names = [name for name in held.keys() & source.keys() if declared.format_of(name, held[name])]

    def holds(name: str, values: Tensor) -> bool:
        return torch.equal(held[name], values.to(held[name]))

    is_unrounded = all(holds(name, source[name]) for name in names)
    return not is_unrounded and not all(holds(n, declared.stored(n, source[n])) for n in names)


def checkpoint_of(candidate: Callable[..., Any]) -> Any:
    """What its modules would be saved as, in the forms that the audit reads."""
    held = dict(Modules(candidate).named_children())
    root = next(iter(held.values())) if len(held) == 1 else nn.ModuleDict(held)
    state = dict(state_dict_of(root))
    for name, layer in root.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        for key, tensor in _restated(layer):
            state[prefix + key] = tensor
    kept = {name: tensor for name, tensor in state.items() if tensor is not None}
    return SimpleNamespace(state_dict=lambda: kept, config=getattr(root, "config", None))


def has_bf16_kernels(candidate: Any) -> bool:
    """Whether bitsandbytes multiplies 4-bit layers in bf16 on this CPU, whatever their dtype."""
    return callable(candidate) and any(
        getattr(layer, "support_avx512bf16_for_cpu", False)
        and not layer.training
        and layer.weight.is_cpu
        for layer in Modules(candidate).modules()
    )


def _restated(layer: Any) -> Iterator[tuple[str, Any]]:
    """Changes to a layer's own part of the state dict. None removes an entry."""
    weight = layer._parameters.get("weight")
    if _has_scheme(layer) and weight is not None and weight.itemsize > 1:
        # compressed-tensors holds floats before it compresses them, and again after its first run.
        packed = copy(layer)
        packed._parameters, packed._buffers = dict(layer._parameters), dict(layer._buffers)
        packed.quantization_scheme = copy(layer.quantization_scheme)
        sys.modules["compressed_tensors.compressors.base"].compress_module(packed)
        yield from (dict.fromkeys(layer.state_dict()) | packed.state_dict()).items()
    elif type(weight).__module__.startswith("optimum.quanto") and weight.qtype.bits == 8:
        yield from {"weight._data": None, "weight._scale": None}.items()
        yield from {"weight": weight._data, "weight_scale": weight._scale}.items()
    elif getattr(weight, "act_quant_scale", None) is not None:  # torchao's static scale
        yield "input_scale", weight.act_quant_scale
        yield "input_zero_point", getattr(weight, "act_quant_zero_point", None)
    elif _is_torch_ao(layer) and getattr(layer, "dtype", None) == torch.float16:
        halves, bias = layer._weight_bias()
        yield "_packed_params", (halves.half(), bias)


def _has_scheme(layer: nn.Module) -> bool:
    """Whether compressed-tensors quantises its weight."""
    weights = getattr(getattr(layer, "quantization_scheme", None), "weights", None)
    return type(weights).__module__.startswith("compressed_tensors")


def _is_torch_ao(layer: nn.Module) -> bool:
    return hasattr(layer, "_packed_params") and type(layer).__module__.startswith("torch.ao")


def _has_quantised_layers(modules: Modules) -> bool:
    return any(_is_torch_ao(layer) or _has_scheme(layer) for layer in modules.modules())


def _count_floats(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() for t in tensors if t.is_floating_point() and t.dtype not in _CODES)
