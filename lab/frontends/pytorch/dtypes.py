"""The arithmetic of a candidate that declares none, from the dtypes that it really computed in."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from lab.engine.tape.lineage import Lineage, is_mask_like, lineage_since
from lab.frontends.pytorch.candidate import Candidate, Run
from lab.requests import Arithmetic, get_arithmetic


class InferredArithmetic:
    """Computing more coarsely than any input or weight is stored has to be declared."""

    def __init__(self, candidate: Candidate, run: Run) -> None:
        inputs, weights = candidate.inputs.tensors.values(), candidate.state.values()
        self._limit = _coarsest([*(t.dtype for t in (*inputs, *weights)), *run.read_dtypes])
        seen = lineage_since(run.output_taps.values(), ())
        computed = {*seen.dtypes, *(tensor.dtype for tensor in run.outputs.tensors.values())}
        uses_tf32 = seen.uses_tf32
        if run.is_opaque or not seen.dtypes:  # then it may work in the dtype of any of its data
            data = [t for t in inputs if t.is_floating_point() and not is_mask_like(t)]
            computed |= {t.dtype for t in (*data, *weights) if t.itemsize > 1}
        if run.is_opaque:
            convolves = any(weight.ndim > 2 for weight in weights)
            uses_tf32 |= candidate.tf32.may_apply(run.devices, convolves=convolves)
        self.dtype = self._allowed(computed)
        self.whole = self.of(Lineage(frozenset(computed), uses_tf32=uses_tf32))

    def of(self, lineage: Lineage) -> Arithmetic:
        """That of a stretch of the candidate's run. A tensor that it never read excuses nothing."""
        dtype = self._allowed(lineage.dtypes)
        dtype = min(dtype, _coarsest(lineage.stored) or dtype, key=_step)
        return get_arithmetic("tf32" if lineage.uses_tf32 and dtype == torch.float32 else dtype)

    def _allowed(self, computed: Iterable[torch.dtype]) -> torch.dtype:
        """The coarsest of the dtypes that needs no declaring, or else the coarsest given."""
        limit = self._limit
        fitting = (dtype for dtype in computed if limit is None or _step(dtype) <= _step(limit))
        return _coarsest(fitting) or limit or torch.float32


def _coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    return max((dtype for dtype in dtypes if dtype.is_floating_point), key=_step, default=None)


def _step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
