"""A mixture's experts, whether each side keeps them apart, stacks them, or fuses gate and up."""

from itertools import permutations

import numpy as np
import pytest

import lab

EXPERTS = 4
ROLES = ("gate", "up", "down")
SHAPES = {"gate": (48, 32), "up": (48, 32), "down": (32, 48)}
_random = np.random.default_rng(0)
SOURCE = [{role: _random.normal(size=(EXPERTS, *SHAPES[role])) for role in ROLES} for _ in range(2)]


def apart(blocks):
    return {
        f"model.layers.{at}.mlp.experts.{expert}.{role}_proj.weight": block[role][expert]
        for at, block in enumerate(blocks)
        for expert in range(EXPERTS)
        for role in ROLES
    }


def stacked(blocks):
    return {
        f"blk.{at}.ffn_{role}_exps.weight": block[role]
        for at, block in enumerate(blocks)
        for role in ROLES
    }


def fused(blocks):
    weights = {}
    for at, block in enumerate(blocks):
        both = np.concatenate([block["gate"], block["up"]], 1)
        weights[f"model.layers.{at}.mlp.experts.gate_up_proj"] = both
        weights[f"model.layers.{at}.mlp.experts.down_proj"] = block["down"]
    return weights


def gate_for_up(block):
    return block | {"gate": block["up"], "up": block["gate"]}


def two_experts_swapped(block):
    return {role: stack[[0, 2, 1, 3]] for role, stack in block.items()}


LAYOUTS = pytest.mark.parametrize(
    ("port", "source"), list(permutations([apart, stacked, fused], 2))
)


@LAYOUTS
def test_right_experts_pass_in_any_layout(port, source):
    assert lab.check_weights(port(SOURCE), source(SOURCE))


@LAYOUTS
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("fault", [gate_for_up, two_experts_swapped])
def test_a_swap_is_found_in_the_first_block_that_has_it(port, source, fault, first):
    blocks = [*SOURCE[:first], *map(fault, SOURCE[first:])]
    result = lab.check_weights(port(blocks), source(SOURCE))
    assert result.verdict == "mismatch"
    assert f".{first}." in result.culprit[:16]
    assert result.causes[0].name in ("misplaced", "row_order")[: 1 + (fault is not gate_for_up)]
