"""A user's Python file: what it defines, read without running it, and then its run."""

from __future__ import annotations

import ast
import symtable
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import invalidate_caches
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from lab.errors import LabError, first_line
from lab.files import limits
from lab.files.outputs import note_inputs
from lab.files.paths import AnyPath, as_path

_neighbours: set[str] = set()  # the modules that the last check took from its own folders


@dataclass(frozen=True)
class Source:
    path: Path
    text: str

    @classmethod
    def read(cls, name: AnyPath) -> Source:
        note_inputs(path := as_path(name))
        try:
            limits.TEXT_BYTES.check(path.stat().st_size, str(name))
            text = decode_source(path.read_bytes())
            compile(text, path, "exec", dont_inherit=True)
        except OSError as error:
            raise LabError(f"{name}: {error.strerror}. Give a Python file.") from None
        except (SyntaxError, UnicodeError, RecursionError) as error:
            raise LabError(f"{name} is not valid Python: {first_line(error)}.") from None
        return cls(path.absolute(), text)

    @cached_property
    def names(self) -> set[str]:
        """Those that it binds at its top level."""
        symbols = symtable.symtable(self.text, str(self.path), "exec").get_symbols()
        return {symbol.get_name() for symbol in symbols if symbol.is_local()}

    @property
    def is_problem(self) -> bool:
        return {"Model", "get_inputs"} <= self.names

    @property
    def is_solution(self) -> bool:
        return "ModelNew" in self.names

    def tree(self) -> ast.Module:
        return ast.parse(self.text, self.path)

    def run(self, tree: ast.Module, inherited: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Its globals. It runs as an import would, so without its `__main__` block."""
        suffix = "_solution" if inherited else ""
        module = ModuleType(f"_check_{self.path.stem}{suffix}")
        vars(module).update({n: v for n, v in (inherited or {}).items() if not n.startswith("__")})
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module  # where dataclasses and Triton look for it
        with self.blamed():
            exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        return vars(module)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """What its code raises becomes a LabError with the line."""
        try:
            yield
        except (LabError, MemoryError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # which is all that pytest's skips and failures are
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {f.lineno}" for f in frames if f.filename == str(self.path)]
            said = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
            raise LabError(f"{self.path.name}{''.join(lines[-1:])}: {said}.") from error


@contextmanager
def importing_beside(*sources: Source) -> Iterator[None]:
    """The files can import their neighbours, which are read afresh for each check.

    If they change the working folder, it is changed back afterwards.
    """
    for name in _neighbours:
        sys.modules.pop(name, None)
    _neighbours.clear()
    folders = [source.path.parent for source in sources]
    path, known, wrote_none = list(sys.path), set(sys.modules), sys.dont_write_bytecode
    sys.path[:0] = map(str, folders)
    invalidate_caches()
    try:
        sys.dont_write_bytecode = True  # its stamp misses an edit within the same second
        with chdir(Path.cwd()):
            yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, wrote_none
        _neighbours.update(name for name in sys.modules.keys() - known if _is_from(name, folders))


def _is_from(name: str, folders: list[Path]) -> bool:
    """A compiled extension cannot be loaded twice, and the lab may be run from its checkout."""
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    package = name.partition(".")[0]
    if not isinstance(file, str) or not file.endswith(".py") or package == "lab":
        return False
    homes = (folder / stem for folder in folders for stem in (package, f"{package}.py"))
    return any(map(Path(file).is_relative_to, homes))
