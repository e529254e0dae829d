"""A table whose header names its columns is a set of named columns."""

import json

import numpy as np
import pandas as pd
import pytest

import lab
from tests.files.test_diff_ledger import X, having, wrong
from tests.files.test_ordinary import diff_texts


def log(rows, **changes):
    steps = 1000 * np.arange(1, rows + 1)
    columns = {"step": steps, "split": "train", "loss": 2.7182818 - steps / 9e4, "lr": 1e-5}
    return pd.DataFrame(columns | {"time": "12:30:01", "speed": 51234.56 + steps} | changes)


@pytest.fixture(params=["csv", "frames", "both"])
def diff(request, tmp_path):
    def compare(actual, expected, **options):
        given = [{"t": actual}, {"t": expected}]
        for at in range({"frames": 0, "both": 1, "csv": 2}[request.param]):
            (folder := tmp_path / str(at)).mkdir(exist_ok=True)
            given[at]["t"].to_csv(folder / "t.csv", index=False)
            given[at] = folder
        return lab.diff(*given, **options)

    return compare


@pytest.mark.parametrize("rows", [1, 2, 20])
def test_each_column_has_its_own_scale_at_any_length(diff, rows):
    assert diff(log(rows), log(rows), same_names=True)
    assert not diff(log(rows, lr=2e-5), log(rows))
    assert wrong(diff(log(rows, lr=2.5e-3), log(rows))) == ["t[lr]"]
    assert wrong(diff(log(rows, step=log(rows).step + 1), log(rows), arithmetic="bf16")) == [
        "t[step]"
    ]


def test_columns_pair_by_title(diff):
    assert diff(log(3).iloc[:, ::-1], log(3))
    assert diff(log(3, secs=0.5), log(3))
    assert not diff(log(3, secs=0.5), log(3), same_names=True)
    assert having(diff(log(3), log(3, secs=0.5)), "open") == ["t[secs]"]
    assert diff(log(3), log(3, secs=0.5), ignore="secs")
    assert diff(log(4), log(3)).verdict == "mismatch"


@pytest.mark.parametrize("word", ["/runs/7", "13 Jan 2025", "02.01.2025", "a; b", "a,\nb", 3])
@pytest.mark.parametrize("title", ["step", "split", "time"])
def test_a_column_of_words_is_compared_and_waived_by_its_title(diff, title, word):
    actual, expected = log(2, **{title: word}), log(2, **{title: "test"})
    assert diff(actual, actual)
    assert having(diff(actual, expected), "open") == [f"t[{title}]"]
    assert diff(actual, expected, ignore=title)


def test_an_empty_column_agrees_with_an_empty_one_only(diff):
    assert diff(log(3, lr=np.nan), log(3, lr=np.nan))
    assert wrong(diff(log(3, lr=np.nan), log(3))) == ["t[lr]"]


def test_columns_with_one_title_or_none_are_all_compared(tmp_path):
    for header in ("x,x,y", "y,,"):
        for changed in ("2.5,7.5,3.5", "2.5,1.5,7.5"):
            assert not diff_texts(tmp_path, f"{header}\n{changed}\n", f"{header}\n2.5,1.5,3.5\n")


def test_large_integers_are_exact_and_waived_by_their_title(tmp_path):
    actual, expected = (f"ns,loss\n{2**60 + step},0.5\n" for step in (0, 1))
    assert wrong(diff_texts(tmp_path, actual, expected)) == ["a[ns]"]
    assert diff_texts(tmp_path, actual, expected, ignore="ns")


def test_an_array_pairs_by_position_without_what_is_waived(tmp_path):
    log(3).to_csv(path := tmp_path / "t.csv", index=False)
    assert lab.diff(path, log(3)[["step", "loss", "lr"]].to_numpy(), ignore="speed")
    assert not lab.diff(path, log(3, lr=2e-5)[["step", "loss", "lr", "speed"]].to_numpy())


def test_a_baseline_pairs_by_title_too():
    expected = pd.DataFrame(X * [1, 1e-4, 1], columns=[*"xyz"])
    trusted = expected * (1 + 0.01 * np.random.default_rng(1).normal(size=(40, 3)))
    assert lab.diff(trusted, expected, baseline=trusted[[*"zxy"]])
    result = lab.diff(trusted * [1, 1.2, 1], expected, baseline=trusted[[*"zxy"]])
    assert wrong(result) == ["the tensor[y]"]


def test_titles_that_only_count_leave_one_matrix(tmp_path):
    text = "c0,c1,c2\n1.5,{},2.5\n"
    assert diff_texts(tmp_path, text.format(1.1e-7), text.format(1e-8))
    assert not diff_texts(tmp_path, text.format(1e-2), text.format(1e-8))


@pytest.mark.parametrize("options", [{}, {"quoting": 1}, {"sep": "\t"}, {"header": False}])
@pytest.mark.parametrize("rows", [[9, 0, 1], [0, 9, 1], [0, 1, 9]])
def test_a_row_of_empty_cells_is_nan(tmp_path, rows, options):
    frame = pd.DataFrame(X[:2], columns=[*"xyz"])
    text, without = (f.to_csv(index=False, **options) for f in (frame.reindex(rows), frame))
    result = diff_texts(tmp_path, text, without)
    assert result.verdict == "mismatch"
    assert "rows of empty cells" in result.causes[0].text
    assert lab.diff(tmp_path / "a.csv", frame.reindex(rows))


@pytest.mark.parametrize("quoting", [0, 2])
@pytest.mark.parametrize("token", [" cat", "cat "])
@pytest.mark.parametrize("titles", [["token", "p"], ["p", "token"]])
def test_spaces_count_in_words(tmp_path, titles, token, quoting):
    frames = [pd.DataFrame({"token": [t, "a,b"], "p": X[:2, 0]})[titles] for t in (token, "cat")]
    texts = (frame.to_csv(index=False, quoting=quoting) for frame in frames)
    assert having(diff_texts(tmp_path, *texts), "open") == ["a[token]"]
    assert lab.diff(tmp_path / "a.csv", frames[0])


def test_spaces_do_not_count_around_numbers_and_titles(tmp_path):
    typed = ", x, y\n 0, 1.5, 2.5\n 1, 3.5 , 4.5\n"
    assert diff_texts(tmp_path, typed, typed.replace(" ", ""), same_names=True)


@pytest.mark.parametrize("header", ["", "id,p\n", "# id,p\n"])
@pytest.mark.parametrize("cell", ["#1", "#DIV/0!", "#N/A"])
@pytest.mark.parametrize("row", range(3))
def test_a_row_that_begins_with_a_hash_is_judged(tmp_path, header, cell, row):
    def text(line):
        rows = ["2,0.25\n", "3,0.125\n"]
        return header + "".join([*rows[:row], line, *rows[row:]])

    expected = text(f"{cell},0.1\n")
    assert diff_texts(tmp_path, expected, expected)
    assert diff_texts(tmp_path, text(f"{cell},0.9\n"), expected).verdict == "mismatch"
    assert not diff_texts(tmp_path, text("#7,0.1\n"), expected)


def test_every_row_may_begin_with_a_hash(tmp_path):
    text = "id,p\n#1,0.5\n#2,{}\n"
    assert diff_texts(tmp_path, text.format(0.9), text.format(0.1)).verdict == "mismatch"


@pytest.mark.parametrize("mark", ", \t")
def test_numpys_commented_header_gives_the_titles(tmp_path, mark):
    def saved(name, values, *titles):
        np.savetxt(tmp_path / name, values, delimiter=mark, header=mark.join(titles))
        return tmp_path / name

    expected = saved("b.txt", X[:, :2], "loss", "acc")
    assert lab.diff(saved("a.txt", X[:, 1::-1], "acc", "loss"), expected)
    assert lab.diff(saved("a.txt", X[:, :2], "acc", "loss"), expected).verdict == "mismatch"
    assert lab.diff(X[:, :2], expected)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_json_lines_pair_with_a_tables_columns(tmp_path, order, index, rows):
    def verdict(frame):
        frame.to_json(path := tmp_path / "a.jsonl", orient="records", lines=True)
        return lab.diff(*[path, tmp_path / "b.csv"][::order]).verdict

    log(rows).to_csv(tmp_path / "b.csv", index=index)
    assert verdict(log(rows)) == "rounding"
    assert verdict(log(rows, loss=2.5)) == "mismatch"
    assert verdict(log(rows, step=log(rows).step + 1)) == "mismatch"
    assert verdict(log(rows, split="test")) == "inconclusive"


def test_words_in_another_encoding_are_told_apart(tmp_path):
    def saved(name, word):
        (tmp_path / name).write_bytes(f"id,label\n1,{word}\n2,x\n".encode("cp1251"))
        return tmp_path / name

    expected = saved("b.csv", "\u043a\u0438\u0442")
    assert lab.diff(expected, expected)
    assert having(lab.diff(saved("a.csv", "\u043a\u043e\u0442"), expected), "open") == ["a[label]"]


def test_every_level_of_a_header_is_compared(tmp_path):
    def text(*measures):
        titles = pd.MultiIndex.from_product([measures, ["mean", "std"]])
        return pd.DataFrame(X[:4].T, columns=titles).to_csv()

    assert diff_texts(tmp_path, text("loss", "acc"), text("loss", "acc"))
    assert not diff_texts(tmp_path, text("acc", "loss"), text("loss", "acc"))


@pytest.mark.parametrize(
    "written", ["model,acc\nbert,91%\ngpt,88.5%\n", "model;acc\nbert;91 %\ngpt;88,5 %\n"]
)
def test_a_percentage_is_a_number(tmp_path, written):
    (path := tmp_path / "a.csv").write_text(written)
    assert lab.diff(path, [0.91, 0.885])
    assert not lab.diff(path, [0.91, 0.895])


def test_columns_with_units_are_words(tmp_path):
    text = "op,time,mem,loss\nmm,12ms,3GB,0.5\nadd,{},4GB,0.25\n"
    assert diff_texts(tmp_path, text.format("13ms"), text.format("13ms"))
    result = diff_texts(tmp_path, text.format("9ms"), text.format("13ms"))
    assert having(result, "open") == ["a[time]"]


@pytest.mark.parametrize("arithmetic", [None, "bf16"])
def test_a_clocks_seconds_are_not_excused_as_fp32(diff, arithmetic):
    start = 1.7e9 + np.array([0.125, 7.25, 13.5])
    assert not diff(log(3, clock=start + 900), log(3, clock=start), arithmetic=arithmetic)
    assert diff(log(3, clock=start + 900), log(3, clock=start), ignore="clock")
    assert diff(log(3, clock=start + 1e-6), log(3, clock=start), arithmetic=arithmetic)


@pytest.mark.parametrize(
    "typed",
    [
        "step, split, loss\n1, train, 2.5\n2, val, 1.5\n",
        "step,split,loss\n-,,nats\n1,train,2.5\n2,val,1.5\n",
        "step,split,loss\n---,---,---\n1,train,2.5\n2,val,1.5\n",
    ],
)
def test_spaces_after_separators_and_a_row_of_units_change_nothing(tmp_path, typed):
    clean = "step,split,loss\n1,train,2.5\n2,val,1.5\n"
    assert diff_texts(tmp_path, typed, clean, same_names=True)
    assert wrong(diff_texts(tmp_path, typed.replace("1.5", "1.7"), clean)) == ["a[loss]"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rate", [2e-5, 3e-5])
def test_a_constant_column_is_not_excused_by_the_digits_of_another(tmp_path, rate, order):
    losses = (2 + X[:, 0].astype(float) / 9).round(4)
    texts = [pd.DataFrame({"loss": losses, "lr": lr}).to_csv() for lr in (rate, 2.5e-5)]
    assert not diff_texts(tmp_path, *texts[::order])


@pytest.mark.parametrize("below", ["1.5\n2.5\n", "x,y\n1.5,2.5\n"])
def test_titles_that_differ_are_named_in_the_sentence(tmp_path, below):
    result = diff_texts(tmp_path, f"train\n{below}", f"held_out\n{below}")
    assert result
    assert "held_out" in result.summary()
    assert "0.11" in diff_texts(tmp_path, f"{below}# acc 0.91", f"{below}# acc 0.11").summary()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([0.1, 0.01, 1e-7] * 2, [0.1, 0.01, 1e-8] * 2), ([0.9999] * 6, [0.9998] * 6)],
)
def test_a_column_of_settings_must_be_equal(diff, actual, expected):
    assert not diff(log(6, lr=actual), log(6, lr=expected))


@pytest.mark.parametrize("others", [{}, {"p": [0.25, 0.5, 0.75]}])
@pytest.mark.parametrize("last", [760.0, None])
def test_whole_floats_a_rounding_apart_are_in_doubt(tmp_path, last, others):
    texts = [pd.DataFrame({"x": [x, 512.0, last], **others}).to_csv() for x in (1488.0, 1496.0)]
    assert diff_texts(tmp_path, *texts, arithmetic="bf16").verdict == "inconclusive"
    assert diff_texts(tmp_path, *texts).verdict == "mismatch"


@pytest.mark.parametrize("steps", [1, 30])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_loss_does_not_hide_a_rate_that_shares_its_column(tmp_path, suffix, steps):
    def saved(factor):
        sizes = {"loss": 2, "acc": 0.5, "lr": factor * 1e-6}
        rows = [(i, t, s * (1 + X[i, 0] / 9)) for i in range(steps) for t, s in sizes.items()]
        frame = pd.DataFrame(rows, columns=["step", "tag", "value"])
        text = (
            frame.to_csv()
            if suffix == ".csv"
            else "\n".join(map(json.dumps, frame.to_dict("records")))
        )
        (path := tmp_path / f"{factor}{suffix}").write_text(text)
        return path

    assert lab.diff(saved(1 + 1e-6), saved(1))
    for factor in (0, 2):
        result = lab.diff(saved(factor), saved(1))
        assert result.verdict == "inconclusive"
        assert "[lr]" in result.summary()


def test_a_logs_first_losses_do_not_hide_a_spike_at_its_end(diff):
    loss = 10 * np.exp(-np.arange(200) / 15) + 0.02
    assert diff(log(200, loss=loss * 1.004), log(200, loss=loss), arithmetic="bf16")
    spiked = np.r_[loss[:-1], 3 * loss[-1]]
    assert not diff(log(200, loss=spiked), log(200, loss=loss), arithmetic="bf16")


def test_a_very_wide_table_does_not_hide_a_small_column():
    rates = 1e-6 * (3 + X[:8, 0])
    wide = pd.DataFrame(np.resize(X, (8, 1001))).add_prefix("layer").assign(lr=rates)
    assert lab.diff(wide.assign(lr=rates * np.float32(1 + 1e-6)), wide)
    assert "[lr]" in lab.diff(wide.assign(lr=2 * rates), wide).summary()


def test_a_counter_that_is_logged_as_floats_must_be_equal(tmp_path):
    tokens = 1e9 + 4096 * np.arange(50.0)
    (path := tmp_path / "a.json").write_text(json.dumps({"tokens": tokens.tolist()}))
    assert lab.diff(path, {"tokens": tokens.tolist()})
    assert not lab.diff(path, {"tokens": (tokens + 4096).tolist()})


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32"])
def test_each_column_of_a_dataframe_has_its_own_dtype(dtype):
    expected = log(9, speed=X[:9, 0].astype(float) / 3, ns=2**60 + np.arange(9))
    actual = expected.astype({"loss": dtype})
    assert lab.diff(actual, expected)
    assert wrong(lab.diff(actual.assign(speed=actual.speed * (1 + 1e-6)), expected)) == [
        "the tensor[speed]"
    ]
    assert not lab.diff(actual.assign(ns=actual.ns + 1), expected)


def test_ids_that_read_as_infinity_are_compared_as_text(tmp_path):
    text = "id,p\n{}e45678,0.5\n"
    assert diff_texts(tmp_path, text.format(12), text.format(12))
    assert not diff_texts(tmp_path, text.format(99), text.format(12))
