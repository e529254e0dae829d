"""`lab.check` on quantised models: dumps with `weights=`, and modules."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lab
from lab.frontends.quantised.quantisers import QUANTISERS, usual_for
from tests.weights import llama_gguf as g

RIGHT = "rounding", None, None


def found(result):
    return result.verdict, result.culprit, next((cause.name for cause in result.causes), None)


def to_int8(x, dim=-1):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round(), scale


class Int8Linear(nn.Module):
    """Integer products, with one scale for each row of the weight and for each token."""

    def __init__(self, source):
        super().__init__()
        codes, scale = to_int8(source.weight.detach())
        self.register_buffer("weight", codes.to(torch.int8))
        self.register_buffer("weight_scale", scale)
        self.bias, self.gain, self.quantise = source.bias, 1.0, to_int8

    def forward(self, x):
        codes, scale = self.quantise(x)
        return codes @ self.weight.float().T * scale * self.weight_scale.T * self.gain + self.bias


@pytest.fixture
def sides():
    torch.manual_seed(0)
    source = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128), nn.Linear(128, 64))
    layers = (Int8Linear(each) if isinstance(each, nn.Linear) else each for each in source)
    return nn.Sequential(*layers), source, torch.randn(16, 128)


def checked(engine, source, x):
    return lab.check(lab.record(engine, x), source, x, weights=engine.state_dict())


def test_dumps_are_judged_on_the_stored_weights_and_rounded_activations(sides):
    result = checked(*sides)
    assert found(result) == RIGHT
    assert {"0.weight", "2.bias", "2"} <= {e.name for e in result.ledger if e.status == "judged"}


def test_a_kernel_fault_smaller_than_the_cost_of_quantisation_is_found(sides):
    sides[0][2].gain = 1.002
    assert found(checked(*sides))[:2] == ("mismatch", "2")


def test_a_wrong_stored_scale_is_a_mismatch_though_the_kernel_is_right(sides):
    sides[0][2].weight_scale *= 1.05
    assert found(checked(*sides)) == ("mismatch", "2.weight", "scale")


def test_a_weight_that_the_checkpoint_lacks_bars_a_pass(sides):
    engine, source, x = sides
    weights = {name: t for name, t in engine.state_dict().items() if name != "3.bias"}
    assert lab.check(lab.record(engine, x), source, x, weights=weights).verdict == "inconclusive"


def test_a_module_of_codes_and_scales_needs_no_dumps(sides):
    assert found(lab.check(*sides)) == RIGHT
    sides[0][2].bias = nn.Parameter(torch.zeros(128))
    assert found(lab.check(*sides))[:2] == ("mismatch", "2.bias")


def test_a_mask_of_bytes_does_not_make_a_module_quantised(sides):
    _, source, x = sides
    port = copy.deepcopy(source)
    port.register_buffer("pattern", torch.ones(64, 64, dtype=torch.uint8).tril())
    assert "grad(0.weight)" in {entry.name for entry in lab.check(port, source, x).ledger}


def test_codes_that_cannot_be_decoded_are_refused(sides):
    layer = sides[0][0]
    layer.register_buffer("steps", layer._buffers.pop("weight_scale"))
    layer.weight_scale = layer.steps
    with pytest.raises(lab.LabError, match="decode"):
        lab.check(*sides)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_torch_ao_dynamic_modules(sides, dtype):
    _, source, x = sides
    module = torch.ao.quantization.quantize_dynamic(source, {nn.Linear}, dtype)
    assert found(lab.check(module, source, x)) == RIGHT


def by_scale(scale, rounding=torch.round):
    return lambda x: (rounding(x / scale).clamp(-128, 127), scale)


def but_for_outliers(x):
    is_outlier = x.abs() >= 6
    codes, scale = to_int8(x.half().float().masked_fill(is_outlier, 0))
    return (x / scale).where(is_outlier.any(0), codes), scale


def with_quantiser(sides, quantise):
    for layer in sides[0]:
        layer.quantise = quantise
    return sides


def test_a_static_scale_is_taken_from_the_checkpoint(sides):
    engine, source, x = with_quantiser(sides, by_scale(0.04))
    unknown = lab.check(engine, source, x)
    assert unknown.verdict == "inconclusive"
    assert "activations(2)" in {entry.name for entry in unknown.ledger if entry.status == "open"}
    for at in (0, 2, 3):
        engine[at].register_buffer("input_scale", torch.tensor(0.04))
    assert found(lab.check(engine, source, x)) == RIGHT
    engine[0].quantise, engine[0].input_scale = by_scale(0.004), torch.tensor(0.004)
    assert found(lab.check(engine, source, x)) == ("mismatch", "0", "scale")  # it clips most values


def test_a_static_scale_may_clip_an_outlier(sides):
    engine, source, x = with_quantiser(sides, by_scale(0.04))
    for at in (0, 2, 3):
        engine[at].register_buffer("input_scale", torch.tensor(0.04))
    x[0, 5] = 60
    assert found(lab.check(engine, source, x)) == RIGHT


def test_a_layer_that_rounds_its_input_may_be_checked_alone():
    torch.manual_seed(0)
    source, x = nn.Linear(64, 64), torch.randn(16, 64)
    engine = Int8Linear(source)
    engine.forward = lambda x: nn.functional.linear(
        torch.mul(*to_int8(x)) * engine.gain, engine.weight * engine.weight_scale, engine.bias
    )
    assert found(lab.check(engine, source, x)) == RIGHT
    engine.gain = 1.02
    assert lab.check(engine, source, x).verdict == "mismatch"


def with_scale(guarded):
    def quantise(x):
        scale = guarded(x.abs().amax(-1, keepdim=True))
        return (x / scale).round(), scale

    return quantise


@pytest.mark.parametrize(
    "guarded",
    [
        lambda top: top / 127 + 1e-8,
        lambda top: top / 127 + 1e-5,
        lambda top: (top + 1e-5) / 127,
        lambda top: (top / 127).clamp(min=1e-5),
    ],
)
def test_a_dynamic_scale_may_have_an_epsilon_which_excuses_no_gain(sides, guarded):
    sides[2][:8] *= 3e-4
    assert found(lab.check(*with_quantiser(sides, with_scale(guarded)))) == RIGHT
    sides[0][2].gain = 1.0005
    assert found(lab.check(*sides))[:2] == ("mismatch", "2")


def test_an_epsilon_may_not_swallow_the_activations():
    torch.manual_seed(0)
    source = nn.Linear(64, 64)
    source.bias.data.zero_()
    engine = Int8Linear(source)
    engine.quantise = with_scale(lambda top: top / 127 + 1e-5)
    assert lab.check(engine, source, 5e-6 * torch.randn(16, 64)).verdict == "mismatch"


@pytest.mark.parametrize(
    ("between", "verdict"), [(nn.ReLU(), "rounding"), (nn.GELU(), "inconclusive")]
)
def test_a_run_shows_whether_moved_scales_cancel_in_an_unknown_model(between, verdict):
    torch.manual_seed(0)
    source = nn.Sequential(nn.LayerNorm(64), between, nn.Linear(64, 128))
    source[0].bias.data.normal_(0, 0.1)
    moved, factors = copy.deepcopy(source).requires_grad_(False), torch.randn(64).mul(0.5).exp()
    moved[0].weight /= factors
    moved[0].bias /= factors
    moved[2].weight *= factors
    moved[2] = Int8Linear(moved[2])
    assert lab.check_weights(moved, source).verdict == "inconclusive"
    assert lab.check(moved, source, torch.randn(16, 64)).verdict == verdict


def test_outliers_may_be_set_apart(sides):
    sides[2][3, 5] = 20
    assert found(lab.check(*with_quantiser(sides, but_for_outliers))) == RIGHT


def test_an_unknown_quantiser_excuses_no_bias_and_no_gain(sides):
    assert lab.check(*with_quantiser(sides, by_scale(0.04, torch.trunc))).verdict == "mismatch"
    with_quantiser(sides, by_scale(0.04))[0][0].gain = 1.02
    assert found(lab.check(*sides))[:2] == ("mismatch", "0")


def test_one_noisy_product_among_sound_ones_is_a_fault(sides):
    sides[0][2].quantise = by_scale(0.04)
    assert found(lab.check(*sides))[:2] == ("mismatch", "2")


def test_a_kernel_that_misreads_its_weights_is_no_unknown_quantiser():
    torch.manual_seed(0)
    source, x = nn.Linear(64, 256), torch.randn(16, 64)
    engine = Int8Linear(source)
    engine.forward = lambda x: x @ (engine.weight // 2 * 2 * engine.weight_scale).T + engine.bias
    assert lab.check(engine, source, x).verdict == "mismatch"


def by_experts(x, weight):
    return nn.functional.grouped_mm(x.flatten(0, 1), weight, offs=torch.tensor([8, 32]).int())


@pytest.mark.parametrize("op", [torch.conv2d, torch.bmm, by_experts, lambda x, w: w @ x.mT])
def test_activations_are_rounded_before_any_kind_of_product(op):
    class Layer(nn.Module):
        def forward(self, x):
            return op(x, self.weight)

    torch.manual_seed(0)
    shapes = [(2, 8, 9, 9), (16, 8, 3, 3)] if op is torch.conv2d else [(2, 16, 32), (2, 32, 32)]
    source, (x, weight) = Layer(), map(torch.randn, shapes)
    source.weight = nn.Parameter(weight)
    (codes, scale), (levels, step) = to_int8(weight, None), to_int8(x, None)
    weights = {"weight": codes.to(torch.int8), "weight_scale": scale.flatten()}
    result = op(levels * step, codes * scale)
    assert found(lab.check({"output": result}, source, x, weights=weights)) == RIGHT
    assert lab.check({"output": 1.002 * result}, source, x, weights=weights).verdict == "mismatch"


def on_grid(source, top=7, group=32):
    rounded = copy.deepcopy(source)
    for layer in (rounded[0], rounded[2], rounded[3]):
        groups = layer.weight.data.view(-1, group or layer.weight.numel())
        step = groups.abs().amax(1, keepdim=True) / top
        groups.copy_((groups / step).round() * step)
    return rounded


@pytest.mark.parametrize(
    ("top", "group", "declared", "verdict"),
    [
        (3, 32, "int4", "mismatch"),
        (3, 32, "int4-32", "mismatch"),
        (7, 128, "int4-32", "mismatch"),
        (7, 0, "int4-32", "mismatch"),
        (7, 32, "int4-64", "mismatch"),
        (7, 64, "int4-64", "rounding"),
        (7, 64, "int4", "rounding"),
    ],
)
def test_the_declared_bits_and_group_bind(sides, top, group, declared, verdict):
    _, source, x = sides
    assert lab.check(on_grid(source, top, group), source, x, declared).verdict == verdict


def test_float_weights_on_a_declared_grid(sides):
    _, source, x = sides
    rounded = on_grid(source)
    assert found(lab.check(rounded, source, x, "int4")) == RIGHT
    rounded[1] = nn.GELU("tanh")
    assert found(lab.check(rounded, source, x, "int4"))[:2] == ("mismatch", "1")


def test_weights_are_for_dumps_and_the_forward_pass(sides):
    engine, source, x = sides
    with pytest.raises(lab.LabError, match="weights"):
        lab.check(source, source, x, weights=engine.state_dict())
    with pytest.raises(lab.LabError, match="gradients"):
        lab.check(lab.record(engine, x), source, x, weights=engine.state_dict(), gradients=True)


def test_blocks_of_32_are_those_of_the_gguf_package():
    x, type = (
        torch.randn(8, 96, generator=torch.Generator().manual_seed(0)),
        g.gguf.GGMLQuantizationType.Q8_0,
    )
    expected = g.gguf.dequantize(g.gguf.quantize(x.numpy(), type), type)
    assert torch.equal(usual_for("Q8_0")(x).float(), torch.from_numpy(expected))


@pytest.mark.parametrize("quantiser", QUANTISERS, ids=lambda quantiser: quantiser.name)
def test_a_quantiser_keeps_zeros_and_takes_any_width(quantiser):
    x = torch.tensor([[0.0] * 40, [1.0, -0.5] * 20])
    assert torch.allclose(quantiser(x), x.double(), rtol=0.01, atol=0)


@pytest.mark.parametrize("config", ["Int8DynamicActivationInt8Weight", "Float8WeightOnly"])
def test_torchao_modules(sides, config):
    ao = pytest.importorskip("torchao.quantization")
    _, source, x = sides
    module = copy.deepcopy(source)
    ao.quantize_(module, getattr(ao, f"{config}Config")())
    assert found(lab.check(module, source, x)) == RIGHT
    module[2].weight.scale.mul_(1.05)
    assert found(lab.check(module, source, x))[:2] == ("mismatch", "2.weight")


@pytest.mark.parametrize("approximate", [nn.GELU("tanh"), lambda x: x * (1.702 * x).sigmoid()])
def test_a_gelu_node_of_ggml_may_come_from_its_table(sides, approximate):
    _, layers, x = sides

    def source(x):
        return approximate(layers[0](x)) * x

    gate, weights = layers[0](x).detach(), layers.state_dict()
    dumps = {"ffn_gate-0": gate, "ffn_geglu-0": approximate(gate.half().float()).half() * x}
    assert lab.check(dumps, source, x, weights=weights)
    dumps["ffn_geglu-0"] *= 1.005
    assert lab.check(dumps, source, x, weights=weights).culprit == "ffn_geglu-0"


def test_a_format_of_weights_alone_leaves_the_arithmetic_to_the_candidate():
    torch.manual_seed(0)
    source = nn.Sequential(nn.Linear(128, 64), nn.GELU()).bfloat16()
    port, x = copy.deepcopy(source), torch.randn(8, 128).bfloat16()
    weight = port[0].weight.data
    scale = weight.float().abs().amax(1, keepdim=True) / 7
    weight.copy_((weight / scale).round() * scale)
    assert found(lab.check(port, source, x, "int4")) == RIGHT
    assert lab.check(port, source, x, "fp32+int4").verdict == "mismatch"
    port[1] = nn.SiLU()
    assert found(lab.check(port, source, x, "int4"))[:2] == ("mismatch", "1")


class Codes(nn.Parameter):
    """As bitsandbytes' are, it is described by an object that it carries."""


class Repacking(nn.Linear):
    """It reverses its rows when it first runs, and again when it is saved."""

    def __init__(self, source):
        super().__init__(*source.weight.shape[::-1], bias=False)
        self.weight = Codes(source.weight.detach().clone(), False)
        self.weight.layout_state = SimpleNamespace(order=torch.arange(self.out_features))

    def repack(self):
        state = self.weight.layout_state
        self.weight.data, state.order = self.weight.data.flip(0), state.order.flip(0)

    def forward(self, x):
        if not self.weight.layout_state.order[0]:
            self.repack()
        return nn.functional.linear(x, self.weight[self.weight.layout_state.order])

    def _save_to_state_dict(self, *arguments):
        if self.weight.layout_state.order[0]:
            self.weight.data = self.weight.data.flip(0)  # and its description is left behind
        super()._save_to_state_dict(*arguments)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("call", ["check", "check_weights", "diff"])
def test_a_layer_that_repacks_itself_is_left_whole(call, has_run):
    source, x = nn.Linear(16, 8, bias=False).requires_grad_(False), torch.randn(4, 16)
    layer = Repacking(source)
    if has_run:
        layer(x)
    getattr(lab, call)(layer, source, *([x] if call == "check" else []))
    torch.testing.assert_close(layer(x), source(x))
