"""Python and NumPy numbers that a call advances, such as a position, are in the ledger."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import lab
from tests.engine.inputs import randn, statuses
from tests.engine.test_attributes import Caching, sets


class Positioned(nn.Module):
    """It adds a wave that goes on from call to call, and keeps its place under `name`."""

    def __init__(self, name, advance, is_buffer=False):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.name, self.advance = nn.Linear(16, 16), name, advance
        self.register_buffer(name, torch.tensor(0)) if is_buffer else setattr(self, name, 0)

    def forward(self, x):
        start = getattr(self, self.name)
        setattr(self, self.name, start + self.advance(len(x)))
        return self.linear(x) + (start + torch.arange(len(x)))[:, None].cos().to(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_buffers", [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize(
    ("advance", "is_right"), [(int, True), (bool, False), (int.__neg__, False)]
)
def test_a_position_in_a_number_or_under_another_name_must_advance_alike(
    advance, is_right, in_buffers, dtype
):
    candidate = Positioned("offset", advance, in_buffers[0]).to(dtype)
    reference = Positioned("position", int, in_buffers[1])
    result = lab.check(candidate, reference, randn(4, 16).to(dtype))
    assert result.verdict == ("rounding" if is_right else "inconclusive"), result
    assert any("position" in name for name in statuses(result, "open")) != is_right
    assert candidate.offset == reference.position == 0


def test_a_count_that_only_the_candidate_keeps_must_not_change_its_next_call():
    reference, x = Positioned("position", lambda _: 0), randn(4, 16)
    assert lab.check(Positioned("position", int), reference, x).verdict == "inconclusive"
    counting = Caching(lambda self, k, v: setattr(self, "calls", getattr(self, "calls", 0) + 1))
    assert lab.check(counting, Caching(sets()), x)


class Slots:
    def __init__(self):
        self.keys, self.position = torch.zeros(6, 16), 0


def writing(step):
    def write(x, cache):
        cache.keys[cache.position : cache.position + len(x)] = x
        cache.position += step
        return x @ cache.keys.T

    return write


@pytest.mark.parametrize(("step", "verdict"), [(4, "rounding"), (1, "inconclusive")])
def test_the_position_of_a_cache_that_is_an_input_is_judged_though_it_is_too_full_for_more(
    step, verdict
):
    result = lab.check(writing(step), writing(4), (randn(4, 16), cache := Slots()))
    assert result.verdict == verdict, result
    assert "new(cache.position)" in statuses(result, "judged" if step == 4 else "open")
    assert cache.position == 0


def test_the_length_of_a_memoised_table_may_differ():
    def growing(least):
        return lambda self, k, v: setattr(self, "length", max(least, len(k)))

    assert lab.check(Caching(growing(32)), Caching(growing(0)), randn(4, 16))


@dataclass(slots=True)
class Place:
    position: object


def advance(place, x, step):
    y = x * float(np.sum(place.position))
    place.position += step
    return y


@pytest.mark.parametrize("start", [3, np.int64(3), np.array([3]), np.array(3)], ids=repr)
@pytest.mark.parametrize(("step", "verdict"), [(1, "rounding"), (0, "inconclusive")])
def test_a_position_in_slots_or_in_numpy_is_judged_and_put_back(start, step, verdict):
    class Stepping(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.place, self.step = Place(copy.copy(start)), step

        def forward(self, x):
            return advance(self.place, x, self.step)

    sides = Stepping(step), Stepping(1)
    assert lab.check(*sides, randn(8)).verdict == verdict
    assert [side.place.position for side in sides] == [3, 3]


@pytest.mark.parametrize(("step", "verdict"), [(1, "rounding"), (0, "inconclusive")])
def test_an_argument_that_holds_only_a_number_is_judged_and_left_as_it_was(step, verdict):
    sides = (lambda x, place, step=each: advance(place, x, step) for each in (step, 1))
    assert lab.check(*sides, (randn(8), place := Place(3))).verdict == verdict
    assert place.position == 3
