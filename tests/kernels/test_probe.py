"""`lab.probe`: what it finds, what it does not count, and what it says that it covered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import lab
from benchmarks.corpus.kernels import KERNELS
from lab.probing.space import FAMILIES
from lab.progress import Cancelled


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def only(*families):
    return {"skip": [name for name in FAMILIES if name not in families], "mixtures": 0}


def probed(name, bug=True, **options):
    torch.manual_seed(0)
    kernel = KERNELS[name]
    return lab.probe(kernel.make(bug), kernel.reference, kernel.inputs(), **options)


def watched(function):
    """Also the inputs of each call in their own dtype, which the run in float64 is not."""
    seen = []

    def call(*inputs):
        if all(torch.as_tensor(x).dtype != torch.float64 for x in inputs):
            seen.append([x.detach().clone() if torch.is_tensor(x) else x for x in inputs])
        return function(*inputs)

    return call, seen


def results(result):
    return [row[1] for row in result.exhibit("inputs").rows]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("assumes_contiguous_rows", "strides"),
        ("ignores_the_storage_offset", "strides"),
        ("backward_assumes_a_dense_gradient", "strides"),
        ("square_overflows_fp16", "overflow"),
        ("norm_of_a_zero_row", "undefined"),
        ("assumes_padding_on_the_right", "values"),
        ("ignored_labels_count_in_the_mean", "loss_normalisation"),
        ("skipped_rows_stay_unwritten", "unwritten"),
        ("packed_weight_is_cached_by_address", "earlier_call"),
        ("result_is_cached_by_shape", "earlier_call"),
        ("output_buffer_is_shared", "shared_buffer"),
        ("update_is_lost_now_and_then", "runs_differ"),
    ],
)
def test_a_bug_that_a_random_input_hides_is_found_with_its_cause(name, cause):
    options = {"skipped_rows_stay_unwritten": only("masks"), "update_is_lost_now_and_then": {}}
    result = probed(name, **options.get(name, only(KERNELS[name].family)))
    assert (result.verdict, result.causes[0].name) == ("mismatch", cause)


def test_the_input_is_the_smallest_that_fails_and_a_plain_check_fails_on_it():
    kernel = KERNELS["sum_reads_one_block"]
    result = probed(kernel.name, **only("sizes"))
    assert result.inputs[0].shape == (1, 1025)
    assert "x [1, 1025]" in result.summary()
    assert "right where x.shape[1] is 1024" in result.summary()
    assert lab.check(kernel.make(True), kernel.reference, result.inputs).verdict == "mismatch"


def test_a_backward_stable_twin_passes_where_a_one_pass_variance_fails():
    assert probed("variance_in_one_pass", **only("offsets")).verdict == "mismatch"
    result = probed("variance_in_one_pass", bug=False)
    assert result.verdict == "rounding"
    assert result.inputs is None
    covered = {row[0] for row in result.exhibit("coverage").rows if row[1]}
    assert covered >= {"sizes", "strides", "magnitudes", "offsets", "zeros", "ties", "calls"}
    assert f"none of {results(result).count('rounding')} inputs" in result.summary()


def test_an_input_on_which_the_reference_overflows_too_does_not_count():
    def naive(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    result = lab.probe(naive, naive, randn(4, 16), **only("magnitudes"))
    assert result.verdict == "rounding"
    assert any("not sound" in why for *_, why in result.exhibit("inputs").rows)


def test_products_that_cancel_may_each_be_rounded():
    """Under a large offset, bfloat16 makes all the weights equal."""
    x = torch.tensor([[1.5, -1.0, -0.5]]).repeat(4, 1).bfloat16()
    inputs, ranges = (x, randn(3, 16, dtype=x.dtype)), {"x": (-1.0, 1.5)}
    sides = lambda x, w: (x[..., None] * w).sum(1), lambda x, w: x @ w
    assert lab.probe(*sides, inputs, ranges=ranges, gradients=True, **only("offsets", "strides"))


def test_a_scatter_is_not_blamed_for_which_of_two_writes_wins():
    def reference(x, at, rows):
        return x.index_copy(0, at, rows)

    def candidate(x, at, rows):
        return reference(x, at.flip(0), rows.flip(0))

    inputs = randn(9, 2), torch.tensor([4, 1, 7, 2]), randn(4, 2)
    assert "mismatch" not in results(lab.probe(candidate, reference, inputs, **only("indices")))


def test_a_refusal_is_unsupported_and_what_is_supported_is_still_searched():
    def candidate(x, limit):
        assert x.shape[1] % 16 == 0, "whole tiles only"
        return x[:, :limit].sum(-1)

    def reference(x, limit):
        return x.sum(-1)

    options = {"sizes": {"x": {0: 2}}, **only("sizes")}
    result = lab.probe(candidate, reference, (randn(2, 32), None), **options)
    assert result.verdict == "rounding"
    assert "unsupported" in result.summary()
    assert any("whole tiles only" in note for note in result.candidates[0].notes)
    assert lab.probe(candidate, reference, (randn(2, 32), 64), **options).verdict == "mismatch"


def test_nothing_but_the_example_is_no_pass():
    x = randn(4, 8)

    def candidate(given):
        if not torch.equal(given, x):
            raise NotImplementedError
        return given.exp()

    assert lab.probe(candidate, torch.exp, x, **only("signs")).verdict == "inconclusive"
    assert lab.probe(torch.exp, torch.exp, torch.tensor(2.0)).verdict == "inconclusive"
    late = lab.probe(torch.exp, torch.exp, x, seconds=1e-9)
    assert (late.verdict, "time ran out" in late.summary()) == ("inconclusive", True)


def test_axes_move_together_as_the_reference_the_candidate_or_the_user_needs():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q[None, None], k[None, None], v[None, None])

    def square(q, k, v):
        assert len(q) == len(k)
        return attention(q, k, v)

    qkv = randn(6, 4), randn(6, 4).flip(0), randn(6, 4).flip(1)
    bounds = {"q": {0: (1, 20), 1: 4}, "v": {1: 4}}
    result = lab.probe(square, attention, qkv, sizes=bounds | {"k": {0: (1, 20)}}, **only("sizes"))
    assert "unsupported" not in results(result)
    assert "unless these are equal: q.shape[0], k.shape[0], v.shape[0]" in result.summary()
    candidate, seen = watched(attention)
    bounds = {"q": {0: "T", 1: 4}, "k": {0: "T"}, "v": {0: (1, 20), 1: 4}}
    assert lab.probe(candidate, attention, qkv, sizes=bounds, **only("sizes"))
    assert {tuple(len(t) for t in call) for call in seen} == {(n,) * 3 for n in (1, 3, 6, 8, 20)}


def test_values_are_finite_and_within_their_range_unless_asked():
    candidate, seen = watched(lambda x, p: x.relu() * p)
    inputs, reference = (randn(64), randn(64).sigmoid()), lambda x, p: x.clamp(min=0) * p
    assert lab.probe(candidate, reference, inputs, ranges={"p": (0, 1)}, **only("magnitudes"))
    xs, ps = (torch.cat(tensors) for tensors in zip(*seen, strict=True))
    assert 1e19 < xs.abs().max() < torch.inf
    assert (ps.min(), ps.max()) == (0, 1)
    swallows_nan = lambda x: x.where(x > 0, 0)  # noqa: E731
    assert lab.probe(swallows_nan, torch.relu, randn(64), **only("signs"))
    assert not lab.probe(swallows_nan, torch.relu, randn(64), nonfinite=True, **only("signs"))


def test_an_input_that_is_never_read_is_named():
    inputs = {"x": randn(4, 8), "bias": torch.zeros(8)}
    result = lab.probe(lambda x, bias: x * 1, lambda x, bias: x + bias, inputs, **only("signs"))
    assert result.causes[0].name == "ignored_input"
    assert "does not change with bias" in result.summary()
    assert result.inputs.keys() == inputs.keys()


def test_one_seed_gives_one_search_and_nothing_is_left_changed():
    x, state, runs = randn(4, 8), torch.get_rng_state(), []
    for seed in (1, 1, 2):
        candidate, seen = watched(lambda x: x.mul_(2))
        lab.probe(candidate, lambda x: x * 2, x, seed=seed, **only("signs"))
        runs.append(torch.cat([call[0].flatten() for call in seen]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert torch.equal(x, randn(4, 8))
    assert torch.equal(state, torch.get_rng_state())


def test_a_probe_runs_the_kernels_that_the_user_would():
    was_deterministic = set()

    def candidate(x):
        was_deterministic.add(torch.are_deterministic_algorithms_enabled())
        return x * 2

    assert lab.probe(candidate, lambda x: x * 2, randn(8), **only("signs"))
    assert was_deterministic == {False}


def test_masked_positions_are_left_out_at_every_size():
    inputs = randn(3, 5), torch.arange(5) < torch.tensor([[2], [5], [3]])
    sides = lambda x, kept: x.where(kept, 7), lambda x, kept: x * kept
    assert lab.probe(
        *sides, inputs, mask=inputs[1], sizes={"x": {0: 3, 1: (1, 9)}}, **only("sizes")
    )
    assert not lab.probe(*sides, inputs, **only("sizes"))


def test_numpy_and_jax_are_probed_on_either_side():
    def naive(x):
        return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)

    def careful(x):
        return naive(x - x.max(axis=-1, keepdims=True))

    x = randn(4, 8)
    result = lab.probe(naive, careful, x.numpy(), **only("magnitudes"))
    assert (result.verdict, type(result.inputs[0])) == ("mismatch", np.ndarray)
    assert lab.probe(lambda x: x.softmax(-1), careful, x, **only("magnitudes", "offsets"))
    guarded = jax.jit(lambda x: jnp.where(x > 20, x, jnp.log1p(jnp.exp(x))))
    (outcome,) = lab.probe(guarded, F.softplus, x, gradients=True, **only("magnitudes")).candidates
    assert [tensor.verdict for tensor in outcome.tensors] == ["rounding", "mismatch"]


def test_a_listener_can_stop_it():
    def stop(done, text, _):
        if text.startswith("Trying"):
            raise Cancelled

    with pytest.raises(Cancelled):
        lab.probe(torch.exp, torch.exp, randn(4), progress=stop)


def test_the_assertion_names_the_input():
    assert lab.testing.assert_probe_passes(torch.relu, torch.relu, randn(8), **only("signs"))
    with pytest.raises(AssertionError, match="with only negative values in x"):
        lab.testing.assert_probe_passes(
            lambda x: x.max(), lambda x: x.abs().max(), randn(8).abs(), **only("signs")
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": {"y": {0: 4}}}, "no input is called 'y'"),
        ({"sizes": {"x": {2: 4}}}, "no axis 2"),
        ({"sizes": {"x": {0: (5, 9)}}}, "is 4 in the inputs"),
        ({"sizes": {"x": {0: "n", 1: "n"}}}, "both 4 and 8"),
        ({"sizes": [4]}, "not understood"),
        ({"ranges": {"x": (0, 1)}}, "does not allow"),
        ({"ranges": {"x": 1}}, "not understood"),
        ({"skip": ["tie"]}, "none of sizes"),
        ({"seconds": float("nan")}, "above 0"),
        ({"mixtures": -1}, "a count"),
        ({"mask": torch.ones(4)}, "one of the inputs"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(lab.LabError, match=words):
        lab.probe(torch.exp, lambda x: x.exp(), randn(4, 8), **options)
