"""Whether a linear layer that is 5% off in bf16 is placed, in tiny transformers models."""

import argparse
import copy
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import lab
from benchmarks.measure import show
from benchmarks.ports.tiny import cast

FACTOR = 1.05
LAYERS_CHOSEN = 3
VOCABULARY, WIDTH, INNER = 128, 64, 96


def text():
    return {"input_ids": torch.randint(3, VOCABULARY, (2, 16))}


def target():
    return {"decoder_input_ids": torch.randint(3, VOCABULARY, (2, 12))}


def text_pair():
    return text() | target()


def speech():
    return {"input_features": torch.randn(2, 16, 48)} | target()


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


@dataclass(frozen=True)
class Architecture:
    model: str  # the class's name in transformers
    settings: dict
    inputs: Callable = text

    def build(self, dtype=torch.float32):
        """The model and its named inputs: the same for every dtype, but for rounding."""
        kind = getattr(transformers, self.model)
        with torch.random.fork_rng(devices=()):
            torch.manual_seed(0)
            model, inputs = kind(kind.config_class(**self.settings)).eval(), self.inputs()
        return stored_in(model, dtype), cast(inputs, dtype)


def stored_in(model, dtype):
    """As in `from_pretrained`, what is not saved stays in fp32: the rotary frequencies."""
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return model


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = TOKENS | LAYERS | {"intermediate_size": INNER}
GROUPED = DENSE | {"num_key_value_heads": 2}
NARROW_HEADS = GROUPED | {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
T5 = {"d_model": WIDTH, "d_kv": 16, "d_ff": INNER, "num_layers": 2, "num_heads": 4}
SEQUENCE_TO_SEQUENCE = TOKENS | {
    "d_model": WIDTH,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": INNER,
    "decoder_ffn_dim": INNER,
    "decoder_start_token_id": 1,
}
AUDIO = {"num_mel_bins": 16, "max_source_positions": 24}
PATCHES = {"intermediate_size": INNER, "image_size": 32, "patch_size": 8}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", GROUPED),
    "mistral": Architecture("MistralForCausalLM", GROUPED),
    "qwen2": Architecture("Qwen2ForCausalLM", GROUPED),
    "qwen3": Architecture("Qwen3ForCausalLM", NARROW_HEADS),
    "gemma2": Architecture("Gemma2ForCausalLM", NARROW_HEADS),
    "phi3": Architecture("Phi3ForCausalLM", GROUPED),
    "gpt2": Architecture("GPT2LMHeadModel", TOKENS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4}),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", DENSE),
    "bert": Architecture("BertForMaskedLM", DENSE),
    "t5": Architecture("T5ForConditionalGeneration", TOKENS | T5, text_pair),
    "bart": Architecture("BartForConditionalGeneration", SEQUENCE_TO_SEQUENCE, text_pair),
    "whisper": Architecture(
        "WhisperForConditionalGeneration", SEQUENCE_TO_SEQUENCE | AUDIO, speech
    ),
    "vit": Architecture("ViTModel", LAYERS | PATCHES, image),
    "mixtral": Architecture("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM", GROUPED | EXPERTS | {"shared_expert_intermediate_size": INNER}
    ),
}


def linear_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)]


def scale_weight(layer, factor):
    """A new parameter, so that an embedding tied to the layer stays right."""
    layer.weight = nn.Parameter(layer.weight.detach() * factor)


def scale_output(layer, factor):
    class Scaled(type(layer)):
        def forward(self, x):
            return super().forward(x) * factor

    layer.__class__ = Scaled


FAULTS = {"weight": scale_weight, "output": scale_output}


def with_fault(model, layer, fault, factor=FACTOR):
    """A copy of the model in which the layer of this name has one of `FAULTS`."""
    faulty = copy.deepcopy(model)
    FAULTS[fault](faulty.get_submodule(layer), factor)
    return faulty


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="try every linear layer")
    parser.add_argument("--only", choices=ARCHITECTURES, help="run one architecture")
    options = parser.parse_args()
    alarms, placed = 0, {fault: [] for fault in FAULTS}
    for name in [options.only] if options.only else ARCHITECTURES:
        reference, _ = ARCHITECTURES[name].build()
        clean, inputs = ARCHITECTURES[name].build(torch.bfloat16)
        verdict = lab.check(clean, reference, inputs, gradients=False).verdict
        alarms += verdict != "rounding"
        print(f"{name:<10} clean: {verdict}", flush=True)
        layers = linear_layers(clean)
        for layer in layers if options.all else random.Random(name).sample(layers, LAYERS_CHOSEN):
            for fault in FAULTS:
                faulty = with_fault(clean, layer, fault)
                result = lab.check(faulty, reference, inputs, gradients=False)
                right = result.verdict == "mismatch" and result.culprit == layer
                placed[fault].append(right)
                outcome = "placed" if right else f"MISSED: {result.verdict} at {result.culprit}"
                print(f"{name:<10} {fault} of {layer}: {outcome}", flush=True)
    show("Clean bf16 copies not called rounding", alarms, at_most=0)
    for fault, hits in placed.items():
        what = f"Layers placed exactly, of {len(hits)} with the {fault} 5% off"
        show(what, 100 * sum(hits) / len(hits), at_least=100, unit="%")


if __name__ == "__main__":
    main()
