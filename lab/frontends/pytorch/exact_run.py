"""The candidate itself in float64, where rounding is gone and only its formula is left."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lab.arithmetic.calls import floats
from lab.arithmetic.internals import TorchFunctionMode, without_function_modes
from lab.arithmetic.mode import active_mode
from lab.arithmetic.precision import Precision
from lab.engine.budget.reference import Tensors, in_float64
from lab.engine.budget.residual import Residual, difference
from lab.engine.causes.exact import ExactRun
from lab.engine.judge.measures import error_in_roundoffs, relative_error
from lab.engine.tape import trees
from lab.engine.tape.pieces import with_calls_joined
from lab.engine.tape.taps import Recorder, Tap, numbered, snapshot, tappable
from lab.engine.tape.weights import are_equal
from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.pytorch.definition import Definition
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.references import referred
from lab.frontends.pytorch.trial import Trial

_NARROW = re.compile("half|float16|float8")


def exact_run(trial: Trial, residual: Residual) -> ExactRun | None:
    """None where it would prove nothing: the candidate stores or rounds values, or may do."""
    arithmetic, own = trial.arithmetic, trial.candidate.state
    is_plain = arithmetic.operands == arithmetic.storage != "fp64" and arithmetic.sums_natively
    is_paired = all(name in trial.sources and trial.sources[name].names == (name,) for name in own)
    is_seen = not trial.run.leaves_torch or _is_pure_array_code(trial)
    if not (is_seen and is_plain and is_paired):
        return None
    reference, budgets, names = residual.reference, residual.budgets, list(residual.errors)
    state = {name: trial.definition.state[name] for name in own}
    if isinstance(arithmetic, Precision) and any(
        arithmetic.format_of(name, weight) and not are_equal(weight, state[name])
        for name, weight in own.items()
    ):
        return None  # the run would be given quantised weights that the candidate lacks
    candidate = trial.candidate.in_place_of(trial.definition, state)
    watcher = _Watcher(trial)
    results = _run(trial, candidate, watcher)
    expected = {n: t for n, t in reference.expected.items() if n in names and t.is_floating_point()}
    if (
        not results
        or not expected
        or any(results.get(n, t[None]).shape != t.shape for n, t in expected.items())
    ):
        return None
    whole_numbers = (name for name in names if name not in expected)
    if not all(
        n in results and torch.equal(results[n], reference.expected[n]) for n in whole_numbers
    ):
        return None  # its floats would say nothing of those
    sizes = {
        name: error_in_roundoffs(results[name], tensor, arithmetic, budgets[name].noise)
        for name, tensor in expected.items()
    }
    name = max(sizes, key=sizes.__getitem__, default="")
    if not name:
        return None
    size = sizes[name]
    if size > 1:
        noise = budgets[name].noise
        ports = (
            error_in_roundoffs(port[name], expected[name], arithmetic, noise)
            for port in reference.ports()
        )
        size /= 1 + T.widening * max(ports)
    if size > 1 and not _persists(
        trial, candidate, name, difference(results[name], expected[name])
    ):
        return None
    error = relative_error(results[name], expected[name])
    return ExactRun(
        {n: results[n] for n in names if n in results}, name, size, error, watcher.casts
    )


def _is_pure_array_code(trial: Trial) -> bool:
    """Whether code outside torch has only its inputs, so that it holds no rounded weights.

    It may work in float32 whatever it is given, which is exact enough only beside 16 bits.
    """
    held = (
        leaf for _, value in referred(trial.candidate.function) for _, leaf in trees.leaves(value)
    )
    has_weights = trial.state or any(
        hasattr(leaf, "__array__") and not callable(leaf) for leaf in held
    )
    is_narrow = trial.arithmetic.storage_format.bits < 32
    return is_narrow and not has_weights and not trial.run.has_own_kernel


def unrounded_taps(trial: Trial) -> dict[Tap, Tensor]:
    """What each tap holds when the candidate runs in float64. Empty where that proves nothing."""
    arithmetic, candidate, run = trial.arithmetic, trial.candidate, trial.run
    paired = {name for source in trial.sources.values() for name in source.names}
    has_rounded_buffer = any(
        name not in paired and not isinstance(tensor, nn.Parameter) and tensor.itemsize < 4
        for name, tensor in candidate.state.items()
    )
    is_plain = arithmetic.operands == arithmetic.storage and arithmetic.sums_natively
    if run.is_opaque or has_rounded_buffer or not is_plain:
        return {}
    definition = replace(trial.definition, wanted=(), upstream={})
    program = candidate.in_place_of(definition, candidate.state).without_copies
    # Float32 keeps far more of a formula's error than 16 bits can hide.
    keep = partial(snapshot, dtype=torch.float32)
    recorder, watcher = Recorder(keep), _Watcher(trial, shares_weights=True)

    @contextmanager
    def forward() -> Iterator[None]:
        with watcher, recorder.recording(tappable(candidate.modules.by_name()), functions=True):
            yield

    try:
        outputs = in_float64(partial(program, forward=forward), trial.seed)
    except Exception:  # a candidate owes us only its own dtype
        return {}
    if watcher.reads_rounded:
        return {}
    wide = numbered(with_calls_joined(recorder.taps, trial.inputs.batches, run.cuts))
    found = {tap: wide[name].value for name, tap in numbered(run.taps).items() if name in wide}
    found |= {tap: keep(outputs[name]) for name, tap in run.output_taps.items() if name in outputs}
    return {tap: tensor for tap, tensor in found.items() if tensor.shape == tap.value.shape}


def _persists(trial: Trial, candidate: Definition, name: str, error: Tensor) -> bool:
    """Moved inputs keep a wrong formula's error, and scramble that of rounding or of a tie."""
    generator = torch.Generator().manual_seed(trial.seed)
    step = 2 * trial.arithmetic.storage_format.unit_roundoff

    def moved(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.layout != torch.strided:
            return x
        values, noise = on_cpu(x).detach().double(), torch.randn(2, *x.shape, generator=generator)
        typical = values.abs().median() if x.numel() else 0
        return (values + step * (values.abs() * noise[0] + typical * noise[1] / 64)).requires_grad_(
            x.requires_grad
        )

    inputs = trial.inputs.holding({key: moved(x) for key, x in trial.inputs.tensors.items()})
    actual, expected = (
        _run(trial, replace(each, inputs=inputs), _Watcher(trial))
        for each in (candidate, trial.definition)
    )
    if not actual or not expected or not actual[name].shape == expected[name].shape == error.shape:
        return False
    again = difference(actual[name], expected[name])
    return bool((again - error).norm() < error.norm() / 2)


def _run(trial: Trial, definition: Definition, watcher: _Watcher) -> Tensors | None:
    def watched(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with watcher:
                return function(*args, **kwargs)

        return call

    try:
        results = in_float64(replace(definition, function=watched(definition.function)), trial.seed)
    except Exception:  # a candidate owes us only its own dtype
        return None
    return None if watcher.reads_rounded else trial.masked(results)


class _Watcher(TorchFunctionMode):
    """Notices values that were rounded before the run, or that an emulation rounds within it."""

    reads_rounded = casts = False

    def __init__(self, trial: Trial, *, shares_weights: bool = False) -> None:
        super().__init__()
        self._bits = trial.arithmetic.storage_format.bits
        self._shares_weights = shares_weights  # which are then promoted only as an op reads them

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            given = (*args, *(kwargs or {}).values())
            self.reads_rounded |= bool(active_mode()) or any(map(self._is_rounded, floats(given)))
        names = [getattr(func, "__name__", ""), *(str(a) for a in given if type(a) is torch.dtype)]
        self.casts |= torch.is_autocast_enabled("cpu") or any(map(_NARROW.search, names))
        return func(*args, **(kwargs or {}))

    def _is_rounded(self, tensor: Tensor) -> bool:
        is_weight = self._shares_weights and isinstance(tensor, nn.Parameter)
        return 8 * tensor.itemsize <= self._bits and not is_weight
