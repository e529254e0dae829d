import os
import signal

import numpy as np
import psutil
import pytest

import lab
from lab.errors import LimitError
from lab.files.requests import parse_request
from lab.jobs.sweep import open_cell
from lab.jobs.sweep_cells import Summary
from lab.jobs.sweep_result import sweep_result
from lab.progress import Cancelled, Progress
from lab.report.markdown import markdown_report
from lab.report.reproduce import as_file
from lab.requests import ConvBnFold, Sweep
from lab.results import saved

# Its cells need no torch, so a worker starts quickly.
QUICK = Sweep(base={"kind": "diff"}, axes={"atol": [0.5 * i for i in range(12)]})


def column(result, name, table="cells"):
    exhibit = result.exhibit(table)
    return [row[exhibit.columns.index(name)] for row in exhibit.rows]


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.json")}


def test_cells_cover_the_grid_with_nested_tied_and_null_settings():
    sweep = Sweep(
        base=ConvBnFold(variants="two_conv", rtol=0.1),
        axes={"height,width": [4, 6], "quantiser": {"bits": range(4, 6)}, "rtol": [None]},
        arithmetics=["fp16", lab.Arithmetic(name="mine", storage="e5m4")],
        seeds=[3, 4],
    )
    cells = [sweep.cell(number) for number in range(sweep.size)]
    assert len(set(cells)) == 16
    last = cells[-1]
    assert (last.height, last.width, last.quantiser.bits, last.rtol, last.seed) == (
        6,
        6,
        5,
        None,
        4,
    )
    assert (last.variants, last.candidates[0].storage) == (("two_conv",), "e5m4")
    assert parse_request(as_file(sweep.to_dict()).encode()) == sweep


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"axes": {"hieght": [1]}}, "Did you mean 'height'"),
        ({"axes": {"height": 3}}, "height needs a list"),
        ({"axes": {"seed": [1]}, "seeds": [2]}, "varied twice"),
        ({"base": {"kind": "diff"}, "seeds": [2]}, "diff has no seed"),
        ({"base": {"kind": "sweep"}}, "cannot be swept"),
        ({"base": {"kind": "smooth_l1", "beta": -1}}, "beta"),
        ({"arithmetics": ["bf17"]}, "bf17"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(tmp_path, fields, words):
    with pytest.raises(lab.LabError, match=words):
        lab.sweep({"kind": "sweep", **fields}, folder=tmp_path)


def test_too_many_cells_are_refused_at_once():
    axes = dict.fromkeys(["height", "width", "batch", "stride"], range(1, 1001))
    with pytest.raises(LimitError, match="1,000,000,000,000 cells"):
        lab.run(Sweep(axes=axes))


def test_the_first_example_finds_where_fp16_breaks(tmp_path):
    sweep = Sweep(**Sweep.presets["range"].fields)
    result = lab.sweep(sweep, folder=tmp_path, workers=1)
    verdicts = result.exhibit("verdicts")
    passes = dict(zip(verdicts.rows, (verdicts.panels[""] == 0).tolist(), strict=True))
    assert passes["fp32"] == passes["bf16"] == [True] * 5
    assert passes["fp16"] == [False, True, True, True, False]
    assert "failed" not in column(result, "Verdict")
    assert result.summary().endswith("everywhere is bf16.")
    assert column(result, "Arithmetic", "cheapest") == ["bf16", "fp16", "fp16", "fp16", "bf16"]
    kept, fresh = open_cell(sweep, 7, folder=tmp_path), lab.run(sweep.cell(7))
    assert kept.to_dict() == fresh.to_dict()


def test_an_interrupted_sweep_resumes_and_a_killed_worker_costs_nothing(tmp_path):
    others, killed = set(psutil.Process().children()), []

    def interrupt(done, *_):
        if done >= 0.25:
            raise Cancelled

    def kill_once(done, *_):
        if done >= 0.6 and not killed and (workers := set(psutil.Process().children()) - others):
            killed.append(workers.pop().pid)
            os.kill(killed[0], signal.SIGKILL)

    with pytest.raises(Cancelled):
        lab.sweep(QUICK, folder=tmp_path, workers=1, progress=Progress(interrupt))
    before = stamps(tmp_path)
    assert 3 <= len(before) < 12
    result = lab.sweep(QUICK, folder=tmp_path, workers=1, progress=Progress(kill_once))
    assert killed
    assert before.items() < stamps(tmp_path).items()
    assert column(result, "Verdict") == [lab.run(QUICK.cell(n)).verdict for n in range(12)]
    assert set(psutil.Process().children()) == others


def test_a_cell_that_fails_spares_the_rest_and_a_changed_file_is_read_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.npy", "b.npy"):
        np.save(name, np.ones(3))
    base = {"kind": "diff", "actual": "a.npy", "expected": "b.npy"}
    sweep = Sweep(base=base, axes={"actual": ["missing.npy", "a.npy"], "rtol": [-1, 0]})
    result = lab.sweep(sweep, folder="cells", workers=1)
    assert column(result, "Verdict") == ["failed", "failed", "failed", "rounding"]
    assert result.summary().startswith("Inconclusive: of 4 cells, 3 failed to run")
    np.save("a.npy", np.zeros(3))
    assert lab.sweep(sweep, folder="cells", workers=1).verdict == "mismatch"


def test_the_cache_stays_under_its_cap_and_still_resumes(tmp_path, monkeypatch):
    cap = 3.5 * len(saved.to_bytes(lab.run(QUICK.cell(0))))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LAB_MAX_CACHE_BYTES", str(cap))
    result, cache = lab.sweep(QUICK, workers=1), tmp_path / "numerics-lab" / "cells"
    assert cap / 2 < sum(path.stat().st_size for path in cache.iterdir()) <= cap
    before = stamps(cache)
    assert lab.sweep(QUICK, workers=1).to_dict() == result.to_dict()
    assert stamps(cache) == before
    assert not (cache / f"{column(result, 'Key')[0]}.lab").exists()
    assert open_cell(QUICK, 0).verdict == column(result, "Verdict")[0]


def test_pictures_keep_the_worst_cell_over_what_they_fold():
    axes = {"height": [8, 4], "bias": [True, False], "width": list(range(3, 33))}
    sweep = Sweep(axes=axes, arithmetics=["fp32", "torch-bf16", "int8"], seeds=[0, 1])
    summaries = [Summary("rounding", 1e-3)] * sweep.size
    summaries[np.ravel_multi_index((1, 1, 17, 2, 1), sweep.shape)] = Summary("mismatch", 0.5)
    result = sweep_result(sweep, summaries)
    grid = result.exhibit("verdicts")
    ((row, across),) = np.argwhere(grid.panels[""])
    assert (grid.rows[row], grid.columns[across]) == ("int8, bias False", "4")
    assert result.exhibit("error_by_height")["int8"].y.tolist() == [0.5, 1e-3]
    assert "height 4, bias False, width 20, int8, seed 1" in result.summary()
    assert result.summary().endswith("is torch-bf16.")
    assert sweep_result(sweep, [*summaries[:9], *[None] * 711]).verdict == "inconclusive"


def test_a_short_report_keeps_the_one_cell_that_fails():
    cells = [Summary("rounding")] * 29 + [Summary("mismatch", answer="the last is wrong")]
    result = sweep_result(Sweep(base={"kind": "diff"}, axes={"atol": range(30)}), cells)
    assert "the last is wrong" in markdown_report([result])
    assert "the last is wrong" in result._repr_html_()


def test_a_sweep_of_formats_judges_the_format_of_each_arithmetic():
    base = {"kind": "formats", "example": "gradients", "longest": 16}
    sweep = Sweep(base=base, arithmetics=["h100-bf16", "fp16"])
    assert [sweep.cell(number).formats for number in (0, 1)] == [("bf16",), ("fp16",)]
    assert [lab.run(sweep.cell(number)).verdict == "rounding" for number in (0, 1)] == [True, False]


def test_a_stopped_sweep_claims_nothing_of_the_cells_that_never_ran():
    sweep = Sweep(axes={"in_channels": [1, 2, 3]}, arithmetics=["fp16"], seeds=[0, 1])
    good, bad = Summary("rounding", error=1e-3), Summary("mismatch", error=1.0)
    result = sweep_result(sweep, [good, good, bad, None, good, None])
    assert column(result, "Arithmetic", "cheapest") == ["fp16", "none", "not run yet"]
    np.testing.assert_array_equal(result.exhibit("verdicts").panels[""], [[0, 2, np.nan]])
