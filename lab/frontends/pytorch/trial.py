"""One callable beside another on the same inputs: outputs, gradients and state."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from lab.arithmetic.internals import without_function_modes, without_modes
from lab.arithmetic.precision import Precision
from lab.engine.budget.reference import Tensors
from lab.engine.budget.tables import is_table
from lab.engine.tape.masks import Mask
from lab.engine.tape.weights import Source, pair_state
from lab.files.pairing import pair_names
from lab.formats import Format, format_of
from lab.frontends.pytorch.arguments import Inputs, is_same
from lab.frontends.pytorch.attributes import AttributeState, Counterpart
from lab.frontends.pytorch.candidate import Candidate
from lab.frontends.pytorch.counts import Counts
from lab.frontends.pytorch.definition import Aftermath, Definition
from lab.frontends.pytorch.devices import on_cpu, require_usable
from lab.frontends.pytorch.dtypes import InferredArithmetic
from lab.frontends.pytorch.frameworks import require_sound_interpreter
from lab.frontends.pytorch.gradients import RandomUpstream
from lab.frontends.pytorch.memory import check_model
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs, pair_outputs
from lab.frontends.pytorch.resizing import Resizing
from lab.requests import Arithmetic
from lab.results import TensorDiff, Verdict, gradient_name, role_of, state_name
from lab.results.ledger import NO_WAIVERS, Waivers


class Trial:
    """Runs the candidate once, as its user would, and pairs its results with the reference's.

    `state` is the reference's weights and buffers, and `sources` says where the candidate holds
    each. Those that are `unpaired`, and attributes of those names, are not looked for.
    """

    def __init__(
        self,
        candidate: Callable[..., Any],
        reference: Callable[..., Any],
        inputs: Inputs,
        arithmetic: Arithmetic | None = None,
        seed: int = 0,
        *,
        gradients: bool = True,
        mask: Mask = Mask(),  # noqa: B008 (it is frozen)
        waivers: Waivers = NO_WAIVERS,
        unpaired: Collection[str] = (),
    ) -> None:
        self.inputs, self.seed, self.gradients = inputs, seed, gradients
        self.declared, self.waivers = arithmetic, waivers
        self.candidate = Candidate(candidate, inputs, seed)
        self.modules = Modules(reference, inputs.others)
        self.state = self.modules.state()
        require_usable(self.state.values())
        if isinstance(arithmetic, Precision):
            arithmetic.require(self.modules.by_name())
        trains = gradients and any(t.requires_grad for t in self.candidate.state.values())
        check_model(self.state, inputs.tensors, trains=trains)
        sought = {name: tensor for name, tensor in self.state.items() if name not in unpaired}
        self.sources = pair_state(self.candidate.state, sought, rearranged=trains)
        resizing = Resizing(mask, reference, inputs, seed)
        self._upstream = RandomUpstream(seed, resizing.named_like, arithmetic, waivers)
        upstream = self._upstream if gradients else None
        self.run = self.candidate.run(self.swapped, upstream, self._optional)
        if trains and (in_use := self._copies_in_use()):
            self.sources |= in_use
            self.run = self.candidate.run(self.swapped, upstream, self._optional)
        self.mask = resizing.named_like(self.run.outputs)
        if self.run.leaves_torch:
            require_sound_interpreter(candidate, inputs)
        self.inferred = InferredArithmetic(self.candidate, self.run)
        dtype = self.inferred.dtype
        self.arithmetic = (
            _with_own_storage(arithmetic, dtype) if arithmetic else self.inferred.whole
        )
        self.spare_outputs: tuple[str, ...] = ()
        self._writes: list[str] | None = None
        self.reference_counters: dict[str, Tensor] = {}  # as it leaves them, once it has run
        self.reference_counts = Counts()
        weights = {name: self._weight(name) for name in self.state}
        self.definition = Definition(
            reference,
            self.modules,
            inputs,
            weights,
            self._select,
            dtype,
            self.run.results.keys(),
            self._upstream.drawn,
            self._optional,
            [name for name, weight in weights.items() if is_table(weight)],
            self._note_writes,
            self.run.draws,
        )
        self.counterparts: dict[str, Counterpart] = {}  # of the reference's plain attributes
        self._sets_attributes = False
        if self.run.attributes or self.modules.attributes():
            self._pair_attributes(unpaired)

    @cached_property
    def attributes(self) -> AttributeState:
        """It costs a run of the reference, so it is asked for only where a side has any."""
        return AttributeState(self.definition, self.seed)

    @property
    def unpaired_attributes(self) -> list[str]:
        """The reference's state in attributes that has no counterpart, once it has run."""
        names = self.attributes.names if self._sets_attributes else []
        return [name for name in names if name not in self.counterparts]

    @cached_property
    def counter_namesakes(self) -> dict[str, str]:
        """The candidate's name for each of the reference's counters that it has."""
        pairs = pair_names(self.candidate.modules.counters(), self.modules.counters(), lone=False)
        return {name: own for own, name in pairs.pairs}

    @property
    def unpaired_counters(self) -> list[str]:
        """Those that the reference advances and the candidate lacks, once it has run."""
        before = self.modules.counters()
        return [
            name
            for name, after in self.reference_counters.items()
            if name not in self.counter_namesakes and not is_same(before[name], after)
        ]

    def _pair_attributes(self, unpaired: Collection[str]) -> None:
        """From here on, each that both sides write is a result like a buffer's update."""
        try:
            state, taps = self.attributes, self.run.attributes
        except Exception:  # the reference is blamed when it runs to be judged
            return
        held = {name: tap.value for name, tap in taps.items()}
        found = state.counterparts(held, self.mask)
        # A namesake that it keeps and leaves stale may be what its next call reads.
        stale = self.candidate.modules.attributes().keys() - held.keys()
        unpaired = {*unpaired, *(name for _, name in pair_names(stale, found, lone=False).pairs)}
        self.counterparts = pairs = {n: each for n, each in found.items() if n not in unpaired}
        for name, counterpart in pairs.items():
            key, value = state_name(name), counterpart(held)
            self.run.results[key] = value
            if key not in self.stored_in:  # else its dtype says how it was rounded
                self.run.write_taps[key] = replace(taps[counterpart.name], names=[key], value=value)
        self.definition = replace(self.definition, copied=state.names)
        self.candidate.written_attributes = {each.name for each in pairs.values()}
        self.candidate.renamed = lambda left: {
            n: c(left) for n, c in pairs.items() if c.name in left
        }

    @property
    def swapped(self) -> dict[str, Source]:
        """The sources, but for parameters that the reference also holds by names of their own."""
        aliased = self.modules.aliased
        return {n: s for n, s in self.sources.items() if id(self.state[n]) not in aliased}

    def rerun(self) -> Tensors:
        """The candidate's results from another run, for whoever watches its ops."""
        upstream = self._upstream if self.run.has_gradients else None
        return self.candidate.call(self.swapped, upstream, self._optional).results

    def finish(self, name: str, tensor: Tensor) -> Tensor:
        """What is judged of a result."""
        return self.mask.of_result(name, tensor)

    def masked(self, results: Tensors) -> dict[str, Tensor]:
        return {name: self.finish(name, tensor) for name, tensor in results.items()}

    @cached_property
    def owners(self) -> dict[str, str]:
        """The candidate's submodule for each weight's gradient and update."""
        layers = {name: s.names[0].rpartition(".")[0] for name, s in self.sources.items()}
        for name, counterpart in self.counterparts.items():
            holder = counterpart.name.partition("[")[0].rpartition(".")[0]
            layers[name] = "" if holder == "self" else holder
        return {
            f(name): layer for name, layer in layers.items() for f in (gradient_name, state_name)
        }

    @cached_property
    def rounded_tables(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The reference's wide tables that the candidate stores rounded: exact, and as stored."""
        versions = {name: (self.state[name], self.definition.state[name]) for name in self.sources}
        return {
            name: (on_cpu(exact), on_cpu(stored))
            for name, (exact, stored) in versions.items()
            if is_table(exact) and not is_table(stored) and not is_same(stored, exact)
        }

    @property
    def stored_in(self) -> dict[str, Format]:
        """The results that take a given tensor's dtype, where that is narrower than computed."""
        roundoff = self.arithmetic.storage_format.unit_roundoff
        formats = {
            name: format_of(tensor.dtype)
            for name, tensor in self.run.results.items()
            if role_of(name) != "output" and tensor.is_floating_point()
        }
        return {name: each for name, each in formats.items() if each.unit_roundoff > roundoff}

    @property
    def reference_writes(self) -> list[str]:
        """What the reference changed and did not return, once it has run: inputs and state."""
        return self._writes or []

    def comparable(
        self, shapes: Mapping[str, torch.Size], updated: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """The results that the reference has too, given the shapes of its own."""
        shared = {name: tensor for name, tensor in self.run.results.items() if name in shapes}
        if not self.corresponds(shapes):  # then gradients mean nothing
            return {name: tensor for name, tensor in shared.items() if role_of(name) == "output"}
        weights = {name: self.definition.state[name] for name in self.sources}
        for name, before in (self.inputs.tensors | weights).items():
            if (key := state_name(name)) not in shared:
                continue
            if shapes[key] != shared[key].shape and self.is_memoised(name):
                del shared[key]
                continue
            left_alone = is_same(before, shared[key]), is_same(before, updated(key))
            # An input may be scratch space, and a function may refer to a module and not run it.
            is_scratch = bool(self._outputs) and name in self.inputs.plain
            if all(left_alone) and name in self.reference_writes:
                self.reference_writes.remove(name)  # it wrote the values that were there
            if all(left_alone) or (any(left_alone) and (is_scratch or name in self._optional)):
                del shared[key]
        return shared

    def is_memoised(self, name: str) -> bool:
        """Whether a buffer is a table that the reference grows, or else that the candidate does."""
        if name not in self.state:
            return False
        try:
            if name in self.reference_writes:
                return name in self.attributes.tables
            own = self.candidate.in_place_of(self.definition, self.candidate.state)
            return self.sources[name].names[0] in AttributeState(own, self.seed).tables
        except Exception:  # a candidate owes us only its own dtype
            return False

    def corresponds(self, shapes: Mapping[str, torch.Size]) -> bool:
        """Whether both sides return the same tensors, in the same shapes."""
        expected = {name: shape for name, shape in shapes.items() if role_of(name) == "output"}
        return {name: tensor.shape for name, tensor in self._outputs.items()} == expected

    def unpaired(self, shapes: Mapping[str, torch.Size]) -> list[TensorDiff]:
        """The outputs that only one side has."""
        returned = {name: tensor.shape for name, tensor in self._outputs.items()}
        return [
            TensorDiff(
                name=name,
                shape=tuple(shape),
                verdict=Verdict.MISMATCH,
                note=f"only the {'candidate' if name in returned else 'reference'} returns {name}",
            )
            for name, shape in {**returned, **shapes}.items()
            if role_of(name) == "output" and (name not in returned or name not in shapes)
        ]

    @property
    def _outputs(self) -> dict[str, Tensor]:
        return {n: t for n, t in self.run.outputs.tensors.items() if n not in self.spare_outputs}

    @property
    def _optional(self) -> list[str]:
        """A function may refer to a module and not run it, so what goes unused is not judged."""
        is_wrapper = self.candidate.modules.is_wrapper or self.modules.is_wrapper
        return list(self.swapped) if is_wrapper else []

    def _copies_in_use(self) -> dict[str, Source]:
        """Other sources for weights that the candidate keeps unread, as after fusing them."""
        if self.run.is_opaque:
            return {}
        held, read = self.candidate.state, self.run.read
        taken = {own for source in self.sources.values() for own in source.names}
        spare = {own: t for own, t in held.items() if own not in taken and id(t) in read}
        unread = {
            name: self.state[name]
            for name, source in self.sources.items()
            if not any(id(held[own]) in read for own in source.names)
        }
        return pair_state(spare, unread, rearranged=True) if spare and unread else {}

    def _weight(self, name: str) -> Tensor:
        """As the candidate stores it, where that is the reference's weight in another dtype."""
        weight, source = self.state[name], self.sources.get(name)
        if isinstance(self.arithmetic, Precision) and self.arithmetic.format_of(name, weight):
            return self.arithmetic.stored(name, weight).requires_grad_(weight.requires_grad)
        if source is None or source.rows is not None:
            return weight
        stored = source(self.candidate.state)
        is_declared = self.declared is None or (
            format_of(stored.dtype).unit_roundoff
            <= self.declared.within([name]).storage_format.unit_roundoff
        )
        return stored if is_declared and stored.itemsize <= weight.itemsize else weight

    def _select(self, outputs: Outputs) -> Mapping[str, Tensor]:
        paired = pair_outputs(self.run.outputs, outputs, tokens=self.inputs.token_shape)
        returned = {**self.run.outputs.tensors, **paired.reference}
        waived = [name for name in returned if name in self.waivers]
        self.spare_outputs = (*paired.spare, *waived)
        return {name: t for name, t in paired.reference.items() if name not in waived}

    def _note_writes(self, after: Aftermath) -> None:
        if self._writes is not None:
            return
        self._sets_attributes, self.reference_counts = bool(after.attributes), after.counts
        before, counters = {**self.inputs.tensors, **self.definition.state}, self.modules.counters()

        def is_written(name: str, tensor: Tensor) -> bool:
            if name in after.shared:
                return after.shared[name]
            return name not in before or not is_same(before[name], tensor)

        with without_function_modes(), without_modes():
            self.reference_counters = {n: after.tensors[n].clone() for n in counters}
            self._writes = [
                name
                for name, tensor in after.tensors.items()
                if name not in counters
                if is_written(name, tensor) and not any(each is tensor for each in after.outputs)
            ]


class NewTrial(Protocol):
    def __call__(self, *, unpaired: Collection[str] = (), waivers: Waivers = ...) -> Trial: ...


def _with_own_storage(declared: Arithmetic, computed: torch.dtype) -> Arithmetic:
    """A declared quantiser says nothing of storage, which is then the candidate's own dtype."""
    is_open = declared.scales_operands and declared.storage == "fp32" and computed.itemsize == 2
    if is_open and not isinstance(declared, Precision):
        return declared.replace(storage=format_of(computed).name)
    return declared
