"""The dtypes in which a candidate computed each tap, which say what rounding it may have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lab.arithmetic import kinds
from lab.arithmetic.internals import is_transformed, view_base, without_modes
from lab.engine.thresholds import THRESHOLDS as T

if TYPE_CHECKING:
    from lab.engine.tape.taps import Tap

_MOVES = kinds.EXACT | {"__get__", "__getitem__", "contiguous", "detach", "reshape", "to", "pad"}
_GLANCE = 1024  # elements that tell a mask from data


@dataclass(frozen=True, slots=True)
class Lineage:
    """The taps that a tensor comes from, and the dtypes that it was rounded to on the way."""

    dtypes: frozenset[torch.dtype] = frozenset()
    taps: frozenset[Tap] = frozenset()
    uses_tf32: bool = False  # for the operands of a product
    stored: frozenset[torch.dtype] = frozenset()  # of the inputs, weights and taps behind it

    @classmethod
    def joined(cls, parts: Sequence[Lineage]) -> Lineage:
        if len(parts) == 1:
            return parts[0]
        dtypes = frozenset[torch.dtype]().union(*(part.dtypes for part in parts))
        taps = frozenset["Tap"]().union(*(part.taps for part in parts))
        stored = frozenset[torch.dtype]().union(*(part.stored for part in parts))
        return cls(dtypes, taps, any(part.uses_tf32 for part in parts), stored)


class Lineages:
    """Follows torch functions as they are called. The `exact` tensors are taken as given."""

    def __init__(
        self, exact: Iterable[Tensor], widest: int, uses_tf32: Callable[[str, Tensor], bool]
    ) -> None:
        self.outside: set[torch.dtype] = set()  # of the other tensors that it was seen to read
        self._uses_tf32 = uses_tf32  # by a function's name and result
        self._widest = widest  # the bytes of the widest dtype that the candidate was given
        self._known = WeakTensorKeyDictionary(
            {tensor: Lineage(stored=frozenset([tensor.dtype])) for tensor in exact}
        )

    def follow(self, name: str, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Note that a function made or wrote its results from these arguments."""
        inherited = Lineage.joined([self._of(tensor) for tensor in arguments])
        for result in results:
            is_moved = any(
                result.dtype == argument.dtype and (name in _MOVES or _is_view(result, argument))
                for argument in arguments[:2]
            )
            is_new = not is_moved and result.dtype not in inherited.dtypes and self._rounds(result)
            dtypes = inherited.dtypes | {result.dtype} if is_new else inherited.dtypes
            uses_tf32 = inherited.uses_tf32 or self._uses_tf32(name, result)
            self._known[result] = Lineage(dtypes, inherited.taps, uses_tf32, inherited.stored)
            if arguments and result is arguments[0] and (base := view_base(result)) is not None:
                self._known[base] = Lineage.joined([self._of(base), self._known[result]])

    def restart(self, tensor: Tensor, tap: Tap) -> Lineage:
        """A tensor's lineage so far. From now on, it comes from its tap alone."""
        lineage = self._of(tensor)
        stored = lineage.stored | {tensor.dtype}
        self._known[tensor] = Lineage(taps=frozenset([tap]), stored=stored)
        return replace(lineage, stored=stored)

    def made(self, tensor: Tensor) -> Lineage | None:
        """The lineage of a tensor that was seen to be computed or written, or else None."""
        lineage: Lineage | None = self._known.get(tensor)
        return lineage if lineage and (lineage.dtypes or lineage.taps) else None

    def _of(self, tensor: Tensor) -> Lineage:
        """A tensor from outside, such as an unpaired weight, may have been rounded."""
        if tensor not in self._known:
            dtypes = frozenset([tensor.dtype] if self._rounds(tensor) else [])
            self._known[tensor] = Lineage(dtypes, stored=dtypes)
            self.outside |= dtypes
        lineage: Lineage = self._known[tensor]
        return lineage

    def _rounds(self, tensor: Tensor) -> bool:
        if not tensor.is_floating_point():
            return False
        return tensor.itemsize >= self._widest or not is_mask_like(tensor)


def lineage_since(taps: Iterable[Tap], sources: Collection[Tap]) -> Lineage:
    """How some taps were computed, back to the sources or else to the inputs."""
    found, pending = list[Lineage](), list(taps)
    seen = {*pending, *sources, *(part for source in sources for part in source.parts)}
    while pending:
        found.append(pending.pop().lineage)
        pending += found[-1].taps - seen
        seen |= found[-1].taps
    return Lineage.joined(found)


def is_mask_like(tensor: Tensor) -> bool:
    """Whether it holds a few whole numbers, as masks and counts do, which any format holds."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or is_transformed(tensor):
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    with without_modes():
        values = tensor.detach().flatten()[:: max(tensor.numel() // _GLANCE, 1)].cpu().float()
        return bool((values == values.round()).all()) and len(values.unique()) <= T.few


def _is_view(result: Tensor, argument: Tensor) -> bool:
    return result is not argument and view_base(result) is not None
