"""Steps on two real gloo ranks, and on ranks and micro-batches simulated in this process."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lab
from benchmarks.ranks.model import batch, reference
from benchmarks.ranks.scenarios import FAULTS, record_all
from lab.cli.commands import app
from lab.frontends.parallel.splits import Part, groupings, likest, splits
from lab.requests import Parallel

RIGHT_RUNS = [
    ("ddp_accumulated", "bf16"),
    ("fsdp_accumulated_clipped", "fp32"),
    ("sequence_parallel", "bf16"),
]
FAULTY_RUNS = [
    ("one_rank_scaled", "bf16"),
    ("sequence_parallel_norm_unreduced", "bf16"),
    ("no_forward_reduce", "fp32"),
]
X, Y = torch.randn(2, 64, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    record_all(folder, RIGHT_RUNS + FAULTY_RUNS, blocks=1)
    return folder


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


def check(folder, inputs=(X, Y), **options):
    model = small()
    return lab.check(folder, lambda x, y: F.mse_loss(model(x), y), inputs, **options)


def accumulate(model, folder, parts, inputs=(X, Y), after=lambda: None):
    dtype = model[0].weight.dtype
    with lab.recording(model, folder):
        for x, y in zip(*(tensor.chunk(parts) for tensor in inputs), strict=True):
            (F.mse_loss(model(x.to(dtype)).float(), y) / parts).backward()
        after()


def open_entries(result):
    return [entry.name for entry in result.ledger if entry.status == "open"]


@pytest.mark.parametrize(("name", "dtype"), RIGHT_RUNS)
def test_a_right_step_passes_with_its_loss_and_every_gradient_judged(recordings, name, dtype):
    result = lab.check(recordings / f"{name}-{dtype}", reference(1), batch())
    assert result, result
    judged = {entry.name for entry in result.ledger if entry.status == "judged"}
    assert {
        "loss",
        "blocks.0.mlp.up",
        "grad(embed.weight)",
        "grad(blocks.0.mlp_norm.bias)",
    } <= judged


@pytest.mark.parametrize(("name", "dtype"), FAULTY_RUNS)
def test_a_fault_is_placed_and_named(recordings, name, dtype):
    result, fault = lab.check(recordings / f"{name}-{dtype}", reference(1), batch()), FAULTS[name]
    assert result.culprit.startswith(fault.place.format("blocks.0")), result
    assert result.causes[0].name == fault.cause
    if fault.factor:
        assert result.causes[0].estimate == pytest.approx(fault.factor, abs=0.005)
        assert (np.nanmax(result.exhibit("ranks").panels[""], 1) > 1).tolist() == [False, True]
        assert "on rank 1," in result.summary()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_missing_rank_is_an_open_entry(recordings, tmp_path, damage):
    folder = shutil.copytree(recordings / "fsdp_accumulated_clipped-fp32", tmp_path / "step")
    damage(folder / "step-rank-1.safetensors")
    result = lab.check(folder, reference(1), batch())
    assert result.verdict == "inconclusive"
    assert {"rank 1", "loss", "grad(head.weight)"} <= set(open_entries(result))


def test_a_missing_gradient_is_open_until_it_is_waived(tmp_path):
    model = small()
    accumulate(model, tmp_path, 1, after=lambda: setattr(model[2].bias, "grad", None))
    result = check(tmp_path)
    assert (result.verdict, open_entries(result)) == ("inconclusive", ["grad(2.bias)"])
    assert check(tmp_path, ignore=["grad(2.bias)"])


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.06, "mismatch")])
def test_gradients_added_up_in_bf16_get_a_budget_for_that(tmp_path, factor, verdict):
    model = small().bfloat16()
    accumulate(model, tmp_path, 64, after=lambda: model[2].weight.grad.mul_(factor))
    result = check(tmp_path)
    assert result.verdict == verdict, result
    assert result.culprit == (None if result else "2.weight")


def test_without_the_forward_pass_the_loss_and_gradients_are_still_judged(tmp_path):
    model = small()
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.mse_loss(model(X).float(), Y)
    with lab.recording(model, tmp_path):
        loss.backward()
    result = check(tmp_path)
    assert (result.verdict, result.candidates[0].arithmetic) == ("rounding", "bf16")
    assert [entry.name for entry in result.ledger if entry.status != "judged"] == ["activations"]


def test_without_the_backward_pass_the_gradients_are_open(tmp_path):
    model = small()
    with lab.recording(model, tmp_path):
        model(X)
    assert open_entries(check(tmp_path)) == ["gradients"]
    assert check(tmp_path, gradients=False)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("between", "verdict"),
    [
        (lambda model: None, "rounding"),
        (lambda model: nn.utils.clip_grad_norm_(model[2].parameters(), 0.01), "mismatch"),
        (lambda model: model.zero_grad(), "inconclusive"),
    ],
)
def test_each_gradient_is_taken_at_its_own_optimisers_step(tmp_path, between, verdict, fused):
    model, scaler = small(), torch.amp.GradScaler("cpu", enabled=verdict == "rounding")
    first, second = (torch.optim.SGD(model[i].parameters(), 0.1, fused=fused) for i in (0, 2))
    with lab.recording(model, tmp_path):
        scaler.scale(F.mse_loss(model(X), Y)).backward()
        scaler.step(first)
        between(model)
        scaler.step(second)
        model.zero_grad(set_to_none=False)
    assert check(tmp_path).verdict == verdict


def test_gradients_outlast_the_step_of_master_weights(tmp_path):
    model = small()
    optimiser = torch.optim.SGD([each.detach().clone() for each in model.parameters()], 0.1)
    accumulate(model, tmp_path, 1, after=lambda: (optimiser.step(), model.zero_grad(False)))
    assert check(tmp_path)


def test_recording_changes_no_gradient_and_leaves_no_hook(tmp_path):
    model, plain = small(), small()
    accumulate(model, tmp_path, 1)
    F.mse_loss(plain(X), Y).backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    hooks = model[0]._forward_hooks, model[0]._forward_pre_hooks, model[0].weight._backward_hooks
    assert not any(hooks)


def test_the_example_names_means_of_unequal_micro_batches():
    result = lab.run(Parallel(bug="mean_of_means", ranks=2, dtype="fp32"))
    assert (result.culprit, result.causes[0].name) == ("loss", "loss_normalisation")


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_sglangs_dumps_are_put_together_and_judged(tmp_path, factor):
    model = small()
    for rank, columns in enumerate((slice(16), slice(16, 32))):
        for step, tokens in enumerate((slice(63), slice(63, 64))):
            hidden = model[:2](X[tokens]).detach()[:, columns] * (factor if rank else 1)
            term = hidden @ model[2].weight.detach()[:, columns].T + model[2].bias.detach() / 2
            for index, (name, value) in enumerate({"act": hidden, "output": term}.items()):
                file = f"step={step}___rank={rank}___dump_index={2 * step + index}___name={name}.pt"
                torch.save({"value": value, "meta": {"rank": rank, "name": name}}, tmp_path / file)
    result = lab.check(tmp_path, model, X)
    assert (result.verdict, result.culprit) == (
        ("rounding", None) if factor == 1 else ("mismatch", "act")
    )
    assert "partial sums" in {row[0]: row[2] for row in result.exhibit("splits").rows}["output"]


@given(
    st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.sampled_from([0, 1, 2, "=", "+"])
)
@settings(max_examples=25)
def test_any_split_over_a_mesh_is_recovered_from_the_values(outer, inner, axis, how):
    whole = torch.randn(9, 10, 12, generator=torch.Generator().manual_seed(0)).double()

    def divided(tensor):
        terms = [tensor.roll(shift) for shift in range(1, inner)]
        known = {"=": [tensor] * inner, "+": [*terms, tensor - sum(terms)]}
        return known.get(how) or tensor.tensor_split(inner, how)

    values = [value for share in whole.tensor_split(outer, axis) for value in divided(share)]
    parts = [Part(rank, 0, value) for rank, value in enumerate(values)]
    options = [s for g in groupings(parts) for s in splits(parts, g, may_be_partial=True)]
    found = likest([option for option in options if option.shape.numel() == whole.numel()], whole)
    torch.testing.assert_close(found.value, whole)


def test_the_command_takes_a_recording_and_a_file_with_the_reference(tmp_path):
    model = small()
    accumulate(model, tmp_path / "step", 2, after=lambda: model[0].bias.grad.mul_(2))
    torch.save((small().state_dict(), X, Y), tmp_path / "start.pt")
    (tmp_path / "one.py").write_text(
        "import pathlib, torch\n"
        "weights, *inputs = torch.load(pathlib.Path(__file__).with_name('start.pt'))\n"
        "nn = torch.nn\n"
        "model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))\n"
        "model.load_state_dict(weights)\n"
        "reference = lambda x, y: nn.functional.mse_loss(model(x), y)\n"
    )
    arguments = ["parallel", str(tmp_path / "step"), str(tmp_path / "one.py"), "--json"]
    done = CliRunner().invoke(app, arguments)
    (outcome,) = json.loads(done.stdout)["candidates"]
    assert (done.exit_code, outcome["culprit"]) == (1, "0.bias")
    assert outcome["causes"][0]["estimate"] == pytest.approx(2)


def test_bad_input_is_refused_with_its_cause(tmp_path):
    accumulate(small(), tmp_path, 1)
    with pytest.raises(lab.LabError, match="must return the loss"):
        lab.check(tmp_path, small(), X)
    for options in ({"rank": 2, "ranks": 2}, {"max_norm": 0}):
        with pytest.raises(lab.LabError, match=next(iter(options))):
            lab.recording(small(), tmp_path, **options).__enter__()


def test_a_compiled_model_is_the_reason_that_its_layers_are_not_judged(tmp_path):
    model, reference = torch.compile(small(), backend="eager"), small()
    with lab.recording(model, tmp_path):
        nn.functional.mse_loss(model(X), Y).backward()
    result = lab.check(tmp_path, lambda x, y: nn.functional.mse_loss(reference(x), y), (X, Y))
    (entry,) = (entry for entry in result.ledger if entry.name == "activations")
    assert (result.verdict, "torch.compile" in entry.reason) == ("rounding", True)


@pytest.mark.parametrize(
    ("momentum", "parts", "verdict"),
    [
        (0.1, 1, "rounding"),
        (0.9, 1, "mismatch"),
        (0.0, 1, "inconclusive"),
        (0.1, 2, "inconclusive"),
    ],
)
def test_what_a_step_writes_to_a_buffer_is_in_the_ledger(tmp_path, momentum, parts, verdict):
    def observed(momentum):
        model = small()
        model[1].register_buffer("mean", torch.zeros(32))
        model[1].register_forward_hook(
            lambda layer, _, y: (layer.mean.lerp_(y.detach().mean(0), momentum), y)[1]
        )
        return model

    accumulate(observed(momentum), tmp_path, parts)
    model = observed(0.1)
    result = lab.check(tmp_path, lambda x, y: F.mse_loss(model(x), y), (X, Y))
    assert result.verdict == verdict, result
    assert "new(1.mean)" in [entry.name for entry in result.ledger]


def test_gradients_that_are_zeroed_for_each_micro_batch_are_named_under_a_short_bias(tmp_path):
    def loss(model, x):
        return model(x).square().mean()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 4))
    with lab.recording(model, tmp_path):
        for x in X.chunk(4):
            model.zero_grad()
            (loss(model, x) / 4).backward()
    assert lab.check(tmp_path, lambda x: loss(model, x), X).causes[0].name == "accumulation"


@pytest.mark.parametrize(("step", "verdict"), [(1, "rounding"), (2, "inconclusive")])
def test_a_counter_in_a_buffer_must_advance_alike(tmp_path, step, verdict):
    def counting(step):
        model = small()
        model.register_buffer("steps", torch.tensor(0))
        model.register_forward_hook(lambda module, _, y: (module.steps.add_(step), y)[1])
        return model

    accumulate(counting(step), tmp_path, 1)
    model = counting(1)
    assert lab.check(tmp_path, lambda x, y: F.mse_loss(model(x), y), (X, Y)).verdict == verdict
