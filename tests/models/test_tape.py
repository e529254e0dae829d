"""A tape replays what the code does, on other values too. Its twin is the code itself."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lab.arithmetic.decompositions import grouped_mm
from lab.engine.tape.layouts import Sketches, distance, layouts, sketch
from lab.engine.tape.tape import Piece
from lab.engine.tape.trace import Traceable, UntraceableError, trace
from lab.engine.tape.weights import pair_state
from lab.engine.thresholds import THRESHOLDS
from tests.engine.inputs import randn

STEPS = {
    "copy": lambda x: x.clone(),
    "turn": lambda x: x.T,
    "square": lambda x: x * x,
    "in place": lambda x: x.add_(1),
    "through a row": lambda x: (x[1].mul_(2), x)[1],
    "under an earlier view": lambda x: (view := x.T, x.neg_(), view)[2],
    "assigned": lambda x: (x.__setitem__((slice(None), 0), x[2].clone()), x)[1],
    "turned in place": lambda x: (x + 0).t_(),
    "cast": lambda x: x.half().float(),
    "reshaped": lambda x: x.reshape(2, 8).flip(0).reshape(4, 4),
}


def taped(function, x):
    def run(dtype, forward):
        with forward():
            return {"y": function(x.clone())}

    return trace(Traceable(run, {}, [x], {"x": x}), seed=0)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=6))
def test_a_replay_on_other_values_equals_the_code(names):
    def function(x):
        for name in names:
            x = STEPS[name](x) if name != "cast" or x.dtype != torch.float64 else x.clone()
        return x

    found, other = taped(function, randn(4, 4).detach()), randn(4, 4, seed=1).detach().double()
    replayed = Piece.of(found.tape, found.results, {found.weights["x"]: other})()["y"]
    assert torch.equal(replayed, function(other.clone()))


@pytest.mark.parametrize("leave", [lambda x: (x + 1).max().item(), lambda x: x.numpy().max()])
def test_a_value_that_leaves_torch_is_not_taped_as_a_constant(leave):
    with pytest.raises(UntraceableError):
        taped(lambda x: x / float(leave(x)), randn(4).detach())


def test_a_large_weight_is_promoted_in_pieces_to_the_same_result():
    layer, x = nn.Linear(64, 8192).bfloat16(), randn(4, 64).detach()
    replayed = taped(layer, x).whole(["y"])()["y"]
    torch.testing.assert_close(replayed, layer.double()(x.double()), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("shapes", [((16, 8), (2, 8, 8)), ((2, 8, 8), (8, 16)), ((8, 16), (16, 8))])
def test_the_written_out_grouped_matmul_equals_torchs(shapes):
    a, b, ends = *(randn(*shape).detach() for shape in shapes), torch.tensor([8, 16]).int()
    torch.testing.assert_close(grouped_mm(a, b, ends), nn.functional.grouped_mm(a, b, offs=ends))


@settings(max_examples=20)
@given(st.integers(0, 2**16))
def test_permuted_columns_are_found_in_a_fused_and_rounded_tensor(seed):
    fused = randn(2, 8, 48, seed=seed).detach()
    columns = torch.randperm(48, generator=torch.Generator().manual_seed(seed))[:16]
    found = list(layouts(fused[..., columns], fused.bfloat16(), None, permuted=True))
    assert torch.equal(found[-1].columns, columns)


def test_weights_pair_across_fusing_permuting_and_transposing_either_way_round():
    q, k, order = randn(8, 6), randn(4, 6, seed=1), torch.tensor([5, 0, 3, 1, 4, 2])
    apart = {"q.weight": q, "k.weight": k}
    fused = {"qk.weight": torch.cat([q.flip(0), k])[:, order].T.bfloat16()}
    sources = pair_state(fused, apart, rearranged=True)
    assert all(torch.equal(sources[n](fused), apart[n].bfloat16()) for n in apart)
    assert torch.equal(
        pair_state(apart, fused, rearranged=True)["qk.weight"](apart).bfloat16(), fused["qk.weight"]
    )
    assert not pair_state({"qk.weight": fused["qk.weight"] * 2}, apart, rearranged=True)


@pytest.mark.parametrize("size", [20, 128, 1000])
@pytest.mark.parametrize("activation", [torch.clone, torch.relu, torch.exp])
def test_the_search_among_sketches_finds_what_comparing_with_each_does(size, activation):
    x, noise = randn(size), randn(60, size, seed=1)
    others = [sketch(activation(x + 0.03 * step * row)) for step, row in enumerate(noise)]
    own = sketch(activation(x))
    gaps = [(index, float(distance(other, own))) for index, other in enumerate(others)]
    near = sorted((each for each in gaps if each[1] <= THRESHOLDS.loose), key=lambda each: each[1])
    assert list(Sketches(others).nearest_first(own)) == near
