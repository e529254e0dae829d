"""What runs a form: torch, its compiler, ONNX Runtime, CUDA, or an emulated arithmetic."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lab.arithmetic import emulate
from lab.errors import UnavailableError
from lab.ops.case import Case, Function, bind
from lab.ops.op import Form, Tensors
from lab.requests import Arithmetic, Comparison, get_arithmetic
from lab.results import role_of

_TIMING_SECONDS = 0.02  # a quicker run is repeated, and the best time kept


@dataclass(frozen=True)
class Run:
    """What a candidate computed."""

    results: Tensors
    seconds: float | None = None
    notes: tuple[str, ...] = ()


def _unchanged(function: Function) -> Function:
    return function


@dataclass(frozen=True)
class Runner:
    """One candidate's way of running any form."""

    name: str
    arithmetic: Arithmetic
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    prepare: Callable[[Function], Function] = _unchanged
    is_emulated: bool = False
    trains: bool = True
    notes: tuple[str, ...] = ()

    @property
    def execution(self) -> Literal["native", "emulated"]:
        return "emulated" if self.is_emulated else "native"

    def function(self, form: Form, request: Comparison) -> Function:
        """The form, ready to run here. Raises UnavailableError if this machine cannot."""
        return self.prepare(bind(form, request))

    def run(self, case: Case, function: Function) -> Run:
        """Forward and backward through a prepared function."""
        if self.is_emulated:
            with emulate(self.arithmetic, case.request.seed) as mode:
                results = case.run(function, self.dtype)
            ops = ", ".join(sorted(mode.unmodelled))
            return Run(results, notes=(f"Only rounded on output: {ops}.",) if ops else ())

        def once() -> Tensors:
            # Copying back also waits for a GPU to finish.
            return {n: t.cpu() for n, t in case.run(function, self.dtype, self.device).items()}

        return Run(once(), _best_time(once), self.notes)


def runner_for(candidate: str | Arithmetic) -> Runner:
    """The runner that a request's candidate names."""
    if isinstance(candidate, str) and candidate in _NATIVE:
        arithmetic, options = _NATIVE[candidate]
        return Runner(candidate, get_arithmetic(arithmetic), **options)
    chosen = get_arithmetic(candidate)
    fits_float32 = get_arithmetic("fp32").storage_format.holds(chosen.storage_format)
    dtype = torch.float32 if fits_float32 else torch.float64
    return Runner(f"emulated {chosen.name}", chosen, dtype, is_emulated=True)


def _best_time(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _channels_last(function: Function) -> Function:
    def laid_out(tensors: Tensors) -> Tensors:
        images = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 4}
        if not images:
            raise UnavailableError("only tensors with four axes have a channels-last layout")
        moved = {name: t.to(memory_format=torch.channels_last) for name, t in images.items()}
        return function({**tensors, **moved})

    return laid_out


def _compiled(function: Function) -> Function:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        raise UnavailableError("torch.compile needs a C++ compiler, and found none") from None

    def entry(tensors: Tensors) -> Tensors:
        return function(tensors)

    # torch counts recompilations per code object and gives up after eight, so each form gets its
    # own. With fullgraph it raises where it would otherwise fall back to eager.
    fresh = FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=False)


class _Graph(nn.Module):
    """A function of one input. The others are constants, which an optimiser can fold."""

    def __init__(self, function: Function, tensors: Tensors, outputs: list[str]) -> None:
        super().__init__()
        self.function, self.names, self.outputs = function, list(tensors), outputs
        for index, tensor in enumerate(list(tensors.values())[1:]):
            self.register_buffer(f"constant{index}", tensor)

    def forward(self, first: Tensor) -> tuple[Tensor, ...]:
        results = self.function(dict(zip(self.names, (first, *self.buffers()), strict=True)))
        return tuple(results[name] for name in self.outputs)


def _in_onnx_runtime(optimise: bool) -> Callable[[Function], Function]:
    def prepare(function: Function) -> Function:
        loaded: list[Callable[[Tensor], Tensors]] = []

        def run(tensors: Tensors) -> Tensors:
            values = {name: tensor.detach() for name, tensor in tensors.items()}
            if not loaded:
                loaded.append(_load(function, values, optimise))
            return loaded[0](next(iter(values.values())))

        return run

    return prepare


def _load(function: Function, tensors: Tensors, optimise: bool) -> Callable[[Tensor], Tensors]:
    from lab.graphs.export import export_bytes
    from lab.graphs.session import Session

    outputs = [name for name in function(tensors) if role_of(name) == "output"]
    model = export_bytes(
        _Graph(function, tensors, outputs),
        next(iter(tensors.values())),
        exporter="torchscript",
        fold=False,
        input_names=("first",),
        output_names=outputs,
    )
    session = Session(model, optimise)
    return lambda x: {n: torch.tensor(a) for n, a in session.run({"first": x.numpy()}).items()}


def _tf32_switches() -> tuple[Any, ...]:
    return torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]


def _on_cuda(precision: str) -> Callable[[Function], Function]:
    def prepare(function: Function) -> Function:
        if not torch.cuda.is_available():
            raise UnavailableError("torch finds no CUDA device on this machine")
        if precision in ("tf32", "bf16") and torch.cuda.get_device_capability()[0] < 8:
            raise UnavailableError(f"this GPU has no {precision} arithmetic")

        def run(tensors: Tensors) -> Tensors:
            # They stay set for the backward pass. cuDNN uses TF32 unless it is told not to.
            for switch in _tf32_switches():
                switch.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            return function(tensors)

        return run

    return prepare


@contextmanager
def running() -> Iterator[None]:
    """Within this, runners may set CUDA's process-wide switches, and torch's warnings are mute."""
    switches = _tf32_switches() if torch.cuda.is_available() else ()
    before = [switch.fp32_precision for switch in switches]
    try:
        with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
            warnings.filterwarnings("ignore", module="torch")
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_ONNX = {
    "trains": False,
    "notes": (
        "ONNX Runtime gives no gradients or running statistics, so only the output is judged and "
        "timed. ONNX has no fused regions: the runtime decides what to fuse.",
    ),
}
_NATIVE: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"torch-{name}": (name, {"dtype": dtype}) for name, dtype in _DTYPES.items()},
    "channels-last": ("fp32", {"prepare": _channels_last}),
    "compile": ("fp32", {"prepare": _compiled}),
    "onnxruntime": ("fp32", {"prepare": _in_onnx_runtime(optimise=False), **_ONNX}),
    "onnxruntime-optimised": ("fp32", {"prepare": _in_onnx_runtime(optimise=True), **_ONNX}),
    **{
        f"cuda-{name}": (name, {"dtype": dtype, "device": "cuda", "prepare": _on_cuda(name)})
        for name, dtype in {**_DTYPES, "tf32": torch.float32}.items()
    },
}
