"""`culprit.py`: code whose ops cannot be recorded, imported from where it lives or else copied."""

from __future__ import annotations

import inspect
import io
import math
import pickle
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lab.arithmetic.internals import is_compiled, uncompiled
from lab.errors import first_line
from lab.frontends.pytorch.foreign import Foreign, Jax
from lab.reproducers.adapters import with_jax, with_numpy
from lab.reproducers.definitions import definition_of, innermost
from lab.reproducers.folder import UncapturedError

_PORTABLE = ("lab.probing.calls", "lab.reproducers.adapters")  # they use nothing else of the lab
_UNPICKLE = """def _unpickled(name):
    with _Path(__file__).with_name(name).open("rb") as file:
        return type("Reader", (_pickle.Unpickler,), {"persistent_load": globals().get})(file).load()
"""
_FIND = """# Where your code lies, seen from here. If it has moved, set PYTHONPATH.
_FOLDERS = {folders!r}
_FOLDERS = [str(_Path(__file__).resolve().parent / _Path(name).expanduser()) for name in _FOLDERS]
_sys.path = [*_FOLDERS, *_sys.path, "."]
"""
_LOAD = """def _loaded(name, folder, file):
    if name not in _sys.modules:
        paths = [_Path(each, file) for each in (folder, *_sys.path)]
        spec = _importlib.spec_from_file_location(name, next(filter(_Path.exists, paths), file))
        _sys.modules[name] = _importlib.module_from_spec(spec)
        spec.loader.exec_module(_sys.modules[name])
    return _sys.modules[name]
"""


def literal(value: Any, spelt: Mapping[int, str]) -> str:
    """Python for a plain value, in which some objects go by a name. Else a TypeError."""
    if id(value) in spelt:
        return spelt[id(value)]
    if type(value) in (list, tuple, torch.Size):
        items = ", ".join(literal(item, spelt) for item in value)
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if type(value) is dict:
        pairs = (f"{literal(key, spelt)}: {literal(item, spelt)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if type(value) is float and not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    raise TypeError(f"a {type(value).__name__} has no literal")


class UserCode:
    """A module that binds some names. With `copies`, only installed packages are imported."""

    def __init__(self, values: Mapping[str, Any], *, copies: bool) -> None:
        self.copies = copies
        self.imported: dict[str, None] = {}  # the names of the user's files
        self.copied: list[str] = []
        self._pickles: dict[str, bytes] = {}
        self._roots: dict[str, None] = {}
        self._statements: list[str] = []
        self._bound: dict[str, Any] = {"torch": torch, "math": math}
        for name, value in values.items():
            self._bind(name, value)

    @property
    def files(self) -> dict[str, bytes]:
        body = "\n".join(self._statements)
        head = ['"""The code that reproduce.py runs."""\n', "import math"]
        parts = {  # each with whether the body needs it
            "import importlib.util as _importlib": "_loaded(" in body,
            "import pickle as _pickle": self._pickles,
            "import sys as _sys": self._roots,
            "from pathlib import Path as _Path": self._pickles or self._roots,
            "\nimport torch\n": True,
            _FIND.format(folders=list(self._roots)): self._roots,
            _UNPICKLE: self._pickles,
            _LOAD: "_loaded(" in body,
        }
        head += [part for part, is_needed in parts.items() if is_needed]
        return {"culprit.py": "\n".join([*head, body, ""]).encode(), **self._pickles}

    def _bind(self, name: str, value: Any) -> str:
        if name in self._bound:
            if self._bound[name] is not value:
                raise UncapturedError(f"its code uses the name {name} for two things")
            return name
        self._bound[name] = value
        plain = innermost(value)
        if isinstance(value, ModuleType):
            statement = f"import {self._importable(value)} as {name}"
        elif isinstance(value, Foreign):
            adapter = with_jax if isinstance(value, Jax) else with_numpy
            statement = f"{name} = {self._partial(partial(adapter, value.function))}"
        elif imported := self._import(name, value):
            statement = imported
        elif is_compiled(value):
            original = uncompiled(value) if isinstance(value, torch.nn.Module) else plain
            statement = f"{name} = torch.compile({self._expression(original)})"
        elif inspect.isfunction(plain) or isinstance(plain, type):
            statement = self._copy(name, value)
        else:
            statement = f"{name} = {self._value(value)}"
        self._statements.append(statement)
        return name

    def _expression(self, value: Any) -> str:
        if not _is_code(value):
            return self._value(value)
        known = next((name for name, bound in self._bound.items() if bound is value), None)
        name = getattr(value, "__name__", "")
        is_free = name.isidentifier() and name not in self._bound and innermost(value) is value
        return known or self._bind(name if is_free else f"_code_{len(self._bound)}", value)

    def _value(self, value: Any) -> str:
        if isinstance(value, partial):
            return self._partial(value)
        try:
            return literal(value, {})
        except TypeError:
            return self._pickled(value)

    def _partial(self, call: partial[Any]) -> str:
        given = [self._expression(each) for each in (call.func, *call.args)]
        given += [f"{name}={self._expression(each)}" for name, each in call.keywords.items()]
        return f"{self._expression(partial)}({', '.join(given)})"

    def _import(self, name: str, value: Any) -> str:
        """From the module that defined it, under whichever name that has for it."""
        home = sys.modules.get(getattr(innermost(value), "__module__", None) or "")
        if home is None or not (_is_installed(home) or (not self.copies and _is_safe(home))):
            return ""
        if (own := next((n for n, each in vars(home).items() if each is value), None)) is None:
            return ""
        if _root(home) is None and not _is_installed(home):  # it was loaded by its path
            file = Path(str(home.__file__)).absolute()
            self.imported[file.name] = self._roots[str(file.parent)] = None
            folder = f"_FOLDERS[{list(self._roots).index(str(file.parent))}]"
            return f"{name} = _loaded({home.__name__!r}, {folder}, {file.name!r}).{own}"
        return f"from {self._importable(home)} import {own}" + f" as {name}" * (own != name)

    def _importable(self, module: ModuleType) -> str:
        if _is_lab(module):
            raise UncapturedError("it computes through the lab itself, as an emulation does")
        if not _is_installed(module):
            self.imported[Path(str(module.__file__)).name] = None
            self._roots[_root(module) or str(Path.cwd())] = None
        return module.__name__

    def _copy(self, name: str, value: Any) -> str:
        plain = innermost(value)
        if _is_lab(plain) and plain.__module__ not in _PORTABLE:
            raise UncapturedError("it computes through the lab itself, as an emulation does")
        source, uses = definition_of(plain)
        own = name if plain.__name__ == "<lambda>" else plain.__name__
        if self._bound.setdefault(own, value) is not value:
            raise UncapturedError(f"its code uses the name {own} for two things")
        for used, each in uses.items():
            if used != own:
                self._bind(used, each)
        self.copied += [plain.__name__] * (not _is_lab(plain))
        if plain.__name__ == "<lambda>":
            return f"{name} = {source}"
        return f"\n\n{source.rstrip()}\n\n" + f"\n{name} = {own}" * (own != name)

    def _pickled(self, value: Any) -> str:
        """Its functions and classes are left out, and are looked up in the module."""

        class Writer(pickle.Pickler):
            def persistent_id(_, part: Any) -> str | None:
                home = sys.modules.get(getattr(innermost(part), "__module__", None) or "")
                is_own = _is_code(part) and not (home and _is_installed(home) and _has_name(part))
                return self._expression(part) if is_own else None

        try:
            Writer(file := io.BytesIO()).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise UncapturedError(f"its objects cannot be saved ({first_line(error)})") from None
        self._pickles[name := f"culprit_{len(self._pickles) + 1}.pkl"] = file.getvalue()
        return f"_unpickled({name!r})"


def _is_code(value: Any) -> bool:
    is_defined = isinstance(value, type | ModuleType) or inspect.isfunction(innermost(value))
    return is_defined or (callable(value) and (isinstance(value, Foreign) or is_compiled(value)))


def _has_name(value: Any) -> bool:
    """Whether pickle can find it again."""
    return innermost(value) is value and "<" not in getattr(value, "__qualname__", "<")


def _is_lab(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] == "lab"


def _is_installed(module: ModuleType) -> bool:
    if module.__name__ == "__main__" or _is_lab(module):
        return False
    file = Path(vars(module).get("__file__") or sys.base_prefix)
    return "site-packages" in file.parts or file.is_relative_to(sys.base_prefix)


def _is_safe(module: ModuleType) -> bool:
    """Whether importing it would neither load the lab nor run the user's script again."""
    named = (v for v in vars(module).values() if isinstance(v, ModuleType) or inspect.isfunction(v))
    return module.__name__ != "__main__" and not any(map(_is_lab, (module, *named)))


def _root(module: ModuleType) -> str | None:
    """The folder from which its name leads to its file."""
    file, parts = Path(module.__file__ or "").absolute(), tuple(module.__name__.split("."))
    path = file.parent if file.stem == "__init__" else file.with_name(file.name.partition(".")[0])
    return str(path.parents[len(parts) - 1]) if path.parts[-len(parts) :] == parts else None
