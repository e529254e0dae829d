import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lab
from lab.files import Hints, read_tensors

CLEAN = "1.5,-2.25,3e-05\n1234.5,0,6\n"
VALUES = [[1.5, -2.25, 3e-05], [1234.5, 0, 6]]
GERMAN = "1,5;-2,25;3E-05\n1.234,5;0;6\n"


def read(folder, content, **hints):
    (path := folder / "t.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_tensors(path, Hints(**hints))["t"]


SAME = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "Windows-1252 title": f"Größe, Lauf 3;;\n\na;b;c\n{GERMAN};;\n".encode("cp1252"),
    "Windows-1252 thousands": GERMAN.replace(".", "\u00a0").encode("cp1252"),
    "an array of C": "1.5f, -2.25f, 3e-05f,\n1234.5f, 0.f, 6.f\n",
    "declared separator": "sep=;\n" + GERMAN,
    "tabs and commas": GERMAN.replace(";", "\t"),
    "spaces and commas": GERMAN.replace(";", " "),
    "quoted": '"1,5","-2,25","3e-05"\n"1234,5","0","6"\n',
    "title and header": f"Layer 3 output\nc0,c1,c2\n{CLEAN}",
    "blank rows": "\n" + CLEAN.replace("\n", ",\n\n"),
    "padded": f"Run 3,,\n,,\n{CLEAN},,\n,,\n".replace("\n", "\r\n"),
    "aligned": "# made by savetxt\n   1.5  \u22122.25 3D-5\n1234.5   0     6  # last\n",
    "pandas": ",0,1,2\n0,1.5,-2.25,3e-05\n1,1234.5,0.0,6.0\n",
    "pandas without index": "0,1,2\n1.5,-2.25,3e-05\n1234.5,0.0,6.0\n",
    "labels": "name,a,b,c\nfirst,1.5,-2.25,3e-05\nsecond,1234.5,0,6\n",
    "remarks": CLEAN.replace("\n", ",checked\n"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "printed": "tensor([[ 1.5000e+00, -2.25, 3e-05],\n  [1234.5, 0., 6.]], device='cuda:0')",
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_text_as_people_save_it_reads_like_a_clean_file(tmp_path, content):
    assert read(tmp_path, content).tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1,234\t2,500\n3,000\t4,125\n", "Line 1: '1,234' is ambiguous"),
        ("1.5;2,5\n", "one decimal mark"),
        ("1,2,3\n4,5\n", "Line 2 has 2 cells"),
        ("1.5,2.O,3\n4,5,6\n", "Line 1: '2.O' is not a number"),
        ("1.5,2\nTotal,4\n", "Line 2: 'Total'"),
        ("value\nn/a\n1.5\n", "Line 2: 'n/a'"),
        ("\u20131.5,2\n3,4\n".encode("cp1252"), "Line 1: .* not UTF-8"),
        ("only,a,header\n", "no row of numbers"),
        ("[1. 2. ... 9.]", "printout"),
        ("[[1, 2], [3]]", "nest evenly"),
        ("[1, 2]\n[3, 4]", "nest evenly"),
        ("[[1, 2],\n [3, x]]", "Line 2: 'x'"),
    ],
)
def test_what_is_unclear_is_refused_by_its_line(tmp_path, content, words):
    with pytest.raises(lab.LabError, match=words):
        read(tmp_path, content)


def test_one_comma_a_line_is_a_decimal_mark_only_on_evidence_or_advice(tmp_path):
    assert read(tmp_path, "1,05\n-0,5\n").tolist() == [1.05, -0.5]
    assert read(tmp_path, "1,5\n2,5\n", decimal="comma").tolist() == [1.5, 2.5]
    assert read(tmp_path, "1,5\n2,5\n").tolist() == [[1, 5], [2, 5]]
    with pytest.raises(lab.LabError, match=r"ambiguous.*decimal comma"):
        lab.diff(tmp_path / "t.csv", np.array([1.5, 2.5]))


def test_special_values_and_large_integers(tmp_path):
    found = read(tmp_path, "-nan(ind) Infinity -1.#INF 0x1.8p1")
    np.testing.assert_array_equal(found, [np.nan, np.inf, -np.inf, 3])
    assert read(tmp_path, f"{2**62 + 1}\n7\n").tolist() == [2**62 + 1, 7]


@settings(max_examples=60)
@given(
    arrays.arrays(np.float64, arrays.array_shapes(min_dims=2, max_dims=2, max_side=4)),
    st.sampled_from([(",", "."), (" ", "."), ("\t", ","), (";", ","), (" ", ",")]),
)
def test_what_savetxt_writes_comes_back_exactly(tmp_path_factory, values, marks):
    text = "\n".join(marks[0].join(f"{v:.18e}".replace(".", marks[1]) for v in r) for r in values)
    np.testing.assert_array_equal(read(tmp_path_factory.getbasetemp(), text), values.squeeze())
