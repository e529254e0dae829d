"""Each region is judged in its own dtypes, and the outputs are judged whatever the model's size."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import lab
from benchmarks.ports import tiny
from tests.engine.inputs import randn

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


class Masked(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.factor = nn.Linear(32, 32), nn.Linear(32, 32), factor

    def forward(self, x, mask):
        return self.second(self.first(x) * (2 - mask) * self.factor)


def test_a_bf16_mask_does_not_make_an_fp32_model_bf16():
    inputs = randn(16, 32), torch.ones(16, 1, dtype=BF16)
    right = lab.check(Masked(), Masked(), inputs, gradients=True)
    assert (right.verdict, right.candidates[0].arithmetic) == ("rounding", "fp32")
    assert lab.check(Masked(1.003), Masked(), inputs).verdict == "mismatch"
    assert not lab.check(lambda x, m: x * m * 1.003, lambda x, m: x * m, inputs)


class Casting(nn.Module):
    """A body in bf16 that casts its input, and a head in fp32."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(32, 32).to(dtype), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.body(x.to(self.body.weight.dtype)).float())


def test_each_part_of_a_mixed_model_is_judged_in_its_own_dtype():
    candidate, x = Casting(BF16), randn(16, 32)
    assert lab.check(candidate, Casting(), x)
    candidate.head.weight.data *= 1.001
    assert lab.check(candidate, Casting(), x).culprit == "head"


@pytest.mark.parametrize("declared", [None, "e4m3"])
@pytest.mark.parametrize(("terms", "verdict"), [(1024, "rounding"), (1023, "mismatch")])
def test_fp8_operands_are_exact(terms, verdict, declared):
    def product(a, b):
        return (a[:, :terms].float() @ b[:terms].float()).to(BF16)

    operands = randn(32, 1024).detach().to(E4M3), randn(1024, 32, seed=1).detach().to(E4M3)
    assert (
        lab.check(product, lambda a, b: a.float() @ b.float(), operands, declared).verdict
        == verdict
    )


def orthogonal(width, depth):
    torch.manual_seed(0)
    layers = [nn.Linear(width, width, bias=False) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("width", "as_dumps"), [(32, False), (32, True), (330, False)])
def test_layers_that_all_lean_one_way_add_up_to_a_mismatch(width, as_dumps):
    reference, x = orthogonal(width, 40), randn(8, width, dtype=BF16).detach()
    leaning = copy.deepcopy(reference)
    for layer in leaning:
        layer.register_forward_hook(
            lambda module, args, y: (1.004 * args[0].float() @ module.weight.float().T).to(y)
        )
    candidate = lab.record(leaning.to(BF16), x) if as_dumps else leaning.to(BF16)
    result = lab.check(candidate, reference, x, gradients=False)
    assert (result.verdict, result.causes[0].name) == ("mismatch", "accumulated_bias")
    assert result.culprit == "0"


@pytest.mark.parametrize("factor", [1, 1.004])
def test_dumps_that_fit_bf16_do_not_widen_the_budget_of_those_that_do_not(factor):
    reference, x = orthogonal(32, 5), randn(16, 32).detach()
    candidate = copy.deepcopy(reference)
    candidate[2].weight.data *= factor
    dumps = lab.record(candidate, x)
    dumps |= {name: dumps[name].to(BF16).float() for name in ("0", "1")}
    result = lab.check(dumps, reference, x)
    assert (bool(result), result.culprit) == ((True, None) if factor == 1 else (False, "2"))


class Unbiased(nn.LayerNorm):
    def forward(self, x):
        wide = x.float()
        normal = (wide - wide.mean(-1, True)) * (wide.var(-1, keepdim=True) + self.eps).rsqrt()
        return (normal * self.weight + self.bias).to(x.dtype)


def test_a_formula_that_the_budget_hides_shows_in_a_module_too():
    reference = nn.Sequential(orthogonal(96, 1), nn.LayerNorm(96), orthogonal(96, 1))
    candidate = copy.deepcopy(reference)
    candidate[1] = Unbiased(96)
    assert lab.check(candidate.to(BF16), reference, randn(32, 96, dtype=BF16)).culprit == "1"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.05, "mismatch")])
def test_an_unstable_reference_excuses_no_other_formula(factor, verdict):
    def reference(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / (x.square().mean(-1, keepdim=True) - mean.square()).sqrt()

    def candidate(x):
        wide = x.astype(np.float32)
        return (
            factor * (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
        ).astype(x.dtype)

    x = (randn(32, 64).detach() + 4).to(BF16)
    assert lab.check(candidate, reference, x).verdict == verdict


def test_rounded_rotary_frequencies_count_where_they_move_the_outputs():
    reference, inputs = tiny.llama(layers=1)
    for layer in reference.model.layers:  # so that attention depends on the position
        layer.self_attn.q_proj.weight.data *= 4
    candidate = copy.deepcopy(reference).bfloat16()
    short = lab.check(candidate, reference, inputs, gradients=False)
    assert short
    assert "positions on" in short.summary()
    far = inputs | {"position_ids": 350 * torch.arange(24)[None]}
    result = lab.check(candidate, reference, far, gradients=False)
    assert (result.culprit, result.causes[0].name) == ("model.rotary_emb", "rounded_table")
    candidate.model.layers[0].mlp.act_fn = nn.GELU()
    assert (
        lab.check(candidate, reference, far, gradients=False).culprit == "model.layers.0.mlp.act_fn"
    )
