import torch

from lab.ops.fake_quant import fake_quantise
from lab.requests import Quantiser


def check(recording):
    for i, given in enumerate(recording.config["quantisers"]):
        quantiser = Quantiser(bits=given["bits"], narrow_range=given["narrow_range"])
        x = recording.tensor("x").requires_grad_()
        low, high = (torch.tensor(given[end], dtype=x.dtype) for end in ("min", "max"))
        y = fake_quantise(x, low, high, quantiser)
        y.backward(recording.tensor("dout"))
        recording.expect(f"q{i}_y", y)
        recording.expect(f"q{i}_dx", x.grad)
