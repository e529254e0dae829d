"""An ONNX graph with int8 products, or with weights in four, eight or sixteen bits."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from lab.arithmetic.weights import WeightFormat
from lab.errors import LabError
from lab.frontends.onnx.interpreting.interpreter import Values, carried
from lab.frontends.onnx.loading.graph import Graph, Node
from lab.frontends.onnx.loading.inputs import Feeds
from lab.planning import subject as s
from lab.planning.recipes import FourBitMatMul, IntegerConv, IntegerMatMul, Recipe, StoredWeights
from lab.planning.rewriting import GraphSubject, Writer, detached, in_runtime
from lab.planning.sensitivity import Sensitivity
from lab.planning.sites import Site, find_sites
from lab.planning.subject import Built, Choices, Layer

_KINDS = ("matmul", "conv", "table")
_EIGHT = StoredWeights()

RECIPES: Mapping[str, Mapping[str, Mapping[str, Recipe]]] = {  # by precision, kind and choice
    "int8": {
        "matmul": {
            s.NARROW: IntegerMatMul(),
            s.SMOOTHED: IntegerMatMul(smoothed=True),
            s.FINER: IntegerMatMul(per_token=True),
            s.BOTH: IntegerMatMul(smoothed=True, per_token=True),
            s.ALL_THREE: IntegerMatMul(smoothed=True, per_token=True, unsigned=True),
            s.WEIGHTS_ONLY: _EIGHT,
        },
        "conv": {s.NARROW: IntegerConv(), s.WEIGHTS_ONLY: _EIGHT},
        "table": {s.NARROW: _EIGHT},
    },
    "int4": {
        "matmul": {
            s.NARROW: FourBitMatMul(WeightFormat.of("int4")),
            s.FINER: FourBitMatMul(WeightFormat.of("int4-16")),
            s.EIGHT_BITS: _EIGHT,
        },
        "conv": {s.EIGHT_BITS: _EIGHT},
        "table": {s.EIGHT_BITS: _EIGHT},
    },
    "int8-weights": {kind: {s.NARROW: _EIGHT} for kind in _KINDS},
    "bf16": {kind: {s.NARROW: StoredWeights(WeightFormat.of("bf16"))} for kind in _KINDS},
}


class QuantisedGraph(GraphSubject):
    """Its layers are the nodes that read a weight matrix. All others stay in float32."""

    overhead = 0.0

    def __init__(self, graph: Graph, precision: str) -> None:
        super().__init__(graph)
        self.precision, self.recipes = precision, RECIPES[precision]
        self.share_of = "weights' products" if precision == "int8" else "weights"
        self.sites = find_sites(self.graph)
        if not self.sites:
            raise LabError(
                "The model has no MatMul, Gemm, Conv or embedding with float32 weights, outside "
                "any branch or loop. Give the float32 original, before any quantising or fusing."
            )

    def survey(self, samples: Sequence[Feeds], sensitivity: Sensitivity) -> list[Layer]:
        def observe(node: Node, inputs: Values) -> Values:
            outputs = self.step(node, inputs)
            if site := self.sites.get(node.name):
                site.observe(inputs[node.inputs[0]], outputs[node.outputs[0]])
            return outputs

        def tap(node: Node, inputs: Values) -> Values:
            outputs = self.step(node, inputs)
            if (site := self.sites.get(node.name)) and outputs[node.outputs[0]].numel():
                x, compute = inputs[node.inputs[0]].detach(), partial(self._compute, site, inputs)
                recipes = self.recipes[site.kind].items()
                variants = {choice: recipe.simulate(site, x, compute) for choice, recipe in recipes}
                return {n: sensitivity.tap(node.name, y, variants) for n, y in outputs.items()}
            return outputs

        for feeds in samples if self.precision == "int8" else ():
            self.run(feeds, observe)
        sensitivity.measure(partial(self.run, step=tap), samples)
        return [self._layer(site) for site in self.sites.values()]

    def build(self, choices: Choices) -> Built:
        out = Writer(self.graph)
        for node in self.graph.nodes:
            if (choice := choices.get(node.name, s.WIDE)) == s.WIDE:
                out.nodes.append(node.proto)
                continue
            site = self.sites[node.name]
            self.recipes[site.kind][choice].write(site, out)
            out.nodes[-1].name, out.nodes[-1].output[0] = node.name, node.outputs[0]
        file = out.finish()
        return Built([in_runtime(file)], len(file), file)

    def notes(self, choices: Choices) -> list[str]:
        notes = {
            "int8": "Its weights are scaled so that no pair of products can saturate 16 bits. So "
            "its accuracy does not depend on the CPU having VNNI, though its speed does. "
            "Batches larger than the samples share their scales more widely, and may lose more.",
            "int4": "Four-bit weights use MatMulNBits, an op of ONNX Runtime's own.",
            "bf16": "ONNX Runtime has no bf16 kernels for the CPU, so the file stores its weights "
            "in bf16 and computes in float32.",
        }
        found = [notes[self.precision]] if self.precision in notes else []
        kinds = {(self.sites[name].kind, choice) for name, choice in choices.items()}
        recipes = [self.recipes[kind].get(choice) for kind, choice in kinds if kind != "table"]
        if any(type(recipe) is StoredWeights for recipe in recipes):
            found.append(
                "Weights of 8 or 16 bits that meet float32 activations are decoded as the model "
                "loads. They make the file smaller, but save neither time nor memory."
            )
        return found

    def _compute(self, site: Site, inputs: Values, x: Tensor, rows: Tensor) -> Tensor:
        node = site.node
        if site.kind == "matmul":
            return x @ rows.T + (0 if site.bias is None else carried(site.bias, x.dtype))
        given = {node.inputs[0]: x, node.inputs[site.kind == "conv"]: rows.view(site.weight.shape)}
        result: Tensor = self.step(node, detached(inputs) | given)[node.outputs[0]]
        return result

    def _layer(self, site: Site) -> Layer:
        recipes, size = self.recipes[site.kind], site.weight.size
        if self.precision == "int8":
            costs, work = {choice: s.COSTS[choice] for choice in recipes}, site.work
        else:
            shape = len(site.weight), math.prod(site.weight.shape[1:])
            formats = {c: r.format for c, r in recipes.items() if isinstance(r, StoredWeights)}
            costs, work = {c: f.size(*shape) / (4 * size) for c, f in formats.items()}, size
        return Layer(
            site.node.name, site.node.op, size, work, costs | {s.WIDE: 1.0}, site.node.module
        )
