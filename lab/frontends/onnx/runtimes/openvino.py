"""OpenVINO on the CPU, which is an optional extra."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from lab import telemetry
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, UnavailableError
from lab.frontends.onnx.interpreting.runs import Run, arrays
from lab.frontends.onnx.loading.graph import Array, Graph
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.quantised.quantisers import is_quantised
from lab.frontends.onnx.runtimes.base import Deployment, Runtime, inner_tensors
from lab.frontends.onnx.runtimes.interrupts import interruptibly
from lab.frontends.onnx.runtimes.session import RefusalError, check_for_memory

_FORMATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}
_NOT_COMPUTING = ("Const", "Input", "Output", "Reorder", "Reshape")
_SOURCE_LINE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:")


class OpenVino(Runtime):
    """Left to itself it computes in 16 bits wherever the CPU can, whatever the file's types."""

    def __init__(self, precision: str = "") -> None:
        telemetry.switch_off()
        try:
            import openvino
        except ImportError:
            raise UnavailableError(
                "backend: OpenVINO is not installed. Run `pip install openvino`."
            ) from None
        self._core, self._version = openvino.Core(), openvino.__version__.partition("-")[0]
        self.name = f"OpenVINO in {precision}" if precision else "OpenVINO"
        self.config: dict[str, Any] = {
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # no file declares it, so no budget holds it
        }
        hints = {name: hint for hint, name in _FORMATS.items()}
        self.config |= {"INFERENCE_PRECISION_HINT": hints[precision]} if precision else {}

    def deploy(self, graph: Graph, feeds: Feeds) -> Deployment:
        outputs, used = self._run(graph, feeds, [])
        counts = ", ".join(f"{count:,} in {name}" for name, count in used.most_common())
        notes = [f"The kernels that OpenVINO {self._version} really ran: {counts or 'none'}."]
        if is_quantised(graph):
            notes.append("Its own rounding of activations, for compressed weights, was off.")
        return Deployment(outputs, _floats(used), tuple(notes))

    def observe(self, graph: Graph, feeds: Feeds) -> Run:
        shown = graph.activations - _inside_gelus(graph)
        values, used = self._run(graph, feeds, [n for n in inner_tensors(graph) if n in shown])
        return Run(graph, feeds | values, formats=_floats(used), least_error=T.approximate_kernel)

    def _run(
        self, graph: Graph, feeds: Feeds, inner: list[str]
    ) -> tuple[dict[str, Array], Counter[str]]:
        """The outputs and some inner tensors, and how many kernels ran in each format."""
        with self._read(graph, feeds) as model, _refusals():
            known = {n for op in model.get_ops() for port in op.outputs() for n in port.names}
            inner = [name for name in inner if name in known]
            ports = dict(zip(graph.outputs, model.outputs, strict=False))
            ports |= zip(inner, model.add_outputs(inner), strict=True)
            places = {name: model.get_result_index(port) for name, port in ports.items()}
            compiled = interruptibly(
                lambda: self._core.compile_model(model, "CPU", self.config), lambda: None
            )
            request = compiled.create_infer_request()
            given = {
                index: feeds[name]
                for index, port in enumerate(compiled.inputs)
                for name in port.names & feeds.keys()
            }
            results = interruptibly(lambda: request.infer(given), request.cancel)
            facts = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
            used = Counter(
                _FORMATS.get(fact["runtimePrecision"].astype(str), "")
                for fact in facts
                if fact["layerType"].astype(str) not in _NOT_COMPUTING
            )
            del used[""]
            return arrays({n: np.asarray(results[place]) for n, place in places.items()}), used

    @contextmanager
    def _read(self, graph: Graph, feeds: Feeds) -> Iterator[Any]:
        """It reads external weights only from beside the model, so they are copied there."""
        if overrides := [name for name in feeds if name in graph.weights]:
            raise LabError(f"inputs: OpenVINO cannot override a weight, such as {overrides[0]!r}.")
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for file in graph.data_files:
                copy = Path(folder, file.relative_to(graph.folder or ""))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            path = Path(folder, "as checked.onnx")
            path.write_bytes(graph.model.SerializeToString())
            with _refusals():
                model = self._core.read_model(path)
            yield model


def _inside_gelus(graph: Graph) -> set[str]:
    """It fuses a GELU even if these are exposed, and its erf is accurate only as part of one."""
    erfs = [node.outputs[0] for node in graph.nodes if node.op == "Erf"]
    sums = [node.outputs[0] for name in erfs for node in graph.users(name)]
    return {*erfs, *sums, *(node.outputs[0] for name in sums for node in graph.users(name))}


def _floats(used: Counter[str]) -> frozenset[str]:
    return frozenset(used) - {"int8"}


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except LabError:
        raise
    except Exception as error:  # its front ends' exceptions share no base class
        reason = " ".join(_SOURCE_LINE.sub("", str(error)).split())
        check_for_memory(error, "OpenVINO")
        raise RefusalError(reason[:400].strip(" .")) from None
