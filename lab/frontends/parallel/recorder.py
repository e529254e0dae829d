"""Watching one rank's step. Nothing here communicates, so a rank that fails blocks no other."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lab.arithmetic.internals import (
    TorchFunctionMode,
    is_in_backward,
    version_of,
    without_function_modes,
)
from lab.engine.tape import trees
from lab.engine.tape.layouts import sketch
from lab.engine.tape.taps import CHOICES, snapshot
from lab.files import limits
from lab.frontends.parallel.step import Manifest, Place, Rank, key
from lab.frontends.pytorch.arguments import is_same

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_NARROW: dict[torch.dtype, Literal["bf16", "fp16"]] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}
_BACKWARD = (Tensor.backward, torch.autograd.backward)


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """By the names that they have without DDP, FSDP, checkpointing or compilation."""
    layers: dict[str, nn.Module] = {}
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.get_submodule("module")
    for name, module in model.named_modules():
        layers[".".join(part for part in name.split(".") if part not in _WRAPPERS)] = module
    return layers


def is_compiled(model: nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`. A compiled function leaves no mark."""
    marks = "_orig_mod", "_compiled_call_impl"
    return any(getattr(m, mark, None) is not None for m in model.modules() for mark in marks)


def local(tensor: Tensor) -> Tensor:
    """A copy of the values that this rank holds, of a DTensor or a pending collective too."""
    with torch.no_grad(), without_function_modes():
        held: Any = tensor.detach()
        share = 1
        if hasattr(held, "to_local"):
            for size, placement in zip(held.device_mesh.shape, held.placements, strict=True):
                share *= size if placement.is_partial("avg") else 1
            held = held.to_local()
        held = (held.wait() if hasattr(held, "wait") else held).to_dense()
        return snapshot(held / share if share > 1 else held)


class StepRecorder(TorchFunctionMode):
    """Keeps what layers receive and return, the gradients there, the losses and the gradients."""

    def __init__(self, layers: Mapping[str, nn.Module], manifest: Manifest) -> None:
        super().__init__()
        self.rank, self._layers = Rank(manifest), layers
        self._stack: list[str] = []
        self._outermost: set[str] = set()  # the layers that this pass called from outside
        self._calls = Counter[str]()
        self._seen: dict[tuple[int, int], tuple[ref[Tensor], Place | None]] = {}
        self._watched: set[int] = set()
        self._hooks, self._thread = ExitStack(), threading.get_ident()
        self._stepped: set[str] = set()  # the parameters whose optimiser has stepped
        self._bytes, self._limit = 0, limits.memory()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Each gradient is taken before its own optimiser's step, or else at the end."""
        for name, parameter in self._parameters().items():
            if (values := local(parameter)).numel() and values.is_floating_point():
                self.rank.tensors[key("sample", name)] = torch.from_numpy(sketch(values))
        before_step = self._buffers()
        with self._hooks as hooks:
            for name, layer in self._layers.items():
                if isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks
                    continue
                # Before the hooks of parallel wrappers, whose copies get only part of a gradient.
                before = partial(layer.register_forward_pre_hook, with_kwargs=True)
                hooks.enter_context(before(partial(self._enter, name), prepend=True))
                hooks.enter_context(before(partial(self._watch_parameters, name)))
                hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            with self:
                yield
        parameters = self._parameters()
        self.rank.manifest.trained += [name for name, p in parameters.items() if p.requires_grad]
        for name, parameter in parameters.items():
            self._keep_unless_cleared(name, parameter)
        for name, buffer in self._buffers().items():
            if name in before_step and not is_same(before_step[name], buffer):
                self._keep(key("written", name), buffer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD and args:
            roots = [root for _, root in trees.contents(args[0]) if isinstance(root, Tensor)]
            self.rank.manifest.losses += [float(local(t)) for t in roots if t.numel() == 1]
            if not self.rank.manifest.passes:
                self._watch_dtypes(roots)
        results = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in CHOICES and self._stack and self._is_live():
            indices = results[-1] if isinstance(results, tuple) else results
            if isinstance(indices, Tensor) and not indices.is_floating_point():
                layer = self._stack[-1]
                self._tap(indices, f"{layer}.{func.__name__}", layer, is_layer=False)
        return results

    def _watch_dtypes(self, roots: list[Tensor]) -> None:
        """Under autocast, only the gradients on the way show that the step ran in 16 bits."""

        def note(gradients: tuple[Tensor | None, ...]) -> None:
            for gradient in gradients:
                if gradient is not None and gradient.dtype in _NARROW:
                    self.rank.manifest.narrow = _NARROW[gradient.dtype]

        seen, pending = set(), [root.grad_fn for root in roots]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                self._hooks.enter_context(node.register_prehook(note))
                pending += [following for following, _ in node.next_functions]

    def _is_live(self) -> bool:
        """Not while a checkpoint computes its layers again."""
        if torch.compiler.is_compiling():
            return False
        return threading.get_ident() == self._thread and not is_in_backward()

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._is_live():
            return
        passes = self.rank.manifest.passes
        tensors = _tensors_in((args, kwargs)).values()
        is_new_pass = not self._stack and (not passes or name in self._outermost)
        if is_new_pass:
            passes.append({})
            self._outermost, self._calls, self._seen = set(), Counter(), {}
        if not self._stack:
            self._outermost.add(name)
        for position, tensor in enumerate(tensors):
            if is_new_pass:
                self._seen[id(tensor), version_of(tensor)] = ref(tensor), None
                self._keep(key("input", str(position), len(passes) - 1), tensor)
            elif tensor.is_floating_point():
                label = f"{name}.input" + (f"_{position + 1}" if position else "")
                self._tap(tensor, label, self._stack[-1] if self._stack else "", is_layer=False)
        self._stack.append(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._is_live() or not self._stack:
            return
        layer = self._stack.pop()
        for position, (path, tensor) in enumerate(_tensors_in(output).items()):
            name = (layer or "output") + (path if position else "")
            place = self._tap(tensor, name, layer, is_layer=True)
            if place and name not in place.names:
                place.names.append(name)
                place.is_layer = True

    def _tap(self, tensor: Tensor, name: str, layer: str, *, is_layer: bool) -> Place | None:
        """Each tensor is kept once, however many layers pass it on."""
        known, place = self._seen.get((id(tensor), version_of(tensor)), (None, None))
        if known is not None and known() is tensor:
            return place
        self._calls[name] += 1
        label = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        passes = self.rank.manifest.passes
        place = passes[-1][label] = Place(names=[name], layer=layer, is_layer=is_layer)
        self._seen[id(tensor), version_of(tensor)] = ref(tensor), place
        self._keep(key("activation", label, len(passes) - 1), tensor)
        if tensor.requires_grad:
            hook = partial(self._add, key("upstream", label, len(passes) - 1))
            self._hooks.enter_context(tensor.register_hook(hook))
        return place

    def _watch_parameters(self, layer: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        """After FSDP has gathered them, since those are the tensors that get gradients."""
        for name, parameter in module.named_parameters(layer, recurse=False):
            if self._is_live() and parameter.requires_grad and id(parameter) not in self._watched:
                self._watched.add(id(parameter))
                self._hooks.enter_context(parameter.register_hook(partial(self._measure, name)))

    def _measure(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            added = self.rank.manifest.added
            added[name] = added.get(name, 0.0) + float(local(gradient).double().square().mean())

    def _add(self, name: str, gradient: Tensor | None) -> None:
        """Several losses may each send a gradient back through one pass."""
        if gradient is not None and name in self.rank.tensors:
            self.rank.tensors[name] = self.rank.tensors[name] + local(gradient)
        elif gradient is not None:
            self._keep(name, gradient)

    def _before_step(self, optimiser: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        parameters = self._parameters()
        if not self._stepped and all(_gradient_of(each) is None for each in parameters.values()):
            return
        held = {id(each) for group in optimiser.param_groups for each in group["params"]}
        # Master weights stand for parameters of the model, whose gradients may be cleared next.
        may_hold_copies = not held <= set(map(id, parameters.values()))
        for name, parameter in parameters.items():
            if id(parameter) in held and name not in self._stepped:
                # A fused optimiser takes a loss scale off inside its step.
                self._keep_gradient(name, parameter, getattr(optimiser, "grad_scale", None))
                self._stepped.add(name)
            elif may_hold_copies:
                self._keep_unless_cleared(name, parameter)

    def _keep_unless_cleared(self, name: str, parameter: nn.Parameter) -> None:
        if name in self._stepped or (gradient := _gradient_of(parameter)) is None:
            return
        if key("gradient", name) not in self.rank.tensors or local(gradient).any():
            self._keep_gradient(name, parameter)

    def _keep_gradient(self, name: str, parameter: nn.Parameter, scale: Any = None) -> None:
        tensors, unreduced = self.rank.tensors, self.rank.manifest.unreduced
        if (earlier := tensors.pop(key("gradient", name), None)) is not None:
            self._bytes -= earlier.nbytes
        if (gradient := _gradient_of(parameter)) is None:
            return
        self._keep(key("gradient", name), gradient)
        if scale is not None:
            tensors[key("gradient", name)] /= float(scale)
        placements = getattr(gradient, "placements", ())
        if name not in unreduced and any(placement.is_partial() for placement in placements):
            unreduced.append(name)

    def _parameters(self) -> dict[str, nn.Parameter]:
        """A tied one goes by its first name."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for layer, module in self._layers.items():
            for name, parameter in module.named_parameters(layer, recurse=False):
                named.setdefault(id(parameter), (name, parameter))
        return dict(named.values())

    def _buffers(self) -> dict[str, Tensor]:
        """A copy of each."""
        return {
            name: local(buffer)
            for layer, module in self._layers.items()
            for name, buffer in module.named_buffers(layer, recurse=False)
            if not (buffer.is_meta or buffer.is_complex())
        }

    def _keep(self, name: str, tensor: Tensor) -> None:
        self._bytes += tensor.numel() * tensor.element_size()
        if self._bytes > self._limit:
            limits.check_memory(self._bytes, "Recording the step", "Give it a smaller batch.")
        self.rank.tensors[name] = local(tensor)


def _gradient_of(parameter: nn.Parameter) -> Tensor | None:
    """Megatron keeps it in `main_grad`."""
    return getattr(parameter, "main_grad", parameter.grad)


def _tensors_in(value: Any) -> dict[str, Tensor]:
    """Scalars are left out: a model's loss is recorded when `backward` is called on it."""
    return {
        path: part
        for path, part in trees.contents(value)
        if isinstance(part, Tensor) and part.ndim and not (part.is_complex() or part.is_nested)
    }
