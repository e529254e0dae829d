"""A session of ONNX Runtime, with its refusals in plain words."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime
import torch
from numpy.typing import NDArray

from lab import telemetry
from lab.errors import LabError, LimitError
from lab.frontends.onnx.loading.graph import Graph
from lab.frontends.onnx.runtimes.interrupts import interruptibly

if telemetry.switch_off()["ORT_DISABLE_TELEMETRY"] == "1":
    onnxruntime.disable_telemetry_events()  # all that is left to do if it was loaded before the lab

Model = Graph | onnx.ModelProto | bytes | str | PathLike[str]
Feeds = Mapping[str, NDArray[Any]]

CPU = "CPUExecutionProvider"

_PLACEMENT = {"session.record_ep_graph_assignment_info": "1"}
_Level = onnxruntime.GraphOptimizationLevel
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_FATAL_ONLY = 4  # errors arrive as exceptions; the runtime would print them as well
_NODE_IN_MESSAGE = re.compile(
    r"Name:'(.*?)'|node with name '(.*?)'|Node \((.*?)\) |node \((.*?)\)|In Node, \(\"(.*?)\""
)
_PREAMBLE = re.compile(
    r"^.*Status Message: |^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
)
_LACKING = re.compile(
    "NOT_IMPLEMENTED|official released onnx opset|Unsupported model IR version|is not a registered"
    "|No Op registered|bfloat16|corresponding Numpy type|Numpy_type"
)
_OUT_OF_MEMORY = re.compile(
    "bad.alloc|(failed to|can't|unable to) allocate|out of memory", re.IGNORECASE
)
_SOURCE_LINE = re.compile(r"\S+\.(?:cc|h|cpp):\d+ (?:[\w:<>*& ]+\(.*?\)(?: const)?(?: \[.*?\])? )?")


class RefusalError(LabError):
    """A runtime cannot load or run a model. `is_lacking` if it says that the gap is its own."""

    def __init__(self, reason: str, node: str | None = None, is_lacking: bool = False) -> None:
        super().__init__(reason, node, is_lacking)
        self.reason, self.node, self.is_lacking = reason, node, is_lacking

    def __str__(self) -> str:
        place = f" at {self.node}" if self.node else ""
        return f"ONNX Runtime refuses the model{place}: {self.reason}"


class Session:
    """A loaded model. With `optimise` it is what users deploy; without, each node runs as written.

    It uses as many threads as torch does, so that one setting governs the whole lab.
    """

    def __init__(
        self,
        model: Model,
        optimise: bool = True,
        provider: str = CPU,
        config: Mapping[str, str] | None = None,
    ) -> None:
        options = _options(_Level.ORT_ENABLE_ALL if optimise else _Level.ORT_DISABLE_ALL)
        options.enable_cpu_mem_arena = optimise  # any output that is kept would hold all of it
        for key, value in (dict(config or {}) | ({} if provider == CPU else _PLACEMENT)).items():
            options.add_session_config_entry(key, value)
        self._session, self._provider = _start(model, options, provider), provider
        self._running = onnxruntime.RunOptions()
        self._running.log_severity_level = _FATAL_ONLY

    def run(self, feeds: Feeds) -> dict[str, NDArray[Any]]:
        """Every output, by name and in the graph's order."""
        names = [output.name for output in self._session.get_outputs()]
        with _refusals():
            results = self._session.run(names, dict(feeds), self._running)
        return dict(zip(names, results, strict=True))

    def run_interruptibly(self, feeds: Feeds) -> dict[str, NDArray[Any]]:
        """Ctrl-C ends the run after the node that it is in, and the session with it."""
        return interruptibly(
            lambda: self.run(feeds), lambda: setattr(self._running, "terminate", True)
        )

    def placement(self) -> list[str]:
        """The provider of each node, in a session whose own is not the CPU's."""
        with _refusals():
            parts = self._session.get_provider_graph_assignment_info()
        return [part.ep_name for part in parts for _ in part.get_nodes()]

    def provider_options(self) -> dict[str, str]:
        """As the provider reads them back."""
        return dict(self._session.get_provider_options().get(self._provider, {}))


def providers() -> list[str]:
    """Those that are installed."""
    return list(onnxruntime.get_available_providers())


def optimised(model: Model) -> onnx.ModelProto:
    """The graph after the runtime's fusions, short of those that change the tensors' layout."""
    with optimised_file(model) as path:
        return onnx.load(path)


@contextmanager
def optimised_file(model: Model) -> Iterator[Path]:
    """The same on the disk, with its weights in a data file."""
    options = _options(_Level.ORT_ENABLE_EXTENDED)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "data"
    )
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        _start(model, options)
        yield Path(options.optimized_model_filepath)


def _options(level: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin while torch needs the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _start(model: Model, options: Any, provider: str = CPU) -> Any:
    if isinstance(model, Graph):
        if model.folder:
            options.add_session_config_entry(_DATA_FOLDER, fspath(model.folder))
        model = model.model
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    with _refusals():
        return onnxruntime.InferenceSession(
            model if isinstance(model, bytes) else fspath(model),
            options,
            providers=list(dict.fromkeys((provider, CPU))),
            enable_fallback=False,
        )


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtime's exceptions share no base class
        check_for_memory(error, "ONNX Runtime")
        message = " ".join(str(error).split())
        named = _NODE_IN_MESSAGE.search(message)
        node = next(filter(None, named.groups()), None) if named else None
        reason = _SOURCE_LINE.sub("", _PREAMBLE.sub("", message))
        raise RefusalError(reason[:400].strip(" ."), node, bool(_LACKING.search(message))) from None


def check_for_memory(error: BaseException, who: str) -> None:
    """Raise a `LimitError` if that error says that memory ran out, which is no model's fault."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise LimitError(
            f"{who} ran out of memory. Give smaller inputs, or check a part of the model "
            "(`onnx.utils.extract_model`)."
        ) from None
