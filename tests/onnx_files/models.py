"""Small models for the tests."""

import numpy as np
import onnx
import torch
from torch import nn

from lab.experiments import example_nets as nets
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.export import export_bytes, quietly


def parsed(signature, body, opset=18, **weights):
    """A model from ONNX's text form."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.first, self.second = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.second(self.norm(self.first(x)).relu())).relu()
        return self.head(x.mean((2, 3)))


def residual(seed=0, *, trained=True):
    """A small residual net and its inputs. An untrained norm is all but the identity."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        module = Residual().eval()
        if trained:
            module.norm.running_var.uniform_(0.05, 0.5)
            module.norm.running_mean.normal_(0, 0.2)
        return module, {"x": torch.randn(2, 3, 8, 8).numpy()}


def built_in(name):
    """One of the lab's own nets, and its inputs."""
    module, inputs = nets.build(name, 0)
    return module.eval(), {key: value.numpy() for key, value in inputs.items()}


def encoder():
    return built_in("encoder")


def lenet():
    return built_in("lenet5")


def exported(module, inputs, exporter="torchscript", **options):
    return onnx.load_from_string(export_bytes(module, inputs, exporter=exporter, **options))


def anonymous(model):
    """A copy in which no node, weight or inner tensor has its old name, or that of its module."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]
    kept = {value.name for value in (*copy.graph.input, *copy.graph.output)}
    made = [name for node in copy.graph.node for name in node.output]
    made += [weight.name for weight in copy.graph.initializer]
    numbers = np.random.default_rng(0).permutation(len(made))
    names = {old: f"t{n}" for old, n in zip(made, numbers, strict=True) if old and old not in kept}
    for number, node in zip(numbers, copy.graph.node, strict=False):
        node.name = f"n{number}"
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        del node.metadata_props[:]
    for weight in copy.graph.initializer:
        weight.name = names.get(weight.name, weight.name)
    return copy


def flagged(result):
    nodes = [t for outcome in result.candidates for t in outcome.tensors if t.role == "node"]
    assert nodes
    return [node.name for node in nodes if node.verdict not in (None, "rounding")]


def unjudged(result):
    """The status of each entry of the ledger that was not judged."""
    entries = (entry for outcome in result.candidates for entry in outcome.ledger)
    return {entry.name: entry.status for entry in entries if entry.status != "judged"}


def notes(result):
    return " ".join(note for holder in (result, *result.candidates) for note in holder.notes)


def in_precision(model, precision, feeds):
    """Integer weights get 7 bits, which no CPU saturates on."""
    return model if precision == "fp32" else converted(model, precision, feeds, reduce_range=True)


def in_four_bits(model, **options):
    """A copy whose matmuls' weights ONNX Runtime's tool has quantised."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    copy = onnx.load_from_string(model.SerializeToString())
    quantiser = MatMulNBitsQuantizer(copy, **{"block_size": 32, "is_symmetric": True} | options)
    with quietly():
        quantiser.process()
    return quantiser.model.model
