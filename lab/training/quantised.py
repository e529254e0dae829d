"""From quantisation-aware training to deployed integer weights, against quantising afterwards."""

import copy
import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.backends.eager import FLOAT32, FLOAT64
from lab.engine.budget.reference import Reference
from lab.engine.judge.driver import examine
from lab.engine.judge.subject import Subject
from lab.errors import LabError
from lab.frontends.pytorch.copies import copy_module
from lab.ops.convolution import convolve
from lab.ops.folding import deploy
from lab.requests import Quantiser
from lab.results import Curves, Mark, Outcome, Table
from lab.training.callbacks import Appendix
from lab.training.curves import over_steps
from lab.training.exhibits import score_name
from lab.training.layers import ConvBn
from lab.training.learner import Learner
from lab.training.passes import Batch, infer, inference
from lab.training.runs import Run
from lab.training.side_by_side import SideBySide
from lab.training.snapshots import score

_SECTION = "Quantisation"
_JUDGED_SAMPLES = 32


class DeployedConv(nn.Module):
    """A conv-BN layer as it is shipped: integer weights, their scale and zero point, and a bias."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    bias: Tensor

    def __init__(self, layer: ConvBn) -> None:
        super().__init__()
        self.request = layer.request
        deployed = deploy(FLOAT64.cast(layer.tensors()), layer.request)
        narrowest = torch.uint8 if layer.request.quantiser.bits <= 8 else torch.int32
        for name, tensor in deployed._replace(codes=deployed.codes.to(narrowest))._asdict().items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        steps = (self.codes.int() - self.zero_point).to(x.dtype)
        scale, bias = self.scale.reshape(-1, 1, 1), self.bias.reshape(-1, 1, 1)
        return convolve(x, steps, None, self.request) * scale + bias


class DecodedConv(nn.Module):
    """The same with its integers decoded, for a runtime that holds floats."""

    def __init__(self, layer: ConvBn) -> None:
        super().__init__()
        self.request = layer.request
        codes, scale, zero_point, bias = deploy(FLOAT64.cast(layer.tensors()), layer.request)
        self.weight = nn.Parameter(((codes - zero_point) * scale).float())
        self.bias = nn.Parameter(bias.float())

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.request)


def quantised(module: nn.Module, quantiser: Quantiser) -> nn.Module:
    """A copy whose conv-BN layers fake-quantise their folded weights."""
    module = copy.deepcopy(module)
    layers = [layer for layer in module.modules() if isinstance(layer, ConvBn)]
    if not layers:
        raise LabError("quantiser: this model has no conv-BN layer. Give it images to train on.")
    for layer in layers:
        layer.quantise(quantiser)
    return module


def deployed(module: nn.Module, form: Callable[[ConvBn], nn.Module] = DeployedConv) -> nn.Module:
    """A copy whose quantised layers hold their final weights, and no quantiser or norm."""
    module = copy_module(module)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, ConvBn) and layer.is_quantised:
            module.set_submodule(name, form(layer))
    return module


class QuantisedDeployment:
    """Trains the first candidate once more without its quantiser, and deploys both."""

    def __init__(self, runs: SideBySide, plain: nn.Module, quantiser: Quantiser) -> None:
        self.runs, self.quantiser = runs, quantiser
        self.aware = runs.candidates[0]
        setup = replace(self.aware.learner.setup, module=plain)
        self.plain = Run("without a quantiser", Learner(setup))

    def follow(self, batch: Batch) -> None:
        self.plain.advance(batch)

    def conclude(self) -> Appendix:
        held_out = self.runs.held_out
        if not (self.aware.is_alive and self.plain.is_alive and held_out):
            return Appendix(notes=("Nothing was deployed, since training did not finish.",))
        plain, aware = (FLOAT64.adopt(run.learner.module) for run in (self.plain, self.aware))
        calibrated = quantised(plain, self.quantiser.replace(stored_range="calibrated"))
        shipped = deployed(aware)
        modules = {
            "float, not quantised": plain,
            "quantised after training, deployed": deployed(calibrated),
            "quantisation-aware, as trained": aware,
            "quantisation-aware, deployed": shipped,
        }
        single, reference = FLOAT32, self.runs.reference.learner
        outputs = {name: infer(single.adopt(m), held_out, single) for name, m in modules.items()}
        scores = {name: score(output, held_out, reference) for name, output in outputs.items()}
        before, after, _, during = scores.values()
        clause = (
            f"as {self.quantiser.bits}-bit integers its {score_name(self.runs)} is {during:.4g}, "
            f"against {after:.4g} if quantised after training and {before:.4g} in float"
        )
        return Appendix(
            outcomes=(_judge(shipped, aware, held_out),),
            exhibits=(self._losses(), self._table(scores)),
            files={"integer_weights.npz": _integer_file(shipped)},
            clause=clause,
        )

    def _losses(self) -> Curves:
        events = {
            "quantising starts": self.quantiser.delay,
            "statistics freeze": self.quantiser.freeze_after,
        }
        steps = {label: calls - self.quantiser.step + 1 for label, calls in events.items()}
        is_heeded = self.quantiser.kernels == "gpu"
        return Curves(
            name="quantised_loss",
            title="Loss with and without the quantiser",
            help="The same candidate, weights and batches.",
            section=_SECTION,
            x_label="step",
            y_label="loss",
            y_scale="log",
            series=tuple(over_steps(run.label, run.losses) for run in (self.aware, self.plain)),
            marks=tuple(
                Mark(label=label, x=step)
                for label, step in steps.items()
                if is_heeded and 1 < step <= len(self.aware.steps)
            ),
        )

    def _table(self, scores: dict[str, float]) -> Table:
        return Table(
            name="deployment",
            title="Quantising during training, or afterwards",
            help="A deployed layer holds its folded weight as integers, and no norm. Activations "
            "and the dense head stay in float32.",
            section=_SECTION,
            columns=("model", score_name(self.runs)),
            rows=tuple(scores.items()),
        )


def _judge(shipped: nn.Module, trained: nn.Module, held_out: Batch) -> Outcome:
    """Whether the integers compute what the fake quantiser did."""
    batch = Batch(tuple(x[:_JUDGED_SAMPLES] for x in held_out.inputs))
    actual = inference(shipped, batch, torch.float32)
    reference = Reference(partial(inference, trained, batch), "fp32")
    return examine(Subject(actual, reference)).outcome("deployed integers", "native")


def _integer_file(module: nn.Module) -> bytes:
    file = io.BytesIO()
    arrays: dict[str, Any] = {n: t.numpy() for n, t in FLOAT32.cast(module.state_dict()).items()}
    np.savez(file, **arrays)
    return file.getvalue()
