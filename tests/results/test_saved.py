import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel

import lab
from lab import results as r
from lab.results import saved

VERSION_1 = Path(__file__).with_name("version_1.lab")


def every_kind_of_record():
    """What `version_1.lab` was saved from. That file is never written again."""
    element = r.Element(index=(0, 1), actual=np.inf, expected=0.5)
    metrics = r.Metrics(
        max_error=0.25,
        rms_error=0.125,
        max_ulps=4.0,
        snr_db=-np.inf,
        cosine=0.5,
        rms_expected=1.0,
        nans=0,
        infinities=1,
        special_mismatches=1,
        worst=element,
    )
    cells = np.array([[0.25, np.inf], [np.nan, -0.0]], np.float32)
    tolerance = r.Tolerance(rtol=1e-3, atol=1e-5)
    tensor = r.TensorDiff(
        name="grad(<b>x</b>)",
        role="gradient",
        shape=(2, 4),
        axes=("row", "column"),
        verdict="mismatch",
        note="Größe",
        metrics=metrics,
        map=r.ErrorMap(block=(1, 2), measures={"error": cells, "budgets": cells}, flips=cells > 0),
        budget=r.BudgetUse(
            worst=9.0, rms=2.0, element=element, beyond=1, flips=2, hidden=0.01, supported=tolerance
        ),
        outside_tolerance=1,
        quantisation=metrics,
    )
    outcome = r.Outcome(
        label="fp16",
        execution="emulated",
        arithmetic="fp16",
        evidence="library",
        verdict="mismatch",
        reason="it is far off",
        tensors=[tensor],
        causes=[r.Cause(name="epsilon", text="epsilon is 1e-3", fit=0.9, estimate=1e-3)],
        culprit="norm",
        notes=["A note."],
        seconds=0.5,
    )
    labels = {"x_label": "x", "y_label": "y"}
    band = r.Series(label="b", x=np.arange(2), y=[1.0, 2.0], low=[0.5, 1.0], style="band")
    nodes = [r.Node(name=name, op="Relu", x=i, y=0, value=0.5) for i, name in enumerate("ab")]
    exhibits = [
        r.Table(name="t", title="T", columns=list("abcde"), rows=[("NaN", 1, np.inf, True, None)]),
        r.Curves(name="c", title="C", series=[band], marks=[r.Mark(label="m", x=1)], **labels),
        r.Grid(
            name="g",
            title="G",
            value_label="v",
            columns=[1, 2.5],
            rows=["a", "b"],
            panels={"$array": cells},
            **labels,
        ),
        r.Network(name="n", title="N", value_label="v", nodes=nodes, edges=[(0, 1)]),
    ]
    return r.Result(
        title="Every kind of record",
        verdict="mismatch",
        answer="Mismatch: it is far off.",
        candidates=[outcome],
        exhibits=exhibits,
        notes=["Another."],
        files={"../model.onnx": b"\0\xff"},
        request={"kind": "diff", "example": "correct"},
        seed=7,
        environment={"numerics-lab": "0.1.0"},
    )


def flattened(value):
    """Each leaf with its type, so that NaNs and arrays compare."""
    if isinstance(value, BaseModel | dict):
        return type(value), {key: flattened(item) for key, item in dict(value).items()}
    if isinstance(value, tuple | list):
        return [flattened(item) for item in value]
    return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "shape") else repr(value)


def test_a_result_comes_back_exactly(tmp_path):
    every_kind_of_record().save(tmp_path / "a.lab")
    assert flattened(lab.load(tmp_path / "a.lab")) == flattened(every_kind_of_record())


def test_version_1_still_opens_reports_and_runs_again():
    result = lab.load(VERSION_1)
    assert flattened(result) == flattened(every_kind_of_record())
    assert "it is far off" in result.to_html()
    assert lab.run(VERSION_1).verdict == "rounding"


def test_a_newer_version_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(saved, "VERSION", 12)
        every_kind_of_record().save(tmp_path / "a.lab")
    with pytest.raises(lab.LabError, match=r"version 12, which is newer.*Upgrade"):
        lab.load(tmp_path / "a.lab")


def test_the_file_is_strict_json_and_arrays_that_numpy_reads_without_pickles():
    with zipfile.ZipFile(VERSION_1) as archive, np.load(VERSION_1, allow_pickle=False) as arrays:
        document = json.loads(archive.read("run.json"), parse_constant=pytest.fail)
        (tensor,) = document["result"]["candidates"][0]["tensors"]
        assert arrays[tensor["map"]["measures"]["error"]["$array"]][0, 0] == 0.25


def test_to_dict_is_strict_json_that_loses_no_infinity():
    plain = json.loads(json.dumps(every_kind_of_record().to_dict(), allow_nan=False))
    assert list(plain)[:4] == ["verdict", "summary", "causes", "culprit"]
    assert float(plain["candidates"][0]["tensors"][0]["metrics"]["snr_db"]) == -np.inf


def test_a_result_of_python_objects_says_why_it_cannot_run_again():
    with pytest.raises(lab.LabError, match="Python objects"):
        lab.run(lab.diff(1.0, 1.0))
