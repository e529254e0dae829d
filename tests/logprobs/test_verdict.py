"""Right engines pass, and each fault is caught and named."""

import copy
import math

import pytest
import torch

import lab
from lab.frontends.logprobs.distributions import Distributions, Tempered
from lab.frontends.logprobs.judging import judge_side
from lab.frontends.logprobs.model import LanguageModel
from lab.frontends.logprobs.noise import Scoring
from lab.frontends.logprobs.reading import read_rows
from lab.frontends.logprobs.sequences import line_up
from lab.requests import get_arithmetic
from tests.logprobs.engine import Temperature, TopK, TopP, llama, sampled, scored


@pytest.fixture(scope="module")
def model():
    return llama()


@pytest.fixture(scope="module")
def ids(model):
    return sampled(model)


@pytest.fixture(scope="module")
def judge(model, ids):
    """`check_logprobs`, with the noisy runs shared among the tests."""
    scoring = Scoring(LanguageModel(model), ids.tolist(), get_arithmetic("bf16"))

    def outcome(logprobs):
        batch = line_up({"engine": read_rows(logprobs, "logprobs")}, ids, None, None)
        return judge_side("engine", batch, scoring).outcome

    return outcome


def spliced(before, after, position):
    return torch.cat([before[:, :position], after[:, position:]], dim=1)


def with_gelu(model):
    other = copy.deepcopy(model)
    other.model.layers[0].mlp.act_fn = torch.nn.GELU()
    return other


RIGHT = {
    "as it is": scored,
    "in fp32": lambda m, ids: scored(copy.deepcopy(m).float(), ids),
    "in fp16": lambda m, ids: scored(copy.deepcopy(m).half(), ids),
    "stored in bf16": lambda m, ids: scored(m, ids).bfloat16(),
    "a log-softmax in bf16": lambda m, ids: (
        m(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])
    ),
    "with two decimals": lambda m, ids: scored(m, ids).double().round(decimals=2),
    "the response alone": lambda m, ids: scored(m, ids)[:, 25:],
    "one token": lambda m, ids: scored(m, ids)[:, -1:],
}
FAULTS = {
    "cooler": (lambda m, ids: scored(m, ids, Temperature(0.9)), "temperature", 0.9),
    "hotter": (lambda m, ids: scored(m, ids, Temperature(1.6)), "temperature", 1.6),
    "after the softmax": (lambda m, ids: scored(m, ids) / 0.7, "temperature", 0.7),
    "top-k": (lambda m, ids: scored(m, ids, TopK(7)), "top_k", 7),
    "top-p": (lambda m, ids: scored(m, ids, TopP(0.9)), "top_p", 0.9),
    "both": (lambda m, ids: scored(m, ids, Temperature(0.7), TopP(0.8)), "temperature", 0.7),
    "early": (lambda m, ids: scored(m, ids).roll(-1, 1), "shift", 1),
    "late": (lambda m, ids: scored(m, ids).roll(1, 1), "shift", -1),
    "not in logs": (lambda m, ids: scored(m, ids).exp(), "probabilities", None),
    "missing": (lambda m, ids: scored(m, ids[:, 1:])[:, 1:], "missing_first_token", None),
    "doubled": (
        lambda m, ids: scored(m, torch.cat([ids[:, :1], ids], 1))[:, 1:],
        "doubled_first_token",
        None,
    ),
    "from 20": (
        lambda m, ids: spliced(scored(m, ids), scored(llama(seed=1), ids), 20),
        "from_position",
        20,
    ),
    "cooler from 10": (
        lambda m, ids: spliced(scored(m, ids), scored(m, ids, Temperature(0.6)), 10),
        "temperature",
        0.6,
    ),
    "another activation": (lambda m, ids: scored(with_gelu(m), ids), "unknown", None),
}


@pytest.mark.parametrize("way", RIGHT)
def test_a_right_engine_is_rounding(way, model, ids, judge):
    outcome = judge(RIGHT[way](model, ids))
    assert (outcome.verdict, outcome.causes) == ("rounding", ()), outcome.reason


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_named(fault, model, ids, judge):
    engine, cause, estimate = FAULTS[fault]
    outcome = judge(engine(model, ids))
    assert (outcome.verdict, outcome.causes[0].name) == ("mismatch", cause), outcome.causes
    assert outcome.causes[0].estimate == (estimate and pytest.approx(estimate, rel=0.03))


@pytest.mark.parametrize("wrong", [-9.0, math.nan, -math.inf, 0.5])
def test_one_wrong_token_is_named_and_given_no_false_cause(wrong, model, ids, judge):
    logprobs = scored(model, ids)
    logprobs[1, 17] = wrong
    outcome = judge(logprobs)
    assert (outcome.verdict, outcome.culprit) == ("mismatch", "token 17 of sequence 1")
    assert outcome.causes[0].name == "unknown"


def test_a_lean_shows_where_no_token_is_beyond_its_budget(model, ids, judge):
    exact = scored(copy.deepcopy(model).float(), ids)
    error = (scored(model, ids) - exact).abs()
    outcome = judge(exact + 1.4 * error)
    assert outcome.figures["Beyond budget"] == 0
    assert outcome.tensors[0].budget.rms < 1
    assert outcome.verdict == "mismatch"


def test_a_fault_that_spares_many_later_tokens_still_starts_at_a_position(model, ids, judge):
    logprobs = scored(model, ids)
    logprobs[:, 20::3] -= 2
    (cause,) = judge(logprobs).causes
    assert (cause.name, cause.estimate) == ("from_position", 20)


@pytest.mark.parametrize(("start", "estimate"), [(38, 38), (39, None)])
def test_a_fault_in_the_last_tokens_is_not_placed_earlier(start, estimate, model, ids, judge):
    logprobs = scored(model, ids)
    logprobs[:, start:] -= 5
    assert judge(logprobs).causes[0].estimate == estimate


def test_a_token_without_a_logprob_bars_a_pass(model, ids, judge):
    rows = scored(model, ids).tolist()
    rows[2][5] = None
    outcome = judge(rows)
    assert outcome.verdict == "inconclusive"
    assert [e.name for e in outcome.ledger if e.status == "open"] == ["sequence 2, token 5"]


def test_the_wrong_side_is_named_in_a_padded_batch_and_the_model_is_left_alone(model, ids):
    ids, mask = ids[:2].clone(), torch.ones(2, 40, dtype=torch.long)
    ids[1, :6] = mask[1, :6] = mask[0, 30:] = 0
    padded = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    engine, trainer = scored(model, ids, **padded) * mask, scored(model, ids)
    model.train()
    result = lab.check_logprobs(engine, model, ids, mask, trainer=trainer)
    assert (model.training, model.dtype) == (True, torch.bfloat16)
    model.eval()
    assert [outcome.verdict for outcome in result.candidates] == ["rounding", "mismatch"]
    assert result.causes[0].name == "padding"
    assert [e.name for e in result.ledger if e.status == "waived"] == [
        "sequence 0, tokens 30 to 39"
    ]


def test_fp32_is_held_to_its_own_rounding(ids):
    model = llama(torch.float32)
    sides = {
        "logprobs": scored(model, ids[:1]),
        "trainer": scored(model, ids[:1], Temperature(0.999)),
    }
    result = lab.check_logprobs(**sides, model=model, input_ids=ids[:1])
    assert [outcome.verdict for outcome in result.candidates] == ["rounding", "mismatch"]
    assert result.causes[0].estimate == pytest.approx(0.999, abs=1e-5)


def banned(_, logits):
    return logits.index_fill(1, torch.tensor([0, 1, 2]), -math.inf)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        (lambda m, ids: scored(copy.deepcopy(m).bfloat16(), ids), "coarser_arithmetic"),
        (lambda m, ids: scored(m, ids, banned), "unknown"),
        (lambda m, ids: scored(m, ids) + 0.1 * (torch.arange(40) % 10 == 3), "unknown"),
    ],
)
def test_only_errors_that_look_like_rounding_are_called_a_coarser_arithmetic(engine, cause, ids):
    model = llama(torch.float32)
    assert lab.check_logprobs(engine(model, ids[:1]), model, ids[:1]).causes[0].name == cause


def under_autocast(model, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return scored(model, ids)


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        (lambda m, ids: scored(copy.deepcopy(m).half(), ids), "fp16"),
        (under_autocast, "bf16"),
        (lambda m, ids: scored(m, ids) + 1e-3 * torch.arange(40).sin(), None),
    ],
)
def test_a_coarser_arithmetic_is_known_by_the_models_own_errors(engine, name, ids):
    model = llama(torch.float32)
    model.lm_head.weight.data /= 30  # flat distributions, which stay far below the budget
    (cause,) = lab.check_logprobs(engine(model, ids[:1]), model, ids[:1]).causes
    assert cause.name == ("coarser_arithmetic" if name else "unknown")
    assert not name or name in cause.fix


def test_a_pass_says_that_the_tokens_fall_short_of_a_window(ids):
    model = llama()
    model.config.sliding_window = 64
    result = lab.check_logprobs(scored(model, ids[:1]), model, ids[:1])
    assert (result.verdict, "sliding_window" in result.answer) == ("rounding", True)


def test_two_arrays_are_never_rounding(model, ids):
    right = scored(model, ids)
    assert lab.check_logprobs(right, right).verdict == "inconclusive"
    cooler = lab.check_logprobs(scored(model, ids, Temperature(0.9)), trainer=right)
    assert cooler.verdict == "inconclusive"
    gap = (scored(model, ids, Temperature(0.9)) - right)[:, 1:].abs().mean()
    assert cooler.exhibit("measures").rows[1][1] == pytest.approx(float(gap), rel=1e-5)
    assert lab.check_logprobs(right.roll(1, 1), right).causes[0].name == "shift"
    assert lab.check_logprobs(right.exp(), right).verdict == "mismatch"


@pytest.mark.parametrize(
    "sampler", [(0.7, None, None), (1.3, 40, None), (1, 300, 0.9), (2, None, 0.95)]
)
def test_the_kept_distributions_sample_as_transformers_does(sampler):
    temperature, top_k, top_p = sampler
    logits = 3 * torch.randn(50, 3000, generator=torch.Generator().manual_seed(0)).double()
    tokens = logits.argmax(1)
    warped = TopP(top_p or 1.0)(None, TopK(top_k or 3000)(None, logits / temperature))
    kept = Tempered(Distributions.of(logits, tokens, tokens, tokens), temperature)
    torch.testing.assert_close(
        kept.predicted(top_k or math.inf, top_p or 1, 0).values,
        warped.log_softmax(1).amax(1),
        atol=3e-4,
        rtol=0,
    )
