"""Damages good files at random. A reader may accept or refuse the result, but do nothing else.

A longer run: `python -m tests.files.fuzzing ROUNDS [SEED]`.
"""

import io
import random
import re
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import torch
from safetensors.torch import save_file

import lab
from lab.files import Hints, read_tensors
from lab.files.requests import read_request

TOKENS = [b"-1", b"0", b"9" * 20, b"1e999", b"nan", b"null", b"true", b"[]", b"{}", b'""', b"1.5"]
TOKENS += [b"\xff\xfe", b"\0", *(bytes([mark]) for mark in b"\n\t ,;\"'#[](){}=.|")]
NAMES = ["a.npy", "a.npz", "a.safetensors", "a.pt", "a.pb", "a.bin", "a.csv", "a.txt"]
NAMES += ["a.toml", "a.json", "a.jsonl", "a.lab"]


def write_samples(folder):
    x = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
    np.save(folder / "a.npy", x)
    np.savez(folder / "a.npz", x=x, y=x.T)
    save_file({"x": torch.tensor(x).bfloat16(), "y": torch.ones(1)}, folder / "a.safetensors")
    torch.save(
        {"x": torch.tensor(x), "n": [torch.ones(2).bfloat16()], "m": [[0.5], [x[0, 1]]]},
        folder / "a.pt",
    )
    onnx.save_tensor(onnx.numpy_helper.from_array(x), folder / "a.pb")
    x.tofile(folder / "a.bin")
    (folder / "a.csv").write_text('Title\n;a;b\n0;"1,5";2\n1;3;4e-2\n')
    (folder / "a.txt").write_text("array([[1., 2.],\n [3., nan]], dtype=float32)")
    (folder / "a.toml").write_text(
        'kind = "sweep"\nseeds = [0, 1]\n[base]\nkind = "smooth_l1"\n[axes]\nbeta = [1.0, 2]\n'
    )
    (folder / "a.json").write_text('{"kind": "diff", "shape": [1, 2], "arithmetic": {"name": "a"}}')
    (folder / "a.jsonl").write_text('{"t": "a", "p": [null, 0.5], "n": 1}\n' * 2)
    lab.diff(x + 1, x).save(folder / "a.lab")


def damage(data, generator):
    for _ in range(generator.choice([1, 1, 2, 4])):
        start = generator.randrange(len(data) + 1)
        words = [word.span() for word in re.finditer(rb"[\w.]+", data)] or [(0, 0)]
        (start, stop), new = generator.choice(
            [
                ((start, start + 1), generator.randbytes(1)),
                ((start, start), generator.choice(TOKENS)),
                (generator.choice(words), generator.choice(TOKENS)),
                ((start, start + generator.choice([1, 4, 10**6])), b""),
            ]
        )
        data = data[:start] + new + data[stop:]
    return data


def damage_member(data, generator):
    """Behind an archive's checksums, which would otherwise catch nearly everything."""
    damaged = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(damaged, "w") as target:
        chosen = generator.choice(source.namelist())
        for name in source.namelist():
            content = source.read(name)
            hit = name == chosen or name.endswith((".pkl", ".json"))
            target.writestr(name, damage(content, generator) if hit else content)
    return damaged.getvalue()


def use(path):
    if path.suffix in (".toml", ".json"):
        return read_request(path).to_dict()
    if path.suffix == ".lab":
        return lab.load(path).to_dict()
    dtype = "fp32" if path.suffix == ".bin" else None
    return lab.diff(path, read_tensors(path, Hints(dtype=dtype)), dtype=dtype)


def fuzz(sample, rounds, seed):
    """How many of the damaged files were accepted."""
    data, path, accepted = sample.read_bytes(), sample.with_stem("damaged"), 0
    generator = random.Random(seed)
    for _ in range(rounds):
        inside = zipfile.is_zipfile(sample) and generator.random() < 0.7
        path.unlink(missing_ok=True)
        path.write_bytes((damage_member if inside else damage)(data, generator))
        with suppress(lab.LabError), warnings.catch_warnings(action="error"):
            use(path)
            accepted += 1
    return accepted


if __name__ == "__main__":
    rounds, seed, *_ = *map(int, sys.argv[1:]), 1
    write_samples(folder := Path(tempfile.mkdtemp(prefix="fuzz-")))
    print(f"A file that breaks a reader stays in {folder}")
    for name in NAMES:
        print(f"{name}: {fuzz(folder / name, rounds, seed)} of {rounds} accepted", flush=True)
