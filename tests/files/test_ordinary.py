"""What pandas, NumPy, trainers and the hub leave on the disk, given to `diff` as it is."""

import argparse
import collections
import enum
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import lab
from lab.files import read_arguments, read_tensors

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
W = torch.tensor(X)


@pytest.fixture
def sides(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


def diff_texts(folder, actual, expected, **options):
    (folder / "a.csv").write_text(actual)
    (folder / "b.csv").write_text(expected)
    return lab.diff(folder / "a.csv", folder / "b.csv", **options)


SMALL = 1e-3 * (1 + np.random.default_rng(0).random(2000))
STEPS = np.arange(2000)
FRAMES = {
    "named index": lambda v: pd.DataFrame(v).rename_axis("step").to_csv(),
    "titled": lambda v: pd.DataFrame({"v": v}, index=STEPS * 50).rename_axis("step").to_csv(),
    "two indices": lambda v: pd.DataFrame({"e": STEPS // 9, "s": STEPS, "v": v}).to_csv(),
    "no titles": lambda v: pd.DataFrame(np.c_[STEPS, STEPS, v]).to_csv(header=False),
    "beside seconds": lambda v: pd.DataFrame({"t": STEPS * 0.7, "u": STEPS / 3, "v": v}).to_csv(),
}


@pytest.mark.parametrize("write", FRAMES.values(), ids=FRAMES)
def test_an_index_does_not_set_the_scale(tmp_path, write):
    assert diff_texts(tmp_path, write(SMALL * (1 + 1e-7)), write(SMALL))
    result = diff_texts(tmp_path, write(SMALL * 1.5), write(SMALL))
    assert (result.verdict, result.causes[0].name) == ("mismatch", "constant_factor")


@pytest.mark.parametrize("index", [False, True, "step"])
@pytest.mark.parametrize("titles", [None, False, "abc"])
@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("gap", [np.s_[:0], np.s_[0, -1], np.s_[4, 0], np.s_[7], np.s_[:, 2:]])
def test_what_pandas_writes_equals_its_array(tmp_path, index, titles, width, gap):
    values = X[:, :width].copy()
    values[gap] = np.nan
    if titles is False and np.isnan(values[:, -1]).all():
        index = False  # with no header, an index and a last column of NaN look like a margin
    frame = pd.DataFrame(values, columns=list(titles[:width]) if titles else None)
    frame.index.name = "step" if index == "step" else None
    frame.to_csv(path := tmp_path / "a.csv", index=bool(index), header=titles is not False)
    assert lab.diff(path, values)
    assert lab.diff(path, values * 1.01).verdict == "mismatch"


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path, x: np.savetxt(path, x, "%.4f"), "4 decimals"),
        (lambda path, x: np.savetxt(path, x, "%.3e"), "4 significant digits"),
        (lambda path, x: np.savetxt(path, x, "%.3g"), "3 significant digits"),
        (lambda path, x: path.write_text(str(torch.tensor(x))), "4 decimals"),
    ],
)
def test_text_is_judged_at_the_digits_written(tmp_path, write, words):
    write(path := tmp_path / "a.txt", X)
    for result in (lab.diff(path, X), lab.diff(X, path)):
        assert result
        assert f"judged at the {words} written" in result.summary()
    wrong = X.copy()
    wrong[5, 1] += 0.02
    assert [cause.name for cause in lab.diff(path, wrong).causes] == ["one_element"]
    assert lab.diff(path, X, rtol=1e-5).verdict == "mismatch"


def test_few_digits_excuse_no_large_fault(tmp_path):
    np.savetxt(path := tmp_path / "a.txt", X * 1e-5, "%.4f")
    assert lab.diff(path, X * 1e-5).verdict == "inconclusive"
    path.write_text("0.5 1.0 2.0")
    assert lab.diff(path, [0.52, 1.0, 2.0]).verdict == "inconclusive"
    assert diff_texts(tmp_path, "1.25\n2.51\n", "1.25\n2.52\n").verdict == "mismatch"
    assert diff_texts(tmp_path, "1.2501\n2.5100\n", "1.2500\n2.5100\n")


def test_large_floats_are_no_integers_but_ids_are(tmp_path):
    assert diff_texts(tmp_path, "1.5120009e10\n", "1.5120010e10\n")
    assert diff_texts(tmp_path, "15120009000\n", "15120009001\n").verdict == "mismatch"
    assert diff_texts(tmp_path, f"{50256:.18e}\n", f"{50257:.18e}\n").verdict == "mismatch"


class Stage(enum.Enum):
    FIT = 1
    TEST = 2


class Settings(dict):
    pass


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"pickle_protocol": 5}])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_gives_its_tensors_whatever_else_it_holds(tmp_path, options, zipped):
    args = argparse.Namespace(out=Path("runs"), betas=[0.9, 0.99], mean=W)
    args.parent = args
    state = {
        "args": args,
        "best": np.float64(0.5),
        "stages": {Stage.FIT: 1, Stage.TEST: 2},
        "optimizer": collections.defaultdict(dict, {0: Settings(moment=W)}),
        "last": (3, W),
        "array": np.asfortranarray(X.astype(">f4")),
        "classes": np.array(["cat", "dog"]),
    }
    torch.save(state, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped, **options)
    found = read_tensors(tmp_path / "a.ckpt")
    assert list(found) == ["args.mean", "optimizer.0.moment", "last.1", "array"]
    assert all(np.array_equal(tensor, X) for tensor in found.values())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_reads_as_its_state_dict(tmp_path, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    torch.save(model, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert lab.diff(tmp_path / "a.pt", model.state_dict(), rtol=0, same_names=True)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_fp4_is_unpacked_and_a_complex_tensor_spoils_only_itself(sides, name):
    packed = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save = torch.save if name.endswith("pt") else save_file
    save({"w": W, "packed": packed}, sides[0] / name)
    assert read_tensors(sides[0] / name)["packed"].tolist() == [[0.5, 1, 6, -6]]
    for side, turn in zip(sides, (1j, -1j), strict=True):
        save({"w": W, "turn": torch.tensor([turn])}, side / name)
    result = lab.diff(sides[0] / name, sides[1] / name)
    assert result.verdict == "inconclusive"
    assert [entry.name for entry in result.ledger if entry.status == "open"] == ["turn"]


@pytest.mark.parametrize("name", ["last.ckpt", "model_best.pth.tar"])
def test_a_trainers_checkpoint_in_a_folder_is_compared(sides, name):
    for side, factor in zip(sides, (2, 1), strict=True):
        np.save(side / "x.npy", X)
        torch.save({"state_dict": {"w": W * factor}}, side / name)
    assert lab.diff(*sides).causes[0].name == "constant_factor"


def test_clutter_is_skipped_and_named(sides):
    clutter = {
        "vocab.txt": "[PAD]\nthe\n1\n2\nof\n1990\nand\n",
        "LICENSE": "Free.",
        "log.txt": "1 0.5\n2 0.4 0.3\n",
        "train_log.txt": "epoch 1 loss 0.5\nepoch 2 loss 0.4\n",
        "vocab.json": json.dumps({f"word{i}": i for i in range(999)}),
        "config.json": '{"layers": 2, "width": 8}',
    }
    for number, side in enumerate(sides):
        save_file({"w": W}, side / "model.safetensors")
        torch.save(argparse.Namespace(seed=number), side / "training_args.bin")
        for name, text in clutter.items():
            (side / name).write_text(text + " " * number * bool(text))
    result = lab.diff(*sides)
    assert result
    assert all(name in result.candidates[0].notes[0] for name in [*clutter, "training_args.bin"])


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("model.h5", b"\x89HDF\0\1", b"\x89HDF\0\2"),
        ("y.json", b"[[0.5, 1.5]", b"[[0.5, 2.5]]"),
        ("y.out", b"y: [0.5, 1.5]", b"y: [0.5, 2.5]"),
        ("y.bin", bytes(8), bytes(7) + b"\1"),
        ("y.npy", b"\x93", b"\x93NUMPY"),
        ("y.txt", b"", b"0.5 1.5"),
        ("y.csv", b"0.5,1\n2,oops\n", b"0.5,1\n2,3\n"),
    ],
)
def test_a_file_that_could_hold_tensors_and_was_not_read_bars_a_pass(sides, name, first, second):
    for side, content in zip(sides, (first, second), strict=True):
        np.save(side / "x.npy", X)
        (side / name).write_bytes(content)
    result = lab.diff(*sides)
    assert result.verdict == "inconclusive"
    assert name in result.summary()
    (sides[1] / name).write_bytes(first)
    assert lab.diff(*sides)


def test_an_unread_file_with_no_partner_is_in_the_sentence(sides):
    for side in sides:
        np.save(side / "x.npy", X)
    (sides[0] / "tf_model.h5").write_bytes(bytes(9) + b"\1")
    assert lab.diff(*sides)
    assert "not read: tf_model.h5" in lab.diff(*sides).summary()
    assert lab.diff(*reversed(sides)).verdict == "inconclusive"
    assert not lab.diff(*sides, same_names=True)


LAYOUTS = {
    "safetensors": ["model.safetensors"],
    "torch": ["pytorch_model.bin"],
    "both": ["model.safetensors", "pytorch_model.bin"],
    "shards": ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
    "run": ["epoch=3.ckpt"],
}


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", ["torch", "shards"])
def test_a_models_weights_pair_whatever_their_files_are_called(sides, first, second):
    for side, layout, factor in zip(sides, (first, second), (2, 1), strict=True):
        for part in ("encoder", "decoder"):
            (side / part).mkdir()
            for number, name in enumerate(LAYOUTS[layout]):
                tensors = {"v": W.clone(), "w": W * (factor if part == "decoder" else 1)}
                tensors = dict([list(tensors.items())[number]]) if "-of-" in name else tensors
                (save_file if "safe" in name else torch.save)(tensors, side / part / name)
    verdicts = [tensor.verdict for tensor in lab.diff(*sides).candidates[0].tensors]
    assert sorted(verdicts) == ["mismatch", "rounding", "rounding", "rounding"]


def test_a_lone_input_needs_no_name(tmp_path):
    torch.save(W, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", X)
    for name in ("a.pt", "a.npz"):
        (found,) = read_arguments(tmp_path / name)
        assert np.array_equal(found, X)


def test_bf16_values_are_recognised_behind_their_digits(tmp_path):
    np.savetxt(path := tmp_path / "a.txt", W.bfloat16().float(), "%.4f")
    assert lab.diff(path, X).causes[0].name == "coarser_arithmetic"
    assert lab.diff(path, X, dtype="bf16")
