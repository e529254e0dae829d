"""The frequencies of a candidate's rotary table, measured from its own cosines and sines.

Dynamic and longrope scalings compute their frequencies on each call, so no weight tells of them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lab.engine.causes.hypotheses import Suspect
from lab.engine.layers.alignment import TapeRegion
from lab.engine.tape.tape import Node, Piece

_ROUNDED = 2.0**-6  # of a frequency, by which 16-bit arithmetic alone may move it
_FIX = (
    "Take the base and the scaling from rope_parameters or rope_scaling in the reference's config. "
    "Dynamic scaling and longrope change the frequencies beyond the original length."
)


def other_frequencies(region: TapeRegion) -> Iterator[Suspect]:
    """For a region that computes a table of cosines, beside a matched one of sines."""
    tape = region.piece.tape
    if (cosine := _wave(region, "cos")) is None:
        return
    value, shape = cosine.reads[0], tape.shapes[region.site.value]
    later = (site for site in region.alignment.pinned.values() if site.value > region.site.value)
    for site in (site for site in later if tape.shapes[site.value] == shape):
        sine = _wave(region.alignment.region(site, region.pins.unpinned), "sin")
        if sine and sine.reads[0] == value:
            break
    else:
        return
    cos, sin = (each.actual().double().reshape(-1, shape[-1]) for each in (region.site, site))
    angles = Piece.of(tape, {"angles": value}, region.pins)()["angles"].reshape(cos.shape)
    ratios = _ratios(torch.atan2(sin, cos), angles)
    speeds = angles.abs().sum(0)
    is_table = torch.allclose(angles / speeds, angles[:, :1] / speeds[0])  # positions by speeds
    if not (is_table and ratios.isfinite().all()) or (ratios - 1).abs().max() <= _ROUNDED:
        return
    fastest, slowest = (f"{ratios[i]:.3g}" for i in (speeds.argmax(), speeds.argmin()))
    text = f"its rotary frequencies are {fastest} times the reference's"
    if fastest != slowest:
        text += f" in the fastest channel and {slowest} times in the slowest"
    gain = float(torch.hypot(cos, sin).mean() / region.run(region.piece)[region.name].abs().max())
    edits = {value: partial(torch.mul, other=ratios)}
    if abs(gain - 1) > _ROUNDED:
        text += f", and it scales the table by {gain:.3g}"
        edits[cosine.results[0]] = partial(torch.mul, other=gain)
    piece = replace(region.piece, edits=edits)
    yield Suspect("rotary_scaling", text, partial(region.run, piece), fix=_FIX)


def _wave(region: TapeRegion, name: str) -> Node | None:
    """The op of that name whose result has the shape of the region's."""
    tape, value = region.piece.tape, region.site.value
    if len(tape.shapes[value]) < 2:
        return None
    waves = (node for node in region.piece.nodes if node.name == name)
    return next((n for n in waves if tape.shapes[n.results[0]] == tape.shapes[value]), None)


def _ratios(wrapped: Tensor, expected: Tensor) -> Tensor:
    """For each column, the factor from the expected angles to some that are known within a turn."""

    def within_a_turn(angles: Tensor) -> Tensor:
        return (angles + math.pi).remainder(2 * math.pi) - math.pi

    steps = expected.diff(dim=0)
    is_next = (steps > 0).all(1) & (steps < math.pi).all(1)
    ratios = within_a_turn(wrapped.diff(dim=0))[is_next].sum(0) / steps[is_next].sum(0)
    left = within_a_turn(wrapped - ratios * expected)
    return ratios + (left * expected).sum(0) / expected.square().sum(0)
