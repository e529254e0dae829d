"""A mask hides the axes that hold positions, and none that only has their size."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import lab
from tests.engine.inputs import randn

KEPT = torch.arange(8) < torch.tensor([[8], [5]])


def spoilt(tensor):
    """Wrong where the mask would hide a tensor that starts with (batch, tokens)."""
    return tensor + (~KEPT).reshape(2, 8, *[1] * (tensor.ndim - 2))


class Classifier(nn.Module):
    """It has as many features and classes as tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, kept):
        tokens = self.encoder(x)
        return tokens, tokens.sum(-1), self.head((tokens * kept[..., None]).mean(1))


@pytest.mark.parametrize("as_dumps", [False, True])
@pytest.mark.parametrize(("layer", "culprit"), [("encoder", None), ("head", "head")])
def test_classes_are_not_hidden_for_being_as_many_as_the_tokens(layer, culprit, as_dumps):
    reference, inputs = Classifier(), (randn(2, 8, 8), KEPT)
    candidate = copy.deepcopy(reference)
    getattr(candidate, layer).register_forward_hook(lambda _, __, y: spoilt(y))
    candidate = lab.record(candidate, inputs) if as_dumps else candidate
    result = lab.check(candidate, reference, inputs, mask=KEPT)
    assert (bool(result), result.culprit) == (culprit is None, culprit), result


def test_a_gradient_flows_back_from_pooled_features():
    def cut_off(x):
        pooled = x.mean(1)
        return pooled.where(KEPT, pooled.detach())

    assert lab.check(cut_off, lambda x: x.mean(1), randn(2, 8, 8), mask=KEPT).verdict == "mismatch"


def test_a_numpy_reference_shows_its_axes_too():
    x = randn(2, 8, 8).detach().numpy()
    for reference, verdict in (np.tanh, "rounding"), (lambda x: x.sum(1), "mismatch"):
        wrong = lambda x, f=reference: spoilt(torch.from_numpy(f(x))).numpy()  # noqa: E731
        assert lab.check(wrong, reference, x, mask=KEPT).verdict == verdict


def test_positions_are_found_in_any_layout_and_beside_inputs_that_must_follow_them():
    def reference(x, bias, weight):
        mixed = scaled_dot_product_attention(x, x, x, bias)
        return mixed.mT, mixed.mean(1) @ weight

    def wrong_at_padding(*inputs):
        tokens, pooled = reference(*inputs)
        return spoilt(tokens.mT).mT, pooled

    def wrong_classes(*inputs):
        tokens, pooled = reference(*inputs)
        return tokens, spoilt(pooled)

    inputs = randn(2, 8, 4), randn(8, 8, seed=1), randn(4, 8, seed=2)
    assert lab.check(wrong_at_padding, reference, inputs, mask=KEPT)
    assert lab.check(wrong_classes, reference, inputs, mask=KEPT).verdict == "mismatch"


def test_nothing_is_hidden_if_the_reference_has_one_length_only():
    weight = randn(8, 8).detach()
    result = lab.check(lambda x: spoilt(x @ weight), lambda x: x @ weight, randn(2, 8), mask=KEPT)
    assert result.verdict == "mismatch"
    assert any(note.startswith("mask:") for note in result.candidates[0].notes)


@pytest.mark.parametrize(("side", "verdict"), [(0, "rounding"), (1, "mismatch")])
def test_a_target_is_not_hidden_for_being_as_long_as_the_source(side, verdict):
    def reference(source, kept, target):
        return source.tanh(), target + (source * kept[..., None]).mean(1, keepdim=True)

    def candidate(*inputs):
        return [spoilt(y) if i == side else y for i, y in enumerate(reference(*inputs))]

    inputs = randn(2, 8, 4), KEPT, randn(2, 8, 4, seed=1)
    assert lab.check(candidate, reference, inputs, mask=KEPT).verdict == verdict


def test_nothing_is_hidden_if_the_mask_could_be_of_either_side():
    def reference(source, target):
        return target + source.mean(1, keepdim=True)

    inputs = randn(2, 8, 4), randn(2, 8, 4, seed=1)
    result = lab.check(lambda *x: spoilt(reference(*x)), reference, inputs, mask=KEPT)
    assert result.verdict == "mismatch"


def test_a_mask_may_fit_only_the_inputs():
    def by_rows(x, kept):
        return torch.stack([row[own].sum(0) for row, own in zip(x, kept, strict=True)])

    def reference(x, kept):
        return (x * kept[..., None]).sum(1)

    assert lab.check(by_rows, reference, (randn(2, 8, 4), KEPT), mask=KEPT)


def test_a_mask_may_be_that_of_each_next_token():
    def reference(logits, ids):
        return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    def checked(zeroed, mask):
        inputs = randn(2, 8, 32), torch.arange(16).view(2, 8)
        return lab.check(lambda *both: reference(*both) * zeroed, reference, inputs, mask=mask)

    assert checked(KEPT[:, 1:], KEPT[:, 1:])
    assert checked(KEPT[:, 1:].roll(-1), KEPT[:, 1:]).verdict == "mismatch"
    assert "mask[..., 1:]" in " ".join(checked(KEPT[:, 1:], KEPT).candidates[0].notes)
