"""The device of the scenarios, which `test_scenarios.py` names to the process that runs them."""

import os

import pytest
import torch

NAME = os.environ.get("LAB_TEST_DEVICE")
if NAME == "standin":
    from tests.devices import stand_in  # before any backward pass, which counts the devices


@pytest.fixture
def switches():
    if NAME != "standin":
        pytest.skip("a real device has no such switches")
    torch.manual_seed(0)
    yield stand_in.switches
    vars(stand_in.switches).update(vars(stand_in.Switches()))


@pytest.fixture(params=["with float64", "without float64"] if NAME == "standin" else [NAME])
def device(request):
    if NAME == "standin":
        request.getfixturevalue("switches").has_float64 = request.param == "with float64"
    torch.manual_seed(0)
    return torch.device(NAME, 0)


@pytest.fixture
def strict_device(request):
    """For the slower scenarios. What works without float64 needs none."""
    if NAME == "standin":
        request.getfixturevalue("switches").has_float64 = False
    torch.manual_seed(0)
    return torch.device(NAME, 0)


@pytest.fixture
def tf32_convolutions(request):
    """cuDNN has them by default, from Ampere on."""
    if NAME != "cuda" or torch.cuda.get_device_capability() < (8, 0):
        request.getfixturevalue("switches").tf32_convolutions = True
