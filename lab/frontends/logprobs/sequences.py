"""Lining up scores, tokens and masks. A row shorter than its tokens scores the last ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, dropwhile, groupby, pairwise, takewhile
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lab.errors import LabError
from lab.frontends.logprobs.reading import Score, as_lists, for_token
from lab.results import Entry
from lab.results.ledger import waived

Rows = list[list[Score]]


@dataclass(frozen=True)
class Line:
    """One sequence. Its lists have an item for each of the user's columns."""

    tokens: list[int]
    scores: Mapping[str, list[Score]]  # by side: the engine's, and perhaps the trainer's
    counts: list[bool]  # by the mask
    start: int = 0  # the columns before this one are padding
    is_masked: bool = False  # whether the user said which tokens count

    @property
    def first_counted(self) -> int:
        """The first column that the mask counts, or else the end."""
        return [*self.counts, True].index(True)

    def judged(self, side: str) -> list[int]:
        """The columns that have a log-prob and count. Nothing predicts a first token."""
        columns = range(self.start + 1, len(self.tokens))
        return [t for t in columns if self.counts[t] and self.scores[side][t].value is not None]

    def due(self, side: str) -> range:
        """The columns from the first that has a log-prob, or that a mask or the engine expects."""
        engine = next(iter(self.scores.values()))
        has_parts = any(score.part for score in engine)
        for t in range(self.start + 1, len(self.tokens)):
            score = self.scores[side][t]
            is_reply = engine[t].part == "reply" if has_parts else engine[t].value is not None
            is_expected = is_reply or score.part == "reply" or (self.is_masked and self.counts[t])
            if is_expected or score.value is not None:
                return range(t, len(self.tokens))
        return range(0)


class Batch:
    """Sequences as the model reads them. Flat tensors hold each token but a sequence's first."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        self.sides = list(lines[0].scores)
        judged = {side: [set(line.judged(side)) for line in lines] for side in self.sides}
        for side, columns in judged.items():
            if not any(columns):
                raise LabError(f"The {side} has no log-prob that counts, after a first token.")
        ends = [
            max(set().union(*each), default=-1) + 1 for each in zip(*judged.values(), strict=True)
        ]
        self.ends = {row: end for row, end in enumerate(ends) if end}
        self.contexts = [
            lines[row].tokens[lines[row].start : end] for row, end in self.ends.items()
        ]
        self.places = [
            (row, t) for row, end in self.ends.items() for t in range(lines[row].start + 1, end)
        ]
        self.rows = torch.tensor([row for row, _ in self.places])
        self.positions = torch.tensor([t - lines[row].start for row, t in self.places])
        self.scored = {
            side: torch.tensor([t in columns[row] for row, t in self.places])
            for side, columns in judged.items()
        }

    def values(self, side: str) -> Tensor:
        """The side's log-probs at each place, with NaN where it has none."""
        values = (self.lines[row].scores[side][t].value for row, t in self.places)
        return torch.tensor([math.nan if v is None else v for v in values], dtype=torch.float64)

    def called(self, place: int) -> str:
        """A token by its index in `input_ids`."""
        row, column = self.places[place]
        return f"token {column} of sequence {row}" if len(self.lines) > 1 else f"token {column}"

    def entries(self, side: str, allowance: str = "") -> Iterator[Entry]:
        """For the ledger: each stretch of tokens. `allowance` widened the judged ones' budget."""
        for row, line in enumerate(self.lines):
            scores, prefix = line.scores[side], f"sequence {row}, " if len(self.lines) > 1 else ""
            if not (columns := line.due(side)) and any(line.counts[line.start + 1 :]):
                yield _open(f"sequence {row}")
            fates = ((t, line.counts[t], scores[t].value is not None) for t in columns)
            for (counts, has_value), run in groupby(fates, lambda fate: fate[1:]):
                first, *rest = (t for t, _, _ in run)
                name = prefix + (f"tokens {first} to {rest[-1]}" if rest else f"token {first}")
                if not counts:
                    yield waived(name, by="mask")
                else:
                    yield Entry(name=name, allowance=allowance) if has_value else _open(name)


def _open(name: str) -> Entry:
    return Entry(
        name=name, status="open", reason="no log-prob was given", advice="a mask that leaves it out"
    )


def line_up(
    sides: Mapping[str, Rows],
    input_ids: Any,
    mask: Any,
    pad: int | None,
    *,
    is_padded_apart: bool = False,
) -> Batch:
    """`input_ids` may be a tokeniser's output, whose `attention_mask` then says what is padding.

    Rows of log-probs that are equally long are taken to be padded as the ids are. If
    `is_padded_apart`, they have no padding beside padded ids, and have some beside ragged ones.
    """
    attention = None
    if isinstance(input_ids, Mapping):
        if "input_ids" not in input_ids:
            raise LabError("input_ids: give token ids, or a dict that has them under input_ids.")
        attention, input_ids = input_ids.get("attention_mask"), input_ids["input_ids"]
    engine = next(iter(sides.values()))
    count = len(engine)
    input_ids, attention = _for_each_choice(input_ids, engine), _for_each_choice(attention, engine)
    for side, rows in sides.items():
        _require_count(rows, count, side)
    given = _whole_numbers(input_ids, "input_ids", count)
    masks = _truth_values(mask, "mask", count)
    attended = _truth_values(attention, "attention_mask", count)
    ends = _real_ends(given, masks, attended, pad)
    unpadded = {side for side, rows in sides.items() if _is_unpadded(rows, given, masks, ends)}
    is_ragged = len(set(map(len, given))) > 1
    if is_padded_apart and is_ragged and any(masks):
        stops = [_end_of(row) for row in masks]
        masks = _cut(masks, stops)
        sides = {
            side: rows if side in unpadded else _cut(rows, stops) for side, rows in sides.items()
        }
    elif is_padded_apart and not any(masks):
        unpadded = set(sides)
    lines = []
    for row, ids in enumerate(given):
        try:
            own = {side: rows[row] for side, rows in sides.items()}
            lines.append(_line(ids, own, masks[row], attended[row], ends[row], unpadded))
        except LabError as error:
            raise LabError(f"In sequence {row}, {error}") from None
    return Batch(lines if attention is not None or mask is None else _without_padding(lines, pad))


def _end_of(mask: list[bool]) -> int:
    """The column after the last that is true."""
    return len(mask) - [*mask[::-1], True].index(True)


def _cut(rows: Sequence[list[Any]], stops: Sequence[int]) -> list[list[Any]]:
    return [row[:stop] for row, stop in zip(rows, stops, strict=True)]


def _for_each_choice(given: Any, rows: Rows) -> Any:
    """One row for each answer serves all of that answer's choices."""
    answers = list(accumulate(not any(score.choice for score in row) for row in rows))
    if answers[-1] == len(rows) or not isinstance(items := as_lists(given), list | tuple):
        return given
    prompts: Sequence[Any] = [items] if all(isinstance(each, Real) for each in items) else items
    return [prompts[answer - 1] for answer in answers] if len(prompts) == answers[-1] else given


def stand_in_ids(sides: Mapping[str, Rows]) -> list[list[int]]:
    """For log-probs that no model is to score: the ids that they name, or else each column's."""
    longest = (
        max(rows, key=lambda row: (len(row), any(score.token for score in row)))
        for rows in zip(*sides.values(), strict=False)
    )
    return [[t if s.token is None else s.token for t, s in enumerate(row)] for row in longest]


def _real_ends(
    ids: list[list[int]], masks: list[list[bool]], attended: list[list[bool]], pad: int | None
) -> list[int]:
    """Where the padding on the right begins. It is inferred as in `_without_padding`."""
    if any(attended):
        return [_end_of(row) for row in attended]
    if len({*map(len, ids), *map(len, masks)}) > 1 or not any(ids):
        return list(map(len, ids))
    runs = [_masked_run(row[::-1], mask[::-1]) for row, mask in zip(ids, masks, strict=True)]
    pads = {pad} | {row[-1] for row, run in zip(ids, runs, strict=True) if run > 1}
    return [len(r) - run if r[-1] in pads else len(r) for r, run in zip(ids, runs, strict=True)]


def _is_unpadded(
    rows: Rows, ids: list[list[int]], masks: list[list[bool]], ends: list[int]
) -> bool:
    """Whether the rows stop at their last real tokens, as a padded array's columns do not."""
    if len(set(map(len, rows))) > 1 or any(s.token is not None for row in rows for s in row):
        return True
    if any(
        end <= len(tokens) - len(rows[0]) for tokens, end in zip(ids, ends, strict=True) if tokens
    ):
        return True  # a whole row would lie on padding
    counted = [
        end - [*mask, True].index(True) if len(mask) == len(tokens) else None
        for tokens, mask, end in zip(ids, masks, ends, strict=True)
    ]
    return counted == list(map(len, rows))


def _line(
    ids: list[int],
    sides: Mapping[str, list[Score]],
    mask: list[bool],
    attended: list[bool],
    end: int,
    unpadded: set[str],
) -> Line:
    runs = [each for each, _ in groupby(attended)]
    if attended and (len(attended) != len(ids) or runs.count(True) != 1):
        raise LabError("attention_mask must have a value for each id, and one unbroken run of 1s.")
    start = attended.index(True) if attended else 0
    tokens = ids[:start] + _all_tokens(ids[start:end], next(iter(sides.values())))
    tokens, end = tokens + ids[len(tokens) :], len(tokens)
    stops = {
        side: end if side in unpadded and len(row) <= end else len(tokens)
        for side, row in sides.items()
    }
    scores = {side: _placed(row, tokens, side, start, stops[side]) for side, row in sides.items()}
    counts = [True] * len(tokens)
    if mask:
        # A short mask lies where the log-probs of its length do.
        fits = {len(row): stops[side] for side, row in sides.items()} | {len(tokens): len(tokens)}
        if (stop := fits.get(len(mask))) is None:
            raise LabError(f"mask has {len(mask):,} values for {len(tokens):,} tokens.")
        counts = [False] * (stop - len(mask)) + mask + [False] * (len(tokens) - stop)
    counts = [is_counted and start <= t < end for t, is_counted in enumerate(counts)]
    return Line(tokens, scores, counts, start, is_masked=bool(mask))


def _all_tokens(ids: list[int], scores: list[Score]) -> list[int]:
    """An answer that names its tokens needs only the prompt's ids, or none if it has those."""
    listed = list(dropwhile(lambda score: score == Score(choice=score.choice), scores))
    named = [score.token for score in listed if score.token is not None]
    is_whole = len(named) == len(scores) and _has_prompt(scores)
    if not ids and not is_whole:
        raise LabError("the log-probs do not name every token from the first on. Give input_ids.")
    if not named or len(named) < len(listed) or ids[-len(named) :] == named:
        return ids
    if is_whole and ids == named[: len(ids)]:
        return named
    if echoed := sum(score.part == "prompt" for score in listed):
        return ids + named[echoed:] if ids[-echoed:] == named[:echoed] else ids
    # Most of the answer's pairs of tokens are in a text that holds it, even if tokenised anew.
    pairs, known = list(pairwise(named)), set(pairwise(ids))
    is_inside = len(ids) > len(named) and 2 * sum(pair in known for pair in pairs) > len(pairs)
    return ids if is_whole or is_inside else ids + named


def _has_prompt(scores: list[Score]) -> bool:
    first = scores[0] if scores else Score(part="reply")
    return first.value is None and not first.by_token and first.part != "reply"


def _placed(
    scores: list[Score], tokens: list[int], side: str, start: int, stop: int
) -> list[Score]:
    """A score for each token. They end at `stop`, or begin at `start` if the first is blank."""
    spare = len(tokens) - len(scores)
    if spare < 0 and (prompt := next((t for t, s in enumerate(scores) if s.part == "reply"), 0)):
        raise LabError(
            f"the {side}'s prompt has {prompt:,} tokens, and input_ids is not that prompt. Give "
            "the ids that it had, with any that it adds at the start."
        )
    if spare < 0:
        raise LabError(
            f"the {side} has {len(scores):,} log-probs for {len(tokens):,} tokens. Give the ids of "
            "the prompt and the response together."
        )

    def fits(offset: int) -> bool:
        return all(s.token in (None, t) for s, t in zip(scores, tokens[offset:], strict=False))

    offsets = [stop - len(scores)]
    if _has_prompt(scores):
        offsets.insert(0, start if start <= spare else 0)
    offset = next(filter(fits, offsets), offsets[0])
    placed = [Score()] * offset + scores + [Score()] * (spare - offset)
    for column, (score, token) in enumerate(zip(placed, tokens, strict=True)):
        if score.token not in (None, token):
            raise LabError(
                f"token {column} is {token} in input_ids, and {score.token} for the {side}. Text "
                "that is decoded and encoded again may get other ids: give the engine's own."
            )
    try:
        return [for_token(score, token) for score, token in zip(placed, tokens, strict=True)]
    except LabError as error:
        raise LabError(f"for the {side}, {error}") from None


def _without_padding(lines: list[Line], pad: int | None) -> list[Line]:
    """A mask hides a prompt, which the model reads, as well as padding, which it does not.

    One that counts some sequence's first token hides no prompts, so it is an attention mask.
    Otherwise padding is a leading run of one masked id: of two or more, or of an id that pads.
    """
    if any(line.counts[0] for line in lines):
        return [replace(line, start=line.first_counted) for line in lines]
    runs = [_masked_run(line.tokens, line.counts) for line in lines]
    pads = {pad} | {line.tokens[0] for line, run in zip(lines, runs, strict=True) if run > 1}
    return [
        replace(line, start=run) if line.tokens[0] in pads else line
        for line, run in zip(lines, runs, strict=True)
    ]


def _masked_run(tokens: list[int], counts: list[bool]) -> int:
    """How often the first id is repeated before any token counts."""
    masked = tokens[: [*counts, True].index(True)]
    return len(list(takewhile(tokens[0].__eq__, masked)))


def _truth_values(given: Any, what: str, count: int) -> list[list[bool]]:
    rows = _whole_numbers(given, what, count)
    if any(value > 1 for row in rows for value in row):
        raise LabError(f"{what}: give 1 or True at each token that counts, and 0 at the others.")
    return [list(map(bool, row)) for row in rows]


def _whole_numbers(given: Any, what: str, count: int) -> list[list[int]]:
    """A row for each sequence, which is empty if nothing is given."""
    if given is None:
        return [[]] * count
    problem = LabError(f"{what}: give a row of whole numbers from 0 up for each sequence.")
    if len(getattr(given, "shape", ())) > 2 or not isinstance(
        given := as_lists(given), list | tuple
    ):
        raise problem
    items = [as_lists(item) for item in given]
    rows = items if items and isinstance(items[0], list | tuple) else [items]
    for row in rows:
        if not (isinstance(row, list | tuple) and row and all(map(_is_whole, row))):
            raise problem
    _require_count(rows, count, what)
    return [list(map(int, row)) for row in rows]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < 2**53 and not float(value) % 1


def _require_count(rows: Sequence[Any], count: int, what: str) -> None:
    if len(rows) != count:
        raise LabError(f"{what}: it has {len(rows):,} sequences, and logprobs has {count:,}.")
