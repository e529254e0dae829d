"""A mismatch in torch code leads to the line at which the candidate first departs."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from tests.engine.inputs import randn


def marked(code):
    """The number of the line that ends in `# here`."""
    lines, first = inspect.getsourcelines(code)
    return first + next(i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))


def reference(q, k, v):
    scores = q @ k.mT / 4
    weights = (scores + torch.full((8, 8), -1e9).triu(1)).softmax(-1)
    return (weights @ v).tanh()


def after_another_spelling(q, k, v):
    scores = (k / 2) @ (q / 2).mT
    scores = scores.mT.masked_fill(torch.ones(8, 8).triu(1).bool(), -1e9)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    weights = weights / weights.sum(-1, keepdim=True)
    mixed = weights @ k  # here
    return mixed.tanh()


def in_a_table(q, k, v):
    mask = torch.full((8, 8), -1e9)
    mask = mask.triu(2)  # here
    scores = q @ k.mT / 4
    return ((scores + mask).softmax(-1) @ v).tanh()


def in_place(q, k, v):
    scores = q @ k.mT
    scores /= 4
    scores[:, 3] *= 2  # here
    scores += torch.full((8, 8), -1e9).triu(1)
    return (scores.softmax(-1) @ v).tanh()


def missing_a_step(q, k, v):
    scores = q @ k.mT  # here
    weights = (scores + torch.full((8, 8), -1e9).triu(1)).softmax(-1)
    return (weights @ v).tanh()


def in_a_cast(q, k, v):
    scores = q @ k.mT / 4
    scores = scores.half().float()  # here
    weights = (scores + torch.full((8, 8), -1e9).triu(1)).softmax(-1)
    return (weights @ v).tanh()


QKV = tuple(randn(2, 8, 16, seed=seed).detach() for seed in range(3))


@pytest.mark.parametrize(
    "candidate", [after_another_spelling, in_a_table, in_place, missing_a_step, in_a_cast]
)
def test_the_line_of_a_functions_fault_is_found(candidate):
    assert lab.check(candidate, reference, QKV).source.line == marked(candidate)


def test_a_kernel_of_the_reference_is_taken_apart():
    def candidate(x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return centred / (variance + 1e-5)  # here

    result = lab.check(candidate, lambda x: F.layer_norm(x, (16,)), QKV[0].bfloat16())
    assert result.source.line == marked(candidate)


def test_the_line_of_a_wrong_backward_pass_is_found():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            slope = ctx.saved_tensors[0].tanh()  # here
            return gradient * slope

    assert lab.check(Sine.apply, torch.sin, randn(32)).source.line == marked(Sine)


def test_a_step_that_the_reference_takes_for_another_result_is_not_blamed():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            return x.sin() * gain

        @staticmethod
        def backward(ctx, gradient):
            x, gain = ctx.saved_tensors
            sine = x.sin()
            slope = 1 - sine  # here
            return gradient * gain * slope, gradient * sine

    result = lab.check(Scaled.apply, lambda x, gain: x.sin() * gain, (randn(32), randn(32, seed=1)))
    assert result.source.line == marked(Scaled)


def grouped_attention(q, k, v):
    q = (q / 4).view(2, 8, 4, 4).transpose(1, 2)
    k, v = (t[..., :8].view(2, 8, 2, 4).transpose(1, 2) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0, enable_gqa=True)


def not_causal(q, k, v):
    q = q.view(2, 8, 4, 4).transpose(1, 2)
    k, v = (t[..., :8].view(2, 8, 2, 4).transpose(1, 2) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=0.25, enable_gqa=True)  # here


def values_tiled(q, k, v):
    q = q.view(2, 8, 4, 4).transpose(1, 2)
    k, v = (t[..., :8].view(2, 8, 2, 4).transpose(1, 2) for t in (k, v))
    k = k.repeat_interleave(2, 1)
    v = v.repeat(1, 2, 1, 1)  # here
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)


@pytest.mark.parametrize(
    ("candidate", "cause"), [(not_causal, "causal_mask"), (values_tiled, "head_order")]
)
def test_an_operand_is_blamed_only_if_the_op_is_right_in_itself(candidate, cause):
    result = lab.check(candidate, grouped_attention, QKV)
    assert (result.source.line, result.causes[0].name) == (marked(candidate), cause)


class Dense(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        return x.tanh() * self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first_gain, self.second_gain, self.act = Gain(), Gain(), nn.Softsign()
        self.first, self.second = Dense(16, 16), Dense(16, 16)

    def forward(self, x):
        x = x + self.first(self.first_gain(x))
        heads = self.act(self.second_gain(x).view(2, 8, 2, 8).transpose(1, 2))
        return self.second(heads.transpose(1, 2).flatten(2))


class WrongInstance(Block):
    def forward(self, x):
        x = x + self.first(self.first_gain(x))
        heads = self.act(self.first_gain(x).view(2, 8, 2, 8).transpose(1, 2))  # here
        return self.second(heads.transpose(1, 2).flatten(2))


class WrongTensor(Block):
    def forward(self, x):
        x = x + self.first(self.first_gain(x))
        self.act(self.second_gain(x).view(2, 8, 2, 8).transpose(1, 2))
        return self.second(x)  # here


class WrongAxes(Block):
    def forward(self, x):
        x = x + self.first(self.first_gain(x))
        heads = self.act(self.second_gain(x).view(2, 8, 2, 8).transpose(1, 2))
        joined = heads.permute(0, 2, 3, 1).flatten(2)  # here
        return self.second(joined)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(WrongInstance, "parameter"), (WrongTensor, "wrong_tensor"), (WrongAxes, "channel_order")],
)
def test_a_layer_that_is_right_in_its_other_calls_is_not_blamed(kind, cause):
    result = lab.check(kind(), Block(), QKV[0], gradients=False)
    assert (result.source.line, result.causes[0].name) == (marked(kind), cause)


def test_a_step_that_is_missing_from_a_layers_argument_is_placed_at_the_call():
    class Normed(Block):
        def forward(self, x):
            x = x + self.first(self.first_gain(x))
            return self.second(self.act(x))

    class Unnormed(Block):
        def forward(self, x):
            x = x + self.first(self.first_gain(x))
            return self.second(x)  # here

    assert lab.check(Unnormed(), Normed(), QKV[0], gradients=False).source.line == marked(Unnormed)


class Heads(nn.Module):
    def __init__(self, is_wrong=False):
        super().__init__()
        self.dense, self.axes = nn.Linear(16, 16), (1, 3) if is_wrong else (1, 2)

    def forward(self, x):
        heads = self.dense(x).tanh().view(2, 4, 4, 8).cumsum(1)
        heads = heads.transpose(*self.axes).contiguous()  # here
        return heads.view(2, 8, 16).softmax(-1)


@pytest.fixture(scope="module")
def in_a_module():
    def model(is_wrong):
        torch.manual_seed(0)
        return nn.Sequential(Heads(), Heads(is_wrong), nn.Linear(16, 4))

    return lab.check(model(True), model(False), QKV[0], gradients=False)


def test_a_wrong_order_of_axes_is_found_in_the_culprit(in_a_module):
    source = in_a_module.source
    assert (in_a_module.culprit, source.line) == ("1", marked(Heads))
    assert source.text.startswith("heads = heads.transpose")
    assert not Path(source.file).is_absolute()
    assert Path(source.file).name == Path(__file__).name


def test_the_line_is_in_every_report_and_survives_saving(in_a_module, tmp_path):
    in_a_module.save(tmp_path / "run.lab")
    result = lab.load(tmp_path / "run.lab")
    assert result.source == in_a_module.source
    for report in (result.summary(), result.to_markdown(), result._repr_html_()):
        assert str(result.source) in report


def test_the_ops_agree_up_to_the_one_that_departs(in_a_module):
    rows = in_a_module.exhibit("ops").rows
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("agrees", "tanh", "tanh"),
        ("agrees", "cumsum", "cumsum"),
        ("✗ departs", "transpose", ""),
        ("differs", "_softmax", "_softmax"),
    ]


def test_there_is_no_line_for_a_pass_or_for_torchs_own_code():
    assert lab.check(reference, reference, QKV).source is None
    result = lab.check(nn.Tanh(), nn.Sigmoid(), QKV[0])
    assert (result.verdict, result.source) == ("mismatch", None)


def test_no_line_is_guessed_in_a_loop_over_tiles_where_right_code_departs_too():
    def tiled(scores):
        top, total = torch.full_like(scores[:, :1], -99), torch.zeros_like(scores[:, :1])
        for tile in scores.split(8, 1):
            top = torch.maximum(top, tile.amax(1, True))
            total = total + (tile - top).exp().sum(1, True)  # the old total is not rescaled
        return (scores - top).exp() / total

    result = lab.check(tiled, lambda scores: scores.softmax(1), randn(16, 32))
    assert (result.verdict, result.source) == ("mismatch", None)
