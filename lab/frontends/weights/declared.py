"""Float weights that hold the values of a narrower format, as `arithmetic=` declares."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lab.files.layout import Array
from lab.formats import BLOCK_FORMATS, Format, get_format
from lab.formats.grouped import WeightSpec
from lab.frontends.weights import grids
from lab.frontends.weights.findings import Finding
from lab.frontends.weights.packed import fit_in
from lab.frontends.weights.stored import Family, Stored
from lab.requests import Arithmetic

_GROUPS = (1024, 512, 256, 128, 64, 32, 16)
_ROWS = 16  # that stand for a tensor


def as_declared(tensor: Stored, arithmetic: Arithmetic, name: str) -> Stored:
    """The tensor with the step that is declared for the reference's weight of this name."""
    stored, storage = tensor.grid.format, arithmetic.within([name]).storage_format
    if stored is None or tensor.array is None:
        spec = arithmetic.weight_spec(name)
        return with_bits(tensor, int(spec.bits)) if spec and spec.is_integer else tensor
    if storage.mantissa_bits < stored.mantissa_bits:
        grid = grids.cast_to(storage, floor=stored.min_subnormal)
        tensor, stored = replace(tensor, grid=grid), storage
    spec = arithmetic.weight_spec(name)
    if spec is None or tensor.is_vector or tensor.array is None:
        return tensor
    if len(tensor.shape) > 3:  # a filter is one row
        rows = Stored.plain(tensor.name, tensor.array.reshape(tensor.shape[0], -1))
        tensor = replace(tensor, width=rows.width, read=rows.read)
    narrow = _grid(tensor, spec, stored)
    if narrow is None or _is_another_format(tensor, spec, narrow):
        return tensor
    return replace(tensor, grid=replace(narrow, calibrated=True))


def with_bits(tensor: Stored, bits: int) -> Stored:
    """Narrow integer codes often lie one in each byte. They have the step of their own bits."""
    packing, grid = tensor.packing, tensor.grid
    is_in_bytes = packing and packing.family is Family.INT8 and 1 < bits < grid.bits
    if not (packing and is_in_bytes and fit_in(packing.parts["weight"], bits)):
        return tensor
    narrow = grids.integers(bits, grid.block)
    step = narrow.absolute - narrow.roundoff + grid.roundoff
    return replace(tensor, grid=replace(grid, name=narrow.name, bits=bits, absolute=step))


def unused_format(findings: Sequence[Finding], arithmetic: Arithmetic) -> str | None:
    """The declared format, if every matrix that it is meant for was left in wider floats."""
    specs = {
        finding: spec
        for finding in findings
        if not (weight := finding.piece.reference).is_vector
        if (spec := arithmetic.weight_spec(weight.name))
    }
    is_unused = specs and all(_is_wider(finding, spec) for finding, spec in specs.items())
    return next(iter(specs.values())).name if is_unused else None


def _is_wider(finding: Finding, spec: WeightSpec) -> bool:
    tensor = finding.piece.candidate
    if tensor.grid.format or tensor.array is None:
        return tensor.grid.format is not None and tensor.grid.bits > spec.bits
    # Its groups may be too short for a count of their levels.
    is_finer = _least_gap(tensor, tensor.grid.block) < tensor.grid.absolute / 4
    return is_finer and not finding.tally.max_error


def _is_another_format(tensor: Stored, spec: WeightSpec, grid: grids.Grid) -> bool:
    """Whether the values have fewer bits than are declared, or other groups than the name gives."""
    if not (spec.is_integer or spec.is_normal_float):
        return False
    fewer = filter(None, (_block(tensor, bits) for bits in range(1, int(spec.bits))))
    if any(_least_gap(tensor, block) > 1.5 * (grid.absolute + grid.relative) for block in fewer):
        return True
    found, named = (min(size or tensor.width, tensor.width) for size in (grid.block[1], spec.block))
    if "-" not in spec.name or (grid.block[0], found) == (1, named):
        return False
    # Groups that only happen to have few levels between them do not share one step.
    return found < named or _least_gap(tensor, grid.block) > 0.6 * grid.absolute


def _least_gap(tensor: Stored, block: grids.Block) -> float:
    """Between two levels of a typical group, as a share of its largest value."""
    groups = _some_groups(tensor, block)
    gaps = np.diff(np.sort(groups), axis=1)
    least = np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf)
    if not (is_used := np.isfinite(least)).any():
        return 0.0
    return float(np.median(least[is_used] / np.abs(groups[is_used]).max(1)))


def _grid(tensor: Stored, spec: WeightSpec, scales: Format) -> grids.Grid | None:
    """None for a matrix that was left off the grid, as an embedding often is."""
    if spec.name in BLOCK_FORMATS:
        format = BLOCK_FORMATS[spec.name]
        return grids.floats(format.element, (1, format.size), scales, name=spec.name, clip=0.34)
    if spec.bits > 8:
        return grids.cast_to(get_format(spec.name))
    block = _block(tensor, int(spec.bits))
    if block is None and (spec.block or tensor.width) > 2**spec.bits:
        return None
    block = block or (1, spec.block)
    if spec.is_integer:
        return grids.integers(int(spec.bits), block, scales)
    if spec.is_normal_float:
        return grids.nf4(block, scales)
    return grids.floats(get_format(spec.name), block, scales)


def grid_of_values(tensor: Stored, bits: int) -> grids.Grid | None:
    """The integer grid of so many bits that the values lie on, if they have few enough levels."""
    block = _block(tensor, bits)
    return block and grids.integers(bits, block, get_format("bf16"))


def _block(tensor: Stored, bits: int) -> grids.Block | None:
    """The largest groups in which the values take no more levels than the bits allow."""
    sizes = (size for size in _GROUPS if size < tensor.width)
    for block in ((0, 0), (1, 0), *((1, size) for size in sizes)):
        groups = _some_groups(tensor, block)
        levels = 1 + np.count_nonzero(np.diff(np.sort(groups)), axis=1)
        if groups.shape[1] > 2**bits >= levels.max():
            return block
    return None


def _some_groups(tensor: Stored, block: grids.Block) -> Array:
    """Those of a few rows, one in each line."""
    count, size = tensor.size // tensor.width, block[1] or tensor.width
    rows = tensor.read(np.arange(0, count, -(-count // _ROWS)))
    return rows[:, : tensor.width // size * size].reshape((-1, size) if block[0] else (1, -1))
