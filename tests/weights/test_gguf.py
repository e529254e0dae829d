"""GGUF files that the gguf package, and llama.cpp where it is installed, have written."""

import copy
import json
import subprocess

import gguf
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file, save_model

import lab
from lab.cli.commands import app
from lab.experiments.weights import run
from lab.files import read_tensors
from lab.frontends.weights.audit import audit_weights
from lab.requests import Weights
from tests.weights import llama_gguf as g
from tests.weights.quantisers import RIGHT, found

UP, UP_NAME = "model.layers.1.mlp.up_proj.weight", "blk.1.ffn_up.weight"
QUERY, KEY = (f"model.layers.0.self_attn.{role}_proj.weight" for role in "qk")


@pytest.fixture(scope="module")
def model():
    return g.tiny_llama(tied=True)


@pytest.mark.parametrize("type", ["F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "MXFP4"])
def test_a_right_file_passes_and_gives_each_weight_as_its_package_decodes_it(model, tmp_path, type):
    audit = audit_weights(g.write_gguf(tmp_path / "m.gguf", model, type), model)
    assert audit.verdict == "rounding"
    assert list(audit.weights) == list(model.state_dict())
    kind, key = gguf.GGMLQuantizationType[type], audit.weights[KEY]
    decoded = gguf.dequantize(gguf.quantize(model.state_dict()[KEY].numpy(), kind), kind)
    assert np.array_equal(key.values(), decoded)
    assert (key.format, key.stored_as) == (type, "blk.0.attn_k.weight")


def in_every_block(kind, change):
    def plant(tensors):
        tensors |= {name: change(values) for name, values in tensors.items() if kind in name}

    return {"before": plant}


def in_codes(change):
    """A block of Q4_0 is a scale of two bytes, and then codes j and j + 16 in byte j."""

    def plant(tensors):
        blocks = tensors[UP_NAME].reshape(-1, 18)
        codes = change(np.concatenate([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], 1))
        blocks[:, 2:] = codes[:, :16] | codes[:, 16:] << 4

    return {"after": plant}


def part_again(values, heads):
    return values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)


def swap_gate_and_up(tensors):
    for gate in [name for name in tensors if "gate" in name]:
        up = gate.replace("gate", "up")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


def skip_interleaving(tensors):
    for kind, heads in (("attn_q", 4), ("attn_k", 2)):
        tensors |= {name: part_again(each, heads) for name, each in tensors.items() if kind in name}


def rename_one(tensors):
    tensors["blk.1.ffn_w3.weight"] = tensors.pop(UP_NAME)


FAULTS = {
    "scale": (in_every_block(UP_NAME, lambda values: 1.04 * values), UP, "scale"),
    "zero point": (in_codes(lambda codes: np.minimum(codes + 1, 15)), UP, "zero_point"),
    "nibbles swapped": (in_codes(lambda codes: np.roll(codes, 16, 1)), UP, "nibble_order"),
    "nibbles as neighbours": (
        in_codes(lambda codes: np.concatenate([codes[:, ::2], codes[:, 1::2]], 1)),
        UP,
        "nibble_order",
    ),
    "groups": (in_every_block(UP_NAME, lambda values: np.roll(values, 32, 1)), UP, "group_order"),
    "not interleaved": ({"before": skip_interleaving}, QUERY, "row_order"),
    "keys by the queries' heads": (
        in_every_block("attn_k", lambda values: g.interleave(part_again(values, 2), 4)),
        KEY,
        "row_order",
    ),
    "gate for up": (
        {"before": swap_gate_and_up},
        "model.layers.0.mlp.gate_proj.weight",
        "misplaced",
    ),
    "transposed in every block": (
        in_every_block("ffn_down", lambda values: values.T.copy()),
        "model.layers.0.mlp.down_proj.weight",
        "transposition",
    ),
    "one under another name": ({"before": rename_one}, UP, "misplaced"),
    "norms as Gemma's": (
        in_every_block("norm", lambda values: values + 1),
        "model.layers.0.input_layernorm.weight",
        "constant_offset",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_conversion_is_named(model, tmp_path, fault):
    hooks, culprit, cause = FAULTS[fault]
    path = g.write_gguf(tmp_path / "m.gguf", model, "Q4_0", **hooks)
    assert found(path, model) == ("mismatch", culprit, cause)


def test_even_noise_is_left_open_where_the_format_is_not_known_for_calibration(model, tmp_path):
    random = np.random.default_rng(0)

    def add_noise(tensors):
        for values in (values for values in tensors.values() if values.ndim > 1):
            values += random.normal(0, 0.006, values.shape)

    path = g.write_gguf(tmp_path / "m.gguf", model, "Q4_0", before=add_noise)
    assert found(path, model)[0] == "inconclusive"


@pytest.mark.skipif(not g.llama_program("llama-quantize"), reason="llama.cpp is not installed")
def test_the_k_and_i_types_of_llama_cpp(tmp_path):
    model = g.tiny_llama(blocks=1, width=256)
    source = g.write_gguf(tmp_path / "source.gguf", model, "F32")
    for type in ("Q2_K", "Q4_K_M", "IQ3_S", "Q5_K_S"):
        assert found(g.quantise_with_llama_cpp(source, tmp_path / "k.gguf", type), model) == RIGHT
    assert found(tmp_path / "k.gguf", source) == RIGHT


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("llama.rope.freq_base", 5e5, "rotary_base"),
        ("llama.attention.layer_norm_rms_epsilon", 1e-5, "epsilon"),
        ("llama.attention.head_count_kv", 4, "metadata"),
    ],
)
def test_a_wrong_setting_is_the_culprit(model, tmp_path, key, value, cause):
    path = g.write_gguf(tmp_path / "m.gguf", model, metadata={key: value})
    model.save_pretrained(tmp_path / "source")
    for source in (model, tmp_path / "source", g.write_gguf(tmp_path / "source.gguf", model)):
        assert found(path, source) == ("mismatch", key, cause)
    assert key not in (lab.check_weights(path, model, ignore=key).culprit or "")


@pytest.mark.skipif(not g.llama_program("llama-gguf-split"), reason="llama.cpp is not installed")
def test_a_split_model_is_given_by_its_folder_or_by_any_of_its_files(model, tmp_path):
    whole, folder = g.write_gguf(tmp_path / "m.gguf", model, "Q8_0"), tmp_path / "split"
    folder.mkdir()
    command = [g.llama_program("llama-gguf-split"), "--split-max-tensors", "8", whole, folder / "m"]
    subprocess.run(command, check=True, capture_output=True)
    first, *_, last = sorted(folder.iterdir())
    assert lab.check_weights(first, model)
    assert all(lab.check(each, model, torch.arange(3, 11)[None]) for each in (folder, last))
    last.unlink()
    with pytest.raises(lab.LabError, match=last.name):
        lab.check_weights(folder, model)


def test_rows_that_may_be_tokens_or_could_be_sampled_are_no_padding(tmp_path):
    model = g.tiny_llama(1)
    larger, path = copy.deepcopy(model), g.write_gguf(tmp_path / "m.gguf", model, "Q8_0")
    larger.resize_token_embeddings(384, mean_resizing=False)
    assert found(path, larger)[0] == "inconclusive"
    assert found(path, larger, ignore="*.weight[320:384]") == RIGHT
    larger.config.eos_token_id = [2, 321]
    assert found(path, larger)[::2] == ("mismatch", "shape")
    larger.lm_head.weight.data[-1] = torch.nan
    assert found(g.write_gguf(tmp_path / "nan.gguf", larger), model)[0] == "inconclusive"


def test_a_reference_in_bf16_excuses_nothing_in_a_file_that_was_made_from_it(model, tmp_path):
    def add_noise(tensors):
        for name in (UP_NAME, "blk.0.ffn_up.weight"):
            tensors[name] *= np.random.default_rng(0).uniform(0.999, 1.001, (128, 64))

    rounded = copy.deepcopy(model).bfloat16()
    assert found(g.write_gguf(tmp_path / "right.gguf", model, "F32"), rounded) == RIGHT
    path = g.write_gguf(tmp_path / "wrong.gguf", rounded, "F32", before=add_noise)
    assert found(path, rounded)[0] == "mismatch"


def plus_one(name, weight):
    return weight + ("norm" in name)


def heads_interleaved(name, weight):
    is_rotated = "q_proj" in name or "k_proj" in name
    return g.interleave(weight, len(weight) // 16) if is_rotated else weight


@pytest.mark.parametrize(
    ("change", "cause"), [(plus_one, "constant_offset"), (heads_interleaved, "row_order")]
)
def test_the_sources_own_class_reads_no_other_layout(model, tmp_path, change, cause):
    port = copy.deepcopy(model).half()
    assert found(port, model) == RIGHT
    port.load_state_dict({name: change(name, w) for name, w in model.state_dict().items()})
    port.save_pretrained(tmp_path)
    for candidate in (port, torch.nn.Sequential(port), tmp_path):
        assert found(candidate, model)[::2] == ("mismatch", cause)
    assert found(port.state_dict(), model) == RIGHT  # other code may read it


def test_a_folders_class_misses_a_weight_that_is_named_unlike_its_fellows(model, tmp_path):
    model.save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors[UP.replace("up_proj", "w3")] = tensors.pop(UP)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    _, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert list(report["missing_keys"]) == [UP]
    assert found(tmp_path, model) == ("mismatch", UP, "misplaced")


def test_the_command_exits_by_its_verdict_and_its_report_shows_the_culprit(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    path = g.write_gguf(tmp_path / "m.gguf", model, "Q4_0", **FAULTS["scale"][0])
    command = ["weights", str(path), str(tmp_path), "--json"]
    ran = CliRunner().invoke(app, [*command, "--save", str(tmp_path / "run.lab")])
    assert (ran.exit_code, json.loads(ran.stdout)["candidates"][0]["culprit"]) == (1, UP)
    result = lab.load(tmp_path / "run.lab")
    assert result.causes[0].estimate == pytest.approx(1.04, abs=0.005)
    assert result.heatmap().data[0].z.size == 128 * 64
    assert result.exhibit("cost").columns == ("no block", "0", "1")
    assert CliRunner().invoke(app, [*command, "--ignore", UP_NAME]).exit_code == 0


def test_diff_reads_gguf(model, tmp_path):
    path = g.write_gguf(tmp_path / "m.gguf", model, "Q8_0")
    for tensor in gguf.GGUFReader(path).tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(read_tensors(path)[tensor.name], expected)
    half = g.write_gguf(tmp_path / "half.gguf", model, "F16")
    assert lab.diff(half, g.converted(model))
    assert not lab.diff(half, g.converted(model) | {UP_NAME: torch.zeros(128, 64)})


def test_diff_judges_the_metadata(model, tmp_path):
    right = g.write_gguf(tmp_path / "right.gguf", model)
    assert lab.diff(g.write_gguf(tmp_path / "same.gguf", model), right)
    for key, value in (("llama.rope.freq_base", 5e5), ("llama.attention.head_count", 8)):
        other = g.write_gguf(tmp_path / "other.gguf", model, metadata={key: value})
        assert not (result := lab.diff(other, right))
        assert key in result.summary()


def test_a_damaged_file_is_refused_or_judged_and_never_crashes(model, tmp_path):
    whole = g.write_gguf(tmp_path / "m.gguf", model, "Q4_0").read_bytes()
    broken = tmp_path / "broken.gguf"
    for size in (3, 20, 400, len(whole) - 100):
        broken.write_bytes(whole[:size])
        with pytest.raises(lab.LabError, match=r"broken\.gguf"):
            lab.check_weights(broken, model)
    start = whole.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight")
    for at in (8, 15, 23, 31, start, start + 4, start + 11, start + 20, start + 31):
        broken.write_bytes(whole[:at] + b"\x7f" + whole[at + 1 :])
        with pytest.raises(lab.LabError, match=r"broken\.gguf"):
            lab.check_weights(broken, model)


@pytest.mark.parametrize("side", [{}, None, 3, {"a": "text"}, "no such file.gguf"])
def test_what_holds_no_weights_is_refused(model, side):
    with pytest.raises(lab.LabError):
        lab.check_weights(side, model)


@pytest.mark.parametrize(
    ("example", "cause"),
    [("scale", "scale"), ("correct", None), ("swapped", "misplaced"), ("nibbles", "nibble_order")],
)
def test_the_pages_examples(example, cause):
    result = run(Weights(example=example))
    assert [each.name for each in result.causes] == ([cause] if cause else [])
    assert bool(result) == (cause is None)


def test_rotary_scaling_is_held_against_the_config(model, tmp_path):
    def audited(source, factors=None, **options):
        table = {} if factors is None else {"rope_freqs.weight": factors}
        path = g.write_gguf(
            tmp_path / "m.gguf", source, before=lambda t: t.update(table), **options
        )
        return found(path, source)

    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    scaled = g.tiny_llama(1, rope_parameters=rope)
    factors = (5e5 ** (-torch.arange(0, 16, 2) / 16) / scaled.model.rotary_emb.inv_freq).numpy()
    wrong = ("mismatch", "rope_freqs.weight", "rotary_scaling")
    assert audited(scaled, factors) == RIGHT
    for table in (None, 1 / factors, factors * np.nan, factors[:4]):
        assert audited(scaled, table) == wrong
    assert audited(model, factors) == wrong
    linear = g.tiny_llama(1, rope_parameters={"rope_type": "linear", "factor": 2.0})
    assert audited(linear, metadata={"llama.rope.scaling.factor": 2.0}) == RIGHT
    assert audited(linear) == ("mismatch", "llama.rope.scaling.factor", "rotary_scaling")


@pytest.mark.skipif(not g.llama_program("llama-quantize"), reason="llama.cpp is not installed")
@pytest.mark.parametrize("type", ["Q4_0", "Q4_1", "Q5_1", "Q6_K", "IQ4_NL", "IQ4_XS"])
def test_rows_so_small_that_their_scales_are_subnormal_pass(tmp_path, type):
    model = g.tiny_llama(blocks=1, width=256)
    model.get_parameter(KEY).data[:64] *= torch.logspace(-1, -7, 64)[:, None]
    source = g.write_gguf(tmp_path / "source.gguf", model, "F32")
    assert found(g.quantise_with_llama_cpp(source, tmp_path / "k.gguf", type), model) == RIGHT
