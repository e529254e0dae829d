"""A sweep's cells as a sentence, a verdict map, curves and tables."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.errors import LabError
from lab.formats import INTEGER_BITS
from lab.jobs.sweep_cells import FAILED, UNAVAILABLE, Summary
from lab.report.text import number
from lab.requests import Arithmetic, Sweep, get_arithmetic
from lab.results import Curves, Grid, Result, Series, Table, Verdict
from lab.results.environment import environment
from lab.results.exhibits import Cell
from lab.results.outcome import all_of

Summaries = Sequence[Summary | None]

_GRAVITY = {verdict.value: rank for rank, verdict in enumerate(Verdict)}
_GRAVITY[FAILED] = _GRAVITY[Verdict.INCONCLUSIVE]
_NOT_RUN = 0.5  # between rounding and inconclusive, so that no square is ticked too early
_MOST_ROWS = 40
_SECTION = "Where it breaks"
_ERROR = "Relative RMS error"


def sweep_result(sweep: Sweep, summaries: Summaries) -> Result:
    """The Result of a sweep. Cells that have not run yet are None."""
    ranks = _spread(sweep, [_GRAVITY.get(s.status) if s else _NOT_RUN for s in summaries])
    errors = _spread(sweep, [s and s.error for s in summaries])
    worst = np.fmax.reduce(ranks, axis=None)
    verdict = Verdict.INCONCLUSIVE if math.isnan(worst) else list(Verdict)[math.ceil(worst)]
    exhibits: list[Any] = [_verdict_map(sweep, ranks), *_error_curves(sweep, errors)]
    exhibits.append(_cell_table(sweep, summaries))
    answer = _answer(sweep, summaries, verdict)
    if sweep.arithmetics and not np.isnan(errors).all():
        meets = (errors <= sweep.goal) & (ranks == 0)
        exhibits.append(_cheapest_table(sweep, meets, ranks == _NOT_RUN, errors))
        answer += "" if None in summaries else f"; {_goal_clause(sweep, meets)}"
    return Result(
        title=f"Sweep of {sweep.base_type.title}",
        verdict=verdict,
        answer=f"{answer}.",
        exhibits=tuple(exhibits),
        request=sweep.to_dict(),
        environment=environment([name for each in summaries if each for name in each.devices]),
    )


def describe_cell(sweep: Sweep, cell: int) -> str:
    """Such as "in_channels 64, bf16, seed 1"."""
    words = [
        f"{value}" if name == "Arithmetic" else f"{name.lower()} {value}"
        for name, value in _coordinates(sweep, cell).items()
    ]
    return ", ".join(words) or "the only cell"


def _coordinates(sweep: Sweep, cell: int) -> dict[str, Cell]:
    place = sweep.place(cell)
    found = _point(sweep, place.point)
    if sweep.arithmetics:
        found["Arithmetic"] = str(sweep.arithmetics[place.arithmetic])
    if sweep.seeds:
        found["Seed"] = sweep.seeds[place.seed]
    return found


def _point(sweep: Sweep, point: Sequence[int]) -> dict[str, Cell]:
    axes = zip(sweep.axes.items(), point, strict=True)
    return {name: _label(values[position]) for (name, values), position in axes}


def _label(value: Any) -> Cell:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _spread(sweep: Sweep, values: list[Any]) -> NDArray[np.float64]:
    """One value for each cell, with NaN for None."""
    return np.array(values, np.float64).reshape(sweep.shape)


def _names(sweep: Sweep) -> list[str]:
    return [str(arithmetic) for arithmetic in sweep.arithmetics] or ["the candidates"]


def _answer(sweep: Sweep, summaries: Summaries, verdict: Verdict) -> str:
    counts = Counter(summary.status for summary in summaries if summary)
    total, done = sweep.size, counts.total()
    so_far = f"after {done:,} of {total:,} cells, " if done < total else ""
    words = {"mismatch": "mismatched", "inconclusive": "inconclusive", FAILED: "failed to run"}
    words[UNAVAILABLE] = "cannot run here"
    faults = ", ".join(
        f"{counts[status]:,} {word}" for status, word in words.items() if counts[status]
    )
    if not faults:
        every = "its one cell is" if done == 1 else f"{all_of(done)} cells are"
        return f"{verdict.capitalize()}: {so_far}{every} within rounding"
    status = next(status for status in words if counts[status])
    first = next(n for n, summary in enumerate(summaries) if summary and summary.status == status)
    where = f"the first at {describe_cell(sweep, first)}"
    return f"{verdict.capitalize()}: {so_far or f'of {total:,} cells, '}{faults}, {where}"


def _verdict_map(sweep: Sweep, ranks: NDArray[np.float64]) -> Grid:
    """The first axis runs across. The others join the arithmetics in the rows, while they fit."""
    rows, folded = _names(sweep), ["seeds"] if sweep.axes and len(sweep.seeds) > 1 else []
    if sweep.axes:
        (across, values), *others = sweep.axes.items()
        ranks = np.moveaxis(np.fmax.reduce(ranks, axis=-1), (-1, 0), (0, -1))
        for name, settings in others:
            if len(rows) * len(settings) <= _MOST_ROWS:
                rows = [f"{row}, {name} {_label(value)}" for row in rows for value in settings]
                ranks = ranks.reshape(len(rows), *ranks.shape[2:])
            else:
                ranks, folded = np.fmax.reduce(ranks, axis=1), [*folded, name]
    else:
        across, values = "Seed", sweep.seeds or ("as given",)
    return Grid(
        name="verdicts",
        title="Verdicts",
        section=_SECTION,
        help=(f"Each square is the gravest over {', '.join(folded)}. " if folded else "")
        + "A cell that failed to run counts as inconclusive, and one not yet run is blank.",
        x_label=across,
        y_label="Arithmetic",
        value_label="Verdict",
        scale="verdict",
        columns=tuple(str(_label(value)) for value in values),
        rows=tuple(rows),
        panels={"": np.where(ranks == _NOT_RUN, np.nan, ranks)},
    )


def _error_curves(sweep: Sweep, errors: NDArray[np.float64]) -> list[Curves]:
    """One chart for each axis of numbers."""
    charts = []
    for axis, (name, values) in enumerate(sweep.axes.items()):
        if np.isnan(errors).all() or not all(type(value) in (int, float) for value in values):
            continue
        order = np.argsort(x := np.array(values, np.float64))
        others = tuple(i for i in range(errors.ndim) if i not in (axis, errors.ndim - 2))
        worst = np.fmax.reduce(errors, axis=others)[order]
        series = [Series(label=a, x=x[order], y=worst[:, i]) for i, a in enumerate(_names(sweep))]
        goal = Series(label="goal", x=x[order], y=np.full(x.size, sweep.goal), style="dashed")
        charts.append(
            Curves(
                name=f"error_by_{name}",
                title=f"Error against {name}",
                section=_SECTION,
                help="The worst over the other settings. An overflow or a zero has no point.",
                x_label=name,
                y_label=_ERROR,
                x_scale="log" if 0 < 8 * x.min() <= x.max() else "linear",
                y_scale="log",
                series=(*series, goal),
            )
        )
    return charts


def _cell_table(sweep: Sweep, summaries: Summaries) -> Table:
    rows = [
        (n, *_coordinates(sweep, n).values(), s.status, s.error, s.budget, s.answer, s.key)
        for n, s in enumerate(summaries)
        if s
    ]
    return Table(
        name="cells",
        title="Cells",
        help="The error is that of the outputs. Key names the cell's saved run.",
        columns=(
            "Cell",
            *_coordinates(sweep, 0),
            "Verdict",
            _ERROR,
            "Budget used",
            "Answer",
            "Key",
        ),
        rows=tuple(rows),
    )


def _cost(candidate: str | Arithmetic) -> tuple[float, ...]:
    """The bits of an operand, then of a stored value, then of the accumulator."""
    arithmetic = get_arithmetic("fp32")
    # A runner such as torch-bf16 ends in its format.
    for name in (str(candidate).rpartition("-")[2], candidate):
        with suppress(LabError):
            arithmetic = get_arithmetic(name)
    operands = arithmetic.operand_format
    return (
        operands.bits if operands else INTEGER_BITS[arithmetic.operands],
        arithmetic.storage_format.bits,
        arithmetic.accumulator_format.bits,
    )


def _by_cost(sweep: Sweep) -> list[int]:
    return sorted(range(len(sweep.arithmetics)), key=lambda i: _cost(sweep.arithmetics[i]))


def _goal_clause(sweep: Sweep, meets: NDArray[np.bool_]) -> str:
    goal = f"an error of {number(sweep.goal)} everywhere"
    for position in _by_cost(sweep):
        if meets[..., position, :].all():
            return f"the cheapest arithmetic that keeps within {goal} is {_names(sweep)[position]}"
    return f"no arithmetic keeps within {goal}"


def _cheapest_table(
    sweep: Sweep, meets: NDArray[np.bool_], not_run: NDArray[np.bool_], errors: NDArray[np.float64]
) -> Table:
    rows, ranking, names = [], _by_cost(sweep), _names(sweep)
    for point in np.ndindex(sweep.shape[:-2]):
        may_meet = [each.all() for each in meets[point] | not_run[point]]
        best = next((position for position in ranking if may_meet[position]), None)
        found: tuple[str, float | None] = "none", None
        if best is not None and not_run[point][best].any():
            found = "not run yet", None
        elif best is not None:
            found = names[best], float(errors[point][best].max())
        rows.append((*_point(sweep, point).values(), *found))
    return Table(
        name="cheapest",
        title="Cheapest arithmetic",
        help=f"Of those that are rounding and within an error of {number(sweep.goal)} on every "
        "seed, the one with the fewest bits in an operand, then in storage, then in a sum.",
        columns=(*sweep.axes, "Arithmetic", _ERROR),
        rows=tuple(rows),
    )
