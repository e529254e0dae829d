"""Each way in which a case reaches the lab. One that cannot take a case returns None."""

import copy
import random
import tempfile
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

import lab
from benchmarks.generated.cases import CLEAR
from benchmarks.generated.models import path_of
from benchmarks.generated.rewrites import rename, route_tokens

PADDING = 4_200_000  # weights, past the size at which a check may take shortcuts


@dataclass(frozen=True)
class Answer:
    verdict: str  # or "raised"
    sentence: str
    place: str | None = None  # of the culprit: the faulty "layer", its "block", or "elsewhere"


def _answer(result, case, culprit):
    """`culprit` is the result's, as a path in the case's candidate."""
    place = None
    if culprit and case.layer:
        is_in_block = culprit.split(".")[0] == case.layer.split(".")[0]
        is_in_layer = f"{culprit}.".startswith(f"{case.layer}.")
        place = "layer" if is_in_layer else "block" if is_in_block else "elsewhere"
    return Answer(result.verdict.value, result.summary(), place)


def _check(case, candidate, reference, *more_inputs):
    x = case.x.clone().requires_grad_(case.gradients and case.x.is_floating_point())
    inputs = (x, *more_inputs)
    # As under autocast, a dtype that no input or weight has must be declared.
    is_stored = case.dtype in {t.dtype for t in (x, *case.candidate.parameters())}
    check = partial(lab.check, candidate, reference, inputs, None if is_stored else case.dtype)
    result = check(gradients=None if case.gradients else False)
    lacks_counterparts = not all(rewrite.keeps_gradients for rewrite in case.rewrites)
    if case.gradients and lacks_counterparts and result.verdict == "inconclusive":
        # That is right, as gradients were asked of weights that only one side has.
        return check(gradients=False)
    return result


def module(case):
    result = _check(case, case.candidate, case.reference)
    return _answer(result, case, result.culprit)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def wrapped(case):
    result = _check(case, Wrapper(case.candidate), case.reference)
    return _answer(result, case, (result.culprit or "").removeprefix("module."))


def function(case):
    """The candidate's modules are out of sight, so the culprit has the reference's name."""
    if case.is_backward and case.sizes.input_gradient < CLEAR:
        return None
    candidate, reference = (
        copy.deepcopy(model).requires_grad_(False) for model in (case.candidate, case.reference)
    )
    hidden = weakref.ref(candidate)  # which the lab does not follow
    result = _check(case, lambda x: hidden()(x), reference)
    if case.layer is None:
        return _answer(result, case, None)
    # Without modules, a wrong step between two layers belongs to either. After the last there is
    # no layer to name.
    block = list(candidate._modules).index(case.layer.split(".")[0])
    is_near = (result.culprit or "").split(".")[0] in [*reference._modules, ""][block : block + 2]
    return Answer(result.verdict.value, result.summary(), "layer" if is_near else "elsewhere")


def dumps(case):
    """The result of every part that runs once."""
    if case.is_backward:
        return None
    model, results = copy.deepcopy(case.candidate), []
    for name, part in model.named_modules():
        if "parametrizations" not in name:
            part.register_forward_hook(lambda _, x, y, n=name: results.append((n or "output", y)))
    with torch.no_grad():
        model(case.x)
    calls = Counter(name for name, _ in results)
    tensors = {name: y for name, y in results if calls[name] == 1 and torch.is_tensor(y)}
    result = lab.check(tensors, case.reference, (case.x,))
    if list(tensors) == ["output"]:  # the whole model ran in pieces
        return _answer(result, case, case.layer if result.culprit == "output" else None)
    return _answer(result, case, result.culprit)


def onnx(case):
    """ONNX Runtime has no bf16 kernels, and the exporter does not translate `index_add` rightly."""
    is_routed = any(rewrite.apply is route_tokens for rewrite in case.rewrites)
    if case.is_backward or case.dtype is torch.bfloat16 or is_routed:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "candidate.onnx")
        lab.export(case.candidate, (case.x,), path, exporter="torchscript", fold=False)
        result = lab.check_onnx(path, (case.x,), reference=case.reference)
    # A node is named /block/layer/Op, and a second call of the layer adds _1.
    scopes = (result.culprit or "").split("/")[1:-1]
    return _answer(result, case, ".".join(scope.removesuffix("_1") for scope in scopes))


def upload(case):
    """A device's results for the op `conv_bn_fold`."""
    if case.family != "conv_norm" or (case.is_backward and case.sizes.input_gradient < CLEAR):
        return None
    conv, norm = case.reference.block0.children()
    x = case.x.clone().requires_grad_()
    y = case.candidate(x)
    tensors = {"x": x, "y": y, "w": conv.weight, "gamma": norm.weight, "beta": norm.bias}
    tensors |= {"running_mean": norm.running_mean, "running_var": norm.running_var}
    if conv.bias is not None:
        tensors["b"] = conv.bias
    if case.gradients:
        tensors["dy"] = _noise(case, y)
        (tensors["dx"],) = torch.autograd.grad(y, x, tensors["dy"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "device.pt")
        torch.save({name: tensor.detach().cpu() for name, tensor in tensors.items()}, path)
        request = {"kind": "conv_bn_fold", "file": str(path), "training": False}
        return _answer(lab.run(request | {"candidates": ["torch-fp32"]}), case, None)


def training(case):
    """`lab.train` gives a candidate the reference's weights, all in one dtype."""
    if not case.has_reference_weights or any(rewrite.mixes_dtypes for rewrite in case.rewrites):
        return None
    x = case.x.float() if case.x.is_floating_point() else case.x
    with torch.no_grad():
        target = _noise(case, case.reference(x))

    def loss(output, target):
        return (output - target).square().sum() / 16  # a mean's gradients would underflow in fp16

    candidate = {"module": case.candidate, "arithmetic": case.dtype}
    result = lab.train(case.reference, loss, [(x, target)], [candidate], steps=1, lr=3e-3)
    return _answer(result, case, result.culprit)


def _noise(case, like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(case.seed)).to(like)


def scrambled(case):
    candidate = copy.deepcopy(case.candidate)
    faulty = candidate.get_submodule(case.layer or "")
    rename(candidate, candidate, random.Random(case.seed))
    return module(replace(case, candidate=candidate, layer=path_of(candidate, faulty)))


def extra_input(case):
    """Both models are also given a factor of exactly 1, in another dtype."""
    other = torch.float32 if case.dtype is torch.bfloat16 else torch.bfloat16
    ones = torch.ones(1, dtype=other, device=case.x.device)
    result = _check(case, case.candidate, case.reference, ones)
    return _answer(result, case, result.culprit)


def padded(case):
    """Both models also hold a large weight that they never read."""
    candidate, reference = copy.deepcopy((case.candidate, case.reference))
    for model, dtype in ((candidate, case.dtype), (reference, torch.float32)):
        unused = torch.ones(PADDING, dtype=dtype, device=case.x.device)
        model.unused = nn.Parameter(unused, requires_grad=False)
    return module(replace(case, candidate=candidate, reference=reference))


DISGUISES = (scrambled, extra_input, padded)  # of `module`, which must not change its answer
ENTRY_POINTS = {
    entry.__name__: entry
    for entry in (module, wrapped, function, dumps, onnx, upload, training, *DISGUISES)
}
