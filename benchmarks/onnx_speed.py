"""The whole ONNX check of ResNet-18 beside its peers, and its growth with the number of nodes.

Each tool runs in a new process, and is timed in CPU seconds with its imports. Polygraphy and the
lab both start from one exported file. `python -m benchmarks.onnx_speed polygraphy` runs one part.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import nn

import lab
from benchmarks.measure import show
from lab.frontends.onnx.exporting.export import export_bytes
from lab.ops.resnet import photo, pretrained_resnet18

LAB = """
import lab, numpy
assert lab.check_onnx("resnet.onnx", {"x": numpy.load("x.npy")}).verdict == "rounding"
"""
POLYGRAPHY = """
import numpy, onnx, onnxruntime
from polygraphy import constants
from polygraphy.backend.onnx import modify_outputs
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator

model = modify_outputs(onnx.load("resnet.onnx"), constants.MARK_ALL).SerializeToString()
runners = []
for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    runners.append(OnnxrtRunner(onnxruntime.InferenceSession(model, options), name=level))
Comparator.compare_accuracy(Comparator.run(runners, [{"x": numpy.load("x.npy")}]))
"""
VERIFICATION = """
import numpy, torch
from torch.onnx.verification import verify_onnx_program
from lab.ops.resnet import pretrained_resnet18

x = (torch.from_numpy(numpy.load("x.npy")),)
program = torch.onnx.export(pretrained_resnet18(), x, dynamo=True, optimize=False)
assert len(verify_onnx_program(program, x, compare_intermediates=True)) > 20
"""


def cost(script, folder, runs=3):
    """CPU seconds and peak gigabytes. The best of some runs, since the first fills caches."""
    costs = []
    for _ in range(runs):
        paths = [str(Path(lab.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        child = subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=folder,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"This failed:{script}")
        costs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9))
    return min(costs)


def beside(peer):
    """The lab's seconds and gigabytes on ResNet-18, and a peer's seconds."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "resnet.onnx")
        lab.export(pretrained_resnet18(), photo(), path, exporter="torchscript")
        np.save(Path(folder, "x.npy"), photo().numpy())
        return *cost(LAB, folder), cost(peer, folder)[0]


def polygraphy():
    ours, memory, theirs = beside(POLYGRAPHY)
    show("ResNet-18: lab.check_onnx", ours, unit="s")
    show("ResNet-18: Polygraphy, layer by layer", theirs, unit="s")
    show("The lab's time over Polygraphy's", ours / theirs, at_most=1)
    show("The lab's peak memory", memory, at_most=2, unit="GB")


def verification():
    """That needs its own export, and is charged for it, so the ratio has no target."""
    ours, _, theirs = beside(VERIFICATION)
    show("torch.onnx.verification's time, with its export, over the lab's", theirs / ours)


def growth():
    """The output is too small to be settled by one pair, so both sizes draw as many samples."""

    def seconds(blocks):
        layers = [(nn.Linear(64, 64), nn.Tanh(), nn.LayerNorm(64)) for _ in range(blocks)]
        net = nn.Sequential(*(layer for block in layers for layer in block))
        model = export_bytes(net, np.ones((2, 64), np.float32), exporter="torchscript")
        start = time.process_time()
        assert lab.check_onnx(model, reference=model).verdict == "rounding"
        return time.process_time() - start

    seconds(2)  # pays for the imports
    show(
        "Time for 600 nodes over that for 60, against a second file",
        seconds(200) / seconds(20),
        at_most=12,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (polygraphy, verification, growth)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
