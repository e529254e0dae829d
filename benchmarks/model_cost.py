"""What checking a whole language model costs, in float64 forward passes and in memory."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import transformers

import lab
from benchmarks.measure import best_time, peak_bytes, show
from benchmarks.models import DTYPES, MODELS
from benchmarks.ports.llama import Port
from benchmarks.ports.samples import TOKENS

SMOLLM2 = MODELS["llama"]
TIMED_BUGS = ("rotary halves, early", "GELU for SiLU", "the first block's down weight")
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
    "tie_word_embeddings": True,
}


def smollm2(dtype=torch.bfloat16):
    return Port.of(SMOLLM2.load(dtype)), SMOLLM2.load(), SMOLLM2.inputs(1)[0]


def random_1b():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_1B)
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    return Port.of(reference), reference, {"input_ids": tokens}


def check(expected, port, reference, inputs, gradients=False):
    result = lab.check(port, reference, inputs, gradients=gradients)
    assert result.verdict == expected, result.summary()


@torch.no_grad()
def float64_pass():
    model, inputs = SMOLLM2.load(torch.float64), SMOLLM2.inputs(1)[0]
    return best_time(partial(model, **inputs), 5, time.process_time)


def show_times():
    one_pass = float64_pass()
    show("One float64 forward pass of SmolLM2-135M", one_pass, unit="s")
    for name, dtype in DTYPES.items():
        port, *rest = smollm2(dtype)
        seconds = best_time(partial(check, "rounding", port, *rest), 1, time.process_time)
        show(f"A passing forward check in {name}, in such passes", seconds / one_pass, at_most=20)
        bugs = {bug.name: bug for bug in SMOLLM2.bugs(port)}
        for bug in TIMED_BUGS:
            with bugs[bug].planted(port):
                seconds = best_time(partial(check, "mismatch", port, *rest), 1, time.process_time)
            show(f"  with a fault: {bug}", seconds / one_pass, at_most=60)


def peak_gigabytes(load, gradients):
    """The most memory during a passing check, above what the loaded models take."""
    transformers.logging.disable_progress_bar()
    port, reference, inputs = load()
    return peak_bytes(partial(check, "rounding", port, reference, inputs, gradients)) / 1e9


def show_peak(what, load, gradients, at_most):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(peak_gigabytes, load, gradients).result()
    show(f"Peak memory above the models: {what}", peak, at_most=at_most, unit="GB")


PARTS = {
    "time": show_times,
    "forward": partial(show_peak, "SmolLM2 in bf16, forward", smollm2, False, 1.5),
    "gradients": partial(show_peak, "SmolLM2 in bf16, all gradients", smollm2, True, 3),
    "1b": partial(show_peak, "a random 1B Llama in bf16, forward", random_1b, False, 3),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default, each in turn")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for part in [options.part] if options.part else PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
