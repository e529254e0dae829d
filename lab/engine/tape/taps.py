"""Taps: what the layers of a running model received and returned."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import (
    TorchFunctionMode,
    has_gradient_hooks,
    is_custom_op,
    is_transformed,
    version_of,
    without_function_modes,
    without_modes,
)
from lab.engine.tape import trees
from lab.engine.tape.heap import release_heap
from lab.engine.tape.lineage import Lineage, Lineages

# The torch functions that are layers in their own right, and how many arguments are activations.
_LAYERS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "embedding"), 1),
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "batch_norm"), 1),
    "scaled_dot_product_attention": 3,
}
_MATMULS = ("matmul", "__matmul__", "mm")  # layers too, where the second operand is a matrix
_ADDS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_LOSSES = ("cross_entropy", "nll_loss")
_AS_VALUES = ("numpy", "__array__", "tolist")  # ways out of torch that keep the dtype
_AS_MEMORY = ("__dlpack__", "data_ptr")
_CUTS = ("detach", "detach_", "tensor", "item", "__float__")  # no gradient passes these
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_WIDENED_AT_ONCE = 2**17
CHOICES = ("topk", "argmax", "argmin", "max", "min", "sort", "argsort")


@dataclass(eq=False)
class Frame:
    """One call of a submodule, or of a torch function within one."""

    layer: str  # the submodule; "" for the model itself
    label: str
    parent: Frame | None = None
    is_function: bool = False
    source: Tap | None = None  # its first activation, unless that is an input of the model
    calls: Counter[str] = field(default_factory=Counter)  # of functions that are layers
    is_leaf: bool = True  # it has called no submodule
    start: int = 0  # how many taps there were before it


@dataclass(eq=False)
class Tap:
    """One tensor of the candidate."""

    names: list[str]  # each layer that returned it gives it one, the innermost first
    value: Tensor
    frame: Frame  # in which it was made
    holder: Frame  # to which it was last handed
    is_result: bool = True  # of a layer, and not only an argument of one
    is_layer: bool = False  # whether a submodule returned it
    is_choice: bool = False  # whether it holds whole numbers, as indices do
    gradient: Tensor | None = None
    parts: tuple[Tap, ...] = ()  # the calls that it joins, if it is made of several
    weight: ref[Tensor] | None = None  # that a function made it with, or was handed it beside
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def fingerprint(self) -> tuple[int, str]:
        """The same for a copy in any layout."""
        parts = self.value.flatten().split(_WIDENED_AT_ONCE)
        return self.value.numel(), f"{sum(float(p.double().abs().sum()) for p in parts):.9g}"


class Recorder(TorchFunctionMode):
    """Keeps each tensor once, however many layers pass it on.

    `keep` gives what is kept of a tensor. `watch` also sees the result of every torch function.
    """

    def __init__(
        self,
        keep: Callable[[Tensor], Any],
        watch: Callable[[Tensor], object] | None = None,
        *,
        gradients: bool = False,
        lineages: Lineages | None = None,
    ) -> None:
        super().__init__()
        self.taps: list[Tap] = []
        self.root = self.frame = Frame("", "")
        self._keep, self._watch, self._gradients = keep, watch, gradients
        self._seen: dict[tuple[int, int], tuple[ref[Tensor], Tap | None]] = {}
        self._lineages = lineages
        self._product: Tap | None = None  # of the latest matmul
        self.leaves_torch = self.has_own_kernel = self.detaches = self.has_hooks = False
        self.read: set[int] = set()  # the ids of the parameters that its functions were given
        self.trained: set[int] = set()  # those among them that a gradient can reach
        self.losses: list[int] = []  # how many rows each call of a loss function was given
        self._thread = threading.get_ident()

    @contextmanager
    def recording(self, modules: Mapping[str, nn.Module], *, functions: bool) -> Iterator[None]:
        """Tap these submodules and, if asked, the torch functions that are layers."""
        with ExitStack() as stack:
            for name, module in modules.items():
                if name and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    enter = module.register_forward_pre_hook
                    stack.enter_context(enter(partial(self._enter, name), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            if functions:
                stack.enter_context(self)
            yield

    def ignore(self, tensor: Tensor) -> None:
        """For the model's own inputs."""
        self._seen[_identity(tensor)] = ref(tensor), None

    def tap(self, tensor: Any, name: str, frame: Frame, *, is_result: bool = True) -> Tap | None:
        """The tensor's tap, which is made if it has none."""
        with without_function_modes():
            if not _is_activation(tensor):
                return None
            known, tap = self._seen.get(_identity(tensor), (None, None))
            if known is None or known() is not tensor:
                tap = Tap([name], self._keep(tensor), frame, frame, is_result)
                tap.is_choice = not tensor.is_floating_point()
                if self._lineages:
                    tap.lineage = self._lineages.restart(tensor, tap)
                self.taps.append(tap)
                self._seen[_identity(tensor)] = ref(tensor), tap
                if self._gradients and tensor.requires_grad:
                    tensor.register_hook(partial(self._keep_gradient, tap))
            return tap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        name, frame = getattr(func, "__name__", ""), self.frame
        self.has_own_kernel |= name in _AS_MEMORY or is_custom_op(func)
        self.leaves_torch |= name in _AS_VALUES or self.has_own_kernel
        self.has_hooks |= name == "register_hook"
        if name in _LOSSES and args and isinstance(args[0], Tensor) and args[0].ndim:
            self.losses.append(len(args[0]))
        is_matmul = name in _MATMULS and len(args) == 2 and getattr(args[1], "ndim", 0) == 2
        first = len(self.taps)
        if activations := _LAYERS.get(name, int(is_matmul)):
            frame.calls[name] += 1
            label = f"{frame.label}.{name}".lstrip(".") + _ordinal(frame.calls[name])
            frame = Frame(frame.layer, label, frame, is_function=True)
            self._take_arguments(frame, args[:activations])
        unbiased = self._take_back_product(args) if name in _ADDS else None
        results = func(*args, **(kwargs or {}))
        if self._lineages:
            self._follow(self._lineages, func, (args, list((kwargs or {}).values())), results)
        for tensor in results if isinstance(results, tuple | list) else (results,):
            if isinstance(tensor, Tensor):
                if activations or (name in CHOICES and not tensor.is_floating_point()):
                    self.tap(tensor, frame.label if activations else f"{frame.label}.{name}", frame)
                if self._watch:
                    self._watch(tensor)
        if activations == 1 and (weight := next(tensors_in(args[1:]), None)) is not None:
            for tap in self.taps[first:]:
                tap.weight = ref(weight)
        if unbiased and (biased := self.tap(results, unbiased.name, unbiased.frame)):
            biased.weight = unbiased.weight
        if is_matmul and self.taps[first:] and self.taps[-1].is_result:
            self._product = self.taps[-1]
        return results

    def _take_back_product(self, terms: Any) -> Tap | None:
        """The last tap, if it is a matmul's that now gets its bias: `x @ w + b` is one layer."""
        if not self.taps or self.taps[-1] is not self._product or self._product.is_layer:
            return None
        with without_function_modes():
            tensors = sorted((t for t in terms if isinstance(t, Tensor)), key=Tensor.dim)
            if len(tensors) != 2 or not tensors[0].ndim == 1 < tensors[1].ndim:
                return None
            known, tap = self._seen.get(identity := _identity(tensors[1]), (None, None))
        if known is None or known() is not tensors[1] or tap is not self._product:
            return None
        del self._seen[identity]
        return self.taps.pop()

    def _follow(self, lineages: Lineages, func: Any, given: Any, results: Any) -> None:
        """Note what a function read, whether it cut a gradient off, and what it rounded to."""
        name = getattr(func, "__name__", "")
        with without_function_modes():
            arguments = list(tensors_in(given))
            made = arguments[:1] if name == "__setitem__" else list(tensors_in(results))
            if name in _CUTS or func == _GET_DATA or (made and not torch.is_grad_enabled()):
                self.detaches |= any(tensor.requires_grad for tensor in arguments)
            if not made:
                return
            parameters = [tensor for tensor in arguments if isinstance(tensor, nn.Parameter)]
            self.read.update(map(id, parameters))
            self.has_hooks |= any(map(has_gradient_hooks, parameters))
            if any(tensor.requires_grad for tensor in made):
                self.trained.update(id(tensor) for tensor in parameters if tensor.requires_grad)
            lineages.follow(name, arguments, made)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            frame = Frame(name, name, self.frame)
            self._take_arguments(frame, [leaf for _, leaf in trees.contents((args, kwargs))])
            self.frame.is_leaf, frame.start, self.frame = False, len(self.taps), frame

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        frame, self.frame = self.frame, self.frame.parent or self.root
        leaves = [(path, t) for path, t in trees.contents(output) if isinstance(t, Tensor)]
        for position, (path, tensor) in enumerate(leaves):
            name = frame.label + (path if position else "")
            if (tap := self.tap(tensor, name, frame)) and name not in tap.names:
                is_own = tap.frame.is_function and tap.frame.parent is frame and len(tap.names) == 1
                tap.names = [name] if is_own else [*tap.names, name]
            if tap:
                tap.holder, tap.is_layer, tap.is_result = self.frame, True, True
        if (
            frame.calls.total() == 1 and frame.is_leaf
        ):  # its one function's taps would only repeat it
            inner = self.taps[frame.start :]
            self.taps[frame.start :] = [t for t in inner if t.is_layer or t.is_choice]

    def _take_arguments(self, frame: Frame, arguments: Any) -> None:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        for position, tensor in enumerate(tensors):
            name = f"{frame.label}.input{_ordinal(position + 1)}"
            tap = self.tap(tensor, name, self.frame, is_result=False)
            if position == 0 and tap and tensor.is_floating_point():
                frame.source = tap

    def _keep_gradient(self, tap: Tap, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided:
            tap.gradient = self._keep(gradient)


def snapshot(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on the CPU that no mode sees being made."""
    with without_modes():
        release_heap(tensor.numel())
        dtype = dtype if tensor.is_floating_point() else None
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def tappable(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Without what lies inside a layer that takes torch's fast path, which a hook would bar."""
    closed = tuple(f"{name}." if name else "" for name, m in modules.items() if has_fast_path(m))
    return {n: m for n, m in modules.items() if not f"{n}.".startswith(closed)}


def has_fast_path(module: nn.Module) -> bool:
    """Whether torch may run the module as one fused kernel, if nothing is watching."""
    if module.training or not isinstance(
        module, nn.TransformerEncoderLayer | nn.MultiheadAttention
    ):
        return False
    return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))


def numbered(taps: Sequence[Tap]) -> dict[str, Tap]:
    """By each of their names. A submodule's later calls are `name#2` and so on."""
    calls, found = Counter[str](), {}
    for tap in taps:
        for name in tap.names:
            calls[name] += 1
            found[name if calls[name] == 1 else f"{name}#{calls[name]}"] = tap
    return found


def _ordinal(count: int) -> str:
    return f"_{count}" if count > 1 else ""


def _identity(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), version_of(tensor)


def _is_activation(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    is_wrapped = is_transformed(value)
    is_plain = not (value.is_complex() or value.is_quantized or value.is_meta or is_wrapped)
    return is_plain and value.numel() > 0
