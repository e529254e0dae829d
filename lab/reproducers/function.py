"""A candidate as a whole, on inputs that are cut down by calling both sides again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lab.engine.budget.promotion import repeatable
from lab.engine.budget.reference import Reference
from lab.engine.tape import trees
from lab.engine.tape.masks import Mask
from lab.engine.tape.trace import UntraceableError, trace
from lab.errors import LabError
from lab.frontends.pytorch.arguments import writable_copy
from lab.frontends.pytorch.trial import Trial
from lab.reproducers.calls import CallWriter, places
from lab.reproducers.folder import UncapturedError
from lab.reproducers.pairs import Pair, call_program, masked, part, reference_program
from lab.reproducers.programs import Data, Program
from lab.reproducers.recording import Recording
from lab.reproducers.shrinking import Case, Cut, widened
from lab.results import gradient_name, role_of, state_name


@dataclass
class Whole(Case):
    trial: Trial
    name: str  # of the result that differs
    is_live = True

    def __post_init__(self) -> None:
        trial, name = self.trial, self.name
        self.tensors = self.activations = trial.inputs.tensors
        self._reference = Reference(
            lambda dtype: {name: trial.finish(name, trial.definition(dtype)[name])},
            trial.arithmetic,
            trial.seed,
        )
        self.got = widened(trial.finish(name, trial.run.results[name]))
        self.expected = self._reference.expected[name]

    def cut(self, cut: Cut) -> Whole:
        trial, inputs = self.trial, copy(self.trial.inputs)
        inputs.tensors = {
            name: part(tensor.detach(), cut, True).requires_grad_(tensor.requires_grad)
            for name, tensor in inputs.tensors.items()
        }
        kept = trial.mask.kept
        mask = Mask(None if kept is None else part(kept[..., None], cut, True)[..., 0])
        sides = trial.candidate.function, trial.definition.function
        settings = trial.arithmetic, trial.seed
        smaller = Trial(*sides, inputs, *settings, gradients=trial.gradients, mask=mask)
        return replace(self, trial=smaller)

    def budget(self) -> Reference:
        return self._reference

    def recorded(self, data: Data) -> Program:
        """The candidate's ops."""
        recording = Recording.of(self.trial, {"result": self.trial.run.results[self.name]})
        for each in recording.programs(["result"], data):
            program, got = self._masked(each, data).run(data.tensors)
            if self.is_like(widened(got)):
                return program
        raise UncapturedError("its recorded ops give another result than it does")

    def paired(self, candidate: Program, data: Data) -> Pair | None:
        """With the reference's ops, if it has a tape that gives what it does."""
        trial = self.trial
        dtype = torch.float64 if trial.arithmetic.storage == "fp64" else torch.float32
        try:
            found = trace(trial.definition.traceable(trial.mask), trial.seed, dtype)
            names = {value: name for name, value in found.weights.items()}

            def label(value: int) -> tuple[str, bool]:
                return f"reference_{names.get(value, 'constant')}", value in found.tape.activations

            program = self._masked(reference_program(found.whole([self.name]), label, data), data)
            given = data.tensors, data.activations, trial.arithmetic, trial.seed
            pair = Pair(candidate, program, *given)
        except (UntraceableError, LabError, RuntimeError):
            return None
        return pair if self.tolerance.excess(pair.expected) < 0.1 else None

    def imported(self, data: Data, why: str) -> Program:
        """A call of the candidate itself."""
        trial = self.trial
        tensors = {name: tensor.detach() for name, tensor in trial.inputs.tensors.items()}
        spelt = {n: data.add(n, t, is_activation=True) for n, t in tensors.items()}
        names = {id(tensors[name]): each for name, each in spelt.items()}
        writer = CallWriter(trial.candidate.function, names)
        trained = [spelt[n] for n, t in trial.inputs.tensors.items() if t.requires_grad]
        lines = [f"{name}.requires_grad_()" for name in trained if trial.gradients]
        lines.append(writer.call(*trial.inputs.arguments(tensors)))
        outputs = self._places(tensors)
        if role_of(self.name) == "output":
            lines.append(f"return {outputs[self.name]}")
        elif role_of(self.name) == "state":
            lines.append(f"return {self._owner(spelt, state_name, why)}")
        else:
            drawn = {n: g for n, g in trial.definition.upstream.items() if n in outputs}
            for name, gradient in drawn.items():
                like = trial.run.outputs.tensors[name]
                names[id(gradient)] = data.add("upstream", gradient.to(like), is_activation=True)
            roots = ", ".join(f"({outputs[n]}, {names[id(g)]})" for n, g in drawn.items())
            lines += [
                f"roots, upstream_ = zip(*(pair for pair in [{roots}] if pair[0].requires_grad))",
                f"leaf = {self._owner(spelt, gradient_name, why)}",
                "return torch.autograd.grad(roots, leaf, upstream_, materialize_grads=True)[0]",
            ]
        call = writer.written(trial.seed, trial.gradients, lines, why)
        program = call_program(call, writer.parameters, data, trial.run.devices)
        return self._masked(program, data).run(data.tensors)[0]

    def _places(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """The code that gives each output as the check saw it."""
        trial = self.trial
        args, kwargs = trial.inputs.arguments({n: writable_copy(t) for n, t in tensors.items()})
        with repeatable(trial.seed), trial.candidate.modules.kept(), torch.no_grad():
            returned = trial.candidate.function(*args, **kwargs)
        codes = {id(value): code for code, value in places(returned)}
        found = {}
        for name, value in trees.leaves(returned, "output"):
            code = codes.get(id(value), "output")
            code = code if isinstance(value, Tensor) else f"torch.as_tensor({code})"
            is_complex = isinstance(value, Tensor) and value.is_complex()
            found[name] = f"torch.view_as_real({code})" if is_complex else code
        return found

    def _owner(self, spelt: Mapping[str, str], naming: Callable[[str], str], why: str) -> str:
        """The code for the input or weight whose gradient or update differs."""
        if code := next((each for name, each in spelt.items() if naming(name) == self.name), ""):
            return code
        module, state = self.trial.candidate.function, self.trial.candidate.state
        source = next((s for n, s in self.trial.sources.items() if naming(n) == self.name), None)
        if source is not None and isinstance(module, torch.nn.Module):
            for name, tensor in module.state_dict(keep_vars=True).items():
                if source(state) is tensor:
                    return f"culprit.CANDIDATE.state_dict(keep_vars=True)[{name!r}]"
        raise UncapturedError(f"{why}, and a script cannot reach {self.name}")

    def _masked(self, program: Program, data: Data) -> Program:
        kept = self.trial.mask.in_result(self.name, self.got.shape).kept
        return masked(program, None if self.kind[0] else kept, data)
