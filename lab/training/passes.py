"""One forward and backward pass.

The module runs in the run's arithmetic. The loss function runs on the CPU and in at least float32,
as it does under autocast; a loss that should be rounded too belongs in the module.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lab.backends import Backend
from lab.backends.eager import eager_in
from lab.engine.budget.promotion import repeatable
from lab.engine.tape.trees import leaves, rebuilt
from lab.errors import LabError
from lab.frontends.onnx.exporting.ports import output_tensors

Loss = Callable[..., Tensor]
OUTPUT = "output"  # the layer name of the module itself


@dataclass(frozen=True, slots=True)
class Batch:
    """The arguments of `loss(module(*inputs, **keywords), *targets)`."""

    inputs: tuple[Any, ...] = ()
    targets: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Pass:
    """What a pass computed. Gradients still carry the loss scale."""

    loss: float
    gradients: dict[str, Tensor]  # by parameter; one that the loss did not reach is absent
    outputs: list[tuple[str, Tensor]]  # by layer, in the order in which they were computed
    output_gradients: list[Tensor | None]  # of `outputs`, if they were asked for
    upstream: list[Tensor | None]  # of the module's own outputs
    unmodelled: frozenset[str]


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that training moves, by name."""
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def layer_of(parameter: str) -> str:
    """The layer that owns a parameter. One on the module itself stands for its own layer."""
    return parameter.rpartition(".")[0] or parameter


def run_pass(
    module: nn.Module,
    loss: Loss,
    batch: Batch,
    execution: Backend,
    *,
    seed: int,
    scale: float = 1.0,
    watch: bool = False,
) -> Pass:
    """Differentiate the scaled loss. `watch` also keeps the gradient at each layer's output."""
    inputs, keywords = execution.cast((batch.inputs, batch.keywords))
    mode = execution.mode(seed)
    with repeatable(seed), execution.promotion():
        with recording(module) as outputs, mode:
            output = module(*inputs, **keywords)
        wide = torch.promote_types(execution.dtype, torch.float32)
        value, upstream = _differentiate_loss(loss, output, eager_in(wide).cast(batch.targets))
        upstream = [None if g is None else g * scale for g in upstream]
        parameters = trainable(module)
        watched = [tensor for _, tensor in outputs] if watch else []
        with mode:
            found = backward(output, upstream, [*parameters.values(), *watched])
    found = [None if gradient is None else gradient.cpu() for gradient in found]
    gradients = {name: g for name, g in zip(parameters, found, strict=False) if g is not None}
    unmodelled = frozenset(getattr(mode, "unmodelled", ()))
    return Pass(value, gradients, outputs, found[len(parameters) :], upstream, unmodelled)


def infer(module: nn.Module, batch: Batch, execution: Backend) -> Any:
    """The module's output in evaluation mode."""
    inputs, keywords = execution.cast((batch.inputs, batch.keywords))
    with (
        _evaluating(module),
        repeatable(0),
        torch.no_grad(),
        execution.mode(0),
        execution.promotion(),
    ):
        return module(*inputs, **keywords)


def inference(module: nn.Module, batch: Batch, dtype: torch.dtype) -> dict[str, Tensor]:
    """The same in any dtype and by name, as a budget needs it."""
    state, inputs, keywords = eager_in(dtype).cast((state_of(module), batch.inputs, batch.keywords))
    with _evaluating(module), torch.no_grad():
        output = functional_call(module, state, inputs, keywords)
    return named_outputs(output_tensors(output).values())


def named_outputs(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {f"{OUTPUT}[{index}]" if index else OUTPUT: t for index, t in enumerate(tensors)}


def backward(output: Any, upstream: list[Tensor | None], of: list[Tensor]) -> list[Tensor | None]:
    """The gradients of some tensors, given those of the output's differentiable leaves."""
    pairs = zip(differentiable(output), upstream, strict=True)
    reached = [(y, g.to(y.dtype).to(y.device)) for y, g in pairs if g is not None]
    ys, gs = zip(*reached, strict=True)
    found = torch.autograd.grad(ys, of, gs, allow_unused=True)
    return [None if g is None else g.to_dense() for g in found]


def differentiable(tree: Any) -> list[Tensor]:
    """The tensors in a nested output that carry a gradient."""
    return [leaf for _, leaf in leaves(tree) if _carries_gradient(leaf)]


def copy_state(source: nn.Module, target: nn.Module) -> None:
    """Copy the parameters and buffers that have the same name and shape in both modules."""
    tensors = state_of(source)
    with torch.no_grad():
        for name, tensor in state_of(target).items():
            if name in tensors and tensors[name].shape == tensor.shape:
                tensor.copy_(tensors[name].cpu().to(tensor.dtype))


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, by name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@contextmanager
def recording(module: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """Collect the differentiable outputs of every layer while the module runs."""
    outputs: list[tuple[str, Tensor]] = []

    def keep(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        outputs.extend((name, tensor) for tensor in differentiable(output))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(partial(keep, name or OUTPUT)))
        yield outputs


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer has the flag that it had."""
    flags = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, flag in flags.items():
            layer.training = flag


def _carries_gradient(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _differentiate_loss(
    loss: Loss, output: Any, targets: tuple[Any, ...]
) -> tuple[float, list[Tensor | None]]:
    def cut(_: str, leaf: Any) -> Any:
        if not _carries_gradient(leaf):
            return leaf.cpu() if isinstance(leaf, Tensor) else leaf
        wide = torch.promote_types(leaf.dtype, torch.float32)
        return leaf.detach().cpu().to(wide).requires_grad_()

    detached = rebuilt(output, cut)
    value = loss(detached, *targets)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise LabError(f"loss: it should return a tensor of one number, not {found}. Reduce it.")
    sources = differentiable(detached)
    if not sources or not value.requires_grad:
        raise LabError(
            "loss: it has no gradient with respect to the module's weights. The module should "
            "return tensors, alone or in containers or objects, and nothing should detach them."
        )
    return value.item(), list(torch.autograd.grad(value, sources, allow_unused=True))
