"""The candidate's one run, as its user would make it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.internals import is_compiled, without_modes
from lab.engine.budget.promotion import generator_states, repeatable
from lab.engine.tape import trees
from lab.engine.tape.lineage import Lineage, Lineages
from lab.engine.tape.pieces import Cut, cuts_among, with_calls_joined
from lab.engine.tape.taps import Recorder, Tap, has_fast_path, snapshot, tappable
from lab.engine.tape.weights import Source
from lab.errors import LabError
from lab.files import limits
from lab.frontends.pytorch.arguments import Inputs, is_same, leaf_copy, writable_copy
from lab.frontends.pytorch.blame import blamed
from lab.frontends.pytorch.counts import Counts
from lab.frontends.pytorch.definition import Definition
from lab.frontends.pytorch.devices import Tf32, accelerators_of, on_cpu, require_usable
from lab.frontends.pytorch.draws import DrawRecorder, Draws
from lab.frontends.pytorch.gradients import Upstream, as_real, differentiate, has_custom_backward
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs
from lab.frontends.pytorch.written_weights import WrittenWeights
from lab.results import gradient_name, state_name

# How torch says that code has left it, or that an op has no backward pass for a random gradient.
_NO_GRADIENT = (
    "requires grad",
    "require gradient",
    "not implemented",
    "autograd formula",
    "ill-defined",
)


@dataclass(frozen=True)
class Run:
    """What a candidate computed. Gradients and state go by the reference's names."""

    outputs: Outputs
    results: dict[str, Tensor]  # outputs, gradients, and what it may have updated
    taps: list[Tap]
    output_taps: dict[str, Tap]
    write_taps: dict[str, Tap]  # of the inputs and buffers that it wrote
    losses: tuple[int, ...] = ()  # how many rows each call of a loss function was given
    leaves_torch: bool = False
    is_opaque: bool = False  # some of its ops could not be seen
    has_own_kernel: bool = False  # which must not be handed another dtype
    has_gradients: bool = False
    fills_gradients: bool = False  # it calls backward itself, and leaves them in its weights
    has_plain_backward: bool = False  # torch's own, which is right if the forward pass is
    read_dtypes: frozenset[torch.dtype] = frozenset()  # of tensors that it holds outside modules
    draws: Draws = field(default_factory=dict)
    devices: frozenset[torch.device] = frozenset()  # other than the CPU, that held its tensors
    has_drawn: bool = False  # whether any generator moved while it ran
    trains_outside: bool = False  # it read a trainable parameter of no module that it names
    read: frozenset[int] = frozenset()  # the ids of the parameters that it was seen to read
    counters: Mapping[str, Tensor] = field(default_factory=dict)  # as it left them
    counts: Counts = field(default_factory=Counts)
    cuts: Sequence[Cut] = ()  # by which it ran its batch in pieces
    # What it wrote in plain attributes, and in buffers that the reference lacks.
    attributes: Mapping[str, Tap] = field(default_factory=dict)


class Candidate:
    def __init__(self, function: Callable[..., Any], inputs: Inputs, seed: int) -> None:
        self.function, self.inputs, self.seed = function, inputs, seed
        self.modules = Modules(function, inputs.others)
        self.state = self.modules.state()
        require_usable([*self.state.values(), *inputs.tensors.values()])
        self.tf32 = Tf32()
        # Set once they are paired: the attributes that it writes, under the reference's names.
        self.renamed: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] = lambda _: {}
        self.written_attributes: Collection[str] = ()
        self._attached: Collection[str] = ()  # the attributes that each run detaches
        self._uses_autograd = False  # in its forward pass, as a force field or a training step does

    @property
    def is_compiled(self) -> bool:
        return any(map(is_compiled, (self.function, *list(self.modules.modules())[1:])))

    def run(
        self, sources: Mapping[str, Source], upstream: Upstream | None, optional: list[str]
    ) -> Run:
        """Forward and, with an `upstream` gradient, backward."""
        try:
            try:
                if upstream is not None:
                    self._find_attached_state(sources, optional)
                return self._recorded(sources, upstream, optional)
            except RuntimeError as error:
                signs = ("require grad",) if upstream is None else _NO_GRADIENT
                if not any(sign in str(error).lower() for sign in signs):
                    raise
            if upstream is None:
                self._uses_autograd = True
                return self._recorded(sources, None, optional)
            run = self._recorded(sources, None, optional)
            return replace(run, leaves_torch=True, is_opaque=True)
        except LabError:
            raise
        except Exception as error:
            trains = upstream is not None
            raise blamed("candidate", self.function, self.inputs, error, backward=trains) from error

    def _find_attached_state(self, sources: Mapping[str, Source], optional: list[str]) -> None:
        """A cache that an earlier call filled holds that call's graph, which is no part of this."""
        if attached := {n for n, t in self.modules.attributes().items() if not t.is_leaf}:
            self._attached = (
                attached & self.call(sources, None, optional, record=True).attributes.keys()
            )

    def _recorded(
        self, sources: Mapping[str, Source], upstream: Upstream | None, optional: list[str]
    ) -> Run:
        """A run with its taps. One that draws random numbers is made again, to keep those too."""
        run = self.call(sources, upstream, optional, record=True)
        if not run.has_drawn or self.is_compiled:
            return run
        with DrawRecorder() as recorder:
            run = self.call(sources, upstream, optional, record=True)
        return replace(run, draws=recorder.draws)

    def call(
        self,
        sources: Mapping[str, Source],
        upstream: Upstream | None,
        optional: list[str],
        *,
        record: bool = False,
    ) -> Run:
        with repeatable(self.seed), self.modules.kept(), ExitStack() as undo:
            generators, written = generator_states(), WrittenWeights(self.modules.parameters())
            kept = self.modules.attributes() if self._attached else {}
            self.modules.set_attributes({name: kept[name].detach() for name in self._attached})
            leaves = {n: leaf_copy(t, t.dtype, t.device) for n, t in self.inputs.tensors.items()}
            with torch.set_grad_enabled(upstream is not None or self._uses_autograd):
                given = {name: writable_copy(leaf) for name, leaf in leaves.items()}
                lineages = self._lineages(given, sources)
                recorder = Recorder(
                    _Allowance().snapshot, gradients=upstream is not None, lineages=lineages
                )
                is_shy = self._is_shy
                is_watched = record and not is_shy
                undo.enter_context(written.restored(is_watched=not is_shy))
                for tensor in given.values():
                    recorder.ignore(tensor)
                written_attributes = self.modules.watch_attributes(self.modules.attributes())
                args, kwargs = arguments = self.inputs.arguments(given)
                counted = Counts.watched(self.modules, self.inputs, arguments)
                tapped = tappable(self.modules.by_name()) if record else {}
                with (
                    nullcontext() if is_shy else written,
                    recorder.recording(tapped, functions=is_watched),
                ):
                    returned = self.function(*args, **kwargs)
                held, counts = self.inputs.held(arguments), counted()
                outputs = Outputs.of(returned)
            taps = {
                n: recorder.tap(t, n, recorder.root) for n, t in outputs.tensors.items() if record
            }
            fills_gradients = any(weight.grad is not None for weight in self.modules.parameters())
            is_custom = has_custom_backward(outputs.tensors.values())
            if is_watched and not recorder.leaves_torch:  # a weight that was read must have one
                optional = [
                    n for n in optional if id(self.state[sources[n].names[0]]) not in recorder.read
                ]
            gradients = self._gradients(outputs, leaves, sources, upstream, optional)
            after = self.modules.state()
            state = {
                name: source(after)
                for name, source in sources.items()
                if source.rows is None and _may_have_changed(after.get(source.names[0]), written)
            }
            for name, tensor in (given | held).items():
                if (
                    not any(tensor is output for output in outputs.tensors.values())
                    or name in given
                ):
                    state[name] = tensor
            changed = {state_name(n): as_real(t.detach().clone()) for n, t in state.items()}
            made = {state_name(n): lineages.made(t) for n, t in state.items()}
            root = recorder.root
            writes = {n: Tap([n], changed[n], root, root, lineage=m) for n, m in made.items() if m}
            paired = {name for source in sources.values() for name in source.names}
            loose = {
                name: tensor
                for name, tensor in after.items()
                if name not in paired and type(tensor) is Tensor and tensor.layout == torch.strided
            }
            attributes = {
                n: Tap([n], as_real(snapshot(t)), root, root, lineage=lineages.made(t) or Lineage())
                for n, t in (loose | written_attributes() if record else {}).items()
            }
            counters = {name: t.detach() for name, t in self.modules.counters().items()}
            has_drawn = generator_states() != generators
        results = {
            n: on_cpu(t.detach()) for n, t in (outputs.tensors | gradients | changed).items()
        }
        is_foreign = any(
            hasattr(part, "__array__") and not isinstance(part, Tensor)
            for _, part in trees.contents(returned)
        )
        leaves_torch = recorder.leaves_torch or is_foreign
        is_altered = is_custom or recorder.has_hooks or recorder.detaches or leaves_torch
        with without_modes():
            ends = [*outputs.tensors.values(), *self.inputs.tensors.values()]
            cuts = cuts_among(recorder.taps, ends, self.inputs.batches)
        return Run(
            outputs,
            results,
            with_calls_joined(recorder.taps, self.inputs.batches, cuts),
            {name: tap for name, tap in taps.items() if tap},
            writes,
            tuple(recorder.losses),
            leaves_torch,
            is_opaque=leaves_torch or not is_watched,
            has_own_kernel=recorder.has_own_kernel,
            has_gradients=bool(gradients) or self._trains_unpaired(outputs, leaves, sources),
            fills_gradients=fills_gradients,
            has_plain_backward=is_watched and not is_altered,
            read_dtypes=frozenset(lineages.outside),
            devices=frozenset(accelerators_of([*(self.state | given | outputs.tensors).values()])),
            has_drawn=has_drawn,
            trains_outside=bool(recorder.trained - set(map(id, self.state.values()))),
            read=frozenset(recorder.read),
            counters=counters,
            counts=counts,
            cuts=cuts,
            attributes={
                name: tap
                for name, tap in attributes.items()
                if name not in self.state or not is_same(self.state[name], tap.value)
            },
        )

    def in_place_of(self, reference: Definition, state: Mapping[str, Tensor]) -> Definition:
        """The candidate as a program in any dtype, on these weights and the reference's inputs."""
        return replace(
            reference,
            function=self.function,
            modules=self.modules,
            state=state,
            select=lambda outputs: outputs.tensors,
            tables=[name for name in reference.tables if name in state],
            copied=self.written_attributes,
            renamed=self.renamed,
        )

    def _trains_unpaired(
        self, outputs: Outputs, leaves: Mapping[str, Tensor], sources: Mapping[str, Source]
    ) -> bool:
        """Whether it has a backward pass, though only for weights that the reference lacks."""
        paired = (self.state[name] for source in sources.values() for name in source.names)
        is_asked = any(tensor.requires_grad for tensor in (*leaves.values(), *paired))
        return not is_asked and any(t.requires_grad for t in outputs.tensors.values())

    def _lineages(self, given: Mapping[str, Tensor], sources: Mapping[str, Source]) -> Lineages:
        """The inputs are exact, and so is each weight that the reference will be given as it is."""
        stored = (self.state[s.names[0]] for s in sources.values() if s.rows is None)
        floats = [t for t in (*given.values(), *self.state.values()) if t.is_floating_point()]
        widest = max((tensor.itemsize for tensor in floats), default=0)
        return Lineages([*given.values(), *stored], widest, self.tf32.applies)

    @property
    def _is_shy(self) -> bool:
        """Whether watching its functions would change which kernels it runs."""
        return self.is_compiled or any(map(has_fast_path, self.modules.by_name().values()))

    def _gradients(
        self,
        outputs: Outputs,
        leaves: Mapping[str, Tensor],
        sources: Mapping[str, Source],
        upstream: Upstream | None,
        optional: list[str],
    ) -> dict[str, Tensor]:
        if upstream is None:
            return {}
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        trained = {
            n: s for n, s in sources.items() if all(self.state[o].requires_grad for o in s.names)
        }
        weights = {
            f".{own}": self.state[own] for source in trained.values() for own in source.names
        }
        unused = [f".{own}" for name in optional for own in sources[name].names if name in trained]
        found = differentiate(outputs.tensors, wanted | weights, upstream(outputs), unused)
        gradients = {gradient_name(n): found[gradient_name(n)] for n in wanted if found}
        own = {n[1:]: found[gradient_name(n)] for n in weights if gradient_name(n) in found}
        return gradients | {
            gradient_name(name): source(own)
            for name, source in trained.items()
            if own.keys() >= set(source.names)
        }


def _may_have_changed(tensor: Tensor | None, written: WrittenWeights) -> bool:
    """A large or trainable parameter is not copied just to find that it is still the same."""
    if tensor is None or not isinstance(tensor, torch.nn.Parameter):
        return tensor is not None and not tensor.requires_grad
    return tensor in written or (tensor.numel() <= 2**14 and not tensor.requires_grad)


class _Allowance:
    """Stops a recording that the estimate let through, as for large images, in time."""

    def __init__(self) -> None:
        self.bytes, self.limit = 0, limits.memory()

    def snapshot(self, tensor: Tensor) -> Tensor:
        self.bytes += tensor.numel() * (tensor.element_size() + 12)  # and the reference's beside it
        if self.bytes > self.limit:
            limits.check_memory(self.bytes, "Recording the layers", "Give a smaller batch.")
        return snapshot(tensor)
