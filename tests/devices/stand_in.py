"""A second torch device, for machines that have none. Importing it changes the whole process.

Its tensors lie in the host's memory and its ops are the CPU's kernels. Like a GPU, it refuses
tensors of two devices in one op, and has a random generator of its own.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "standin"
_DEAD = "Stand-in error: an illegal memory access was encountered"


@dataclass
class Switches:
    has_float64: bool = True  # Apple's GPUs have none
    tf32_convolutions: bool = False  # cuDNN's default is True
    splits_sums: bool = False  # in 16-bit products, while torch's switches for cuBLAS allow it
    is_dead: bool = False  # as CUDA is for the rest of a process, after an illegal access


switches = Switches()
_generator = torch.Generator().manual_seed(1)


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def get_device_name(self, device=None):
        return "Stand-in"

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1)  # one seed gives other numbers than on the CPU

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return nullcontext()


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
DEVICE, _CPU = torch.device(NAME, 0), torch.device("cpu")


def _on_cpu_kernel(op, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def _point(tensor, at):
    """Have a tensor share another's memory, shape and strides, and keep its own device."""
    memory = at.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    storage.owner = memory  # which is then freed no sooner
    layout = at.storage_offset(), at.shape, at.stride()
    return _on_cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def _on_device(tensor):
    _require_dtype(tensor)
    return _point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _on_host(tensor):
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return _point(host, tensor) if tensor.numel() else host.new_empty(tensor.shape)


def _is_here(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _require_dtype(tensor):
    if not switches.has_float64 and tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError("The stand-in device has no float64.")


def _require_one_device(name, tensors):
    """A number may come from the CPU, and so may the indices into a tensor of the device."""
    if name == "_copy_from":
        for tensor in tensors:  # not even while it leaves
            _require_dtype(tensor)
    elif tensors and not (name.lstrip("_").startswith("index_put") or name == "index"):
        if any(tensor.ndim and not _is_here(tensor) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device.")
    elif tensors and not _is_here(tensors[0]):
        raise RuntimeError("Indices should be on the CPU, or on the indexed tensor's device.")


def _tf32(tensor):
    if not switches.tf32_convolutions or tensor.dtype != torch.float32:
        return tensor
    return ((tensor.contiguous().view(torch.int32) + 2**12) >> 13 << 13).view(torch.float32)


def _convolve(x, weight, *settings):
    return aten.convolution(_tf32(x), _tf32(weight), *settings)


def _convolve_backward(gradient, x, weight, *settings):
    *products, _ = aten.convolution_backward(*map(_tf32, (gradient, x, weight)), None, *settings)
    return *products, gradient.transpose(0, 1).flatten(1).sum(1)  # the bias's is a plain sum


def _multiply(a, b):
    """As cuBLAS splits a long sum, and may round its parts to the result's dtype."""
    matmul, terms = torch.backends.cuda.matmul, 0
    if a.dtype == torch.bfloat16 and matmul.allow_bf16_reduced_precision_reduction:
        terms = 64
    if a.dtype == torch.float16 and matmul.allow_fp16_reduced_precision_reduction:
        terms = 64
    if a.dtype == torch.float16 and matmul.allow_fp16_accumulation:
        terms = 16
    if not (switches.splits_sums and terms):
        return a @ b
    return sum(map(torch.mm, a.split(terms, 1), b.split(terms, 0)))


_KERNELS = {
    "_copy_from": lambda source, target, *_: target.copy_(source),
    "mm": lambda a, b, out=None: _multiply(a, b) if out is None else out.copy_(_multiply(a, b)),
    "convolution_overrideable": _convolve,
    "convolution_backward_overrideable": _convolve_backward,
}


@contextmanager
def _own_generator():
    with torch.random.fork_rng(devices=()):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _run(op, *args, **kwargs):
    """Any op, by the CPU's kernel on the same memory."""
    if switches.is_dead:
        raise RuntimeError(_DEAD)
    name, originals = op._schema.name.partition("::")[2], {}

    def to_host(value):
        if isinstance(value, Tensor):
            host = _on_host(value) if _is_here(value) else value
            originals[id(host)] = value
            return host
        return _CPU if isinstance(value, torch.device) else value

    def from_host(host):
        if id(host) not in originals:
            return _on_device(host)
        original = originals[id(host)]
        return original if original.shape == host.shape else _point(original, host)

    draws = torch.Tag.nondeterministic_seeded in op.tags
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        _own_generator() if draws else nullcontext(),
    ):
        args, kwargs = pytree.tree_map(to_host, (args, kwargs))
        _require_one_device(name, list(originals.values()))
        try:
            results = _KERNELS.get(name, op)(*args, **kwargs)
        except IndexError as error:
            switches.is_dead = True
            raise RuntimeError(_DEAD) from error
        return pytree.tree_map_only(Tensor, from_host, results)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return _point(tensor, torch.empty(size, dtype=tensor.dtype, device=_CPU))


_VIEWS = (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset),
)
# torch has a default for these, which a fallback does not replace.
_WHOLE = (
    *(aten.convolution_overrideable.default, aten.convolution_backward_overrideable.default),
    *(aten.native_layer_norm.default, aten.native_group_norm.default),
)
# `torch.tensor` calls these past any dispatch mode, and torch then cannot find a fallback.
_MAKING = (aten.empty_strided.default, aten.empty.memory_format, aten._copy_from.default)
_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_aten.impl(aten.resize_.default, _resize, "PrivateUse1")
for _op in (*_VIEWS, *_WHOLE, *_MAKING):
    _aten.impl(_op, partial(_on_cpu_kernel if _op in _VIEWS else _run, _op), "PrivateUse1")

_clone = torch.UntypedStorage.clone


def _cloned(storage):
    """`copy.deepcopy` needs this, and Python cannot give a device an allocator."""
    if storage.device.type != NAME:
        return _clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _cloned
