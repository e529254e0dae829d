"""An alarm stands only if the candidate went on from that tensor as the reference would."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

import lab
from benchmarks.architectures import ARCHITECTURES
from benchmarks.ports import tiny
from tests.engine.inputs import randn

BF16 = torch.bfloat16


class Halves(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        weights = dict(self.model.named_parameters())
        return torch.cat([functional_call(self.model, weights, (half,)) for half in x.chunk(2)])


@pytest.mark.parametrize("culprit", [None, "model.1.linear2"])
def test_micro_batches_are_judged_as_the_whole_batch(culprit):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(2)]
    reference = nn.Sequential(*layers, nn.Linear(32, 8))
    candidate = Halves(copy.deepcopy(reference))
    if culprit:
        candidate.get_submodule(culprit).weight.data *= 1.02
    result = lab.check(candidate, reference, randn(4, 64, 32))
    assert (bool(result), result.culprit) == (culprit is None, culprit), result


@pytest.mark.parametrize(("back", "verdict"), [(2, "rounding"), (2.4, "mismatch")])
def test_a_scale_may_move_from_the_queries_to_the_keys(back, verdict):
    reference, inputs = tiny.llama(layers=1)
    candidate = copy.deepcopy(reference)
    attention = candidate.model.layers[0].self_attn
    attention.q_proj.weight.data *= 2
    attention.k_proj.weight.data /= back
    result = lab.check(
        lambda input_ids: candidate(input_ids).logits, reference, inputs, gradients=False
    )
    assert result.verdict == verdict, result


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


class LoopedExperts(nn.Module):
    def __init__(self, experts, slope):
        super().__init__()
        self.gate_up_proj, self.down_proj, self.slope = (
            experts.gate_up_proj,
            experts.down_proj,
            slope,
        )

    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(
            zip(self.gate_up_proj, self.down_proj, strict=True)
        ):
            rows, slots = (chosen == expert).nonzero().T
            gate, up = F.linear(x[rows], gate_up).chunk(2, -1)
            result = F.linear(Scaling.apply(F.silu(gate) * up, self.slope), down)
            total = total.index_add(0, rows, (result * weights[rows, slots, None]).to(x.dtype))
        return total


@pytest.mark.parametrize("slope", [1.0, 1.3])
def test_experts_in_a_loop_pass_unless_their_backward_pass_is_wrong(slope):
    (reference, _), (candidate, inputs) = map(ARCHITECTURES["mixtral"].build, (torch.float32, BF16))
    block = candidate.model.layers[1].mlp
    block.experts = LoopedExperts(block.experts, slope)
    result = lab.check(candidate, reference, inputs)
    assert bool(result) == (slope == 1), result
    assert result or result.culprit.startswith("model.layers.1.mlp")
