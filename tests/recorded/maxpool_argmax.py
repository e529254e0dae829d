"""MindSpore's MaxPoolWithArgmax: maxima, indices within each sample, and the gradient."""

import numpy as np
import torch
from torch.nn import functional

from lab.experiments.example_nets import max_pool_with_argmax


def check(recording):
    for index, pool in enumerate(recording.config["pools"]):
        x = recording.tensor("x").double().requires_grad_()
        y, argmax = max_pool_with_argmax(x, **pool)
        if "known_defect" in recording.config:
            # Ours differs, and agrees once it is given the defect's padding.
            assert not np.array_equal(y.detach().numpy(), recording[f"p{index}_y"])
            y = _with_defect(x, y.shape[2:], pool["kernel"], pool["stride"])
        else:
            assert np.array_equal(argmax.numpy(), recording[f"p{index}_argmax"])
        recording.expect(f"p{index}_y", y, limit=0)
        if f"p{index}_dx" in recording:
            y.backward(recording.tensor(f"p{index}_dout").double())
            recording.expect(f"p{index}_dx", x.grad)


def _with_defect(x, shape, kernel, stride):
    before = max(kernel - stride, 0) // 2
    padded = functional.pad(x, (before, kernel, before, kernel), value=-torch.inf)
    return max_pool_with_argmax(padded, kernel, stride, "valid")[0][..., : shape[0], : shape[1]]
