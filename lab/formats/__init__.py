"""Number formats, rounding and scaling, on NumPy arrays. Numba loads when a kernel first runs."""

from lab.formats.blocks import BLOCK_FORMATS, BlockFormat, quantise_blocks, round_blocks
from lab.formats.cast import get_any_format, round_to
from lab.formats.rounding import MODES, Mode, round_array
from lab.formats.scalar import FORMATS, Format, format_of, get_format
from lab.formats.scaled import INTEGER_BITS, Scaled, quantise_max_abs, quantise_scaled

__all__ = [
    "BLOCK_FORMATS",
    "FORMATS",
    "INTEGER_BITS",
    "MODES",
    "BlockFormat",
    "Format",
    "Mode",
    "Scaled",
    "format_of",
    "get_any_format",
    "get_format",
    "quantise_blocks",
    "quantise_max_abs",
    "quantise_scaled",
    "round_array",
    "round_blocks",
    "round_to",
]
