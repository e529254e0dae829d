"""Work on a copy leaves the user's model as it was, whatever hooks or closures it has."""

import copy
from functools import partial

import accelerate
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import lab
from benchmarks.architectures import with_fault
from benchmarks.ports import tiny
from lab.frontends.pytorch.copies import copy_module

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
LAYER = "model.layers.0.mlp.up_proj"


def held(module):
    """All that could show a change: each tensor and attribute, and the values."""
    tensors = module.state_dict(keep_vars=True).values()
    facts = [(id(t), t.dtype, t.requires_grad, t.grad, t.is_meta or t.tolist()) for t in tensors]
    return facts, [(part.training, sorted(vars(part))) for part in module.modules()]


def by_closure(module):
    inner = module.forward
    module.forward = lambda x: inner(x)


def by_default(module):
    module.forward = lambda x, *, last=module[1]: last(module[0](x))


def by_decorator(module):
    module.forward = torch.enable_grad()(module.forward)


def by_partial(module):
    module.forward = partial(lambda inner, x: inner(x), lambda x: nn.Sequential.forward(module, x))


def by_global(module):
    module.forward = eval("lambda x: inner(x)", {"inner": module.forward})


def by_hook(module):
    module[0].register_forward_hook(lambda _, __, output: module[1](output))


def by_accelerate(module):
    accelerate.dispatch_model(module, {"": "cpu"}, force_hooks=True)


def by_offloading(module):
    accelerate.cpu_offload(module, execution_device="cpu")


@pytest.mark.parametrize(
    "tie", [by_closure, by_default, by_decorator, by_partial, by_global, by_hook, by_accelerate]
)
def test_a_copy_does_not_reach_back_to_its_original(tie):
    tie(module := nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    before, copied = held(module), copy_module(module).to(torch.float64)
    copied(X.double()).square().sum().backward()
    assert held(module) == before
    assert copied[0].weight.grad is not None
    torch.testing.assert_close(copied(X.double()).float(), module(X))


@pytest.fixture(scope="module")
def plain():
    model, inputs = tiny.llama(layers=1)
    return model, inputs["input_ids"][:1, :8]


@pytest.fixture(scope="module", params=["hooks", "cpu", "disk"])
def spread(request, plain, tmp_path_factory):
    model, folder = copy.deepcopy(plain[0]), tmp_path_factory.mktemp("spread")
    if request.param == "hooks":
        return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    if request.param == "cpu":
        return accelerate.cpu_offload(model, execution_device="cpu")
    model.save_pretrained(folder)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "lm_head"), "disk")
    places |= {"model.layers": "cpu", "model.rotary_emb": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=folder)


@pytest.fixture
def untouched(spread):
    before = held(spread)
    yield spread
    assert held(spread) == before


@pytest.mark.parametrize("disperse", [by_accelerate, by_offloading])
def test_a_spread_model_trains_as_the_plain_one_does(disperse):
    disperse(module := copy.deepcopy(source := nn.Sequential(nn.Linear(4, 4))))
    before = held(module)
    results = (lab.train(each, nn.MSELoss(), [(X, X)] * 2, "bf16") for each in (source, module))
    expected, found = (result.candidates[0].figures for result in results)
    assert found == pytest.approx(expected, nan_ok=True)
    assert held(module) == before


def test_a_copy_of_a_spread_model_keeps_its_ties_and_shares_no_weight(plain, untouched):
    copied = copy_module(untouched)
    assert copied.lm_head.weight is copied.model.embed_tokens.weight
    torch.testing.assert_close(copied.state_dict(), plain[0].state_dict(), rtol=0, atol=0)
    copied.requires_grad_(False).lm_head.weight.zero_()
    assert lab.check_weights(untouched, plain[0]).verdict == "rounding"


def test_a_spread_model_is_audited_planned_and_checked_with_gradients(plain, untouched):
    model, ids = plain
    assert lab.check_weights(with_fault(model, LAYER, "weight"), untouched).verdict == "mismatch"
    assert lab.plan(untouched, [ids, ids.flip(1)], "bf16", snr=20).verdict == "rounding"
    assert lab.check(untouched, model, ids).verdict == "rounding"


def test_offloaded_weights_that_do_not_fit_are_refused_as_such(monkeypatch):
    module = accelerate.cpu_offload(nn.Linear(512, 512), execution_device="cpu")
    monkeypatch.setenv("LAB_MAX_MEMORY_BYTES", str(2**20))
    with pytest.raises(lab.LabError, match="offloaded"):
        lab.plan(module, [torch.ones(1, 512)] * 3)


def test_a_weight_format_is_refused_and_not_skipped_for_offloaded_weights():
    by_offloading(module := nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(lab.LabError, match="offloaded"), lab.emulate("int4"):
        module(X)
