"""A plan's findings as a sentence, two tables and a chart."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lab.planning import subject as s
from lab.planning.planner import Findings, Measurement
from lab.planning.samples import rows_of
from lab.planning.subject import Layer, share_narrow
from lab.results import Curves, Exhibit, Series, Table, Verdict
from lab.results.exhibits import Cell

_FEW_HELD_BACK = 4
_MOST_POINTS = 200
_REMEDIES = {
    s.SMOOTHED: "Moving its outliers' scale into the weights",
    s.FINER: "A finer scale",
    s.BOTH: "Moving its outliers' scale into the weights, with a scale for each row,",
    s.ALL_THREE: "Smoothing, with a scale for each row and the full range of its weights,",
    s.WEIGHTS_ONLY: "Leaving its activations wide",
    s.EIGHT_BITS: "Storing it in eight bits",
}


def answer(found: Findings, precision: str, share_of: str) -> str:
    goal, count = found.goal, len(found.split.held_back)
    if any((rows_of(sample) or 1) > 1 for sample in found.split.held_back):
        noun = "batches" if count > 1 else "batch"
    else:
        noun = "samples" if count > 1 else "sample"
    reached = f"{goal.text(goal.figure(found.loss))} on {count:,} {noun} held back"
    share = f"{_percent(found.share)} of its {share_of} in {precision}"
    asked, plain = goal.text(goal.target), goal.text(goal.figure(found.all_narrow.loss))
    contrast = f"Plain {precision} in every layer gives {plain}."
    if found.verdict is Verdict.ROUNDING:
        if smoothed := sum(s.SMOOTHED in choice for choice in found.choices.values()):
            share += f" and {smoothed:,} of {len(found.layers):,} layers smoothed"
        met = f"Goal met: {reached} (asked: {asked}), with {share}."
        return met if goal.meets(found.all_narrow.loss) else f"{met} {contrast}"
    if found.verdict is Verdict.INCONCLUSIVE:
        return (
            f"Inconclusive: the plan reaches {asked} only with none of its {share_of} in "
            f"{precision}, so it merely stores some weights in fewer bits. It gives {reached}. "
            f"{contrast}"
        )
    if set(found.choices.values()) == {s.WIDE}:
        return f"Goal missed: no layer of this model can run in {precision}, so all stay wide."
    if goal.meets(found.measurements[0].loss):
        return (
            f"Goal missed: the plan meets {asked} in {found.measurements[0].runs_on}, but on "
            f"{found.measurements[-1].runs_on} it gives {reached}."
        )
    if any(goal.meets(trial.bound) for trial in found.trials):
        return (
            f"Goal missed: the plan met {asked} in the search, but gives {reached}, with {share}. "
            "Give more samples, or ask for a little more."
        )
    return (
        f"Goal missed: no plan with any layer narrow was found to reach {asked}. The best gives "
        f"{reached}, with {share}."
    )


def notes(found: Findings) -> Iterator[str]:
    split, counts = found.split, Counter(found.choices.values())
    trials = f"{len(found.trials)} trials" if len(found.trials) > 1 else "1 trial"
    yield (
        f"Of {len(found.layers):,} layers: "
        + "; ".join(f"{count:,} {choice}" for choice, count in counts.most_common())
        + f". The search made {trials} on "
        f"{len(split.searched):,} of the samples, and never saw the other {len(split.held_back):,}."
    )
    if len(split.held_back) < _FEW_HELD_BACK:
        yield "So few samples give a rough figure. Twenty or more make it steady."
    yield from found.notes


def exhibits(found: Findings, precision: str, share_of: str) -> tuple[Exhibit, ...]:
    return _summary(found, precision), _trade_off(found, share_of), _layers(found)


def _summary(found: Findings, precision: str) -> Table:
    def row(label: str, measured: Measurement) -> tuple[Cell, ...]:
        figure = found.goal.figure(measured.loss)
        is_original = measured is found.original and not found.goal.metric
        milliseconds = None if measured.seconds is None else 1000 * measured.seconds
        return (
            label,
            measured.runs_on,
            None if is_original else figure,
            measured.size / 1e6,
            milliseconds,
        )

    return Table(
        name="summary",
        title="On the samples held back",
        help="Each time is that of one sample, on this machine.",
        section="Plan",
        columns=("Model", "Runs on", found.goal.title, "Size (MB)", "Latency (ms)"),
        rows=(
            row("Original", found.original),
            row(f"Plain {precision}", found.all_narrow),
            *(row("Plan", measured) for measured in found.measurements),
        ),
    )


def _trade_off(found: Findings, share_of: str) -> Curves:
    goal, path = found.goal, found.path

    def wide(choices: s.Choices) -> float:
        return 100 * (1 - share_narrow(found.layers, choices))

    def series(label: str, points: list[tuple[float, float]], **look: str) -> Series:
        x, y = np.array(points, float).reshape(-1, 2).T
        return Series.model_validate({"label": label, "x": x, "y": y, **look})

    drawn = [series("goal", [(0, goal.target), (100, goal.target)], style="dashed")]
    if goal.is_additive:
        numbers = np.unique(np.linspace(0, path.last, _MOST_POINTS).astype(int))
        estimates = [(wide(path.choices(n)), path.estimates[n]) for n in numbers]
        drawn.append(series("estimate", [(x, goal.figure(y)) for x, y in estimates if y]))
    trials = [(wide(trial.choices), goal.figure(trial.loss)) for trial in found.trials]
    drawn += [
        series("trials", trials, style="points"),
        series("all narrow", [(0, goal.figure(found.all_narrow.loss))], style="points"),
        series("plan, held back", [(wide(found.choices), goal.figure(found.loss))], style="points"),
    ]
    return Curves(
        name="trade_off",
        title="Error against the share kept wide",
        help="The estimate adds up the layers' noise, and trials run the real model. Where the "
        "line moves with no more kept wide, layers get better scales.",
        section="Plan",
        x_label=f"Share of the {share_of} kept wide (%)",
        y_label=goal.title,
        y_scale="log" if goal.measure == "kl" else "linear",
        series=tuple(drawn),
    )


def _layers(found: Findings) -> Table:
    noises = {x.name: found.path.noises[x.name].get(s.NARROW) for x in found.layers}
    total = sum(noise for noise in noises.values() if noise and noise < math.inf) or 1.0
    work = sum(layer.work for layer in found.layers) or 1.0
    columns = ["Layer", "Kind", "Choice", "Work (%)", "Noise (%)", "Why"]
    if any(layer.module for layer in found.layers):
        columns.append("Node")

    def row(layer: Layer) -> tuple[Cell, ...]:
        noise, choice = noises[layer.name], found.choices[layer.name]
        share = None if noise is None or noise == math.inf else 100 * noise / total
        sizes = 100 * layer.work / work, share
        name = layer.module or layer.name or "(the model itself)"
        cells = name, layer.kind, choice, *sizes, _why(found, layer), layer.name
        return cells[: len(columns)]

    def rank(layer: Layer) -> tuple[bool, float]:
        return found.choices[layer.name] == s.NARROW, -(noises[layer.name] or 0)

    return Table(
        name="layers",
        title="Each layer's choice",
        help="Noise is the layer's estimated share of the output's error, were every layer narrow.",
        section="Layers",
        columns=tuple(columns),
        rows=tuple(map(row, sorted(found.layers, key=rank))),
    )


def _why(found: Findings, layer: Layer) -> str:
    choice, noises = found.choices[layer.name], found.path.noises[layer.name]
    narrow, sensitivity = noises.get(s.NARROW), found.sensitivity
    if narrow is None:
        return "It has no narrow form, or sees no data."
    if narrow == math.inf:
        if peak := sensitivity.peaks.get(layer.name):
            return f"Its values reach {peak:.3g}, which overflows or nearly does."
        return "Narrow, it gives a NaN or an infinity."
    if choice == s.NARROW:
        is_met = found.verdict is not Verdict.MISMATCH
        why = "The goal leaves room for its noise." if is_met else "It adds the least noise."
    elif choice == s.WIDE:
        why = "It adds too much noise for its size."
    else:
        gain = "to nothing"
        if narrow and noises[choice]:
            gain = f"by {10 * math.log10(narrow / noises[choice]):.1f} dB"
        why = f"{_REMEDIES[choice]} cuts its noise {gain}."
    if layer.name in sensitivity.unreached:
        why += " No gradient leads from it to the output, so it was ranked by its own error."
    return why


def _percent(share: float) -> str:
    """Never 100% or 0% for a share that is not."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 - 1e-12 else f"{share:.0%}"
