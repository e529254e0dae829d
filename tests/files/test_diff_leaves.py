"""One rule holds for the leaves of every kind of file: each is judged, waived or open."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import lab
import lab.report
from lab.files import read_tensors
from lab.files.outputs import check_output
from tests.files.test_diff_ledger import X, having, write_shards, wrong

W = X[:2].tolist()


def as_json(tree, folder):
    (folder / "t.json").write_text(json.dumps(tree))
    return folder / "t.json"


def as_checkpoint(tree, folder):
    torch.save(tree, folder / "t.pt")
    return folder / "t.pt"


HOLDERS = {
    "memory": lambda tree, folder: tree,
    "json": as_json,
    "checkpoint": as_checkpoint,
    "namespace": lambda tree, folder: as_checkpoint(argparse.Namespace(**tree), folder),
    "folder": lambda tree, folder: as_json(tree, folder).parent,
}


def diff_leaves(sides, holder, actual, expected, **options):
    trees = ({"w": W} | ({} if leaf is ... else {"v": leaf}) for leaf in (actual, expected))
    return lab.diff(*map(HOLDERS[holder], trees, sides), **options)


def advised(result):
    return json.loads(re.search(r"ignore=(\[.*?\]) to do", result.summary())[1])


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("cat", "dog"),
        (..., "dog"),
        (1.5, "dog"),
        (["a", "b"], ["b", "a"]),
        (["a", "b"], ["a", None]),
        ({"0": "cat", "1": "dog"}, {"0": "dog", "1": "cat"}),
        ([[1.5, 2, 3, 4]], []),
        ([{"box": 1.5}], []),
        (..., []),
        (0.5, None),
        ({"step": 3}, {}),
        (None, 0.5),
    ],
    ids=str,
)
def test_a_leaf_that_differs_is_open_and_the_advice_waives_it(sides, holder, actual, expected):
    assert diff_leaves(sides, holder, expected, expected, same_names=True)
    result = diff_leaves(sides, holder, actual, expected)
    assert result.verdict == "inconclusive"
    assert diff_leaves(sides, holder, actual, expected, ignore=advised(result))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("actual", "expected", "arithmetic", "verdict"),
    [
        (0.754, 0.75, None, "mismatch"),
        ([10_000_002, None], [10_000_001, None], "bf16", "mismatch"),
        ([2**60 + 1, None], [2**60, None], None, "mismatch"),
        ([2**63 + 1, -1], [2**63, -1], None, "mismatch"),
        ([0.9, 0.99], [0.9, 0.999], "bf16", "inconclusive"),
        ([0.9, 1e-7], [0.9, 1e-8], "fp32", "inconclusive"),
        (2.3141234517, 2.3167891234, "bf16", "rounding"),
        (2.3125, 2.328125, "bf16", "rounding"),
        (..., None, None, "rounding"),
    ],
    ids=str,
)
def test_pythons_numbers_are_exact(sides, holder, actual, expected, arithmetic, verdict):
    assert diff_leaves(sides, holder, actual, expected, arithmetic=arithmetic).verdict == verdict


def test_only_a_column_that_was_rounded_throughout_is_judged_at_its_digits(sides):
    rounded = X[:, 0].astype(float).round(4)
    assert lab.diff(as_json(rounded.tolist(), sides[0]), X[:, 0])
    assert not lab.diff(as_json([0.75, 0.25], sides[0]), np.float32([0.754, 0.25]))


@pytest.mark.parametrize(
    "make",
    [Path, torch.device, str.encode, np.str_, lambda t: np.array([t, "x"]), lambda t: {t, "x"}],
)
def test_a_checkpoints_other_objects_are_compared(sides, make):
    assert diff_leaves(sides, "checkpoint", make("cpu"), make("cpu"))
    assert diff_leaves(sides, "checkpoint", make("meta"), make("cpu")).verdict == "inconclusive"


def test_text_pairs_under_a_prefix_and_across_formats(sides):
    np.savez(path := sides[0] / "a.npz", **{"module.w": X, "module.names": ["a", "b"]})
    assert lab.diff(path, {"w": X, "names": ["a", "b"]}, same_names=True)
    assert having(lab.diff(path, {"w": X, "names": ["b", "a"]}), "open") == ["names"]
    assert having(lab.diff(X, path), "open") == ["module.names"]


def test_a_headers_metadata_counts_but_not_the_name_of_its_format(sides):
    for side, prompt in zip(sides, "ab", strict=True):
        save_file({"w": X}, side / "model.safetensors", {"format": prompt, "prompt": prompt})
    assert having(lab.diff(*sides), "open") == ["model/__metadata__.prompt"]


@pytest.mark.parametrize("name", ["predictions.jsonl", "predictions.txt", "answers"])
def test_a_file_of_text_alone_counts(sides, name):
    for side, word in zip(sides, ("cat", "dog"), strict=True):
        np.save(side / "x.npy", X)
        (side / name).write_text(json.dumps({"pred": word}))
    result = lab.diff(*sides)
    assert result.verdict == "inconclusive"
    assert lab.diff(*sides, ignore=advised(result))
    (sides[0] / name).write_bytes((sides[1] / name).read_bytes())
    assert lab.diff(*sides)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_mask_is_compared_and_what_it_hides_is_not(dtype):
    x = np.arange(4, dtype=dtype)
    assert lab.diff(np.ma.array(x, mask=x > 1), np.ma.array(x, mask=x < 1)).verdict == "mismatch"
    assert lab.diff(np.ma.array(x.clip(max=1), mask=x > 1), np.ma.array(x, mask=x > 1))


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("second", [True, False])
def test_two_saves_in_one_file_are_refused(tmp_path, first, second):
    with (path := tmp_path / "a.pt").open("wb") as file:
        for zipped in (first, second):
            torch.save(torch.ones(4), file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(lab.LabError, match="more than one save"):
        lab.diff(path, path)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("size", [0, 100])
def test_a_shard_that_is_broken_alike_on_both_sides_is_open(sides, indexed, size):
    for side in sides:
        write_shards(side, "vw")
        shard = side / "model-00002-of-00002.safetensors"
        shard.write_bytes(shard.read_bytes()[:size])
        for index in () if indexed else side.glob("*.json"):
            index.unlink()
    assert shard.name in having(lab.diff(*sides), "open")


@pytest.mark.parametrize("factor", [1, 2])
def test_shards_may_share_a_weight_only_if_their_copies_are_equal(sides, factor):
    for side in sides:
        write_shards(side, "vw")
    save_file({"v": X, "w": factor * X}, sides[0] / "model-00001-of-00002.safetensors")
    verdicts = {lab.diff(*pair).verdict for pair in (sides, sides[::-1], [sides[0]] * 2)}
    assert verdicts == {"rounding" if factor == 1 else "inconclusive"}


@pytest.mark.parametrize(("missing", "kept"), [("y", "y.a"), ("y.a", "y"), ("y.a", "y.b")])
def test_the_advice_waives_nothing_that_was_judged(missing, kept):
    actual, expected = {"w": X, kept: X}, {"w": X, kept: X, missing: X}
    result = lab.diff(actual, expected, ignore=advised(lab.diff(actual, expected)))
    assert (result.verdict, having(result, "waived")) == ("rounding", [missing])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("pattern", ["time", "t[time]"])
def test_a_column_is_waived_by_its_title(sides, rows, pattern):
    def diff(loss):
        for side, values in zip(sides, ((loss, 1.25), (0.12345, 2.25)), strict=True):
            (side / "t.csv").write_text("loss,time\n" + "{},{}\n".format(*values) * rows)
        return lab.diff(*sides, ignore=pattern)

    assert (diff(0.12345).verdict, wrong(diff(0.22345))) == ("rounding", ["t[loss]"])
    assert having(diff(0.12345), "waived") == [pattern]


@pytest.mark.parametrize("start", [10**7, 10**9, 2**60])
@pytest.mark.parametrize("others", [{}, {"p": [0.25, 0.5, 0.75]}])
def test_a_column_of_ids_with_a_gap_must_be_equal(sides, start, others):
    for side, step in zip(sides, (2, 1), strict=True):
        ids = pd.array([start + step, None, start], "Int64")
        pd.DataFrame({"id": ids, **others}).to_csv(side / "t.csv", index=False)
    assert lab.diff(*sides).verdict == "mismatch"
    assert lab.diff(sides[0], sides[0])


@pytest.mark.parametrize("label", ["NA", "None", "null", "nan", "1990", "true", "."])
@pytest.mark.parametrize("row", range(3))
def test_a_label_that_looks_like_a_gap_or_a_number_is_text(tmp_path, label, row):
    labels = ["US", "the"]
    labels.insert(row, label)
    pd.DataFrame({"token": labels, "p": X[:3, 0]}).to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_allclose(read_tensors(tmp_path / "t.csv")["t"], X[:3, 0], 1e-6)


@pytest.mark.parametrize("name", ["README.md", "index.html"])
@pytest.mark.parametrize("count", [1, 2])
def test_only_the_labs_own_report_may_be_replaced_in_an_input_folder(tmp_path, name, count):
    lab.report.write([lab.diff(X, X)] * count, path := tmp_path / name)
    check_output(path, tmp_path)
    path.write_text("### My model card")
    with pytest.raises(lab.LabError, match="would be lost"):
        check_output(path, tmp_path)


@pytest.mark.parametrize("token", ["the", "a;b", "a|b", "a\tb"])
def test_no_row_among_words_and_gaps_is_taken_for_a_title(tmp_path, token):
    numbers = {"id": [7, None, 9, 10], "p": [None, 0.5, 0.25, 0.125]}
    words = {"label": [*"wxyz"], "guess": [*"wxyy"]}
    frame = pd.DataFrame({"token": [token, "NA", "of", "and"], **numbers, **words})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.assign(label=[*"wxzz"]).to_csv(tmp_path / "b.csv", index=False)
    assert lab.diff(tmp_path / "a.csv", frame[["id", "p"]].to_numpy())
    assert lab.diff(tmp_path / "a.csv", tmp_path / "b.csv").verdict == "inconclusive"


@pytest.mark.parametrize("wrong", ["logits.txt", "logits.npy"])
def test_a_file_that_both_folders_have_is_compared_and_not_a_leftover_copy(tmp_path, wrong):
    new, gold, x = tmp_path / "new", tmp_path / "gold", np.linspace(1, 2, 32)
    for folder in (new, gold):
        folder.mkdir()
    np.savetxt(gold / "logits.txt", x)
    np.savetxt(new / "logits.txt", -x if wrong == "logits.txt" else x)
    np.save(new / "logits.npy", -x if wrong == "logits.npy" else x)
    assert lab.diff(new, gold).verdict == ("mismatch" if wrong == "logits.txt" else "rounding")


@pytest.mark.parametrize("leaf", [X + 1j, len, torch.ones(2, device="meta")], ids=type)
def test_an_object_that_cannot_be_compared_is_open_until_it_is_waived(leaf):
    tree = {"model": {"w": X}, "other": leaf}
    assert having(lab.diff(tree, tree), "open") == ["other"]
    assert lab.diff(tree, tree, ignore="other")
    assert lab.diff(tree, tree, actual_subtree="model", expected_subtree="model")


def test_a_rounded_metric_that_has_levelled_off_is_in_doubt(sides):
    def verdict(first, second, rest):
        logs = ([value, *rest * 4] for value in (first, second))
        return diff_leaves(sides, "json", *logs).verdict

    assert verdict(0.6932, 0.6931, [0.6931, 0.6933]) == "inconclusive"
    assert verdict(0.6935, 0.6931, [0.6931, 0.6933]) == "mismatch"
    assert verdict(0.002, 0.001, [0.1, 0.01]) == "mismatch"


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_list_that_stops_early_is_a_mismatch_in_its_row(sides, holder, order):
    result = diff_leaves(sides, holder, *[[[1, 2], [3]], [[1, 2], [3, 4]]][::order])
    assert [name.removeprefix("t/") for name in wrong(result)] == ["v.1"]


def test_a_markdown_report_names_each_tensor_that_fails():
    result = lab.diff({"first": -X, "second": -X}, {"first": X, "second": X})
    assert "second" in result.to_markdown()
