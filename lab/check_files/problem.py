"""The candidate, reference and inputs that one or two files define."""

from __future__ import annotations

import ast
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import OpOverload, TorchDispatchMode
from lab.check_files.sizes import Sizes, resized, scaled_down, sizes_in
from lab.check_files.source import Source
from lab.engine.budget.promotion import repeatable
from lab.engine.tape import trees
from lab.errors import LabError
from lab.files import limits
from lab.frontends.pytorch.arguments import Inputs, as_array, as_tensor
from lab.frontends.pytorch.copies import copy_module
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.offloading import hooks_of

_REQUIRED = ("candidate", "reference", "inputs")


@dataclass(frozen=True)
class Problem:
    candidate: Any
    reference: Callable[..., Any]
    inputs: Any
    options: Mapping[str, Any]  # keywords of `lab.check` and `lab.probe`

    def cast(self, dtype: torch.dtype | None, device: str | None) -> Problem:
        """With the inputs and the candidate's weights in that dtype and on that device."""

        def moved(_: str, value: Any) -> Any:
            if not isinstance(value, Tensor | np.ndarray):
                return value
            tensor = as_tensor(value).detach()
            tensor = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
            if isinstance(value, np.ndarray):
                return as_array(tensor)
            return tensor.to(device or tensor.device).requires_grad_(value.requires_grad)

        if dtype is None and device is None:
            return self
        candidate = self.candidate
        if isinstance(candidate, nn.Module) and (
            hooks_of(candidate) or _share_weights(candidate, self.reference)
        ):
            candidate = copy_module(candidate)
        try:
            Modules(candidate).to(device=device, dtype=dtype)
            return replace(self, candidate=candidate, inputs=trees.rebuilt(self.inputs, moved))
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            raise LabError(f"device: torch cannot use {device!r} here: {error}") from None


@dataclass(frozen=True)
class Files:
    """A check file, or a KernelBench problem and the file that has its `ModelNew`."""

    first: Source
    solution: Source | None
    seed: int

    @classmethod
    def of(cls, first: Source, second: Source | None, seed: int) -> Files:
        """A problem and its solution may come in either order, or in one file."""
        if second is None:
            is_both = first.is_problem and first.is_solution and "candidate" not in first.names
            return cls(first, first if is_both else None, seed)
        is_swapped = first.is_solution and not second.is_solution
        return cls(second, first, seed) if is_swapped else cls(first, second, seed)

    def build(self, sizes: Sizes, **replaced: Any) -> Problem:
        """Run the files, with some of their sizes changed and some of their names replaced."""
        defined = self._run(sizes) | replaced
        if self.solution is None:
            self._require(defined, *_REQUIRED)
            sides = defined["candidate"], defined["reference"]
            return Problem(*sides, self._inputs(defined), self._options(defined))
        shapes: dict[str, Tensor] = {}
        with suppress(LabError), torch.device("meta"):  # before gigabytes are filled
            shapes = trees.tensors(self._inputs(defined), "get_inputs()")
        limits.check_comparison({name: tensor.numel() for name, tensor in shapes.items()})
        solved = defined
        if self.solution is not self.first:
            with _seeded(self.seed):  # as in KernelBench, it sees the problem's names
                solved = self.solution.run(resized(self.solution.tree(), sizes), defined)
        if "ModelNew" not in solved:
            raise LabError(f"{self.solution.path.name} defines no ModelNew.")
        reference = self._model(defined, defined["Model"], self.first)
        candidate = self._model(defined, solved["ModelNew"], self.solution)
        return Problem(candidate, reference, self._inputs(defined), {"gradients": False})

    def scaled_to(self, most: int) -> tuple[Sizes, str]:
        """Smaller sizes, and a sentence on them. No tensor of the full size is ever made."""
        written = sizes_in(self.first.tree())
        imports = [s for s in self.first.tree().body if isinstance(s, ast.Import | ast.ImportFrom)]
        with suppress(LabError):  # first, or a library would keep tensors that have no values
            self.first.run(ast.Module([*imports], []))
        try:
            self._elements(written, forward=True)
            forward = True
        except LabError:  # an op needs values, so only the inputs and weights can be counted
            forward = False
        try:
            sizes = scaled_down(written, lambda each: self._elements(each, forward=forward), most)
        except LabError as error:
            raise LabError(
                f"scale_to: the file's sizes cannot be measured without its values. {error}"
            ) from None
        changes = ", ".join(f"{name} from {written[name]:,} to {n:,}" for name, n in sizes.items())
        said = f"Scaled down: {changes}. The full sizes were not checked. " * bool(sizes)
        if (left := self._elements(sizes, forward=forward)) > most:
            said += f"No further size can be halved, and {left:,} elements are left."
        return sizes, said.strip()

    def _elements(self, sizes: Sizes, *, forward: bool) -> int:
        with torch.device("meta"), torch.no_grad():
            defined = self._run(sizes)
            if self.solution is None:
                self._require(defined, *_REQUIRED)
                reference = defined["reference"]
            else:
                reference = self._model(defined, defined["Model"], self.first)
            inputs = Inputs.of(self._inputs(defined), reference)
            weights = Modules(reference).floats()
            largest = _Largest()
            with self.first.blamed(), largest:
                if forward:
                    args, kwargs = inputs.arguments(inputs.tensors)
                    reference(*args, **kwargs)
        return largest.size + sum(t.numel() for t in (*inputs.tensors.values(), *weights))

    def _run(self, sizes: Sizes) -> dict[str, Any]:
        with _seeded(self.seed):
            defined = self.first.run(resized(self.first.tree(), sizes))
        if self.solution is not None:
            self._require(defined, "Model", "get_inputs")
        return defined

    def _inputs(self, defined: Mapping[str, Any]) -> Any:
        if self.solution is None and not callable(defined["inputs"]):
            return defined["inputs"]
        with _seeded(self.seed), self.first.blamed():
            return defined["inputs" if self.solution is None else "get_inputs"]()

    def _options(self, defined: Mapping[str, Any]) -> Mapping[str, Any]:
        """In a dict of their own, since a file's `mask` is more often one of its inputs."""
        if not isinstance(options := defined.get("check_options", {}), Mapping):
            raise LabError('check_options: give a dict, such as {"gradients": False}.')
        return options

    def _model(self, defined: Mapping[str, Any], kind: Any, source: Source) -> Any:
        with _seeded(self.seed), self.first.blamed():
            arguments = defined.get("get_init_inputs", list)()
        with _seeded(self.seed), source.blamed():
            return kind(*arguments)

    def _require(self, defined: Mapping[str, Any], *names: str) -> None:
        if not (missing := [name for name in names if name not in defined]):
            return
        advice = "A check file defines candidate, reference and inputs."
        if self.solution is not None:
            advice = "A KernelBench problem defines Model, get_inputs and get_init_inputs."
        elif self.first.is_problem or self.first.is_solution:
            other = "has ModelNew" if self.first.is_problem else "has Model and get_inputs"
            advice = f"It follows KernelBench's convention, so also give the file that {other}."
        raise LabError(f"{self.first.path.name} defines no {' or '.join(missing)}. {advice}")


def _share_weights(first: Any, second: Any) -> bool:
    return not Modules(first).floats().isdisjoint(Modules(second).floats())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """torch, NumPy and Python, each left as it was."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with repeatable(seed):
            random.seed(seed)
            np.random.seed(seed)
            torch.cuda.manual_seed_all(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _Largest(TorchDispatchMode):
    """The most elements that any op returns."""

    size = 0

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        self.size = max([self.size, *(tensor.numel() for tensor in tensors_in(results))])
        return results
