"""A candidate's own module on the device that holds it, where its own kernels run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lab.backends import Backend
from lab.frontends.pytorch.devices import Tf32, accelerators_of
from lab.frontends.pytorch.draws import DrawnOnCpu
from lab.frontends.pytorch.sums import sums_in_fp32
from lab.requests import get_arithmetic


def where_it_is(module: nn.Module, native: Backend) -> Backend | None:
    """The native backend on the module's device. None unless it is on one, other than the CPU."""
    devices = accelerators_of(module.parameters())
    if len(devices) != 1:
        return None
    convolves = any(weight.ndim > 2 for weight in module.parameters())
    uses_tf32 = native.dtype == torch.float32 and Tf32().may_apply(devices, convolves=convolves)
    arithmetic = get_arithmetic("tf32") if uses_tf32 else native.arithmetic
    return _OnDevice(native.name, arithmetic, native.dtype, str(devices.pop()))


class _OnDevice(Backend):
    @contextmanager
    def promotion(self) -> Iterator[None]:
        """One reference serves all candidates, so this one takes the reference's dropout."""
        with sums_in_fp32(), DrawnOnCpu():
            yield
