"""What `diff` is given, as pairs of arrays: from files, folders, tables or Python objects."""

import os
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from lab.diffing.arrays import stored_format
from lab.diffing.findings import Pair
from lab.errors import LabError, LimitError
from lab.files import Hints, trees
from lab.files.json_files import JSON_SUFFIXES, by_key
from lab.files.layout import UNNAMED, Array, Contents, Unread, get_dtype, listed
from lab.files.leaves import add_leaf
from lab.files.numerals import EXACT_INTEGERS
from lab.files.pairing import Pairing, pair_contents, scopes
from lab.files.reading import read_contents
from lab.files.tables import distinct
from lab.files.text import Written
from lab.formats import Format, get_format
from lab.requests.base import suggestion
from lab.results.ledger import Entry, waived

_IN_MEMORY = Path("<memory>")
_OFFERED = 20  # names, when a subtree is not found


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _contents_of(tree: Any) -> Contents:
    """A dataclass or a namespace stands for its fields, and a module for its state."""

    def inside(node: Any) -> Any:
        if isinstance(node, Mapping):
            return node
        if isinstance(node, PurePath):
            return node.as_posix()
        if type(node).__module__ == "torch" and type(node).__name__ in ("dtype", "device"):
            return str(node)
        if isinstance(node, Namespace | SimpleNamespace):
            return vars(node)
        if is_dataclass(node):
            return {field.name: getattr(node, field.name) for field in fields(node)}
        if hasattr(node, "get_submodule"):
            from lab.frontends.pytorch.holders import packing_kept  # it loads torch

            contents.has_module = True
            with packing_kept(node):
                return node.state_dict()
        return node.state_dict() if hasattr(node, "state_dict") else node

    contents, pandas = Contents(), sys.modules.get("pandas")
    for name, leaf in trees.every_leaf(tree, inside).items():
        try:
            if pandas and isinstance(leaf, pandas.DataFrame | pandas.Series):
                _add_frame(contents, name, leaf)
            else:
                add_leaf(contents, name, leaf, "memory")
        except LimitError:
            raise
        except LabError as error:  # as in a file, it stays open until it is waived
            contents.unread[name] = Unread(_IN_MEMORY, str(error), "it is no array of real numbers")
            contents.notes.append(str(error))
    if contents.unread and not contents.tensors:
        raise LabError(contents.notes[0])
    return contents


def _add_frame(contents: Contents, name: str, frame: Any) -> None:
    """A DataFrame or a Series, with the titles and the words that its CSV would give."""

    def spelt(index: Any) -> list[str]:
        levels = (index.get_level_values(level).astype(str) for level in range(index.nlevels))
        return [", ".join(map(str, parts)) for parts in zip(*levels, strict=True)]

    labels, titles, dtypes = {"labels": spelt(frame.index)}, [], []
    words: dict[str, list[Any]] = {
        str(level): spelt(frame.index.get_level_values(at))
        for at, level in enumerate(frame.index.names)
        if level is not None
    } or {"": labels["labels"]}
    if frame.ndim == 2:
        frame = frame.set_axis(distinct(spelt(frame.columns)), axis=1)
        text = frame.select_dtypes(exclude=["number", "bool"]).astype("string").fillna("")
        if text.size:
            words |= {title: text[title].tolist() for title in text}
            labels["words"] = [*map(", ".join, text.to_numpy())]
        frame = frame.drop(columns=text.columns)
        dtypes = [getattr(dtype, "numpy_dtype", dtype).name for dtype in frame.dtypes]
        for title, column in frame.select_dtypes("integer").items():  # floats would round these
            if large := [int(n) for n in column.dropna() if abs(n) >= EXACT_INTEGERS]:
                words[title] = large
        frame = frame.astype(float) if frame.to_numpy().dtype == object else frame
        titles = frame.columns.tolist()
        labels["titles"] = [title.casefold() for title in titles]
    add_leaf(contents, name, frame, "memory")
    floats = [dtype for dtype in dtypes if "float" in dtype] or [contents.tensors[name].dtype.name]
    contents.text[name] = Written(
        None,
        min(floats, key=lambda dtype: get_dtype(dtype).itemsize),
        titles,
        labels=labels,
        words=words,
        column_dtypes=dtypes,
        index=str(frame.index.name or ""),
    )


class Side:
    """The tensors of a path or of Python objects."""

    def __init__(self, source: Any, hints: Hints) -> None:
        self.hints = hints
        if is_path(source):
            self.contents = read_contents(source, hints)
        elif hints.other_side and hints.other_side.suffix.lower() in JSON_SUFFIXES:
            self.contents = _contents_of(by_key(source))  # so that records get the file's names
        else:
            self.contents = _contents_of(source)
        self._given_as: dict[str, str] = {}  # the names before a subtree was chosen

    @property
    def tensors(self) -> dict[str, Array]:
        return self.contents.tensors

    @property
    def text(self) -> dict[str, Written]:
        return self.contents.text

    def spellings(self, name: str) -> list[str]:
        """Each name by which the user may know a tensor. The last has its file's whole name."""
        whole = self._given_as.get(name, name)
        file, own = self.contents.in_file.get(whole, ("", whole))
        alias = self.contents.aliases.get(whole, whole)
        return [name, whole, alias, own or whole, "/".join(filter(None, (file, own)))]

    def keep_columns(self, name: str, titles: Sequence[str]) -> None:
        """Cut a table to these columns, in this order, if it has them all."""
        table = self.text.get(name, Written(None))
        places = [at for at in map(table.place, titles) if at is not None]
        if places and len(places) == len(titles) and places != [*range(len(table.titles))]:
            values = self.tensors[name].reshape(-1, len(table.titles))
            self.tensors[name] = values[:, places].squeeze()
            self.text[name] = table.of_columns(places)

    def name_columns_like(self, other: "Side") -> None:
        """A lone table becomes a tensor for each title, if the other side has its columns so."""
        name = next(iter(self.tensors), UNNAMED)
        table = self.text.get(name, Written(None))
        is_lone = len(self.tensors) == 1 < len(other.tensors) and name not in other.tensors
        if not (is_lone and all(table.titles)) or other.tensors.keys().isdisjoint(table.titles):
            return
        if table.words.keys() & table.titles:  # such a column is more than its numbers
            return
        columns = self.tensors.pop(name).reshape(-1, len(table.titles)).T
        for at, (title, values) in enumerate(zip(table.titles, columns, strict=True)):
            is_whole = values.dtype.kind == "f" and all(abs(values) < EXACT_INTEGERS)
            is_whole = is_whole and not any(values % 1)
            self.tensors[title] = values.astype("int64") if is_whole else values
            own = table.of_column(at)
            self.text[title] = replace(own, dtype=None) if is_whole else own
        for title, cells in table.words.items():
            if title or cells != [*map(str, range(len(cells)))]:
                self.contents.literals[title or "labels"] = cells

    def split_rows_like(self, other: "Side") -> None:
        """Lists of one length become a tensor each, where the other side's lists are ragged."""
        for name in [name for name in self.tensors if name in self.contents.numbers]:
            prefix = f"{name}." if name else ""
            is_ragged = f"{prefix}0" in other.tensors and name not in other.tensors
            if is_ragged and self.tensors[name].ndim > 1:
                for place, row in enumerate(self.tensors.pop(name)):
                    self.contents.add(part := f"{prefix}{place}", row)
                    self.contents.numbers.add(part)
                    if name in self.text:
                        self.text[part] = self.text[name]

    def weight(self, name: str) -> str:
        """The name that a weight's copies share, in a folder's model files. It is empty if none."""
        return self.contents.weights.get(self._given_as.get(name, name), "")

    def has(self, subtree: str) -> bool:
        return bool(self._under(subtree, self.tensors))

    def choose(self, subtree: str | None, field: str) -> list[Entry]:
        """Keep what is under a name, without that name. The rest is waived, by the setting."""
        if not subtree:
            return []
        old = self.contents
        if not (inner := self._under(subtree, old.tensors)):
            tops = dict.fromkeys(
                scopes(map(old.aliases.get, old.tensors, old.tensors), ()).values()
            )
            offer = suggestion(subtree, [*tops][:_OFFERED])
            raise LabError(f"{field}: no tensor is under {subtree!r}. {offer}")
        literals = self._under(subtree, old.literals)
        self._given_as = {short: name for name, short in (inner | literals).items()}
        self.contents = replace(
            old,
            tensors={short: old.tensors[name] for name, short in inner.items()},
            text={inner[name]: written for name, written in old.text.items() if name in inner},
            numbers={inner[name] for name in old.numbers if name in inner},
            literals={short: old.literals[name] for name, short in literals.items()},
            # A whole file that was not read may hold a part of any subtree.
            unread={
                name: unread
                for name, unread in old.unread.items()
                if name.endswith(unread.path.name) or self._under(subtree, [name])
            },
        )
        outside = [
            name
            for name in (*old.tensors, *old.literals)
            if name not in inner and name not in literals
        ]
        parts = scopes(outside, [(name, name) for name in inner]).values()
        return [waived(part, field) for part in dict.fromkeys(parts)]

    def _under(self, subtree: str, names: Iterable[str]) -> dict[str, str]:
        """Those of the names that are in the subtree, each with what is left of it."""
        start = re.compile(re.escape(subtree.rstrip("./*")) + r"([./]|$)")
        return {
            name: spelt[found.end() :]
            for name in names
            for spelt in (self.contents.aliases.get(name, name), name)
            if (found := start.match(spelt))
        }

    def format(self, name: str, column: Written | None = None) -> tuple[Format, ...]:
        """Text has no dtype. Its numbers are taken to have been fp32, unless one is given."""
        stored = stored_format(self.tensors[name].dtype)
        if name not in self.text:
            return stored
        if dtype := self.hints.dtype or (column or self.text[name]).dtype:
            return stored_format(get_dtype(dtype))
        return (get_format("fp32"),) if stored else ()

    def row_labels(self, name: str) -> list[list[Any]]:
        """A table's columns of words, or the other keys of the records that gave a list."""
        if name in self.contents.numbers:
            return self._lists_of_words.get((_holder(name), self.tensors[name].size), [])
        return list(self.text[name].words.values()) if name in self.text else []

    @cached_property
    def _lists_of_words(self) -> dict[tuple[str, int], list[list[Any]]]:
        """By what holds them, and by their length."""
        found = defaultdict(list)
        for name, cells in self.contents.literals.items():
            found[_holder(name), len(cells)].append(cells)
        return found

    def readings(self, name: str) -> list[tuple[Array, str]]:
        """The tensor, then whatever else its text could mean."""
        others = self.text[name].others if name in self.text and not self.hints.shape else ()
        return [(self.tensors[name], ""), *others]


def _holder(name: str) -> str:
    return re.sub(r"[^./]*$", "", name)


def label_of(left: Side, right: Side, name: str, partner: str) -> str:
    """What a pair is called. Two lone files are told apart by the one that is judged."""
    if len(left.tensors) == len(right.tensors) == 1 and name != UNNAMED:
        return name
    return next((n for n in (partner, name) if n != UNNAMED), "the tensor")


def pair_of(left: Side, right: Side, name: str, partner: str, notes: list[str]) -> Pair:
    """Where text can be read in several shapes, the other side's shape decides."""
    actual, expected = left.tensors[name], right.tensors[partner]
    label = label_of(left, right, name, partner)
    written = left.text.get(name), right.text.get(partner)
    titles = [text.titles for text in written if text and text.titles]
    doubts = [text.doubt for text in written if text and text.doubt]
    if any(written) and actual.shape != expected.shape:
        fitting = (
            (a, e, f"{assumed} {also}".strip())
            for a, assumed in left.readings(name)
            for e, also in right.readings(partner)
            if a.squeeze().shape == e.squeeze().shape and not (assumed and also)
        )
        if found := next(fitting, None):
            actual, expected, how = found
            shape = (expected if written[0] else actual).shape
            actual, expected = actual.reshape(shape), expected.reshape(shape)
            how = how or "Text has no axes of size 1."
            notes.append(f"{label} was given the other side's shape, {shape}. {how}")
        elif doubts:
            raise LabError(f"The shapes {actual.shape} and {expected.shape} differ. {doubts[0]}")
    notes += [f"{label}: {doubt}" for doubt in doubts[:1]]
    width = expected.shape[1] if any(written) and expected.ndim == 2 else 0
    return Pair(
        label,
        actual,
        expected,
        left.format(name) + right.format(partner),
        digits=tuple(text.digits if text else None for text in written),
        is_text=any(written),
        is_plain=partner != UNNAMED
        and name in left.contents.numbers
        and partner in right.contents.numbers,
        titles=next((each for each in titles if len(each) == width), [""] * width),
        row_labels=right.row_labels(partner),
    )


def with_baselines(
    pairs: list[Pair], pairing: Pairing, baseline: Side, right: Side, notes: list[str]
) -> list[Pair]:
    """A baseline's tensor goes by the expected's name, or else by the actual's."""
    notes += baseline.contents.notes
    baseline.name_columns_like(right)
    names = {to: name for name, to in pair_contents(baseline.contents, right.contents).pairs}
    spare = set(baseline.tensors) - set(names.values())
    found = []
    for pair, (actual, partner) in zip(pairs, pairing.pairs, strict=True):
        name = names.get(partner, actual if actual in spare else None)
        if name is None:
            found.append(pair)
            continue
        baseline.keep_columns(name, right.text[partner].titles if partner in right.text else ())
        values = pair_of(baseline, right, name, partner, notes).actual
        is_text = pair.digits != (None, None) or name in baseline.text or partner in right.text
        if is_text and values.squeeze().shape == pair.expected.squeeze().shape:
            values = values.reshape(pair.expected.shape)
        if values.shape != pair.expected.shape:
            raise LabError(
                f"The baseline of {pair.name} has the shape {values.shape}, where "
                f"{pair.expected.shape} is expected. Run both on the same inputs."
            )
        found.append(replace(pair, baseline=values, baseline_formats=baseline.format(name)))
    if all(pair.baseline is None for pair in found):
        has = listed([name or "one with no name" for name in baseline.tensors]) or "no tensors"
        raise LabError(
            f"The baseline has none of the tensors that are compared: it has {has}. Give them the "
            "names of the expected ones."
        )
    return found
