"""What a model's layers computed for one sequence, cut out of the calls that held it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import without_function_modes, without_modes
from lab.engine.budget.promotion import dry_run, promoted
from lab.engine.tape.taps import Recorder, Tap, numbered, snapshot, tappable
from lab.errors import LabError, first_line
from lab.files import limits
from lab.frontends.consistency.arrangements import Arrangement, Call
from lab.frontends.consistency.calling import Caller, RefusedError, UncomparedError
from lab.frontends.pytorch.devices import OnCpu

_COPIES = 4  # of a run's tensors that are held at once: alone and arranged, in two precisions


@dataclass(frozen=True)
class Baseline:
    """The sequence alone. Its taps are in the order of their making, and end with the outputs."""

    taps: dict[str, Tap]
    outputs: tuple[str, ...]
    length: int

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tap.value for name, tap in self.taps.items()}


class Runner:
    """Each run starts from the model's state as the user left it, and puts that back."""

    def __init__(self, caller: Caller, seed: int) -> None:
        self.caller, self.seed = caller, seed

    @cached_property
    def zero_weights(self) -> dict[str, Tensor]:
        """Those that may silence a branch until it is trained, which a bias cannot."""
        return {
            name: weight
            for name, weight in self.caller.modules.state().items()
            if type(weight) is nn.Parameter and not name.endswith("bias")
            if weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta
            if weight.numel() and not weight.any()
        }

    @contextmanager
    def zeros_filled(self) -> Iterator[None]:
        """Gives those weights random values for a while. Their own memory is not written."""
        generator = torch.Generator().manual_seed(self.seed)
        zeros = [(weight, weight.data) for weight in self.zero_weights.values()]
        try:
            for weight, zero in zeros:
                drawn = torch.randn(zero.shape, generator=generator)
                weight.data = (drawn / max(zero.shape, default=1) ** 0.5).to(zero)
            yield
        finally:
            for weight, zero in zeros:
                weight.data = zero

    def baseline(self, alone: Arrangement, *, in_float64: bool) -> Baseline:
        (taps,) = self._recorded(alone, in_float64)
        first_names: dict[Tap, str] = {}
        for name, tap in taps.items():
            first_names.setdefault(tap, name)
        outputs = [name for name in taps if _is_output(name)]
        length = len(alone.sequence)
        by_token = [n for n in outputs if token_axis(taps[n].value.shape, length) is not None]
        if not outputs:
            raise RefusedError("it returns no floating-point tensor for a sequence")
        layers = {name: tap for tap, name in first_names.items() if name not in outputs}
        kept = by_token or outputs
        return Baseline(layers | {name: taps[name] for name in kept}, tuple(kept), length)

    def arranged(
        self, arrangement: Arrangement, baseline: Baseline, *, in_float64: bool
    ) -> dict[str, Tensor]:
        """The sequence's part of each tensor that has one, in the baseline's shape."""
        recorded = zip(arrangement.calls, self._recorded(arrangement, in_float64), strict=True)
        holding = [(call, taps) for call, taps in recorded if call.tokens]
        tensors = {}
        for name, tap in baseline.taps.items():
            if all(name in taps for _, taps in holding):
                parts = [(call, taps[name].value) for call, taps in holding]
                shape, length = tap.value.shape, baseline.length
                joined = _joined(parts, shape, length, is_pooled=False)
                if joined is None and name in baseline.outputs and _pools_alike(arrangement, shape):
                    joined = _joined(parts[-1:], shape, length, is_pooled=True)
                if joined is not None:
                    tensors[name] = joined
        if not any(tensor.is_floating_point() for tensor in tensors.values()):
            raise UncomparedError("neither its outputs nor its layers hold a value for each token")
        return tensors

    def with_nans(self, arrangement: Arrangement, *, in_float64: bool) -> set[str]:
        """The tensors that hold a NaN anywhere, be it at another token than the sequence's."""
        calls = self._recorded(arrangement, in_float64)
        return {name for taps in calls for name, tap in taps.items() if tap.value.isnan().any()}

    def _recorded(self, arrangement: Arrangement, in_float64: bool) -> list[dict[str, Tap]]:
        caller, recorded = self.caller, []
        cache: dict[str, Any] | None = {} if arrangement.is_cached else None
        modules, allowance = tappable(caller.modules.by_name()), _Allowance()
        device = torch.device("cpu") if in_float64 else caller.device
        calls = [_on_device(call, device) for call in arrangement.calls]
        precision = promoted(torch.float64) if in_float64 else nullcontext()
        host = OnCpu() if in_float64 and caller.device != device else nullcontext()
        try:
            with caller.modules.kept(), dry_run(self.seed), torch.no_grad(), precision:
                for call in calls:
                    recorder = Recorder(allowance.snapshot)
                    with recorder.recording(modules, functions=True), host:
                        returned = caller(call, cache)
                    with without_function_modes(), without_modes():
                        outputs = {
                            name: recorder.tap(tensor, name, recorder.root)
                            for name, tensor in caller.outputs(returned).items()
                        }
                    inner = {n.lstrip("."): tap for n, tap in numbered(recorder.taps).items()}
                    inner = {f"{n}." if _is_output(n) else n: tap for n, tap in inner.items()}
                    recorded.append(inner | {n: tap for n, tap in outputs.items() if tap})
                    if cache is not None:
                        cache = caller.cache_in(returned)
        except (RefusedError, LabError):
            raise
        except Exception as error:
            said = first_line(error).rstrip(".")
            raise RefusedError(f"it raises {type(error).__name__}: {said:.160}") from error
        return recorded


class _Allowance:
    """Stops a recording before it fills the memory."""

    def __init__(self) -> None:
        self._bytes, self._limit = 0, limits.memory()

    def snapshot(self, tensor: Tensor) -> Tensor:
        self._bytes += _COPIES * tensor.numel() * tensor.element_size()
        if self._bytes > self._limit:
            limits.check_memory(self._bytes, "Recording the layers", "Give shorter sequences.")
        return snapshot(tensor)


def token_axis(shape: Sequence[int], length: int) -> int | None:
    """Of a tensor of one sequence. A matrix may hold several rows for each token, one a head."""
    if length in shape:
        return list(shape).index(length)
    return 0 if len(shape) == 2 and shape[0] % length == 0 else None


def _is_output(name: str) -> bool:
    """A submodule that is itself called `output` gets a full stop after its name."""
    return name == "output" or (name.startswith("output[") and name.endswith("]"))


def _on_device(call: Call, device: torch.device) -> Call:
    fields = {name: getattr(call, name) for name in ("ids", "attention_mask", "position_ids")}
    return replace(call, **{name: t.to(device) for name, t in fields.items() if t is not None})


def _pools_alike(arrangement: Arrangement, shape: torch.Size) -> bool:
    """Whether an output that has no tokens, as a classifier's, should end as it does alone.

    Logits of shape (batch, 1, vocabulary) are the last position's, even if that is padding.
    """
    last = arrangement.calls[-1]
    if last.attention_mask is None:
        return arrangement.is_cached
    return last.tokens.stop == last.ids.shape[1] or shape[1:-1] != (1,)


def _joined(
    parts: Sequence[tuple[Call, Tensor]], shape: torch.Size, length: int, *, is_pooled: bool
) -> Tensor | None:
    """One tensor from the sequence's stretch of each call. None where the shapes do not tell."""
    stretches, axis = [], None
    for call, tensor in parts:
        if (found := _stretch(tensor, call, shape, length)) is None:
            return None
        stretch, axis = found
        if axis is None and call.ids.shape[1] != length and not is_pooled:
            return None
        stretches.append(stretch)
    if any(stretch.ndim <= (axis or 0) for stretch in stretches):
        return None
    joined = torch.cat(stretches, axis or 0)
    return joined if joined.shape == shape else None


def _stretch(
    tensor: Tensor, call: Call, shape: torch.Size, length: int
) -> tuple[Tensor, int | None] | None:
    """Axes are known by how their sizes differ from the baseline's. Gives that of the tokens."""
    if tensor.ndim != len(shape):
        return None
    (rows, tokens), found = call.ids.shape, None
    start, count = call.tokens.start, len(call.tokens)
    for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
        if size == wanted:
            continue
        if rows > 1 and size == rows * wanted and (size, wanted) != (tokens, length):
            tensor = tensor.narrow(axis, call.row * wanted, wanted)
        elif found is not None or wanted % length:
            return None
        elif (size, wanted) == (tokens, length):
            tensor, found = tensor.narrow(axis, start, count), axis
        elif size == rows * tokens * (each := wanted // length):
            first = (call.row * tokens + start) * each
            tensor, found = tensor.narrow(axis, first, count * each), axis
        else:
            return None
    return tensor, found
