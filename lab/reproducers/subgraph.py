"""The reproducer of a `lab.check_onnx`: the culprit's nodes as a model of their own."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from lab.engine.budget.reference import Reference
from lab.errors import LabError
from lab.frontends.onnx.budgets import GraphReference, Piece
from lab.frontends.onnx.culprit import Culprit
from lab.frontends.onnx.interpreting.interpreter import Interpreter, carried
from lab.frontends.onnx.interpreting.runs import attempt
from lab.frontends.onnx.loading.graph import Array, Graph
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.base import OnnxRuntime, Runtime
from lab.frontends.onnx.runtimes.openvino import OpenVino
from lab.frontends.onnx.runtimes.session import CPU
from lab.progress import Progress
from lab.reproducers.folder import Draft, UncapturedError, script
from lab.reproducers.half_subgraph import in_float32
from lab.reproducers.shrinking import Case, Cut, cut_from, smallest, widened

_MOST_AXES = 8  # so that a short vector of int64 is taken for a shape
_LISTED_BYTES = 100_000  # that the reference's model may add, or else as much as the culprit's


def drafts(
    answer: str,
    progress: Progress,
    *,
    culprits: Sequence[Culprit],
    refused: tuple[Graph, Feeds] | None,
    is_emulated: bool,
    runtime: Runtime,
    seed: int,
) -> Iterator[Draft]:
    if not isinstance(runtime, OnnxRuntime | OpenVino):
        raise UncapturedError(f"a script cannot call {runtime.name}")
    for culprit in _forms(culprits[: 1 if is_emulated else None]):
        with suppress(LabError):  # the runtime refuses the nodes by themselves
            full = Subgraph(culprit.candidate, culprit.reference, culprit, runtime, seed)
            if small := smallest(full, progress):
                scope = f"culprit.onnx is {culprit.name}, and reproduce.npz what that received"
                yield _draft([answer, scope + cut_from(full, small)], small)
    if refused:
        yield _refusal(answer, *refused, runtime)
    if is_emulated:
        raise UncapturedError(f"its fault shows only in an emulation, and not in {runtime.name}")
    if not culprits and not refused:
        raise UncapturedError("no values differ: the model's declared shapes are wrong")


@dataclass
class Subgraph(Case):
    """The pieces' feeds include their weights."""

    candidate: Piece
    reference: Piece
    culprit: Culprit
    runtime: Runtime
    seed: int

    def __post_init__(self) -> None:
        sides = {"candidate": self.candidate, "reference": self.reference}
        feeds = [(f"{side} {n}", n, piece) for side, piece in sides.items() for n in piece.feeds]
        self.tensors = {key: piece.feeds[name] for key, name, piece in feeds}
        self.activations = {key for key, name, piece in feeds if name in piece.graph.activations}
        self.expected = widened(*self.reference().values())
        self.got = self.result_of(self.candidate)
        if coding := self.culprit.coding:
            self.got = (self.got - coding.zero_point) * coding.scale

    def result_of(self, piece: Piece) -> Tensor:
        """As the runtime deploys it."""
        (result,) = self.runtime.deploy(read_graph(_model(piece)), _inputs(piece)).outputs.values()
        return widened(carried(result, torch.float64)).to(self.expected.dtype)

    def cut(self, cut: Cut) -> Subgraph:
        return replace(
            self, candidate=_cut(self.candidate, cut), reference=_cut(self.reference, cut)
        )

    def budget(self) -> Reference:
        is_other, coding = self.candidate.graph is not self.reference.graph, self.culprit.coding
        return GraphReference(
            self.reference,
            self.culprit.arithmetic,
            self.seed,
            candidate=self.candidate if is_other and self.candidate.is_quantised else None,
            faces_float=is_other and not self.candidate.is_quantised,
            candidate_unit=coding.scale if coding else 1.0,
        )

    def cuts_both_sides(self, cut: Cut) -> bool:
        return len({key.partition(" ")[0] for key in self.tensors if self.is_cut(key, cut)}) == 2

    def constants(self) -> Iterable[float]:
        single = (x for x in self.tensors.values() if x.size == 1 and x.dtype.kind == "f")
        return [x.item() for x in single]


def _forms(culprits: Sequence[Culprit]) -> Iterator[Culprit]:
    """Each with its weights, as it is and then in float32."""
    for bare in culprits:
        candidate, reference = _with_weights(bare.candidate), _with_weights(bare.reference)
        yield (culprit := replace(bare, candidate=candidate, reference=reference))
        if wide := in_float32(culprit):
            yield wide


def _with_weights(piece: Piece) -> Piece:
    """With only the nodes that its result needs, and all that they read among its feeds."""
    needed = set(piece.graph.between(piece.feeds.__contains__, piece.results.values()))
    nodes = [node for node in piece.nodes if node in needed]
    made = {name for node in nodes for name in node.outputs}
    read = [*(name for node in nodes for name in node.reads), *piece.results.values()]
    feeds = {
        name: np.asarray(piece.feeds[name] if name in piece.feeds else piece.graph.weights[name])
        for name in read
        if name not in made
    }
    return replace(piece, nodes=nodes, feeds=feeds)


def _cut(piece: Piece, cut: Cut) -> Piece:
    def part(name: str, array: Array) -> Array:
        is_activation = name in piece.graph.activations
        if array.dtype == np.int64 and array.size <= _MOST_AXES and not is_activation:
            return np.where(array == cut.size, cut.length, array)
        return np.array(array[cut.index(array.shape, is_activation)], order="C")

    return replace(piece, feeds={name: part(name, array) for name, array in piece.feeds.items()})


def _inputs(piece: Piece) -> dict[str, Array]:
    """In the file's own types, since a reference is fed what the candidate had."""
    types = {name: piece.graph.types.get(name) for name in piece.feeds}
    return {
        name: array.astype(
            helper.tensor_dtype_to_np_dtype(kind) if (kind := types[name]) else array.dtype
        )
        for name, array in piece.feeds.items()
        if name in piece.graph.activations
    }


def _model(piece: Piece, rank: int | None = None) -> onnx.ModelProto:
    """Its nodes lose their metadata, in which exporters note the paths of the user's files."""
    whole, inputs = piece.graph, _inputs(piece)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    shape = None if rank is None else [None] * rank
    results = [
        helper.make_tensor_value_info(name, whole.types.get(name, TensorProto.UNDEFINED), shape)
        for name in piece.results.values()
    ]
    weights = [numpy_helper.from_array(x, n) for n, x in piece.feeds.items() if n not in inputs]
    graph = helper.make_graph([n.proto for n in piece.nodes], "culprit", ports, results, weights)
    for node in graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    for result in graph.output:
        if not result.type.tensor_type.elem_type:
            result.ClearField("type")
    version = max(whole.model.ir_version, 4)  # before which weights had to be inputs
    return helper.make_model(graph, opset_imports=whole.model.opset_import, ir_version=version)


def _draft(about: list[str], case: Subgraph) -> Draft:
    tolerance, rank = case.tolerance, case.expected.ndim
    files = {"culprit.onnx": _model(case.candidate, case.got.ndim).SerializeToString()}
    data = {f"culprit/{name}": x for name, x in _inputs(case.candidate).items()}
    right = _model(case.reference, rank).SerializeToString()
    is_other = case.candidate.graph is not case.reference.graph and case.reference.nodes
    if is_other and len(right) <= max(_LISTED_BYTES, 2 * len(files["culprit.onnx"])):
        with suppress(LabError):
            if tolerance.excess(case.result_of(case.reference)) <= 1:
                files["culprit_reference.onnx"] = right
                data |= {f"culprit_reference/{n}": x for n, x in _inputs(case.reference).items()}
    data |= {name: tensor.numpy() for name, tensor in tolerance.data.items()}
    fields = {"limits": tolerance.limits, "coding": case.culprit.coding}
    return _files(about, files, data, case.runtime, **fields)


def _refusal(answer: str, graph: Graph, feeds: Feeds, runtime: Runtime) -> Draft:
    """The node that fails, on what reaches it."""
    run = attempt(graph, feeds)
    if run.failure:
        node = run.failure.node
        given = {name: run.everything[name] for name in node.reads}
        piece = Piece(Interpreter(graph), [node], given, {"": node.outputs[0]})
        model, feeds = _model(piece), _inputs(piece)
    else:
        model = graph.self_contained()
    about = [answer, "The fault is that the runtime refuses culprit.onnx. No values are compared."]
    data = {f"culprit/{name}": array for name, array in feeds.items()}
    return _files(about, {"culprit.onnx": model.SerializeToString()}, data, runtime, limits=None)


def _files(
    about: list[str], models: Draft, data: Mapping[str, Any], runtime: Runtime, **fields: Any
) -> Draft:
    np.savez(file := io.BytesIO(), **data)
    text = script(
        "onnx",
        about,
        has_reference=len(models) > 1,
        provider=getattr(runtime, "provider", CPU),
        openvino=runtime.config if isinstance(runtime, OpenVino) else None,
        **fields,
    )
    return {"reproduce.py": text, "reproduce.npz": file.getvalue(), **models}
