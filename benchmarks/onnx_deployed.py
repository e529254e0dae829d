"""False alarms on the ONNX files that people deploy. Each file here is correct.

Run every case, or those whose names match: `python -m benchmarks.onnx_deployed smollm2 "t5 fp16"`.
A float file is held against its own meaning, also at other sizes, and the rest against that file.
Exports and conversions are kept in the user's cache, under `numerics-lab/onnx-deployed`.
"""

import json
import logging
import os
import re
import sys
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download

import lab
from benchmarks.measure import show
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.export import export_bytes, quietly
from lab.frontends.onnx.runtimes.session import Session, optimised
from tests.onnx_files.minilm import ONNX_REPOSITORY, SENTENCES
from tests.onnx_files.models import in_four_bits

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "numerics-lab", "onnx-deployed")
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER_FRAMES = 200  # two seconds, where the model usually hears thirty


def kept(name, make):
    """The path of a model that is made only once."""
    path = CACHE.expanduser() / f"{name.replace(' ', '-')}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(make(), partial_path := path.with_suffix(".partial"))
        partial_path.rename(path)
    return path


def exported(forward, model, feeds, dynamic_axes, outputs):
    """`forward` gives the model's results as a tuple, from the feeds in their order."""

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return forward(self.model, *inputs)

    options = {"input_names": tuple(feeds), "output_names": outputs, "dynamic_axes": dynamic_axes}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    return onnx.load_from_string(export_bytes(Flat(), inputs, exporter="torchscript", **options))


def pretrained(kind, name, **options):
    import transformers

    loader = getattr(transformers, kind)
    return loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager", **options)


def minilm():
    return hf_hub_download(ONNX_REPOSITORY, "onnx/model.onnx"), SENTENCES


def piper():
    ids = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text())
    phonemes = [ids["phoneme_id_map"][sound][0] for sound in "^_h_ə_l_ˈ_o_ʊ_$"]  # noqa: RUF001
    feeds = {
        "input": np.array([phonemes]),
        "input_lengths": np.array([len(phonemes)]),
        "scales": np.float32([0.667, 1.0, 0.8]),
    }
    return hf_hub_download(*PIPER), feeds


def kokoro():
    """Its voices are not in the repository that has the model, so the style is random."""
    feeds = {
        "input_ids": np.array([[0, 50, 156, 43, 102, 0]]),
        "style": np.random.default_rng(0).standard_normal((1, 256), np.float32) / 8,
        "speed": np.float32([2.0]),
    }
    return hf_hub_download(KOKORO, "onnx/model.onnx"), feeds


def smollm2():
    """One step of decoding, after a prompt whose keys and values the file itself has computed."""
    from transformers import DynamicCache

    parts = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    past = [f"past_key_values.{part}" for part in parts]
    tokens = np.array([[504, 3575, 282, 4649, 314, 7042]])

    def step(first, last, cached):
        feeds = {
            "input_ids": tokens[:, first:last],
            "attention_mask": np.ones((1, last), np.int64),
            "position_ids": np.arange(first, last)[None],
        }
        return feeds | dict(zip(past, cached, strict=True))

    def forward(model, ids, mask, positions, *cached):
        held = DynamicCache(zip(cached[::2], cached[1::2], strict=True))
        logits = model(ids, mask, positions, held).logits
        return logits, *(part for layer in held.layers for part in (layer.keys, layer.values))

    def export():
        axes = {"input_ids": {1: "new"}, "position_ids": {1: "new"}, "attention_mask": {1: "all"}}
        axes |= {name: {2: "past"} for name in past}
        example = step(3, 5, [np.zeros((1, 3, 3, 64), np.float32)] * len(past))
        outputs = ("logits", *(f"present.{part}" for part in parts))
        return exported(forward, pretrained("LlamaForCausalLM", SMOLLM2), example, axes, outputs)

    path = kept("smollm2", export)
    empty = [np.zeros((1, 3, 0, 64), np.float32)] * len(past)
    _, *cached = Session(path, optimise=False).run(step(0, 5, empty)).values()
    return path, step(5, 6, cached)


def t5():
    ids = np.array([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1, 0]])
    feeds = {
        "input_ids": ids,
        "attention_mask": (ids > 0).astype(np.int64),
        "decoder_input_ids": np.array([[0, 644, 4598, 229]]),
    }

    def forward(model, ids, mask, decoded):
        return (model(ids, mask, decoded, use_cache=False).logits,)

    def export():
        model = pretrained("T5ForConditionalGeneration", "google-t5/t5-small")
        axes = {name: {1: "target" if "decoder" in name else "source"} for name in feeds}
        return exported(forward, model, feeds, axes, ("logits",))

    return kept("t5", export), feeds


def whisper():
    from transformers import WhisperFeatureExtractor

    seconds = np.arange(160 * WHISPER_FRAMES) / 16000
    sound = np.sin(2 * np.pi * 220 * seconds * (1 + seconds)) * np.sin(3 * seconds) ** 2 / 4
    features = WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="np")
    feeds = {
        "input_features": features.input_features[..., :WHISPER_FRAMES].copy(),
        "decoder_input_ids": np.array([[50258, 50259, 50359, 50363]]),
    }

    def forward(model, heard, decoded):
        return (model(heard, None, decoded, torch.ones_like(decoded), use_cache=False).logits,)

    def export():
        model = pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")
        encoder, places = model.model.encoder, WHISPER_FRAMES // 2
        table = encoder.embed_positions.weight[:places]
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(table)
        encoder.config.max_source_positions = places
        return exported(forward, model, feeds, {"decoder_input_ids": {1: "target"}}, ("logits",))

    return kept("whisper", export), feeds


def fused(path):
    """By the optimiser for transformers, which goes further than a session does."""
    from onnxruntime.transformers.optimizer import optimize_model

    with quietly():
        return optimize_model(str(path), num_heads=12, hidden_size=384, opt_level=0).model


MODELS = {model.__name__: cache(model) for model in (minilm, piper, kokoro, smollm2, t5, whisper)}
MADE = {
    "fp16": lambda path: converted(onnx.load(path), "fp16", {}),
    "4-bit": lambda path: in_four_bits(onnx.load(path)),
    "optimised": optimised,
    "fused": fused,
}
PUBLISHED_INT8 = {"minilm": ONNX_REPOSITORY, "kokoro": KOKORO}


def cases():
    """The four-bit quantiser leaves Piper's convolutions alone. In fp16, Kokoro gives only NaN."""
    for model in MODELS:
        forms = ["float", *["fp16"] * (model != "kokoro"), *["4-bit"] * (model != "piper")]
        forms += ["int8"] * (model in PUBLISHED_INT8) + ["optimised", "fused"] * (model == "minilm")
        yield from ((model, form) for form in forms)


def alarms(model, form):
    original, feeds = MODELS[model]()
    path = original
    if form == "int8":
        path = hf_hub_download(PUBLISHED_INT8[model], "onnx/model_quantized.onnx")
    elif form in MADE:
        path = kept(f"{model} {form}", partial(MADE[form], original))
    start = time.process_time()
    is_resized = form == "float" and model != "kokoro"  # which takes 6 GB at this size
    reference = None if form == "float" else original
    result = lab.check_onnx(path, feeds if is_resized else [feeds], reference)
    tensors = [tensor for outcome in result.candidates for tensor in outcome.tensors]
    flagged = [tensor.name for tensor in tensors if tensor.verdict == "mismatch"]
    print(f"  {time.process_time() - start:.0f} CPU s. {result.summary()}", *flagged[:5])
    return max(len(flagged), not result)


if __name__ == "__main__":
    logging.disable(logging.INFO)  # the four-bit quantiser turns logging on when it is imported
    for case in cases():
        name = " ".join(case)
        if any(re.search(pattern, name) for pattern in sys.argv[1:] or [""]):
            show(f"{name}: alarms", alarms(*case), at_most=0)
