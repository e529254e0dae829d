import math

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from lab.engine.judge.cost import output_cost

EXPECTED = np.random.default_rng(0).standard_normal((2, 8, 5))
ACTUAL = EXPECTED + 0.5 * np.random.default_rng(1).standard_normal((2, 8, 5))


def test_the_cost_of_logits_is_that_of_their_probabilities_over_all_samples():
    p, q = softmax(EXPECTED, -1), softmax(ACTUAL, -1)
    cost = output_cost(zip(ACTUAL, EXPECTED, strict=True), "logits")
    error = np.linalg.norm(ACTUAL - EXPECTED) / np.linalg.norm(EXPECTED)
    assert (cost.relative_error, cost.snr_db) == pytest.approx((error, -20 * math.log10(error)))
    assert cost.top1 == (p.argmax(-1) == q.argmax(-1)).mean() < 1
    assert cost.kl == pytest.approx(rel_entr(p, q).sum(-1).mean())
    assert output_cost([(q, p)], "probabilities").kl == pytest.approx(cost.kl)


def test_a_mask_is_no_signal_and_a_stray_nan_costs_everything():
    masked = np.array([1.0, 0.0, -np.inf])
    cost = output_cost([(masked * 1.1, masked)], "logits")
    assert (cost.relative_error, cost.rows) == (pytest.approx(0.1), 1)
    assert math.isfinite(cost.kl)
    assert str(output_cost([(masked * 1.1, masked)])) == "10% (20 dB SNR)"
    assert output_cost([(masked * np.nan, masked)]).relative_error == math.inf
