"""What `torch.save` writes: every tensor and NumPy array in it, whatever holds them."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZIP_STORED, is_zipfile

from lab.errors import LabError, LimitError
from lab.files import layout, limits, pickles, trees
from lab.files.archives import APPENDED, ZIP_MAGIC, open_archive, stored_bytes
from lab.files.layout import Array, Contents, Hints
from lab.files.leaves import LAYER, add_leaf
from lab.files.pickles import CURE, Record
from lab.files.rebuilding import Rebuilder, is_array, is_scalar, itemsize

_LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # after a few bytes that give the protocol
_KIND = "a torch checkpoint"
_MODULE = ("_parameters", "_buffers", "_modules")
# Objects that stand for one value, whose parts mean nothing apart.
_VALUE = re.compile(r"(numpy|datetime|_codecs)\..*")


def is_checkpoint(path: Path) -> bool:
    """Whether the file begins as torch's do."""
    with path.open("rb") as file:
        start = file.read(32)
    return _LEGACY_MAGIC in start or (start.startswith(ZIP_MAGIC) and is_zipfile(path))


def read_checkpoint(path: Path, hints: Hints) -> Contents:
    """Every tensor, under a dotted name. The rest, such as a loss, comes only if asked for."""
    contents, others = Contents(), []
    with path.open("rb") as file, layout.damaged(_KIND):
        start = file.read(32)
        if not start.startswith(ZIP_MAGIC) and _LEGACY_MAGIC not in start:
            raise LabError(f"It was not written by torch.save. {CURE}")
        is_zipped = start.startswith(ZIP_MAGIC)
        tree, rebuilder = _zipped(path, hints) if is_zipped else _legacy(path, file, hints)
        for name, leaf in trees.every_leaf(tree, _opener(rebuilder, hints.plain_numbers)).items():
            if not is_array(leaf):
                if hints.plain_numbers:
                    if isinstance(leaf, list | tuple):  # a pickle may repeat one long list
                        rebuilder.spend(trees.listed_shape(leaf) or [len(leaf)], 8, repr(name))
                    add_leaf(contents, name, leaf)
                elif not trees.is_empty(leaf):
                    kind = f" (a {leaf.kind:.60})" if isinstance(leaf, Record) else ""
                    others.append((name or "all of it") + kind)
                continue
            try:
                tensor = rebuilder.array(leaf, repr(name) if name else "The tensor")
            except LimitError:
                raise
            except LabError as error:
                contents.leave_unread(name, path, str(error))
            else:
                contents.add(name, tensor)
    if others:
        contents.notes.append(f"Left out, since they are not tensors: {layout.listed(others)}.")
    return contents


def _opener(rebuilder: Rebuilder, plain_numbers: bool) -> Callable[[Any], Any]:
    """Gives what is inside an object. A module's tensors get the names of its `state_dict`."""
    seen: set[int] = set()
    spelt: set[int] = set()  # a configuration that many layers share counts once

    def number(node: Any) -> Any:
        return rebuilder.array(node, "A scalar")[()] if is_scalar(node) else node

    def inside(node: Any) -> Any:
        if isinstance(node, set | frozenset) and not all(isinstance(part, str) for part in node):
            node = list(node)
        if isinstance(node, list | tuple):
            return [*map(number, node)] if plain_numbers or not _is_plain(node) else ""
        if isinstance(node, type) and issubclass(node, Record):  # a class, a function or a dtype
            return node.kind
        if not isinstance(node := number(node), Record) or is_array(node):
            return bytes(node) if isinstance(node, bytearray) else node
        if node.kind == "collections.OrderedDict":
            return dict(*node.arguments) | node.items if node.arguments else node.items
        if plain_numbers and node.kind in ("builtins.set", "builtins.frozenset"):
            return inside(set(*node.arguments))
        if plain_numbers and node.kind.startswith("pathlib."):
            return PurePosixPath(*node.arguments).as_posix()
        if plain_numbers and node.kind == "torch.device":
            return ":".join(map(str, node.arguments))
        if plain_numbers and _VALUE.fullmatch(node.kind):
            return _spelt(node)
        if id(node) in seen:  # a configuration may refer to its parent
            return f"an earlier {node.kind}"
        seen.add(id(node))
        held = _parts(node)
        if all(part in held for part in _MODULE):
            own = {key: value for part in _MODULE for key, value in inside(held[part]).items()}
            layer = {LAYER: _layer(node, _settings(held, spelt), own)} if plain_numbers else {}
            return own | {key: value for key, value in held.items() if is_array(value)} | layer
        if plain_numbers:
            return held or node.kind
        return {key: part for key, part in held.items() if not _is_plain(part)} or node

    return inside


def _layer(module: Record, settings: Iterable[str], members: dict[Any, Any]) -> list[str]:
    """A module's class, its settings and its members."""
    return [module.kind.rpartition(".")[2], *sorted(settings), *sorted(map(str, members))]


def _settings(held: dict[Any, Any], seen: set[int], prefix: str = "") -> Iterator[str]:
    """The public attributes that are plain or functions, also inside a dict or a configuration."""
    for key, value in held.items():
        if str(key).startswith("_") or is_array(value):
            continue
        if _is_plain(value) or isinstance(value, type):
            yield f"{prefix}{key}={getattr(value, 'kind', value)}"
        elif isinstance(value, dict | Record) and id(value) not in seen:
            seen.add(id(value))
            parts = _parts(value) if isinstance(value, Record) else value
            yield from _settings(parts, seen, f"{prefix}{key}.")


def _parts(record: Record) -> dict[Any, Any]:
    state = record.state
    if not isinstance(state, dict):
        state = {} if state is None else {"state": state}
    return dict(enumerate(record.arguments)) | state | record.items


def _is_plain(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return all(issubclass(kind, int | float | str | bytes | None) for kind in set(map(type, parts)))


def _spelt(value: Record) -> list[str | bytes]:
    """All the parts of one value, as text."""
    parts = trees.leaves(value, lambda node: _parts(node) if isinstance(node, Record) else node)
    cells = (cell for p in parts.values() for cell in (p if isinstance(p, list | tuple) else [p]))
    return [c if isinstance(c, str | bytes) else str(getattr(c, "kind", c)) for c in cells]


def _zipped(path: Path, hints: Hints) -> tuple[Any, Rebuilder]:
    with open_archive(path, _KIND) as archive:
        data, members = layout.file_bytes(path, hints), {}
        for member in archive.infolist():
            name = member.filename.partition("/")[2]
            if member.compress_type == ZIP_STORED:  # as torch leaves it, so it can stay on the disk
                members[name] = stored_bytes(data, member)
            else:
                members[name] = layout.bytes_as_array(archive.read(member))
    if "constants.pkl" in members:
        raise LabError(f"It is a TorchScript program, which could run code. {CURE}")
    limits.TEXT_BYTES.check(members["data.pkl"].size, "Its pickle")
    tree, _ = pickles.load(io.BytesIO(members["data.pkl"].tobytes()))
    storages = {name.removeprefix("data/"): stored for name, stored in members.items()}
    return tree, Rebuilder(path, storages, bytes(members.get("byteorder", b"")) == b"big")


def _legacy(path: Path, file: IO[bytes], hints: Hints) -> tuple[Any, Rebuilder]:
    """The magic number, a version, facts on the system, the content, the storages' keys, data."""
    file.seek(0)
    *_, (tree, references), (keys, _) = (pickles.load(file) for _ in range(5))
    sizes = {r.arguments[1]: itemsize(r) * r.arguments[3] for r in references}
    data, start = layout.file_bytes(path, hints), file.tell()
    storages: dict[str, Array] = {}
    for key in keys:
        storages[key] = data[start + 8 : (start := start + 8 + sizes[key])]  # after its count
    if start < data.size and storages.keys() == sizes.keys():
        raise LabError(APPENDED)
    return tree, Rebuilder(path, storages, big_endian=False)
