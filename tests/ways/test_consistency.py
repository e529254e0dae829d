"""One model against itself: in a batch, padded, packed, cached, cut short and twice."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner
from torch import nn

import lab
from lab.cli.commands import app
from lab.experiments.example_decoder import Decoder
from lab.frontends.consistency.sequences import sequences_of

IDS = torch.randint(3, 64, (1, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def verdicts(result):
    return {c.label: c.verdict if c.status == "ran" else c.status for c in result.candidates}


def story(outcome):
    return outcome.culprit, outcome.figures["First token"], outcome.causes[0].name


class Plain(nn.Module):
    """Takes only token ids. `mix` is what its middle layer does."""

    def __init__(self, mix=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mixer, self.head = nn.Embedding(64, 32), nn.Identity(), nn.Linear(32, 64)
        self.mixer.forward = lambda x: mix(x) + x

    def forward(self, tokens):
        return self.head(self.mixer(self.embed(tokens)))


@pytest.mark.parametrize(
    ("bug", "way", "expected"),
    [
        ("convolution_crosses_sequences", "packing", ("conv", 0, "leak_from_previous_sequence")),
        ("padding_not_masked", "padding", ("attn", 0, "leak_from_padding")),
        ("mask_off_by_one", "causality", ("attn", 0, "leak_from_future")),
        ("batch_statistics", "batch", ("norm", 0, "leak_from_batch")),
    ],
)
def test_a_leak_is_named_with_its_layer_and_first_token(bug, way, expected):
    (outcome,) = lab.check_consistency(Decoder(bug).bfloat16(), IDS, ways=way).candidates
    assert story(outcome) == (f"blocks.1.{expected[0]}", *expected[1:])


def test_the_example_without_a_bug_decodes_a_padded_batch():
    assert lab.check_consistency(Decoder(), IDS[:, :6], ways="padding")


def test_a_llama_is_sound_in_every_way_and_is_left_as_it_was():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, **HEADS)
    model = transformers.LlamaForCausalLM(config).eval()
    before, generator = model(IDS).logits, torch.get_rng_state()
    result = lab.check_consistency(model, {"input_ids": IDS[:, :6]})
    ways = "batch", "padding", "packing", "cache", "causality", "repeat"
    assert verdicts(result) == dict.fromkeys(ways, "rounding")
    assert result.culprit is None
    assert torch.equal(model(IDS).logits, before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_qwen3_5_leaks_from_the_sequence_before_in_its_linear_attention():
    torch.manual_seed(0)
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    kinds = {"layer_types": ["full_attention", "linear_attention"]}
    config = transformers.Qwen3_5TextConfig(**SIZES, **HEADS, **linear, **kinds)
    model = transformers.Qwen3_5ForCausalLM(config).bfloat16().eval()
    (outcome,) = lab.check_consistency(model, IDS, ways="packing").candidates
    assert story(outcome) == ("model.layers.1.linear_attn", 0, "leak_from_previous_sequence")


def test_a_leak_far_below_the_rounding_of_bf16_is_found():
    model = Plain(lambda x: 1e-4 * x.mean(1, keepdim=True)).bfloat16()
    result = lab.check_consistency(model, IDS)
    assert story(result.candidate("causality")) == ("mixer", 0, "leak_from_future")
    assert verdicts(result)["batch"] == "rounding"


def test_a_dependence_on_the_length_is_a_mismatch_and_no_leak():
    result = lab.check_consistency(Plain(lambda x: x / x.shape[1]), IDS, ways="causality")
    assert (result.verdict, result.culprit) == ("mismatch", "mixer")
    assert not any(cause.name.startswith("leak") for cause in result.causes)


def test_a_narrower_cast_in_one_way_is_a_mismatch_though_float64_agrees():
    model = Plain(lambda x: x.bfloat16().float() if len(x) > 1 else x)
    result = lab.check_consistency(model, IDS, ways="batch")
    assert (result.verdict, result.culprit) == ("mismatch", "mixer")


def test_a_way_that_only_rounds_otherwise_passes_and_says_where_the_bits_part():
    model = Plain(lambda x: x * 3 * 0.1 if len(x) > 1 else x * 0.1 * 3)
    result = lab.check_consistency(model, IDS, ways=["batch", "repeat"])
    assert (result.verdict, result.culprit) == ("rounding", None)
    assert [row[3] for row in result.exhibit("ways").rows] == ["mixer", None]


def test_ways_that_a_model_does_not_take_are_unavailable_and_no_fault():
    result = lab.check_consistency(Plain(), IDS)
    refused = [label for label, verdict in verdicts(result).items() if verdict == "unavailable"]
    assert (refused, result.verdict) == (["padding", "packing", "cache"], "rounding")
    assert lab.check_consistency(Plain(), IDS, ways="cache").verdict == "inconclusive"


def test_a_model_that_takes_no_more_tokens_is_still_packed():
    class Limited(Decoder):
        def forward(self, input_ids, position_ids=None):
            assert input_ids.shape[1] <= IDS.shape[1]
            return super().forward(input_ids, position_ids=position_ids)[0]

    result = lab.check_consistency(Limited("convolution_crosses_sequences"), IDS, ways="packing")
    assert result.culprit == "blocks.1.conv"


def test_dropout_fails_repeat_and_is_no_leak():
    result = lab.check_consistency(Plain(nn.Dropout(0.5)), IDS, ways=["batch", "repeat"])
    assert verdicts(result) == {"batch": "inconclusive", "repeat": "mismatch"}
    assert not any(cause.name.startswith("leak") for cause in result.causes)


def test_state_that_is_kept_between_calls_is_a_leak():
    model = Plain()

    def remembering(x):
        last, model.last = getattr(model, "last", 0), x.mean()
        return x + last

    model.mixer.forward = remembering
    result = lab.check_consistency(model, IDS, ways="repeat")
    assert story(result.candidates[0]) == ("mixer", 0, "leak_from_earlier_call")
    assert not hasattr(model, "last")


def test_a_fault_that_only_a_later_sequence_meets_is_found():
    model = Plain(lambda x: x.mean(0, keepdim=True) * (x.shape[1] == 5))
    sequences = [IDS[0].tolist(), IDS[0, :5].tolist()]
    assert lab.check_consistency(model, sequences, ways="batch").culprit == "mixer"


class Decoding(nn.Module):
    """One attention layer, which keeps its keys in a cache of some dtype."""

    def __init__(self, masks_steps=True, cache_dtype=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.keep, self.head = nn.Embedding(64, 16), nn.Identity(), nn.Linear(16, 64)
        self.keep.forward = lambda keys: keys.to(cache_dtype or keys.dtype)
        self.masks_steps = masks_steps

    def forward(self, input_ids, attention_mask=None, cache=None):
        x = self.embed(input_ids)
        keys = x if cache is None else torch.cat([cache.to(x.dtype), x], 1)
        new, total = x.shape[1], keys.shape[1]
        sees = torch.ones(new, total, dtype=torch.bool).tril(total - new)
        if attention_mask is not None and (new > 1 or self.masks_steps):
            sees = sees & attention_mask.bool()[:, None]
        mixed = nn.functional.scaled_dot_product_attention(x / 4, keys, keys, sees)
        return self.head(x + mixed), self.keep(keys)


@pytest.mark.parametrize(
    ("options", "padding", "cache"),
    [
        ({}, "rounding", "rounding"),
        ({"masks_steps": False}, "mismatch", "rounding"),
        ({"cache_dtype": torch.float8_e4m3fn}, "rounding", "mismatch"),
        ({"cache_dtype": torch.bfloat16}, "rounding", "mismatch"),
    ],
)
def test_padded_decoding_is_tried_and_a_fault_goes_to_its_own_way(options, padding, cache):
    result = lab.check_consistency(Decoding(**options), IDS, ways=["padding", "cache"])
    assert verdicts(result) == {"padding": padding, "cache": cache}
    assert padding == "rounding" or result.causes[0].name == "leak_from_padding"


@pytest.mark.parametrize("silenced", ["head", "branch"])
@pytest.mark.parametrize(("leak", "verdict"), [(1, "inconclusive"), (0, "rounding")])
def test_a_weight_that_starts_at_zero_hides_no_leak(silenced, leak, verdict):
    model = Plain(lambda x: model.branch(x + leak * x.mean(1, keepdim=True)))
    model.branch = nn.Linear(32, 32)
    weight = nn.init.zeros_(model.get_submodule(silenced).weight)
    assert lab.check_consistency(model, IDS, ways="causality").verdict == verdict
    assert not weight.any()


def test_constant_outputs_earn_no_pass():
    result = lab.check_consistency(lambda ids: torch.zeros(*ids.shape, 4), IDS, ways="causality")
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(("window", "is_said"), [(64, True), (4, False)])
def test_a_pass_says_that_the_tokens_fall_short_of_a_window(window, is_said):
    model = Plain()
    model.config = transformers.MistralConfig(sliding_window=window)
    result = lab.check_consistency(model, IDS, ways="repeat")
    assert (result.verdict, "sliding_window" in result.answer) == ("rounding", is_said)


def test_padding_is_taken_off_the_sequences_in_any_form():
    ids, mask = [[0, 5, 6, 7, 8], [1, 2, 3, 4, 9]], [[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]
    expected = [ids[0][1:], ids[1]]
    padded = torch.tensor(ids), torch.tensor(mask)
    for inputs in ({"input_ids": ids, "attention_mask": mask}, padded, expected):
        assert [sequence.tolist() for sequence in sequences_of(inputs)] == expected


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.randn(1, 8), {}, "token ids"),
        ("some text", {}, "token ids"),
        ([1, 2], {}, "at least 4"),
        ([7] * 8, {}, "every token is the same"),
        ([1, 2, 3, 999], {}, "cannot run on a sequence alone"),
        ({"input_ids": IDS, "pixel_values": IDS}, {}, "pixel_values"),
        (IDS, {"ways": ["pading"]}, "padding"),
    ],
)
def test_bad_input_is_refused_with_its_cause(inputs, options, message):
    with pytest.raises(lab.LabError, match=message):
        lab.check_consistency(Plain(), inputs, **options)


def test_the_command_runs_a_models_folder(tmp_path):
    config = transformers.MambaConfig(**SIZES | {"num_hidden_layers": 1}, state_size=4)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path)
    options = ["--token-ids", "5,6,7,8,9", "--way", "packing", "--attention", "eager", "--json"]
    done = CliRunner().invoke(app, ["consistency", str(tmp_path), *options])
    (packing,) = json.loads(done.stdout)["candidates"]
    assert (done.exit_code, packing["culprit"]) == (1, "backbone.layers.0.mixer")


class LastOnly(Decoding):
    """Returns only the last position's logits, as nanoGPT does without targets."""

    def __init__(self, leak, is_seen=True):
        super().__init__()
        self.head, self.last_head = nn.LayerNorm(16), self.head
        self.leak, self.is_seen = leak, is_seen

    def forward(self, input_ids, attention_mask=None, cache=None):
        x, cache = super().forward(input_ids, attention_mask, cache)
        x = x + self.leak * x.mean(1, keepdim=True)
        return self.last_head((self.head(x) if self.is_seen else x)[:, -1:]), cache, None


@pytest.mark.parametrize(("leak", "verdict"), [(0, "rounding"), (0.1, "mismatch")])
def test_a_model_that_returns_only_its_last_logits_is_judged_on_its_layers(leak, verdict):
    ways = ["padding", "cache", "causality"]
    result = lab.check_consistency(LastOnly(leak), IDS, ways=ways)
    assert verdicts(result) == dict.fromkeys(ways, verdict)


def test_layers_that_end_before_the_tokens_are_mixed_earn_no_pass():
    model = LastOnly(0.1, is_seen=False)
    result = lab.check_consistency(model, IDS, ways=["cache", "causality"])
    assert verdicts(result) == {"cache": "mismatch", "causality": "inconclusive"}
    pooled = lab.check_consistency(lambda ids: ids.float().mean(1), IDS, ways="causality")
    assert pooled.verdict == "inconclusive"


SOUND, NARROW = Decoding(), Decoding(cache_dtype=torch.bfloat16)


def named(returned):
    return dict(zip(("logits", "present"), returned, strict=True))


@pytest.mark.parametrize(
    ("model", "way", "verdict"),
    [
        (lambda ids, past_kv=None: SOUND(ids, None, past_kv), "cache", "rounding"),
        (lambda ids, past_kv=None: NARROW(ids, None, past_kv), "cache", "mismatch"),
        (lambda ids, layer_past=None: named(NARROW(ids, None, layer_past)), "cache", "mismatch"),
        (lambda ids, before=None: SOUND(ids, None, before), "cache", "inconclusive"),
        (lambda ids, cache=None: SOUND(ids, None, cache)[0], "cache", "inconclusive"),
        (lambda ids, cache=None: SOUND(ids, None, cache and cache[0]), "cache", "inconclusive"),
        (lambda ids: named(SOUND(ids)), "cache", "inconclusive"),
        (lambda ids, start_pos=0: SOUND(ids)[0], "cache", "inconclusive"),
        (
            lambda ids, kv=None, start_pos=0: SOUND(ids, None, kv if start_pos else None),
            "cache",
            "inconclusive",
        ),
        (lambda ids, pad_mask=None: SOUND(ids, pad_mask)[0], "padding", "inconclusive"),
        (lambda ids, positions=None: SOUND(ids)[0], "packing", "inconclusive"),
        (lambda ids, targets=None: (SOUND(ids)[0], None), "cache", "rounding"),
    ],
)
def test_a_way_that_the_model_offers_is_judged_or_bars_a_pass(model, way, verdict):
    assert lab.check_consistency(model, IDS, ways=[way, "repeat"]).verdict == verdict


def test_a_nan_is_placed_where_it_is_made_at_the_padding():
    class Attention(nn.Module):
        def forward(self, x, mask, fill):
            sees = torch.ones(x.shape[1], x.shape[1]).tril().bool() & mask.bool()[:, None]
            return (x @ x.mT).masked_fill(~sees, fill).softmax(-1) @ x

    layers = nn.ModuleList([nn.Embedding(64, 8), Attention(), Attention()])

    def model(ids, attention_mask=None):
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        return layers[2](layers[1](layers[0](ids), mask, -torch.inf), mask, -1e9)

    assert lab.check_consistency(model, IDS, ways="padding").culprit == "1"


class Streaming(nn.Module):
    """A convolution over four tokens, which keeps the last three as its state."""

    def __init__(self, keep=lambda window, x: window[:, -3:]):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.conv, self.keep = nn.Embedding(64, 16), nn.Conv1d(16, 16, 4), keep

    def forward(self, tokens, state=None):
        x = self.embed(tokens)
        window = torch.cat([x.new_zeros(len(x), 3, 16) if state is None else state, x], 1)
        return self.conv(window.mT).mT, self.keep(window, x)


def without_the_old_state(window, x):
    return window[:, -3:] if x.shape[1] == 1 else nn.functional.pad(x, (0, 0, 3, 0))[:, -3:]


@pytest.mark.parametrize(
    ("model", "faulty"),
    [
        (Streaming(), []),
        (Streaming(without_the_old_state), ["cache"]),
        (Streaming(lambda window, x: window[:1, -3:].expand(len(x), 3, 16)), ["batch"]),
    ],
)
def test_a_cache_is_tried_in_short_chunks_and_in_a_batch(model, faulty):
    found = verdicts(lab.check_consistency(model, IDS, ways=["batch", "cache"]))
    assert found == {way: "mismatch" if way in faulty else "rounding" for way in found}


def test_packing_tells_a_boundary_from_a_length():
    class Packed(Plain):
        def forward(self, tokens, position_ids):
            lengths = (position_ids[0] == 0).nonzero()[:, 0].diff()
            parts = self.embed(tokens).tensor_split(self.edges(lengths).tolist(), 1)
            return self.head(torch.cat([part.cumsum(1) for part in parts], 1))

    def verdict(edges):
        (model := Packed()).edges = edges

        def run(tokens, position_ids=None):
            given = torch.arange(tokens.shape[1])[None] if position_ids is None else position_ids
            return model(tokens, given)

        return lab.check_consistency(run, IDS, ways="packing").verdict

    assert verdict(lambda lengths: lengths.cumsum(0)) == "rounding"
    assert verdict(lambda lengths: lengths) == "mismatch"


@pytest.mark.parametrize("seed", range(3))
def test_the_rounding_that_an_fft_spreads_over_all_tokens_is_no_leak(seed):
    kernel = torch.randn(12, 32, generator=torch.Generator().manual_seed(seed))

    def convolve(x):
        x = x * torch.tensor([0.1, *[1.0] * (x.shape[1] - 1)])[:, None]
        size = 2 * x.shape[1]
        spectra = (torch.fft.rfft(each, size, -2) for each in (x, kernel[: x.shape[1]]))
        return torch.fft.irfft(next(spectra) * next(spectra), size, -2)[:, : x.shape[1]] / 8

    assert lab.check_consistency(Plain(convolve), IDS, ways="causality")
