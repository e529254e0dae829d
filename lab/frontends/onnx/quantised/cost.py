"""What quantising costs a graph's outputs, in the terms that fit each."""

import re
from collections.abc import Mapping

import numpy as np

from lab.engine.judge.cost import Kind, OutputCost, output_cost
from lab.frontends.onnx.loading.graph import Array, Graph
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.nodes.matching import family
from lab.results import Table

_LOGITS = re.compile("logit|score", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feat|pool|present|key|value|box|mel|wave", re.IGNORECASE)
_SCALING = (None, "Add", "Mul", "Reshape")  # what may stand between a last layer and its output
_VOCABULARY = 4096  # a last axis this long at every position is no hidden state's


def cost_of(graph: Graph, feeds: Feeds, name: str, actual: Array, expected: Array) -> OutputCost:
    """Padded positions are left out: nobody reads them, and their errors can dwarf the others'."""
    kind = kind_of(graph, name, expected.shape)
    side = "decoder_" if any(each.startswith("decoder_") for each in feeds) else ""
    mask = feeds.get(f"{side}attention_mask")
    if (
        mask is not None
        and mask.ndim == 2
        and expected.ndim == 3
        and actual.shape == expected.shape
    ):
        kept = mask[:, -expected.shape[1] :] == 1  # a decoder's mask covers its past too
        if kept.shape == expected.shape[:2] and kept.any() and np.isin(mask, (0, 1)).all():
            actual, expected = actual[kept], expected[kept]
    return output_cost([(actual, expected)], kind)


def kind_of(graph: Graph, output: str, shape: tuple[int, ...]) -> Kind:
    """Whether an output ranks classes, by its name or else by the layer that makes it."""
    node = graph.producers.get(output)
    while node and family(node) in _SCALING:
        inputs = (name for name in node.reads if name in graph.activations)
        node = graph.producers.get(next(inputs, ""))
    last = family(node) if node else None
    if last == "Softmax":
        is_over_classes = node and node.attributes.get("axis", -1) in (-1, len(shape) - 1)
        return "probabilities" if is_over_classes else "values"
    is_head = last == "MatMul" and (len(shape) == 2 or shape[-1:] >= (_VOCABULARY,))
    is_ranking = last == "LogSoftmax" or (is_head and not _FEATURES.search(output))
    return "logits" if is_ranking or _LOGITS.search(output) else "values"


def cost_table(costs: Mapping[str, Mapping[str, OutputCost]]) -> Table:
    """From each run's costs by output."""
    return Table(
        name="cost",
        title="What quantising costs",
        help="Against the float reference, without the positions that attention_mask pads. The "
        "error is RMS, over the output's RMS. Where an output looks like scores of classes: how "
        "often the best is the same, and KL in nats.",
        columns=("output", "run", "relative error", "SNR (dB)", "top-1 agreement", "KL"),
        rows=tuple(
            (name, label, cost.relative_error, cost.snr_db, cost.top1, cost.kl)
            for label, outputs in costs.items()
            for name, cost in outputs.items()
        ),
    )
