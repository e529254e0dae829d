"""Finding the user's llama.cpp, and running a prompt through it with a callback on every node."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from lab.errors import LabError, UnavailableError
from lab.files.layout import Array

_SOURCE = Path(__file__).with_name("dump_nodes.cpp")
_LIBRARIES = ("libllama.so", "libllama.dylib")
_INSTEAD = "lab.check_weights judges its weights, and needs neither llama.cpp nor a compiler."


class Build(NamedTuple):
    """An installed llama.cpp, or a checkout that was built in `build`."""

    headers: tuple[Path, ...]
    libraries: Path


class Node(NamedTuple):
    """One result in llama.cpp's graph. Its shape has four axes, in NumPy's order."""

    op: str
    name: str
    values: Array


def find_build() -> Build:
    """The one at $LAB_LLAMA_CPP, or else the one whose programs are on PATH."""
    if named := os.environ.get("LAB_LLAMA_CPP"):
        roots = [Path(named).absolute()]
    else:
        programs = filter(None, map(shutil.which, ("llama-cli", "llama-quantize", "llama-server")))
        roots = [root for path in programs for root in Path(path).resolve().parents[1:3]]
    for root in roots:
        folders = (root / name for name in ("lib", "lib64", "build/bin"))
        libraries = [f for f in folders if any((f / name).is_file() for name in _LIBRARIES)]
        if libraries and (root / "include/llama.h").is_file():
            return Build((root / "include", root / "ggml/include"), libraries[0])
    where = f"in LAB_LLAMA_CPP ({named})" if named else "beside any program on PATH"
    raise UnavailableError(
        f"Running a GGUF file needs llama.cpp's headers and shared library, which are not {where}. "
        "Install conda-forge's llama.cpp or build a checkout, and set LAB_LLAMA_CPP to its folder. "
        + _INSTEAD
    )


def run_nodes(model: Path, tokens: Sequence[int]) -> list[Node]:
    """Every float32 node of one prompt, in the order of their making."""
    build = find_build()
    program = Path(_compiled(build).name, _SOURCE.stem)
    with TemporaryDirectory() as name:
        folder = Path(name)
        np.array(tokens, np.int32).tofile(folder / "tokens")
        command = [program, model.absolute(), folder / "tokens", folder, build.libraries]
        if complaint := _failure(command):
            raise LabError(f"llama.cpp cannot run {model.name}: {complaint}")
        return list(_read(folder))


@cache
def _compiled(build: Build) -> TemporaryDirectory[str]:
    """Its structs change often, so the program is made from the headers at hand, once a process."""
    compiler = shutil.which(os.environ.get("CXX") or "c++")
    if compiler is None:
        raise UnavailableError(
            f"Running a GGUF file needs a C++ compiler. Install g++, or set CXX. {_INSTEAD}"
        )
    folder = TemporaryDirectory()
    command: list[str | Path] = [compiler, "-std=c++17", _SOURCE]
    command += ["-o", Path(folder.name, _SOURCE.stem), *(f"-I{each}" for each in build.headers)]
    command += [f"-L{build.libraries}", f"-Wl,-rpath,{build.libraries}"]
    if complaint := _failure([*command, "-lllama", "-lggml", "-lggml-base"]):
        folder.cleanup()
        raise UnavailableError(
            f"The callback does not compile against the llama.cpp in {build.libraries.parent}: "
            f"{complaint} Use a newer llama.cpp. {_INSTEAD}"
        )
    return folder


def _failure(command: Sequence[str | Path]) -> str:
    """Run a command. If it fails, give its first complaint as a sentence."""
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not run.returncode:
        return ""
    lines = run.stderr.splitlines()
    telling = [line for line in lines if "error" in line or "failed" in line] or lines
    return (telling[0].strip().rstrip(".") if telling else f"it ended with {run.returncode}") + "."


def _read(folder: Path) -> Iterator[Node]:
    with (folder / "values").open("rb") as values:
        for line in (folder / "index").read_text(errors="replace").splitlines():
            op, *sizes, name = line.split(" ", 5)
            shape = [int(size) for size in sizes]
            yield Node(op, name, np.fromfile(values, np.float32, prod(shape)).reshape(shape))
