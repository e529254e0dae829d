"""What a module keeps in plain attributes is judged like a buffer, and put back."""

from collections import deque

import pytest
import torch
from torch import nn

import lab
from tests.engine.inputs import randn, statuses
from tests.kernels.test_probe import only


class Caching(nn.Module):
    def __init__(self, keep):
        super().__init__()
        torch.manual_seed(0)
        self.key, self.value = nn.Linear(16, 16), nn.Linear(16, 16)
        self.keep, self.slots = keep, torch.zeros(2, 4, 16)

    def forward(self, x):
        k, v = self.key(x), self.value(x)
        self.keep(self, k, v)
        return k * v


def sets(**makers):
    return lambda self, k, v: vars(self).update({n: make(k, v) for n, make in makers.items()})


def fills(scale):
    return lambda self, k, v: self.slots[1].copy_(scale * k)


KEYS = sets(cache=lambda k, v: k)
BOTH = sets(keys=lambda k, v: k, values=lambda k, v: v)


@pytest.mark.parametrize(
    ("candidate", "reference", "verdict"),
    [
        (KEYS, KEYS, "rounding"),
        (sets(), KEYS, "inconclusive"),
        (sets(cache=lambda k, v: v), KEYS, "mismatch"),
        (sets(kept=lambda k, v: 1.01 * k), KEYS, "mismatch"),
        (sets(kept=lambda k, v: v), KEYS, "inconclusive"),
        (sets(kept=lambda k, v: {"keys": k.T}, more=lambda k, v: v), KEYS, "rounding"),
        (sets(pair=lambda k, v: torch.stack([k, v])), BOTH, "rounding"),
        (sets(keys=lambda k, v: v, values=lambda k, v: k), BOTH, "mismatch"),
        (sets(cache=lambda k, v: k.half()), KEYS, "rounding"),
        (KEYS, sets(), "rounding"),
        (sets(), sets(table=lambda k, v: torch.arange(len(k)).cos()), "rounding"),
        (fills(1), fills(1), "rounding"),
        (fills(2), fills(1), "mismatch"),
        (sets(), lambda self, k, v: self.slots.data.add_(k.data), "inconclusive"),
    ],
)
def test_a_write_to_an_attribute_is_in_the_ledger(candidate, reference, verdict):
    sides = Caching(candidate), Caching(reference)
    result = lab.check(*sides, randn(4, 16))
    assert result.verdict == verdict, result
    for side in sides:
        assert not hasattr(side, "cache")
        assert side.slots.is_leaf
        assert not side.slots.any()


def test_a_cache_that_an_earlier_call_filled_must_still_be_written():
    x, sides = randn(4, 16), (Caching(KEYS), Caching(KEYS))
    for side in sides:
        side(x)
    sides[0].keep = sets()
    assert statuses(lab.check(*sides, x), "open") == {"new(self.cache)"}


class Smoothing(nn.Module):
    """It adds half of its last input, and keeps that input at a scale of its own."""

    def __init__(self, name, stored, read):
        super().__init__()
        self.name, self.stored, self.read = name, stored, read

    def forward(self, x):
        y = x.sin() + self.read * getattr(self, self.name, 0)
        setattr(self, self.name, self.stored * x)
        return y


def other_state(bug, name="halved"):
    candidate = Smoothing(name, 0.4 if bug else 0.5, 1)
    return lab.check(candidate, Smoothing("last", 1, 0.5), randn(4, 16))


@pytest.mark.parametrize(("bug", "verdict"), [(False, "rounding"), (True, "mismatch")])
def test_other_values_under_the_same_name_pass_only_if_the_next_call_agrees(bug, verdict):
    assert other_state(bug, "last").verdict == verdict


def test_a_probe_lets_another_call_replace_the_cache():
    assert lab.probe(Caching(KEYS), Caching(KEYS), randn(4, 16), **only("calls"))


class Holder:
    def __init__(self):
        self.items = []

    def append(self, item):
        self.items.append(item)

    def __iter__(self):
        return iter(self.items)


class Remembering(nn.Module):
    def __init__(self, scale, box):
        super().__init__()
        self.scale, self.past = scale, {"inputs": box()}

    def forward(self, x):
        y = x + sum(self.past["inputs"])
        self.past["inputs"].append(self.scale * x)
        return y


@pytest.mark.parametrize("box", [list, deque, Holder])
@pytest.mark.parametrize(("scale", "verdict"), [(2, "rounding"), (3, "mismatch")])
def test_state_in_any_container_is_judged_and_put_back(box, scale, verdict):
    sides = Remembering(scale, box), Remembering(2, box)
    assert lab.check(*sides, randn(4, 16)).verdict == verdict
    assert not any(list(side.past["inputs"]) for side in sides)


class Growing(nn.Module):
    """It keeps a table of at least some length in a buffer, or with no length keeps none."""

    def __init__(self, least, make=lambda x, n: torch.arange(n).cos()):
        super().__init__()
        self.least, self.make = least, make
        self.register_buffer("table", torch.empty(0))

    def forward(self, x):
        table = self.table
        if len(table) < len(x):
            table = self.make(x, max(len(x), self.least or 0))
        self.table = self.table if self.least is None else table
        return x * table[: len(x)]


@pytest.mark.parametrize("lengths", [(32, 0), (None, 0), (0, None)])
def test_a_buffer_may_memoise_a_table_at_any_length_but_not_data(lengths):
    assert lab.check(*map(Growing, lengths), randn(8))
    holding_data = (Growing(n, lambda x, n: x.detach().repeat(n // 8)) for n in lengths)
    assert lab.check(*holding_data, randn(8)).verdict == "mismatch"


def test_a_cache_of_another_shape_is_not_said_to_be_unwritten():
    padded = sets(cache=lambda k, v: torch.cat([k, 0 * k[:1]]))
    result = lab.check(Caching(padded), Caching(KEYS), randn(4, 16))
    assert result.verdict == "inconclusive"
    assert "another shape" in result.summary()
    assert "never writes" not in result.summary()


class Attending(nn.Module):
    """Its cache grows, or has slots through which it moves by `step`."""

    def __init__(self, step=None):
        super().__init__()
        torch.manual_seed(0)
        self.key, self.step, self.filled = nn.Linear(16, 16), step, 0
        self.cache = None
        if step is not None:
            self.register_buffer("slots", torch.zeros(2, 16, 16), persistent=False)

    def forward(self, x):
        keys = self.key(x)
        if self.step is None:
            keys = self.cache = keys if self.cache is None else torch.cat([self.cache, keys], 1)
        else:
            self.slots[:, self.filled : self.filled + 3] = keys
            keys, self.filled = self.slots[:, : self.filled + 3], self.filled + self.step
        return nn.functional.scaled_dot_product_attention(x, keys, keys)


@pytest.mark.parametrize(("step", "verdict"), [(3, "rounding"), (0, "inconclusive")])
def test_a_cache_of_slots_must_advance(step, verdict):
    result = lab.check(Attending(step), Attending(), randn(2, 3, 16), gradients=False)
    assert result.verdict == verdict


class Accumulating(nn.Module):
    def __init__(self, written):
        super().__init__()
        self.total, self.written = torch.zeros(2, 16), written

    def forward(self, x):
        setattr(self, self.written, total := self.total + x)
        return total.tanh()


def test_a_write_under_another_name_does_not_stand_for_a_namesake_left_stale():
    x = randn(2, 16).detach()
    assert lab.check(Accumulating("total"), Accumulating("total"), x)
    assert not lab.check(Accumulating("totl"), Accumulating("total"), x)


def test_a_librarys_cache_in_a_module_is_judged_and_put_back():
    from transformers import DynamicCache

    def holding(scale):
        module = Caching(
            lambda self, k, v: self.cache.update(scale * k[None, None], v[None, None], 0)
        )
        module.cache = DynamicCache()
        return module

    reference = holding(1)
    assert lab.check(holding(1), reference, randn(4, 16))
    assert not lab.check(holding(2), reference, randn(4, 16))
    assert reference.cache.get_seq_length() == 0
