"""An MLX function or module, run once and judged as dumps. Only its user imports MLX."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from lab.arithmetic.internals import pytree
from lab.errors import LabError, first_line
from lab.files.layout import Array
from lab.files.trees import to_array
from lab.formats import format_of, get_format
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs
from lab.frontends.pytorch.references import referred
from lab.frontends.weights import grids
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Index, Stored

# The functions that read codes, each with its positional arguments.
_CODES, _FORMAT = ("w", "scales", "biases"), ("group_size", "bits", "mode")
_KERNELS = {
    "dequantize": (*_CODES, *_FORMAT),
    "quantized_matmul": ("x", *_CODES, "transpose", *_FORMAT),
    "gather_qmm": ("x", *_CODES, "lhs_indices", "rhs_indices", "transpose", *_FORMAT),
}


class Packed(NamedTuple):
    """A quantised matrix, as one of MLX's kernels takes it."""

    w: Any
    scales: Any
    biases: Any = None
    group_size: int | None = None
    bits: int | None = None
    mode: str = "affine"


def is_mlx(candidate: Any) -> bool:
    """A function that also refers to torch or NumPy is taken to convert its arguments itself."""
    if "mlx.core" not in sys.modules or not callable(candidate):
        return False
    if _package(candidate) == "mlx":
        return True
    packages = {_package(value) for _, value in referred(candidate)}
    return "mlx" in packages and packages.isdisjoint(("torch", "numpy"))


def as_tensors(tree: Any) -> Any:
    """With a tensor of the same dtype in place of each MLX array."""
    mx = sys.modules["mlx.core"]

    def converted(array: Any) -> Tensor:
        if array.dtype == mx.bfloat16:  # which NumPy lacks
            return converted(array.astype(mx.float32)).bfloat16()
        tensor = torch.from_numpy(np.array(array))
        return tensor.long() if array.dtype in (mx.int32, mx.uint32) else tensor

    return pytree.tree_map_only(mx.array, converted, tree)


def recorded_mlx(candidate: Callable[..., Any], inputs: Inputs) -> dict[str, Tensor]:
    """What each submodule returned, in the order of their ending, and then the outputs."""
    dumps: dict[str, Tensor] = {}
    with ExitStack() as stack:
        for name, layer in _layers(candidate):
            if name:
                stack.enter_context(_tapped(layer, name, dumps))
        args, kwargs = inputs.arguments({n: _as_array(t) for n, t in inputs.tensors.items()})
        try:
            returned = as_tensors(candidate(*args, **kwargs))
        except Exception as error:
            raise LabError(f"The candidate fails on these inputs: {first_line(error)}") from error
    return dumps | Outputs.of(returned).tensors


@contextmanager
def watched_kernels() -> Iterator[list[Packed]]:
    """The matrices that MLX's quantised kernels are given meanwhile, since codes have no format."""
    mx, seen = sys.modules["mlx.core"], list[Packed]()

    def call(kernel: Any, names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        result, given = kernel(*args, **kwargs), dict(zip(names, args, strict=False)) | kwargs
        seen.append(Packed(**{key: given[key] for key in Packed._fields if key in given}))
        return result

    watched: dict[str, Any] = {
        name: partial(call, getattr(mx, name), names) for name, names in _KERNELS.items()
    }
    with patch.multiple(mx, **watched):
        yield seen


def stored_mlx(
    candidate: Callable[..., Any],
    reference: Any,
    dumps: Mapping[str, Tensor],
    used: Sequence[Packed],
) -> Checkpoint | None:
    """Its weights, if any is quantised or is narrower than what the layers give."""
    mx, arrays, packed = sys.modules["mlx.core"], dict[str, Any](), dict[str, Packed]()
    for name, layer in _layers(candidate):
        own = {key: value for key, value in layer.items() if isinstance(value, mx.array)}
        prefix = f"{name}." if name else ""
        if "scales" in own and "bits" in vars(layer):
            parts = own["weight"], own["scales"], own.get("biases")
            mode = getattr(layer, "mode", "affine")
            packed[f"{prefix}weight"] = Packed(*parts, layer.group_size, layer.bits, mode)
        arrays |= {prefix + key: value for key, value in own.items() if not key.startswith("_")}
    if not _is_module(candidate):
        arrays |= _held(candidate, mx.array)
    names = {id(array): name for name, array in arrays.items()}
    for matrix in used:  # those that it does not hold are activations, or rows of a table
        if id(matrix.w) in names:
            packed.setdefault(names[id(matrix.w)], matrix)
    taken = {id(part) for matrix in packed.values() for part in matrix}
    arrays = {name: array for name, array in arrays.items() if id(array) not in taken}
    widest = max((t.itemsize for t in dumps.values() if t.is_floating_point()), default=0)
    floats = {n: array for n, array in arrays.items() if mx.issubdtype(array.dtype, mx.floating)}
    rows = {array.shape[:-1] for array in floats.values() if array.ndim > 1}
    # Words with a row of scales each are codes, for a kernel that could not be watched.
    raw = {n: a for n, a in arrays.items() if a.dtype == mx.uint32 and a.shape[:-1] in rows}
    if not (packed or raw) and all(array.itemsize >= widest for array in floats.values()):
        return None
    checkpoint = Checkpoint("candidate")
    checkpoint.add(_dequantised(name, matrix) for name, matrix in packed.items())
    checkpoint.add(Stored.plain(n, to_array(t, n)) for n, t in as_tensors(floats | raw).items())
    if Modules(reference).state():
        return checkpoint
    _refuse_loose_sources(checkpoint, reference)
    return None


def _refuse_loose_sources(checkpoint: Checkpoint, reference: Any) -> None:
    """Only a module's weights can be replaced by the stored ones. Loose ones must be those."""
    loose = [t.detach().cpu() for t in _held(reference, Tensor).values() if t.is_floating_point()]
    for name, stored in checkpoint.tensors.items():
        values = torch.tensor(stored.read(slice(None))).flatten().sort().values
        sources = [t.flatten().sort().values for t in loose if t.numel() == stored.size]
        if sources and not any(torch.allclose(t, values.to(t)) for t in sources):
            raise LabError(
                f"The candidate's {name} is stored narrow, and the reference holds other values "
                "outside any module. Give it as a torch module, or give it the dequantised weights."
            )


def _held(function: Any, kind: type) -> dict[str, Any]:
    """The arrays that it refers to, also in tuples, lists and dicts, each under one name."""
    found = {
        id(leaf): (".".join([name, *(pytree.keystr((key,)).strip(".[']") for key in path)]), leaf)
        for name, value in referred(function)
        for path, leaf in pytree.tree_leaves_with_path(value)
        if isinstance(leaf, kind)
    }
    return dict(found.values())


def _dequantised(name: str, matrix: Packed) -> Stored:
    """MLX decodes it, a few rows at a time."""
    mx, (codes, scales, biases, group_size, bits, mode) = sys.modules["mlx.core"], matrix
    format = {"group_size": group_size, "bits": bits, "mode": mode}
    parts = [p.reshape(-1, p.shape[-1]) for p in (codes, scales, biases) if p is not None]
    # MLX has defaults for each mode, which one decoded row shows.
    width = mx.dequantize(*(part[:1] for part in parts), **format).shape[-1]
    bits, block = 32 * codes.shape[-1] // width, (1, width // scales.shape[-1])
    if mode == "affine":
        grid = grids.integers(bits, block, format_of(as_tensors(scales[:1]).dtype))
        parts[1:] = (part.astype(mx.float32) for part in parts[1:])
    else:
        element = get_format("e2m1" if bits == 4 else "e4m3")
        grid = grids.floats(element, block, get_format("bf16"), name=mode)  # as its source may be
        grid = replace(grid, floor=2.0**-9) if mode == "nvfp4" else grid

    def read(index: Index) -> Array:
        rows = mx.array(np.arange(len(parts[0]))[index])
        return np.array(mx.dequantize(*(p[rows] for p in parts), **format).astype(mx.float32))

    return Stored(name, (*codes.shape[:-1], width), grid, width, read)


def _layers(candidate: Callable[..., Any]) -> list[tuple[str, Any]]:
    """Each submodule once. Where a function has several modules, their variables name them."""
    held: Any = [("", candidate)] if _is_module(candidate) else referred(candidate)
    roots = [(name, value) for name, value in held if _is_module(value)]
    found = {
        id(layer): (f"{root}.{name}".strip(".") if len(roots) > 1 else name, layer)
        for root, module in roots
        for name, layer in reversed(module.named_modules())
    }
    return list(found.values())


@contextmanager
def _tapped(layer: Any, name: str, dumps: dict[str, Tensor]) -> Iterator[None]:
    """MLX has no hooks, so the layer is of a recording subclass meanwhile."""
    kind = type(layer)
    calls: list[Any] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        result = kind.__call__(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, sys.modules["mlx.core"].array):
            calls.append(f"{name}#{len(calls) + 1}" if calls else name)
            dumps[calls[-1]] = as_tensors(first)
        return result

    layer.__class__ = type(kind.__name__, (kind,), {"__call__": call})
    try:
        yield
    finally:
        layer.__class__ = kind


def _as_array(tensor: Tensor) -> Any:
    mx, tensor = sys.modules["mlx.core"], tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return mx.array(tensor.float().numpy()).astype(mx.bfloat16)
    return mx.array(tensor.numpy())


def _is_module(value: Any) -> bool:
    return "mlx.nn" in sys.modules and isinstance(value, sys.modules["mlx.nn"].Module)


def _package(value: Any) -> str:
    """That of a Python module, or of a function or an object."""
    if _is_module(value):
        return "mlx"
    if isinstance(value, torch.nn.Module):
        return "torch"
    if isinstance(value, type(sys)):
        return value.__name__.partition(".")[0]
    return str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
