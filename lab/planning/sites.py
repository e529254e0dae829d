"""The nodes of an ONNX graph that read a weight matrix, and the ranges of what they meet."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.planning.sensitivity import MASK

_LEAST_TABLE = 1024  # elements; a smaller one is a list of constants, and no embedding


@dataclass(eq=False)
class Site:
    """A matmul, a convolution or a table of embeddings."""

    node: Node
    kind: Literal["matmul", "conv", "table"]
    weight: Array  # with a row for each output channel, or for each entry of a table
    bias: Array | None = None
    is_rectified: bool = False  # only a ReLU reads its result, so negative values do not count
    work: float = 0.0
    peaks: Tensor | None = None  # of each input channel
    input_range: tuple[float, float] = (0.0, 0.0)
    output_range: tuple[float, float] = (0.0, 0.0)

    @property
    def rows(self) -> Tensor:
        return torch.from_numpy(np.array(self.weight, order="C")).flatten(1)

    def observe(self, x: Tensor, y: Tensor) -> None:
        """Widen the ranges to hold one sample. A mask never sets a range."""
        if self.kind == "table" or not y.numel():
            return
        self.work += y.numel() * math.prod(self.weight.shape[1:])
        x, y = (t.where(t > MASK, 0).nan_to_num(0, 0) for t in (x, y))
        if self.kind == "matmul":
            peaks = x.abs().reshape(-1, x.shape[-1]).amax(0)
            self.peaks = peaks if self.peaks is None else self.peaks.maximum(peaks)
        else:
            self.input_range = _widened(self.input_range, x)
            self.output_range = _widened(self.output_range, y.relu() if self.is_rectified else y)

    def smoothing(self) -> Tensor:
        """What each input channel is divided by, and its weights multiplied by.

        It leaves both with the same peak, as SmoothQuant does at a strength of one half.
        """
        weights = self.rows.abs().amax(0)
        if self.peaks is None or not self.peaks.any() or not weights.any():
            return torch.ones_like(weights)
        # A channel that was silent in these samples may not be in others.
        peaks, weights = (t.clamp(min=t[t > 0].median() / 100) for t in (self.peaks, weights))
        return (peaks / weights).sqrt()


def find_sites(graph: Graph) -> dict[str, Site]:
    """By their nodes' names."""
    found = (_site(graph, node) for node in graph.nodes)
    return {site.node.name: site for site in found if site and site.weight.size}


def _site(graph: Graph, node: Node) -> Site | None:
    attributes = node.attributes
    first, weight, bias = (_constant(graph, name) for name in (*node.inputs, "", "", "")[:3])
    if node.op == "Gather" and first is not None and not attributes.get("axis", 0):
        is_table = first.ndim == 2 and first.size >= _LEAST_TABLE
        return Site(node, "table", first) if is_table else None
    if weight is None or (bias is None and any(node.inputs[2:])):
        return None
    if node.op == "Conv":
        readers = {reader.op for reader in graph.users(node.outputs[0])}
        is_rectified = readers == {"Relu"} and node.outputs[0] not in graph.outputs
        return Site(node, "conv", weight, bias, is_rectified)
    if node.op not in ("MatMul", "Gemm") or weight.ndim != 2 or attributes.get("transA"):
        return None
    weight = weight if attributes.get("transB") else weight.T
    if (alpha := attributes.get("alpha", 1.0)) != 1:
        weight = alpha * weight
    return Site(
        node, "matmul", weight, None if bias is None else attributes.get("beta", 1.0) * bias
    )


def _constant(graph: Graph, name: str) -> Array | None:
    """A float32 weight, also where it is tied to another through a transposition."""
    if name in graph.weights:
        return graph.weights[name] if graph.weights.data[name].dtype == np.float32 else None
    node = graph.producers.get(name)
    if node is None or node.op not in ("Identity", "Transpose"):
        return None
    source = _constant(graph, node.inputs[0])
    if source is None or node.op == "Identity":
        return source
    return source.transpose(node.attributes.get("perm"))


def _widened(limits: tuple[float, float], values: Tensor) -> tuple[float, float]:
    return min(limits[0], float(values.min())), max(limits[1], float(values.max()))
