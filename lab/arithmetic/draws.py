"""Random numbers depend on the dtype that they are drawn in, and runs must draw the same ones."""

import torch
from torch import Tensor

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call
from lab.arithmetic.internals import without_modes


def is_draw(call: Call) -> bool:
    """Whether the op's numbers depend on a floating-point dtype. Dropout's do not."""
    if call.name == "bernoulli":
        return not isinstance(call["p"], float)
    return call.name in kinds.DRAWS


def drawn(call: Call, dtype: torch.dtype, compute_dtype: torch.dtype) -> Tensor:
    """The op's result as `dtype` gives it, in a tensor of the `compute_dtype`."""
    if call.name == "normal" and call.tensors() and not call.written():
        mean, std = call["mean"], call["std"]
        with without_modes():
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in call.tensors()))
            standard = torch.empty(shape, dtype=dtype).normal_(generator=call["generator"])
            standard = standard.to(compute_dtype)
        sample: Tensor = standard * std + mean
        return sample
    with without_modes():
        narrow = call.map(lambda tensor: tensor.to(dtype, copy=True))
        if getattr(narrow.kwargs.get("dtype"), "is_floating_point", False):
            narrow.kwargs["dtype"] = dtype
        result: Tensor = narrow.run()
        result = result.to(compute_dtype) if result.is_floating_point() else result
    written = call.written()
    return written[0].copy_(result) if written else result
