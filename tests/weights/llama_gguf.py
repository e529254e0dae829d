"""A transformers Llama written as a GGUF file that llama.cpp loads, with faults on request."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch

VOCABULARY = 320  # the three special tokens, a token for each byte, and some more


def tiny_llama(blocks=2, width=64, tied=False, seed=0, **settings):
    """Its norms differ from one another, as a trained model's do. K types need a width of 256."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 2 * width}
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=blocks,
        max_position_embeddings=256,
        initializer_range=0.08,
        tie_word_embeddings=tied,
        **sizes | settings,
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


def interleave(weight, heads):
    """Each head's two halves of rows in turn, since llama.cpp rotates neighbouring pairs."""
    halves = weight.reshape(heads, 2, -1, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def converted(model):
    """The model's weights in float32, under their GGUF names."""
    return dict(_one_by_one(model))


def _one_by_one(model):
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():  # which leaves out a tied head
        values = weight.detach().to(torch.float32, copy=True).numpy()
        own, count = names.get_name(name, (".weight", ".bias")), heads.get(name.split(".")[-2])
        yield own, interleave(values, count) if count else values


def write_gguf(path, model, type="F16", *, before=None, after=None, metadata=None, tokenizer=None):
    """Write the model with its matrices in any type that the gguf package can quantise to.

    `before` may change the dict of float32 arrays, and `after` the dict of encoded ones, in which
    a quantised tensor is a row of bytes for each row. `metadata` replaces keys, such as
    "llama.rope.freq_base". Without a byte-level BPE `tokenizer`, the vocabulary is made up: each
    byte of a prompt is a token.
    """
    tensors, types, encoded = _one_by_one(model), {}, {}
    if before:
        before(changed := dict(tensors))
        tensors = changed.items()
    for name, values in tensors:
        types[name] = gguf.GGMLQuantizationType[type if values.ndim > 1 else "F32"]
        encoded[name] = gguf.quantize(values, types[name])
    if after:
        after(encoded)
    writer = gguf.GGUFWriter(path, "llama")
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (_metadata(model.config) | (metadata or {})).items():
        adders[value.__class__](key, value)
    if tokenizer is None:
        _add_vocabulary(writer, model.config.vocab_size)
    else:
        _add_tokenizer(writer, tokenizer)
    for name, data in encoded.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _metadata(config):
    return {
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.key_length": config.head_dim,
        "llama.attention.value_length": config.head_dim,
        "llama.attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "llama.rope.dimension_count": config.head_dim,
        "llama.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "llama.vocab_size": config.vocab_size,
    }


def _add_vocabulary(writer, size):
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= {f"<unused{number}>": kind.NORMAL for number in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))


def _add_tokenizer(writer, tokenizer):
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)


def llama_program(name):
    """The path of one of llama.cpp's programs, under $LAB_LLAMA_CPP or on PATH, or None."""
    root = os.environ.get("LAB_LLAMA_CPP")
    return shutil.which(name, path=root and str(Path(root, "bin")))


def quantise_with_llama_cpp(source, target, type):
    """Make a file of a type that only llama.cpp can quantise to, such as Q4_K_M."""
    command = [llama_program("llama-quantize"), source, target, type, "1"]
    subprocess.run(command, check=True, capture_output=True, timeout=600)
    return Path(target)
