"""What a comparison of folders skips, waives and takes as judged."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lab
from tests.files.test_diff_leaves import advised
from tests.files.test_diff_ledger import X, having, wrong


def folders(root, files, factor=1):
    """Each text is filled with another number on each side."""
    for side, number, values in (("a", 9.5, X * factor), ("b", 1.5, X)):
        (root / side).mkdir()
        np.save(root / side / "out.npy", values)
        for name, text in files.items():
            (root / side / name).write_text(text.replace("?", str(number)))
    return root / "a", root / "b"


def skipped_file(bug):
    """The ledger's tests run this: a file is not skipped for its name if it holds a tensor."""
    with tempfile.TemporaryDirectory() as root:
        return lab.diff(*folders(Path(root), {"log.txt": "? 0.5" if bug else "Done in ? s."}))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_file_does_not_hide_the_tensor_of_its_name(tmp_path, factor):
    sides = folders(tmp_path, {"out": "ran on node ?"}, factor)
    result = lab.diff(*sides, ignore=advised(lab.diff(*sides)))
    assert "out" in having(result, "judged")
    assert wrong(result) == (["out"] if factor == 2 else [])


@pytest.mark.parametrize("text", ['{"s": ?, "host": "n?"}', "[?]"])
@pytest.mark.parametrize("pattern", ["timing", "timing.json", "*.json", "timing.*"])
def test_a_pattern_covers_an_entry_by_its_files_name(tmp_path, pattern, text):
    sides = folders(tmp_path, {"timing.json": text})
    assert not lab.diff(*sides)
    assert lab.diff(*sides, ignore=pattern)


def test_every_report_names_each_file_that_is_skipped(tmp_path):
    names = ["stdout.txt", "nohup.out", "slurm-1.out", "train.log.1", "hparams.yaml", "README.md"]
    result = lab.diff(*folders(tmp_path, dict.fromkeys(names, "started on node ? today")))
    assert (result.verdict, {*having(result, "exempt")}) == ("rounding", {*names})
    for text in (result.summary(), result.to_markdown().replace("\\", ""), result.to_csv()):
        assert all(name in text for name in names)


@pytest.mark.parametrize(
    ("name", "text"), [("trainer_state.json", '{"loss": ?}'), ("metrics.yaml", "loss: ?")]
)
def test_a_runs_figures_are_not_skipped(tmp_path, name, text):
    sides = folders(tmp_path, {name: text})
    assert not lab.diff(*sides)
    assert lab.diff(*sides, ignore=name)


@pytest.mark.parametrize("extra", [{"step": 2, "loss": float("nan")}, {"event": "crashed"}])
def test_a_longer_log_of_mixed_records_is_no_pass(tmp_path, extra):
    records = [{"step": 1, "loss": 2.5}, {"step": 1, "eval_loss": 2.75}]

    def diff(actual):
        for name, rows in (("a.jsonl", actual), ("b.jsonl", records)):
            (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return lab.diff(tmp_path / "a.jsonl", tmp_path / "b.jsonl")

    assert diff([*records, extra]).verdict == "mismatch"
    assert diff([records[0] | {"more": 1}, records[1]])
    assert wrong(diff(records[::-1])) == ["loss", "eval_loss"]


@pytest.mark.parametrize(
    ("kept", "omitted", "values", "copy", "verdict"),
    [
        ("embed.weight", "lm_head.weight", X, X, "rounding"),
        ("embed.weight", "lm_head.weight", X, np.r_[X[:-1], X[:1]], "inconclusive"),
        ("layers.0.weight", "layers.1.weight", X, X.copy(), "inconclusive"),
        ("policy.weight", "target.weight", X, X.copy(), "inconclusive"),
        ("q.bias", "k.bias", 0 * X, 0 * X, "inconclusive"),
        ("hidden", "dropped", X, X, "inconclusive"),
    ],
)
def test_only_a_tied_weight_is_judged_by_its_copy(kept, omitted, values, copy, verdict):
    actual, expected = {"x": -X, kept: values}, {"x": -X, kept: values, omitted: copy}
    assert lab.diff(actual, expected).verdict == verdict
    assert not lab.diff(actual, expected, ignore=kept)
    assert not lab.diff(actual | {kept: values + 1}, expected)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("evidence", ["storage", "header", None])
def test_a_tie_in_files_needs_evidence(tmp_path, evidence, zipped):
    actual, expected = folders(tmp_path, {})
    weight = torch.tensor(X)
    header = {"head.weight": "embed.weight"} if evidence == "header" else None
    save_file({"embed.weight": weight}, actual / "model.safetensors", header)
    both = {"embed.weight": weight, "head.weight": weight if evidence == "storage" else weight + 0}
    torch.save(both, expected / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert lab.diff(actual, expected).verdict == ("rounding" if evidence else "inconclusive")


def test_a_longer_list_of_tensors_is_no_pass():
    assert having(lab.diff({"scores": [X] * 3}, {"scores": [X] * 2}), "open") == ["scores.2"]


def test_a_saved_run_is_skipped_whatever_its_checksum(tmp_path):
    sides = folders(tmp_path, {})
    lab.diff(*sides).save(run := sides[1] / "run.lab")
    run.write_bytes(run.read_bytes()[:14] + b"\n" + run.read_bytes()[15:])
    assert lab.diff(*sides)


def test_empty_tensor_files_are_open_until_their_folder_is_waived(tmp_path):
    for side in (sides := folders(tmp_path, {})):
        (side / "logs").mkdir()
        (side / "logs" / "x.npy").touch()
    assert having(lab.diff(*sides), "open") == ["logs/x.npy"]
    assert lab.diff(*sides, ignore="logs/")


def test_a_plain_nan_agrees_with_nan_only():
    assert lab.diff({"w": X, "best": np.nan}, {"w": X, "best": np.nan})
    assert not lab.diff({"w": X, "best": np.nan}, {"w": X, "best": 0.5})


@pytest.mark.parametrize(
    ("layers", "verdict"),
    [
        ([nn.LeakyReLU()], "rounding"),
        ([nn.GELU()], "inconclusive"),
        ([nn.LeakyReLU(0.2)], "inconclusive"),
        ([nn.LeakyReLU(), nn.Tanh()], "inconclusive"),
    ],
)
def test_pickled_modules_must_have_the_same_layers(tmp_path, layers, verdict):
    linear = nn.Linear(2, 2)
    torch.save(nn.Sequential(linear, *layers), tmp_path / "a.pt")
    torch.save(model := nn.Sequential(linear, nn.LeakyReLU()), tmp_path / "b.pt")
    assert lab.diff(tmp_path / "a.pt", tmp_path / "b.pt").verdict == verdict
    assert lab.diff(model.state_dict(), tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("name", "text", "verdict"),
    [
        ("generated_tokens.json", "[1, ?]", "mismatch"),
        ("best_params.yaml", "w:\n- ?\n- 2", "inconclusive"),
        ("run_config.json", '{"seconds": ?}', "rounding"),
        ("config.json", '{"sizes": [1, ?]}', "rounding"),
    ],
)
def test_a_setting_is_well_known_or_lists_no_numbers(tmp_path, name, text, verdict):
    assert lab.diff(*folders(tmp_path, {name: text})).verdict == verdict


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("evidence", ["config", "header", None])
def test_a_head_that_the_expected_ties_is_held_to_its_embedding(tmp_path, evidence, sign):
    header = {"lm_head.weight": "wte.weight"} if evidence == "header" else None
    save_file({"wte.weight": torch.tensor(X)}, tmp_path / "model.safetensors", header)
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": evidence == "config"}))
    result = lab.diff({"wte.weight": X, "lm_head.weight": sign * X}, tmp_path)
    assert ("lm_head.weight" in having(result, "open")) == bool(evidence and sign < 0)


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (Path("/runs/a"), Path("/runs/b")),
        (torch.float16, torch.bfloat16),
        (torch.device("cuda:0"), torch.device("cuda:1")),
    ],
    ids=str,
)
def test_a_setting_in_memory_is_compared_with_its_file(tmp_path, value, other):
    torch.save({"w": X, "setting": value}, path := tmp_path / "a.pt")
    assert lab.diff({"w": X, "setting": value}, path)
    assert having(lab.diff({"w": X, "setting": other}, path), "open") == ["setting"]


def test_a_namespace_in_memory_is_compared_with_its_file(tmp_path):
    torch.save({"w": X, "args": argparse.Namespace(lr=0.1, run="a")}, path := tmp_path / "a.pt")
    assert lab.diff({"w": X, "args": argparse.Namespace(lr=0.1, run="a")}, path)
    assert not lab.diff({"w": X, "args": argparse.Namespace(lr=0.2, run="a")}, path)


@pytest.mark.parametrize("last", [{}, {"eval_loss": 2.5}])
def test_records_are_named_by_their_keys_whichever_they_have(tmp_path, last):
    records = [{"loss": 2.5, "time": 1.25}, {"loss": 1.5, "time": 2.25}]
    (path := tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, records)))
    actual = [records[0], records[1] | {"time": 9.5} | last]
    assert wrong(lab.diff(actual, path)) == ["time"]
    assert lab.diff(actual, path, ignore="time")


def test_a_pickled_modules_configuration_is_compared(tmp_path):
    module = nn.Linear(2, 2)
    for name, theta in (("a.pt", 1e4), ("b.pt", 1e5)):
        module.config = argparse.Namespace(rope={"theta": theta})
        module.config.parent = module.config
        torch.save(module, tmp_path / name)
    assert lab.diff(tmp_path / "a.pt", tmp_path / "a.pt")
    assert "rope.theta" in lab.diff(tmp_path / "a.pt", tmp_path / "b.pt").summary()


def test_stale_shards_are_named_as_copies_and_not_as_tied(tmp_path):
    actual, expected = folders(tmp_path, {"config.json": "{}"})
    for side in (actual, expected):
        save_file({"wte.weight": torch.tensor(X)}, side / "model.safetensors")
    save_file({"wte.weight": -torch.tensor(X)}, actual / "model-00001-of-00001.safetensors")
    assert "another file" in lab.diff(actual, expected).summary()


def test_a_pass_of_two_live_modules_says_what_was_not_judged():
    linear = nn.Linear(2, 2)
    model, other = nn.Sequential(linear, nn.ReLU()), nn.Sequential(linear, nn.GELU())
    assert "lab.check" in lab.diff(model, other).summary()
    assert not having(lab.diff(model, other.state_dict()), "exempt")


def test_a_pattern_that_names_tensors_does_not_waive_a_file(tmp_path):
    sides = folders(tmp_path, {"history.jsonl": '{"acc": ?}'})
    for side, factor in zip(sides, (2, 1), strict=True):
        weights = {name: factor * torch.tensor(X) for name in ("model.w", "head.w")}
        save_file(weights, side / "model.safetensors")
    assert wrong(lab.diff(*sides, ignore=["model.*", "acc"])) == ["model/head.w"]
    assert lab.diff(*sides, ignore=["*.safetensors", "acc"])
