"""`diff` passes only if each expected entry was judged or waived."""

import csv
import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import lab
from lab.cli.commands import app
from lab.files.pairing import pair_nested

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
W = torch.tensor(X)
SMALL = 1e-3 * (1 + np.random.default_rng(0).random((40, 3)))


def having(result, status):
    return [entry.name for entry in result.ledger if entry.status == status]


def wrong(result):
    return [tensor.name for tensor in result.candidates[0].tensors if tensor.verdict == "mismatch"]


def test_an_expected_tensor_without_a_partner_is_open_until_it_is_waived():
    expected = {"w": X, "head": {"w": X, "b": X}}
    result = lab.diff({"w": X, "extra": X}, expected)
    assert (result.verdict, having(result, "open")) == ("inconclusive", ["head.w", "head.b"])
    assert 'ignore=["head"]' in result.summary()
    result = lab.diff({"w": X, "extra": X}, expected, ignore="head")
    assert (result.verdict, having(result, "waived")) == ("rounding", ["head.w", "head.b"])
    assert having(result, "exempt") == ["extra"]


def test_a_waived_pair_is_not_judged_and_waiving_all_is_no_pass():
    actual, expected = {"module.a": X, "module.b": -X}, {"a": X, "b": X}
    assert lab.diff(actual, expected, ignore=["b"], same_names=True)
    assert lab.diff(actual, expected, ignore=["module.b"])
    assert "nothing is called c" in " ".join(lab.diff(X, X, ignore="c").candidates[0].notes)
    with pytest.raises(lab.LabError, match="nothing to compare"):
        lab.diff(actual, expected, ignore="*")


@pytest.mark.parametrize(("same_names", "verdict"), [(False, "inconclusive"), (True, "mismatch")])
def test_every_report_has_a_row_for_what_was_missing(same_names, verdict):
    result = lab.diff({"w": X}, {"w": X, "lost": X}, same_names=same_names)
    rows = csv.DictReader(io.StringIO(result.to_csv()))
    assert {row["Tensor"]: row["Verdict"] for row in rows} == {"w": "rounding", "lost": verdict}
    assert all("lost" in text for text in (result.to_markdown(), json.dumps(result.to_dict())))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("model.module.", "model."),
        ("model._orig_mod.module.", "model.module."),
        ("model.", "state_dict."),
        ("run.nets.0.backbone.", "run.nets.0."),
        ("", "model_state_dict."),
    ],
)
def test_a_prefix_pairs_at_any_depth(actual, expected):
    def checkpoint(prefix, factor):
        return {f"{prefix}fc.w": X * factor, f"{prefix}fc.b": X, "optimizer": {"m": X, "v": X}}

    assert lab.diff(checkpoint(actual, 1), checkpoint(expected, 1), same_names=True)
    assert wrong(lab.diff(checkpoint(actual, 1.1), checkpoint(expected, 1))) == [f"{expected}fc.w"]


NAMES = st.sets(
    st.lists(st.sampled_from(["model", "module", "a", "b"]), min_size=1, max_size=4).map(".".join),
    max_size=6,
)


@settings(max_examples=60)
@given(NAMES, NAMES)
def test_each_name_is_paired_once_or_listed_and_equal_names_pair(actual, expected):
    pairing = pair_nested(sorted(actual), sorted(expected))
    assert sorted([a for a, _ in pairing.pairs] + pairing.only_actual) == sorted(actual)
    assert sorted([e for _, e in pairing.pairs] + pairing.only_expected) == sorted(expected)
    assert {(name, name) for name in actual & expected} <= set(pairing.pairs)


def test_an_epoch_does_not_keep_tensors_from_pairing(tmp_path):
    torch.save({"epoch": 3, "logits": W}, tmp_path / "a.pt")
    torch.save({"epoch": 3, "backbone": {"logits": W}}, tmp_path / "b.pt")
    assert lab.diff(tmp_path / "a.pt", X)
    assert lab.diff(tmp_path / "a.pt", tmp_path / "b.pt", same_names=True)


def test_a_subtree_is_chosen_on_each_side(tmp_path):
    torch.save({"ema": {"w": W, "b": W}, "model": {"w": -W, "b": W}}, actual := tmp_path / "a.pt")
    torch.save({"epoch": 3, "weights": {"w": W, "b": W}}, expected := tmp_path / "b.pt")
    line = ["diff", str(actual), str(expected), "--expected-subtree", "weights", "--actual-subtree"]
    statuses = [
        CliRunner().invoke(app, [*line, *more.split()]).exit_code
        for more in ("ema", "model", "model --ignore model.w", "emma")
    ]
    assert statuses == [0, 1, 0, 2]
    result = lab.diff(actual, expected, actual_subtree="ema", expected_subtree="weights")
    assert having(lab.run(result), "waived") == ["model", "epoch"]


def write_shards(folder, there):
    shards = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("vw", 1)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    stale = {name: shard.replace("safetensors", "bin") for name, shard in shards.items()}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": stale}))
    for name in there:
        save_file({name: X}, folder / shards[name])


@pytest.mark.parametrize("actual", ["v", "vw"])
@pytest.mark.parametrize("expected", ["v", "vw"])
def test_a_shard_that_an_index_lists_must_be_there(sides, actual, expected):
    for side, there in zip(sides, (actual, expected), strict=True):
        write_shards(side, there)
    result = lab.diff(*sides)
    assert result.verdict == ("rounding" if actual == expected == "vw" else "inconclusive")
    assert bool(result) != ("model-00002-of-00002.safetensors" in result.to_csv())


@dataclasses.dataclass
class Step:
    loss: float


HOLDERS = {
    "scalar": lambda v: v[0],
    "list": list,
    "rows": lambda v: [v[:2], v[2:]],
    "ragged": lambda v: [v[:1], v[1:]],
    "beside words": lambda v: [[0.5, "a", v[0], 0.5]],
    "records": lambda v: [{"token": "a", "logprob": each} for each in v],
    "with a gap": lambda v: [None, *v],
    "NumPy's scalars": lambda v: [*np.float32(v)],
    "an object": lambda v: Step(v[0]),
}


@pytest.mark.parametrize(
    ("holder", "name"),
    [(h, "a.pt") for h in HOLDERS]
    + [(h, n) for h in [*HOLDERS][:7] for n in ("a.json", "a.jsonl")],
)
def test_plain_numbers_are_judged_wherever_they_are(sides, holder, name):
    def verdict(factor):
        for side, values in zip(sides, (SMALL[:4, 0] * factor, SMALL[:4, 0]), strict=True):
            np.save(side / "x.npy", X)
            held = {"held": HOLDERS[holder](values.tolist())}
            if name == "a.pt":
                torch.save({"w": W, "seed": 2**100, **held}, side / name)
            else:
                (side / name).write_text(f"{json.dumps(held)}\n" * (1 + name.endswith("l")))
        return lab.diff(*sides).verdict

    assert (verdict(1 + 1e-7), verdict(1.01)) == ("rounding", "mismatch")


def diff_frames(sides, actual, expected, index=False, header=True, **options):
    for side, frame in zip(sides, (actual, expected), strict=True):
        frame.to_csv(side / "t.csv", index=index, header=header)
    return lab.diff(*(side / "t.csv" for side in sides), **options)


@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("titles", [[1024, 2048, 4096], [1e3, 1e4, 1e5], [100.5, 200.5, 300.5]])
def test_titles_that_are_numbers_do_not_set_the_scale(sides, titles, index, rows):
    frame = pd.DataFrame(SMALL[:rows], columns=titles)
    assert diff_frames(sides, frame * (1 + 1e-7), frame, index)
    result = diff_frames(sides, frame * 1.5, frame, index)
    assert result.verdict == "mismatch" or (titles[0] % 1 and result.verdict == "inconclusive")


FRAME = pd.DataFrame(
    {"layer": [*"abc"], "step": [10**6, 2 * 10**6, 3 * 10**6], "loss": X[:3, 0], "kind": [*"xyz"]}
)


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        (FRAME, "rounding"),
        (FRAME.assign(layer=[*"acb"]), "inconclusive"),
        (FRAME.assign(kind=[*"xyy"]), "inconclusive"),
        (FRAME.rename(columns={"loss": "accuracy"}), "inconclusive"),
        (FRAME.assign(step=FRAME.step + 1), "mismatch"),
    ],
)
def test_labels_and_whole_numbers_that_differ_bar_a_pass(sides, changed, verdict):
    result = diff_frames(sides, changed, FRAME)
    assert result.verdict == verdict
    if names := having(result, "open"):
        assert diff_frames(sides, changed, FRAME, ignore=names)


def test_an_index_or_an_untitled_whole_column_that_differs_bars_a_pass(sides):
    numbers = FRAME[["step", "loss"]]
    assert not diff_frames(sides, numbers.set_axis([0, 2, 1]), numbers, index=True)
    assert not diff_frames(sides, numbers.assign(step=numbers.step + 1), numbers, header=False)


def test_tokens_that_differ_beside_their_log_probs_bar_a_pass(sides):
    for side, token in zip(sides, "ab", strict=True):
        (side / "p.jsonl").write_text(f'{{"token": "{token}", "logprob": -0.25}}\n' * 3)
    assert having(lab.diff(*sides), "open") == ["p/token"]


def test_numbers_in_quotes_are_judged(tmp_path):
    (tmp_path / "a.json").write_text('{"loss": "0.5312", "p": ["NaN", "-1.25"], "n": 1}')
    result = lab.diff(tmp_path / "a.json", {"loss": 0.6312, "p": [np.nan, -1.25], "n": 1})
    assert (wrong(result), having(result, "open")) == (["loss"], [])


def test_a_transposed_copy_is_said_to_agree_only_if_all_of_it_does():
    expected = np.random.default_rng(0).normal(size=(300, 200)).astype(np.float32)
    actual = expected.T.copy()
    assert "the values agree" in lab.diff(actual, expected).summary()
    actual[7] = 0
    result = lab.diff(actual, expected)
    assert "the values agree" not in result.summary()
    assert {"transposition", "one_channel"} <= {cause.name for cause in result.causes}


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", POINTER, "git lfs pull"),
        ("model.bin", POINTER, "git lfs pull"),
        ("model.safetensors.index.json", b'{"weight_map": {}}', "Give its folder"),
        ("model.h5", b"\x89HDF", "h5py"),
        ("table.parquet", b"PAR1", "pandas"),
        ("a.jsonl", b"[1]\n[2\n", "Line 2"),
    ],
)
def test_a_file_that_is_not_read_has_a_cause_and_a_way_forward(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lab.LabError, match=words):
        lab.diff(tmp_path / name, X)


def test_two_pointers_to_one_file_are_no_comparison(sides):
    for side in sides:
        np.save(side / "x.npy", X)
        (side / "model.safetensors").write_bytes(POINTER)
    assert having(lab.diff(*sides), "open") == ["model.safetensors"]


def test_a_checkpoint_whose_crc_fails_is_damaged_and_no_mismatch(tmp_path):
    torch.save({"w": W}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(X[5].tobytes(), X[6].tobytes()))
    with pytest.raises(lab.LabError, match=r"damaged.*CRC"):
        lab.diff(path, {"w": W})


def test_a_json_report_is_told_from_a_saved_run(tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(lab.diff(X, X).to_dict()))
    for call in (lab.load, lab.run):
        with pytest.raises(lab.LabError, match="It is a report"):
            call(path)


@pytest.mark.parametrize("name", [None, "token"])
@pytest.mark.parametrize("label", ["##ing", "#", "%", "//", "layer #1"])
@pytest.mark.parametrize("row", range(3))
def test_a_row_whose_label_looks_like_a_comment_is_judged(sides, name, label, row):
    labels = pd.Index(np.insert(np.array(["play", "the"], object), row, label), name=name)
    frame = pd.DataFrame({"logit": X[:3, 0]}, index=labels)
    changed = frame.copy()
    changed.iloc[row] = -99.5
    assert diff_frames(sides, changed, frame, index=True).verdict == "mismatch"
    assert lab.diff(sides[1] / "t.csv", X[:3, 0])


def test_a_comment_in_a_table_of_numbers_stays_one(tmp_path):
    (tmp_path / "a.csv").write_text("# shape: 2,2\n1.5,2.5\n# then, more\n#9.5\n3.5,4.5 # last\n")
    assert lab.diff(tmp_path / "a.csv", [[1.5, 2.5], [3.5, 4.5]])


@pytest.mark.parametrize(
    ("names", "inner"), [(None, [*"pq"]), (["layer", "op"], [*"pq"]), (None, [3, 5])]
)
@pytest.mark.parametrize("width", [1, 3])
def test_an_index_of_several_levels_is_read_as_labels(sides, names, inner, width):
    index = pd.MultiIndex.from_product([[*"ab"], inner], names=names)
    frame = pd.DataFrame(X[:4, :width], index, [*"xyz"][:width])
    swapped = frame.set_axis(index[[1, 0, 2, 3]])
    verdicts = [diff_frames(sides, f, frame, True).verdict for f in (frame, swapped, frame * 2)]
    assert verdicts == ["rounding", "inconclusive", "mismatch"]
    assert lab.diff(sides[1] / "t.csv", X[:4, :width])


@pytest.mark.parametrize("single", ["model.safetensors", "pytorch_model.safetensors"])
def test_a_second_copy_of_the_weights_that_differs_bars_a_pass(sides, single):
    for side in sides:
        write_shards(side, "vw")
    save_file({"v": X, "w": X}, sides[0] / single)
    assert lab.diff(*sides)
    save_file({"v": X, "w": 2 * X}, sides[0] / single)
    assert having(lab.diff(*sides), "open") == [single.replace(".safetensors", "/w")]


@pytest.mark.parametrize(("there", "missing"), [(1, 2), (2, 1), (0, 1)])
def test_a_series_of_shards_with_no_index_must_be_whole(sides, there, missing):
    for side in sides:
        save_file({"w": X}, side / f"model-0000{there}-of-00002.safetensors")
    assert having(lab.diff(*sides), "open") == [f"model-0000{missing}-of-00002.safetensors"]


def test_hidden_tensors_are_judged_and_all_that_is_skipped_is_named(sides):
    for side, factor in zip(sides, (2, 1), strict=True):
        np.save(side / "x.npy", X)
        np.save(side / ".hid.npy", X * factor)
        np.savetxt(side / "out.log", X * factor)
        (side / ".cache").mkdir()
        for name in ("._x.npy", ".DS_Store"):
            (side / name).write_bytes(bytes(factor))
    assert wrong(lab.diff(*sides)) == [".hid"]
    result, skipped = lab.diff(*sides, ignore=".hid"), ["out.log", ".DS_Store", "._x.npy", ".cache"]
    assert (result.verdict, having(result, "exempt")) == ("rounding", skipped)
    assert all(name in result.summary() for name in skipped)


def test_a_dataframes_titles_and_labels_count_as_those_of_its_csv(tmp_path):
    frame = pd.DataFrame(X[:2, :2], ["train", "val"], ["loss", "acc"])
    frame.to_csv(tmp_path / "a.csv")
    assert all(lab.diff(frame, same) for same in (frame, X[:2, :2], tmp_path / "a.csv"))
    assert not lab.diff(frame.astype(float) * (1 + 1e-7), frame.astype(float))  # still fp64
    for changed in (frame.set_axis(["val", "train"]), frame.set_axis(["loss", "f1"], axis=1)):
        assert lab.diff({"t": changed}, {"t": frame}).verdict == "inconclusive"
    assert lab.diff(frame.loss.set_axis([*"ab"]), frame.loss).verdict == "inconclusive"
    assert lab.diff(frame[["acc", "loss"]], frame)
    assert lab.diff(frame.set_axis(["acc", "loss"], axis=1), frame).verdict == "mismatch"


@pytest.mark.parametrize(
    ("text", "still_open"), [("dog", []), ("cat", ["p/text"]), (None, ["p/text"])]
)
def test_records_with_mixed_keys_keep_their_text(sides, text, still_open):
    for side, word in zip(sides, (text, "dog"), strict=True):
        (side / "p.jsonl").write_text(json.dumps({"loss": 1.25, "text": word}) + '\n{"n": 2}\n')
    assert having(lab.diff(*sides), "open") == still_open


def test_an_integer_beyond_64_bits_must_be_equal():
    assert lab.diff({"w": X, "seed": 2**64}, {"w": X, "seed": 2**64})
    for actual, expected in ((2**64 + 1, 2**64), (7, 2**64), (2**64, 7), (2**20000, 2**64)):
        result = lab.diff({"w": X, "seed": actual}, {"w": X, "seed": expected})
        assert (result.verdict, wrong(result)) == ("mismatch", ["seed"])
        assert lab.diff({"w": X, "seed": actual}, {"w": X, "seed": expected}, ignore="seed")


@pytest.mark.parametrize(
    ("actual", "expected", "arithmetic", "verdict"),
    [
        (1001, 1000, "bf16", "mismatch"),
        ([1001, 7], [1000, 7], "bf16", "mismatch"),
        (1001, 1001, "bf16", "rounding"),
        (1000, 1001, "bf16", "inconclusive"),  # which is what bf16 makes of 1001
        (100_001, 100_000, None, "inconclusive"),
        ([1000, 7], [1001, 7], "bf16", "rounding"),
        (1001, 1000.5, "bf16", "rounding"),
        (3.001e9, 3e9, "bf16", "rounding"),  # every fp32 value this large is whole
    ],
)
def test_a_count_in_floats_is_not_excused_as_rounding(actual, expected, arithmetic, verdict):
    assert lab.diff(np.float32(actual), np.float32(expected), arithmetic).verdict == verdict


@pytest.mark.parametrize("order", [1, -1])
def test_integers_are_not_excused_by_the_dtype_of_their_copy(order):
    ids = torch.arange(20_000, 20_064)
    assert lab.diff(*(ids.float(), ids)[::order])
    assert lab.diff(*(torch.tensor([1.0000001, 2]), torch.tensor([1, 2]))[::order])
    assert not lab.diff(*(ids.flip(0).bfloat16(), ids)[::order])


def test_lone_tensors_under_other_names_are_said_to_be_paired(tmp_path):
    assert "val_loss" in lab.diff({"train_loss": X}, {"val_loss": X}).summary()
    np.save(tmp_path / "a.npy", X)
    assert "paired" not in lab.diff(tmp_path / "a.npy", {"val_loss": X}).summary()
