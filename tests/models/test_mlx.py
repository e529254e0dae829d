"""MLX candidates. These need `mlx`, with `mlx-cpu` on Linux."""

import pytest
import torch

import lab

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")


def sides(epsilon=1e-5):
    torch.manual_seed(0)
    reference = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 32)
    )
    port = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64, epsilon), nn.Linear(64, 32))
    state = reference.state_dict().items()
    port.load_weights([(f"layers.{name}", mx.array(weight.numpy())) for name, weight in state])
    return port, reference, torch.randn(16, 64)


def test_a_module_is_judged_layer_by_layer_and_left_as_it_was():
    port, reference, x = sides()
    assert lab.check(port, reference, mx.array(x.numpy()))
    assert type(port.layers[0]) is nn.Linear
    port.set_dtype(mx.bfloat16)
    assert lab.check(port, reference, x.bfloat16())
    wrong = lab.check(*sides(1e-3))
    assert (wrong.culprit, wrong.causes[0].name) == ("layers.1", "epsilon")


def test_a_function_must_give_every_output():
    x = sides()[2]
    assert lab.check(lambda x: mx.softmax(x, -1), lambda x: x.softmax(-1), x)
    assert lab.check(lambda x: mx.softmax(x, 0), lambda x: x.softmax(-1), x).verdict == "mismatch"
    partial = lab.check(lambda x: mx.exp(x), lambda x: (x.exp(), x.sum(0)), x)
    assert partial.verdict == "inconclusive"


def test_what_cannot_be_judged_is_refused():
    port, reference, x = sides()
    with pytest.raises(lab.LabError, match="candidate fails"):
        lab.check(port, reference, x[:, :8])


def test_narrow_weights_are_taken_as_stored():
    port, reference, x = sides()
    port.set_dtype(mx.bfloat16)
    assert lab.check(port, reference, x)


@pytest.mark.parametrize("format", [{"bits": 4}, {"bits": 8, "group_size": 32, "mode": "mxfp8"}])
def test_quantised_layers_are_audited_and_judged(format):
    port, reference, x = sides()
    nn.quantize(port, **format)
    assert lab.check(port, reference, x)
    port.layers[1].eps = 1e-3
    assert lab.check(port, reference, x).culprit == "layers.1"
    port.layers[2].scales = mx.roll(port.layers[2].scales, 1) + 1
    assert lab.check(port, reference, x).culprit == "2.weight"


def test_a_function_is_judged_on_the_codes_that_it_gives_to_a_kernel():
    _, (layer, *_), x = sides()
    held = {"w": mx.quantize(mx.array(layer.weight.detach().numpy()), 32, 8)}
    held["bias"] = mx.array(layer.bias.detach().numpy())

    def kernel(x, gain=1.0):
        return gain * mx.quantized_matmul(x, *held["w"], group_size=32, bits=8) + held["bias"]

    assert lab.check(kernel, layer, x)
    assert lab.check(lambda x: x @ mx.dequantize(*held["w"], 32, 8).T + held["bias"], layer, x)
    assert lab.check(lambda x: kernel(x, 1.002), layer, x).verdict == "mismatch"
    unwatched = mx.quantized_matmul
    with pytest.raises(lab.LabError, match="cannot decode"):
        lab.check(lambda x: unwatched(x, *held["w"], True, 32, 8) + held["bias"], layer, x)
    weight, bias = layer.weight.detach(), layer.bias.detach()
    with pytest.raises(lab.LabError, match="outside any module"):
        lab.check(kernel, lambda x: x @ weight.T + bias, x)
    weight = torch.tensor(mx.dequantize(*held["w"], 32, 8).tolist())
    assert lab.check(kernel, lambda x: x @ weight.T + bias, x)
