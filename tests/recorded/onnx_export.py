"""A file that MindSpore exported, and the output that MindSpore itself gave."""

import onnx
import torch

import lab
from lab.experiments import example_nets as nets
from lab.frontends.onnx.exporting.export import export_bytes
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.session import Session

_OUR_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def our_net(config, weights):
    """Our own version of the net, with the file's weights."""
    kind = config["net"]
    if kind == "depthwise":  # its weight is (multiplier, channel, height, width)
        weights = {"conv.weight": weights["weight"].swapaxes(0, 1)}
    module = {
        "batchnorm": lambda: nets.BatchNorm(config["x_shape"][1], config["eps"]),
        "lenet": lambda: nets.LeNet5(config["channels"], config["kernel"], config["dense"]),
        "poolnet": lambda: nets.PoolNet(
            None, config["channels"], config["kernel"], config["dense"]
        ),
        "depthwise": lambda: nets.Depthwise(config["x_shape"][1], config["kernel"]),
        "deepfm": lambda: nets.DeepFM(tuple(config["repeats"])),
    }[kind]()
    state = module.state_dict()
    for name, values in weights.items():
        layer, _, part = name.rpartition(".")
        if layer:
            state[f"{layer}.{_OUR_NAMES.get(part, part)}"].copy_(torch.tensor(values))
    return module.train(config.get("training_at_export", False))


def mended(model):
    pool = next(node for node in model.graph.node if node.op_type == "MaxPool")
    for attribute in pool.attribute:
        if attribute.name in ("kernel_shape", "strides"):
            attribute.ints[:] = [2, 2]
    return pool.name


def check(recording):
    model = onnx.load(recording.path.with_suffix(".onnx"))
    graph = read_graph(model)
    feeds = {name: recording[name] for name in graph.inputs}
    module = our_net(recording.config, graph.weights)

    ours = export_bytes(module, feeds, exporter="torchscript")
    assert module.training == recording.config["training_after_export"]
    recording.expect("output", Session(ours).run(feeds)["output"])

    if "known_defect" in recording.config:
        alone, against_module = (lab.check_onnx(model, feeds, other) for other in (None, module))
        dense = next(node.name for node in graph.nodes if node.op == "Gemm")
        assert (alone.verdict, alone.culprit) == ("mismatch", dense)
        assert "Dimension mismatch" in alone.summary()
        assert against_module.culprit == mended(model)
        assert "[2, 1]" in against_module.causes[0].text

    (meaning,) = Interpreter(read_graph(model)).run(feeds).values()
    recording.expect("output", meaning)
    for reference in (None, module):
        result = lab.check_onnx(model, feeds, reference)
        assert result.verdict == "rounding", result.summary()
