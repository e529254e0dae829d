"""The case that a seed stands for, and the truth about it."""

import copy
import random
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from benchmarks.generated import models
from benchmarks.generated.faults import FAULTS, has_matrix, scaled_output, scaled_weight
from benchmarks.generated.rewrites import REWRITES, Rewrite, in_dtype

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A fault is clear if it moves the output, or a gradient, this many times as far as the dtype does.
CLEAR = 5
# So is one that moves its own layer this many times as far, and the output at least as far.
CLEAR_IN_LAYER = 10


@dataclass(frozen=True)
class Sizes:
    """How far a fault moves each tensor in RMS, in units of the dtype's own error there."""

    output: float = 0
    layer: float = 0
    input_gradient: float = 0
    weight_gradient: float = 0  # of the parameter that it moves most


@dataclass
class Case:
    seed: int
    family: str
    dtype: torch.dtype
    reference: nn.Module  # in float32
    candidate: nn.Module  # in the dtype
    x: Tensor
    gradients: bool  # whether they are asked for
    rewrites: list[Rewrite]
    has_reference_weights: bool  # under the same names
    fault: str | None = None
    is_backward: bool = False
    layer: str | None = None  # the candidate's faulty layer, unless every layer leans
    sizes: Sizes = field(default_factory=Sizes)

    def is_clear(self, sees_layers=True):
        if self.is_backward:
            return self.sizes.weight_gradient >= CLEAR
        shows_in_layer = sees_layers and not self.rewrites and self.sizes.layer >= CLEAR_IN_LAYER
        return self.sizes.output >= (1 if shows_in_layer else CLEAR)

    def __str__(self):
        words = [self.family, str(self.dtype).removeprefix("torch.")]
        words += [rewrite.name for rewrite in self.rewrites]
        if self.gradients:
            words.append("with gradients")
        if self.fault:
            size = self.sizes.weight_gradient if self.is_backward else self.sizes.output
            words.append(f"{self.fault} at {self.layer or 'every layer'} ({size:.3g} roundings)")
        return ", ".join(words)


def draw(seed, device="cpu"):
    """Half of all cases have a fault. The rest, and half of those, have one to three rewrites."""
    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.manual_seed(seed)
        case = _draw(seed, random.Random(seed))
    case.reference.to(device)
    case.candidate.to(device)
    case.x = case.x.to(device)
    return case


def _draw(seed, rng):
    (family,) = rng.choices(list(models.FAMILIES), list(models.FAMILIES.values()))
    dtype, has_fault = rng.choice(DTYPES), rng.random() < 0.5
    reference, x = models.build(family, rng)
    if rng.random() < 0.5:  # a checkpoint that was saved in the dtype
        reference.to(dtype).double()

    clean = copy.deepcopy(reference)
    count = rng.choice([0, 0, 1, 2] if has_fault else [1, 1, 2, 3])
    rewrites = [_rewrite(clean, dtype, rng) for _ in range(count)]
    given = x.to(torch.float32 if clean.input_dtype else dtype) if x.is_floating_point() else x
    x = given.to(x.dtype)
    expected = reference(x)
    if _rms(clean(x) - expected) > 1e-12 * _rms(expected):
        raise AssertionError(f"The rewrites of seed {seed} change the model's meaning.")

    faulty, fault = copy.deepcopy(clean), {}
    if has_fault:
        keeps_gradients = all(rewrite.keeps_gradients for rewrite in rewrites)
        leans = rng.random() < (0.6 if family is models.deep else 0.06)
        fault = _lean(faulty, dtype, rng) if leans else _break(faulty, dtype, keeps_gradients, rng)
        fault["sizes"] = _sizes(clean, faulty, x, dtype, fault.get("layer"))
    return Case(
        seed,
        family.__name__,
        dtype,
        in_dtype(reference, torch.float32),
        in_dtype(faulty, dtype),
        given,
        gradients=fault.get("is_backward", False) or rng.random() < 0.3,
        rewrites=rewrites,
        has_reference_weights=_have_same_weights(faulty, reference),
        **fault,
    )


def _rewrite(model, dtype, rng):
    """Apply one rewrite, at one of the places that it suits or at several."""
    usable = [r for r in REWRITES if r.parts(model) and not (r.mixes_dtypes and dtype.itemsize > 2)]
    rewrite = rng.choice(usable)
    parts = rewrite.parts(model)
    for part in rng.sample(parts, rng.choice([1, min(len(parts), 4)])):
        rewrite.apply(model, part, rng)
    return rewrite


def _break(model, dtype, may_be_backward, rng):
    usable = [
        (fault, layers)
        for fault in FAULTS
        if may_be_backward or not fault.is_backward
        if (layers := [*filter(fault.suits, model.modules())])
    ]
    fault, layers = rng.choice(usable)
    layer, step = rng.choice(layers), torch.finfo(dtype).eps
    fault.apply(layer, rng.choice([2 * step, 8 * step, 32 * step, 0.003, 0.08, 0.3]))
    path = models.path_of(model, layer)
    return {"fault": fault.name, "is_backward": fault.is_backward, "layer": path}


def _lean(model, dtype, rng):
    """Every product errs the same way, by about one rounding."""
    fault = rng.choice([scaled_output, scaled_weight])
    size = rng.choice([0.5, 1]) * torch.finfo(dtype).eps
    for layer in filter(has_matrix, model.modules()):
        fault(layer, size)
    return {"fault": fault.__name__}


def _sizes(clean, faulty, x, dtype, layer):
    exact, wrong = (_tensors(model, x, torch.float64, layer) for model in (clean, faulty))
    rounded, run = (_tensors(model, x, dtype, layer) for model in (clean, faulty))

    def size(name):
        if name not in exact or any(
            t[name].shape != exact[name].shape for t in (wrong, rounded, run)
        ):
            return 0.0  # tokens went to other experts
        # A fault may be partly rounded away, and a result that happens to be exact proves nothing.
        moved = min(_rms(wrong[name] - exact[name]), _rms(run[name] - exact[name]))
        least = torch.finfo(dtype).eps / 4 * _rms(exact[name])
        return moved / max(_rms(rounded[name] - exact[name]), least, 1e-300)

    weights = max(size(f"grad({name})") for name, _ in clean.named_parameters())
    return Sizes(size("output"), size("layer"), size("grad(x)"), weights)


def _tensors(model, x, dtype, layer):
    """The output, the layer's result and all gradients of one run in the dtype, as float64."""
    model, tensors = in_dtype(model, dtype), {}
    if layer is not None:
        model.get_submodule(layer).register_forward_hook(lambda _, x, y: tensors.update(layer=y))
    leaves = {f"grad({name})": parameter for name, parameter in model.named_parameters()}
    if x.is_floating_point():
        x = leaves["grad(x)"] = x.to(dtype, copy=True).requires_grad_()
    with torch.enable_grad():
        output = tensors["output"] = model(x)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream.to(output.dtype))
    tensors.update(zip(leaves, gradients, strict=True))
    return {name: tensor.detach().double() for name, tensor in tensors.items()}


def _have_same_weights(first, second):
    one, other = first.state_dict(), second.state_dict()
    return list(one) == list(other) and all(torch.equal(one[name], other[name]) for name in one)


def _rms(tensor):
    return float(tensor.square().mean().sqrt())
