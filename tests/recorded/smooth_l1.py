from itertools import product

import torch

from lab.ops.case import make_case
from lab.ops.op import Source
from lab.requests import SmoothL1

RESULTS = {"loss": "loss", "dpred": "grad(prediction)", "dtarget": "grad(target)"}


def check(recording):
    config = recording.config
    pair = {"prediction": recording.tensor("pred"), "target": recording.tensor("target")}
    for (i, beta), reduction in product(enumerate(config["thresholds"]), ("none", "mean", "sum")):
        request = SmoothL1(beta=beta, convention=config["form"], reduction=reduction)
        dout = recording.tensor("dout") if reduction == "none" else 1.0
        case = make_case(request, Source("", tensors={**pair, "dout": dout}))
        for form, dtype in product(case.op.variants.values(), (torch.float32, torch.float64)):
            actual = case.program(form)(dtype)
            for recorded, name in RESULTS.items():
                recording.expect(f"t{i}_{reduction}_{recorded}", actual[name])
