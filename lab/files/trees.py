"""Named NumPy arrays from nested dicts and lists of arrays, torch tensors and numbers."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from lab.errors import LabError, first_line
from lab.files import layout, limits
from lab.files.layout import UNNAMED, Array, Contents
from lab.formats.arrays import is_tensor

_DEEPEST = 32
_BRANCH = object()


def every_leaf(tree: object, inside: Callable[[Any], Any] = lambda node: node) -> dict[str, Any]:
    """All that the tree holds, under dotted names. A list of numbers or of text is one leaf.

    So are None and an empty container. `inside` may give a dict for any other kind of container.
    """
    found = Contents()
    for visited, (name, leaf) in enumerate(_walk(tree, (), inside)):
        limits.TENSORS.check(visited, "It")
        if leaf is not _BRANCH:
            found.add(name, leaf)
    return found.tensors


def leaves(tree: object, inside: Callable[[Any], Any] = lambda node: node) -> dict[str, Any]:
    """The leaves that hold anything."""
    return {
        name: leaf
        for name, leaf in every_leaf(tree, inside).items()
        if not is_empty(leaf)
        and not (isinstance(leaf, list | tuple) and all(v is None for v in leaf))
    }


def is_empty(leaf: object) -> bool:
    """Whether it is None or a dict with no keys."""
    return leaf is None or (isinstance(leaf, Mapping) and not leaf)


def _walk(
    tree: object, path: tuple[str, ...], inside: Callable[[Any], Any]
) -> Iterator[tuple[str, Any]]:
    """Yields `_BRANCH` for each container, so that one which repeats itself meets the limit."""
    if len(path) > _DEEPEST:
        raise LabError(f"It is nested more than {_DEEPEST} deep. Give a flat dict of tensors.")
    tree = inside(tree)
    if isinstance(tree, set | frozenset) and _is_text(tree):
        tree = sorted(tree, key=str)
    if isinstance(tree, Mapping) and tree:
        children = iter(tree.items())
    elif isinstance(tree, list | tuple) and not (_is_text(tree) or _is_block(tree)):
        children = enumerate(tree)
    else:
        yield ".".join(path) or UNNAMED, tree
        return
    yield "", _BRANCH
    for key, child in children:
        name = str(key)[:1000] if not isinstance(key, tuple) else _tuple_name(key)
        yield from _walk(child, (*path, name), inside)


def _tuple_name(key: tuple[object, ...]) -> str:
    return ".".join("..." if isinstance(part, tuple) else str(part)[:100] for part in key[:10])


def _is_text(values: Iterable[Any]) -> bool:
    return all(isinstance(value, str | bytes | None) for value in values)


def _is_block(values: Sequence[Any]) -> bool:
    """Whether nested lists are numbers alone, in rows of one length."""
    if not (shape := listed_shape(values)):
        return False
    # One row can stand for many, so the size comes before the walk.
    limits.UNPACKED_BYTES.check(8 * layout.check_shape(shape, "A list"), "A list")
    rows = [values]
    for size in shape[1:]:
        rows = list({id(part): part for row in rows for part in row}.values())
        if not all(isinstance(row, list | tuple) and len(row) == size for row in rows):
            return False
    return all(issubclass(kind, Number) for row in rows for kind in set(map(type, row)))


def listed_shape(values: object) -> tuple[int, ...]:
    """The shape of nested lists of numbers, going by their first items; () for anything else."""
    shape: list[int] = []
    while isinstance(values, list | tuple) and values and len(shape) < _DEEPEST:
        shape.append(len(values))
        values = values[0]
    return tuple(shape) if isinstance(values, Number) else ()


def to_array(leaf: Any, name: str) -> Array:
    """An array of real numbers in the leaf's own dtype, sharing its memory where it can."""
    what = repr(name) if name else "The tensor"
    try:
        layout.check_shape([int(size) for size in getattr(leaf, "shape", listed_shape(leaf))], what)
        array = _from_torch(leaf, what) if is_tensor(leaf) else np.asarray(leaf)
    except LabError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"{what} is not an array of numbers: {first_line(error)}") from error
    if array.dtype.kind == "O":
        raise LabError(f"{what} is a {type(leaf).__name__}. Give arrays of numbers.")
    layout.check_real(array.dtype, what)
    return array


def _from_torch(tensor: Any, what: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        raise LabError(
            f"{what} is on the meta device and has no values. Give a real tensor or, if it is "
            "offloaded, give its module to lab.check_weights."
        )
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        limits.UNPACKED_BYTES.check(tensor.numel() * tensor.element_size(), what)
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype is torch.float4_e2m1fn_x2:
        return layout.unpack_fp4(tensor.view(torch.uint8).numpy())
    if tensor.is_floating_point() and tensor.element_size() <= 2:  # NumPy lacks most of these
        bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return np.asarray(bits.numpy()).view(layout.get_dtype(str(tensor.dtype)))
    return np.asarray(tensor.numpy())
