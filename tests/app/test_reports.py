import csv
import html
import io
import json

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from markdown_it import MarkdownIt

from lab import LabError, report
from lab.report.tables import candidate_table
from lab.report.text import markdown_literal, number
from lab.results import Result
from tests.app.results import AWKWARD, comparison, judged, outcome


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1e-7, "1e-7"),
        (-1.234e-10, "-1.23e-10"),
        (1e10, "1e10"),
        (1234.5, "1234"),
        (0.99999, "0.99999"),
        (0.0, "0"),
        (12345, "12,345"),
        (float("nan"), "NaN"),
    ],
)
def test_numbers_are_short(value, text):
    assert number(value) == text


def test_a_report_gives_the_answer_first_and_the_request_last(tmp_path):
    result = comparison().model_copy(update={"request": {"kind": "smooth_l1", "beta": 2.0}})
    text = result.to_html(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == text
    order = [result.answer, "<figure", ">Configuration<", ">Environment<", "beta = 2.0"]
    assert sorted(order, key=text.index) == order


def test_a_report_of_many_large_tensors_stays_under_8_mb():
    expected = np.random.default_rng(0).normal(size=(600, 600))
    tensor = judged("y", expected * 1.001, expected)
    tensors = [tensor.model_copy(update={"name": f"y{i}"}) for i in range(20)]
    result = Result.of("Large", [outcome(label, tensors) for label in "abcd"])
    assert len(result.to_html().encode()) < 8e6


@pytest.mark.parametrize(
    "name", [*AWKWARD, "a|b", "# h", "1. x", "- x", "`x`", "a_b_ _c_", "~~x~~", "&amp;", "\\*"]
)
def test_markdown_shows_names_as_text(name):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    alone = parser.render(markdown_literal(name)).replace("\u2060", "")
    assert alone == f"<p>{html.escape(name, quote=False)}</p>\n"
    whole = parser.render(comparison(label=name).to_markdown()).replace("\u2060", "")
    assert f"<td>{html.escape(name, quote=False)}</td>" in whole


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@x", " =1", "\t=1"])
def test_csv_holds_no_formula_and_keeps_numbers_whole(name):
    result = comparison(label=name)
    row = list(csv.DictReader(io.StringIO(result.to_csv())))[2]
    assert row["Candidate"] == f"'{name}"
    assert float(row["RMS error"]) == result.candidate(name)["y"].metrics.rms_error


def test_several_results_go_into_one_file_of_each_kind(tmp_path):
    bare = Result(title="Bare", verdict="rounding", answer="Rounding: all is well.")
    for suffix in (".json", ".csv", ".MD"):
        report.write([comparison(), bare], tmp_path / f"r{suffix}")
    plain = json.loads((tmp_path / "r.json").read_bytes(), parse_constant=pytest.fail)
    assert [each["verdict"] for each in plain] == ["mismatch", "rounding"]
    rows = csv.DictReader(io.StringIO((tmp_path / "r.csv").read_bytes().decode()))
    assert [row["Title"] for row in rows] == ["A comparison"] * 4 + ["Bare"]
    assert (tmp_path / "r.MD").read_bytes().startswith(b"## 2 results: 1 mismatch, 1 rounding")


def test_a_report_that_cannot_be_written_says_why(tmp_path):
    with pytest.raises(LabError, match=r"must end in \.html"):
        report.write(comparison(), tmp_path / "report.pdf")
    with pytest.raises(LabError, match="at least one"):
        report.write([], tmp_path / "report.html")
    with pytest.raises(LabError, match="Cannot write"):
        comparison().to_html(tmp_path / "missing" / "report.html")


def test_a_result_displays_its_sentence_table_and_figure_without_a_script():
    result = comparison()
    shell = InteractiveShell.instance()
    try:
        with capture_output() as captured:
            shell.display_formatter.format(result)
    finally:
        InteractiveShell.clear_instance()
    summary, *rest = (output.data for output in captured.outputs)
    assert result.answer in summary["text/html"]
    assert "<table" in summary["text/html"]
    assert "<script" not in summary["text/html"]
    figure, heatmap = (data[kind] for data in rest for kind in data if "plotly" in kind)
    assert figure["data"] == json.loads(result.figure("loss").to_json())["data"]
    assert heatmap["data"] == json.loads(result.heatmap().to_json())["data"]


def test_reports_put_the_gravest_first_and_the_tolerance_beside_the_verdict():
    result = comparison()
    sound = result.candidates[0]
    tested = [tensor.model_copy(update={"outside_tolerance": 0}) for tensor in sound.tensors]
    fine = Result.of("Fine", [sound.model_copy(update={"tensors": tuple(tested)})])
    for text in (report.render([fine, result], suffix) for suffix in (".md", ".html")):
        assert text.index("A comparison") < text.index("Fine")
    assert result.to_markdown().index("| faulty") < result.to_markdown().index("| sound")
    assert "| Candidate | Verdict | Tolerance |" in fine.to_markdown()


def test_a_row_gives_the_errors_of_the_tensor_that_decided_its_verdict():
    ones = np.ones((4, 4))
    wrong = outcome("wrong", [judged("y", ones, ones), judged("grad(x)", 3 * ones, ones)])
    table = candidate_table(Result.of("", [wrong]))
    row = dict(zip(table.columns, table.rows[0], strict=True))
    assert (row["Errors of"], row["Max error"]) == ("grad(x)", 2)
