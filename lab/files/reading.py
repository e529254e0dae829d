"""Named tensors from a file or a folder. No file can run code or have another file read."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from lab.errors import LabError, LimitError
from lab.files import folders
from lab.files.binary import read_onnx_tensor, read_raw, read_safetensors
from lab.files.checkpoints import is_checkpoint, read_checkpoint
from lab.files.gguf import read_gguf
from lab.files.json_files import JSON_SUFFIXES, read_json
from lab.files.layout import NO_HINTS, UNNAMED, Array, Contents, Hints, Unread, listed
from lab.files.npy import read_numpy
from lab.files.outputs import is_report, note_inputs
from lab.files.paths import AnyPath, as_path
from lab.files.text import read_text
from lab.files.unreadable import LFS_CURE, cure_for, is_lfs_pointer

_POSITION = re.compile(r"(arr_)?\d+")  # of numpy.savez(path, x, y) and torch.save((x, y), path)
_NO_SHARD = "it is a shard that is missing or damaged"


def _read_bin(path: Path, hints: Hints) -> Contents:
    """Hugging Face gives this suffix to torch checkpoints."""
    return (read_checkpoint if is_checkpoint(path) else read_raw)(path, hints)


READERS: dict[str, Callable[[Path, Hints], Contents]] = {
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".safetensors": read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".tar"), read_checkpoint),
    ".gguf": read_gguf,
    ".pb": read_onnx_tensor,
    ".bin": _read_bin,
    ".raw": read_raw,
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_text),
    **dict.fromkeys(JSON_SUFFIXES, read_json),
}
"""By suffix. Of two files that differ only in that, the one listed first gets the plain name."""


def read_tensors(path: AnyPath, hints: Hints = NO_HINTS) -> dict[str, Array]:
    """The tensors of a file or folder, or an error. One with no name takes that of its file."""
    contents = read_contents(path, hints)
    for unread in contents.unread.values():
        if unread.reason:
            raise LabError(f"{unread.path}: {unread.reason}")
    return contents.tensors


def read_arguments(path: AnyPath) -> dict[str, Array] | tuple[Array, ...]:
    """A model's inputs: by name, or in order if the file gives them no names of the user's."""
    tensors = read_tensors(path)
    if all(_POSITION.fullmatch(name) or name == Path(path).stem for name in tensors):
        return tuple(tensors.values())
    return tensors


def read_contents(path: AnyPath, hints: Hints = NO_HINTS) -> Contents:
    """The tensors that can be read, with all that was left out or assumed.

    Those of a large binary file, or of a large folder of them, are mapped: they stay on the disk
    until they are looked at. `Hints(mapped=True)` asks for that at any size.
    """
    source, contents = as_path(path), Contents()
    if os.path.isdir(source):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
        _add_folder(contents, source, hints)
    else:
        found = _read_file(source, hints)
        stem = source.name[: -len(_suffix(source))]
        _merge(contents, found, source.name, stem, prefix="")
        contents.stand_in = stem if UNNAMED in found.tensors else ""
    contents.notes += [
        f"{name} in {source.name} was not read. "
        + (unread.reason or cure_for(unread.path) or "No reader knows its suffix.")
        for name, unread in contents.unread.items()
    ]
    if not contents.tensors:
        raise LabError(" ".join([f"{path} holds no tensors that can be read.", *contents.notes]))
    return contents


@contextmanager
def reading(path: AnyPath) -> Iterator[Path]:
    """Gives the path of a regular file, and puts its name on whatever goes wrong in the block."""
    source = as_path(path)
    note_inputs(source)
    try:
        if not source.exists():
            raise LabError("There is no such file. Check the path.")
        if not source.is_file():
            raise LabError("It is not a regular file. Give the path of one.")
        if not source.stat().st_size and source.suffix.lower() not in (".bin", ".raw"):
            raise LabError("The file is empty. Save or copy it again.")
        if is_lfs_pointer(source):
            raise LabError(LFS_CURE)
        yield source
    except LabError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
    except OSError as error:
        raise LabError(f"{path}: It cannot be read: {error.strerror or error}.") from error
    except MemoryError:
        raise LabError(f"{path}: It does not fit in memory. Split it into smaller files.") from None


def _suffix(path: Path) -> str:
    """The one that names its reader, if any does."""
    return next((suffix for suffix in READERS if path.name.lower().endswith(suffix)), "")


def _read_file(path: Path, hints: Hints) -> Contents:
    with reading(path):
        if not _suffix(path):
            kind = f"The suffix {path.suffix}" if path.suffix else "A name with no suffix"
            cure = cure_for(path) or f"Use one of {', '.join(READERS)}."
            raise LabError(f"{kind} names no format that is read. {cure}")
        return READERS[_suffix(path)](path, hints)


def _merge(contents: Contents, found: Contents, file: str, stem: str, prefix: str) -> None:
    def named(name: str) -> str:
        return stem if name == UNNAMED else prefix + name

    for name, tensor in found.tensors.items():
        if (copy := contents.tensors.get(named(name))) is None:
            contents.add(named(name), tensor)
        elif not np.array_equal(copy, tensor, equal_nan=True):  # two shards hold it
            flaw = "shards hold copies of it that differ"
            reason = f"Shards hold copies of {name!r} that differ. Remove the stale one."
            contents.unread[named(name)] = Unread(Path(file), reason, flaw)
    contents.notes += [f"{file}: {note}" for note in found.notes]
    contents.text |= {named(name): written for name, written in found.text.items()}
    contents.numbers.update(map(named, found.numbers))
    for name, cells in found.literals.items():
        if (earlier := contents.literals.setdefault(named(name), cells)) != cells:
            contents.literals[named(name)] = earlier + cells
    contents.unread |= {named(name): unread for name, unread in found.unread.items()}


def _add_folder(contents: Contents, folder: Path, hints: Hints) -> None:
    """A tensor is named by its file's place in the folder, then by its own name, if it has one."""
    read, unread, skipped = {}, {}, []
    files, hidden = folders.files_in(folder, tuple(READERS))
    mapped = folders.to_be_mapped(files)
    for path in files:
        name = path.relative_to(folder).as_posix()
        found = _read_in_folder(
            path, hints if mapped is None else replace(hints, mapped=path in mapped)
        )
        if isinstance(found, Contents):
            read[name] = found
        elif found:
            unread[name] = found
        else:
            skipped.append(path)
    _note_missing_shards(unread, folder, files, read)
    shared = {name for name in read if hints.other_side and (hints.other_side / name).exists()}
    ranked = sorted(read, key=lambda n: (n not in shared, list(READERS).index(_suffix(Path(n)))))
    stems = folders.stems({name: _suffix(Path(name)) for name in ranked})
    named = [name for name in ranked if read[name].tensors.keys() - {UNNAMED}]
    main = folders.main_files([name for name in named if not name.lower().endswith(JSON_SUFFIXES)])
    for name, found in read.items():
        prefix = f"{stems[name].rstrip('/')}/".lstrip("/")
        _merge(contents, found, name, stems[name], prefix)
        place = name[: name.rfind("/") + 1]
        bare = {prefix + own: place + own for own in (*found.tensors, *found.literals)}
        contents.in_file |= {
            (prefix + own if own else stems[name]): (name, own)
            for own in (*found.tensors, *found.literals)
        }
        if name in main:
            contents.aliases |= bare
        if UNNAMED not in found.tensors and folders.holds_weights(name):
            contents.weights |= bare
    for name in contents.unread:
        contents.tensors.pop(name, None)  # of copies that differ, neither stands for the weight
    for name, file in unread.items():  # a file `out` must not pass for the tensor of `out.npy`
        is_taken = name in contents.tensors or name in contents.literals
        contents.unread[f"./{name}" if is_taken else name] = file
    contents.skipped = {path.relative_to(folder).as_posix(): path for path in skipped + hidden}
    if names := listed([*contents.skipped], 100):
        contents.notes.append(f"Skipped in {folder.name}, as no tensors: {names}.")


def _read_in_folder(path: Path, hints: Hints) -> Contents | Unread | None:
    """None for a file that holds no tensors."""
    if is_report(path):
        return None
    # For `diff`, whatever is not known by its name to be a setting or a log must be accounted for.
    counts = hints.plain_numbers and (not folders.is_setting(path) or folders.may_be_results(path))
    reason = ""
    if _suffix(path) and (counts or _suffix(path) not in JSON_SUFFIXES):
        try:
            found = _read_file(path, replace(hints, plain_numbers=counts))
        except LimitError:
            raise
        except LabError as error:
            reason = str(error).removeprefix(f"{path}: ")
        else:
            return found if found.tensors or found.unread or (counts and found.literals) else None
    if folders.is_log(path.name):
        return None
    if not counts and (folders.is_setting(path) or folders.is_record(path)):
        return None
    if counts or folders.could_hold_tensors(path, has_reader=bool(reason)):
        return Unread(path, reason, _NO_SHARD if reason and folders.is_shard(path) else "")
    return None


def _note_missing_shards(
    unread: dict[str, Unread], folder: Path, files: list[Path], read: dict[str, Contents]
) -> None:
    """A series of shards must be whole, and what an index lists must be there in some format."""
    held: dict[Path, set[str]] = defaultdict(set)
    for name, found in read.items():
        held[(folder / name).parent].update(found.tensors, found.unread)
    for index in filter(folders.is_index, files):
        with reading(index):
            shards = folders.shards_listed(index)
        for tensor, shard in shards.items():
            name = (index.parent.relative_to(folder) / shard).as_posix()
            if tensor not in held[index.parent]:
                reason = (
                    f"{index.name} lists it for {tensor!r:.80}, which is missing. Fetch it again."
                )
                known = unread.get(name, Unread(folder / name, reason))
                unread[name] = known._replace(flaw=_NO_SHARD)
    for path in folders.missing_shards(filter(_suffix, files)):
        gap = Unread(path, "It is missing from its series of shards. Fetch it.", _NO_SHARD)
        unread.setdefault(path.relative_to(folder).as_posix(), gap)
