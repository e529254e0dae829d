"""What the kinds with a batch norm share."""

import torch

from lab.ops.case import make_case
from lab.ops.op import Source
from lab.results import gradient_name, state_name


def norm_settings(config):
    # A recording's momentum is the share of the old statistic, as Paddle's is.
    return {
        "convention": "paddle",
        "epsilon": config["eps"],
        "momentum": config["momentum"],
        "running_variance": config["running_variance"],
    }


def check_modes(recording, request, extra=None):
    """Every variant of the request gives every recorded result, in each recorded mode."""
    results = ("train_", "eval_", "new_")
    inputs = {
        name: recording.tensor(name) for name in recording.arrays if not name.startswith(results)
    }
    dtype = getattr(torch, recording.config.get("dtype", "float32"))
    unchecked = {name for name in recording.arrays if name not in inputs}
    for mode in recording.config["modes"]:
        source = Source("", tensors={**inputs, **(extra or {})})
        case = make_case(request.replace(training=mode == "train"), source)
        names = {
            f"{mode}_y": "y",
            **{f"{mode}_d{name}": gradient_name(name) for name in inputs},
            **{f"new_{name}": state_name(name) for name in inputs if mode == "train"},
        }
        for variant in case.variants:
            for precision in {dtype, torch.float64}:
                actual = case.program(case.op.form(variant, case.request))(precision)
                for name in names.keys() & recording.arrays.keys():
                    recording.expect(name, actual[names[name]])
                    unchecked.discard(name)
    assert not unchecked
