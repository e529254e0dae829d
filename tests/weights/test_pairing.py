"""Weights are found by value in any layout that a framework uses, and in no other."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lab
from lab.frontends.weights.audit import audit_weights
from tests.weights.quantisers import HEAD, RIGHT, WIDTH, found, source

SOURCE = source(biases=True)
WORDS = {
    "model.layers": "trunk.stage",
    "model.embed_tokens": "table",
    "input_layernorm": "first",
    "post_attention_layernorm": "second",
    **{f"self_attn.{role}_proj": f"mix.{new}" for role, new in zip("qkvo", "abcd", strict=True)},
    "mlp.gate_proj": "net.e",
    "mlp.up_proj": "net.f",
    "mlp.down_proj": "net.g",
}


def name_of(block, kind, part="weight"):
    return f"model.layers.{block}.{kind}.{part}"


def renamed(weights):
    """In half precision, under names that share no word with the source's."""
    port = {}
    for name, values in weights.items():
        for old, new in WORDS.items():
            name = name.replace(old, new)
        port[name.replace("weight", "kernel")] = values.astype(np.float16)
    return port


def interleave(values, head=HEAD):
    return values.reshape(-1, 2, head // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def changed(weights, change, *kinds):
    return {n: change(w) if any(k in n for k in kinds) else w for n, w in weights.items()}


def transposed(weights):
    return changed(weights, np.transpose, "_proj.weight")


def interleaved(weights):
    return changed(weights, interleave, "q_proj", "k_proj")


def one_plus(weights):
    return changed(weights, lambda values: values + 1, "layernorm")


def fused(weights, roles="qkv", by_head=False):
    weights = dict(weights)
    for block, part in ((block, part) for block in range(3) for part in ("weight", "bias")):
        parts = [weights.pop(name_of(block, f"self_attn.{role}_proj", part)) for role in roles]
        if by_head:
            groups = np.concatenate([each.reshape(2, -1, *each.shape[1:]) for each in parts], 1)
            parts = list(groups)
        weights[name_of(block, "self_attn.qkv", part)] = np.concatenate(parts)
    return weights


def stacked(weights):
    kinds = [name.removeprefix("model.layers.0.") for name in weights if ".0." in name]
    stacks = {k: np.stack([weights[f"model.layers.{n}.{k}"] for n in range(3)]) for k in kinds}
    return stacks | {"model.embed_tokens.weight": weights["model.embed_tokens.weight"]}


LAYOUTS = {
    "plain": lambda weights: weights,
    "transposed": transposed,
    "interleaved": interleaved,
    "one plus": one_plus,
    "fused": fused,
    "fused by head": lambda weights: fused(weights, by_head=True),
    "interleaved, fused and transposed": lambda weights: changed(
        fused(interleaved(weights)), np.transpose, "_proj.weight", "qkv.weight"
    ),
    "stacked": stacked,
    "stacked and transposed": lambda weights: stacked(transposed(weights)),
    "tied head": lambda w: w | {"head.weight": w["model.embed_tokens.weight"].T},
    "padded": lambda w: changed(w, lambda table: np.pad(table, [(0, 32), (0, 0)]), "embed"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_weight_comes_back_as_the_reference_has_it(layout):
    audit = audit_weights(renamed(LAYOUTS[layout](SOURCE)), SOURCE)
    assert audit.verdict == "rounding", audit.ledger
    for name, values in SOURCE.items():
        assert np.allclose(audit.weights[name].values(), values, atol=1e-3, rtol=0)
        assert audit.weights[name].format == "fp16"


@pytest.mark.parametrize("layout", ["fused", "fused by head", "interleaved", "one plus"])
def test_the_reference_may_be_the_side_that_is_fused_or_permuted(layout):
    assert found(renamed(SOURCE), LAYOUTS[layout](SOURCE)) == RIGHT


@settings(max_examples=15)
@given(st.sampled_from(list(LAYOUTS)), st.sampled_from(list(SOURCE)), st.integers(0, 10**6))
def test_one_wrong_value_never_passes(layout, name, position):
    wrong = SOURCE | {name: SOURCE[name].copy()}
    wrong[name].flat[position % wrong[name].size] += 0.02
    assert found(renamed(LAYOUTS[layout](wrong)), SOURCE)[:2] == ("mismatch", name)


def swapped(weights, first, second):
    other = {n: n.replace(first, second) for n in weights if first in n}
    other |= {theirs: own for own, theirs in other.items()}
    return {name: weights[other.get(name, name)] for name in weights}


K, V, OUT, NORM = (
    name_of(1, kind)
    for kind in ("self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "input_layernorm")
)
FRESH = np.random.default_rng(1).normal(0, 0.02, SOURCE[V].shape)
FAULTS = {
    "two weights swapped": (swapped(SOURCE, K, V), K, "misplaced"),
    "two blocks swapped": (swapped(SOURCE, ".1.", ".2."), NORM, "misplaced"),
    "blocks swapped in a stack": (stacked(swapped(SOURCE, ".1.", ".2.")), NORM, "misplaced"),
    "one stored twice": (SOURCE | {V: SOURCE[K]}, V, "misplaced"),
    "left as initialised": (SOURCE | {V: FRESH}, V, "not_loaded"),
    "a norm left at one": (SOURCE | {NORM: np.ones(WIDTH)}, NORM, "not_loaded"),
    "one norm as 1 + weight": (SOURCE | {NORM: SOURCE[NORM] + 1}, NORM, "constant_offset"),
    "one square transposed": (SOURCE | {OUT: SOURCE[OUT].T}, OUT, "transposition"),
    "no square transposed": (
        transposed(changed(SOURCE, np.transpose, "o_proj.weight")),
        OUT.replace("1", "0"),
        "transposition",
    ),
    "keys alone interleaved": (
        changed(SOURCE, interleave, "k_proj"),
        K.replace("1", "0"),
        "row_order",
    ),
    "one block not interleaved": (interleaved(SOURCE) | {K: SOURCE[K]}, K, "row_order"),
    "biases not interleaved": (
        changed(SOURCE, interleave, "q_proj.weight", "k_proj.weight"),
        name_of(0, "self_attn.q_proj", "bias"),
        "row_order",
    ),
    "rows shuffled": (
        SOURCE | {V: np.random.default_rng(0).permutation(SOURCE[V])},
        V,
        "row_order",
    ),
    "fused as q, v, k": (fused(SOURCE, "qvk"), K.replace("1", "0"), "misplaced"),
    "a scale": (SOURCE | {V: SOURCE[V] * 1.002}, V, "scale"),
    "a NaN": (SOURCE | {V: np.where(np.eye(32, WIDTH), np.nan, SOURCE[V])}, V, "nan"),
}


@pytest.mark.parametrize(
    "port", [renamed, lambda w: changed(w, np.float16, "")], ids=["renamed", "named"]
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_placed_and_named(fault, port):
    weights, culprit, cause = FAULTS[fault]
    assert found(port(weights), SOURCE) == ("mismatch", culprit, cause)


def test_roles_in_the_names_show_a_swap_that_every_block_has():
    def as_llama(weights):
        return {
            n.replace("self_attn.", "attention.w").replace("_proj", ""): w
            for n, w in weights.items()
        }

    assert found(as_llama(SOURCE), SOURCE) == RIGHT
    assert found(as_llama(swapped(SOURCE, "k_proj", "v_proj")), SOURCE)[::2] == (
        "mismatch",
        "misplaced",
    )


def test_a_weight_on_one_side_only_is_open_until_it_is_waived():
    fewer = {name: values for name, values in SOURCE.items() if name != V}
    for candidate, reference in ((fewer, SOURCE), (SOURCE, fewer)):
        result = lab.check_weights(candidate, reference)
        assert result.verdict == "inconclusive"
        assert [entry.name for entry in result.ledger if entry.status == "open"] == [V]
        assert lab.check_weights(candidate, reference, ignore="*.1.*v_proj.weight")
    assert {entry.name for entry in lab.check_weights(fewer, SOURCE).ledger} == set(SOURCE)
    assert lab.check_weights(SOURCE, SOURCE, ignore="*").verdict == "inconclusive"


def test_a_missing_norm_is_not_found_in_its_equal():
    fresh = changed(SOURCE, np.ones_like, "layernorm")
    assert found(renamed(fresh), fresh) == RIGHT
    fewer = {name: values for name, values in fresh.items() if name != NORM}
    assert lab.check_weights(renamed(fewer), fresh).verdict == "inconclusive"


def test_a_table_may_be_missing_but_not_wrong():
    table = {"rotary.inv_freq": np.geomspace(1, 1e-4, 8, dtype=np.float32)}
    assert found(SOURCE, SOURCE | table) == RIGHT
    wrong = changed(table, np.sqrt, "inv_freq")
    assert found(SOURCE | wrong, SOURCE | table)[:2] == ("mismatch", "rotary.inv_freq")


def test_a_wrong_copy_of_a_tied_embedding_does_not_pass():
    table = SOURCE["model.embed_tokens.weight"]
    assert found(SOURCE | {"head.weight": 1.01 * table}, SOURCE)[::2] == ("mismatch", "scale")
    assert found(SOURCE | {"head.weight": table[::-1, ::-1]}, SOURCE)[0] == "inconclusive"
    assert found(SOURCE, SOURCE | {"lm_head.weight": table}) == RIGHT


def test_kernels_are_found_channels_last_and_sequentials_under_other_numbers():
    kernels = np.random.default_rng(0).normal(size=(3, 8, 8, 3, 3))
    reference = {f"{at}.weight": kernel for at, kernel in enumerate(kernels)}
    for order in ((2, 3, 1, 0), (0, 2, 3, 1)):
        port = {f"{2 * at}.weight": kernel.transpose(order) for at, kernel in enumerate(kernels)}
        assert found(port, reference) == RIGHT
        assert np.array_equal(
            audit_weights(port, reference).weights["1.weight"].values(), kernels[1]
        )


def test_a_long_norm_with_few_levels_is_explained_as_a_vector():
    norm = np.tile([0.5, 0.75, 1.5], 200)
    assert found({"norm": norm + 0.25}, {"norm": norm}) == ("mismatch", "norm", "constant_offset")


def test_another_shape_under_the_same_name_is_a_mismatch():
    assert found(SOURCE | {V: SOURCE[V][:20]}, SOURCE) == ("mismatch", V, "shape")


@pytest.mark.parametrize("family", ["CodeGen", "GPTNeoX", "Bloom", "GPT2"])
def test_a_class_may_fuse_its_projections_in_any_order(family):
    import transformers

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 96}
    config = getattr(transformers, f"{family}Config")(**sizes, rotary_dim=8, intermediate_size=128)
    model = transformers.AutoModelForCausalLM.from_config(config)
    narrow = copy.deepcopy(model).bfloat16()
    for candidate in (model, narrow, narrow.state_dict()):
        assert found(candidate, model) == RIGHT
