"""What a graph's budget needs beyond rounding noise: its quantisers, and its unmodelled ops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import torch
from onnx import TensorProto, helper
from torch import Tensor

from lab.engine.budget.reference import Reference, Tensors
from lab.frontends.onnx.interpreting.fallbacks import Fallback, unmodelled_error
from lab.frontends.onnx.interpreting.interpreter import Inside, Interpreter, Step, Values, carried
from lab.frontends.onnx.interpreting.runs import is_real
from lab.frontends.onnx.loading.bodies import at_any_depth
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.frontends.onnx.measures import gap
from lab.frontends.onnx.quantised.quantisers import (
    casts_codes,
    codes_read,
    fused_block_size,
    is_quantised,
    is_stored,
    output_grid,
    output_type,
    picks_codes,
    quantises,
)
from lab.frontends.onnx.rules import Codes
from lab.frontends.onnx.rules.packed import with_int8_blocks
from lab.requests import Arithmetic

_SHARED = 0.25  # steps by which values within one step are all off, on average
_SLOPED = 0.1  # the same of those that change grids, at one standard deviation
_COARSER = 2  # times a fused op's scale, to see that far past its range


@dataclass(frozen=True)
class Piece:
    """Some nodes of a graph with their feeds: a program, as the verdict takes one."""

    interpreter: Interpreter
    nodes: Sequence[Node]
    feeds: Mapping[str, Array]
    results: Mapping[str, str]  # the graph's tensor, by the name that it is judged under

    @classmethod
    def whole(cls, graph: Graph, feeds: Mapping[str, Array], results: Mapping[str, str]) -> "Piece":
        return cls(Interpreter(graph), graph.nodes, feeds, results)

    @property
    def graph(self) -> Graph:
        return self.interpreter.graph

    @property
    def is_quantised(self) -> bool:
        return is_quantised(self.graph, self.nodes)

    @property
    def fallbacks(self) -> list[Fallback]:
        """Of its nodes that have run without a rule."""
        known = self.interpreter.fallbacks
        return [known[node] for _, node in at_any_depth(self.graph, self.nodes) if node in known]

    def with_tensor(self, name: str, values: Array) -> "Piece":
        """A copy that is fed these values, in place of a weight or of a node's result."""
        nodes = [node for node in self.nodes if name not in node.outputs]
        return replace(self, nodes=nodes, feeds={**self.feeds, name: values})

    def with_attribute(
        self, node: Node, name: str, value: Any, opset: int | None = None
    ) -> "Piece":
        """A copy in which one node has another attribute, as an opset means it.

        None stands for the attribute's default, and for the graph's own opset.
        """

        def changed(each: Node) -> Node:
            given = each.attributes | {name: value}
            attributes = {k: v for k, v in given.items() if v is not None}
            return replace(each, attributes=attributes, opset=opset)

        nodes = [changed(each) if each.outputs == node.outputs else each for each in self.nodes]
        return replace(self, nodes=nodes)

    def __call__(self, dtype: torch.dtype = torch.float64, step: Any = None) -> dict[str, Tensor]:
        values = self.interpreter.run(self.feeds, dtype, self.results.values(), self.nodes, step)
        codes = {node.outputs[0] for node in self.nodes if quantises(node)}
        # A code may be one step off where its value was near a tie, so it is judged as a float.
        return {
            label: values[name].to(dtype) if name in codes else values[name]
            for label, name in self.results.items()
        }


@dataclass(frozen=True)
class Dither:
    """Draws what a piece's quantisers and unmodelled ops may do to its results.

    Against a float reference, rounding the weights and clipping at a range are costs too. Against
    the graph's own meaning, they are part of what is expected.
    """

    piece: Piece
    roundoff: float
    against_float: bool
    unit: float = 1.0  # what 1 in the piece's results is worth to the budget
    _dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of what nodes read, undithered

    @cached_property
    def _plain(self) -> dict[str, Tensor]:
        def steps(interpreter: Interpreter) -> Step:
            def step(node: Node, inputs: Values) -> Values:
                self._dtypes.update({n: x.dtype for n, x in inputs.items() if torch.is_tensor(x)})
                return interpreter.step(node, inputs, inside=Inside(steps))

            return step

        return self.piece(step=steps(self.piece.interpreter))

    def draw(self, seed: int) -> dict[str, Tensor]:
        """How far each result moves. One whose shape changes too is left out."""
        plain = self._plain
        moved = self.piece(step=self._steps(seed)(self.piece.interpreter))
        return {
            name: self.unit * (moved[name].double() - y.double())
            for name, y in plain.items()
            if moved[name].shape == y.shape
        }

    def _steps(self, seed: int) -> Callable[[Interpreter], Step]:
        random = torch.Generator().manual_seed(seed)
        is_deployed = self.piece.nodes is self.piece.graph.nodes

        def shaken(values: Tensor, width: Tensor | float = 1.0) -> Tensor:
            return values.double() + (torch.rand(values.shape, generator=random) - 0.5) * width

        def whole(name: str, values: Any) -> Any:
            """Dithered codes in their own type again, which an op without a rule insists on."""
            dtype = self._dtypes.get(name)
            if dtype is None or dtype == values.dtype or dtype.is_floating_point:
                return values
            limits = torch.iinfo(dtype)
            return shaken(values).round().clamp(limits.min, limits.max).to(dtype)

        def step(interpreter: Interpreter, node: Node, inputs: Values) -> Values:
            graph, fallback = interpreter.graph, interpreter.fallbacks.get(node)
            if self.against_float:
                codes_in = node.inputs if casts_codes(graph, node) else codes_read(node)
                weights = [name for name in codes_in if is_stored(graph, name)]
                inputs = inputs | {
                    n: shaken(inputs[n], _step(graph, n, inputs[n])) for n in weights
                }
            if is_deployed and (size := fused_block_size(graph, node)):
                left = node.inputs[0]
                inputs = inputs | {left: with_int8_blocks(inputs[left], size, inside.codes)}
            if fallback:
                inputs = {name: whole(name, values) for name, values in inputs.items()}
            outputs = interpreter.step(node, inputs, inside=inside)
            first = node.outputs[0]
            if quantises(node):
                codes = unclipped(interpreter, node, inputs) if self.against_float else None
                codes = (
                    outputs[first]
                    if codes is None
                    else codes + _quantisation_bias(node, inputs, codes)
                )
                return outputs | {first: shaken(codes, _step(graph, first, codes))}
            if self.against_float and node is self.piece.nodes[-1] and picks_codes(graph, node):
                return {first: shaken(outputs[first])}  # else their reader would shake them
            if not fallback:
                return outputs
            level = 12**0.5 * unmodelled_error(node, inputs, self.roundoff)
            real = {name: y for name, y in outputs.items() if is_real(y)}
            return outputs | {n: shaken(y, level * (y.abs() + _rms(y))) for n, y in real.items()}

        def steps(interpreter: Interpreter) -> Step:
            return partial(step, interpreter)

        inside = Inside(steps, Codes(shaken, shaken) if self.against_float else Codes(shaken))
        return steps


def unclipped(interpreter: Interpreter, node: Node, inputs: Values) -> Tensor | None:
    """An integer quantiser's codes if its range had no end.

    A range that starts at zero stands in for a ReLU, and keeps that end, except on an input.
    """
    if not output_grid(node):
        return None
    codes: Tensor = interpreter.step(node, inputs)[node.outputs[0]]
    if codes.is_floating_point():
        return None
    if node.proto.op_type != "QuantizeLinear":
        return _unclipped_fused(interpreter, node, inputs, codes)
    wide = replace(node, attributes=node.attributes | {"output_dtype": TensorProto.INT32})
    free: Tensor = interpreter.step(wide, inputs)[node.outputs[0]]
    code = output_type(interpreter.graph, node) or TensorProto.UINT8
    lowest = int(ml_dtypes.iinfo(helper.tensor_dtype_to_np_dtype(code)).min)
    zero_point = inputs.get((*node.inputs, "")[2], torch.zeros(()))
    is_relu = bool((zero_point == lowest).all()) and node.inputs[0] in interpreter.graph.producers
    return free.clamp(min=lowest) if is_relu else free


def _unclipped_fused(interpreter: Interpreter, node: Node, inputs: Values, codes: Tensor) -> Tensor:
    """A fused op has no wider type, so codes at its range's ends are read off a coarser grid."""
    scale, zero_point = (*output_grid(node), "")[:2]
    if node.inputs.count(scale) > 1:  # it keeps an input's grid, which that input fits
        return codes.long()
    coarse = interpreter.step(node, inputs | {scale: inputs[scale] * _COARSER})[node.outputs[0]]
    zero = int(inputs.get(zero_point, 0))
    estimate, limits = (coarse.long() - zero) * _COARSER + zero, torch.iinfo(codes.dtype)
    is_past = (estimate - estimate.clamp(limits.min, limits.max)).abs() > _COARSER / 2
    return torch.where(is_past, estimate, codes.long())


def _quantisation_bias(node: Node, inputs: Values, codes: Tensor) -> Tensor | float:
    """The part of a quantiser's error, in steps, that follows its input in a straight line.

    Values that are all but equal round the same way, and codes keep their number on a near grid.
    """
    if node.proto.op_type != "QuantizeLinear":  # a fused op does not show what it rounds
        centred = codes.double() - codes.double().mean()
        return _SHARED if _rms(centred) < 1 else _SLOPED * centred / _rms(centred)
    x, scale = (inputs[name] for name in node.inputs[:2])
    if scale.numel() > 1:
        return 0.0
    steps: Tensor = x / scale
    error, centred = steps.round() - steps, steps - steps.mean()
    slope = ((error * centred).sum() / centred.square().sum()).nan_to_num(0, 0, 0)
    return (error.mean() + slope * centred).nan_to_num(0, 0, 0)


def _step(graph: Graph, name: str, codes: Tensor) -> Tensor | float:
    """The gap between neighbouring codes, which in a float format grows with their size."""
    dtype = helper.tensor_dtype_to_np_dtype(graph.types.get(name, TensorProto.INT8))
    return codes.abs() * float(ml_dtypes.finfo(dtype).eps) if "float" in dtype.name else 1.0


def _rms(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0).square().mean().sqrt()


class GraphReference(Reference):
    """A Reference whose samples include the dither of its piece, and of a quantised candidate.

    `faces_float` says that the candidate is another graph, with no quantisers. `least_error` is
    the share by which a runtime's approximate kernels may move any result.
    """

    def __init__(
        self,
        piece: Piece,
        arithmetic: Arithmetic,
        seed: int,
        candidate: Piece | None = None,
        faces_float: bool = False,
        candidate_unit: float = 1.0,
        expected: Tensors | None = None,
        least_error: float = 0.0,
    ) -> None:
        super().__init__(piece, arithmetic, seed, expected=expected or piece())
        roundoff = arithmetic.storage_format.unit_roundoff
        self._dithers, self._least_error = [], least_error
        if piece.is_quantised or piece.fallbacks:
            self._dithers.append(Dither(piece, roundoff, faces_float))
        if candidate is not None:
            self._dithers.append(
                Dither(candidate, roundoff, not piece.is_quantised, candidate_unit)
            )
        self._is_quantised = any(dither.piece.is_quantised for dither in self._dithers)

    def pairs(self, indices: range) -> Iterator[tuple[Tensors, Tensors]]:
        for index in indices:
            draws = [dither.draw(self.seed * 1024 + index) for dither in self._dithers]
            if self._least_error:
                draws.append(self._approximation(index))
            is_moved = all(
                any(n in draw and draw[n].any() for draw in draws) for n in self.expected
            )
            if self._is_quantised and is_moved and self.arithmetic.name == "fp32":
                plus, minus = dict(self.expected), dict(self.expected)  # steps dwarf its rounding
            else:
                plus, minus = map(dict, next(super().pairs(range(index, index + 1))))
            for name, move in (item for draw in draws for item in draw.items()):
                if move.shape == plus[name].shape == minus[name].shape:
                    plus[name] = plus[name] + self.gain * move
                    # On one side only, a move counts as a flip, as that of an index is.
                    minus[name] = minus[name] - self.gain * move * is_real(self.expected[name])
            yield plus, minus

    def _approximation(self, index: int) -> dict[str, Tensor]:
        """Such an error is partly scattered, and partly the same in every element."""
        random = torch.Generator().manual_seed(self.seed * 1024 + index)
        finite = {name: y.nan_to_num(0, 0, 0) for name, y in self.expected.items() if is_real(y)}
        return {
            name: self._least_error * y * (1 + torch.randn(y.shape, generator=random))
            for name, y in finite.items()
        }

    @cached_property
    def own_runs(self) -> dict[bool, Tensors]:
        """Torch's native kernels have no bearing on a graph."""
        return {False: self.emulated(self.arithmetic)}


def tensors(values: Mapping[str, Array]) -> dict[str, Tensor]:
    """Arrays as tensors, with their floats in float64."""
    return {name: carried(value, torch.float64) for name, value in values.items()}


def covers(reference: Reference, values: Mapping[str, Tensor]) -> bool:
    """Whether the values that the reference has a budget for are all within it."""
    budgets = reference.budgets()
    for name in values.keys() & budgets.keys():
        actual, expected = values[name].numpy(), reference.expected[name].numpy()
        if actual.shape != expected.shape:
            return False
        error = torch.from_numpy(gap(actual, expected))
        if not (error.isfinite().all() and budgets[name].covers(error)):
            return False
    return True
