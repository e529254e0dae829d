"""Long inputs and large models: time in float64 passes, and memory beside its estimate."""

import argparse
import copy
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import lab
from benchmarks.measure import best_time, peak_bytes, show
from benchmarks.models import MODELS
from lab.frontends.pytorch.memory import estimate

SHAPES = {  # tokens, vocabulary, depth, batch
    "length": (3200, 128, 2, 1),
    "half the length": (1600, 128, 2, 1),
    "vocabulary": (512, 150_000, 2, 1),
    "depth": (256, 128, 16, 1),
    "batch": (128, 1000, 2, 16),
}
LLAMAS = {  # width, inner width, depth
    "1b": (2048, 5504, 20),
    "7b": (4096, 11008, 32),
}


def config_of(width, inner, depth, vocabulary):
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=max(width // 128, 4),
        max_position_embeddings=8192,
        architectures=["LlamaForCausalLM"],
        dtype=torch.bfloat16,
    )


def narrow_llama(tokens, vocabulary, depth, batch):
    torch.manual_seed(0)
    reference = transformers.LlamaForCausalLM(config_of(64, 176, depth, vocabulary)).eval()
    return reference, torch.randint(vocabulary, (batch, tokens))


def smollm2():
    torch.manual_seed(0)
    return MODELS["llama"].load(), torch.randint(49_152, (1, 2048))


def cost(build):
    """A passing check's time in float64 passes, its peak, and the estimate of that."""
    reference, ids = build()
    candidate = copy.deepcopy(reference)
    for parameter in candidate.parameters():
        parameter.data = parameter.data.bfloat16()
    check = partial(lab.testing.assert_within_rounding, candidate, reference, gradients=False)
    check(inputs=ids[:1, :4])  # loads the kernels
    start = time.thread_time()
    peak = peak_bytes(partial(check, inputs=ids))
    seconds = time.thread_time() - start
    estimated = estimate(reference.state_dict(), {"ids": ids}, trains=False, dumped=None)
    with torch.no_grad():
        one_pass = best_time(partial(reference.double(), ids), 2, time.thread_time)
    return seconds / one_pass, peak, estimated


def afresh(function, *arguments):
    """In a process of its own and on one thread, whose time is then all of the work."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def show_narrow():
    peaks = {}
    for name, shape in SHAPES.items():
        passes, peaks[name], estimated = afresh(cost, partial(narrow_llama, *shape))
        show(f"Estimate over peak, by {name}", estimated / peaks[name], at_least=1, at_most=2)
        if name == "length":
            show("  3,200 tokens, in float64 passes", passes, at_most=30)
            show("  their peak", peaks[name] / 1e9, at_most=0.4, unit="GB")
    show("Peak at twice the length", peaks["length"] / peaks["half the length"], at_most=2.2)


def show_smollm2():
    passes, peak, estimated = afresh(cost, smollm2)
    show("SmolLM2-135M on 2,048 tokens, in float64 passes", passes, at_most=30)
    show("  their peak", peak / 1e9, unit="GB")
    show("  estimate over peak", estimated / peak, at_least=1, at_most=2)


def write_llama(folder, size):
    """A file for each tensor, so that the model is never in memory. Matrices share their draws."""
    config = config_of(*LLAMAS[size], 32_000)
    with torch.device("meta"):
        shapes = {n: t.shape for n, t in transformers.LlamaForCausalLM(config).state_dict().items()}
    pool = (0.02 * torch.randn(max(s.numel() for s in shapes.values()) + 2**20)).bfloat16()
    for name, shape in shapes.items():
        start = int(torch.randint(2**20, ()))
        values = pool[start : start + shape.numel()].view(shape) + (len(shape) == 1)
        save_file({name: values}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


def dump_with_fault(folder, ids, layer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    model.get_submodule(layer).register_forward_hook(lambda module, x, y: 1.08 * y)
    lab.record(model, ids, folder / "dumps.safetensors")


def place_fault(folder, ids):
    results = []
    peak = peak_bytes(
        lambda: results.append(lab.check(folder / "dumps.safetensors", folder / "model", ids))
    )
    return results[0].culprit, peak


def show_on_disk(size):
    torch.manual_seed(0)
    ids, layer = torch.randint(32_000, (1, 32)), "model.layers.11.mlp.up_proj"
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("model").mkdir()
        write_llama(folder / "model", size)
        afresh(dump_with_fault, folder, ids, layer)
        culprit, peak = afresh(place_fault, folder, ids)
    show(f"A {size} Llama on the disk: faults placed", int(culprit == layer), at_least=1)
    show("  memory that is not mapped from a file", peak / 1e9, at_most=4, unit="GB")


def show_dumps():
    def seconds(count):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(count)))
        for layer in model:
            torch.nn.init.orthogonal_(layer.weight)
        x = torch.randn(4, 32)
        with tempfile.TemporaryDirectory() as folder:
            for name, tensor in lab.record(model, x).items():
                torch.save(tensor, Path(folder, f"layer-{name}.pt"))
            return best_time(
                partial(lab.testing.assert_within_rounding, folder, model, x), 1, time.process_time
            )

    seconds(10)
    show("3,000 dumps, over the time for 300", seconds(3000) / seconds(300), at_most=15)


PARTS = {"narrow": show_narrow, "smollm2": show_smollm2, "dumps": show_dumps}
PARTS |= {size: partial(show_on_disk, size) for size in LLAMAS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    PARTS[parser.parse_args().part]()


if __name__ == "__main__":
    main()
