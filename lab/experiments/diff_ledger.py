"""What `diff` had to judge beside its pairs: names with no partner, and unread files."""

import filecmp
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lab.experiments.diff_sides import Side
from lab.files.folders import is_log
from lab.files.layout import Array, Unread
from lab.files.leaves import LAYER, METADATA
from lab.files.pairing import Pairing
from lab.files.unreadable import cure_for, is_lfs_pointer
from lab.results.ledger import SKIPPED_FILE, Entry, Waivers, waived

_ADVISED = 5  # patterns in a sentence
_EMBEDDING = re.compile(r"(embed_(tokens|in)|embeddings?|wte|shared)\.weight$")
_RECORD = re.compile(r"(?<![^./])\d+(?=\.|$)")  # a place in a list


def apply_waivers(
    pairing: Pairing, actual: Side, expected: Side, waivers: Waivers
) -> tuple[Pairing, list[Entry]]:
    """The names that are left to judge, and the waived. A pair goes by either of its names."""
    entries, for_files = [], _patterns_for_files(waivers, actual, expected)

    def is_kept(*named: tuple[Side, str]) -> bool:
        spellings = [side.spellings(name) for side, name in named]
        covered = [waived(name) for names in spellings for name in names[:-1] if name in waivers]
        covered += [waived(names[-1]) for names in spellings if names[-1] in for_files]
        entries.extend(covered[:1])
        return not covered

    kept = replace(
        pairing,
        pairs=[pair for pair in pairing.pairs if is_kept((expected, pair[1]), (actual, pair[0]))],
        only_actual=[name for name in pairing.only_actual if is_kept((actual, name))],
        only_expected=[name for name in pairing.only_expected if is_kept((expected, name))],
    )
    return kept, entries


def _patterns_for_files(waivers: Waivers, *sides: Side) -> Waivers:
    """Those that cover no tensor by its name. `model.*` means those, not `model.safetensors`."""
    names = [spelt for side in sides for n in side.tensors for spelt in side.spellings(n)[:-1]]
    singles = (Waivers((pattern,)) for pattern in waivers.patterns)
    return Waivers(tuple(w.patterns[0] for w in singles if not any(name in w for name in names)))


def module_entries(actual: Side, expected: Side) -> Iterator[Entry]:
    """Equal weights do not make two models the same, so a pass of two modules says what it left."""

    def is_module(side: Side) -> bool:
        return side.contents.has_module or any(n.endswith(LAYER) for n in side.contents.literals)

    is_live = actual.contents.has_module or expected.contents.has_module
    if is_live and is_module(actual) and is_module(expected):
        reason = "a module stands for its state_dict here (lab.check runs it)"
        yield Entry(name="layers, settings and other buffers", status="exempt", reason=reason)


def unpaired_entries(
    pairing: Pairing, actual: Side, expected: Side, notes: list[str]
) -> Iterator[Entry]:
    """Each expected tensor must be judged. The actual side may have more, but no rival copy."""
    tied = _tied_weights(pairing, actual, expected.tensors)
    for name in pairing.only_expected:
        if name in tied:
            notes.append(f"Only expected has {name}, which is judged by its copy {tied[name]}.")
            yield Entry(name=name, reason=f"it is tied to {tied[name]}")
        else:
            yield Entry(name=name, status="open", reason="it is only in expected")
    judged = {weight: name for name, _ in pairing.pairs if (weight := actual.weight(name))}
    for name in pairing.only_actual:
        copy = judged.get(actual.weight(name))
        ties = [] if copy else _dropped_as_tied(name, pairing, actual, expected)
        if ties and not any(np.array_equal(actual.tensors[name], actual.tensors[t]) for t in ties):
            reason = f"expected ties it to {ties[0]}, from which it differs in actual"
            yield Entry(name=name, status="open", reason=reason)
        elif copy is None or np.array_equal(actual.tensors[name], actual.tensors[copy]):
            yield Entry(name=name, status="exempt", reason="it is only in actual")
        else:
            reason = "actual has the same weight in another file, with other values"
            yield Entry(name=name, status="open", reason=reason)


def _dropped_as_tied(name: str, pairing: Pairing, actual: Side, expected: Side) -> list[str]:
    """The actual's judged weights that may stand, in the expected, for one that it left out.

    Its header names the duplicate, or its `config.json` ties the head to the embedding.
    """
    for key, cells in expected.contents.literals.items():
        file, is_metadata, dropped = key.partition(METADATA)
        if is_metadata and cells and re.search(rf"(^|[./]){re.escape(dropped)}$", name):
            return [own for own, partner in pairing.pairs if partner == f"{file}{cells[0]}"]
    config = expected.contents.skipped.get("config.json")
    if not (config and name.endswith(".weight")):
        return []
    with suppress(OSError):  # older configs leave out the default, which is to tie
        if re.search(rb'"tie_word_embeddings"\s*:\s*false', config.read_bytes()):
            return []
    shape = actual.tensors[name].shape
    return [
        own
        for own, _ in pairing.pairs
        if actual.tensors[own].shape == shape and _EMBEDDING.search(own)
    ]


def _tied_weights(pairing: Pairing, actual: Side, expected: dict[str, Array]) -> dict[str, str]:
    """For each tied weight that the actual omits, the judged one that stands for it.

    They share their memory in the expected, or the actual's header names one as the other's
    duplicate, as `safetensors.torch.save_model` does. Equal values alone show no tie.
    """

    def memory(name: str) -> object:
        values = expected[name]
        return values.ctypes.data, values.shape, values.strides, values.dtype

    judged = {memory(partner): partner for _, partner in pairing.pairs}
    tied = {
        name: judged[memory(name)]
        for name in pairing.only_expected
        if name.endswith((".weight", ".bias")) and memory(name) in judged
    }
    partners = dict(pairing.pairs)
    for key, cells in actual.contents.literals.items():
        file, is_metadata, dropped = key.partition(METADATA)
        if is_metadata and cells and (copy := partners.get(f"{file}{cells[0]}")):
            name = copy.removesuffix(str(cells[0])) + dropped
            if name in expected and np.array_equal(expected[name], expected[copy]):
                tied[name] = copy
    return tied


def with_extra_records(entries: list[Entry], pairs: list[tuple[str, str]]) -> list[Entry]:
    """The entries, with those open that make a list longer than the expected."""

    def records(name: str) -> list[tuple[str, str]]:
        return [(name[: place.start()], place[0]) for place in _RECORD.finditer(name)]

    paired = {record for name, _ in pairs for record in records(name)}
    lists = {start for start, _ in paired}
    extra = {"status": "open", "reason": "the actual has more records than the expected"}
    return [
        entry.model_copy(update=extra)
        if entry.reason == "it is only in actual"
        and any(record[0] in lists and record not in paired for record in records(entry.name))
        else entry
        for entry in entries
    ]


def skipped_entries(actual: Side, expected: Side, pairing: Pairing) -> Iterator[Entry]:
    """Each file that either folder skips. Logs come first, since they may hold numbers."""
    found, wanted = actual.contents.skipped, expected.contents.skipped
    lost = {
        name
        for skipped, names in ((found, pairing.only_expected), (wanted, pairing.only_actual))
        for name in skipped
        if name.rpartition(".")[0] in names and not is_log(name)
    }
    for name in sorted(found | wanted, key=lambda name: not is_log(name)):
        if name in lost:
            yield Entry(name=name, status="open", reason="it gave no tensor, unlike its partner")
        elif name in found and name in wanted and _are_same_files(found[name], wanted[name]):
            yield Entry(name=name, reason="it has the same bytes on both sides")
        else:
            reason = "it is skipped as a log, a setting or the like"
            yield Entry(name=name, status="exempt", reason=reason, allowance=SKIPPED_FILE)


def unread_entries(
    actual: Side, expected: Side, pairing: Pairing, notes: list[str], *, same_names: bool
) -> Iterator[Entry]:
    """What could hold tensors and was not read. The very same bytes on both sides agree."""
    unread, wanted = actual.contents.unread, expected.contents.unread
    for name in unread | wanted:
        sides = [side[name] for side in (unread, wanted) if name in side]
        if len(sides) == 2 and _are_same_bytes(*sides):
            notes.append(f"Not read, but the same on both sides, byte for byte: {name}.")
            reason = "it was not read, and has the same bytes on both sides"
            yield Entry(name=name, status="exempt", reason=reason)
        elif flaw := max(side.flaw for side in sides):
            yield Entry(name=name, status="open", reason=flaw)
        elif name in wanted or pairing.only_expected or same_names:
            yield Entry(name=name, status="open", reason="it could not be read as tensors")
        else:
            yield Entry(name=name, status="exempt", reason="it is only in actual, and was not read")


def with_advice(ledger: Sequence[Entry], judged: Iterable[str]) -> tuple[Entry, ...]:
    """The ledger with patterns that waive all that is open, and none of the names in `judged`."""
    kept = {part for name in judged for part in _covering(name)}
    groups: dict[str, list[str]] = {}
    for entry in ledger:
        if entry.status == "open":
            free = (part for part in _covering(entry.name) if part not in kept)
            groups.setdefault(next(free, f"{entry.name}$"), []).append(entry.name)
    patterns = [
        names[0] if len(names) == 1 and names[0] not in kept else widest
        for widest, names in groups.items()
    ]
    advice = f"ignore={json.dumps(patterns, ensure_ascii=False)}"
    if len(patterns) > _ADVISED:
        advice = "patterns for them as ignore=, or choose a subtree,"
    return tuple(
        e.model_copy(update={"advice": advice}) if e.status == "open" else e for e in ledger
    )


def _covering(name: str) -> list[str]:
    """The patterns without a `*` that cover the name, the widest first."""
    return [name[: cut.start()] for cut in re.finditer(r"(?<=.)[.[/]|$", name)]


def _are_same_bytes(first: Unread, second: Unread) -> bool:
    """Two empty tensor files, or two pointers to data that nobody fetched, are no comparison."""
    is_for_tensors = (first.reason or cure_for(first.path)) and first.path.suffix != ".txt"
    with suppress(OSError):
        is_empty = is_for_tensors and not first.path.stat().st_size
        if not (first.flaw or second.flaw or is_empty or is_lfs_pointer(first.path)):
            return _are_same_files(first.path, second.path)
    return False


def _are_same_files(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # it goes by size and time, which a rewritten file may keep
    with suppress(OSError):
        return filecmp.cmp(first, second, shallow=False)
    return False
