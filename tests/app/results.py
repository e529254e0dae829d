"""Results made by hand, which hold one of everything that can be shown."""

import numpy as np

from lab.formats import get_format
from lab.results import (
    BudgetUse,
    Cause,
    Curves,
    Grid,
    Mark,
    Network,
    Node,
    Outcome,
    Result,
    Series,
    Table,
    Tolerance,
    Verdict,
)
from lab.results.metrics import compare_tensors

AWKWARD = ["<b>x</b>", "![](x)", "__init__", "=1+1", "</script><img src=x>", ":smile: $a$ %{x}"]


def judged(name, actual, expected, budget=1e-2, flips=None):
    """A tensor's diff under one budget for all elements."""
    diff = compare_tensors(name, actual, expected, get_format("bf16"))
    budgets = diff.map.measures["error"] / budget
    worst = float(np.nan_to_num(np.abs(budgets).max(), nan=np.inf))
    use = BudgetUse(
        worst=worst,
        rms=worst / 4,
        element=diff.metrics.worst,
        beyond=int((np.abs(budgets) > 1).sum()),
        flips=0 if flips is None else int(flips.sum()),
        hidden=0.01,
        supported=Tolerance(rtol=0.004, atol=budget),
    )
    cells = {"measures": {**diff.map.measures, "budgets": budgets}, "flips": flips}
    verdict = Verdict.ROUNDING if worst <= 1 else Verdict.MISMATCH
    update = {"map": diff.map.model_copy(update=cells), "budget": use, "verdict": verdict}
    return diff.model_copy(update=update)


def outcome(label, tensors, **fields):
    verdict = Verdict.worst(tensor.verdict for tensor in tensors)
    fields = {"execution": "native", "reason": f"{tensors[0].name} was judged", **fields}
    return Outcome(label=label, verdict=verdict, tensors=tensors, **fields)


def comparison(shape=(2, 4, 16, 16), label="faulty", name="y"):
    """A sound candidate, and one with a large error at [1, 2, 3, 4], a NaN and a flip."""
    generator = np.random.default_rng(0)
    expected = generator.normal(size=shape)
    sound = expected + generator.normal(size=shape) * 1e-3
    faulty = sound.copy()
    faulty[1, 2, 3, 4] += 5
    broken = sound.copy()
    broken[0, 1, 7, 9] = np.nan
    flips = np.zeros(judged(name, sound, expected).map.measures["error"].shape, bool)
    flips[0, 0, 5, 6] = True
    first = [judged(name, sound, expected), judged("grad(x)", sound, expected, flips=flips)]
    second = [judged(name, faulty, expected), judged("grad(x)", broken, expected)]
    cause = Cause(name="one_element", text=f"one element of {name} is wrong")
    emulated = {"execution": "emulated", "arithmetic": "h100-bf16", "evidence": "hardware"}
    candidates = [
        outcome("sound", first, seconds=0.002),
        outcome(label, second, causes=[cause], notes=[f"{name} is a note."], **emulated),
        Outcome(label="cuda", execution="native", status="unavailable", reason="there is no GPU"),
    ]
    return Result.of("A comparison", candidates, exhibits=exhibits(label), seed=0)


def exhibits(label="faulty"):
    steps = np.arange(1.0, 41)
    series = [
        Series(label="rounding alone", x=steps, y=1.2 / steps, low=0.8 / steps, style="band"),
        Series(label="reference", x=steps, y=1 / steps, style="dashed"),
        Series(label=label, x=steps, y=1 / steps + steps / 400, hover=(label,) * 40),
    ]
    axes = {"x_label": label, "y_label": label}
    cells = {"value_label": label, "columns": (1, 2, 2), "rows": (label, "b"), **axes}
    values = np.array([[0, 1, 2], [np.nan, 2, np.inf]])
    return [
        Curves(name="loss", title=label, series=series, marks=[Mark(label=label, x=9)], **axes),
        Grid(name="drift", title="Drift", scale="log", panels={label: values}, **cells),
        Grid(name="map", title="Map", scale="verdict", panels={label: values}, **cells),
        Table(name="rows", title="Rows", columns=(label, "n"), rows=((label, -1.5), ("b", None))),
        network(12, label),
    ]


def network(count, culprit="culprit"):
    """A chain with skips, whose middle node is wrong."""
    nodes = [
        Node(
            name=culprit if i == count // 2 else f"node{i}",
            op="Conv",
            x=i,
            y=i % 7 == 3,
            value=1.0 if i == count // 2 else None if i % 5 == 1 else 1e-7 * (i + 1),
            verdict=Verdict.MISMATCH if i == count // 2 else Verdict.ROUNDING,
        )
        for i in range(count)
    ]
    edges = [(i, i + 1) for i in range(count - 1)] + [(i, i + 4) for i in range(0, count - 4, 7)]
    return Network(name="graph", title="Graph", value_label="own error", nodes=nodes, edges=edges)
