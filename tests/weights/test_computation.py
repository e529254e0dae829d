"""`lab.check` on quantised models: dumps with `weights=`, modules, and real llama.cpp."""

import copy
import subprocess

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lab
from lab.cli.check import check as command
from lab.frontends.llama_cpp.program import find_build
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


@pytest.fixture(scope="module")
def llama():
    return g.tiny_llama(tied=True), torch.randint(3, g.VOCABULARY, (1, 12))


@pytest.fixture
def llama_cpp():
    try:
        find_build()
    except lab.LabError:
        pytest.skip("llama.cpp is not installed")


@pytest.fixture
def run_gguf(llama_cpp, llama, tmp_path):
    def run(type, **faults):
        return lab.check(g.write_gguf(tmp_path / "model.gguf", llama[0], type, **faults), *llama)

    return run


@pytest.mark.parametrize("type", ["F16", "Q5_1"])
def test_a_right_file_passes_in_llama_cpp_with_every_node_judged(run_gguf, type):
    result = run_gguf(type)
    assert found(result) == RIGHT
    assert {entry.status for entry in result.ledger} == {"judged"}
    assert {"Qcur-1#2", "Kcur-1#2", "ffn_out-1"} <= {entry.name for entry in result.ledger}


@pytest.mark.usefixtures("llama_cpp")
def test_an_offset_meets_an_outlier_that_its_weights_ignore(tmp_path):
    model = g.tiny_llama(1)
    block = model.model.layers[0]
    block.post_attention_layernorm.weight.data[5] = 100
    for layer in (block.mlp.gate_proj, block.mlp.up_proj):
        layer.weight.data[:, 5] = 0
    path = g.write_gguf(tmp_path / "model.gguf", model, "Q5_1")
    assert found(lab.check(path, model, torch.arange(3, 15)[None])) == RIGHT


@pytest.mark.parametrize(
    ("key", "value", "culprit", "cause"),
    [
        ("llama.rope.freq_base", 1e5, "Qcur-0#2", "rotary_base"),
        ("llama.attention.layer_norm_rms_epsilon", 1e-5, "norm-0", "epsilon"),
    ],
)
def test_a_fault_in_the_metadata_names_its_key(run_gguf, key, value, culprit, cause):
    result = run_gguf("Q4_0", metadata={key: value})
    assert found(result) == ("mismatch", culprit, cause)
    assert key in result.summary()


@pytest.mark.usefixtures("llama_cpp")
def test_a_wrong_setting_counts_though_the_prompt_does_not_reach_it(llama, tmp_path):
    key = "llama.rope.freq_base"
    path = g.write_gguf(tmp_path / "model.gguf", llama[0], metadata={key: 1e5})
    assert found(lab.check(path, llama[0], llama[1][:, :1])) == ("mismatch", key, "rotary_base")


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("is_rounded_first", [True, False])
def test_a_reference_in_bf16_is_no_fault_of_the_file(tmp_path, is_rounded_first):
    model, ids = g.tiny_llama(1), torch.arange(3, 15)[None]
    reference = copy.deepcopy(model).bfloat16()
    source = reference if is_rounded_first else model
    result = lab.check(g.write_gguf(tmp_path / "right.gguf", source, "Q8_0"), reference, ids)
    assert found(result) == RIGHT
    assert "inv_freq" in result.summary()
    assert any(e.allowance == "rounded_reference" for e in result.ledger) != is_rounded_first
    path = g.write_gguf(tmp_path / "wrong.gguf", source, metadata={"llama.rope.freq_base": 1.01e4})
    assert found(lab.check(path, reference, ids)) == ("mismatch", "Qcur-0#2", "rotary_base")


@pytest.mark.usefixtures("llama_cpp")
def test_a_rounded_table_that_cannot_be_rebuilt_is_named(tmp_path):
    model = g.tiny_llama(1).bfloat16()
    path = g.write_gguf(tmp_path / "model.gguf", model)
    del model.model.rotary_emb.config
    assert "inv_freq" in lab.check(path, model, torch.arange(3, 15)[None]).summary()


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("is_file_padded", [True, False])
def test_a_padded_vocabulary_is_judged_on_the_shared_rows(tmp_path, is_file_padded):
    model, ids = g.tiny_llama(1), torch.arange(3, 15)[None]
    padded = copy.deepcopy(model)
    padded.resize_token_embeddings(384)
    source, reference = (padded, model) if is_file_padded else (model, padded)
    result = lab.check(g.write_gguf(tmp_path / "right.gguf", source, "Q8_0"), reference, ids)
    assert found(result) == RIGHT
    assert sum(entry.name.endswith("[320:384]") for entry in result.ledger) == 2
    source.lm_head.weight.data[319] *= 1.1
    path = g.write_gguf(tmp_path / "wrong.gguf", source, "Q8_0")
    assert found(lab.check_weights(path, reference))[:2] == ("mismatch", "lm_head.weight")


def test_a_fault_in_a_tensor_has_its_gguf_name(run_gguf):
    name = "blk.1.ffn_up.weight"
    result = run_gguf("Q8_0", before=lambda tensors: tensors.update({name: tensors[name] * 1.04}))
    assert found(result) == ("mismatch", "model.layers.1.mlp.up_proj.weight", "scale")
    assert name in result.summary()


@pytest.mark.usefixtures("llama_cpp")
def test_unscaled_rotary_frequencies_name_the_missing_tensor(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    model = g.tiny_llama(1, rope_parameters=rope)
    path = g.write_gguf(tmp_path / "model.gguf", model, "Q8_0")
    for ids in torch.randint(3, g.VOCABULARY, (2, 1, 6)):
        result = lab.check(path, model, ids)
        assert found(result) == ("mismatch", "Qcur-0#2", "rotary_scaling")
        assert "rope_freqs.weight" in result.summary()


@pytest.mark.usefixtures("llama_cpp")
def test_the_last_node_is_the_output_however_wrong(tmp_path):
    model = g.tiny_llama(1, intermediate_size=g.VOCABULARY)
    path = g.write_gguf(tmp_path / "model.gguf", model, before=lambda t: t.pop("output.weight"))
    result = lab.check(path, model, torch.arange(3, 15)[None])
    assert found(result)[:2] == ("mismatch", "result_output")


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


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("name", ["logits.gguf", "llamacpp-model.bin"])
def test_the_logits_files_of_the_stock_programs(llama, tmp_path, name):
    model, ids = llama[0], torch.tensor([[1, *(byte + 3 for byte in "▁ferry".encode())]])
    path, logits = g.write_gguf(tmp_path / "model.gguf", model, "F32"), tmp_path / name
    command = ["llama-debug", "--save-logits", "--logits-output-dir", tmp_path]
    program, *options = ["llama-results", "--output", logits] if "gguf" in name else command
    options += ["-m", path, "-p", "ferry", "-t", "1"]
    subprocess.run([g.llama_program(program), *options], check=True, capture_output=True)
    assert lab.check(logits, model, ids, weights=path if "bin" in name else None)
    assert not lab.check(logits, lambda ids: 1.02 * model(ids).logits, ids)
    with pytest.raises(lab.LabError, match="token ids"):
        lab.check(logits, model, ids.flip(1))


def test_the_command_and_the_page_run_a_file_against_a_folder(run_gguf, llama, tmp_path):
    source, ids = tmp_path / "source", llama[1][0].tolist()
    (model := copy.deepcopy(llama[0]).bfloat16()).save_pretrained(source)
    path = str(g.write_gguf(tmp_path / "model.gguf", model, "Q8_0"))
    ran = CliRunner().invoke(command, [path, "--reference", str(source), "--token-ids", str(ids)])
    assert ran.exit_code == 0, ran.output
    request = {"kind": "your_model", "model": str(source), "token_ids": ids, "dumps": path}
    assert found(lab.run(request)) == RIGHT


def test_a_file_that_llama_cpp_refuses_gives_its_complaint(run_gguf):
    with pytest.raises(lab.LabError, match="cannot run"):
        run_gguf("F16", metadata={"llama.block_count": 3})


def test_without_llama_cpp_it_says_what_needs_none(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_LLAMA_CPP", str(tmp_path))
    with pytest.raises(lab.LabError, match="check_weights"):
        lab.check(g.write_gguf(tmp_path / "model.gguf", llama[0]), *llama)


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


@pytest.mark.skipif(not g.llama_program("llama-quantize"), reason="llama.cpp is not installed")
def test_a_token_beyond_the_vocabulary_is_named(tmp_path):
    model = g.tiny_llama(1)
    with pytest.raises(lab.LabError, match="0 to 319, and the prompt has 320"):
        lab.check(g.write_gguf(tmp_path / "m.gguf", model), model, torch.tensor([[3, 320]]))
