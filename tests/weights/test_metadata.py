"""The keys that only some of llama.cpp's architectures or rotary scalings read."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.weights.llama_gguf import tiny_llama
from tests.weights.quantisers import RIGHT, found

WEIGHTS = {"weight": np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {"full_attention": {"rope_theta": 1e4}, "sliding_attention": {"rope_theta": 5e4}}
MODELS = {  # the source's config, and the keys that stand for it
    "qwen2": (
        {"rope_scaling": YARN},
        {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 64,
        },
    ),
    "gemma3": (
        {"rope_parameters": ROPES, "sliding_window": 64},
        {"rope.freq_base_swa": 5e4, "attention.sliding_window": 64},
    ),
    "granite": (
        {"attention_multiplier": 0.03, "embedding_multiplier": 12, "residual_multiplier": 0.22},
        {"attention.scale": 0.03, "embedding_scale": 12.0, "residual_scale": 0.22},
    ),
}


@pytest.fixture
def audited(tmp_path):
    def audit(architecture, config, keys):
        writer = gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        sizes = {"attention.head_count": 4, "embedding_length": 32, "context_length": 256}
        for key, value in (sizes | keys).items():
            adders[type(value)](f"{architecture}.{key}", value)
        writer.add_tensor("weight", WEIGHTS["weight"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        source = SimpleNamespace(state_dict=lambda: WEIGHTS, config={"rope_theta": 1e4} | config)
        return found(tmp_path / "m.gguf", source)

    return audit


@pytest.mark.parametrize("architecture", MODELS)
def test_a_key_that_is_missing_or_wrong_is_the_culprit(audited, architecture):
    config, keys = MODELS[architecture]
    assert audited(architecture, config, keys) == RIGHT
    for key, value in keys.items():
        without = {name: each for name, each in keys.items() if name != key}
        for wrong in (without, keys | {key: "linear" if value == "yarn" else 2 * value}):
            assert audited(architecture, config, wrong)[:2] == ("mismatch", f"{architecture}.{key}")


def test_a_key_that_llama_cpp_does_not_read_or_need_is_no_fault(audited):
    assert audited("qwen2", {"sliding_window": 64}, {"attention.sliding_window": 32}) == RIGHT
    assert audited("qwen2", {"max_position_embeddings": 64}, {"rope.scaling.type": "none"}) == RIGHT
    assert audited("gemma3", {"rope_local_base_freq": 1e4}, {}) == RIGHT


@pytest.mark.parametrize(
    ("prefix", "is_tied", "culprit"),
    [("", True, None), ("_orig_mod.", True, "names"), ("", False, "config.tie_word_embeddings")],
)
def test_a_folders_own_class_must_find_its_weights(tmp_path, prefix, is_tied, culprit):
    (model := tiny_llama(1, tied=True)).save_pretrained(tmp_path)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    save_file({prefix + name: t.clone() for name, t in load_file(weights).items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": is_tied}))
    assert found(tmp_path, model)[:2] == ("mismatch" if culprit else "rounding", culprit)
