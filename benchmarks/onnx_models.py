"""The ONNX check on pretrained ResNet-18 and MiniLM: false alarms, planted faults, int8 rankings.

Run all parts, or name some: `python -m benchmarks.onnx_models correct faults ranking`.
"""

import sys
from functools import cache
from itertools import product

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from torch import nn

import lab
from benchmarks.measure import show
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.export import export_bytes
from lab.frontends.onnx.exporting.planting import plant, sites
from lab.frontends.onnx.loading.reading import read_graph
from lab.ops.resnet import photo, pretrained_resnet18
from tests.onnx_files.minilm import ONNX_REPOSITORY, SENTENCES, TORCH_REPOSITORY, MiniLM
from tests.onnx_files.models import anonymous
from tests.onnx_files.restoring import output_error, with_float_node

PHOTO = {"x": photo().numpy()}
EXPORTERS = ("torchscript", "dynamo")
RESNET_FAULTS = ("padding", "epsilon", "swapped_weight", "transposed_weight", "dropped_bias")
FOLDED_FAULTS = tuple(fault for fault in RESNET_FAULTS if fault != "epsilon")
MINILM_FAULTS = ("epsilon", "swapped_weight", "transposed_weight", "wrong_axis", "dropped_bias")


def exported(module, feeds, exporter="torchscript", **options):
    return onnx.load_from_string(export_bytes(module, feeds, exporter=exporter, **options))


@cache
def published(file="model.onnx"):
    return onnx.load(hf_hub_download(ONNX_REPOSITORY, f"onnx/{file}"))


def flagged(result):
    tensors = [tensor for outcome in result.candidates for tensor in outcome.tensors]
    return [t.name for t in tensors if t.verdict not in (None, lab.Verdict.ROUNDING)]


def correct_files():
    minilm = MiniLM(hf_hub_download(TORCH_REPOSITORY, "model.safetensors")).eval()
    for name, module, feeds in (
        ("ResNet-18", pretrained_resnet18(), PHOTO),
        ("MiniLM", minilm, SENTENCES),
    ):
        for exporter in EXPORTERS:
            yield f"{name} from {exporter}", exported(module, feeds, exporter), feeds, module
    yield "MiniLM as published", published(), SENTENCES, minilm


def correct():
    for name, model, feeds, module in correct_files():
        checks = {
            "against the module": (model, module),
            "in fp16, against fp32": (converted(model, "fp16", feeds), model),
        }
        for how, (candidate, reference) in checks.items():
            result = lab.check_onnx(candidate, feeds, reference)
            alarms = len(flagged(result)) + (result.verdict is not lab.Verdict.ROUNDING)
            show(f"{name} {how}: alarms", alarms, at_most=0)
            if alarms:
                print(f"  {result.summary()} {flagged(result)}")


def pairings():
    """Files to spoil, each with a reference that its own exporter had no hand in.

    The lab reads a module's nodes off a TorchScript export, so no such file is held against one.
    """
    resnet, crop = pretrained_resnet18(), {"x": PHOTO["x"][..., 48:176, 48:176]}
    old, new = (exported(resnet, crop, exporter, fold=False) for exporter in EXPORTERS)
    yield "ResNet-18", crop, RESNET_FAULTS, [(new, resnet), (new, old), (old, new)]
    yield "ResNet-18, folded", crop, FOLDED_FAULTS, [(exported(resnet, crop), new)]
    minilm = MiniLM(hf_hub_download(TORCH_REPOSITORY, "model.safetensors")).eval()
    old, new = (exported(minilm, SENTENCES, exporter) for exporter in EXPORTERS)
    pairs = [(new, minilm), (old, new), (new, published()), (published(), minilm)]
    yield "MiniLM", SENTENCES, MINILM_FAULTS, pairs


def faults(seed=0):
    """Each goes into a random node of a file with no names left, in fp32 and fp16 by turns."""
    random, placed = np.random.default_rng(seed), []
    for title, feeds, kinds, pairs in pairings():
        for (original, reference), fault in product(pairs, kinds):
            graph = read_graph(anonymous(original))
            for name in random.permutation(list(sites(graph, fault))).tolist():
                model, _ = plant(graph, fault, name)
                if output_error(model, graph, feeds) > 1e-6:  # softmax ignores the keys' bias
                    break
            precision = ("fp32", "fp16")[len(placed) % 2]
            model = converted(model, "fp16", feeds) if precision == "fp16" else model
            result = lab.check_onnx(model, [feeds], reference)
            placed.append(result.culprit == name)
            said = result.causes[0] if placed[-1] else f"MISSED. {result.summary()}"
            against = "the module" if isinstance(reference, nn.Module) else "another file"
            print(
                f"  {title} in {precision} against {against}, {fault} in {name}: {said}", flush=True
            )
    share = 100 * sum(placed) / len(placed)
    show(f"Culprit is the planted node, of {len(placed)} faults", share, at_least=95, unit="%")


def ranking():
    """The top entry is confirmed if restoring it helps more than restoring any of the next four."""
    resnet = exported(pretrained_resnet18(), PHOTO)
    int8 = published("model_quantized.onnx")
    models = {
        "ResNet-18 in QDQ": (
            resnet,
            PHOTO,
            converted(resnet, "int8_qdq", PHOTO),
            lambda n: converted(resnet, "int8_qdq", PHOTO, [n]),
        ),
        "MiniLM's published int8": (
            published(),
            SENTENCES,
            int8,
            lambda n: with_float_node(int8, published(), n),
        ),
    }
    for name, (original, feeds, quantised, restored) in models.items():
        result = lab.check_onnx(quantised, feeds, original)
        before = output_error(quantised, original, feeds)
        print(f"{name}, {100 * before:.3g}% off. {result.summary()}")
        after = []
        for node, op, _, cost, *_ in result.exhibit("ranking").rows:
            if len(after) < 5 and op in ("Conv", "Gemm", "MatMulInteger"):
                after.append(output_error(restored(node), original, feeds))
                print(f"  {node} costs {100 * cost:.3g}%; restored, {100 * after[-1]:.3g}% is left")
            elif not after:
                print(f"  {node} heads the ranking, and cannot be restored here")
                after.append(before)
        show(
            f"{name}: the top entry's place by restoring",
            sorted(after).index(after[0]) + 1,
            at_most=1,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (correct, faults, ranking)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
