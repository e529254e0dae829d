"""The reference function or module, as a program in any dtype and as something to trace."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import without_function_modes
from lab.engine.budget.promotion import standing_for
from lab.engine.budget.tables import keep_wide
from lab.engine.tape.masks import Mask
from lab.engine.tape.trace import Forward, Traceable
from lab.frontends.pytorch.arguments import Inputs, leaf_copy
from lab.frontends.pytorch.counts import Counts
from lab.frontends.pytorch.devices import OnCpu
from lab.frontends.pytorch.draws import DrawReplay, Draws
from lab.frontends.pytorch.gradients import as_real, differentiate
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs
from lab.frontends.pytorch.written_weights import WrittenWeights
from lab.results import gradient_name, state_name


class Aftermath(NamedTuple):
    """What one run leaves."""

    tensors: Mapping[str, Tensor]  # the inputs, weights and buffers
    outputs: Collection[Tensor]
    shared: Mapping[str, bool]  # the weights that were not copied, and whether each was written
    attributes: Mapping[str, Tensor]  # the plain ones that it wrote
    counts: Counts


@dataclass(frozen=True)
class Definition:
    """It computes the outputs, and those gradients and updates that are `wanted`, by name."""

    function: Callable[..., Any]
    modules: Modules
    inputs: Inputs
    state: Mapping[str, Tensor]  # to run with, in place of the modules' own
    select: Callable[[Outputs], Mapping[str, Tensor]]  # names the outputs that count
    narrow: torch.dtype | None = None  # that of the inputs, beside which a wider input stays wide
    wanted: Collection[str] = ()
    upstream: Mapping[str, Tensor] = field(default_factory=dict)
    optional: Collection[str] = ()
    tables: Collection[str] = ()  # the buffers that stay wide
    on_return: Callable[[Aftermath], None] = lambda _: None
    draws: Draws = field(default_factory=dict)  # the candidate's, to take over
    host: OnCpu = field(default_factory=OnCpu)  # holds the CPU's copy of each tensor from a device
    copied: Collection[str] = ()  # the plain attributes that a run may write in place
    # Gives the attributes that it wrote under the names by which they are `wanted`.
    renamed: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] = dict

    def __call__(self, dtype: torch.dtype) -> dict[str, Tensor]:
        def copied(name: str, tensor: Tensor) -> Tensor:
            tensor = self.host.moved(tensor)
            if name in self.tables:
                return keep_wide(leaf_copy(keep_wide(tensor), max(dtype, tensor.dtype, key=_size)))
            return leaf_copy(tensor, dtype)

        for table in self.modules.loose_tables:
            keep_wide(self.host.moved(table))
        return self._run(dtype, nullcontext, {n: copied(n, t) for n, t in self.state.items()})

    def without_copies(
        self, dtype: torch.dtype, forward: Forward = nullcontext
    ) -> dict[str, Tensor]:
        """The same results, for a caller that promotes each weight as an op reads it."""
        with without_function_modes():
            state = {n: self._shared(n, self.host.moved(t), dtype) for n, t in self.state.items()}
        return self._run(dtype, forward, state)

    def traceable(self, mask: Mask) -> Traceable:
        moved = self.host.moved
        state = {name: moved(tensor) for name, tensor in self.state.items()}
        tables = [*(state[name] for name in self.tables), *map(moved, self.modules.loose_tables)]
        inputs = [moved(tensor) for tensor in self.inputs.tensors.values()]
        found = Traceable(self.without_copies, self.modules.by_name(), inputs, state, tables, mask)
        if mask.resized is None:
            return found
        resized = replace(
            self,
            inputs=self.inputs.holding(mask.resized.inputs),
            select=lambda outputs: {},
            on_return=lambda _: None,
            draws={},
        )
        return replace(found, resized=resized.traceable(Mask()))

    def _shared(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A parameter that needs no gradient is read where it lies."""
        if isinstance(tensor, nn.Parameter) and gradient_name(name) not in self.wanted:
            return nn.Parameter(tensor.detach(), requires_grad=False)
        return leaf_copy(tensor, dtype)

    def _run(
        self, dtype: torch.dtype, forward: Forward, state: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        with without_function_modes():
            leaves = {
                name: leaf_copy(
                    self.host.moved(t),
                    t.dtype if dtype == self.narrow and dtype.itemsize < 4 else dtype,
                )
                for name, t in self.inputs.tensors.items()
            }
        wanted = {n: t for n, t in (leaves | state).items() if gradient_name(n) in self.wanted}
        for leaf in wanted.values():
            leaf.requires_grad_()
        given = {name: leaf.clone() for name, leaf in leaves.items()}
        shared = {name: t for name, t in state.items() if isinstance(t, nn.Parameter)}
        with without_function_modes():
            written = WrittenWeights(shared.values())

        attributes, counts = dict[str, Tensor](), Counts()

        # Backward too needs the swapped state, since a checkpoint runs the module again there.
        def forward_and_backward() -> dict[str, Tensor]:
            nonlocal counts
            args, kwargs = self.inputs.arguments(given)
            written_attributes = self._copy_attributes(dtype)
            counted = Counts.watched(self.modules, self.inputs, (args, kwargs))
            with forward(), self.host, written if shared else nullcontext():
                outputs = dict(self.select(Outputs.of(self.function(*args, **kwargs))))
            given.update(self.inputs.held((args, kwargs)))
            attributes.update(written_attributes())
            counts = counted()
            usable = {
                n: g
                for n, g in self.upstream.items()
                if n in outputs and outputs[n].shape == g.shape
            }
            return outputs | differentiate(outputs, wanted, usable, list(self.optional))

        # The caller's autocast is meant for the candidate.
        with (
            torch.autocast("cpu", enabled=False),
            standing_for(self.narrow or torch.float32),
            DrawReplay(self.draws) if self.draws else nullcontext(),
        ):
            results, after = self.modules.run_with(state, forward_and_backward)
        is_written = {name: weight in written for name, weight in shared.items()}
        self.on_return(Aftermath(given | after, results.values(), is_written, attributes, counts))
        changed = {
            state_name(n): t for n, t in {**given, **after, **self.renamed(attributes)}.items()
        }
        return results | {name: as_real(t) for name, t in changed.items() if name in self.wanted}

    def _copy_attributes(self, dtype: torch.dtype) -> Callable[[], dict[str, Tensor]]:
        """Give this run its own copies, and return a function that gives what it writes."""
        with without_function_modes():
            held = self.modules.attributes() if self.copied else {}
            copies = {n: leaf_copy(t.detach(), dtype) for n, t in held.items() if n in self.copied}
        self.modules.set_attributes(copies)
        return self.modules.watch_attributes(copies)


def _size(dtype: torch.dtype) -> int:
    return dtype.itemsize
