"""Confirming a ranking from outside: put one layer back in float, and run ONNX Runtime."""

import numpy as np
import onnx

from lab.frontends.onnx.runtimes.session import Session


def output_error(model, original, feeds):
    """RMS, as a share of the original's output."""
    actual, expected = (next(iter(Session(m).run(feeds).values())) for m in (model, original))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def with_float_node(quantised, original, name):
    """A dynamically quantised model with one node of the original in place of its own."""
    node = next(n for n in original.graph.node if n.name == name.removesuffix("_quant"))
    restored = onnx.ModelProto()
    restored.CopyFrom(quantised)
    maker = next(n for n in restored.graph.node if n.output[0] == node.output[0])
    maker.CopyFrom(node)
    restored.graph.initializer.extend(w for w in original.graph.initializer if w.name in node.input)
    return restored
