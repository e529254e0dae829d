"""Plans for ONNX files, measured again in a stock runtime."""

import json
from collections import OrderedDict

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lab
from lab.cli.commands import app
from lab.planning.example import example


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """The built-in example, batches to plan on, and images to verify on."""
    file, images = example()
    (path := tmp_path_factory.mktemp("digits") / "digits.onnx").write_bytes(file)
    return path, list(images[:256].numpy().reshape(8, 32, 1, 8, 8)), images[256:].numpy()


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0].astype(float)


def snr(planned, original, x):
    expected = run(original, x)
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(run(planned, x) - expected))


def ops(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(
    ("precision", "goal", "op", "size"),
    [
        ("int8", 35, "MatMulInteger", 0.4),
        ("int4", 22, "MatMulNBits", 0.35),
        ("bf16", 45, "Cast", 0.55),
    ],
)
def test_the_figure_is_that_of_the_written_file(digits, tmp_path, precision, goal, op, size):
    source, samples, unseen = digits
    plan = lab.plan(source, samples, precision, goal, tmp_path / "out.onnx", held_back=[unseen])
    onnx.checker.check_model(plan.path, full_check=True)
    assert plan
    assert plan.achieved == pytest.approx(snr(plan.path, source, unseen), abs=0.2)
    assert op in ops(plan.path)
    assert plan.size == plan.path.stat().st_size < size * source.stat().st_size


@pytest.mark.parametrize("precision", ["int8", "int4", "int8-weights", "bf16", "fp16"])
def test_a_planned_file_passes_the_check_against_its_original(digits, tmp_path, precision):
    source, samples, _ = digits
    plan = lab.plan(source, samples, precision, 20, tmp_path / "out.onnx")
    result = lab.check_onnx(plan.path, samples[:1], reference=source)
    assert result, result.summary()


def test_weights_stored_as_codes_hide_no_wrong_scale(digits, tmp_path):
    source, samples, _ = digits
    model = onnx.load(lab.plan(source, samples, "int8-weights", 20, tmp_path / "out.onnx").path)
    scales = next(w for w in model.graph.initializer if w.name == "/embed/MatMul/scales")
    scales.raw_data = (onnx.numpy_helper.to_array(scales) * np.float32(1.05)).tobytes()
    assert lab.check_onnx(model, samples[:1], reference=source).culprit == "/embed/MatMul"


def test_a_range_that_stands_in_for_the_relu_after_it_is_no_fault(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    samples = list(torch.randn(9, 1, 3, 12, 12))
    source = lab.export(net, samples[0], tmp_path / "net.onnx", exporter="torchscript")
    plan = lab.plan(source, samples, "int8", 20, tmp_path / "out.onnx")
    assert ops(plan.path).count("QLinearConv") == 2
    assert lab.check_onnx(plan.path, samples[:1], reference=source)


def test_the_samples_held_back_have_no_say_in_the_plan(digits):
    source, samples, unseen = digits
    first, second = (lab.plan(source, samples, held_back=[x]) for x in (unseen, 1e-3 * unseen - 5))
    assert first.files == second.files
    assert first.achieved != second.achieved


def test_the_estimates_add_up_to_what_the_runtime_measures(digits):
    chart = lab.plan(*digits[:2], snr=30).exhibit("trade_off")
    assert chart["estimate"].y[0] == pytest.approx(chart["all narrow"].y[0], abs=3)


def test_smoothing_keeps_the_layers_narrow_that_would_otherwise_be_excluded(digits):
    # However it is trained, it gives about 40 dB once its eight readers of outliers are mended.
    smoothed, plain = (lab.plan(*digits[:2], snr=35, allow=allow) for allow in (["smoothed"], []))
    assert (smoothed.met, plain.met, smoothed.share) == (True, True, 1)
    assert plain.share < 0.7
    assert "/block1/value/MatMul" in plain.exclude
    assert set(plain.choices.values()) == {"narrow", "wide"}


def test_a_plan_with_no_product_in_int8_is_no_pass(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 64))
    net[0].weight.data[:, 0] = 0
    x = torch.randn(12, 4, 64).index_fill(2, torch.tensor(0), 1e4)
    source = lab.export(net, x[0], tmp_path / "net.onnx", exporter="torchscript")
    plan = lab.plan(source, list(x), snr=30, allow=["weights only"])
    assert (plan.verdict, plan.share, plan.achieved > 30) == ("inconclusive", 0, True)


def test_layers_are_listed_by_the_modules_that_the_exporter_recorded(tmp_path):
    torch.manual_seed(0)
    x, net = torch.randn(6, 2, 4, 16), nn.Sequential(OrderedDict(up=nn.Linear(16, 16)))
    source = lab.export(net, x[0], tmp_path / "net.onnx", exporter="dynamo")
    plan = lab.plan(source, list(x), snr=20)
    ((layer, *_, node),) = plan.exhibit("layers").rows
    assert (layer, [node]) == ("up", [*plan.choices])


def test_no_pair_of_products_saturates_without_vnni(digits):
    model = onnx.load_from_string(*lab.plan(*digits[:2]).files.values())
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer}
    signed = [weights[n.input[1]] for n in model.graph.node if n.op_type == "MatMulInteger"]
    assert len(signed) == 14
    for codes in signed:
        brightest = np.full((1, len(codes)), 255, np.uint8)
        clipped = lab.matmul(brightest, codes, arithmetic="int8-pair16")
        assert np.array_equal(clipped, brightest.astype(int) @ codes)


def test_fp16_keeps_wide_what_overflows_though_the_cpu_hides_it(digits, tmp_path):
    source, samples, unseen = digits
    plan = lab.plan(source, samples[:3], "fp16", 50, tmp_path / "half.onnx")
    onnx.checker.check_model(plan.path, full_check=True)
    assert plan
    assert "/block1/norm1/Pow" in plan.exclude
    assert not any("MatMul" in name for name in plan.exclude)
    assert not lab.check_onnx(source, unseen[:4], arithmetic="fp16")
    assert lab.check_onnx(plan.path, unseen[:4], arithmetic="fp16")
    assert lab.check_onnx(source, unseen[:4], arithmetic=plan.precision)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.query = nn.Embedding(64, 32), nn.Linear(32, 32)

    def forward(self, ids):
        x = self.table(ids)
        hidden = (ids == 0).float()[:, None] * torch.finfo(torch.float32).min
        return (
            (self.query(x) @ x.transpose(1, 2) / 8 + hidden).softmax(-1) @ x @ self.table.weight.T
        )


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_mask_sets_no_range_and_keeps_no_layer_wide(tmp_path, precision):
    torch.manual_seed(0)
    ids = torch.randint(1, 64, (9, 12)).index_fill(1, torch.tensor([10, 11]), 0)
    source = lab.export(Masked(), ids[:1], tmp_path / "masked.onnx", exporter="torchscript")
    plan = lab.plan(source, ids, precision, snr=28)
    assert (plan.met, plan.share, plan.exclude) == (True, 1, [])


def test_convolutions_of_an_old_opset_become_integer_ones(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=4), nn.Flatten()
    x, source = torch.randn(40, 3, 12, 12), tmp_path / "conv.onnx"
    lab.export(nn.Sequential(*layers, nn.Linear(128, 5)), x[:4], source, opset=11)
    plan = lab.plan(source, x[:36], snr=25, output=tmp_path / "out.onnx")
    assert ops(plan.path).count("QLinearConv") == 2
    assert snr(plan.path, source, x[36:].numpy()) > 25


def test_a_goal_out_of_reach_is_said_to_be_missed_and_the_best_is_written(digits, tmp_path):
    source, samples, unseen = digits
    plan = lab.plan(source, samples, snr=150, output=tmp_path / "best.onnx")
    assert not plan
    assert plan.answer.startswith("Goal missed")
    assert 50 < snr(plan.path, source, unseen) < 150


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"snr": 30, "kl": 0.1}, "one goal"),
        ({"top1": 99}, "such as 0.99"),
        ({"metric": np.dot}, "at_least"),
        ({"precision": "e4m3"}, "cannot be written in e4m3"),
        ({"samples": [np.zeros((1, 1, 8, 8), "f")] * 5}, "two that differ"),
        ({"samples": np.zeros((4, 8), "f")}, "has the shape"),
        ({"on": "logit"}, "Did you mean 'logits'"),
        ({"allow": ["smooth"]}, "Did you mean 'smoothed'"),
        ({"output": "nowhere/out.onnx"}, "folder that exists"),
    ],
)
def test_bad_input_is_named(digits, changes, message):
    with pytest.raises(lab.LabError, match=message):
        lab.plan(**{"model": digits[0], "samples": digits[1]} | changes)


def test_the_command_writes_the_file_and_spares_the_original(digits, tmp_path, monkeypatch):
    source, samples, unseen = digits
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", image=np.stack(samples))

    def command(*words):
        return CliRunner().invoke(app, ["plan", str(source), *words], catch_exceptions=False)

    done = command("--samples", "samples.npz", "--snr", "35", "--json")
    assert (done.exit_code, json.loads(done.stdout)["verdict"]) == (0, "rounding")
    assert snr("digits.int8.onnx", source, unseen) > 35
    invented = command()
    assert (invented.exit_code, "random numbers" in invented.stdout) == (3, True)
    assert command("--output", str(source)).exit_code == 2
    assert source.read_bytes() == example()[0]
