"""What can be wrong with a quantiser's grid: its ends, its step, and how it rounds."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.onnx.budgets import Piece, unclipped
from lab.frontends.onnx.interpreting.interpreter import Values
from lab.frontends.onnx.loading.graph import Array, Node
from lab.frontends.onnx.measures import rms
from lab.frontends.onnx.nodes.differences import Difference
from lab.frontends.onnx.nodes.regions import Stretch
from lab.frontends.onnx.quantised.quantisers import output_grid, quantises
from lab.frontends.onnx.quantised.saturation import inputs_of
from lab.results import Cause

_WAYS = {
    "QuantizeLinear": "rounds to nearest",
    "Round": "rounds to nearest",
    "Floor": "rounds down",
    "Ceil": "rounds up",
    "Cast": "truncates toward zero",
}
_INTEGERS = {getattr(TensorProto, f"{u}INT{bits}") for u in ("", "U") for bits in (8, 16, 32, 64)}
_NEEDLESS = 4  # times the rounding error of a range that clips nothing
_TIE = 0.01  # steps; two sides that are this close may fall either side of a boundary


def clipping(stretch: Stretch, *, harmful_only: bool = False) -> list[Difference]:
    """The quantisers whose range is too narrow for what reaches them."""
    run, interpreter = stretch.runs.candidate, stretch.candidate.interpreter
    found = []
    for node in stretch.candidate.nodes:
        if not quantises(node) or (inputs := inputs_of(run, node)) is None:
            continue
        if (free := unclipped(interpreter, node, inputs)) is None or not free.numel():
            continue
        codes = interpreter.step(node, inputs)[node.outputs[0]].double()
        share = float(((free - codes).abs() > 1).double().mean())
        if share and (not harmful_only or _is_harmful(free.double().numpy(), codes.numpy())):
            text = (
                f"saturation: {100 * share:.3g}% of the values that reach {node.name} lie outside "
                "its range"
            )
            fix = "Calibrate it on data like these inputs."
            found.append(Difference(stretch.node, Cause(name="saturation", text=text, fix=fix)))
    return found


def _is_harmful(unclipped_codes: Array, codes: Array) -> bool:
    """A calibrator may clip a few values to make its steps finer.

    That does harm if it ruins the tensor, or loses far more than a full range would by rounding.
    """
    lost, size = rms(unclipped_codes - codes), float(unclipped_codes.std())
    rounding = max(np.ptp(unclipped_codes) / max(np.ptp(codes), 1), 1) / 12**0.5
    return bool(lost > min(T.ruinous * size, max(T.hopeless * size, _NEEDLESS * rounding)))


def swamping(stretch: Stretch) -> list[Difference]:
    """The quantisers whose range a mask has stretched, until other values fall between steps."""
    values, found = stretch.runs.candidate.everything, []
    for node in stretch.candidate.nodes:
        if not (grid := output_grid(node)):
            continue
        scale, codes = values.get(grid[0]), values.get(node.outputs[0])
        if scale is None or codes is None or scale.size != 1 or codes.dtype.kind not in "iu":
            continue
        step = float(scale.item())
        if step * 256**codes.itemsize < T.mask_from or (x := _unrounded(stretch, node)) is None:
            continue
        plain = x[np.abs(x) < T.mask_from].astype(np.float64)
        lost = rms(plain - np.round(plain / step) * step) / (rms(plain) or 1)
        if lost > T.ruinous and plain.size > np.count_nonzero(x >= T.mask_from):
            text = (
                f"its range takes in a value as large as a mask's, so one step is {step:.2g}, and "
                f"the other values, of size {rms(plain):.2g}, are {lost:.0%} lost"
            )
            fix = "Leave the mask and the sums with it in float, or mask with about -30."
            found.append(Difference(node, Cause(name="mask_range", text=text, fix=fix)))
    return found


def _unrounded(stretch: Stretch, node: Node) -> Array | None:
    """What a quantiser received. A fused op does not show that, but a float reference may."""
    if node.proto.op_type == "QuantizeLinear":
        return stretch.runs.candidate.values.get(node.inputs[0])
    is_shown = node.outputs[0] == stretch.tensor and not stretch.reference.is_quantised
    return stretch.reference()[stretch.tensor].numpy() if is_shown else None


class _Rounding(NamedTuple):
    node: Node
    before: Tensor  # both in steps from the zero point
    after: Tensor


def other_rounding(stretch: Stretch) -> list[Difference]:
    """Where both sides round the same numbers to one grid, they must agree but for ties."""
    pieces = stretch.reference, stretch.candidate
    ways = [{_WAYS[n.op] for n in piece.nodes if _rounds(piece, n)} for piece in pieces]
    if not all(ways) or len(ways[0] | ways[1]) == 1:
        return []
    reference, candidate = map(_last_rounding, pieces)
    if reference is None or candidate is None or reference.before.shape != candidate.before.shape:
        return []
    is_tie = (2 * reference.before - (2 * reference.before).round()).abs() <= 4 * _TIE
    is_same = (reference.before - candidate.before).abs() <= _TIE
    differs = is_same & ~is_tie & ((reference.after - candidate.after).abs() == 1)
    if not differs.any() or _WAYS[candidate.node.op] == _WAYS[reference.node.op]:
        return []
    before, actual, expected = (float(t[differs][0]) for t in (*candidate[1:], reference.after))
    text = (
        f"it {_WAYS[candidate.node.op]} where the reference {_WAYS[reference.node.op]}: "
        f"{before:.4g} steps become {actual:g}, not {expected:g}"
    )
    return [Difference(candidate.node, Cause(name="rounding_mode", text=text))]


def _rounds(piece: Piece, node: Node) -> bool:
    if node.op != "Cast":
        return node.op in _WAYS
    return piece.graph.formats([node]) != set() and node.attributes["to"] in _INTEGERS


def _last_rounding(piece: Piece) -> _Rounding | None:
    """The last node that really rounds some values."""
    found: list[_Rounding] = []

    def step(node: Node, inputs: Values) -> Values:
        outputs = piece.interpreter.step(node, inputs)
        if _rounds(piece, node):
            x, *grid = (inputs[name] for name in node.inputs if name)
            scale, zero_point = (*grid, torch.tensor(0))[:2] if grid else torch.tensor([1, 0])
            if scale.numel() == 1 and not torch.equal(x / scale, (x / scale).round()):
                after = outputs[node.outputs[0]].double() - zero_point
                found.append(_Rounding(node, x / scale, after))
        return outputs

    piece(step=step)
    return found[-1] if found else None
