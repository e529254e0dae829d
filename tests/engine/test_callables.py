"""What an engine, a trainer or a closure holds is judged or refused, and left as it was."""

import numpy as np
import pytest
import torch

import lab
from tests.engine.inputs import randn, statuses
from tests.engine.test_attributes import Caching, sets
from tests.engine.test_counts import Slots, writing
from tests.kernels.test_probe import only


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


def test_a_numpy_reference_that_keeps_state_is_put_back():
    class Total:
        def __init__(self):
            self.total = np.ones(2048, np.float32)

        def __call__(self, x):
            self.total += np.asarray(x)
            return self.total.copy()

    assert lab.check(lambda x: x + 1, reference := Total(), randn(2048))
    assert (reference.total == 1).all()
