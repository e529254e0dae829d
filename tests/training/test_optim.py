import copy

import numpy as np
import pytest
import torch

from lab import LabError, optim

PYTORCH = [
    (optim.SGD, torch.optim.SGD, {}),
    (optim.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    (optim.Momentum, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adam, torch.optim.Adam, {}),
    (optim.Adam, torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
    (optim.AdamW, torch.optim.AdamW, {}),
]


def new_weight(scale=1.0):
    generator = torch.Generator().manual_seed(0)
    return (scale * torch.randn(12, generator=generator, dtype=torch.float64)).requires_grad_()


def descend(optimiser, steps):
    (weight,) = optimiser.param_groups[0]["params"]
    for _ in range(steps):
        optimiser.zero_grad()
        (weight - 0.5).sin().square().sum().backward()
        optimiser.step()
    return weight.detach().numpy()


@pytest.mark.parametrize(("ours", "theirs", "settings"), PYTORCH)
def test_the_pytorch_convention_is_what_torch_computes(ours, theirs, settings):
    actual = descend(ours([new_weight()], **settings), 50)
    np.testing.assert_allclose(actual, descend(theirs([new_weight()], **settings), 50), rtol=1e-12)


@pytest.mark.parametrize(("ours", "theirs", "settings"), PYTORCH)
def test_a_run_begun_by_torch_can_be_carried_on(ours, theirs, settings):
    first = theirs([new_weight()], **settings)
    second = ours([torch.tensor(descend(first, 5), requires_grad=True)], **settings)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    np.testing.assert_allclose(descend(second, 5), descend(first, 5), rtol=1e-12)


@pytest.mark.parametrize(("scale", "clipped"), [(1e-5, False), (1, False), (100, True)])
def test_mindspores_lamb_has_epsilon_inside_the_root_and_a_ratio_of_at_most_ten(scale, clipped):
    weight = new_weight(scale)
    w, g = weight.detach().numpy().copy(), np.linspace(-1e-3, 2e-3, 12)
    weight.grad = torch.tensor(g)
    optim.Lamb([weight], lr=0.1, convention="mindspore").step()
    ratio = np.linalg.norm(w) / np.linalg.norm(g / np.sqrt(g * g + 1e-6))
    assert (ratio > 10) == clipped
    expected = w - 0.1 * min(ratio, 10) * g / (abs(g) + 1e-6)
    np.testing.assert_allclose(weight.detach(), expected, rtol=1e-10)


def test_closures_groups_and_schedulers_work_as_for_any_torch_optimiser():
    moving, held, unused = new_weight(), new_weight(), new_weight()
    optimiser = optim.SGD([{"params": [moving, unused]}, {"params": [held], "lr": 0.0}], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)

    def closure():
        optimiser.zero_grad()
        loss = (moving + held).sum()
        loss.backward()
        return loss

    assert optimiser.step(closure) == 2 * new_weight().sum()
    scheduler.step()
    optimiser.step(closure)
    torch.testing.assert_close(moving, new_weight() - 1.5)
    assert torch.equal(held, new_weight())
    assert torch.equal(unused, new_weight())


@pytest.mark.parametrize(
    ("rule", "settings", "field"),
    [
        (optim.SGD, {"lr": -1}, "lr"),
        (optim.SGD, {"nesterov": True}, "nesterov"),
        (optim.Adam, {"betas": (0.9, 1.0)}, "betas"),
        (optim.Adam, {"eps": float("nan")}, "eps"),
        (optim.Adam, {"lr": "0.1"}, "lr"),
        (optim.Adam, {"betas": 0.9}, "betas"),
        (optim.Lamb, {"convention": "jax"}, "convention"),
    ],
)
def test_a_bad_setting_is_refused_by_name(rule, settings, field):
    with pytest.raises(LabError, match=f"^{field}:"):
        rule([new_weight()], **settings)
    if field != "nesterov":
        with pytest.raises(LabError, match=f"^{field}:"):
            rule([{"params": [new_weight()], **settings}])


@pytest.mark.parametrize("switch", ["amsgrad", "maximize", "decoupled_weight_decay"])
def test_the_state_of_another_rule_is_refused_and_changes_nothing(switch):
    ours = optim.Adam([new_weight()], lr=0.5)
    with pytest.raises(LabError, match=f"^{switch}:"):
        ours.load_state_dict(torch.optim.Adam([new_weight()], **{switch: True}).state_dict())
    assert ours.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("weights", [[], torch.ones(2), [torch.ones(2, dtype=torch.cfloat)]])
def test_weights_that_cannot_be_trained_are_refused(weights):
    with pytest.raises(LabError, match=r"^params:"):
        optim.Adam(weights)
