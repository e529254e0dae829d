"""The error of an accumulator against the length of the sum."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lab.arithmetic.products import Matmul, contract, quantise_operands
from lab.arithmetic.rounding import round_tensor
from lab.engine.judge.cost import OutputCost
from lab.progress import Progress
from lab.requests import Arithmetic
from lab.results import Curves, Exhibit, Series, Table

_SECTION = "Long sums"
_SIDE = 8  # of the result, so that each point is over 64 sums
_TERMS = {
    "positive": ("Terms of one sign", "Truncation and stalling add up here, as in a variance."),
    "mixed": ("Terms of both signs", "Errors partly cancel here, as in most layers."),
}


def long_sums(
    arithmetics: Sequence[Arithmetic], longest: int, seed: int, progress: Progress
) -> tuple[list[Exhibit], dict[str, float]]:
    """Two charts and a table, and each accumulator's least SNR in dB at the greatest length."""
    if not arithmetics:
        return [], {}
    lengths = np.array(sorted({*(2**k for k in range(1, longest.bit_length())), longest}))
    generator = torch.Generator().manual_seed(seed)
    a, b = torch.randn(2, _SIDE, longest, generator=generator, dtype=torch.float64) / 2
    operands = {"positive": (a.abs(), b.abs().T), "mixed": (a, b.T)}
    series: dict[str, list[Series]] = {terms: [] for terms in operands}
    for position, arithmetic in enumerate(arithmetics):
        progress(position / len(arithmetics), f"Summing in {arithmetic.name}")
        for terms, (left, right) in operands.items():
            errors = np.array([_error(left[:, :n], right[:n], arithmetic) for n in lengths])
            series[terms].append(Series(label=arithmetic.name, x=lengths, y=errors))
    charts = [
        Curves(
            name=f"sums_{terms}",
            title=title,
            help=f"{help} Only the accumulator's error is shown, and an exact sum has no point.",
            section=_SECTION,
            x_label="Terms in the sum",
            y_label="Relative RMS error",
            x_scale="log",
            y_scale="log",
            series=tuple(map(_without_zeros, series[terms])),
        )
        for terms, (title, help) in _TERMS.items()
    ]
    ends = zip(arithmetics, series["positive"], series["mixed"], strict=True)
    rows = [(x.name, x.evidence, float(p.y[-1]), float(m.y[-1]), x.about) for x, p, m in ends]
    table = Table(
        name="accumulators",
        title=f"The accumulators, all emulated, at {longest:,} terms",
        section=_SECTION,
        columns=("Arithmetic", "Evidence", "Error, one sign", "Error, both signs", "What it is"),
        rows=tuple(rows),
    )
    return [*charts, table], {
        f"{name}, summing {longest:,} terms": OutputCost(max(one_sign, both_signs)).snr_db
        for name, _, one_sign, both_signs, _ in rows
    }


def _without_zeros(series: Series) -> Series:
    return series.model_copy(update={"y": np.where(series.y == 0, np.nan, series.y)})


def _error(a: Tensor, b: Tensor, arithmetic: Arithmetic) -> float:
    a, b = (round_tensor(operand, arithmetic.storage) for operand in (a, b))
    exact = torch.matmul(*quantise_operands(Matmul(), a, b, arithmetic))
    return float((contract(Matmul(), a, b, arithmetic) - exact).norm() / exact.norm())
