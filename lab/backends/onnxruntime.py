"""ONNX Runtime on the CPU, given an unfolded export of the function."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lab.backends.base import Backend, Function, Tensors
from lab.frontends.onnx.exporting.export import export_bytes
from lab.frontends.onnx.runtimes.session import Session
from lab.requests import get_arithmetic
from lab.results import role_of

NAMES = ("onnxruntime", "onnxruntime-optimised")


def load(name: str) -> Backend:
    return OnnxRuntime(name, get_arithmetic("fp32"))


class OnnxRuntime(Backend):
    """Exports on the first call, and keeps all but the first input of that call as constants."""

    trains = False
    notes = (
        "ONNX Runtime gives no gradients or running statistics, so only the output is judged and "
        "timed. ONNX has no fused regions: the runtime decides what to fuse.",
    )

    def prepare(self, function: Function) -> Function:
        loaded: list[Callable[[Tensor], Tensors]] = []

        def run(tensors: Tensors) -> Tensors:
            values = {name: tensor.detach() for name, tensor in tensors.items()}
            if not loaded:
                loaded.append(_session(function, values, self.name.endswith("-optimised")))
            return loaded[0](next(iter(values.values())))

        return run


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


def _session(function: Function, tensors: Tensors, optimise: bool) -> Callable[[Tensor], Tensors]:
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
