"""Each format is held to its own step, whichever way it is stored or declared."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import lab
from lab.arithmetic.weights import WeightFormat
from lab.files import read_tensors
from lab.formats.grouped import NF4_LEVELS
from lab.frontends.weights.audit import audit_weights
from lab.frontends.weights.causes import explain
from tests.weights import quantisers as q
from tests.weights.quantisers import RIGHT, found

SOURCE = q.source(blocks=2)
UP = "model.layers.1.mlp.up_proj.weight"
FIRST = "model.layers.0.self_attn.q_proj.weight"
ROUNDED = {name: q.quantise(w) for name, w in SOURCE.items() if q.is_projection(name)}
COMPENSATED = {
    name: q.quantise(
        w, 4, q.correlated_activations(size), np.random.default_rng(0).permutation(size)
    )
    for name, w in SOURCE.items()
    if q.is_projection(name) and (size := w.shape[1])
}
RECORDED = Path(__file__).with_name("recorded")


def stored(grids, layout=q.as_gptq, change=lambda *parts: parts, only=UP):
    return q.checkpoint(
        SOURCE, lambda name, _: layout(*(change(*grids[name]) if only in name else grids[name]))
    )


@pytest.mark.parametrize("layout", [q.as_gptq, q.as_awq])
def test_packed_codes_decode_to_what_was_quantised(layout):
    audit = audit_weights(stored(ROUNDED, layout), SOURCE)
    assert audit.verdict == "rounding"
    assert not any(entry.allowance for entry in audit.ledger)
    assert np.allclose(audit.weights[UP].values(), q.decode(*ROUNDED[UP]), atol=1e-7)
    assert audit.weights[UP].format == "int4-32"
    assert audit.weights[UP].stored_as == UP.replace("weight", "qweight")


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_gptq_of_other_widths(bits):
    parts = q.as_gptq(*q.quantise(SOURCE[UP], bits), bits)
    assert found(parts, {"weight": SOURCE[UP]}) == RIGHT


def one_row(scales):
    return np.where(np.arange(len(scales))[:, None] == 5, 1.4 * scales, scales)


FAULTS = {
    "scale": (lambda c, s, z, g: (c, 1.12 * s, z, g), "scale"),
    "smaller scale": (lambda c, s, z, g: (c, 0.92 * s, z, g), "scale"),
    "one row's scale": (lambda c, s, z, g: (c, one_row(one_row(s)), z, g), "scale"),
    "zero point": (lambda c, s, z, g: (c, s, z + 1, g), "zero_point"),
    "nibbles": (lambda c, s, z, g: (c[:, np.arange(64) ^ 1], s, z, g), "nibble_order"),
    "scales in another order": (lambda c, s, z, g: (c, s[::-1], z, g), "group_order"),
    "never loaded": (lambda c, s, z, g: (0 * c, 0 * s, z, g), "not_loaded"),
}


@pytest.mark.parametrize("grids", [ROUNDED, COMPENSATED], ids=["rounded", "compensated"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_packed_weights_is_named(fault, grids):
    change, cause = FAULTS[fault]
    verdict, culprit, named = found(stored(grids, change=change), SOURCE)
    assert (verdict, culprit) == ("mismatch", UP)
    # Compensation blurs the groups' ranges, by which exchanged scales are told from wrong ones.
    assert named == cause or (grids is COMPENSATED and (cause, named) == ("group_order", "scale"))


def test_plain_rounding_hides_less_than_compensation_and_each_says_how_much():
    hidden = [
        lab.check_weights(stored(grids), SOURCE).candidates[0][UP].budget.hidden
        for grids in (ROUNDED, COMPENSATED)
    ]
    assert hidden[0] < 0.05 < hidden[1]
    wrong = stored(ROUNDED, change=lambda c, s, z, g: (c, 1.05 * s, z, g))
    assert found(wrong, SOURCE) == ("mismatch", UP, "scale")


def test_a_fault_in_every_matrix_is_no_convention():
    everywhere = stored(ROUNDED, change=FAULTS["zero point"][0], only="")
    assert found(everywhere, SOURCE) == ("mismatch", FIRST, "zero_point")
    in_sequence = stored(ROUNDED, lambda *parts: q.as_awq(*parts, order=list(range(8))))
    assert found(in_sequence, SOURCE) == ("mismatch", FIRST, "nibble_order")


def test_compensation_is_allowed_and_recorded_but_not_in_one_matrix_alone():
    result = lab.check_weights(stored(COMPENSATED), SOURCE)
    assert result.verdict == "rounding"
    assert {entry.name for entry in result.ledger if entry.allowance == "calibrated"} == {*ROUNDED}
    assert found(stored(ROUNDED | {UP: COMPENSATED[UP]}), SOURCE)[:2] == ("mismatch", UP)


def compensated(weight):
    parts = q.quantise(weight, 4, q.correlated_activations(weight.shape[1]))
    return q.as_gptq(*parts)


def test_compensation_does_not_excuse_scaled_columns():
    source = np.random.default_rng(0).normal(size=(512, 64))
    assert found(compensated(source), {"weight": source}) == RIGHT
    scaled = source * np.linspace(0.8, 1.2, 64)[np.arange(64) * 17 % 64]
    assert found(compensated(scaled), {"weight": source}) == ("mismatch", "weight", "scale")


def test_a_fine_group_may_take_in_the_errors_of_a_coarse_one_but_may_not_vanish():
    source = np.random.default_rng(0).normal(size=(512, 64))
    source[5, 32:] *= 0.05
    parts = compensated(source)
    assert found(parts, {"weight": source}) == RIGHT
    parts["scales"][1, 5] = 0
    assert found(parts, {"weight": source})[0] == "mismatch"


def test_a_forgotten_order_of_groups_is_found():
    without = {name: each for name, each in stored(COMPENSATED).items() if "g_idx" not in name}
    assert found(without, SOURCE)[:2] == ("mismatch", FIRST)


def test_the_config_says_which_version_of_gptq_a_folder_has(tmp_path):
    save_file(stored(ROUNDED), tmp_path / "model.safetensors")
    for version, expected in (("gptq", RIGHT), ("gptq_v2", ("mismatch", FIRST, "zero_point"))):
        config = {"quantization_config": {"quant_method": "gptq", "checkpoint_format": version}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert found(tmp_path, SOURCE) == expected


@pytest.mark.parametrize("bits", [4, 8, None])
def test_moved_scales_pass_only_where_they_cancel(bits):
    def quantised(weights):
        if bits is None:
            return weights
        return q.checkpoint(weights, lambda _, weight: q.as_gptq(*q.quantise(weight, bits), bits))

    weights = q.source(blocks=1, biases=True)
    source = SimpleNamespace(state_dict=lambda: weights, config={"model_type": "llama"})
    moved = q.with_moved_scales(weights)
    assert found(quantised(moved), source) == RIGHT
    assert found(quantised(moved), weights)[0] == "inconclusive"  # it might be Gemma
    key, norm, down = (
        f"model.layers.0.{kind}.weight"
        for kind in ("self_attn.k_proj", "input_layernorm", "mlp.down_proj")
    )
    assert found(quantised(moved | {key: weights[key]}), source) == (
        "mismatch",
        key,
        "not_rescaled",
    )
    assert found(quantised(moved | {down: 1.1 * moved[down]}), source) == (
        "mismatch",
        down,
        "scale",
    )
    assert found(quantised(moved | {norm: weights[norm]}), source)[0] == "mismatch"
    assert found(quantised(moved | {down: weights[down]}), source)[0] == "mismatch"


def fp8(weight, block):
    tiles = weight.reshape(-1, block[0], weight.shape[1] // block[1], block[1])
    scales = np.abs(tiles).max((1, 3), keepdims=True) / 448
    codes = (tiles / scales).astype(ml_dtypes.float8_e4m3fn).reshape(weight.shape)
    return {"weight": codes, "weight_scale_inv": scales[:, 0, :, 0]}


def test_fp8_with_its_neighbours_scale():
    right = q.checkpoint(SOURCE, lambda _, weight: fp8(weight, weight.shape))
    assert found(right, SOURCE) == RIGHT
    assert found(q.checkpoint(SOURCE, lambda _, weight: fp8(weight, (16, 32))), SOURCE) == RIGHT
    scale = f"{UP}_scale_inv"
    wrong = right | {scale: right[scale.replace("up", "gate")]}
    assert found(wrong, SOURCE) == ("mismatch", UP, "scale")


def test_a_scale_that_is_too_coarse_cannot_excuse_itself():
    scale = np.abs(SOURCE[UP]).max(1, keepdims=True) / 7
    parts = {"weight": np.rint(SOURCE[UP] / scale).astype(np.int8), "weight_scale": scale}
    assert found(parts, {"weight": SOURCE[UP]})[::2] == ("mismatch", "coarser_arithmetic")


def test_float_casts_are_held_to_half_a_step():
    weight = {"w": SOURCE[UP]}
    truncated = (SOURCE[UP].view(np.uint32) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)
    assert found({"w": truncated}, weight) == ("mismatch", "w", "toward_zero")
    through = {"w": SOURCE[UP].astype(ml_dtypes.bfloat16).astype(np.float16)}
    assert found(through, weight) == ("mismatch", "w", "coarser_arithmetic")
    assert found(through, weight, "bf16") == RIGHT
    large = {"w": SOURCE[UP] * np.float32(1e6)}
    with np.errstate(over="ignore"):
        assert found({"w": large["w"].astype(np.float16)}, large)[2] == "overflow"


@pytest.mark.parametrize("format", ["int4", "int3-64", "nf4", "int8", "e4m3", "mxfp4", "nvfp4"])
def test_float_weights_on_a_grid_pass_once_it_is_declared(format):
    def on_grid(_, weight):
        return {"weight": WeightFormat.of(format).rounded(torch.from_numpy(weight)).numpy()}

    candidate = q.checkpoint(SOURCE, on_grid)
    assert found(candidate, SOURCE)[0] == "mismatch"
    assert found(candidate, SOURCE, format) == RIGHT
    assert found(candidate | {UP: 1.12 * candidate[UP]}, SOURCE, format) == (
        "mismatch",
        UP,
        "scale",
    )


def test_a_declared_grid_may_be_compensated_but_covers_no_matrix_that_is_off_it():
    def compensated(_, weight):
        activations = q.correlated_activations(weight.shape[1])
        return {"weight": q.decode(*q.quantise(weight, 4, activations))}

    candidate, table = q.checkpoint(SOURCE, compensated), "model.embed_tokens.weight"
    assert found(candidate, SOURCE, "int4") == RIGHT
    assert found(candidate | {table: 1.001 * SOURCE[table]}, SOURCE, "int4")[1:] == (table, "scale")


@pytest.mark.parametrize("name", ["int4", "nf4-32", "fp32+int8"])
def test_a_weight_format_is_emulated_by_its_name(name):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 8, bias=False), torch.randn(3, 64)
    with lab.emulate(name):
        emulated = layer(x)
    weight = WeightFormat.of(name.removeprefix("fp32+")).rounded(layer.weight)
    assert torch.allclose(emulated, x @ weight.T, atol=1e-6)
    assert not torch.allclose(emulated, layer(x), atol=1e-4)
    with pytest.raises(lab.LabError, match="format of weights"):
        lab.matmul(x, x.T, arithmetic=name)


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_what_the_makers_packages_wrote_decodes_as_they_decode_it(path):
    tensors = read_tensors(path)
    reference, decoded = {"weight": np.load(RECORDED / "source.npy")}, tensors.pop("decoded")
    audit = audit_weights(tensors, reference)
    assert audit.verdict == "rounding"
    assert not any(entry.allowance for entry in audit.ledger)
    assert np.allclose(
        audit.weights["weight"].values(), decoded.astype("f4"), rtol=2**-7, atol=1e-6
    )
    assert found(tensors, {"weight": reference["weight"] / 1.15})[::2] == ("mismatch", "scale")


def test_nf4_is_that_of_bitsandbytes():
    tensors, source = (
        read_tensors(RECORDED / "bnb-nf4.safetensors"),
        np.load(RECORDED / "source.npy"),
    )
    assert np.allclose(NF4_LEVELS, tensors["weight.quant_map"], atol=1e-6)
    rounded = WeightFormat.of("nf4").rounded(torch.from_numpy(source))
    assert np.allclose(rounded, tensors["decoded"].astype("f4"), rtol=2**-7)


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantised_modules():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32))
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert found(quantised, model) == RIGHT
    model[2].weight.data *= 1.02
    assert found(quantised, model) == ("mismatch", "2.weight", "scale")


@pytest.mark.parametrize("part", ["scales", "g_idx", "qzeros"])
def test_parts_that_do_not_belong_together_are_refused(part):
    parts = q.as_gptq(*ROUNDED[UP])
    with pytest.raises(lab.LabError, match="belong together"):
        lab.check_weights(parts | {part: parts[part][:-1]}, {"weight": SOURCE[UP]})


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_torchao_modules(format):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "fp8": ao.Float8WeightOnlyConfig(),
    }[format]
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 64)).bfloat16()
    reference = {name: weight.clone() for name, weight in model.state_dict().items()}
    ao.quantize_(model, config)
    assert found(model, reference) == RIGHT
    model[1].weight.scale.mul_(1.05)
    assert found(model, reference) == ("mismatch", "1.weight", "scale")


def on_levels(weight, kind, scale_error):
    """As bitsandbytes stores it. A scale may be rounded after its codes were found."""
    tensors = dict(read_tensors(RECORDED / f"bnb-{kind}.safetensors"))
    table, blocks = tensors["weight.quant_map"], weight.reshape(-1, 64)
    tops = np.abs(blocks).max(1)
    codes = np.abs((blocks / tops[:, None])[..., None] - table).argmin(-1).astype(np.uint8).ravel()
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float32", "shape": weight.shape}
    parts = {"weight": codes[::2] << 4 | codes[1::2], "weight.quant_map": table}
    if scale_error:
        state |= {"nested_offset": 0.0, "nested_blocksize": 1}
        errors = np.random.default_rng(1).uniform(-scale_error, scale_error, len(tops))
        parts |= {
            "weight.nested_absmax": tops * (1 + errors),
            "weight.nested_quant_map": np.ones(1),
        }
        tops = np.zeros(len(tops), np.uint8)
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return parts | {"weight.absmax": tops, f"weight.quant_state.bitsandbytes__{kind}": text}


@pytest.mark.parametrize("scale_error", [0, 0.04])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_bias_of_uneven_levels_on_flat_weights_is_rounding(kind, scale_error):
    flat = np.random.default_rng(0).uniform(-1, 1, (512, 512)).astype(np.float32)
    parts = on_levels(flat, kind, scale_error)
    assert found(parts, {"weight": flat}) == RIGHT
    for factor in (0.94, 1.06):
        assert found(parts, {"weight": flat * factor})[::2] == ("mismatch", "scale")


@pytest.mark.parametrize(("kind", "other"), [("nf4", "fp4"), ("fp4", "nf4")])
def test_four_bit_codes_are_read_by_their_label_and_by_their_table(kind, other):
    source = {"weight": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)}
    own, others = (on_levels(source["weight"], each, 0) for each in (kind, other))
    table = {"weight.quant_map": own["weight.quant_map"]}
    assert found(others | table | {"weight": own["weight"]}, source)[0] == "mismatch"
    assert found(others | table, source)[0] == "inconclusive"
    assert found(own | {"weight.quant_map": own["weight.quant_map"][::-1]}, source)[0] == "mismatch"


def test_a_cause_that_leaves_some_of_the_error_is_not_named():
    source = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    parts = on_levels(source, "nf4", 0)
    finding = audit_weights(parts, {"weight": source}).weights["weight"].worst
    assert explain(finding, [], allows_fitting=False).name == "unknown"
    one_row = source.copy()
    one_row[3] = source[3, ::-1]
    assert found(parts, {"weight": one_row})[2] == "one_stretch"
    assert found(parts, {"weight": one_row / 1.025})[::2] == ("mismatch", "unknown")


@pytest.mark.parametrize("layout", [q.as_gptq, q.as_awq])
def test_a_config_must_agree_with_the_codes(tmp_path, layout):
    def with_config(**changes):
        config = {"quantization_config": {"bits": 4, "group_size": 32} | changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return found(tmp_path, SOURCE)

    save_file(stored(ROUNDED, layout), tmp_path / "model.safetensors")
    assert with_config() == with_config(bits=8, dynamic={"+:.*proj": {"bits": 4}}) == RIGHT
    for key, value in (("bits", 8), ("group_size", 16), ("group_size", -1)):
        assert with_config(**{key: value}) == ("mismatch", f"quantization_config.{key}", "metadata")


def test_a_declared_format_that_no_matrix_has_is_no_pass():
    layer = torch.nn.Linear(64, 64)
    assert lab.check_weights(layer, layer, arithmetic="bf16").verdict == "rounding"
    for format in ("int4-32", "int8"):
        assert lab.check_weights(layer, layer, arithmetic=format).verdict == "inconclusive"
    result = lab.check(copy.deepcopy(layer), layer, torch.randn(8, 64), "int4-32", gradients=False)
    assert (result.verdict, result.causes[0].name) == ("mismatch", "not_quantised")
