"""Log-probs as people have them: arrays, ragged lists, and what inference servers answer."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from numbers import Real
from typing import Any, Literal

from lab.errors import LabError

_IMPOSSIBLE = -9999.0  # JSON has no infinity, so servers write this or less
_TOKEN_ID = re.compile(r"token_id:(\d+)")


@dataclass(frozen=True, slots=True)
class Score:
    """What an engine said of one position."""

    value: float | None = None  # None where it gave no log-prob, as for a first token
    token: int | None = None
    text: str | None = None
    by_token: Mapping[int, Score] | None = None  # vLLM lists several, and not which was taken
    part: Literal["prompt", "reply"] | None = None  # if the answer says; a reply must be scored
    choice: int = 0  # which of an answer's replies to one prompt it is in


def read_rows(given: Any, what: str) -> list[list[Score]]:
    """The scores of each sequence. `what` names the argument, for messages."""
    try:
        rows = _rows(as_lists(given))
    except LabError as error:
        raise LabError(f"{what}: {error}") from None
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        OverflowError,
        RuntimeError,
    ) as error:
        raise LabError(
            f"{what}: this is no array of log-probs, nor a whole answer of llama.cpp's server, "
            f"vLLM or SGLang ({type(error).__name__}: {str(error)[:80]})."
        ) from error
    if not any(score.value is not None or score.by_token for row in rows for score in row):
        raise LabError(f"{what}: it holds no log-prob. Ask the engine for them in the request.")
    return rows


def as_lists(given: Any) -> Any:
    """An array or a tensor as nested lists, and anything else as it is."""
    if len(shape := getattr(given, "shape", ())) > 2:
        if tuple(shape[2:]) == (1,):
            return given[..., 0].tolist()
        raise LabError(
            f"it has the shape {tuple(shape)}. Give one number for each token, in [batch, tokens], "
            "and not the whole vocabulary's."
        )
    return given.tolist() if hasattr(given, "tolist") else given


def _rows(given: Any) -> list[list[Score]]:
    if not isinstance(given, list | tuple):
        return _answer(_fields(given))
    items = [as_lists(item) for item in given]
    if all(map(_is_position, items)):
        return [list(map(_score, items))]
    return [row for item in items for row in _rows(item)]


def _fields(value: Any) -> Mapping[Any, Any]:
    """vLLM's Python objects have the fields of its JSON."""
    return value if isinstance(value, Mapping) else vars(value)


def _is_position(item: Any) -> bool:
    if item is None or isinstance(item, Real):
        return True
    if isinstance(item, list | tuple):  # SGLang's: a log-prob, a token id, and a text or None
        return len(item) == 3 and type(item[1]) is int and isinstance(item[2], str | None)
    fields = _fields(item)
    return "logprob" in fields or "prob" in fields or all(str(key).isdigit() for key in fields)


def _score(item: Any) -> Score:
    if item is None or isinstance(item, Real):
        return Score(_number(item))
    if isinstance(item, list | tuple):
        return Score(_number(item[0]), int(item[1]), item[2] if len(item) > 2 else None)
    fields = _fields(item)
    if "logprob" in fields:
        value = _number(fields["logprob"])
    elif "prob" in fields:  # llama.cpp's, with post_sampling_probs
        value = math.log(fields["prob"]) if fields["prob"] else -math.inf
    else:
        return Score(by_token={int(token): _score(each) for token, each in fields.items()})
    return _named(value, fields.get("id"), fields.get("token", fields.get("decoded_token")))


def _number(value: Any) -> float | None:
    if value is None:
        return None
    return -math.inf if value <= _IMPOSSIBLE else float(value)


def _named(value: float | None, token: Any, text: Any) -> Score:
    if spelt := _TOKEN_ID.fullmatch(str(text)):
        return Score(value, int(spelt[1]))
    return Score(value, None if token is None else int(token), None if text is None else str(text))


def _answer(answer: Mapping[Any, Any]) -> list[list[Score]]:
    if "completion_probabilities" in answer:  # llama.cpp
        return [_completion(answer)]
    fields = answer.get("meta_info", answer)
    if "output_token_logprobs" in fields or "input_token_logprobs" in fields:  # SGLang
        return [_generation({**answer, **fields})]
    choices = answer.get("choices") or answer.get("outputs") or [answer]  # OpenAI's form, or vLLM's
    choices = [{**answer, **_given(_fields(choice))} for choice in choices]
    rows = list(map(_choice, choices))
    if answer.get("usage"):
        _require_listed(rows, choices, _fields(answer["usage"]))
    return [[replace(s, choice=index) for s in row] for index, row in enumerate(rows)]


def _require_listed(
    rows: list[list[Score]], choices: list[dict[Any, Any]], usage: Mapping[Any, Any]
) -> None:
    """`usage` counts the tokens of all choices, with the end token that a server may not list."""
    count = usage.get("completion_tokens") or 0
    listed = sum(score.part == "reply" for row in rows for score in row)
    if not listed:  # it echoes the prompt, or else scores only that
        if not any(choice.get("logprobs") for choice in choices):
            return
        listed, count = sum(map(len, rows)), count + (usage.get("prompt_tokens") or 0)
    if listed + sum(choice.get("finish_reason") == "stop" for choice in choices) < count:
        raise LabError(
            f"it lists {listed:,} of the {count:,} tokens that its usage counts. Ask for all, or "
            "leave usage out if only the last ones are missing."
        )


def _completion(answer: Mapping[Any, Any]) -> list[Score]:
    """llama.cpp lists no log-prob for a token that ends inside a character, nor for a stop word."""
    count = None if answer.get("stop_type") == "word" else answer.get("tokens_predicted")
    scores = list(map(_score, answer["completion_probabilities"]))
    return _reply(scores, answer.get("tokens"), count, "Ask with return_tokens, to get all.")


def _generation(answer: Mapping[Any, Any]) -> list[Score]:
    """SGLang lists the prompt from `logprob_start_len` on, and its `output_ids` may begin in it."""
    prompt = [replace(_score(i), part="prompt") for i in answer.get("input_token_logprobs") or ()]
    if prompt:
        prompt = [Score()] * (answer.get("prompt_tokens", 0) - len(prompt)) + prompt
    if (listed := answer.get("output_token_logprobs")) is None:
        return prompt
    count, tokens = answer.get("completion_tokens"), answer.get("output_ids") or []
    tokens = tokens if count is None else tokens[max(len(tokens) - count, 0) :]
    return prompt + _reply(list(map(_score, listed)), tokens, count, "Give its output_ids too.")


def _reply(scores: list[Score], tokens: Any, count: int | None, advice: str) -> list[Score]:
    """A score for each token that was generated, which is blank where the answer has none."""
    if tokens:
        left = scores[::-1]
        row = [left.pop() if left and left[-1].token == t else Score(token=t) for t in tokens]
        scores = scores if left else row
    if count is not None and len(scores) < count:
        raise LabError(f"it lists {len(scores):,} of its {count:,} tokens. {advice}")
    return [replace(score, part="reply") for score in scores]


def _given(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _choice(choice: Mapping[Any, Any]) -> list[Score]:
    held = choice.get("logprobs") or choice
    if not isinstance(held, Mapping):
        reply = list(map(_score, as_lists(held)))
    elif isinstance(held.get("content"), list):
        reply = list(map(_score, held["content"]))
    else:
        pairs = zip_longest(held.get("token_logprobs") or (), held.get("tokens") or ())
        reply = [_named(_number(value), None, text) for value, text in pairs]
    prompt_ids, reply_ids = choice.get("prompt_token_ids") or [], choice.get("token_ids") or []
    if reply and reply[0].value is None and not reply[0].by_token:  # it echoes the prompt
        whole = [*prompt_ids, *reply_ids]
        return _with_tokens(reply, whole if len(whole) == len(reply) else [])
    reply = [replace(score, part="reply") for score in reply]
    prompt = list(map(_score, choice.get("prompt_logprobs") or [None] * len(prompt_ids)))
    return _with_tokens(prompt, prompt_ids) + (reply and _with_tokens(reply, reply_ids))


def _with_tokens(scores: list[Score], tokens: Sequence[int]) -> list[Score]:
    if not tokens:
        return scores
    if len(tokens) != len(scores):
        raise LabError(f"it lists {len(tokens):,} token ids for {len(scores):,} log-probs.")
    return [for_token(score, int(token)) for score, token in zip(scores, tokens, strict=True)]


def for_token(score: Score, token: int) -> Score:
    """The score, now that its position's token is known."""
    if score.by_token is None:
        return replace(score, token=token)
    if token not in score.by_token:
        raise LabError(
            f"it has no log-prob for the token {token}, but for {sorted(score.by_token)[:5]}. "
            "Give the ids that the engine used."
        )
    return replace(score.by_token[token], token=token, part=score.part, choice=score.choice)
