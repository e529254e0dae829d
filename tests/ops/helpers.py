"""Running an op's forms on tensors that a test writes out."""

import torch

from lab.ops.case import make_case
from lab.ops.op import Source


def results(request, variant, tensors=None, dtype=torch.float64):
    """A variant's outputs, gradients and state, with the request's mistake planted in it."""
    case = make_case(request, Source("", tensors=tensors) if tensors else None)
    return case.program(case.op.form(variant, case.request))(dtype)


def assert_same(actual, expected, tolerance=1e-9):
    """Every expected tensor is there, and equal but for float64 rounding."""
    for name, tensor in expected.items():
        scale = max(1.0, float(tensor.abs().max()))
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=tolerance * scale, msg=name)


def image(values):
    """One sample of one pixel, with a channel for each value."""
    return torch.tensor(values, dtype=torch.float64).reshape(1, -1, 1, 1)


def new_norm(channels, **changes):
    """Mean 0, variance 1, gamma 1 and beta 0, unless changed."""
    ones, zeros = [1.0] * channels, [0.0] * channels
    return {"running_mean": zeros, "running_var": ones, "gamma": ones, "beta": zeros, **changes}
