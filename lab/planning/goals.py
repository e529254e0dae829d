"""What a plan must keep: an SNR, top-1 agreement, a KL divergence, or the user's own metric."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lab.engine.judge.cost import Kind, output_cost
from lab.errors import LabError, first_line
from lab.frontends.pytorch.outputs import Outputs
from lab.planning.scores import Score
from lab.requests.base import suggestion

Metric = Callable[[Any, Any], Any]
Measure = Literal["snr", "top1", "kl", "metric"]

DEFAULT_SNR = 30.0
_MASK = 1e30
_MOST_PARTS = 64  # into which the rows of one output are cut, to show how its loss varies


@dataclass(frozen=True)
class Goal:
    """A figure to reach. The search works in losses: noise power, KL, or disagreement."""

    measure: Measure
    target: float
    on: str | None = None  # the output that counts
    metric: Metric | None = None
    is_ceiling: bool = False

    @classmethod
    def of(cls, on: str | None, metric: Metric | None, **targets: float | None) -> "Goal":
        """From `lab.plan`'s arguments."""
        given = {name: value for name, value in targets.items() if value is not None}
        if len(given) > 1:
            raise LabError(f"Give one goal, not {' and '.join(given)}.")
        name, target = next(iter(given.items()), ("snr", DEFAULT_SNR))
        needs_metric = name in ("at_least", "at_most")
        if not (callable(metric) if needs_metric else metric is None):
            raise LabError(
                "metric: give a function of (actual, expected), with `at_least` or `at_most`."
            )
        if not isinstance(target, Real) or not math.isfinite(target):
            raise LabError(f"{name}: give a finite number, not {target!r:.80}.")
        if name == "top1" and not 0 < target <= 1:
            raise LabError("top1: give the share of rows that must agree, such as 0.99.")
        if name in ("snr", "kl") and not 0 < target < 1000:
            raise LabError(f"{name}: give a number between 0 and 1000, not {target:g}.")
        measure: Any = "metric" if metric else name
        return cls(measure, float(target), on, metric, name in ("kl", "at_most"))

    @property
    def is_additive(self) -> bool:
        """Whether the layers' estimates add up to its loss."""
        return self.measure in ("snr", "kl")

    @property
    def title(self) -> str:
        titles = {"snr": "SNR (dB)", "top1": "Top-1 agreement", "kl": "KL (nats)"}
        return titles.get(self.measure, "Your metric")

    @property
    def limit(self) -> float:
        """The greatest loss that meets it."""
        if self.measure == "snr":
            return float(10 ** (-self.target / 10))
        return self._mirrored(self.target)

    def figure(self, loss: float) -> float:
        """A loss, in the goal's own unit."""
        if self.measure == "snr":
            return -10 * math.log10(loss) if loss else math.inf
        return self._mirrored(loss)

    def text(self, figure: float) -> str:
        if math.isinf(figure) and (figure > 0) == self.is_ceiling:
            return "a NaN or an infinity"
        texts = {
            "snr": f"{figure:.1f} dB",
            "top1": f"{100 * figure:.4g}% top-1 agreement",
            "kl": f"a KL of {figure:.3g}",
        }
        return texts.get(self.measure, f"a metric of {figure:.6g}")

    def meets(self, loss: float) -> bool:
        return loss <= self.limit + 1e-12 * abs(self.limit)  # 99 of 100 rows are 0.99

    def outputs(self, returned: Any) -> dict[str, Tensor]:
        """The outputs that count. A cache does not, and top-1 and KL are of one output."""
        found = Outputs.of(returned)
        floats = {
            name.removeprefix("output[").removesuffix("]"): tensor
            for name, tensor in found.tensors.items()
            if tensor.is_floating_point() and tensor.numel() and name not in found.extras
        }
        if self.on is not None:
            if self.on not in floats:
                hint = suggestion(str(self.on), floats)
                raise LabError(f"on: the model has no floating-point output {self.on!r}. {hint}")
            floats = {self.on: floats[self.on]}
        if not floats and not self.metric:
            raise LabError("The model returns no floating-point tensor. Give a `metric` for it.")
        if self.measure not in ("top1", "kl"):
            return floats
        name = "logits" if "logits" in floats else next(iter(floats))
        if floats[name].shape[-1:].numel() < 2:
            raise LabError(f"{self.measure}: {name} has no classes along its last axis. Use snr.")
        return {name: floats[name]}

    def scores(self, run: Callable[[Any], Any], cases: Sequence[tuple[Any, Any]]) -> list[Score]:
        """Each output's score on some samples, given with what the original returned for them."""
        parts = defaultdict(list)
        for index, (sample, expected) in enumerate(cases):
            for name, total, weight in self._losses(run(sample), expected):
                parts[name].append((total, weight, index))
        columns = (torch.tensor(rows, dtype=torch.float64).T for rows in parts.values())
        return [Score(totals, weights, samples.long()) for totals, weights, samples in columns]

    def cotangent(self, output: Tensor, generator: torch.Generator) -> Tensor:
        """A random v for which the mean of (v . error)^2 is the loss that a small error causes."""
        normal, values = torch.randn(output.shape, generator=generator), output.detach()
        if self.measure not in ("top1", "kl"):
            counted = values.abs() < _MASK
            return normal * counted / max(float(values[counted].double().norm()), 1e-30)
        is_logits = _kind(values) == "logits"
        p = values.softmax(-1).nan_to_num() if is_logits else values
        scaled = p.sqrt() * normal  # and then its covariance is Fisher's information
        v = (scaled - p * scaled.sum(-1, keepdim=True)) / math.sqrt(2 * p[..., 0].numel())
        return v if is_logits else v / p.clamp(min=1e-12)

    def _mirrored(self, value: float) -> float:
        """A loss as a figure, or a figure as a loss."""
        if self.is_ceiling:
            return value
        return 1 - value if self.measure == "top1" else -value

    def _losses(self, actual: Any, expected: Any) -> Iterator[tuple[str, float, float]]:
        """The output's name, the total loss and the weight, for each part of one sample."""
        if self.metric:
            try:
                value = float(self.metric(_lone(actual), _lone(expected)))
            except Exception as error:
                raise LabError(f"metric: it gives no number: {first_line(error)}") from error
            yield "metric", math.inf if math.isnan(value) else self._mirrored(value), 1
            return
        outputs = self.outputs(actual)
        for name, wanted in self.outputs(expected).items():
            if outputs[name].shape != wanted.shape:
                yield name, math.inf, 1
                continue
            kind = _kind(wanted)
            for pair in zip(_parts(outputs[name]), _parts(wanted), strict=True):
                yield name, *self._loss(*pair, kind)

    def _loss(self, actual: Tensor, expected: Tensor, kind: Kind) -> tuple[float, float]:
        if self.measure == "snr":
            counted = expected.abs() < _MASK
            noise, signal = (actual - expected)[counted], expected[counted]
            return float(noise.square().sum()), float(signal.square().sum())
        cost = output_cost([(actual.numpy(), expected.numpy())], kind)
        if cost.top1 is None or cost.kl is None:  # it is not finite, or wholly masked
            return (math.inf, 1) if cost.relative_error else (0, 0)
        return (cost.kl if self.measure == "kl" else 1 - cost.top1) * cost.rows, cost.rows


def _parts(output: Tensor) -> Sequence[Tensor]:
    """The rows of an output, or groups of them, in float64."""
    rows = output.detach().cpu().double()
    return rows.chunk(_MOST_PARTS) if rows.ndim > 1 else [rows]


def _lone(returned: Any) -> Any:
    """A graph's only output, out of its dict."""
    is_lone = type(returned) is dict and [*map(type, returned.values())] == [np.ndarray]
    return next(iter(returned.values())) if is_lone else returned


def _kind(values: Tensor) -> Kind:
    sums_to_one = (values >= 0).all() and ((values.sum(-1) - 1).abs() < 1e-3).all()
    return "probabilities" if sums_to_one else "logits"
