"""`lab.check_logprobs`: the verdict on what an inference engine returned for its tokens."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.emulation import checked_seed
from lab.arithmetic.mode import active_mode
from lab.engine.budget.promotion import exclusively
from lab.errors import LabError
from lab.experiments.example_engine import example
from lab.experiments.pretrained import Pretrained
from lab.files.logprobs import batch_in, read_parts
from lab.frontends.logprobs.exhibits import Decode, coloured_text, gaps_chart
from lab.frontends.logprobs.judging import Judged, judge_side
from lab.frontends.logprobs.measures import compare_arrays, measures_table
from lab.frontends.logprobs.model import LanguageModel
from lab.frontends.logprobs.noise import Scoring
from lab.frontends.logprobs.reading import read_rows
from lab.frontends.logprobs.sequences import Batch, line_up, stand_in_ids
from lab.progress import Listener, Progress
from lab.progress_bar import progress_bar
from lab.requests import Arithmetic, Logprobs, get_arithmetic
from lab.results import Result, Verdict

_TITLE = "Log-probs"


def check_logprobs(
    logprobs: Any,
    model: Any = None,
    input_ids: Any = None,
    mask: Any = None,
    *,
    trainer: Any = None,
    arithmetic: str | Arithmetic | Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    progress: Progress | Listener | None = None,
) -> Result:
    """Judge whether an engine's log-probs differ from the model's by rounding alone.

    Args:
        logprobs: An array or ragged lists in which `[b, t]` scores token t, or the answer of
            llama.cpp's server, vLLM or SGLang. A row shorter than its ids scores the last tokens.
            A trainer's batch, as a dict or a file, may also give the other arguments.
        model: A causal language model, which is run in float64 and left as it was. In its place a
            second set of log-probs can show a fault, but never `rounding`.
        input_ids: Of prompt and response, or a dict that also has the `attention_mask`. For an
            answer that names its tokens, those of the prompt are enough.
        mask: True at each token that counts. A leading run of one masked id is padding.
        trainer: A trainer's log-probs of the same tokens. Each side then gets a verdict.
        arithmetic: What the engine computes in. By default, the dtype of the model's weights.
        tokenizer: Anything with `decode`, to show the tokens as text.
        seed: Fixes the noise.
        progress: Called with the share done, a text and None.
    """
    if active_mode():
        raise LabError("lab.check_logprobs cannot run inside lab.emulate. Pass arithmetic instead.")
    if isinstance(model, str | PathLike):
        raise LabError("model: give the loaded model. For names and files, run a Logprobs request.")
    is_file = isinstance(logprobs, str | PathLike)
    if parts := read_parts(logprobs, "logprobs") if is_file else batch_in(logprobs):
        given = {"input_ids": input_ids, "mask": mask, "trainer": trainer}
        parts = _with_attention(parts) | {n: part for n, part in given.items() if part is not None}
        logprobs, input_ids, mask, trainer = map(parts.get, ("logprobs", *given))
    if model is not None and not callable(model) and trainer is None:
        model, trainer = None, model
    sides = {"engine": read_rows(logprobs, "logprobs")}
    if trainer is not None:
        sides["trainer"] = read_rows(trainer, "trainer")
    if not callable(model):
        if trainer is None or model is not None:
            raise LabError("model: give the model, or else a second set of log-probs as trainer.")
        ids = stand_in_ids(sides) if input_ids is None else input_ids
        return _without_model(line_up(sides, ids, mask, pad=None))

    language_model = LanguageModel(model)
    lined_up = partial(line_up, sides, input_ids, mask, language_model.setting("pad_token_id"))
    declared = get_arithmetic(language_model.dtype if arithmetic is None else arithmetic)

    def judge(batch: Batch) -> Result:
        language_model.check_size(batch.contexts)
        with exclusively(), progress_bar(progress) as report:
            scoring = Scoring(language_model, batch.contexts, declared, checked_seed(seed), report)
            judged = {side: judge_side(side, batch, scoring) for side in sides}
        return _result(batch, judged, _decoder(tokenizer), seed)

    result = judge(batch := lined_up())
    if result.verdict is Verdict.MISMATCH:
        with suppress(LabError):  # log-probs beside the wrong tokens never agree by chance
            other = lined_up(is_padded_apart=True)
            if other.lines != batch.lines and (again := judge(other)).verdict is Verdict.ROUNDING:
                return again
    return result


def run(request: Logprobs, progress: Progress) -> Result:
    """The request's files and model, or else the built-in example."""
    if request.logprobs is None:
        made = example(request.fault)
        given = made.logprobs, made.model, made.input_ids
        result = check_logprobs(*given, tokenizer=made, progress=progress)
        note = "The built-in model has random weights, and its engine computes in bf16."
        return result.model_copy(update={"request": request.to_dict(), "notes": (note,)})
    parts = read_parts(request.logprobs, "logprobs")
    for part in "input_ids", "trainer", "mask":
        if path := getattr(request, part):
            found = read_parts(path, part)
            parts |= {n: found[n] for n in (part, "attention_mask") if n in found}
    model = tokenizer = None
    if request.model:
        progress(0, "Loading the model")
        pretrained = Pretrained(request.model)
        if request.prompt:
            count = len(read_rows(parts["logprobs"], "logprobs"))
            parts["input_ids"] = [pretrained.tokens(request.prompt, None)[0]] * count
        model = pretrained.load(pretrained.config.dtype or torch.float32, "eager")
        tokenizer = _tokenizer_of(model)
    options: dict[str, Any] = {"arithmetic": request.arithmetic, "tokenizer": tokenizer}
    result = check_logprobs(**_with_attention(parts), model=model, **options, progress=progress)
    return result.model_copy(update={"request": request.to_dict()})


def _with_attention(parts: Mapping[str, Any]) -> dict[str, Any]:
    """A batch's parts as arguments, among which the attention mask goes with the ids."""
    arguments = dict(parts)
    if (attention := arguments.pop("attention_mask", None)) is not None:
        arguments["input_ids"] = {"input_ids": parts.get("input_ids"), "attention_mask": attention}
    return arguments


def _tokenizer_of(model: Any) -> Any:
    """None if the model comes without one, and then the text is shown as ids."""
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    return None


def _decoder(tokenizer: Any) -> Decode | None:
    return None if tokenizer is None else lambda token: str(tokenizer.decode([token]))


def _result(batch: Batch, sides: Mapping[str, Judged], decode: Decode | None, seed: int) -> Result:
    pairs = {f"{side} to model": (j.actual, j.expected) for side, j in sides.items()}
    if len(sides) > 1:
        pairs["engine to trainer"] = _shared(batch)[1:]
    gaps = {s: (batch.positions[batch.scored[s]], j.actual - j.expected) for s, j in sides.items()}
    exhibits = (
        coloured_text(batch, sides, decode),
        gaps_chart(gaps, "the model's"),
        measures_table(pairs),
    )
    outcomes = [judged.outcome for judged in sides.values()]
    result = Result.of(_TITLE, outcomes, exhibits=exhibits, seed=seed)
    sound = [outcome.label for outcome in outcomes if outcome.verdict is Verdict.ROUNDING]
    answer, counts = result.answer, [len(judged.actual) for judged in sides.values()]
    if result.verdict is Verdict.MISMATCH and sound:
        answer += f" The {sound[0]}'s log-probs are within rounding."
    elif result.verdict is Verdict.ROUNDING and len(set(counts)) > 1:
        answer += f" The engine scores {counts[0]:,} tokens, and the trainer {counts[1]:,}."
    return result.model_copy(update={"answer": answer})


def _without_model(batch: Batch) -> Result:
    outcome = compare_arrays(batch)
    positions, engine, trainer = _shared(batch)
    exhibits = (
        gaps_chart({"engine": (positions, engine - trainer)}, "the trainer's"),
        measures_table({"engine to trainer": (engine, trainer)}),
    )
    return Result.of(_TITLE, [outcome], exhibits=exhibits)


def _shared(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The positions that both sides have scored, and each side's log-probs there."""
    both = batch.scored["engine"] & batch.scored["trainer"]
    return batch.positions[both], batch.values("engine")[both], batch.values("trainer")[both]
