import json

import numpy as np
import pytest

import lab
from lab.files.requests import parse_request
from lab.requests import SmoothL1

TOML = '# Größe\nkind = "smooth_l1"\n\nbeta = 0.5\n'
JSON = json.dumps({"kind": "smooth_l1", "beta": 0.5}, indent=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [TOML, JSON])
def test_every_encoding_and_line_end_gives_the_same_request(text, newline, encoding):
    assert parse_request(text.replace("\n", newline).encode(encoding)) == SmoothL1(beta=0.5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TOML.replace("0.5", "0,5"), "Line 4, 'beta = 0,5'.*decimals with a point"),
        (JSON.replace("0.5", "0,5"), "Line 3.*decimals with a point"),
        ("My run\n" + TOML, "Line 1, 'My run'.*Remove the line"),
        ("My run\n" + JSON, "Line 1, 'My run'.*JSON"),
        ("kind = \u201csmooth_l1\u201d", "straight quotes"),
        ("kind = smooth_l1", "double quotes"),
        ('{"kind": "smooth_l1", "beta": 1, "beta": 2}', "beta: it is given twice"),
        (TOML.replace("beta", "betta"), "Did you mean 'beta'"),
        ('[{"kind": "smooth_l1"}]', "not a list"),
        ("a = " + "[" * 5000, "nested too deeply"),
        pytest.param("a." * 30_000 + "a = 1", "nested too deeply", id="a long key"),
        pytest.param("[" + "'a' . " * 9000 + "a]", "nested too deeply", id="a long title"),
        ('{"verdict": "rounding", "summary": "Rounding."}', "It is a report"),
    ],
)
def test_a_slip_is_named_with_its_line_and_cure(text, words):
    with pytest.raises(lab.LabError, match=words):
        parse_request(text.encode())


def test_paths_start_from_the_request_file(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    (tmp_path / "R.TOML").write_text('kind = "diff"\nactual = "a.npy"\nexpected = "a.npy"\n')
    assert lab.run(tmp_path / "R.TOML").verdict == "rounding"


@pytest.mark.parametrize("source", [3, None, "missing.toml", {"beta": 1}])
def test_what_is_no_request_is_refused(source):
    with pytest.raises(lab.LabError):
        lab.run(source)
