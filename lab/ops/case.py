"""A case is an op with its settings and tensors decided: what every candidate is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic import fused
from lab.arithmetic.internals import without_modes
from lab.arithmetic.mode import active_mode
from lab.arithmetic.rounding import round_tensor
from lab.errors import LabError, first_line
from lab.files import limits
from lab.formats import Format
from lab.frontends.pytorch.gradients import differentiate
from lab.ops.inputs import Inputs, Role
from lab.ops.op import Form, Op, Source, Tensors, altered, op_for
from lab.requests import Comparison, Settings

Function = Callable[[Tensors], Tensors]
"""A form with its settings bound."""

UPSTREAM = "dout"  # the gradient that arrives at the first result
LABEL = "label"  # where one is given, the first result is the mean squared distance to it


@dataclass(frozen=True)
class Case:
    """Its tensors are float64, and its request has their sizes."""

    op: Op[Any]
    request: Comparison
    tensors: Tensors
    roles: Mapping[str, Role]
    upstream: Tensor
    published: Mapping[str, Any] = field(default_factory=dict)
    exact: Collection[str] = ()  # the inputs that are read as they are, in any arithmetic

    @property
    def variants(self) -> tuple[str, ...]:
        return self.request.variants or tuple(self.op.variants)

    def named(self, *roles: Role) -> list[str]:
        """The floating-point inputs that have these roles."""
        floats = [name for name, tensor in self.tensors.items() if tensor.is_floating_point()]
        return [name for name in floats if self.roles[name] in roles]

    def rounded(self, storage: Format, names: Collection[str] | None = None) -> Case:
        """The case with these inputs as a device would store them. By default, all are."""
        names = self.named("data", "parameter", "state") if names is None else names
        tensors = self.tensors | {name: round_tensor(self.tensors[name], storage) for name in names}
        return replace(self, tensors=tensors, upstream=round_tensor(self.upstream, storage))

    def overflowing(self, storage: Format, *roles: Role) -> list[str]:
        """The inputs with these roles that the format cannot hold."""
        given = {name: self.tensors[name] for name in self.named(*roles)}
        return [
            name
            for name, tensor in given.items()
            if (round_tensor(tensor, storage).isfinite() != tensor.isfinite()).any()
        ]

    def bind(self, form: Form) -> Function:
        return bind(form, self.request)

    def cast(self, dtype: torch.dtype, device: str = "cpu") -> Tensors:
        """Fresh copies of the inputs, of which the data and parameters require a gradient."""
        tensors, differentiated = {}, self.named("data", "parameter")
        for name, tensor in self.tensors.items():
            if name in self.exact:
                tensor = _exact_copy(tensor, dtype)
            else:
                tensor = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            # It moves after the cast, since not every device has float64.
            tensors[name] = tensor.to(device).requires_grad_(name in differentiated)
        return tensors

    def run(self, function: Function, dtype: torch.dtype, device: str = "cpu") -> Tensors:
        """Outputs, gradients and updated state, from one forward and one backward pass."""
        tensors = self.cast(dtype, device)
        leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        with torch.enable_grad():
            results = function(tensors)
        gradients = differentiate(results, leaves, {next(iter(results)): self.upstream})
        return {name: tensor.detach() for name, tensor in {**results, **gradients}.items()}

    def program(self, form: Form) -> Callable[[torch.dtype], Tensors]:
        """A form on these inputs, as the verdict takes it."""
        return lambda dtype: self.run(self.bind(form), dtype)

    def mistake_effect(self, variant: str) -> float:
        """How far the planted mistake moves any result, against its size: 0 if it moves none."""
        right = self.program(self.op.form(variant))(torch.float64)
        try:
            wrong = self.program(self.op.form(variant, self.request))(torch.float64)
            shares = [(wrong[n] - t).norm() / (t.norm() + 1e-3) for n, t in right.items()]
        except Exception:  # it breaks the form outright
            return math.inf
        effect = float(torch.stack(shares).nan_to_num(math.inf).max())
        return effect if effect > 1e-9 else 0.0


def _exact_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in at least float32, which the active arithmetic will read without rounding it."""
    with without_modes():
        copy = tensor.to(torch.promote_types(dtype, torch.float32), copy=True)
    if mode := active_mode():
        mode.hold(copy)
    return copy


def bind(form: Form, request: Comparison) -> Function:
    """A form as a function of the tensors alone."""

    def function(tensors: Tensors) -> Tensors:
        results = form(tensors, request)
        if LABEL not in tensors:
            return results
        loss = fused(_mean_squared_error, next(iter(results.values())), tensors[LABEL])
        return {"loss": loss, **results}

    return function


def _mean_squared_error(output: Tensor, label: Tensor) -> Tensor:
    return (output - label).square().mean()


def make_case(request: Comparison, source: Source | None = None) -> Case:
    """The case that a request describes, with the settings and tensors that a source fixes."""
    op, given = op_for(request), {}
    if source is not None:
        given = {name: _as_tensor(values) for name, values in source.tensors.items()}
        request = _adopt(op, request, source.settings, given)
    limits.check_comparison(request.tensor_sizes())
    inputs = Inputs(request, given)
    with torch.no_grad():
        op.inputs(request, inputs)
        output = _first_output(op, request, inputs.tensors)
    if LABEL in given:
        inputs.add(LABEL, output)
        output = output.new_zeros(())
    constant = request.upstream_gradient
    if constant is None and LABEL not in given:
        upstream = inputs.sample(UPSTREAM, output.shape)
    else:
        upstream = torch.full(
            output.shape, 1 if constant is None else constant, dtype=torch.float64
        )
    upstream, published = inputs.choose(UPSTREAM, upstream), source.published if source else {}
    return Case(op, request, inputs.tensors, inputs.roles, upstream, published)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    return torch.tensor(values, dtype=torch.float64)


def _adopt(
    op: Op[Any], request: Comparison, settings: Mapping[str, Any], given: Tensors
) -> Comparison:
    """The request that would draw tensors of the given shapes."""
    fields = type(request).model_fields
    # What the page hid must not reach the case.
    hidden = {name: info.default for name, info in fields.items() if not request.applies(name)}
    # A request with a file may have no candidates, which one without a file may not.
    changes = {**hidden, "inputs": "normal", "file": None, "candidates": ("fp32",)}
    for name, value in settings.items():
        current = getattr(request, name)
        changes[name] = current.replace(**value) if isinstance(current, Settings) else value
    if op.implied is not None:
        changes |= op.implied(given, altered(request, **changes))
    return altered(request.replace(**changes), candidates=request.candidates)


def _first_output(op: Op[Any], request: Comparison, tensors: Tensors) -> Tensor:
    try:
        results = op.definition(dict(tensors), request)
    except LabError:
        raise
    except Exception as error:
        raise LabError(f"The definition of {request.kind} fails: {first_line(error)}.") from error
    if not isinstance(results, dict) or not results:
        raise LabError(f'The definition of {request.kind} must return a dict, such as {{"y": y}}.')
    return next(iter(results.values()))
