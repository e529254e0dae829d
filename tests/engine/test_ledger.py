"""A pass is earned. Each allowance has a right case that needs it, and a bug that it refuses."""

import copy
import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import lab
from lab.results.ledger import ALLOWANCES
from tests.engine.inputs import randn, stack, statuses
from tests.engine.test_attributes import other_state  # noqa: F401
from tests.engine.test_starting_state import rounded_start  # noqa: F401
from tests.files.test_diff_folders import skipped_file  # noqa: F401
from tests.onnx_files.allowances import harmless_clamp, opaque_kernel, outputs_only  # noqa: F401
from tests.weights import quantisers

BF16 = torch.bfloat16


class Head(nn.Module):
    def __init__(self, positions=slice(None)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out, self.positions = nn.Embedding(20, 32), nn.Linear(32, 20), positions

    def forward(self, ids):
        return self.out(self.embed(ids).cumsum(1)[:, self.positions])


def optional_output(bug):
    ids = torch.arange(16).view(2, 8)
    return lab.check(Head([-2] if bug else [-1]), Head(), ids)


def no_backward(bug):
    return lab.check(
        lambda x: x.detach().numpy() * (2.001 if bug else 2), lambda x: x * 2, randn(64)
    )


def unused_weight(bug):
    norm = nn.LayerNorm(8)

    def candidate(x):
        return F.layer_norm(x, [8], norm.weight.detach() if bug else None, eps=norm.eps)

    return lab.check(candidate, norm, randn(16, 8))


def own_weight(bug):
    candidate = stack(8, 8)
    parametrizations.weight_norm(candidate[0])
    if bug:
        candidate[0].parametrizations.weight.original0.register_hook(torch.zeros_like)
    return lab.check(candidate, stack(8, 8), randn(16, 8))


class Scaled(nn.Module):
    """A branch behind a tiny layer scale."""

    def __init__(self, name, scale=1e-5):
        super().__init__()
        torch.manual_seed(0)
        self.add_module(name, nn.Linear(32, 32))
        self.name, self.scale, self.out = name, scale, nn.Linear(32, 32)

    def forward(self, x):
        return self.out(x + self.scale * self.get_submodule(self.name)(x))


def judged_together(bug):
    scale = 1e-5 if bug else 1.0
    candidate, reference = Scaled("renamed", scale), Scaled("branch", scale)
    if bug:
        candidate.renamed.weight.data = candidate.renamed.weight.data.T.contiguous()
    else:
        candidate.renamed.weight.data *= -4
        candidate.renamed.bias.data *= -4
        candidate.scale /= -4
    return lab.check(candidate.to(BF16), reference, randn(16, 32, dtype=BF16), gradients=False)


def end_of_dumps(bug):
    model, x = stack(32, 32, 32), randn(16, 32)
    return lab.check({"h": model[0](x).detach() * (1.001 if bug else 1)}, model, x)


def scratch_input(bug):
    def reference(x):
        return x.mul_(3 if bug else 1) * 2 / (3 if bug else 1)

    return lab.check(lambda x: x.mul_(2), reference, randn(64).detach())


def unsupported_way(bug):
    table = randn(8, 16).detach()

    def model(ids, attention_mask=None):
        if attention_mask is not None and not attention_mask[:, 0].all():
            raise ValueError("no padding on the left")
        return table[ids] + (table[ids].mean(1, keepdim=True) if bug else 0)

    return lab.check_consistency(model, [1, 2, 3, 4], ways="padding")


def no_weight(bug):
    weights = {"weight": randn(8, 8).detach()}
    return lab.check_weights(weights, weights | {"bias" if bug else "inv_freq": torch.ones(8)})


def calibrated(bug):
    weight = quantisers.source(blocks=1)["model.layers.0.mlp.up_proj.weight"]
    grid = quantisers.quantise(weight, 4, quantisers.correlated_activations(64))
    return lab.check_weights(quantisers.as_gptq(*grid), {"weight": weight * (1.2 if bug else 1)})


def padded_vocabulary(bug):
    table = randn(40, 16).detach()
    table[32 + bug :] = 0
    return lab.check_weights({"wte.weight": table[:32]}, {"wte.weight": table})


def rounded_reference(bug):
    weights = {name: randn(16, 16, seed=seed).detach() for seed, name in enumerate("ab")}
    rounded = {name: weight.to(BF16) for name, weight in weights.items()}
    scaled = {name: 1.001 * weight.float() for name, weight in rounded.items()}
    return lab.check_weights(scaled if bug else weights, rounded)


def reference_error(bug):
    """torch's CPU kernel sums a layer norm's weight gradient in 16 bits."""

    def norm(x, weight):
        return F.layer_norm(x, [16], weight)

    def candidate(x, weight):
        return norm(x, weight + (0.3 if bug else 0) * (weight - weight.detach()))

    return lab.check(candidate, norm, (randn(512, 16, dtype=BF16), randn(16, seed=1, dtype=BF16)))


def stray_element(bug):
    reference, x = stack(64, 64, 64), randn(64, 64, dtype=BF16).detach()
    candidate, spike = copy.deepcopy(reference).to(BF16), torch.zeros(64, 64, dtype=BF16)
    spike[3, 5] = 0.2 if bug else 0.027
    candidate[0].register_forward_hook(lambda module, args, y: y + spike)
    return lab.check(candidate, reference, x, gradients=False)


def stored_logprobs(bug):
    model, ids = Head(), torch.arange(20)[None]
    logits = model(ids)[:, :-1].detach() * (1.02 if bug else 1)
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])
    return lab.check_logprobs(logprobs.to(BF16), model, ids)


def amplified(bug):
    reference = stack(*[32] * 25)
    for layer in reference[::2]:
        layer.weight.data *= 8
    candidate = copy.deepcopy(reference).to(BF16)
    if bug:
        candidate[20].weight.data *= 1.05
    return lab.check(candidate, reference, randn(16, 32, dtype=BF16), gradients=False)


@pytest.mark.parametrize("allowance", ALLOWANCES)
def test_an_allowance_is_recorded_when_used_and_excuses_no_bug(allowance):
    right = globals()[allowance](bug=False)
    assert right, right
    assert allowance in {entry.allowance for entry in right.ledger}
    assert not globals()[allowance](bug=True)


def writes_cache(x, cache):
    cache[3] = x
    return x * 2


def adds_in_place(x, residual):
    return F.rms_norm(residual.add_(x), [8])


@pytest.mark.parametrize(
    ("candidate", "reference", "name"),
    [
        (lambda x, cache: x * 2, writes_cache, "new(cache)"),
        (lambda x, residual: F.rms_norm(residual + x, [8]), adds_in_place, "new(residual)"),
    ],
)
def test_a_write_that_the_candidate_never_makes_is_open_until_it_is_waived(
    candidate, reference, name
):
    inputs = randn(8).detach(), randn(4, 8, seed=1).detach()
    result = lab.check(candidate, reference, inputs)
    assert (result.verdict, statuses(result, "open")) == ("inconclusive", {name})
    assert result.causes[0].name == "missing_write"
    assert f'ignore=["{name}"]' in result.summary()
    assert statuses(lab.check(candidate, reference, inputs, ignore=["new(*)"]), "waived") == {name}
    assert lab.check(candidate, reference, inputs, ignore=name)


def test_a_write_that_is_returned_is_judged_as_that_output():
    assert lab.check(torch.relu, torch.relu_, randn(64).detach())


def test_statistics_that_only_the_reference_keeps_are_open():
    def candidate(x):
        return F.batch_norm(x, None, None, training=True)

    result = lab.check(candidate, nn.BatchNorm1d(8, affine=False), randn(16, 8))
    assert statuses(result, "open") == {"new(running_mean)", "new(running_var)"}


def test_a_fresh_norms_lost_gradient_is_found_behind_a_prefix():
    wrapped = nn.Sequential()
    wrapped.module = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
    reference = copy.deepcopy(wrapped.module)
    assert lab.check(wrapped, reference, randn(16, 8))
    wrapped.module[1].weight.register_hook(torch.zeros_like)
    assert lab.check(wrapped, reference, randn(16, 8)).culprit == "module.1"


def test_a_frozen_weight_is_open_until_it_is_waived():
    frozen, x = stack(8, 8), randn(4, 8)
    frozen[0].bias.requires_grad_(False)
    assert statuses(lab.check(frozen, stack(8, 8), x), "open") == {"grad(0.bias)"}
    assert lab.check(frozen, stack(8, 8), x, ignore=["grad(*.bias)"])


def test_a_weight_that_differs_where_the_inputs_do_not_reach_is_open():
    candidate = Head()
    candidate.embed.weight.data[19] = 0
    result = lab.check(candidate, Head(), torch.arange(16).view(2, 8), gradients=False)
    assert (result.verdict, statuses(result, "open")) == ("inconclusive", {"embed.weight"})


def test_the_model_goes_on_from_a_waived_layer_and_other_faults_still_count():
    candidate, reference, x = stack(16, 16, 16), stack(16, 16, 16), randn(8, 16)
    candidate[1] = nn.ReLU()
    result = lab.check(candidate, reference, x, ignore=["1"])
    assert (result.verdict, "1" in statuses(result, "waived")) == ("rounding", True)
    candidate[2].weight.data *= 1.01
    assert lab.check(candidate, reference, x, gradients=False, ignore=["1"]).culprit == "2"


def test_waiving_everything_earns_nothing_and_a_bad_pattern_is_named():
    assert lab.check(torch.sin, torch.cos, randn(8), ignore=["*"]).verdict == "inconclusive"
    assert (
        "grad(y)"
        in lab.check(torch.sin, torch.sin, randn(8), ignore="grad(y)").candidates[0].notes[0]
    )
    with pytest.raises(lab.LabError, match="ignore"):
        lab.check(torch.sin, torch.sin, randn(8), ignore=[3])


def test_every_report_has_the_open_entry(tmp_path):
    lab.check(lambda x, cache: x * 2, writes_cache, (torch.ones(8), torch.zeros(4, 8))).save(
        tmp_path / "a"
    )
    result = lab.load(tmp_path / "a")
    for report in (result.to_csv(), result.to_markdown().replace("\\", ""), result.to_html()):
        assert "new(cache)" in report


def test_a_waived_output_may_be_missing_or_wrong_and_sends_no_gradient_back():
    def reference(x):
        return {"y": x.sin(), "aux": x.cos()}

    for candidate in (lambda x: {"y": x.sin()}, lambda x: {"y": x.sin(), "aux": x.exp()}):
        assert not lab.check(candidate, reference, randn(16))
        result = lab.check(candidate, reference, randn(16), ignore=["output[aux]"])
        assert (result.verdict, statuses(result, "waived")) == ("rounding", {"output[aux]"})


def test_a_mean_of_means_is_blamed_on_the_loss_and_on_no_layer():
    model, labels = Head(), torch.arange(32).view(4, 8) % 20
    labels[0, 2:] = -100

    def reference(ids, labels):
        return F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())

    def candidate(ids, labels):
        halves = zip(ids.chunk(2), labels.chunk(2), strict=True)
        return sum(F.cross_entropy(model(x).flatten(0, 1), y.flatten()) for x, y in halves) / 2

    result = lab.check(candidate, reference, (torch.arange(32).view(4, 8) % 20, labels))
    assert (result.culprit, result.causes[0].name) == (None, "loss_normalisation")


def extends(x, cache, factor=1):
    cache["keys"] = torch.cat([cache["keys"], factor * x])
    cache["steps"].append(factor * x)
    return x.sin()


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (extends, "rounding"),
        (lambda x, cache: extends(x, cache, 2), "mismatch"),
        (lambda x, cache: x.sin(), "inconclusive"),
    ],
)
def test_a_cache_in_a_dict_or_a_list_is_judged(candidate, verdict):
    cache = {"keys": torch.ones(2, 8), "steps": []}
    assert lab.check(candidate, extends, (randn(1, 8).detach(), cache)).verdict == verdict
    assert (len(cache["keys"]), cache["steps"]) == (2, [])


@pytest.mark.filterwarnings("ignore")
def test_a_graph_that_is_cut_in_any_way_leaves_the_gradients_open():
    assert statuses(lab.check(lambda x: torch.tensor(x.sin()), torch.sin, randn(8)), "open") == {
        "grad(*)"
    }


def test_a_weight_that_only_the_candidate_has_is_open_if_it_is_frozen_or_out_of_sight():
    candidate, x = stack(8, 8), randn(4, 8)
    parametrizations.weight_norm(candidate[0]).parametrizations.weight.original0.requires_grad_(
        False
    )
    assert lab.check(candidate, stack(8, 8), x).verdict == "inconclusive"
    port = weakref.ref(candidate := stack(8, 8))
    assert lab.check(lambda x: port()(x), stack(8, 8), x)
    candidate[0].weight.register_hook(lambda gradient: 2 * gradient)
    assert lab.check(lambda x: port()(x), stack(8, 8), x).verdict == "inconclusive"


@pytest.mark.parametrize(("rate", "verdict"), [(1e-3, "rounding"), (-1e-3, "mismatch")])
def test_a_master_weight_is_held_to_fp32_beside_a_bf16_result(rate, verdict):
    def step(gradient, weight, rate=1e-3):
        return weight.sub_(rate * gradient.float()).bfloat16()

    inputs = torch.linspace(-2, 2, 128).bfloat16(), torch.linspace(1, 3, 128)
    result = lab.check(lambda gradient, weight: step(gradient, weight, rate), step, inputs)
    assert result.verdict == verdict
    assert verdict == "rounding" or "fp32 rounding" in result.answer


@pytest.mark.parametrize(
    ("exp", "verdict"),
    [
        (lambda b: b.neg().exp().reciprocal(), "rounding"),
        (lambda b: 1.002 * b.exp(), "mismatch"),
        (lambda b: b.bfloat16().exp().float(), "mismatch"),
    ],
)
def test_a_result_is_not_excused_by_the_dtype_of_an_input_that_it_never_read(exp, verdict):
    inputs = torch.linspace(-2, 2, 128).bfloat16(), torch.linspace(1, 3, 128)
    result = lab.check(lambda a, b: (2 * a, exp(b)), lambda a, b: (2 * a, b.exp()), inputs)
    assert result.verdict == verdict


@pytest.mark.parametrize("call", ["[port(c) for c in x.split(4)]", "list(map(helper, x.split(4)))"])
def test_a_global_module_is_found_inside_a_comprehension_or_a_helper(call):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    scope = {"torch": torch, "port": copy.deepcopy(reference)}
    exec(f"helper = lambda c: port(c)\ncandidate = lambda x: torch.cat({call})", scope)
    result = lab.check(scope["candidate"], reference, torch.randn(8, 16))
    assert result.verdict == "mismatch"
    assert "grad(0.weight)" in [tensor.name for tensor in result.candidates[0].tensors]
    assert scope["port"][1].num_batches_tracked == 0


def test_an_output_that_the_candidate_lacks_is_named():
    result = lab.check(lambda x: 2 * x, lambda x: (2 * x, x.exp()), torch.linspace(1, 3, 8))
    assert result.verdict == "mismatch"
    assert "only the reference returns output[1]" in result.answer


def test_a_lone_tensor_pairs_with_the_output_of_its_width_and_not_with_a_loss_before_it():
    output = dataclasses.make_dataclass("Output", ["loss", "logits"])

    def reference(x):
        return output(x.sin().mean(), x.sin())

    assert lab.check(torch.sin, reference, randn(4, 32))
    assert lab.check(torch.cos, reference, randn(4, 32)).verdict == "mismatch"


class Remembering(nn.Module):
    def __init__(self, kept=4, is_early=False):
        super().__init__()
        self.layers, self._kept, self._is_early = stack(32, 32, 32), kept, is_early

    def forward(self, x):
        keys = self.layers[0](x)
        rotated = keys + keys.roll(1, -1)
        return self.layers[1](rotated), keys if self._is_early else rotated[: self._kept]


def test_an_output_of_another_shape_does_not_hide_the_faulty_layer():
    candidate, x = Remembering(kept=2), randn(4, 32)
    assert lab.check(candidate, Remembering(), x).culprit is None
    candidate.layers[1].register_forward_hook(lambda module, x, y: 1.1 * y)
    assert lab.check(candidate, Remembering(), x).culprit == "layers.1"


def test_a_right_layer_is_not_blamed_when_its_result_is_returned_in_the_place_of_another():
    result = lab.check(Remembering(is_early=True), Remembering(), randn(4, 32), gradients=False)
    assert (result.verdict, result.culprit) == ("mismatch", None)


class Pair(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.first, _, self.second, _ = stack(8, 8, 8)
        both = map(torch.cat, zip(self.first.parameters(), self.second.parameters(), strict=True))
        self.fused = nn.Linear(8, 16) if is_fused else None
        if is_fused:
            self.fused.weight, self.fused.bias = map(nn.Parameter, both)

    def forward(self, x):
        a, b = self.fused(x).chunk(2, -1) if self.fused else (self.first(x), self.second(x))
        return a * b


def test_gradients_are_taken_from_the_fused_weight_and_not_from_the_unread_copies():
    candidate = Pair(is_fused=True)
    assert lab.check(candidate, Pair(is_fused=False), randn(4, 8))
    candidate.fused.weight.register_hook(lambda gradient: 1.1 * gradient)
    assert lab.check(candidate, Pair(is_fused=False), randn(4, 8)).verdict == "mismatch"
