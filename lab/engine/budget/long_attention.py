"""What rounding does to attention, found without ever holding its matrix of scores.

If each weight p has an independent relative error e, the output o errs by the root of
e² Σ p² (v - o)². Sums weighted by p² are attention again, at twice the scale, so the fused kernel
gives them in memory that grows only with the length.
"""

from torch import Tensor

from lab.arithmetic.calls import Call
from lab.arithmetic.decompositions import attention_scale
from lab.engine.thresholds import THRESHOLDS as T
from lab.requests import Arithmetic

_FROM_MAXIMUM = 2  # standard deviations by which a score that counts lies below the largest


def count_scores(call: Call) -> int:
    """The elements of the attention matrix that a call of the fused kernel stands for."""
    return int(call["query"].shape[:-1].numel() * call["key"].shape[-2])


def attention_spread(
    call: Call, output: Tensor, logsumexp: Tensor, arithmetic: Arithmetic
) -> Tensor:
    """The standard deviation of the error that writing the kernel out in steps would add."""
    query, key, value, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    scale = attention_scale(call)
    doubled = call.with_argument("scale", 2 * scale)
    doubled = doubled.with_argument("attn_mask", None if mask is None else 2 * mask)
    mean_value, doubled_logsumexp = doubled.run()
    mean_square, _ = doubled.with_argument("value", value.square()).run()
    mean_key, _ = doubled.with_argument("value", key).run()
    concentration = (doubled_logsumexp - 2 * logsumexp).exp()[..., None]  # the sum of p²
    score = scale * (query * mean_key).sum(-1, keepdim=True)

    storage = arithmetic.storage_format
    stored = (T.rounding_error * storage.unit_roundoff) ** 2
    added = (T.add_error * arithmetic.accumulator_roundoff) ** 2
    # Scores that count lie within about 1 of each other, and closer if the keys hardly differ.
    key_variance = key.var(-2, correction=0, keepdim=True).mean(1, keepdim=True)
    variation = (scale**2 * (query.square() * key_variance).sum(-1, keepdim=True)).clamp(max=1)
    # A score is stored after its product, its scale and any mask.
    of_score = (2 + (mask is not None)) * stored + added * query.shape[-1] / 2
    of_exponential = T.approximation**2 if storage.bits >= 32 else 0
    # A weight is stored after the maximum's subtraction, the exponential and the division.
    of_softmax = stored * (_FROM_MAXIMUM**2 * variation + 2 + of_exponential)
    of_weight = of_score * (score.square() + variation) + of_softmax
    deviations = (mean_square - 2 * output * mean_value + output.square()).clamp(min=0)
    # The denominator and the output each add up one term for every key.
    of_sums = added * key.shape[-2] * (concentration * mean_square / 2 + output.square() * 2 / 3)
    variance: Tensor = of_weight * concentration * deviations + stored * output.square() + of_sums
    return variance.sqrt()
