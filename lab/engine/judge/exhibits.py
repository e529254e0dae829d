"""The findings along a model, as charts and tables."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray

from lab.engine.judge.localise import Finding, Layers
from lab.engine.judge.measures import RowErrors
from lab.results import Curves, Exhibit, Grid, Mark, Series, Table

SECTION = "Along the network"
_BLOCK = re.compile(r"\D*\d+")  # a name up to its first number, as in model.layers.3
_HELP = (
    "Own error is what a {0} adds to the inputs that it really received; inherited error comes "
    "from earlier {0}s. A fault is a leap in own error. Exact {0}s have no point."
)


def layer_exhibits(layers: Layers, label: str, ids: Sequence[int] = ()) -> Iterator[Exhibit]:
    """Folded by block first, if the model has several, since that is the quicker read.

    `ids` is the shape of the model's token ids, if it takes any.
    """
    forward = [f for f in layers.findings if f.region.role == "output"]
    backward = [f for f in layers.findings if f.region.role == "gradient"]
    if len(layers.findings) < 2:
        return
    if len(blocks := _by_block(forward)) > 2 and len(forward) > 2 * len(blocks):
        worst = [max(each, key=_gravity) for each in blocks.values()]
        title = f"The largest own error in each block: {label}"
        yield error_curves(worst, "blocks", title, "block", list(blocks))
    title = f"Own and inherited error: {label}"
    yield error_curves(forward, "errors", title, layers.noun, [f.region.name for f in forward])
    if len(backward) > 1:
        names = [finding.region.name for finding in backward]
        yield error_curves(backward, "gradient_errors", "The same, backward", layers.noun, names)
    if len(ids) == 2:
        yield from _by_token(blocks, *ids)
    yield _table(layers)
    if layers.together:
        yield Table(
            name="unmatched",
            title="Parts that were judged only together",
            section="Layers",
            help="No tensor of the reference is like these. Each is judged as part of the next.",
            columns=("tensor", "judged with"),
            rows=layers.together,
        )


def error_curves(
    findings: Sequence[Finding], name: str, title: str, noun: str, hover: Sequence[str]
) -> Curves:
    """Own error as points, beside inherited error as a line, with the first faults marked."""
    least = min((f.own for f in findings if 0 < f.own < math.inf), default=0) / 100

    def series(label: str, values: list[float], style: str) -> Series:
        y = np.array(values, np.float64)
        shown = np.where((y > least) & np.isfinite(y), y, np.nan)
        fields = {"label": label, "x": np.arange(len(y)), "y": shown, "style": style}
        return Series.model_validate(fields | {"hover": tuple(hover)})

    faults = {f.name: i for i, f in reversed(list(enumerate(findings))) if f.is_fault}
    return Curves(
        name=name,
        title=title,
        section=SECTION,
        help=_HELP.format(noun),
        x_label=f"{noun}, in order of execution",
        y_label="RMS error / RMS of the tensor",
        y_scale="log",
        series=(
            series("own", [f.own for f in findings], "points"),
            series("inherited", [f.inherited for f in findings], "line"),
        ),
        marks=tuple(
            Mark(label=layer, x=x) for layer, x in sorted(faults.items(), key=lambda f: f[1])[:1]
        ),
    )


def _by_block(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    blocks: dict[str, list[Finding]] = {}
    for finding in findings:
        block = _BLOCK.match(finding.name)
        blocks.setdefault(block[0] if block else finding.name, []).append(finding)
    return blocks


def _by_token(blocks: dict[str, list[Finding]], batch: int, length: int) -> Iterator[Grid]:
    panels = {title: np.full((len(blocks), length), np.nan) for title in ("own", "inherited")}
    for row, findings in enumerate(blocks.values()):
        for finding in findings:
            for panel, errors in zip(panels.values(), finding.rows, strict=False):
                panel[row] = np.fmax(panel[row], _at_positions(errors, batch, length))
    shown = ~np.isnan(panels["own"]).all(1)
    if length > 1 and shown.sum() > 1:
        yield Grid(
            name="tokens",
            title="The error at each token",
            section="By token",
            help="The largest in each block. Own error shows which tokens a fault touches, and "
            "inherited error how it spreads.",
            x_label="token",
            y_label="",
            value_label="RMS error / RMS of the token's values",
            scale="log",
            columns=tuple(range(length)),
            rows=tuple(compress(blocks, shown)),
            panels={title: panel[shown] for title, panel in panels.items()},
        )


def _at_positions(errors: RowErrors, batch: int, length: int) -> NDArray[np.float64]:
    """The relative error at each position, over the batch and any heads. NaN if there are none."""
    sums, shape = torch.stack((errors.error, errors.signal)), tuple(errors.error.shape)
    if shape == (batch * length,) or shape[:2] == (batch, length):
        error, signal = sums.reshape(2, batch, length, -1).sum((1, 3))
    elif len(shape) == 3 and shape[::2] == (batch, length):
        error, signal = sums.sum((1, 2))
    else:
        return np.full(length, np.nan)
    return np.asarray((error / signal).sqrt())


def _gravity(finding: Finding) -> tuple[bool, float]:
    return finding.is_fault, 0 if math.isnan(finding.own) else finding.own


def _table(layers: Layers) -> Table:
    return Table(
        name="layers",
        title="Every layer",
        section="Layers",
        help="Faults come first. Errors are RMS, as shares of the tensor's RMS, and so is the "
        "largest fault that could hide.",
        columns=(
            "layer",
            "tensor",
            "verdict",
            "own error",
            "inherited error",
            "could hide",
            "cause",
        ),
        rows=tuple(
            (
                f.layer or "",
                "result" if f.region.name == f.layer else f.region.name.removeprefix(f"{f.layer}."),
                str(f.verdict or "not judged"),
                f.own,
                None if math.isnan(f.inherited) else f.inherited,
                f.hidden if f.verdict and not f.is_fault else None,
                f.causes[0].text if f.is_fault and f.causes else f.excuse,
            )
            for f in sorted(layers.findings, key=lambda finding: not finding.is_fault)
        ),
    )
