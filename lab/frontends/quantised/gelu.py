"""ggml's GELU on the CPU, which looks its result up in a table of fp16 values by fp16 keys."""

import re
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from lab.arithmetic.internals import without_modes
from lab.engine.layers.layering import Layering, Observed
from lab.engine.tape.tape import Piece
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import get_format
from lab.frontends.quantised.products import active_noise

_NODE = re.compile(r"ffn_(moe_)?(geglu|gelu)-\d+")
_FP16 = get_format("fp16")


def is_ggml(seen: Observed) -> bool:
    """Whether the dumps have such a node, by llama.cpp's name for it."""
    return any(_NODE.fullmatch(tap.name) for tap in seen.taps)


def in_fp16(layering: Layering) -> Callable[[Piece], Piece]:
    """What gives a piece fp16's noise before and after each GELU, be it one op or a formula."""
    tape, pins = layering.tape, layering.found.pins
    edges = {node: (*node.reads, *node.results) for node in tape.nodes if node.name == "gelu"}
    for value, match in layering.found.matches.items():
        if _NODE.fullmatch(match.tap.name):
            piece = Piece.of(tape, {"": value}, {v: t for v, t in pins.items() if v < value})
            if edges.keys().isdisjoint(piece.nodes):
                edges[tape.producers[value]] = (*piece.feeds, value)

    def noisy(piece: Piece) -> Piece:
        values = (value for node in piece.nodes for value in edges.get(node, ()))
        return replace(piece, edits={**dict.fromkeys(values, _rounded), **piece.edits})

    return noisy


def _rounded(tensor: Tensor) -> Tensor:
    if not (noise := active_noise()):
        return tensor
    with without_modes():
        copy, level = tensor.contiguous().clone(), T.rounding_error * _FP16.unit_roundoff
        noise.perturb(copy, lambda: level * copy.abs().clamp(min=_FP16.min_normal))
    return copy
