"""`lab.plan` on pretrained models, with real text and photos.

    python -m benchmarks.plan [minilm] [sentences] [t5] [smollm2] [resnet]

Each plan is also measured here, on samples that the planner was not given at all.
"""

import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download

import lab
from benchmarks.measure import best_time, show
from benchmarks.ports import samples
from lab.frontends.onnx.interpreting.runs import emulate_graph
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.session import Session
from lab.ops.resnet import pretrained_resnet18
from lab.requests import get_arithmetic

GIVEN = 15  # of the 20 samples


def timed_plan(*args, **kwargs):
    start = time.process_time()
    plan = lab.plan(*args, **kwargs)
    seconds = time.process_time() - start
    print(plan, plan.notes[0], sep="\n")
    return plan, seconds


def snr(actual, expected):
    actual, expected = (np.concatenate([y.ravel() for y in ys]) for ys in (actual, expected))
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))


def first_outputs(session, feeds):
    return [next(iter(session.run(each).values())) for each in feeds]


def cpu_time(session, feeds):
    return best_time(lambda: first_outputs(session, feeds), clock=time.process_time)


def show_check(what, plan, source, feeds):
    result = lab.check_onnx(plan.path, [feeds], reference=source)
    print(result)
    show(f"{what}: alarms of lab.check_onnx on the written file", not result, at_most=0)


def arrays(sample):
    return {name: tensor.numpy() for name, tensor in sample.items()}


def minilm(folder):
    plan_minilm(folder, [[passage] for passage in samples.PASSAGES], GIVEN)


def sentences(folder):
    """MiniLM from only four padded batches of four sentences."""
    each = [s for passage in samples.PASSAGES for s in re.split(r"(?<=[a-z]{3}[.?]) ", passage)]
    plan_minilm(folder, [each[start : start + 4] for start in range(0, len(each) - 3, 4)], 4)


def plan_minilm(folder, batches, given):
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    target = folder / "m.onnx"
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    feeds = [dict(tokenizer(texts, padding=True, return_tensors="np")) for texts in batches]
    plan, seconds = timed_plan(source, feeds[:given], "int8", snr=27, output=target)
    wide, narrow, unseen = Session(source), Session(target), feeds[given:]
    graph = onnx.load(target).graph
    sizes = {weight.name: np.prod(weight.dims) for weight in graph.initializer}
    integer = sum(sizes[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger")
    original = onnx.load(source).graph
    sizes = {weight.name: np.prod(weight.dims) for weight in original.initializer}
    total = sum(sizes.get(node.input[1], 0) for node in original.node if node.op_type == "MatMul")
    measured = snr(first_outputs(narrow, unseen), first_outputs(wide, unseen))
    show("MiniLM int8: SNR, held back", plan.achieved, at_least=27, unit="dB")
    show("MiniLM int8: SNR, unseen", measured, at_least=27, unit="dB")
    show("MiniLM int8: SNR beyond the goal, unseen", measured - 27, at_most=2, unit="dB")
    show("MiniLM int8: matmul weights in integer products", integer / total, at_least=0.7)
    show("MiniLM int8: planning", seconds, at_most=60, unit="s")
    show(
        "MiniLM int8: time, over float's",
        cpu_time(narrow, unseen) / cpu_time(wide, unseen),
        at_most=1,
    )
    show_check("MiniLM int8", plan, source, unseen[0])


def resnet(folder):
    feeds = [sample["pixel_values"] for sample in samples.photos(None)]
    source = lab.export(pretrained_resnet18(), feeds[0], folder / "r.onnx", exporter="torchscript")
    plan, seconds = timed_plan(source, feeds[:GIVEN], "int8", snr=30, output=folder / "r8.onnx")
    wide, narrow = Session(source), Session(plan.path)
    unseen = [{"x": photo.numpy()} for photo in feeds[GIVEN:]]
    measured = snr(first_outputs(narrow, unseen), first_outputs(wide, unseen))
    show("ResNet-18 int8: SNR, unseen crops of the same two photos", measured, unit="dB")
    show("ResNet-18 int8: multiply-adds in integers", plan.share)
    show("ResNet-18 int8: planning", seconds, unit="s")
    show("ResNet-18 int8: time, over float's", cpu_time(narrow, unseen) / cpu_time(wide, unseen))
    show_check("ResNet-18 int8", plan, source, unseen[0])


def t5(folder):
    """t5-small's encoder overflows as it is: its residual stream reaches tens of thousands."""
    name = "google-t5/t5-small"
    model, feeds = transformers.T5EncoderModel.from_pretrained(name), list(samples.texts(name))
    source = lab.export(
        model,
        feeds[0],
        folder / "t5.onnx",
        exporter="torchscript",
        dynamic_axes={"input_ids": [0, 1]},
    )
    plan, seconds = timed_plan(source, feeds[:GIVEN], "fp16", snr=30, output=folder / "t5h.onnx")
    graph, unseen = read_graph(plan.path), [arrays(each) for each in feeds[GIVEN:]]
    runs = (emulate_graph(graph, each, get_arithmetic("fp16"), 0).values for each in unseen)
    emulated = [values[graph.outputs[0]] for values in runs]
    wide = sum(choice == "wide" for choice in plan.choices.values())
    show(
        "T5 fp16: finite under emulation, unseen",
        np.isfinite(np.stack(emulated)).mean(),
        at_least=1,
    )
    show("T5 fp16: SNR, unseen", snr(emulated, first_outputs(Session(source), unseen)), unit="dB")
    show(
        "T5 fp16: nodes kept wide, of the file's",
        wide / len(onnx.load(source).graph.node),
        at_most=0.1,
    )
    show("T5 fp16: nodes kept wide, of those with a float result", wide / len(plan.choices))
    show("T5 fp16: work kept wide", 1 - plan.share)
    show("T5 fp16: planning", seconds, unit="s")
    show_check("T5 fp16", plan, source, unseen[0])


def smollm2(_):
    """Both sides use the same quantiser, and keep wide weights in bf16, as the checkpoint has."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    feeds = [sample | {"use_cache": False} for sample in samples.texts(name)]
    wide = ("model.embed_tokens", "model.layers.0", "model.layers.29", "lm_head")
    recipe = lab.Precision("fp32", weights={"": "int4"} | dict.fromkeys(wide))
    recipe_size = sum(
        format.size(*weight.shape) if (format := recipe.format_of(own, weight)) else weight.nbytes
        for own, weight in model.named_parameters()
    )

    @torch.no_grad()
    def kl(precision, some):
        expected = torch.cat([model.float()(**each).logits[0] for each in some]).log_softmax(-1)
        with lab.emulate(precision):
            actual = torch.cat([model(**each).logits[0] for each in some])
        for weight in model.parameters():  # and not the rotary frequencies
            weight.data = weight.data.bfloat16()
        return float((expected.exp() * (expected - actual.log_softmax(-1))).sum(-1).mean())

    plan, seconds = timed_plan(model, feeds[:GIVEN], "int4", kl=kl(recipe, feeds[:GIVEN]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    usual = kl(recipe, feeds[GIVEN:])
    show("SmolLM2 int4: the recipe's KL, unseen", usual)
    show("SmolLM2 int4: the plan's KL, unseen", kl(plan.precision, feeds[GIVEN:]), at_most=usual)
    show("SmolLM2 int4: the plan's size", plan.size / 1e6, at_most=recipe_size / 1e6, unit="MB")
    show("SmolLM2 int4: peak memory of the process", peak, at_most=4, unit="GB")
    show("SmolLM2 int4: planning", seconds, unit="s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    benchmarks = {each.__name__: each for each in (smollm2, minilm, sentences, t5, resnet)}
    for chosen in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as temporary:
            benchmarks[chosen](Path(temporary))
