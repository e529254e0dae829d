"""A folder passes only if its config makes a loader read the weights as they were judged."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import lab
from lab.files import read_tensors
from tests.weights import quantisers as q
from tests.weights.quantisers import RIGHT, found
from tests.weights.test_formats import COMPENSATED, RECORDED, ROUNDED, SOURCE, UP, fp8, stored

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32], "activation_scheme": "dynamic"}
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
SCHEMES = {
    "int4": ("pack-quantized", GROUPS),
    "int4-asymmetric": ("pack-quantized", GROUPS | {"symmetric": False}),
    "int8": ("int-quantized", {"strategy": "channel"}),
    "fp8": ("float-quantized", {"type": "float"}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    ),
    "mxfp4": ("mxfp4-pack-quantized", GROUPS | {"type": "float"}),
}


def wrong(key):
    return "mismatch", f"quantization_config.{key}".rstrip("."), "metadata"


@pytest.fixture
def save(tmp_path):
    def folder(tensors, config, **model):
        save_file(tensors, tmp_path / "model.safetensors")
        settings = {"architectures": ["LlamaForCausalLM"], "quantization_config": config}
        (tmp_path / "config.json").write_text(json.dumps(settings | model))
        return tmp_path

    return folder


@pytest.mark.parametrize(
    "change",
    [
        {"sym": True},
        {"desc_act": False},
        {"checkpoint_format": "marlin"},
        {"quant_method": "awq"},
        {"quant_method": None},
        {"dynamic": {"-:.*up_proj": {}}},
        {"modules_in_block_to_quantize": [["mlp.up_proj"]]},
    ],
    ids=str,
)
def test_gptq(save, change):
    tensors = stored(COMPENSATED)
    assert found(save(tensors, GPTQ), SOURCE) == RIGHT
    assert found(save(tensors, GPTQ | change), SOURCE) == wrong(*change)


def test_a_layer_is_held_to_its_own_settings_and_a_missing_one_to_its_default(save):
    tensors = stored(ROUNDED)
    assert found(save(tensors, GPTQ | {"dynamic": {".*up": {"bits": 8}}}), SOURCE) == wrong("bits")
    without = {key: value for key, value in GPTQ.items() if key != "sym"}
    assert found(save(tensors, without), SOURCE) == wrong("sym")
    assert found(save(tensors, None), SOURCE) == wrong("")
    assert lab.check_weights(save(tensors, None), SOURCE, ignore="quantization_config")


def test_symmetric_codes_may_be_called_so_or_not(save):
    def symmetric(_, weight):
        scales = np.abs(weight).reshape(len(weight), -1, q.GROUP).max(-1) / 7
        groups = np.arange(weight.shape[1]) // q.GROUP
        codes = np.rint(weight / scales[:, groups]).astype(int) + 8
        return q.as_gptq(codes, scales, np.full(scales.shape, 8), groups)

    tensors, config = q.checkpoint(SOURCE, symmetric), GPTQ | {"sym": True}
    assert found(save(tensors, GPTQ), SOURCE) == found(save(tensors, config), SOURCE) == RIGHT
    second_version = config | {"checkpoint_format": "gptq_v2"}
    assert found(save(tensors, second_version), SOURCE) == wrong("checkpoint_format")


def test_every_config_in_the_folder_counts(save):
    folder = save(stored(ROUNDED), GPTQ)
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ | {"group_size": 64}))
    assert found(folder, SOURCE)[:2] == ("mismatch", "quantize_config.group_size")


@pytest.mark.parametrize("change", [{"quant_method": "another"}, {"dynamic": {"(": {}}}], ids=str)
def test_a_config_that_the_lab_cannot_follow_is_open(save, change):
    assert found(save(stored(ROUNDED), GPTQ | change), SOURCE)[0] == "inconclusive"


def test_awq(save):
    tensors = stored(ROUNDED, q.as_awq)
    assert found(save(tensors, AWQ | {"modules_to_not_convert": ["gate"]}), SOURCE) == RIGHT
    for change in ({"version": "gemv"}, {"zero_point": False}, {"quant_method": "gptq"}):
        assert found(save(tensors, AWQ | change), SOURCE) == wrong(*change)
    layer = UP.removesuffix(".weight")
    skipping = AWQ | {"modules_to_not_convert": [layer]}
    with_floats = {n: t for n, t in tensors.items() if layer not in n} | {UP: SOURCE[UP]}
    assert found(save(with_floats, skipping), SOURCE) == RIGHT
    for pair in ((tensors, skipping), (with_floats, AWQ)):
        assert found(save(*pair), SOURCE) == wrong("modules_to_not_convert")


def test_only_what_every_loader_would_trip_on_is_a_mismatch(save):
    tensors, expert = stored(ROUNDED, q.as_awq), "model.layers.0.mlp.experts.0.up_proj.weight"
    floats = {expert: q.source(1, seed=1)["model.layers.0.mlp.up_proj.weight"]}
    assert found(save(tensors | floats, AWQ), SOURCE | floats)[0] == "inconclusive"
    assert found(save(tensors, AWQ | {"version": "newer"}), SOURCE)[0] == "inconclusive"
    # transformers skips a layer by the start or the end of its name, and not by the middle.
    assert found(save(tensors, AWQ | {"modules_to_not_convert": ["mlp"]}), SOURCE) == RIGHT
    by_end = AWQ | {"modules_to_not_convert": ["up_proj"]}
    assert found(save(tensors, by_end), SOURCE) == wrong("modules_to_not_convert")


def test_bitsandbytes_leaves_experts_as_floats_but_no_linear_layer(save):
    def int8(_, weight):
        tops = np.abs(weight).max(1)
        return {"weight": np.rint(127 * weight / tops[:, None]).astype(np.int8), "SCB": tops}

    tensors, expert = q.checkpoint(SOURCE, int8), "model.layers.0.mlp.experts.0.up_proj.weight"
    floats = {expert: q.source(1, seed=1)["model.layers.0.mlp.up_proj.weight"]}
    config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    assert found(save(tensors | floats, config), SOURCE | floats) == RIGHT
    del tensors[UP.replace("weight", "SCB")]
    assert found(save(tensors | {UP: SOURCE[UP]}, config), SOURCE) == wrong("llm_int8_skip_modules")


def test_a_models_settings_are_held_against_its_sources_in_either_spelling(save):
    rope = {"rope_type": "linear", "factor": 2.0}
    newer = {"rope_parameters": rope | {"rope_theta": 1e4}, "sliding_window": None}
    source = SimpleNamespace(state_dict=lambda: SOURCE, config=newer)
    older = {"rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 2}}
    older |= {"sliding_window": 64, "use_sliding_window": False}
    result = lab.check_weights(save(SOURCE, None, **older), source)
    assert result
    assert "others were not compared" in result.summary()
    for change, key in (
        ({"rope_theta": 5e5}, "rope_theta"),
        ({"rope_scaling": None}, "rope_type"),
        ({"use_sliding_window": True}, "sliding_window"),
    ):
        folder = save(SOURCE, None, **older | change)
        assert found(folder, source)[:2] == ("mismatch", f"config.{key}")


def test_fp8(save):
    tensors = q.checkpoint(SOURCE, lambda _, weight: fp8(weight, (16, 32)))
    assert found(save(tensors, FP8), SOURCE) == RIGHT
    for change in ({"weight_block_size": [32, 32]}, {"activation_scheme": "static"}):
        assert found(save(tensors, FP8 | change), SOURCE) == wrong(*change)


@pytest.fixture
def compressed(save):
    """Audits one layer as compressed-tensors wrote it, under a config with some changes."""

    def audited(name, weights=None, group=None, model=None, **whole):
        parts, (format, own) = read_tensors(RECORDED / f"ct-{name}.safetensors"), SCHEMES[name]
        floats = {"embed_tokens.weight": q.source(0)["model.embed_tokens.weight"]}
        tensors = {f"up_proj.{key}": part for key, part in parts.items() if key != "decoded"}
        scheme = {"targets": ["Linear"], "weights": own | (weights or {})} | (group or {})
        config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
        config |= {"format": format, "config_groups": {"group_0": scheme}} | whole
        source = floats | {"up_proj.weight": np.load(RECORDED / "source.npy")}
        return found(save(tensors | floats, config, **model or {}), source)

    return audited


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors_under_their_own_config(compressed, name):
    assert compressed(name) == RIGHT
    assert compressed(name, format="dense") == wrong("format")
    assert compressed(name, {"num_bits": 2}) == wrong("num_bits")


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("int4-asymmetric", {"weights": {"symmetric": True}}, "symmetric"),
        ("int4", {"weights": {"symmetric": False}}, "symmetric"),
        ("int4", {"weights": {"actorder": "group"}}, "actorder"),
        ("int4", {"weights": {"group_size": 64}}, "group_size"),
        ("int4", {"group": {"format": "int-quantized"}}, "format"),
        ("int4", {"group": {"targets": ["re:.*down_proj"]}}, "config_groups"),
        ("int4", {"ignore": ["re:up"]}, "ignore"),
        ("int4", {"model": {"tie_word_embeddings": True}}, "ignore"),
        ("int4", {"quantization_status": "frozen"}, "quantization_status"),
        ("int8", {"weights": {"strategy": "tensor"}}, "strategy"),
        ("int8", {"group": {"input_activations": {"num_bits": 8}}}, "input_activations.dynamic"),
        ("fp8", {"weights": {"type": "int"}}, "type"),
        ("nvfp4", {"weights": {"strategy": "group"}}, "strategy"),
    ],
)
def test_compressed_tensors_under_a_config_that_contradicts_them(compressed, name, changes, key):
    assert compressed(name, **changes) == wrong(key)


def test_a_tied_head_that_is_ignored_needs_no_codes(compressed):
    assert compressed("int4", model={"tie_word_embeddings": True}, ignore=["lm_head"]) == RIGHT
