"""What a module keeps in plain attributes is judged like a buffer, and put back."""

import copy
from collections import deque
from dataclasses import dataclass

import numpy as np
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


def test_gradients_do_not_reach_back_into_the_call_that_filled_a_cache():
    class Attending(Caching):
        def forward(self, x):
            self.slots = torch.cat([self.slots, self.key(x)[None]])
            return self.value(x) * self.slots.sum(0)

    sides = Attending(None), Attending(None)
    for side in sides:
        side(randn(4, 16))
    assert lab.check(*sides, randn(4, 16) + 1)
    assert all(side.slots.requires_grad for side in sides)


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


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(32, 32)
        self.register_buffer("state", torch.zeros(4, 32))

    def forward(self, x):
        self.state.copy_(self.state * 0.875 + self.linear(x).detach())
        return self.state.tanh()


def rounded_start(bug):
    candidate, reference = Recurrent().bfloat16(), Recurrent()
    *earlier, x = randn(6, 4, 32, dtype=torch.bfloat16)
    for each in earlier:
        candidate(each), reference(each.float())
    candidate.state *= 1.1 if bug else 1
    before = reference.state.clone()
    result = lab.check(candidate, reference, x, gradients=False)
    assert torch.equal(reference.state, before)
    return result


class Engine:
    def __init__(self, step):
        self.layer, self.cache, self.write = Caching(sets()), Slots(), writing(step)

    def decode(self, x):
        return self.write(self.layer(x), self.cache)


@pytest.mark.parametrize("is_closure", [False, True])
@pytest.mark.parametrize(("step", "verdict"), [(2, "rounding"), (0, "inconclusive")])
def test_the_cache_of_an_engine_or_a_closure_is_judged_and_put_back(step, verdict, is_closure):
    def decoder(engine):
        layer, cache, write = engine.layer, engine.cache, engine.write
        return (lambda x: write(layer(x), cache)) if is_closure else engine.decode

    engines = Engine(step), Engine(2)
    result = lab.check(*map(decoder, engines), randn(2, 16), gradients=False)
    assert result.verdict == verdict, result
    assert not any(engine.cache.position or engine.cache.keys.any() for engine in engines)


def test_an_empty_cache_that_is_an_argument_stays_empty():
    class Lazy:
        def __init__(self):
            self.shape, self.keys = (4, 16), None

    def fill(x, cache):
        cache.keys = x if cache.keys is None else cache.keys + x
        return cache.keys * 2

    assert lab.check(fill, fill, (randn(4, 16), cache := Lazy()))
    assert cache.keys is None


@pytest.mark.parametrize(("momentum", "verdict"), [(0.9, "rounding"), (0.1, "mismatch")])
def test_a_callable_without_modules_has_its_state_judged_and_put_back(momentum, verdict):
    class Mean:
        def __init__(self, momentum):
            self.mean, self.momentum = torch.zeros(16), momentum

        def __call__(self, x):
            self.mean = x.mean(0).lerp(self.mean, self.momentum)
            return x * 2

    sides = Mean(momentum), Mean(0.9)
    assert lab.check(*sides, randn(4, 16)).verdict == verdict
    assert all(side.mean.dtype == torch.float32 and not side.mean.any() for side in sides)


def test_a_probe_puts_back_an_engine_that_it_calls_twice():
    engines = Engine(2), Engine(2)
    assert lab.probe(*(each.decode for each in engines), randn(2, 16), gradients=False)
    assert not any(engine.cache.position or engine.cache.keys.any() for engine in engines)


class Trainer:
    def __init__(self):
        self.model = Caching(sets())
        self.optimiser = torch.optim.Adam(self.model.parameters())

    def backward(self, x):
        (loss := self.model(x).square().mean()).backward()
        return loss.detach()

    def step(self, x):
        loss = self.backward(x)
        self.optimiser.step()
        return loss


def test_a_training_step_is_no_pass_and_leaves_its_optimiser_as_it_was():
    first, second, x = Trainer(), Trainer(), randn(4, 16)
    assert statuses(lab.check(first.backward, second.backward, x), "open") == {"grad(*)"}
    with pytest.raises(lab.LabError, match=r"lab\.recording"):
        lab.check(first.step, second.step, x)
    assert not first.optimiser.state
    first.step(x)


def test_a_probe_does_not_pass_a_position_that_is_stuck():
    assert not lab.probe(Engine(0).decode, Engine(2).decode, randn(2, 16), **only("calls"))


class Workspace:
    def __init__(self, memory, scale=2):
        self.memory, self.scale = memory, scale

    @torch.inference_mode()
    def run(self, x):
        self.memory[: len(x)] = x * self.scale
        return x.tanh()


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(("scale", "verdict"), [(2, "rounding"), (3, "mismatch")])
def test_only_what_a_call_writes_to_a_workspace_is_held_against_it(scale, verdict, is_inference):
    with torch.inference_mode(is_inference):
        garbage, zeros = torch.full((8, 16), torch.nan), torch.zeros(8, 16)
    result = lab.check(Workspace(garbage, scale).run, Workspace(zeros).run, randn(4, 16))
    assert result.verdict == verdict, result


def test_a_numpy_reference_that_keeps_state_is_put_back():
    class Total:
        def __init__(self):
            self.total = np.ones(2048, np.float32)

        def __call__(self, x):
            self.total += np.asarray(x)
            return self.total.copy()

    assert lab.check(lambda x: x + 1, reference := Total(), randn(2048))
    assert (reference.total == 1).all()


def test_statistics_that_were_never_loaded_are_no_garbage():
    candidate, reference = nn.BatchNorm1d(16), nn.BatchNorm1d(16)
    reference.running_mean += 1
    assert not lab.check(candidate, reference, randn(8, 16))

    def average(self, k, v):
        self.slots.lerp_(k.detach(), 0.1)

    sides = Caching(average), Caching(average)
    sides[1].slots += 1
    assert not lab.check(*sides, randn(4, 16))
