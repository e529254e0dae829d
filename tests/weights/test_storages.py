"""Codes are decoded where their storage is known, and are never taken for weights."""

import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import lab
from tests.weights.quantisers import RIGHT, found

WEIGHT = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float32)
SOURCE = {"up_proj.weight": WEIGHT}
WRONG_SCALE = "mismatch", "up_proj.weight", "scale"
FP8 = ml_dtypes.float8_e4m3fn


def in_bytes(bits, weight=WEIGHT):
    scales = np.abs(weight).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.rint(weight / scales).astype(np.int8), scales


def layer(**parts):
    return {f"up_proj.{name}": part for name, part in parts.items()}


def with_config(tensors, **config):
    return SimpleNamespace(state_dict=lambda: tensors, config=config)


def compressed(bits, **others):
    scheme = {"targets": ["Linear"], "weights": {"num_bits": bits, "strategy": "channel"}}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return {"quantization_config": config | {"config_groups": {"group_0": scheme}} | others}


CODES, SCALES = in_bytes(8)
UNKNOWN = {
    "int8": layer(codes=CODES, steps=SCALES),
    "fp8": layer(weight=(WEIGHT / SCALES).astype(FP8), steps=SCALES),
    "coded scales": layer(weight=CODES, weight_scale=np.full((128, 1), 120, np.uint8)),
    "another part": layer(weight=CODES, weight_scale=4 * SCALES, factor=np.full(1, 0.25)),
    "words": layer(weight=CODES.view(np.uint32), steps=SCALES),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_storage_is_open_and_no_advice_skips_its_weights(name):
    result = lab.check_weights(UNKNOWN[name], SOURCE)
    assert result.verdict == "inconclusive"
    assert "cannot decode" in result.summary()
    assert "ignore=" not in result.summary()


def test_an_unknown_storage_excuses_no_other_fault():
    other = WEIGHT[:64, ::-1].copy()
    sides = UNKNOWN["int8"] | {"down.weight": 1.1 * other}, SOURCE | {"down.weight": other}
    assert found(*sides) == ("mismatch", "down.weight", "scale")
    assert found(layer(weight=(8 * WEIGHT).astype(FP8)), SOURCE) == WRONG_SCALE
    assert found(layer(weight=CODES // 2), layer(weight=CODES))[0] == "mismatch"


def test_no_computation_is_judged_on_an_unknown_storage():
    source = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(128, 128, bias=False)})
    source.load_state_dict({"up_proj.weight": torch.from_numpy(WEIGHT)})
    source.forward, x = lambda x: source["up_proj"](x), torch.ones(2, 128)
    with pytest.raises(lab.LabError, match="cannot decode"):
        lab.check({"up_proj": source(x).detach()}, source, x, weights=UNKNOWN["fp8"])


@pytest.mark.parametrize("start", ["_weight_", "weight.3."], ids=["save_pretrained", "torch.save"])
def test_torchaos_files(start):
    def saved(codes, scales):
        return layer(**{f"{start}qdata": codes, f"{start}scale": scales})

    assert found(saved(CODES, SCALES), SOURCE) == RIGHT
    assert found(saved(CODES, 1.05 * SCALES), SOURCE) == WRONG_SCALE
    narrow = saved(*in_bytes(4))
    assert found(narrow, SOURCE)[0] == "inconclusive"
    config = {"quant_method": "torchao", "quant_type": {"weight_dtype": {"_data": "int4"}}}
    assert found(with_config(narrow, quantization_config=config), SOURCE) == RIGHT


def test_narrow_codes_in_bytes_have_the_bits_that_are_declared():
    codes, scales = in_bytes(4)
    tensors = layer(weight=codes, weight_scale=scales)
    assert found(with_config(tensors, **compressed(4)), SOURCE) == RIGHT
    assert found(tensors, SOURCE, "int4") == RIGHT
    assert found(with_config(tensors, **compressed(8)), SOURCE)[2] == "coarser_arithmetic"
    wrong = layer(weight=codes, weight_scale=1.1 * scales)
    assert found(with_config(wrong, **compressed(4)), SOURCE) == WRONG_SCALE


def test_mxfp8_has_exponents_for_scales():
    groups = WEIGHT.reshape(128, -1, 32)
    exponents = np.ceil(np.log2(np.abs(groups).max(-1) / 448))
    codes = (groups / 2 ** exponents[..., None]).astype(FP8).reshape(WEIGHT.shape)
    biased = (exponents + 127).astype(np.uint8)
    assert found(layer(weight=codes, weight_scale=biased), SOURCE) == RIGHT
    assert found(layer(weight=codes, weight_scale=biased + 1), SOURCE) == WRONG_SCALE


def test_experts_that_the_loader_decoded_keep_their_configs_format():
    name, stack = "mlp.experts.gate_up_proj", WEIGHT.reshape(2, 64, 128)
    decoded = np.multiply(*in_bytes(4, stack))

    def audited(values, **others):
        return found(with_config({name: values}, **compressed(4, **others)), {name: stack})

    assert audited(decoded) == RIGHT
    assert audited(1.1 * decoded) == ("mismatch", name, "scale")
    assert audited(decoded, ignore=["re:.*experts"])[0] == "mismatch"


def test_only_gemmas_norms_may_be_rounded_as_one_plus_weight():
    name, bf16 = "model.norm.weight", ml_dtypes.bfloat16
    norm = (0.1 * WEIGHT[0]).astype(bf16)

    def audited(kind, factor=1.0):
        stored = ((1 + factor * norm.astype("f4")).astype(bf16).astype("f4") - 1).astype(bf16)
        return found({name: stored}, with_config({name: norm}, model_type=kind))[0]

    assert audited("gemma2") == "rounding"
    assert audited("llama") == audited("gemma2", 1.1) == "mismatch"


def test_mlx_modules_and_folders_in_bf16(tmp_path):
    mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    module = nn.Module()
    module.up_proj = nn.Linear(128, 128, bias=False)
    module.up_proj.weight = mx.array(WEIGHT).astype(mx.bfloat16)
    assert found(module, SOURCE) == RIGHT
    nn.quantize(module, group_size=32, bits=3)
    assert found(module, SOURCE) == RIGHT
    module.save_weights(str(tmp_path / "model.safetensors"))
    assert found(tmp_path, SOURCE)[0] == "inconclusive"
    config = {
        "quantization": {"bits": 4, "group_size": 64, "up_proj": {"bits": 3, "group_size": 32}}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert found(tmp_path, SOURCE) == RIGHT
    assert found(tmp_path, layer(weight=WEIGHT / 1.2)) == WRONG_SCALE
