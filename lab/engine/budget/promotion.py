"""Running users' code in one dtype, whatever it casts to, and leaving no trace of the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from threading import RLock
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn import functional

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, floats, map_floats, tensors_in
from lab.arithmetic.decompositions import WRITTEN_OUT
from lab.arithmetic.draws import drawn, is_draw
from lab.arithmetic.internals import (
    OpOverload,
    TorchDispatchMode,
    TorchFunctionMode,
    accelerator_module,
    is_composite,
    may_compile,
    modes_restored,
    without_modes,
)
from lab.arithmetic.mode import eagerly

_LARGE = 2**14
_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_INPUT_DTYPE = ContextVar("input_dtype", default=torch.float32)

_LOCK = RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    """Borrow what threads share, such as torch's generator, and leave no mode of torch behind."""
    with _LOCK, modes_restored():
        yield


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """The same dropout on every run, with the caller's generators left as they were."""
    with exclusively(), ExitStack() as undo, torch.inference_mode(False), torch.enable_grad():
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for module, index in _device_generators():
            undo.callback(module.set_rng_state, module.get_rng_state(index), index)
        for module in {module for module, _ in _device_generators()}:
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)
        yield


def generator_states() -> list[bytes]:
    """They change when anything is drawn, on any device."""
    with without_modes():
        states = [module.get_rng_state(index) for module, index in _device_generators()]
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]


def _device_generators() -> list[tuple[Any, int]]:
    """Each device of the accelerator, as its module and index. One that is idle is not woken."""
    module: Any = accelerator_module()
    if (
        not hasattr(module, "get_rng_state")
        or not getattr(module, "is_initialized", lambda: True)()
    ):
        return []
    return [(module, index) for index in range(module.device_count())]


@dataclass(slots=True)
class Watch:
    """What the guards saw of a run."""

    was_needed: bool = False  # if they had nothing to do, later runs are quicker without them
    leaves_torch: bool = False
    needs_float64: bool = False  # where alone `dtype=x.dtype` differs from `dtype=torch.float32`


@contextmanager
def dry_run(seed: int, watch: Watch | None = None, *, undo: bool = True) -> Iterator[None]:
    """An extra run of users' code, whose writes to existing tensors are undone afterwards."""
    guard = _Undo(watch or Watch()) if undo else nullcontext()
    with repeatable(seed), eagerly() if may_compile() else nullcontext(), guard:
        yield


@contextmanager
def promoted(dtype: torch.dtype, watch: Watch | None = None) -> Iterator[None]:
    """Compute in `dtype` alone, despite casts such as `.float()` and tensors in closures."""
    watch = watch or Watch()
    with _PromoteResults(dtype, watch), _PromoteArguments(dtype, watch):
        yield


@contextmanager
def standing_for(dtype: torch.dtype) -> Iterator[None]:
    """Promoted code keeps the random numbers and cut-offs that inputs of this dtype give it."""
    token = _INPUT_DTYPE.set(dtype)
    try:
        yield
    finally:
        _INPUT_DTYPE.reset(token)


class _PromoteArguments(TorchFunctionMode):
    """Converts outside tensors early, since many functions check dtypes before they dispatch."""

    def __init__(self, dtype: torch.dtype, watch: Watch) -> None:
        super().__init__()
        self.dtype, self.watch = dtype, watch
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holds each original, and so its id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.watch.leaves_torch |= func in (Tensor.numpy, Tensor.__array__)
        if args and _is_large_weight(args[0]) and getattr(func, "__name__", "") == "__get__":
            return self.dtype if func == _GET_DTYPE else func(*args)
        if func is functional.embedding and not args[1].requires_grad:
            return func(*args, **(kwargs or {}))  # its rows are promoted once they are picked
        named = {key: map_floats(self._convert, value) for key, value in (kwargs or {}).items()}
        return func(*map_floats(self._convert, args), **named)

    def _convert(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype:
            return tensor
        if _is_large_weight(tensor):
            return tensor.to(self.dtype)
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.to(self.dtype)
        return self._copies[id(tensor)][1]


def _is_large_weight(value: Any) -> bool:
    """Such a tensor is promoted as each op reads it, and the copy is dropped."""
    return isinstance(value, nn.Parameter) and value.is_floating_point() and value.numel() > _LARGE


class _PromoteResults(TorchDispatchMode):
    """Overrules casts and factories, in custom backward passes too."""

    def __init__(self, dtype: torch.dtype, watch: Watch) -> None:
        super().__init__()
        self.dtype, self.watch = dtype, watch

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, dict(kwargs or {}))
        if (
            func is torch.ops.aten.view.dtype
            and call.tensors()
            and args[1].itemsize != args[0].itemsize
        ):
            raise TypeError("it reads the bits of a float, which are others in a wider dtype")
        asked = call.kwargs.get("dtype")
        if getattr(call.kwargs.get("device"), "type", "cpu") not in ("cpu", "meta"):
            call.kwargs["device"] = torch.device("cpu")  # as a custom backward pass may name one
        if is_draw(call):
            self.watch.was_needed = True
            self.watch.needs_float64 |= asked == self.dtype
            if asked is None or asked == self.dtype == torch.float64:  # as in `dtype=x.dtype`
                return drawn(call, _INPUT_DTYPE.get(), self.dtype)
            return drawn(call, asked, self.dtype)
        if func.is_view or call.written():
            return call.run()
        if call.name == "linalg_pinv" and call["atol"] is None and call["rtol"] is None:
            self.watch.was_needed = True
            call = call.with_argument("rtol", _default_cut_off(call["self"]))
        if asked is not None and asked.is_floating_point:
            call.kwargs["dtype"] = self.dtype
        elif asked is not None and asked.is_complex:
            call.kwargs["dtype"] = torch.promote_types(self.dtype, torch.complex64)
        is_cast = call.name == "_to_copy" and call.kwargs.get("dtype") == self.dtype
        if call.name not in kinds.LOOKUPS and not is_cast:  # which would then copy a weight twice
            call = call.map(self._convert)
        results = WRITTEN_OUT.get(call.name, call.op)(*call.args, **call.kwargs)
        self.watch.was_needed |= call.kwargs.get("dtype") != asked or any(
            tensor.dtype != self.dtype for tensor in floats(results)
        )
        return map_floats(self._convert, results)

    def _convert(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype:
            return tensor
        with without_modes():  # the modes below are to see one dtype only
            return tensor.to(self.dtype)


def _default_cut_off(matrix: Tensor) -> Tensor:
    """Below this share of the largest, `pinv` drops a singular value. It depends on the dtype."""
    eps = torch.finfo(torch.promote_types(_INPUT_DTYPE.get(), torch.float32)).eps
    with without_modes():
        return torch.tensor(eps * max(matrix.shape[-2:]), dtype=torch.float64)


class _Undo(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch
        self._own: WeakSet[UntypedStorage] = WeakSet()
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if func.is_view and is_composite(func):  # a cast of an inference tensor, which may copy it
            with self:
                return func.decompose(*call.args, **call.kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or call.name == "_unsafe_view":
            return call.run()
        written = call.written()
        for tensor in written:
            if tensor.layout == torch.strided and tensor.untyped_storage() not in self._own:
                self.watch.was_needed = True
                with without_modes():
                    self._before.append((tensor, tensor.detach().clone()))
        results = call.run()
        for tensor in tensors_in(results):
            if tensor.layout == torch.strided and not any(tensor is w for w in written):
                self._own.add(tensor.untyped_storage())
        return results

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        with without_modes():
            for tensor, before in reversed(self._before):
                if tensor.shape == before.shape:
                    tensor.data.copy_(before)
