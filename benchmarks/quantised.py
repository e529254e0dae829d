"""`lab.check` on SmolLM2-135M in real llama.cpp and torchao: false alarms and planted bugs.

    python -m benchmarks.quantised [--blocks N] [--vocabulary N] [--prompts N]
                                   [--formats Q4_0 int8 ...] [--bugs]

The GGUF types need llama.cpp, under $LAB_LLAMA_CPP or on PATH, and the other formats torchao.
"""

import argparse
import copy
import math
import re
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lab
from benchmarks.measure import show
from benchmarks.weights import TYPES, bugs, converted
from lab.frontends.llama_cpp.program import run_nodes
from tests.weights import llama_gguf as g

MODEL = "HuggingFaceTB/SmolLM2-135M"
MODULES = ("int8", "int4", "fp8")
RULE = 0.1  # the relative RMS error of the logits that passes llama.cpp's check of a conversion
PROMPTS = (
    "The river rose all night, and by morning the lower field was a lake.",
    "def mean(values):\n    return sum(values) / len(values)",
    "Water boils at 100 degrees Celsius at sea level, and at less on a mountain.",
    "Dear neighbours, the lift will be out of order from Monday until Thursday.",
    "Seven times eight is 56, and 56 divided by four is 14.",
    "Le train de nuit arrive à six heures, juste avant le lever du soleil.",
    "Whisk the eggs with the sugar, then fold in the flour a little at a time.",
    "Why do some birds fly south in autumn while others stay where they are?",
    '{"name": "kettle", "price": 24.5, "in_stock": true, "tags": ["kitchen"]}',
    "The committee met twice, agreed on nothing, and asked for a third meeting.",
)
SETTINGS = (  # a key, a wrong value, and its cause
    ("llama.rope.freq_base", 1e4, "rotary_base"),
    ("llama.attention.layer_norm_rms_epsilon", 1e-6, "epsilon"),
)


def in_torchao(model, format):
    import torchao.quantization as ao

    config = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "fp8": ao.Float8WeightOnlyConfig(),
    }[format]
    ao.quantize_(module := copy.deepcopy(model), config)
    return module


def kernel_bugs():
    """What each does to block 1 of a module with int8 products, and its cause."""

    def scaled(name, factor):
        def plant(block):
            block.get_submodule(name).register_forward_hook(lambda _, __, y: y * factor)

        return plant

    def changed(name, attribute, value):
        return lambda block: setattr(block.get_submodule(name), attribute, value)

    yield scaled("mlp.down_proj", 127 / 128), "constant_factor"
    yield scaled("self_attn.v_proj", 1.002), "constant_factor"
    yield changed("mlp", "act_fn", torch.nn.GELU()), "activation"
    yield changed("self_attn", "scaling", 63**-0.5), "attention_scale"
    yield changed("input_layernorm", "variance_epsilon", 1e-3), "epsilon"


def with_bugs(folder, model):
    """Each faulty candidate, what its culprit's name must hold, and its cause."""
    path = folder / "bug.gguf"
    for hooks, _, cause in bugs(model.config):
        type = "Q4_0" if "after" in hooks else "Q8_0"  # those change four-bit codes
        yield g.write_gguf(path, model, type, **hooks), ".1.", cause
    for key, value, cause in SETTINGS:
        yield g.write_gguf(path, model, "Q8_0", metadata={key: value}), "-0", cause
    for plant, cause in kernel_bugs():
        module = in_torchao(model, "int8")
        plant(module.model.layers[1])
        yield module, ".1.", cause


@torch.no_grad()
def logits_error(candidate, model, ids):
    """The RMS error of the last position's over their spread, which llama.cpp lets reach 10%."""
    if callable(candidate):
        logits = candidate(ids).logits[0, -1]
    else:
        logits = torch.from_numpy(run_nodes(candidate, ids[0].tolist())[-1].values)[0, 0, -1]
    expected = model(ids).logits[0, -1]
    return float((logits - expected).square().mean().sqrt() / expected.std())


def judge_right(format, candidate, model, prompts):
    start = time.process_time()
    results = [lab.check(candidate, model, ids) for ids in prompts]
    seconds = (time.process_time() - start) / len(prompts)
    quoted = (re.search(r"below ([\d.]+)% of a product", each.summary()) for each in results)
    hidden = max((float(match[1]) for match in quoted if match), default=math.nan)
    errors = [logits_error(candidate, model, ids) for ids in prompts]
    show(f"{format}: false alarms", sum(not result for result in results), at_most=0)
    show(f"{format}: could hide in a product", hidden, at_most=1, unit="%")
    show(f"{format}: CPU time of a check", seconds, unit="s")
    show(f"{format}: worst error of the logits", 100 * max(errors), unit="%")
    show(f"{format}: false alarms of the 10% rule", sum(error > RULE for error in errors))
    print(*(f"  {result}" for result in results if not result), sep="\n", flush=True)


def judge_bugs(folder, model, ids):
    placed, named, by_rule = [], [], []
    for candidate, block, cause in with_bugs(folder, model):
        result, error = lab.check(candidate, model, ids), logits_error(candidate, model, ids)
        placed.append(block in (result.culprit or ""))
        named.append([each.name for each in result.causes[:1]] == [cause])
        by_rule.append(error > RULE)
        print(f"  {cause}, with the logits {error:.1%} off: {result}", flush=True)
    show("Planted bugs found in the right block", sum(placed), at_least=len(placed))
    show("Planted bugs named", sum(named), at_least=0.8 * len(named))
    show("Planted bugs that the 10% rule catches", sum(by_rule))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--vocabulary", type=int, default=49152, help="higher ids wrap round")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS))
    parser.add_argument("--formats", nargs="*", default=(*TYPES, *MODULES))
    parser.add_argument("--bugs", action="store_true")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=options.blocks
    )
    model.resize_token_embeddings(options.vocabulary)
    tokeniser = AutoTokenizer.from_pretrained(MODEL)
    prompts = [
        tokeniser(text, return_tensors="pt").input_ids % options.vocabulary
        for text in PROMPTS[: options.prompts]
    ]
    with tempfile.TemporaryDirectory() as name:
        for format in options.formats:
            is_module = format in MODULES
            made = in_torchao(model, format) if is_module else converted(Path(name), model, format)
            judge_right(format, made, model, prompts)
        if options.bugs:
            judge_bugs(Path(name), model, prompts[0])


if __name__ == "__main__":
    main()
