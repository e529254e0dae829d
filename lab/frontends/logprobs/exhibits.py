"""The text in the colours of its errors, and the errors along it."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from torch import Tensor

from lab.frontends.logprobs.judging import Judged
from lab.frontends.logprobs.sequences import Batch
from lab.results import ColouredText, Curves, Passage, Series

Decode = Callable[[int], str]

_SECTION = "Tokens"
_MOST_TOKENS = 1500  # that a text shows of one side
_LEAD = 100  # tokens before the first wrong one, where a sequence is too long to show


def coloured_text(batch: Batch, sides: Mapping[str, Judged], decode: Decode | None) -> ColouredText:
    """The sequences that are furthest off come first."""
    passages = [
        passage.model_copy(update={"label": f"{side} {passage.label}".strip()})
        if len(sides) > 1
        else passage
        for side, judged in sides.items()
        for passage in _passages(batch, side, judged, decode)
    ]
    return ColouredText(
        name="tokens",
        title="The text, by each token's error",
        help="Blue is within what rounding allows that token, orange beyond, and grey was not "
        "judged. Point at a token for its numbers.",
        section=_SECTION,
        passages=tuple(passages),
    )


def _passages(batch: Batch, side: str, judged: Judged, decode: Decode | None) -> Iterator[Passage]:
    places = [batch.places[place] for place in batch.scored[side].nonzero()[:, 0].tolist()]
    sizes = judged.shares.abs().nan_to_num(math.inf, math.inf).tolist()
    by_row: dict[int, dict[int, tuple[float, float]]] = {}
    for (row, column), size, expected in zip(places, sizes, judged.expected.tolist(), strict=True):
        by_row.setdefault(row, {})[column] = size, expected
    room = _MOST_TOKENS
    for row in sorted(by_row, key=lambda row: -max(size for size, _ in by_row[row].values())):
        line, known = batch.lines[row], by_row[row]
        whole = range(line.start, batch.ends[row])
        first = next((t for t, (size, _) in known.items() if size > 1), min(known))
        columns = whole[max(min(first - _LEAD - whole.start, len(whole) - room), 0) :][:room]
        texts, hovers = [], []
        for t in columns:
            score, token = line.scores[side][t], line.tokens[t]
            texts.append(decode(token) if decode else score.text or f" {token}")
            hovers.append(f"token {t}, id {token}")
            if t in known:
                hovers[-1] += f": {score.value:.6g}, where the model gives {known[t][1]:.6g}"
        labels = [f"sequence {row}"] if len(batch.lines) > 1 else []
        if columns != whole:
            labels.append(f"tokens {columns[0]} to {columns[-1]}")
        shares = np.array([known[t][0] if t in known else math.nan for t in columns])
        yield Passage(
            label=", ".join(labels), tokens=tuple(texts), shares=shares, hover=tuple(hovers)
        )
        if (room := room - len(columns)) < _LEAD:
            return


def gaps_chart(gaps: Mapping[str, tuple[Tensor, Tensor]], against: str) -> Curves:
    """From each side's positions and its gaps there."""
    return Curves(
        name="gaps",
        title="The gap at each position",
        help=f"The log-prob minus {against}. Rounding scatters it evenly around zero.",
        section=_SECTION,
        x_label="position in the sequence",
        y_label="gap in log-prob",
        series=tuple(
            Series(label=side, x=positions.numpy(), y=errors.numpy(), style="points")
            for side, (positions, errors) in gaps.items()
        ),
    )
