"""What executes an ONNX graph: one protocol, and ONNX Runtime with any of its providers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx
from onnx import TensorProto, helper, numpy_helper

from lab.frontends.onnx.interpreting.draws import is_random
from lab.frontends.onnx.interpreting.runs import Run, arrays
from lab.frontends.onnx.loading.graph import Array, Graph
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.session import CPU, RefusalError, Session, optimised_file

EXACT_PAIRS = "session.x64quantprecision"
_READABLE = {  # the types that a runtime can hand to NumPy, and 0 for one not known
    0,
    *(getattr(TensorProto, name) for name in ("BOOL", "FLOAT16", "FLOAT", "DOUBLE")),
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}
_NARROWING_OPTIONS = {  # of providers, as they read them back
    "use_tf32": "tf32",
    "trt_fp16_enable": "fp16",
    "trt_bf16_enable": "bf16",
    "migraphx_fp16_enable": "fp16",
    "migraphx_bf16_enable": "bf16",
}
_ONE_RUN = {"session.disable_prepacking": "1"}  # which would copy every weight


@dataclass(frozen=True)
class Deployment:
    """The outputs of a model as its users would run it."""

    outputs: dict[str, Array]
    formats: frozenset[str] = frozenset()  # in which the runtime chose to compute
    notes: tuple[str, ...] = ()


class Runtime(ABC):
    """Its methods raise `RefusalError` for a model that it cannot load or run."""

    name: str
    draws_as_interpreter = False  # whether seeded random nodes give the interpreter's numbers

    @abstractmethod
    def deploy(self, graph: Graph, feeds: Feeds) -> Deployment:
        """With its default optimisations."""

    @abstractmethod
    def observe(self, graph: Graph, feeds: Feeds) -> Run:
        """With every tensor that it can show made an output."""

    def unsaturated(self, graph: Graph, feeds: Feeds) -> dict[str, Array] | None:
        """The deployed outputs with int8 products summed exactly, if it has a switch for that."""
        return None

    @contextmanager
    def optimised(self, graph: Graph) -> Iterator[Graph | None]:
        """The graph after its fusions, if it can write that as ONNX."""
        yield None


class OnnxRuntime(Runtime):
    def __init__(self, provider: str = CPU) -> None:
        self.provider = provider
        self.draws_as_interpreter = provider == CPU
        self.name = "ONNX Runtime" if provider == CPU else f"ONNX Runtime with {provider}"

    def deploy(self, graph: Graph, feeds: Feeds) -> Deployment:
        session = Session(graph, provider=self.provider)
        if self.provider == CPU:
            return Deployment(_run(session, feeds))
        shares = Counter(session.placement())
        if not shares[self.provider]:
            reason = f"{self.provider} took no node, and left them all to the CPU"
            raise RefusalError(reason, is_lacking=True)
        formats = _formats(session)
        note = f"{self.provider} ran {shares[self.provider]:,} of {shares.total():,} nodes, "
        note += f"with {', '.join(formats)} allowed." if formats else "and names no precision."
        return Deployment(_run(session, feeds), formats, (note,))

    def observe(self, graph: Graph, feeds: Feeds) -> Run:
        session = Session(exposed(graph), optimise=False, provider=self.provider, config=_ONE_RUN)
        return Run(graph, feeds | _run(session, feeds), formats=_formats(session))

    def unsaturated(self, graph: Graph, feeds: Feeds) -> dict[str, Array] | None:
        if self.provider != CPU:
            return None
        return _run(Session(graph, config={EXACT_PAIRS: "1"}), feeds)

    @contextmanager
    def optimised(self, graph: Graph) -> Iterator[Graph | None]:
        if self.provider != CPU:
            yield None
            return
        with optimised_file(graph) as path:
            yield read_graph(path)


def _run(session: Session, feeds: Feeds) -> dict[str, Array]:
    return arrays(session.run_interruptibly(feeds))


def _formats(session: Session) -> frozenset[str]:
    options = session.provider_options()
    return frozenset(f for key, f in _NARROWING_OPTIONS.items() if options.get(key) == "1")


def inner_tensors(graph: Graph) -> list[str]:
    """Those that a runtime is asked to show."""
    inner = graph.producers.keys() - graph.outputs - graph.large_constants
    return sorted(name for name in inner if graph.types.get(name, 0) in _READABLE)


def exposed(graph: Graph) -> Graph:
    """With its inner tensors among its model's outputs."""
    model, inner = onnx.ModelProto(), inner_tensors(graph)
    model.CopyFrom(graph.model)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    # The runtime would show an fp16 tensor rounded, yet hand it on in float32. A copy stops that.
    halves = {name for name in inner if graph.types.get(name) == TensorProto.FLOAT16}
    for node in list(model.graph.node):
        for slot, name in enumerate(node.output):
            if name in halves:
                node.output[slot] = f"{name} before rounding"
                model.graph.node.append(helper.make_node("Identity", [node.output[slot]], [name]))
    return replace(graph, model=model)


def with_draws_of(run: Run) -> Graph:
    """Its graph, with constants in its model for the numbers that its random nodes drew."""
    graph = run.graph
    drawn = {n.outputs[0] for n in graph.nodes if is_random(n) and n.outputs[0] in run.values}
    if not drawn:
        return graph
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    for node in model.graph.node:
        if (name := node.output[0]) in drawn:
            dtype = helper.tensor_dtype_to_np_dtype(graph.types.get(name, TensorProto.FLOAT))
            value = numpy_helper.from_array(run.values[name].astype(dtype))
            node.CopyFrom(helper.make_node("Constant", [], [name], node.name, value=value))
    return replace(graph, model=model)
