"""Noise of rounding's size after each primitive op: one sample of what rounding might do."""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import hypot, inf, prod, sqrt
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, complexes
from lab.arithmetic.contractions import CONTRACTIONS
from lab.arithmetic.products import Product, quantise_operands
from lab.engine.budget.audit import describe
from lab.engine.budget.inner_sums import inner_spread
from lab.engine.budget.jitter import jitter, scatter
from lab.engine.budget.long_attention import attention_spread, count_scores
from lab.engine.budget.pooling import pooled
from lab.engine.budget.tables import WideTables, is_on_grid
from lab.engine.budget.units import outliers, safe_unit
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import Format, format_of, get_format
from lab.requests import Arithmetic

_FP32 = get_format("fp32")
_LAYERS = CONTRACTIONS.keys() - {"convolution_backward"}  # what a kink may follow
_PLAIN_OPERANDS = ("tf32", "fp16", "bf16")  # the others come with a scale of their own
# Against rounding to nearest. A directed mode's errors are twice as large, and all of one sign.
_SPREAD_OF_MODE = {"nearest_even": 1.0, "nearest_away": 1.0, "stochastic": sqrt(2)}


class Noise(WideTables):
    """Two runs with one seed and opposite gains get opposite noise everywhere.

    `spreads` carries from sample to sample the noise levels that are costly to find.
    """

    opens_compound_ops = True

    def __init__(
        self, arithmetic: Arithmetic, seed: int, gain: float, spreads: dict[Any, Tensor]
    ) -> None:
        super().__init__(arithmetic)
        self.gain = gain * _SPREAD_OF_MODE.get(arithmetic.rounding, 2.0)
        if self.storage.bits == 64:
            self.gain *= 2  # the reference errs as much as the candidate
        self.overflow: str | None = None  # the first op whose result leaves the storage format
        self._seed = seed << 24
        self._draws = count(1)
        self._spreads = spreads

    def rounded(self, tensor: Tensor) -> Tensor:
        stored = format_of(tensor.dtype)
        if stored.bits < 32 or self.storage.holds(stored):
            return tensor  # rounded already
        # Keyed by value, so that every read of a weight sees the same noise.
        copy = tensor.clone()
        jitter(copy, self.storage, self.gain, self._seed, by_value=True)
        return copy

    def round_result(self, tensor: Tensor, to: Format, call: Call | None) -> None:
        if call and _selects(call):
            return
        gain = self.gain * (_inner_error(call, tensor) if call and to.bits >= 32 else 1.0)
        overflowed = jitter(tensor, to, gain, self._draw())
        if overflowed and call and self.overflow is None and self._in_range(call, to):
            self.overflow = describe(call)
        if call and call.name == "erf" and to.bits >= 32:
            self._scatter(tensor, lambda: torch.full_like(tensor, T.erf * to.unit_roundoff))
        if call and call.name in _LAYERS and to.bits < 32 and tensor.numel() >= T.few:
            self._scatter(tensor, lambda: _near_zero(tensor, to))

    def store(self, results: Any, call: Call | None = None) -> None:
        super().store(results, call)
        for tensor in {id(t): t for t in complexes(results)}.values():
            self._round_complex(tensor, self.working_format, call)

    def add_up_inside(self, call: Call, result: Tensor) -> None:
        roundoff = min(_FP32.unit_roundoff, self.storage.unit_roundoff)
        if result.numel() and not _selects(call):
            self._scatter(result, lambda: roundoff * inner_spread(call, result))

    def attend_at_once(self, call: Call) -> tuple[Tensor, ...] | None:
        """A long input's scores are too many to add noise to, so their effect is derived."""
        is_plain = self.arithmetic.operands == self.arithmetic.storage and not self.is_fused
        if "backward" in call.name or not is_plain or count_scores(call) <= T.scores:
            return None
        call = self.read(call)
        output, logsumexp = call.run()
        self._scatter(output, lambda: attention_spread(call, output, logsumexp, self.arithmetic))
        self.store(output)
        self.hold(logsumexp)
        return output, logsumexp

    def disturb(self, tensor: Tensor, terms: int) -> None:
        """In place, at the edge of code whose ops are unseen and whose sums have so many terms."""
        roundoff = self.storage.unit_roundoff
        sums = T.add_error * sqrt(terms) * self.arithmetic.accumulator_roundoff
        steps = T.approximation if self.storage.bits >= 32 else T.unseen_steps
        roundings = hypot(steps, sums / (T.rounding_error * roundoff))
        jitter(tensor, self.storage, self.gain * roundings, self._draw())

    def perturb(self, tensor: Tensor, spread: Callable[[], Tensor]) -> None:
        """In place, for a step that knows the size of its own error. No mode may be active."""
        self._scatter(tensor, spread)

    def _round_complex(self, tensor: Tensor, to: Format, call: Call | None) -> None:
        """Sums round each part. In a product the parts cancel, and err as the modulus does."""
        if call is None or call.name in ("add", "sub"):
            jitter(torch.view_as_real(tensor), to, self.gain, self._draw())
            return
        roundings = _inner_error(call, tensor) if to.bits >= 32 else 1.0
        level = T.rounding_error * to.unit_roundoff * roundings
        self._scatter(tensor, lambda: level * tensor.abs())

    def multiply(self, product: Product, a: Tensor, b: Tensor) -> Tensor:
        if self.is_in_table:
            return product.native(a, b)
        total = product.native(*self._operands(product, a, b))
        length, norm_of_terms = product.length(a, b), partial(_norm_of_terms, product.native, a, b)
        self._accumulate(total, length, self.arithmetic.accumulator_roundoff, norm_of_terms)
        self._round_in_parts(total, length, norm_of_terms)
        return total

    def add_up(self, call: Call) -> Tensor:
        total: Tensor = call.run()
        x = call.args[0]
        length = _length(call, total, x)
        weight = 1 / length if call.name in kinds.MEANS else 1
        roundoff = min(_FP32.unit_roundoff, self.storage.unit_roundoff)
        if self.arithmetic.sums_stepwise:
            roundoff = self.arithmetic.accumulator_roundoff

        def norm_of_terms() -> Tensor:
            unit = safe_unit(float(x.abs().nan_to_num(0, 0, 0).max()))
            squares: Tensor = call.op((x / unit).square(), *call.args[1:], **call.kwargs)
            return (weight * squares).sqrt() * unit

        self._accumulate(total, length, roundoff, norm_of_terms)
        self._round_in_parts(total, length, norm_of_terms)
        return total

    def _round_in_parts(
        self, total: Tensor, length: int, norm_of_terms: Callable[[], Tensor]
    ) -> None:
        """A port may store each term or micro-batch, and err by a rounding of a typical result.

        A sum that cancels needs many neighbours to learn that size from, so this is for a few sums.
        """
        if total.numel() < T.few and length > 1 and not self.is_fused:
            level = T.rounding_error * self.storage.unit_roundoff
            self._scatter(total, lambda: level * norm_of_terms())

    def _accumulate(
        self, total: Tensor, length: int, roundoff: float, norm_of_terms: Callable[[], Tensor]
    ) -> None:
        """Each of K adds rounds the running sum, whose mean square is sum(t^2) / 2 + y^2 / 3."""
        level = T.add_error * roundoff * sqrt(length - 1) if length > 1 else 0.0
        accumulator = self.arithmetic.accumulator_format
        # A subnormal running sum errs as much as the least normal one.
        floor = accumulator.min_normal if self.arithmetic.sums_stepwise else 0.0

        def spread() -> Tensor:
            terms = norm_of_terms()
            running = torch.hypot(terms / sqrt(2), total / sqrt(3))
            return level * torch.hypot(running, (terms > 0).to(running.dtype) * floor)

        if level > self.storage.unit_roundoff / 32:
            self._scatter(total, spread)

    def _operands(self, product: Product, a: Tensor, b: Tensor) -> list[Tensor]:
        name = self.arithmetic.operands
        if name == self.arithmetic.storage and not self.is_fused:
            return [a, b]
        copies = [a.clone(), b.clone()]
        for side, copy in enumerate(copies):
            if name == self.arithmetic.storage or name in _PLAIN_OPERANDS:
                gain = self.gain * _SPREAD_OF_MODE.get(self.arithmetic.operand_rounding, 2.0)
                jitter(copy, get_format(name), gain, self._draw())
                continue

            def spread(side: int = side) -> Tensor:
                operand = (a, b)[side]
                if is_on_grid(operand, self.arithmetic):
                    return operand.new_zeros(())
                lost = quantise_operands(product, a, b, self.arithmetic)[side] - operand
                lost, used = lost.nan_to_num(0, 0, 0).square(), (operand != 0).to(lost.dtype)
                return (pooled(lost) / pooled(used)).sqrt() * used

            self._scatter(copy, spread)
        return copies

    def _scatter(self, tensor: Tensor, spread: Callable[[], Tensor]) -> None:
        seed = self._draw()
        key = (seed - self._seed, tensor.shape)
        if key not in self._spreads:
            self._spreads[key] = spread().nan_to_num(0, 0, 0)
        level = self._spreads[key]
        if tensor.is_complex():
            tensor, level = torch.view_as_real(tensor), level[..., None]
        scatter(tensor, level, self.gain, seed)

    def _draw(self) -> int:
        return self._seed + next(self._draws)

    @staticmethod
    def _in_range(call: Call, to: Format) -> bool:
        """Whether the op made the huge value itself, and was not handed a mask's."""
        if call.name in kinds.EXACT:
            return False
        written = call.written()
        given = [t for t in call.tensors() if t.numel() and not any(t is w for w in written)]
        return all(float(t.nan_to_num(0, 0, 0).abs().max()) < to.max_value for t in given)


def _near_zero(sums: Tensor, to: Format) -> Tensor:
    """A sum that is rounded in parts, or before its bias, errs as its neighbours do even at zero.

    That hardly adds to the error as a whole, but it is what flips the ReLU that follows.
    """
    squares, huge = sums.nan_to_num(0, 0, 0).square(), outliers(sums)
    typical = pooled(squares if huge is None else squares.masked_fill(huge, 0))
    rounding = T.rounding_error * to.unit_roundoff
    at_kink = squares < (12 * rounding) ** 2 * typical
    lacking = typical.where(at_kink, typical / 4 - squares).clamp(min=0)
    return rounding * lacking.sqrt() * (sums != 0)


def _selects(call: Call) -> bool:
    """Whether a sum or norm is told to take a maximum, which backward finds again by equality."""
    if call.name in kinds.REDUCERS:
        return bool(call["reduce"].endswith(("max", "min")))
    return call.name in kinds.P_NORMS and abs(call["ord"] or call["p"] or 0) == inf


def _inner_error(call: Call, result: Tensor) -> float:
    """A kernel's error in roundings, where it works in no wider a format than it stores."""
    if call.name in kinds.GATHERING and call.tensors():
        return sqrt(max(max(_length(call, result, t) for t in call.tensors()), 4))
    return T.approximation if call.name in kinds.APPROXIMATED else 1.0


def _norm_of_terms(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """The 2-norm of each sum's terms, scaled so that float32, which is quicker, can find it."""
    scales = [
        t.amax().maximum(-t.amin()).clamp(min=1e-300) if t.numel() else t.new_ones(())
        for t in (a, b)
    ]
    squares = multiply((a / scales[0]).float().square_(), (b / scales[1]).float().square_())
    return squares.to(a.dtype).clamp(min=0).sqrt() * (scales[0] * scales[1])


def _length(call: Call, total: Tensor, x: Tensor) -> int:
    """How many of the elements of `x` go into each result."""
    if call["kernel_size"]:
        axes = 3 if call.name.endswith("3d") else 2
        return int(prod(call["kernel_size"]) ** (axes // len(call["kernel_size"])))
    if call.name in ("cumsum", "cumprod"):
        return int(x.shape[call["dim"]]) if x.ndim else 1
    return int(max(x.numel() // max(total.numel(), 1), 1))
