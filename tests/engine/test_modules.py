"""Modules as people really hold them: wrapped, checkpointed, stateful, quantised and shared."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lab
from lab.arithmetic.internals import TorchDispatchMode, dispatch_modes
from tests.engine.inputs import randn


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))


def judged(result):
    return {tensor.name for tensor in result.candidates[0].tensors}


def call(module, x):
    return module(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: lambda x: m(x),
        lambda m: m.forward,
        lambda m: functools.partial(call, m),
        lambda m: torch.enable_grad()(lambda x: m(x)),
        lambda m: torch.enable_grad()(m),
        lambda m: lambda x, m=m: m(x),
        lambda m: (lambda zoo: lambda x: zoo["used"](x))({"other": mlp(), "used": m}),
        lambda m: (lambda pipe: lambda x: pipe.parts[0](x))(SimpleNamespace(parts=[m])),
    ],
)
def test_a_module_behind_a_function_is_judged_and_left_alone(wrap):
    reference, candidate = mlp(), mlp()
    result = lab.check(wrap(candidate), wrap(reference), (randn(16, 8),))
    assert result.verdict == "rounding"
    assert {"grad(0.weight)", "new(1.running_var)"} <= judged(result)
    assert candidate[1].num_batches_tracked == reference[1].num_batches_tracked == 0
    candidate[3].weight.register_hook(lambda gradient: 2 * gradient)
    assert lab.check(wrap(candidate), reference, (randn(16, 8),)).culprit == "3"


def test_a_module_that_a_function_only_reads_is_not_held_against_it():
    norm = nn.BatchNorm1d(8)

    def candidate(x):
        return F.batch_norm(x, None, None, training=True, eps=norm.eps)

    result = lab.check(candidate, norm, (randn(16, 8),), ignore=["new(running_*)"])
    assert (result.verdict, judged(result)) == ("rounding", {"output", "grad(input)"})
    assert {e.name for e in result.ledger if e.status == "exempt"} == {
        "grad(weight)",
        "grad(bias)",
        "new(num_batches_tracked)",
    }


def test_a_module_among_the_inputs_is_judged_and_left_alone():
    module = mlp()
    assert "grad(0.weight)" in judged(lab.check(call, call, (module, randn(16, 8))))
    assert module[1].num_batches_tracked == 0


def test_a_parameter_that_the_reference_also_holds_loose_raises_no_alarm():
    layer = nn.Linear(8, 8)
    weight = layer.weight
    result = lab.check(lambda x: layer(x) @ layer.weight, lambda x: layer(x) @ weight, randn(4, 8))
    assert (result.verdict, judged(result)) == ("rounding", {"output", "grad(x)", "grad(bias)"})


def test_autocast_reaches_the_candidate_and_its_culprit_but_not_the_reference():
    module, x = mlp().eval(), randn(16, 8)
    mixed = torch.autocast("cpu", torch.bfloat16)(lambda x: module(x))
    assert lab.check(mixed, module, (x,), "bf16").verdict == "rounding"
    with torch.autocast("cpu", torch.bfloat16):
        around = lab.check(module, module, (x,))
    for result in (around, lab.check(mixed, module, (x,))):
        assert (result.culprit, result.causes[0].name) == ("0", "coarser_arithmetic")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_works_on_either_side_and_leaves_no_gradients(reentrant):
    module = mlp().eval()
    module[0].weight.grad = before = torch.ones(8, 8)

    def recomputing(x):
        return checkpoint(module, x, use_reentrant=reentrant)

    for pair in ((recomputing, module), (module, recomputing)):
        result = lab.check(*pair, (randn(16, 8),))
        assert result.verdict == "rounding"
        assert "grad(0.weight)" in judged(result)
    assert module[0].weight.grad is before
    assert before.eq(1).all()
    assert module[3].weight.grad is None


class Decoder(nn.Module):
    def __init__(self, step=0):
        super().__init__()
        self.step, self.cache, self.table = step, [], None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(x.shape[-1]).cos().to(x.dtype)
        self.step += 1
        self.cache.append(x)
        return torch.cat(self.cache) * self.table * (1 + self.step / 10)


def test_counters_and_caches_start_every_run_as_they_were():
    candidate, reference = Decoder(), Decoder()
    assert lab.check(candidate, reference, (randn(4, 8),)).verdict == "rounding"
    assert lab.check(Decoder(step=3), reference, (randn(4, 8),)).verdict == "mismatch"
    for module in (candidate, reference):
        assert (module.step, module.cache, module.table) == (0, [], None)


@pytest.mark.parametrize("size", [1e-4, 1.0])
def test_a_reference_that_does_not_repeat_is_refused(size):
    generator = torch.Generator().manual_seed(1)

    def reference(x):
        return x + size * torch.randn(x.shape, generator=generator)

    with pytest.raises(lab.LabError, match="each time that it runs"):
        lab.check(torch.clone, reference, (randn(256),))


def test_a_lazy_module_is_refused_until_it_has_run():
    module = nn.LazyLinear(4)
    with pytest.raises(lab.LabError, match="weight has no values yet"):
        lab.check(module, module, (randn(2, 8),))


def test_threads_can_share_a_module():
    module = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3))
    weight, generator = module[0].weight, torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: lab.check(module, module, (randn(8, 8),)), range(6)))
    assert all(result.to_dict() == results[0].to_dict() for result in results)
    assert module[0].weight is weight
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_model_passes_whether_or_not_int8_is_declared():
    reference, x = mlp().eval(), randn(32, 8).detach()
    candidate = torch.ao.quantization.quantize_dynamic(reference, {nn.Linear})
    assert lab.check(candidate, reference, (x,), "int8")
    assert {"output", "0", "3"} <= judged(undeclared := lab.check(candidate, reference, (x,)))
    assert undeclared


def test_a_sparse_gradient_is_judged():
    table = nn.Embedding(20, 8, sparse=True)
    result = lab.check(copy.deepcopy(table), table, (torch.arange(30) % 20,))
    assert (result.verdict, judged(result)) == ("rounding", {"output", "grad(weight)"})


@pytest.mark.parametrize(
    ("change", "culprit", "words"),
    [
        (lambda m: m[1].eval(), "1", "it has training=False, and the reference training=True"),
        (lambda m: m.add_module("2", nn.SiLU()), "2", "it is SiLU, where the reference has GELU"),
        (lambda m: m.add_module("2", nn.GELU("tanh")), "2", "approximate='tanh'"),
    ],
)
def test_the_culprits_wrong_setting_is_named(change, culprit, words):
    candidate, reference = mlp(), mlp()
    change(candidate)
    result = lab.check(candidate, reference, (randn(16, 8),))
    assert result.culprit == culprit
    assert words in str(result.causes[0])
    assert repr(reference) == repr(mlp())
    assert reference[1].training


def test_a_module_built_in_inference_mode_is_judged_and_left_as_it_was():
    with torch.inference_mode():
        module = mlp()
    weight = module[0].weight
    result = lab.check(module, module, (randn(16, 8),))
    assert (result.verdict, "grad(0.weight)" in judged(result)) == ("rounding", True)
    assert module[0].weight is weight


@pytest.mark.parametrize(("rate", "verdict"), [(0.3, "rounding"), (0.5, "mismatch")])
def test_dropout_agrees_though_something_else_draws_in_between(rate, verdict):
    """As another thread would."""
    others = count(1)

    def reference(x):
        torch.rand(next(others))
        return F.dropout(x, 0.3)

    def candidate(x):
        return x * torch.empty_like(x).bernoulli_(1 - rate) / 0.7

    assert lab.check(candidate, reference, (randn(16, 8),)).verdict == verdict


@pytest.mark.parametrize("pushes", [1, 2, 5, 9, 14])
def test_an_interrupt_just_after_a_mode_is_pushed_leaves_none_behind(pushes, monkeypatch):
    enter, turns = TorchDispatchMode.__enter__, count(1)

    def interrupted(mode):
        enter(mode)
        if next(turns) == pushes:
            raise KeyboardInterrupt
        return mode

    monkeypatch.setattr(TorchDispatchMode, "__enter__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lab.check(mlp().bfloat16(), mlp(), (randn(16, 8, dtype=torch.bfloat16),))
    assert not dispatch_modes()


def test_a_kernel_that_wants_contiguous_memory_is_replayed_layer_by_layer():
    class Block(nn.Sequential):
        def forward(self, x):
            return super().forward(x.transpose(1, 2))

    torch.manual_seed(0)
    reference = Block(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv1d(8, 8, 1))
    candidate = copy.deepcopy(reference)
    candidate[2].weight.data *= 1.01
    assert lab.check(candidate, reference, (randn(2, 16, 8),)).culprit == "2"


def test_a_setting_of_the_module_that_holds_the_culprit_is_named():
    reference = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    candidate = copy.deepcopy(reference)
    candidate.norm_first = True
    result = lab.check(candidate, reference, (randn(2, 6, 16),))
    assert result.causes[0].name == "setting"
    assert "norm_first" in result.causes[0].text


def test_a_mask_need_fit_only_the_layers_of_a_model_that_pools_its_positions():
    reference, x = nn.Sequential(nn.Linear(16, 16), nn.Flatten(), nn.Linear(96, 3)), randn(2, 6, 16)
    assert lab.check(copy.deepcopy(reference), reference, x, mask=torch.ones(2, 6))
