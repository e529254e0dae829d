"""A candidate's own aten ops, casts included, between tensors that are known by their values."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lab
from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import OpOverload, without_dispatch, without_function_modes
from lab.engine.tape.tape import Read
from lab.engine.tape.tracing import Tracer
from lab.errors import first_line
from lab.frontends.pytorch.foreign import Foreign
from lab.frontends.pytorch.trial import Trial
from lab.reproducers.folder import UncapturedError
from lab.reproducers.programs import Data, Program, added, aten, is_equal

_TORCH, _LAB = (str(Path(package.__path__[0])) for package in (torch, lab))
_MACHINERY = tuple(str(Path(_LAB, name)) for name in ("arithmetic", "models", "reproducers"))


class Recording(Tracer):
    """Notes the values of the tape that equal some `known` tensors."""

    def __init__(self, trial: Trial, known: Mapping[str, Tensor]) -> None:
        super().__init__((), (), lambda *_: None)
        self.trial, self.known = trial, known
        self.values: dict[str, list[int]] = {name: [] for name in known}
        self.comments: dict[int, str] = {}
        self._homes: dict[int, torch.device] = {}  # of those values, which are known on the CPU
        self._names: dict[tuple[torch.Size, torch.dtype], list[str]] = {}
        for name, tensor in known.items():
            self._names.setdefault((tensor.shape, tensor.dtype), []).append(name)

    @classmethod
    def of(cls, trial: Trial, known: Mapping[str, Tensor]) -> Recording:
        """Of one more run of the candidate."""
        if trial.candidate.is_compiled:
            raise UncapturedError("it is compiled")
        if isinstance(function := trial.candidate.function, Foreign):
            raise UncapturedError(f"it is {function.framework} code")
        recording = cls(trial, known)
        try:
            with recording:
                trial.rerun()
        except Exception as error:
            raise UncapturedError(f"its ops cannot be recorded ({first_line(error)})") from error
        return recording

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        count = len(self.tape.nodes)
        if func is aten._to_copy.default:  # a reference's tape leaves casts out
            results = func(*args, **(kwargs or {}))
            self.bind(results, self.add("_to_copy", func, args, kwargs or {}, [results])[0])
        else:
            results = super().__torch_dispatch__(func, types, args, kwargs)
        if len(self.tape.nodes) > count:
            self.comments[self.tape.nodes[-1].results[0]] = _users_line()
        with without_function_modes(), without_dispatch():
            for tensor in tensors_in(results):
                if tensor.layout == torch.strided and not tensor.is_quantized:
                    self._recognise(tensor)
        return results

    def _recognise(self, tensor: Tensor) -> None:
        first = (0,) * tensor.ndim
        for name in self._names.get((tensor.shape, tensor.dtype), ()) if tensor.numel() else ():
            here, there = tensor[first].item(), self.known[name][first].item()
            if (here == there or here != here) and is_equal(self.known[name], tensor):
                self.values[name].append(value := self.value_of(tensor))
                self._homes[value] = tensor.device

    def programs(self, targets: Sequence[str], data: Data) -> Iterator[Program]:
        """A device's ops come first as the CPU's, if it has them, since anyone can run those."""
        program, devices = self._program(targets, data), self.trial.run.devices
        if devices and _runs(program.on_cpu(), data):
            yield program.on_cpu()
        homes = {value: data.homes[name] for value, name in program.leaves.items()}
        yield program.on_devices(homes | self._homes, devices)

    def _program(self, targets: Sequence[str], data: Data) -> Program:
        """What makes the targets from the other known tensors. Several are joined by token."""
        if self.flaw:
            raise UncapturedError(self.flaw.replace("the reference", "it"))
        if not all(self.values[name] for name in targets):
            raise UncapturedError("it computes outside torch's ops, or not the same each time")
        wanted = [self.values[name][0] for name in targets]
        stops = {
            value: name
            for name, values in reversed(self.values.items())
            for value in values
            if not any(self.known[name] is self.known[target] for target in targets)
            if value not in wanted
        }
        nodes = self.tape.between(stops, wanted)
        for node in nodes:
            if (space := getattr(node.aten, "namespace", "aten")) != "aten":
                raise UncapturedError(f"it calls the custom op {space}::{node.name}")
        leaves: dict[int, str] = {}
        for value in dict.fromkeys([*(v for node in nodes for v in node.reads), *wanted]):
            if value in stops:
                leaves[value] = data.add(stops[value], self.known[stops[value]], is_activation=True)
            elif value in self.tape.leaves:
                leaves[value] = self._stored(self.tape.leaves[value], data)
        if len(wanted) > 1:
            nodes.append(added(aten.cat.default, list(map(Read, wanted)), -2))
            wanted = list(nodes[-1].results)
        return Program(nodes, leaves, wanted[0], comments=self.comments)

    def _stored(self, tensor: Tensor, data: Data) -> str:
        """A tensor that no op made and no name is known for may be NumPy's result."""
        inputs, state = self.trial.inputs.tensors, self.trial.candidate.state
        upstream = [("upstream", each) for each in self.trial.definition.upstream.values()]
        named = [*inputs.items(), *upstream, *state.items()]
        named.sort(key=lambda item: item[1].data_ptr() != tensor.data_ptr())  # itself before equals
        name = next((name for name, each in named if is_equal(each, tensor)), "")
        if not name and self.trial.run.leaves_torch:
            raise UncapturedError("it computes outside torch's ops")
        return data.add(name or "constant", tensor, is_activation=name in (*inputs, "upstream"))


def _runs(program: Program, data: Data) -> bool:
    try:
        program.run(data.tensors)
    except RuntimeError:
        return False
    return True


def _users_line() -> str:
    """The line of the model's code that called the op. torch's own backward pass has none."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_engine_run_backward":
        file = frame.f_code.co_filename
        is_layer = frame.f_code.co_name == "forward" and not file.startswith(_MACHINERY)
        if is_layer or not file.startswith((_TORCH, *_MACHINERY)):
            line = linecache.getline(file, frame.f_lineno).strip()
            return f"{Path(file).name}:{frame.f_lineno}  {line}"
        frame = frame.f_back
    return "the backward pass"
