"""The margin between a search's figure and its goal, on errors of known spread."""

import math

import pytest
import torch

from lab.planning.goals import Goal


def score(powers):
    """The score of batches whose rows have these noise powers."""
    cases = [(1 + batch.sqrt()[:, None], torch.ones(len(batch), 1)) for batch in powers]
    (only,) = Goal("snr", 30).scores(lambda output: output, cases)
    return only


def margin_db(powers):
    return 10 * math.log10(score(powers).bound(2, is_power=True) / score(powers).loss)


@pytest.mark.parametrize(("of_rows", "of_batches"), [(0.8, 0), (0.1, 0.2)])
def test_other_samples_seldom_exceed_the_bound(of_rows, of_batches):
    torch.manual_seed(0)
    draws = (of_rows * torch.randn(200, 8, 8) + of_batches * torch.randn(200, 8, 1)).exp()
    exceeded = sum(powers[6:].mean() > score(powers[:6]).bound(2, True) for powers in draws)
    assert 2 <= exceeded <= 24


def test_the_margin_follows_the_rows_spread_even_if_the_batches_agree():
    rows = torch.linspace(-1, 1, 16).expand(6, 16)
    margins = [margin_db((spread * rows).exp()) for spread in (0, 1, 2)]
    assert margins[0] < 0.3 < margins[1] < margins[2] - 0.3


def test_one_freak_row_costs_at_most_two_decibels():
    powers = torch.ones(3, 4)
    powers[0, 0] = 100
    assert margin_db(powers) == pytest.approx(2)
