"""The one rule for what a file or a Python object holds: no leaf is dropped.

A leaf is a tensor, or else a literal that must be equal. A gap among numbers is NaN.
"""

import math
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, Literal

import numpy as np

from lab.files import layout, trees
from lab.files.layout import Array, Contents
from lab.files.numerals import EXACT_INTEGERS, Digits, are_integers_with_gaps
from lab.files.text import Written

Source = Literal["memory", "file", "text"]

METADATA = "__metadata__."
LAYER = "__layer__"  # what a pickled module has beyond its state_dict


def add_leaf(contents: Contents, name: str, leaf: Any, source: Source = "file") -> None:
    """Add any leaf of `trees.every_leaf`."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "US":
        leaf = leaf.ravel().tolist()
    elif np.ma.is_masked(leaf):
        leaf = _with_gaps(leaf)
    if trees.is_empty(leaf) or isinstance(leaf, str | bytes):
        contents.literals[name] = [leaf if isinstance(leaf, str | bytes) else None]
    elif isinstance(leaf, list | tuple) and not trees.listed_shape(leaf):
        contents.literals[name] = list(leaf)
    elif isinstance(leaf, Number | list | tuple):
        _add_numbers(contents, name, leaf, source)
    else:
        contents.add(name, trees.to_array(leaf, name))


def add_metadata(contents: Contents, metadata: Mapping[str, Any]) -> None:
    """A header's entries, as text. Those that only describe the file's own format are left out."""
    for key, value in metadata.items():
        if key != "format" and not key.startswith("general."):
            cells = value if isinstance(value, list | np.ndarray) else [value]
            add_leaf(contents, METADATA + key, [*map(str, cells)])


def cells_of(values: Array) -> Iterator[Any]:
    """An array as the cells of a literal."""
    return (None if value != value else value for value in values.astype(object).flat)


def _with_gaps(masked: Any) -> Any:
    if masked.dtype.kind in "biu":
        return masked.astype(object).filled(math.nan).tolist()
    return masked.filled(math.nan)


def _add_numbers(contents: Contents, name: str, leaf: Any, source: Source) -> None:
    """A file does not say what computed its floats, so they count as text does, as fp32."""
    layout.check_shape(trees.listed_shape(leaf), repr(name))
    if _are_beyond_arrays(leaf):
        contents.literals[name] = list(cells_of(np.array(leaf, object)))
        return
    contents.add(name, values := trees.to_array(leaf, name))
    contents.numbers.add(name)
    if are_integers_with_gaps(values):
        contents.text[name] = Written(None, "int64")
    elif values.dtype == np.float64 and source != "memory":
        digits = Digits.of_rounded(values) if source == "text" else None
        contents.text[name] = Written(digits)


def _are_beyond_arrays(numbers: Any) -> bool:
    """Whether an array would round an integer among them, as in the state of a generator."""
    values = np.asarray(numbers)
    is_rounded = values.dtype == np.float64 and np.any(np.abs(values) >= EXACT_INTEGERS)
    return bool(is_rounded or values.dtype == object) and any(
        isinstance(number, int) and abs(number) >= EXACT_INTEGERS
        for number in np.array(numbers, object).flat
    )
