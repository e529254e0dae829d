"""A small network's activations as a simulated device would dump them, right and wrong."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lab.files.layout import get_dtype
from lab.requests.diff import Example

Dump = dict[str, NDArray[Any]]


def example_dumps(example: Example) -> tuple[Dump, Dump]:
    """The device's dump, and the fp32 one that is expected."""
    gain = 2.5e4 if example == "overflow" else 1.0
    expected = _network("fp32", gain)
    actual = _network(
        "fp16" if example == "overflow" else "bf16", gain, repeat_edges=example == "padding"
    )
    if example == "layout":
        actual = {f"module.{name}": x.transpose(0, 2, 3, 1) for name, x in actual.items()}
    if example == "hidden_bf16":
        actual = {name: x.astype(np.float32) for name, x in actual.items()}
    return actual, expected


def _network(dtype: str, gain: float, *, repeat_edges: bool = False) -> Dump:
    """Three convolutions with ReLUs between. The last one may pad by the wrong rule."""
    random = np.random.default_rng(0)
    x, dump = random.normal(size=(1, 8, 32, 32)), {}
    for layer in (1, 2, 3):
        weight = random.normal(scale=(gain if layer == 3 else 1) / 6, size=(8, 8, 3, 3))
        mode: Any = "edge" if repeat_edges and layer == 3 else "constant"
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], mode)
        windows = sliding_window_view(padded, (3, 3), axis=(2, 3))
        with np.errstate(over="ignore"):
            y = np.einsum("nchwij,ocij->nohw", windows, weight).astype(get_dtype(dtype))
        dump[f"conv{layer}"] = y
        x = np.maximum(y.astype(np.float64), 0)
    return dump
