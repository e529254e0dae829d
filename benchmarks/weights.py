"""`lab.check_weights` on SmolLM2-135M as GGUF: false alarms, planted bugs, time and memory.

    python -m benchmarks.weights [--blocks N] [--vocabulary N] [--types Q4_0 ...] [--billion]

Q4_K_M needs llama.cpp, under $LAB_LLAMA_CPP or on PATH. `--billion` also audits made-up weights of
Llama 3.2 1B's shapes, in a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM, LlamaConfig

import lab
from benchmarks.measure import show
from tests.weights import llama_gguf as g

TYPES = ("F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "Q4_K_M")


def pretrained(blocks, vocabulary):
    model = AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype=torch.bfloat16, num_hidden_layers=blocks
    )
    model.resize_token_embeddings(vocabulary)
    return model


def converted(folder, model, type):
    if "_K" not in type:
        return g.write_gguf(folder / "model.gguf", model, type)
    source = g.write_gguf(folder / "wide.gguf", model, "F32")
    return g.quantise_with_llama_cpp(source, folder / "model.gguf", type)


def bugs(config):
    """Each bug's hook, the name in the source of the weight that it breaks, and its cause."""
    heads, shared = config.num_attention_heads, config.num_key_value_heads

    def before(kind, change):
        name = f"blk.1.{kind}.weight"
        return {"before": lambda tensors: tensors.update({name: change(tensors[name], tensors)})}

    def in_codes(change):
        def plant(tensors):
            blocks = tensors["blk.1.ffn_up.weight"].reshape(-1, 18)
            codes = change(np.concatenate([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], 1))
            blocks[:, 2:] = codes[:, :16] | codes[:, 16:] << 4

        return {"after": plant}

    def parted(weight, count):
        return weight.reshape(count, -1, 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)

    def one_row(weight, _):
        return np.where(np.arange(len(weight))[:, None] == 7, np.float32(1.2) * weight, weight)

    fresh = np.random.default_rng(0).standard_normal
    yield before("ffn_up", lambda w, _: 1.04 * w), "up_proj", "scale"
    yield before("ffn_down", one_row), "down_proj", "scale"
    yield in_codes(lambda codes: np.minimum(codes + 1, 15)), "up_proj", "zero_point"
    yield in_codes(lambda codes: np.roll(codes, 16, 1)), "up_proj", "nibble_order"
    yield before("ffn_gate", lambda w, _: np.roll(w, 32, 1)), "gate_proj", "group_order"
    yield before("attn_q", lambda w, _: parted(w, heads)), "q_proj", "row_order"
    yield before("attn_v", lambda w, _: g.interleave(w, shared)), "v_proj", "row_order"
    yield before("attn_output", lambda w, _: w.T.copy()), "o_proj", "transposition"
    yield before("ffn_up", lambda _, t: t["blk.0.ffn_up.weight"]), "up_proj", "misplaced"
    yield before("attn_v", lambda w, _: 0.02 * fresh(w.shape, "f4")), "v_proj", "not_loaded"
    yield before("ffn_norm", lambda w, _: w + 1), "post_attention_layernorm", "constant_offset"


def billion(folder):
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):  # torch draws bfloat16 values slowly
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.copy_(torch.normal(float(weight.ndim == 1), 0.02, weight.shape))
    save_model(model, folder / "model.safetensors")
    paths = g.write_gguf(folder / "model.gguf", model, "Q4_0"), folder / "model.safetensors"
    del model
    # The child reads its own high-water mark, since the one that wait4 gives includes the parent's.
    program = (
        "import lab, sys, time; assert lab.check_weights(*sys.argv[1:]);"
        "print(time.process_time(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command, start = [sys.executable, "-c", program, *map(os.fspath, paths)], time.perf_counter()
    seconds, peak = map(float, subprocess.check_output(command).split())
    show("1.24B weights in Q4_0: time", time.perf_counter() - start, at_most=60, unit="s")
    show("1.24B weights in Q4_0: CPU time", seconds, at_most=60, unit="s")
    show("1.24B weights in Q4_0: peak memory", peak * 1024 / 1e9, at_most=2, unit="GB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--types", nargs="*", default=TYPES)
    parser.add_argument("--billion", action="store_true")
    options = parser.parse_args()
    if options.billion:
        with tempfile.TemporaryDirectory() as name:
            billion(Path(name))
    model = pretrained(options.blocks, options.vocabulary)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for type in options.types:
            path, start = converted(folder, model, type), time.process_time()
            result = lab.check_weights(path, model)
            show(f"{type}: CPU time", time.process_time() - start, unit="s")
            show(f"{type}: false alarms", not result, at_most=0)
            print(f"  {result}", flush=True)
        small, placed, named = pretrained(2, 512), [], []
        for hooks, kind, cause in bugs(small.config):
            result = lab.check_weights(
                g.write_gguf(folder / "bug.gguf", small, "Q4_0", **hooks), small
            )
            culprit = result.culprit or ""
            placed.append(culprit.startswith("model.layers.1.") and kind in culprit)
            named.append([each.name for each in result.causes[:1]] == [cause])
            print(f"  {result}", flush=True)
        show("Planted bugs found in the right weight", sum(placed), at_least=len(placed))
        show("Planted bugs named", sum(named), at_least=0.8 * len(named))


if __name__ == "__main__":
    main()
