import numpy as np
import pytest
import torch

import lab
from lab.engine.judge.judgement import FIRST_LOOK, Policy, assess
from lab.engine.judge.subject import Subject
from lab.frontends.onnx.budgets import GraphReference, Piece
from lab.frontends.onnx.loading.reading import read_graph
from lab.requests import get_arithmetic
from tests.onnx_files.models import notes, parsed


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16"])
def test_stopping_after_one_pair_saves_runs_and_changes_no_verdict(arithmetic):
    random = np.random.default_rng(0)
    w, x = (random.standard_normal((n, 64), np.float32) / 8 for n in (64, 8))
    body = "h = MatMul(x, w) r = Relu(h) y = MatMul(r, w)"
    graph = read_graph(parsed("(float[8, 64] x) => (float[8, 64] y)", body, w=w))
    piece, arithmetic = Piece.whole(graph, {"x": x}, {"y": "y"}), get_arithmetic(arithmetic)
    full = GraphReference(piece, arithmetic, 0)
    fault = full.budgets()["y"].noise * torch.from_numpy(random.standard_normal((8, 64)))
    seen = set()
    for size in (0.3, 0.6, 1, 1.2, 1.35, 1.5, 1.6, 1.7, 1.8, 1.9, 2, 2.2, 2.5, 3, 6):
        actual = {"y": full.expected["y"] + size * fault}
        limited = GraphReference(piece, arithmetic, 0)
        quick, slow = (
            assess(Subject(actual, reference), Policy(explain=False, samples=samples)).verdict
            for reference, samples in ((limited, FIRST_LOOK), (full, FIRST_LOOK[1:]))
        )
        assert quick == slow
        seen.add((quick, limited._drawn == 1))
    assert seen == {("rounding", True), ("rounding", False), ("mismatch", False)}


def test_the_interpreters_own_use_of_numpy_is_not_reported_as_the_references():
    body = 'y = Pad <mode = "reflect"> (x, pads)'
    model = parsed("(float[4] x) => (float[6] y)", body, pads=np.array([1, 1]))
    assert "NumPy" not in notes(lab.check_onnx(model))


@pytest.mark.parametrize(("scale", "verdict"), [(0.1, "rounding"), (0.105, "mismatch")])
def test_equal_values_may_all_be_quantised_half_a_step_one_way(scale, verdict):
    ports = "(float[32, 32] x) => (float[32, 32] y)"
    body = "a = Abs(x) q = QuantizeLinear(a, step) y = DequantizeLinear(q, back)"
    model = parsed(ports, body, step=np.float32(0.1), back=np.float32(scale))
    x = np.full((32, 32), 10.049, np.float32)
    assert lab.check_onnx(model, {"x": x}, parsed(ports, "y = Abs(x)")).verdict == verdict
