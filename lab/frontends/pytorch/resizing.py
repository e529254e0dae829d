"""Running the reference on another number of positions, to learn where a mask applies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor

from lab.engine.budget.reference import in_float64
from lab.engine.tape.masks import Axes, Mask, Resized
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.definition import Aftermath, Definition
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs, pair_outputs
from lab.results import gradient_name, role_of, state_name

_CHOICES = 16  # of further inputs to resize, each of which may cost three runs that fail
_GROUPS = 64  # of inputs to resize without the others, each of which may cost a run
_UNKNOWN = (
    "mask: nothing is left out, since no run of the reference on another number of positions "
    "shows which axes hold them."
)


class Resizing:
    """An input holds positions if its first axes are the mask's, or the reference needs it to.

    One that can keep its length when the others change, as a decoder's can, holds other positions.
    """

    def __init__(
        self, mask: Mask, reference: Callable[..., Any], inputs: Inputs, seed: int
    ) -> None:
        self._reference, self._inputs, self._seed = reference, inputs, seed
        self._outputs = Outputs({})
        self.mask = Mask(mask.kept)
        if mask.kept is not None and not mask.kept.all():
            self.mask = Mask(mask.kept, self._for(mask.kept) or self._for_next_tokens(mask.kept))

    def named_like(self, outputs: Outputs) -> Mask:
        """The mask, for a candidate that has these outputs under names of its own."""
        if (resized := self.mask.resized) is None:
            return self.mask
        shapes = {name: s for name, s in resized.shapes.items() if role_of(name) != "output"}
        paired = pair_outputs(outputs, self._outputs, tokens=()).reference
        shapes |= {name: tensor.shape for name, tensor in paired.items()}
        return replace(self.mask, resized=replace(resized, shapes=shapes))

    def _for_next_tokens(self, kept: Tensor) -> Resized | None:
        """A mask for scores of each next token has one position fewer than the inputs."""
        if any(Mask(kept).possible_axes(t.shape) for t in self._plain_inputs().values()):
            return None
        run = self._for(torch.cat([torch.ones_like(kept[..., :1]), kept], -1))
        return replace(run, sizes=(*run.sizes[:-1], run.sizes[-1] - 1)) if run else None

    def _for(self, kept: Tensor) -> Resized | None:
        """With as many heads as tokens, an input fits two ways, and just one of them must do."""
        self.mask, self._sizes = Mask(kept), tuple(kept.shape)
        possible = {n: self.mask.possible_axes(t.shape) for n, t in self._plain_inputs().items()}
        readings = [{n: axes[i] for n, axes in possible.items() if axes} for i in (0, -1)]
        if readings[0] == readings[1]:
            del readings[1]
        for further in islice(self._further_inputs(readings[0]), _CHOICES):
            runs = [(axes, run) for axes in readings if (run := self._first_run(axes, further))]
            if runs:
                return self._narrowed(*runs[0], further) if len(runs) == 1 else None
        return None

    def _narrowed(
        self, axes: Mapping[str, Axes], whole: Resized, further: Collection[str]
    ) -> Resized | None:
        """The run that resizes only the mask's own inputs, if just one group can be those."""
        tensors, kept = self._inputs.tensors, self.mask.kept
        assert kept is not None
        padded = {name for name in axes if _shows_padding(tensors[name], axes[name], kept)}
        data = {n for n in axes if n not in padded or len(tensors[n].detach().unique()) > 2}
        if len(data) < 2 or self._is_attention(data):
            return whole
        free = [name for name in tensors if name in {*axes, *further} - padded]
        groups = (set(each) for n in range(len(free) + 1) for each in combinations(free, n))
        found, tried = list[tuple[set[str], Resized]](), 0
        for group in groups:
            if data.isdisjoint(group | padded) or any(known <= group for known, _ in found):
                continue
            staying = set(free) - group
            if run := self._run(axes, further, whole.sizes, staying) if staying else whole:
                found.append((group, run))
            if len(found) > 1 or (tried := tried + 1) > _GROUPS:
                return None
            if found and not data.isdisjoint(padded):
                break
        return found[0][1]

    def _is_attention(self, names: Collection[str]) -> bool:
        """A kernel on queries, keys and values has no layers, so its mask is meant for its rows."""
        floats = [name for name in names if self._inputs.tensors[name].is_floating_point()]
        return len(floats) >= 3 and not any(
            Modules(self._reference, self._inputs.others).children()
        )

    def _plain_inputs(self) -> dict[str, Tensor]:
        tensors = self._inputs.tensors.items()
        return {n: t for n, t in tensors if t.layout == torch.strided and not t.is_nested}

    def _further_inputs(self, axes: Mapping[str, Axes]) -> Iterator[Collection[str]]:
        """Sets of inputs with more axes of the tokens' size, as a bias has, smallest first."""
        names = [
            name
            for name, tensor in self._plain_inputs().items()
            if self._token_sized(tensor, axes.get(name, ()))
        ]
        counts = range(0 if axes else 1, len(names) + 1)
        return chain.from_iterable(combinations(names, count) for count in counts)

    def _token_sized(self, tensor: Tensor, known: Axes) -> list[int]:
        return [i for i, n in enumerate(tensor.shape) if n == self._sizes[-1] and i not in known]

    def _first_run(self, axes: Mapping[str, Axes], further: Collection[str]) -> Resized | None:
        """A model may have no room for a larger batch, or take only multiples of a length."""
        *batch, length = self._sizes
        larger = [size + (axis + 1) * (size > 1) for axis, size in enumerate(batch)]
        shorter = length - 1 if length > 2 else 3 * length - 2
        for sizes in (*larger, shorter), (*batch, shorter), (*batch, 2 * length):
            if run := self._run(axes, further, sizes):
                return run
        return None

    def _run(
        self,
        axes: Mapping[str, Axes],
        further: Collection[str],
        sizes: tuple[int, ...],
        staying: Collection[str] = (),
    ) -> Resized | None:
        """The inputs that are `staying` follow the batch, and keep their length."""
        inputs = dict(self._inputs.tensors)
        for name, tensor in self._plain_inputs().items():
            own = (*sizes[:-1], self._sizes[-1]) if name in staying else sizes
            inputs[name] = self._resized(tensor, axes.get(name, ()), own, name in further)
        try:
            return Resized(sizes, inputs, self._shapes(inputs))
        except Exception:  # a reference owes us only the sizes that it was given
            return None

    def _resized(
        self, tensor: Tensor, axes: Axes, sizes: Sequence[int], is_further: bool
    ) -> Tensor:
        if len(axes) > len(set(axes)):
            unflattened = tensor.unflatten(0, self._sizes)
            whole = self._resized(unflattened, tuple(range(len(axes))), sizes, is_further)
            return whole.flatten(0, len(axes) - 1)
        changes = dict.fromkeys(self._token_sized(tensor, axes) if is_further else (), sizes[-1])
        if axes:
            changes |= dict(zip(axes, sizes, strict=True))
        elif len(sizes) > 1 and tensor.shape[:1] == self._sizes[:1] and sizes[0] > 1:
            is_tokens = 0 in changes and len(changes) == 1
            changes[0] = sizes[-1 if is_tokens else 0]
        resized = tensor.detach()
        for axis, size in changes.items():
            places = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            resized = resized.index_select(axis, places)
        return resized.requires_grad_(tensor.requires_grad)

    def _shapes(self, inputs: Mapping[str, Tensor]) -> dict[str, torch.Size]:
        """Those of all that the reference gives on these inputs."""
        shapes = {gradient_name(name): tensor.shape for name, tensor in inputs.items()}

        def select(outputs: Outputs) -> dict[str, Tensor]:
            shapes.update({name: tensor.shape for name, tensor in outputs.tensors.items()})
            empty = {name: torch.empty(shapes[name], device="meta") for name in outputs.tensors}
            self._outputs = replace(outputs, tensors=empty)
            return {}

        def note(after: Aftermath) -> None:
            left = {**after.tensors, **after.attributes}
            shapes.update({state_name(name): tensor.shape for name, tensor in left.items()})

        modules, given = Modules(self._reference, self._inputs.others), self._inputs.holding(inputs)
        run = Definition(self._reference, modules, given, modules.state(), select, on_return=note)
        run = replace(run, copied=modules.attributes().keys())
        in_float64(run.without_copies, self._seed)
        return shapes


def _shows_padding(tensor: Tensor, axes: Axes, kept: Tensor) -> bool:
    """Whether an input is alike at all hidden positions and not at the others, as a mask is."""
    leading = tuple(dict.fromkeys(axes))
    rows = on_cpu(tensor).detach().movedim(leading, tuple(range(len(leading))))
    rows, kept = rows.reshape(kept.numel(), -1), kept.flatten()
    is_filler = (rows == rows[~kept][0]).all(1)
    if not is_filler[~kept].all():
        return False
    # One hidden position is like itself in any input, which says something only of a mask.
    is_telling = int((~kept).sum()) > 1 or len(rows.unique()) == 2
    return is_telling and not is_filler[kept].all()


def notes_on_mask(mask: Mask) -> list[str]:
    if mask.kept is None or mask.kept.all():
        return []
    if mask.resized is None:
        return [_UNKNOWN]
    *batch, length = mask.resized.sizes
    return [
        f"mask: nothing is left out of {name}, which has one position fewer. Give mask[..., 1:]."
        for name, shape in mask.resized.shapes.items()
        if shape == (*batch, length - 1)
    ]
