"""A reproducer's files: its script, the trial run, and their place on the disk."""

import ast
import hashlib
import inspect
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lab.errors import LabError
from lab.files import atomic_write
from lab.files.paths import as_path, portable
from lab.files.writing import is_read_only
from lab.reproducers import standalone
from lab.results.environment import environment

Draft = Mapping[str, bytes]
"""A reproducer's files, by name."""

SCRIPT = "reproduce.py"
_MARK = b"# A reproducer, written by Numerics Lab."
_SEAL = b"\n# The files as written. Once one is edited, no later reproducer replaces them.\n"
_OWN_NAME = re.compile(r"reproduce\.(py|pt|npz)|culprit(\.py|(_reference)?\.onnx|_\d+\.pkl)")
_CODE_FOLDERS = re.compile(rb"^_FOLDERS = (.*)", re.MULTILINE)
_FAULT = "The fault is there."
_SECONDS = 900  # the candidate may have to be compiled again
_WITHOUT_LAB = (
    f"import runpy, sys; sys.modules['lab'] = None; runpy.run_path({SCRIPT!r}, run_name='__main__')"
)


class UncapturedError(Exception):
    """One way to write a reproducer would not be true. The message is a clause that says why."""


def script(kind: str, about: Sequence[str], **fields: Any) -> bytes:
    """Names come from users' files, so what is said `about` it stands in comments."""
    templates = Environment(
        loader=PackageLoader("lab.reproducers"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["comment"] = _comment
    templates.filters["repr"] = repr
    shared: tuple[Any, ...] = standalone.shares, standalone.excesses, standalone.is_faulty
    text = templates.get_template(f"{kind}.jinja").render(
        mark=_MARK.decode(),
        about=about,
        fault=_FAULT,
        versions=environment(),
        judge="\n\n".join(map(inspect.getsource, shared)),
        **fields,
    )
    return text.encode(errors="backslashreplace")


def failure_of(draft: Draft) -> str:
    """A clause on what goes wrong when it runs without the lab, unless it shows the fault."""
    with TemporaryDirectory() as folder:
        for name, content in draft.items():
            Path(folder, name).write_bytes(content)
        try:
            ran = subprocess.run(
                [sys.executable, "-c", _WITHOUT_LAB],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return f"it gave no answer in {_SECONDS} s"
    if ran.returncode == 1 and _FAULT in ran.stdout:
        return ""
    if ran.returncode == 0:
        return "the fault does not show in a process of its own"
    last = ran.stderr.strip().rpartition("\n")[2][:300] or f"exit status {ran.returncode}"
    return f"it fails in a process of its own ({last})"


def placed(draft: Draft, folder: Path) -> tuple[Draft, bool]:
    """With the folders of the user's code named from `folder`, and whether the names lead there."""
    if not (line := _CODE_FOLDERS.search(code := draft.get("culprit.py", b""))):
        return draft, True
    paths = [Path(name).resolve() for name in ast.literal_eval(line[1].decode())]
    names = portable(paths, folder.resolve())
    written = repr([names[path] for path in paths]).encode()
    is_found = all((folder.resolve() / as_path(n)).resolve() == path for path, n in names.items())
    return {**draft, "culprit.py": code[: line.start(1)] + written + code[line.end(1) :]}, is_found


def check_destination(folder: Path, beside: Sequence[Path] = ()) -> list[Path]:
    """The files of an earlier reproducer, which would go. They must be just as they were written.

    `beside` are other outputs, which must not be in the way either.
    """
    for output in beside:
        place = Path(os.path.realpath(output))
        is_inside = place.parent == folder.resolve() and _OWN_NAME.fullmatch(place.name)
        if is_inside or folder.resolve().is_relative_to(place):
            raise LabError(f"Cannot write {output}: the reproducer goes there. Choose another.")
    with _blaming(folder):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        if not nearest.is_dir() or is_read_only(nearest):
            raise OSError(0, f"{nearest} is no folder that can be written")
        # A name may lead here through a folder that is yet to be made, and `..`.
        there = folder.resolve().iterdir() if folder.resolve().exists() else ()
        taken = sorted(path for path in there if _OWN_NAME.fullmatch(path.name))
        changed = _changed(taken)
    if changed:
        raise LabError(
            f"{changed[0]} is there already, and is not as a reproducer left it, so it stays. "
            "Give another folder, or remove it."
        )
    return taken


def write(draft: Draft, folder: Path) -> None:
    """All the files or none. They are first written to a hidden folder, and then renamed."""
    earlier = check_destination(folder)
    home = folder if folder.exists() else folder.parent
    with _blaming(folder):
        home.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".reproducer.", dir=home) as staging:
            (new := Path(staging, "new")).mkdir()
            for name, content in _sealed(draft).items():
                atomic_write(new / name, content)
            moves = [(new, folder)]
            if folder.exists():  # the script is the first to go and the last to come
                leaving = sorted(earlier, key=lambda path: path.name != SCRIPT)
                moves = [(path, Path(staging, path.name)) for path in leaving]
                moves += [(new / n, folder / n) for n in sorted(draft, key=SCRIPT.__eq__)]
            _rename_all(moves)


def _rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def _sealed(draft: Draft) -> Draft:
    """The script ends with a digest of each file, by which a later run tells what was edited."""
    digests = "".join(f"# {_digest(content)} {name}\n" for name, content in sorted(draft.items()))
    return {**draft, SCRIPT: draft[SCRIPT] + _SEAL + digests.encode()}


def _changed(paths: Sequence[Path]) -> list[Path]:
    """Those that the user has put there, edited, linked or made read-only."""
    plain = (p for p in paths if p.is_file() and not p.is_symlink() and not is_read_only(p))
    contents = {path.name: path.read_bytes() for path in plain}
    contents[SCRIPT], _, seal = contents.get(SCRIPT, b"").rpartition(_SEAL)
    lines = seal.decode(errors="replace").splitlines()
    if not all(re.fullmatch(r"# \w{16} \S+", line) for line in lines):
        lines = []  # something was added below it
    sound = {name for name, content in contents.items() if f"# {_digest(content)} {name}" in lines}
    return [path for path in paths if path.name not in sound]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"Cannot write a reproducer in {folder}: {error.strerror}.") from None


def _comment(text: str) -> str:
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return textwrap.fill(
        printable, 100, initial_indent="# ", subsequent_indent="# ", break_long_words=False
    )
