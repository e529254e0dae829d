"""The rule table: where each aten op rounds."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, complexes, floats, plain_name, tensors_in
from lab.arithmetic.contractions import CONTRACTIONS
from lab.arithmetic.decompositions import ATTENTION, WRITTEN_OUT, steps_of
from lab.arithmetic.internals import OpOverload, cpu_kernel, is_composite

if TYPE_CHECKING:
    from lab.arithmetic.mode import ArithmeticMode

Rule = Callable[["ArithmeticMode", Call], Any]


def passive(mode: ArithmeticMode, call: Call) -> Any:
    return call.run()


def kernel(mode: ArithmeticMode, call: Call) -> Any:
    """Works wide, and rounds once on output."""
    results = mode.read(call).run()
    mode.store((results, call.written()), call)
    return results


def summing(mode: ArithmeticMode, call: Call) -> Any:
    """A kernel that errs inside too: an FFT, a distance, an interpolation or a complex sum."""
    call = mode.read(call)
    results = call.run()
    for result in (*floats(results), *complexes(results)):
        mode.add_up_inside(call, result)
    mode.store(results, call)
    return results


def exact(mode: ArithmeticMode, call: Call) -> Any:
    """Moves or selects values. A constant among them, as in a clamp at 0.1, does round."""
    numbers = [v for v in (*call.args, *call.kwargs.values()) if isinstance(v, int | float)]
    if any(number % 1 > 0 or abs(number) > 256 for number in numbers if _is_value(number, call)):
        return kernel(mode, call)
    results = mode.read(call).run()
    mode.hold((results, call.written()))
    return results


def _is_value(number: float, call: Call) -> bool:
    """Whether a number can end up in the result, unlike an axis or a size."""
    if isinstance(number, float):
        return abs(number) != float("inf")
    return any(call[name] is number for name in ("value", "fill_value", "min", "max", "s"))


def reduction(mode: ArithmeticMode, call: Call) -> Any:
    if complexes(call.args) and not call.written():
        return summing(mode, call)
    if call.written() or not call.tensors():
        return kernel(mode, call)
    total = mode.add_up(mode.read(call))
    mode.store(total, call)
    return total


def contraction(mode: ArithmeticMode, call: Call) -> Any:
    """The bias joins the accumulator's value, and the sum is rounded once."""
    if any(tensor.layout != torch.strided for tensor in tensors_in(call.args)):
        return unmodelled(mode, call)
    if complexes(call.args) and not call.written():
        return summing(mode, call)
    if not call.tensors():
        return unmodelled(mode, call)
    results = CONTRACTIONS[call.name](mode, mode.read(call))
    mode.store(results, call)
    for target in call.written():
        return target.resize_as_(results).copy_(results)
    return results


def compound(mode: ArithmeticMode, call: Call) -> Any:
    if mode.opens_compound_ops and (steps := steps_of(call.op)):
        with mode:
            return steps(*call.args, **call.kwargs)
    if call.name not in kinds.NORMS:
        return kernel(mode, call)
    results = mode.read(call).run()
    mode.store((results[0], call.written()), call)
    mode.hold(results[1:])
    return results


def attention(mode: ArithmeticMode, call: Call) -> Any:
    """One kernel with matmuls inside, which must still round their operands."""
    steps = ATTENTION[call.name]
    if (at_once := mode.attend_at_once(call)) is not None:
        return at_once
    if mode.opens_compound_ops:
        with mode:
            return steps(call)
    with mode, mode.fusing():
        results = steps(call)
    is_forward = len(results) == 2  # then the second result is a statistic, as a norm's are
    mode.store(results[:1] if is_forward else results, call)
    return results


def composite(mode: ArithmeticMode, call: Call) -> Any:
    """Autograd breaks up ops such as `linear` before a mode sees them, except in inference."""
    with mode:
        return call.op.decompose(*call.args, **call.kwargs)


def written_out(mode: ArithmeticMode, call: Call) -> Any:
    with mode:
        return WRITTEN_OUT[call.name](*call.args, **call.kwargs)


def wrapper(mode: ArithmeticMode, call: Call) -> Any:
    with mode:
        results = cpu_kernel(call.op)(*call.args, **call.kwargs)
    mode.store(results, call)
    return results


def unmodelled(mode: ArithmeticMode, call: Call) -> Any:
    results = kernel(mode, call)
    if call.tensors() or complexes(call.args):
        mode.unmodelled.add(call.name)
    return results


_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(kinds.PASSIVE, passive),
    **dict.fromkeys(kinds.EXACT, exact),
    **dict.fromkeys(kinds.KERNELS, kernel),
    **dict.fromkeys(kinds.SUMS | kinds.MEANS, reduction),
    **dict.fromkeys(kinds.FOURIER | kinds.DISTANCES | kinds.POSITIONING, summing),
    **dict.fromkeys(kinds.COMPOUND, compound),
    **dict.fromkeys(kinds.WRAPPERS, wrapper),
    **dict.fromkeys(WRITTEN_OUT, written_out),
    **dict.fromkeys(CONTRACTIONS, contraction),
    **dict.fromkeys(ATTENTION, attention),
}


@cache
def rule_for(op: OpOverload) -> Rule:
    """The rule that runs an op."""
    if is_composite(op):
        return composite
    if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler":
        return passive
    if rule := _BY_NAME.get(plain_name(op)):
        return rule
    is_simple = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    is_listed = op.overloadpacket.__name__.startswith("_foreach_")
    return kernel if is_simple or is_listed or op.namespace == "prims" else unmodelled
