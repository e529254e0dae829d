"""Bugs that are in no table of mistakes, each an edit of one line of a model or a kernel.

Most are made in transformers' own modelling files, in memory, for as long as the candidate runs.
"""

import copy
import inspect
import linecache
import sys
import types
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.architectures import (
    ARCHITECTURES,
    DENSE,
    GROUPED,
    NARROW_HEADS,
    Architecture,
    image,
)
from benchmarks.ports import kernels, llama, tiny

MODELS = ARCHITECTURES | {
    "gemma2": Architecture("Gemma2ForCausalLM", NARROW_HEADS | {"final_logit_softcapping": 3.0}),
    "gpt_oss": Architecture(
        "GptOssForCausalLM", NARROW_HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "granite": Architecture(
        "GraniteForCausalLM", GROUPED | {"logits_scaling": 0.6, "residual_multiplier": 0.22}
    ),
    "cohere": Architecture("CohereForCausalLM", DENSE),
    "convnextv2": Architecture(
        "ConvNextV2Model", {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}, image
    ),
}
ROWS, HEADS = (32, 48), (2, 4, 16, 16)
# The shapes of each kernel's inputs, and its reference if that is not the kernel as it stands.
KERNELS = {
    "layer_norm": ([ROWS, 48, 48], lambda x, weight, bias: F.layer_norm(x, (48,), weight, bias)),
    "attention": ([HEADS] * 3, lambda q, k, v: F.scaled_dot_product_attention(q, k, v)),
    "tiled_logsumexp": ([ROWS], None),
    "adam_step": ([ROWS] * 4, None),
    "gated_recurrence": ([ROWS] * 2, None),
    "focal_loss": ([ROWS] * 2, None),
    "squared_distances": ([ROWS] * 2, None),
}


@cache
def model(name):
    """With weights that leave no step idle, as a fresh model's ones and zeros would."""
    reference, inputs = MODELS[name].build()
    reference.set_attn_implementation("eager")
    reference.set_experts_implementation("eager")
    generator = torch.Generator().manual_seed(0)
    for parameter in reference.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data += noise * (0.3 if parameter.ndim == 1 else 0.1)
    return reference, inputs


@dataclass(frozen=True)
class SourceBug:
    subject: str  # a model of transformers, "port" for the Llama port, or "kernel"
    function: str
    old: str
    new: str  # if empty, the whole statement is deleted
    # The causes that are true of it. Each is a name, and may add a word that its text must hold.
    causes: str = ""

    @property
    def name(self):
        return f"{self.subject}: {self.new or 'no ' + self.old}"

    def is_true(self, cause):
        accepted = (each.partition(":") for each in self.causes.split())
        return any(cause.name == name and word in cause.text for name, _, word in accepted)

    def sides(self, dtype):
        """The candidate, the reference and the inputs."""
        if self.subject == "kernel":
            shapes, reference = KERNELS[self.function]
            generator = torch.Generator().manual_seed(0)
            inputs = tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
            return self._with_edit(self._target), reference or self._target, inputs
        reference, inputs = model("llama" if self.subject == "port" else self.subject)
        candidate = (llama.Port.of if self.subject == "port" else copy.deepcopy)(reference)
        for parameter in candidate.parameters():
            parameter.data = parameter.data.to(dtype)
        candidate.forward = self._with_edit(candidate.forward)
        return candidate, reference, tiny.cast(inputs, dtype)

    def edited(self):
        """The lines of its file with the edit made, and the number of the edited one."""
        lines = linecache.getlines(inspect.getfile(self._target)).copy()
        body, first = inspect.getsourcelines(self._target)
        number = first + next(i for i, line in enumerate(body) if self.old in line)
        line = lines[number - 1]
        old = self.old if self.new else line.strip()
        lines[number - 1] = line.replace(old, self.new or "pass", 1)
        return lines, number

    def is_at(self, source):
        """A deleted statement has no line of its own, so either of its neighbours counts."""
        reach = 0 if self.new else 1
        is_in_file = source is not None and Path(source.file).name == Path(self.file).name
        return is_in_file and abs(source.line - self.edited()[1]) <= reach

    @property
    def file(self):
        return inspect.getfile(self._target).replace(".py", "_edited.py")

    @property
    def _target(self):
        own = {"kernel": kernels, "port": llama}.get(self.subject)
        module = own or sys.modules[type(model(self.subject)[0]).__module__]
        target = attrgetter(self.function)(module)
        if isinstance(
            target, torch.nn.Module
        ):  # a wrapper, where the `kernels` package is installed
            target = inspect.getclosurevars(target.forward).nonlocals["func"]
        return inspect.unwrap(target)

    def _with_edit(self, function: Callable):
        source = "".join(lines := self.edited()[0])
        linecache.cache[self.file] = len(source), None, lines, self.file
        codes = code_objects(compile(source, self.file, "exec"))
        edited = next(code for code in codes if code.co_qualname == self.function)
        return partial(run_edited, self._target, edited, function)


def code_objects(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from code_objects(constant)


@contextmanager
def code_replaced(target, code):
    original, target.__code__ = target.__code__, code
    try:
        yield
    finally:
        target.__code__ = original


def run_edited(target, code, function, /, *args, **kwargs):
    with code_replaced(target, code):
        return function(*args, **kwargs)


# By subject and function: the old text, the new text, and the causes that are true.
EDITS = {
    ("llama", "LlamaRMSNorm.forward"): [
        (".pow(2).mean(", ".pow(2).sum(", "constant_factor"),
        ("torch.rsqrt(", "torch.reciprocal("),
        (".mean(-1,", ".mean(-2,"),
    ],
    ("llama", "rotate_half"): [("(-x2, x1)", "(x2, x1)", "missing_step:neg constant_factor:-1")],
    ("llama", "apply_rotary_pos_emb"): [
        ("(rotate_half(k) * sin)", "(k * sin)", "missing_step wrong_tensor"),
        ("(q * cos) + (", "(q * cos) - (", "constant_factor:-1"),
    ],
    ("llama", "LlamaRotaryEmbedding.forward"): [("emb.sin()", "emb.tan()")],
    ("llama", "LlamaMLP.forward"): [
        ("self.act_fn(self.gate_proj(x))", "self.gate_proj(x)", "missing_step:silu"),
        ("* self.up_proj(x)", "+ self.up_proj(x)"),
    ],
    ("llama", "eager_attention_forward"): [
        ("repeat_kv(value,", "repeat_kv(key,", "wrong_tensor"),
        ("attn_weights, dim=-1", "attn_weights, dim=-2"),
        ("attn_output.transpose(1, 2)", "attn_output.transpose(2, 3)", "transposition"),
    ],
    ("llama", "LlamaDecoderLayer.forward"): [
        ("self.post_attention_layernorm(", "self.input_layernorm(", "parameter:input_layernorm"),
        ("residual + hidden_states", "residual + hidden_states / 2", "constant_factor:0.5"),
    ],
    ("gemma2", "Gemma2ForCausalLM.forward"): [
        ("torch.tanh(logits)", "logits.clamp(-1, 1)"),
        (
            "logits * self.config.final_logit_softcapping",
            "",
            "missing_step:mul constant_factor constant",
        ),
    ],
    ("gemma2", "Gemma2TextScaledWordEmbedding.forward"): [
        (
            "(input_ids) * self.embed_scale.to(self.weight.dtype)",
            "(input_ids)",
            "missing_step:mul constant_factor parameter:embed_scale",
        )
    ],
    ("gemma2", "Gemma2DecoderLayer.forward"): [
        (
            "= self.post_feedforward_layernorm(hidden_states)",
            "",
            "missing_step residual_source wrong_tensor",
        )
    ],
    ("gpt_oss", "eager_attention_forward"): [
        ("[attn_weights, sinks]", "[attn_weights, sinks - 1e4]", "parameter:sinks"),
        ("probs[..., :-1]", "probs[..., 1:]", "shift"),
    ],
    ("gpt_oss", "GptOssExperts._apply_gate"): [
        ("(up + 1) * glu", "up * glu", "missing_step:add constant_offset:-1"),
        ("sigmoid(gate * self.alpha)", "sigmoid(gate)", "missing_step:mul constant activation"),
        ("gate * torch.sigmoid(", "up * torch.sigmoid(", "wrong_tensor"),
    ],
    ("gpt_oss", "_apply_rotary_emb"): [
        ("second_half * cos + first_half", "second_half * cos - first_half", "constant_factor:-1")
    ],
    ("granite", "GraniteForCausalLM.forward"): [
        ("logits / self.config.logits_scaling", "", "missing_step:div"),
        ("logits / self.config", "logits * self.config", "constant_factor:0.36 constant"),
    ],
    ("granite", "GraniteDecoderLayer.forward"): [
        ("+ hidden_states * self.residual_multiplier", "+ hidden_states", "missing_step:mul")
    ],
    ("bert", "BertEmbeddings.forward"): [
        (
            "inputs_embeds + token_type_embeddings",
            "inputs_embeds",
            "missing_step parameter:token_type residual_source",
        ),
        (
            "self.position_embeddings(position_ids)",
            "self.position_embeddings(position_ids + 2)",
            "shift",
        ),
    ],
    ("bert", "BertOutput.forward"): [
        ("LayerNorm(hidden_states + input_tensor)", "LayerNorm(hidden_states) + input_tensor")
    ],
    ("bert", "BertPredictionHeadTransform.forward"): [
        ("self.transform_act_fn(hidden_states)", "", "missing_step:gelu")
    ],
    ("t5", "T5Attention.compute_bias"): [
        ("memory_position - context_position", "context_position - memory_position"),
        ("permute([2, 0, 1])", "permute([2, 1, 0])"),
    ],
    ("mixtral", "MixtralTopKRouter.forward"): [
        (
            "/= router_top_value.sum(dim=-1, keepdim=True)",
            "",
            "missing_step:div",
        )
    ],
    ("mixtral", "MixtralExperts.forward"): [
        ("token_idx, top_k_pos, None]", "token_idx, 0, None]"),
    ],
    ("qwen3", "Qwen3Attention.forward"): [
        ("self.k_norm(self.k_proj(", "self.q_norm(self.k_proj(", "parameter:q_norm"),
        ("value_states = self.v_proj(", "value_states = self.k_proj(", "parameter wrong_tensor"),
    ],
    ("vit", "ViTEmbeddings.forward"): [
        ("(cls_tokens, embeddings)", "(embeddings, cls_tokens)", "shift"),
        (
            "embeddings + self.position_embeddings",
            "",
            "missing_step:add parameter:position_embeddings",
        ),
    ],
    ("convnextv2", "ConvNextV2GRN.forward"): [
        ("ord=2", "ord=1"),
        ("self.bias + hidden_states", "self.bias", "missing_step:add residual_source"),
    ],
    ("cohere", "CohereLayerNorm.forward"): [
        ("(hidden_states - mean).pow(2)", "hidden_states.pow(2)", "missing_step:sub wrong_tensor")
    ],
    ("gpt_neox", "GPTNeoXLayer.forward"): [
        (
            "mlp_output + attn_output + hidden_states",
            "mlp_output + hidden_states",
            "missing_step:add residual_source",
        )
    ],
    ("port", "RMSNorm.normalise"): [("x.square().mean(", "x.abs().mean(")],
    ("port", "Attention.rotate"): [
        ("even * cos - odd * sin", "even * cos + odd * sin", "missing_step:neg")
    ],
    ("port", "Attention.probabilities"): [("scores.float().softmax(-1)", "scores.sigmoid()")],
    ("port", "FeedForward.gated"): [("F.silu(gate) * up", "F.silu(gate)", "missing_step:mul")],
    ("kernel", "layer_norm"): [
        ("(variance + 1e-5).sqrt()", "(variance + 1e-5)"),
        ("normalised * weight + bias", "(normalised + bias) * weight"),
    ],
    ("kernel", "attention"): [("weights @ v", "weights.mT @ v")],
    ("kernel", "tiled_logsumexp"): [
        ("total * (largest - new_largest).exp()", "", "missing_step:mul"),
        ("total.log() + largest", "total.log()", "missing_step:add residual_source"),
    ],
    ("kernel", "adam_step"): [
        ("second / (1 - 0.99**3)", "", "missing_step:div constant"),
        ("(second.sqrt() + 1e-8)", "(second + 1e-8)", "missing_step:sqrt wrong_tensor"),
        ("update + 0.1 * weight", "update + 0.1 * gradient", "wrong_tensor"),
    ],
    ("kernel", "gated_recurrence"): [("(1 - gate) * value", "gate * value", "missing_step")],
    ("kernel", "focal_loss"): [
        ("(1 - right).square()", "1 - right", "missing_step:pow constant"),
        ("-right.log()", "-right.log2()", "constant_factor:1.44 constant"),
    ],
    ("kernel", "squared_distances"): [("2 * (a @ b.T)", "2 * (b @ a.T)")],
}
BUGS = [SourceBug(*place, *edit) for place, edits in EDITS.items() for edit in edits]
