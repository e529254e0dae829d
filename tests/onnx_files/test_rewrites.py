"""Files that are written otherwise than their reference, with and without a fault."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from benchmarks.generated import faults, models, rewrites
from tests.onnx_files.models import exported, flagged, parsed


def feed_forward():
    torch.manual_seed(0)

    def block():
        mlp = models.Chain(up=nn.Linear(16, 32), act=nn.Tanh(), down=nn.Linear(32, 16))
        return models.FeedForward(norm=nn.LayerNorm(16), mlp=mlp)

    return models.Model(first=block(), second=block(), head=nn.Linear(16, 16)).eval()


def checked(candidate, reference):
    feeds = {"x": torch.randn(4, 6, 16).numpy()}
    return lab.check_onnx(exported(candidate, feeds, fold=False), feeds, reference)


@pytest.mark.parametrize("reorders_router", [True, False])
def test_experts_may_be_reordered_if_the_router_is_too(reorders_router):
    torch.manual_seed(0)
    experts = {f"expert{i}": nn.Linear(16, 16) for i in range(3)}
    reference = models.Mixture(router=nn.Linear(16, 3, bias=False), **experts).eval()
    candidate = copy.deepcopy(reference)
    candidate.expert0, candidate.expert2 = candidate.expert2, candidate.expert0
    if reorders_router:
        candidate.router.weight.data = candidate.router.weight.flip(0)
    assert checked(candidate, reference).verdict == ("rounding" if reorders_router else "mismatch")


@pytest.mark.parametrize(
    ("fault", "cause"), [(faults.offset_output, "unknown"), (faults.noisy_weight, "weight")]
)
@torch.no_grad()
def test_a_fault_in_a_batch_that_runs_in_pieces_is_placed_with_no_false_cause(fault, cause):
    reference = feed_forward()
    candidate = copy.deepcopy(reference)
    rewrites.cut_batch(candidate, candidate, None)
    fault(candidate.second.mlp.up, 0.01)
    result = checked(candidate, reference)
    assert result.culprit.startswith("/second/mlp/up/")
    assert [each.name for each in result.causes] == [cause]


@torch.no_grad()
def test_a_shard_is_not_taken_for_a_faulty_layer():
    reference = feed_forward()
    candidate = copy.deepcopy(reference)
    for layer in (candidate.first.mlp.up, candidate.head):
        rewrites.split_inputs(candidate, layer, None)
    faults.scaled_output(candidate.first.mlp.up.second, 0.01)
    result = checked(candidate, reference)
    assert result.culprit.startswith("/first/mlp/up/")
    assert not {"weight", "attribute", "structure"} & {cause.name for cause in result.causes}


def test_an_extra_node_is_told_from_the_next_of_its_kind():
    ports, ends = "(float[8,8] x) => (float[8,8] y)", "[sum] y = Add(b, x)"
    model = parsed(ports, f"a = Sin(x) [extra] b = Add(a, c) {ends}", c=np.float32(0.3))
    result = lab.check_onnx(model, reference=parsed(ports, f"b = Sin(x) {ends}"))
    assert (result.culprit, result.causes[0].name) == ("extra", "structure")


def test_two_differences_that_explain_the_error_only_together_are_both_stated():
    def model(alpha, beta):
        body = f"y = HardSigmoid<alpha = {alpha}, beta = {beta}>(x)"
        return parsed("(float[8,8] x) => (float[8,8] y)", body)

    result = lab.check_onnx(model(0.3, 0.4), reference=model(0.2, 0.5))
    assert [cause.estimate for cause in result.causes] == pytest.approx([0.3, 0.4])


@pytest.mark.parametrize(("mode", "size", "to"), [("bilinear", 64, 224), ("bicubic", 14, 37)])
def test_positions_in_float32_are_rounding_at_either_entry_point(mode, size, to, tmp_path):
    torch.manual_seed(0)
    x, reference = torch.randn(1, 2, size, size), nn.Upsample(to, mode=mode)
    path = lab.export(reference, x, tmp_path / "resize.onnx", exporter="torchscript")
    assert lab.check(path, reference, x).answer == lab.check_onnx(path, x, reference).answer
    assert lab.check(path, reference, x)
    assert not lab.check(path, nn.Upsample(to, mode=mode, align_corners=True), x)

    def mirrored(x):
        return F.interpolate(x.flip(-1), to, mode=mode).flip(-1)

    assert lab.check(mirrored, reference, x.requires_grad_())
    assert not lab.check(lambda x: 1.0002 * mirrored(x), reference, x)


def test_interpolation_takes_bytes_and_a_grid_that_alone_has_a_gradient():
    def warp(image, grid):
        return F.grid_sample(
            F.interpolate(image, (4, 2), mode="bilinear").to(grid), grid, align_corners=False
        )

    torch.manual_seed(0)
    image = torch.randint(256, (1, 4, 8, 8), dtype=torch.uint8)
    grid = torch.rand(1, 4, 4, 2, requires_grad=True)
    assert lab.check(lambda image, grid: warp(image, grid), warp, (image, grid))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("level", [0, 100])
def test_a_large_image_may_be_sampled_on_a_grid(mode, level):
    ports = "(float[1,2,100,90] x, float[1,2,3] t) => (float[1,2,50,60] y)"
    body = f'g = AffineGrid(t, size) y = GridSample<mode = "{mode}">(x, g)'
    x = level + np.random.default_rng(0).standard_normal((1, 2, 100, 90), np.float32)
    feeds = {"x": x, "t": np.float32([[[1.1, 0.3, 0.1], [-0.4, 0.9, 0.2]]])}
    assert lab.check_onnx(parsed(ports, body, 20, size=np.int64([1, 2, 50, 60])), feeds)


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        (("Softmax<axis = -2>(x)", 18), ("Softmax<axis = 2>(x)", 11)),
        (("Softmax<axis = -2>(x)", 11), ("Softmax(x)", 18)),
        (("Softmax(x)", 11), ("Softmax(x)", 18)),
        (("LogSoftmax<axis = 1>(x)", 18), ("LogSoftmax<axis = 1>(x)", 11)),
        (("ReduceMean<axes = [1]>(x)", 17), ("ReduceMean(x, last)", 18)),
        (("ReduceMean(x, last)", 18), ("ReduceMean<axes = [1]>(x)", 17)),
    ],
)
def test_a_wrong_axis_is_named_across_opsets(candidate, reference):
    def model(call, opset):
        body = f"[wrong] a = {call} y = Add(a, x)"
        return parsed("(float[4,8,8] x) => (float[4,8,8] y)", body, opset, last=np.int64([-1]))

    result = lab.check_onnx(model(*candidate), reference=model(*reference))
    assert (result.culprit, result.causes[0].name) == ("wrong", "attribute")


def dense_and_norm(is_written_out, **changed):
    """The end of a BERT layer, with its nodes' names in one spelling only."""
    random = np.random.default_rng(0)
    shapes = {"w": (32, 32), "b": 32, "scale": 32, "shift": 32}
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    ports = "(float[6,32] x) => (float[6,32] y)"
    if not is_written_out:
        body = """[dense] p = MatMul(x, w) [bias] q = Add(p, b) [residual] r = Add(q, x)
            [norm] y = LayerNormalization(r, scale, shift)"""
        return parsed(ports, body, **weights | changed)
    body = """p = MatMul(x, w) q = Add(b, p) r = Add(q, x)
        mean = ReduceMean<axes = [-1]>(r) c = Sub(r, mean) square = Mul(c, c)
        var = ReduceMean<axes = [-1]>(square) v = Add(var, eps) std = Sqrt(v) n = Div(c, std)
        [scale] scaled = Mul(n, scale) [shift] y = Add(scaled, shift)"""
    return parsed(ports, body, 11, eps=np.float32(1e-5), **weights | changed)


@pytest.mark.parametrize("is_written_out", [True, False])
@pytest.mark.parametrize("weight", ["scale", "shift"])
def test_a_norms_weight_is_named_however_the_norm_is_spelt(weight, is_written_out):
    candidate = dense_and_norm(is_written_out, **{weight: np.full(32, 0.5, np.float32)})
    result = lab.check_onnx(candidate, reference=dense_and_norm(not is_written_out))
    assert result.culprit == (weight if is_written_out else "norm")
    assert [cause.name for cause in result.causes] == ["weight"]


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_wrong_product_is_not_taken_for_the_sum_with_its_bias(seed):
    other = np.random.default_rng(seed).standard_normal((32, 32), np.float32)
    result = lab.check_onnx(dense_and_norm(False, w=other), reference=dense_and_norm(True))
    assert (result.culprit, result.causes[0].name) == ("dense", "weight")
    assert len(flagged(result)) == 1
