"""Which tensor of the candidate is which of the reference.

Names do not survive folding, quantising or another exporter, so this goes by structure and value.
The reference runs node by node. Each time that it finds a tensor's partner, it carries on from the
partner's value, so that a fault in one node does not estrange all that follow. A partner
whose values differ is only a guess, which later tensors may refute.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from lab.frontends.onnx.interpreting.interpreter import Interpreter, NodeError, Values, carried
from lab.frontends.onnx.interpreting.runs import Run, is_real
from lab.frontends.onnx.loading.graph import Graph, Node, coarsest
from lab.frontends.onnx.nodes.likeness import REACH, distance, following, is_refuted
from lab.frontends.onnx.quantised.quantisers import is_quantised, quantises

Pairs = dict[str, str]  # the candidate's tensor, by the reference's

_CLOSE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2, "quantised": 0.3}  # relative distances
_NEAR_TIE = 1.5
_ABSORBED = 3  # ops that one node may have taken in, as a Conv takes a norm and a ReLU
_FUTURE = 5  # steps of structure that tell siblings apart, such as query, key and value
_QUANTISING = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_CARRYING = ("Cast", "CastLike", "Identity", "Dropout")
_FAMILIES = {"Conv": "Conv", "Gemm": "MatMul", "MatMul": "MatMul", "Flatten": "Reshape"}


def family(node: Node) -> str | None:
    """The plain op behind a fused or quantised one. None if it only passes values along."""
    op = node.proto.op_type
    if op in _QUANTISING or op in _CARRYING:
        return None
    return next(
        (name for part, name in _FAMILIES.items() if part in op), op.removeprefix("QLinear")
    )


def match(candidate: Run, reference: Run, ports: Pairs) -> Pairs:
    """Every pair that can be found, beyond the inputs and outputs that `ports` gives."""
    matcher = _Matcher(candidate, reference, ports)
    feeds = {name: candidate.values[ports[name]] for name in reference.graph.inputs}
    with suppress(NodeError):  # after a fault that changes a shape, the rest stays unmatched
        matcher.interpreter.run(feeds, step=matcher.step)
    return matcher.pairs


class _Matcher:
    def __init__(self, run: Run, free_running: Run, ports: Pairs) -> None:
        self.run, self.free_running, reference = run, free_running, free_running.graph
        self.candidate, self.reference = run.graph, reference
        self.interpreter = Interpreter(reference)
        self.pairs, self.taken = dict(ports), set(ports.values())
        # By the reference's tensor, the partners of the nearest matched ones that it comes from.
        self.sources = {name: frozenset([ports[name]]) for name in reference.inputs}
        self.decoded: dict[str, str] = {}  # matched tensors, by the form that others read instead
        self.products = Counter[str]()  # matmuls and convolutions since those
        formats = self.candidate.formats(self.candidate.nodes) | reference.formats(reference.nodes)
        quantised = is_quantised(self.candidate) or is_quantised(reference)
        self.close = _CLOSE["quantised" if quantised else coarsest(formats)]

    def step(self, node: Node, inputs: Values) -> Values:
        outputs = self.interpreter.step(node, inputs)
        sources = frozenset().union(*(self.sources.get(name, ()) for name in node.reads))
        for name, value in outputs.items():
            if name not in self.reference.activations:
                continue
            unmatched = (read for read in node.reads if read not in self.pairs)
            self.products[name] = _is_product(node) + sum(self.products[read] for read in unmatched)
            can_pair = name not in self.pairs and isinstance(value, Tensor) and value.numel() > 0
            if can_pair and node.op not in _CARRYING and _is_at_rest(self.reference, name):
                options = self._partners(node, name, value, sources)
                partner = next((n for n in options if self._may_be(name, value, n)), None)
                is_early = partner is not None and (
                    self._is_clipped_early(name, partner) or self._fits_later(name, value, partner)
                )
                if partner is not None and not is_early:
                    self.pairs[name] = partner
                    self.taken.add(partner)
                    for form in _other_forms(self.candidate, partner) if is_real(value) else ():
                        self.taken.add(form)
                        self.decoded[form] = partner
            if name in self.pairs and self.pairs[name] in self.run.values:
                outputs[name] = carried(self.run.real(self.pairs[name]), torch.float64)
                self.sources[name] = frozenset([self.pairs[name]])
            else:
                self.sources[name] = sources
        return outputs

    def _may_be(self, name: str, value: Tensor, other: str) -> bool:
        """Whether the candidate's tensor is close to the reference's, or a faulty copy of it."""
        if distance(value.numpy(), self.run.real(other)) <= self.close:
            return True
        return not is_refuted(self.run, other, self.free_running, name, self.close)

    def _partners(
        self, node: Node, name: str, value: Tensor, sources: frozenset[str]
    ) -> Iterator[str]:
        """A namesake in the same place; then the closest in value; then the likest in structure."""
        ahead, future = self._ahead(sources), _future(self.reference, name, 1)

        def is_in_place(other: str) -> bool:
            goes_alike = not future.isdisjoint(_future(self.candidate, other, 1))
            behind = {self.decoded.get(n, n) for n in self._behind(other) & self.taken}
            return goes_alike and behind == sources

        for other in ahead:
            origin = _origin(self.candidate, other)
            is_namesake = origin.name == node.name and origin.op == node.op
            is_placed = is_namesake and self._is_of_kind(other, value) and is_in_place(other)
            if is_placed and self._is_laid_out_alike(node, value, other):
                yield other
        nearby = [n for n in ahead if self._is_of_kind(n, value)]
        shaped = [n for n in nearby if self.run.values[n].shape == value.shape]
        gaps = {other: self._misfit(name, value, other) for other in shaped}
        if close := [other for other in shaped if gaps[other] <= self.close]:
            # A residual stream changes little, so a later layer's is nearly as close.
            skipped = {n: max(self._products(n) - self.products[name], 0) for n in close}
            yield min(close, key=lambda other: gaps[other] * _NEAR_TIE ** skipped[other])

        def likeness(other: str) -> tuple[bool, int, float]:
            unshared = _future(self.reference, name, _FUTURE) ^ _future(
                self.candidate, other, _FUTURE
            )
            return (
                family(_origin(self.candidate, other)) == family(node),
                -len(unshared),
                -gaps[other],
            )

        in_place = list(filter(is_in_place, nearby))
        # With more products before it, it is a later layer's that happens to go on alike.
        most = max(self.products[name], 1)
        alike = [other for other in in_place if other in gaps and self._products(other) <= most]
        if earliest := [other for other in alike if self._behind(other).isdisjoint(alike)]:
            yield max(earliest, key=likeness)
            return
        # A wrong window changes the shape as well.
        is_window = node.op.startswith("Conv") or node.op.endswith("Pool")
        same_op = [other for other in in_place if _origin(self.candidate, other).op == node.op]
        if is_window and len(same_op) == 1 and len(self.reference.users(node.inputs[0])) == 1:
            yield same_op[0]

    def _is_laid_out_alike(self, node: Node, value: Tensor, other: str) -> bool:
        """Whether a namesake has the same axes and rows as the reference's tensor.

        Nodes keep their names when a transpose is pushed through them, or their input is cut up.
        """
        reference_ops, candidate_ops = (
            Counter(n.op for n in nodes if n.outputs[0] in graph.activations and family(n))
            for graph, nodes in (
                (self.reference, self.reference.between(self.pairs.__contains__, node.outputs[:1])),
                (self.candidate, self.candidate.between(self.taken.__contains__, [other])),
            )
        )
        if self.run.values[other].shape != value.shape:
            return reference_ops == candidate_ops
        return node.op == "Transpose" or reference_ops["Transpose"] == candidate_ops["Transpose"]

    def _is_of_kind(self, other: str, value: Tensor) -> bool:
        if other not in self.run.values or not _is_at_rest(self.candidate, other):
            return False
        return (self.run.real(other).dtype.kind == "f") == value.is_floating_point()

    def _ahead(self, sources: frozenset[str]) -> list[str]:
        """The candidate's unmatched tensors that follow from some matched ones, nearest first."""
        decoded = {name for name, of in self.decoded.items() if of in sources}
        return following(self.candidate, sorted(sources | decoded), self.taken)

    def _behind(self, name: str) -> set[str]:
        """What one of the candidate's tensors comes from, back to the nearest matched ones."""
        seen: set[str] = set()
        pending = [name]
        while pending and len(seen) <= REACH:
            for read in self.candidate.producers[pending.pop()].reads:
                if read in self.candidate.activations and read not in seen:
                    seen.add(read)
                    pending += [] if read in self.taken else [read]
        return seen

    def _products(self, name: str) -> int:
        """The candidate's matmuls and convolutions between the nearest matched tensors and one."""
        made = (self._behind(name) - self.taken) | {name}
        return sum(
            _is_product(self.candidate.producers[n]) for n in made if n in self.candidate.producers
        )

    def _is_clipped_early(self, name: str, partner: str) -> bool:
        """A quantiser before a ReLU may have the range of what comes after it."""
        node = self.candidate.producers[partner]
        is_coded = quantises(node) or node.proto.op_type == "DequantizeLinear"
        users = {user.op for user in self.reference.users(name)}
        return is_coded and users in ({"Relu"}, {"Clip"}) and name not in self.reference.outputs

    def _fits_later(self, name: str, value: Tensor, partner: str) -> bool:
        """Whether the partner is closer still to what the reference's next few ops make of it."""
        gap, margin = self._misfit(name, value, partner), 1.0
        for _ in range(_ABSORBED):
            users = self.reference.users(name)
            if len(users) != 1 or _has_successor(self.candidate, partner, users[0]):
                return False
            others = [read for read in users[0].reads if read != name]
            if not self.reference.activations.isdisjoint(others) or not self._are_constant(others):
                return False
            if self._holds_bias(partner, name, users[0]):
                return True
            if _has_yet_to_apply(self.candidate, partner, users[0]):
                margin = _NEAR_TIE  # a wrong partner may come a little closer by chance
            nodes = self.reference.between(name.__eq__, users[0].outputs[:1])
            feeds, name = {name: value}, users[0].outputs[0]
            value = self.interpreter.run(feeds, wanted=[name], nodes=nodes)[name]
            if is_real(value) and margin * self._misfit(name, value, partner) < gap:
                return True
        return False

    def _holds_bias(self, partner: str, name: str, user: Node) -> bool:
        """Whether the partner's node has a place for the bias that the reference adds next.

        If that bias is lost, the partner equals the tensor before it, and is no less at fault.
        """
        origin = _origin(self.candidate, partner)
        has_place = origin.op in ("Conv", "Gemm") or origin.op.endswith("Normalization")
        adds_later = _has_yet_to_apply(self.candidate, partner, user)
        is_apart = user.op == "Add" and self.reference.producers[name].op != origin.op
        goes_alike = _future(self.reference, user.outputs[0], 1) & _future(
            self.candidate, partner, 1
        )
        return has_place and is_apart and not adds_later and bool(goes_alike)

    def _are_constant(self, names: list[str]) -> bool:
        """Whether tensors follow from the weights alone, and not from an input's shape."""
        nodes = self.reference.between(self.reference.activations.__contains__, names)
        return all(self.reference.activations.isdisjoint(node.reads) for node in nodes)

    def _misfit(self, name: str, value: Tensor, other: str) -> float:
        """Their relative distance. Noise can swamp a small bias, so structure breaks near ties."""
        if (gap := distance(value.numpy(), self.run.real(other))) == math.inf:
            return gap
        goes_alike = _future(self.reference, name, 1) & _future(self.candidate, other, 1)
        return gap if goes_alike else _NEAR_TIE * gap + 1e-12


def codes_behind(graph: Graph, name: str) -> str | None:
    """The codes that a tensor was decoded from, if other nodes read them too."""
    node = graph.producers.get(name)
    if node is None or node.proto.op_type != "DequantizeLinear":
        return None
    codes = node.inputs[0]
    return codes if codes in graph.activations and len(graph.users(codes)) > 1 else None


def _other_forms(graph: Graph, name: str) -> list[str]:
    """A tensor's codes, or what is decoded from it, where nodes read both."""
    users = graph.users(name) if len(graph.users(name)) > 1 else ()
    decoded = [node.outputs[0] for node in users if node.proto.op_type == "DequantizeLinear"]
    return [*filter(None, [codes_behind(graph, name)]), *decoded]


def _is_product(node: Node) -> bool:
    return family(node) in ("Conv", "MatMul")


def _is_at_rest(graph: Graph, name: str) -> bool:
    """Whether a tensor is past any quantiser that follows its op, which belongs to that op."""
    users = {node.proto.op_type for node in graph.users(name)}
    made_by = graph.producers[name].proto.op_type
    is_passing = made_by == "QuantizeLinear" and users == {"DequantizeLinear"}
    return not (users == {"QuantizeLinear"} or is_passing or made_by == "DynamicQuantizeLinear")


def _origin(graph: Graph, name: str) -> Node:
    """The node that computed a tensor's values, before any casts and quantisers."""
    node = graph.producers[name]
    while family(node) is None and node.inputs[0] in graph.producers:
        node = graph.producers[node.inputs[0]]
    return node


def _successors(graph: Graph, name: str) -> Iterator[Node | None]:
    """The nodes that compute with a tensor's values, and None if it is an output."""
    pending = [name]
    while pending:
        name = pending.pop()
        if name in graph.outputs:
            yield None
        for node in graph.users(name):
            if family(node) is None:
                pending.append(node.outputs[0])
            else:
                yield node


def _has_successor(graph: Graph, name: str, like: Node) -> bool:
    """Whether a tensor goes on to a node of the same name and op."""
    return any(n and (n.name, n.op) == (like.name, like.op) for n in _successors(graph, name))


def _has_yet_to_apply(graph: Graph, name: str, like: Node) -> bool:
    """Whether a tensor goes on to the same op with a constant, as to the sum with a bias."""
    return any(
        node and node.op == like.op and not graph.activations.issuperset(node.reads)
        for node in _successors(graph, name)
    )


def _future(graph: Graph, name: str, steps: int) -> set[tuple[str | None, ...]]:
    """The sequences of ops that a tensor goes through next."""
    paths: set[tuple[str | None, ...]] = set()
    for node in _successors(graph, name):
        step = family(node) if node else None
        paths.add((step,))
        if node and steps > 1:
            paths |= {(step, *rest) for rest in _future(graph, node.outputs[0], steps - 1)}
    return paths
