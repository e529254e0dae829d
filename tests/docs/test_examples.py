"""The manual's Python examples run, page by page, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import lab
from lab.engine.causes.mistakes import table
from lab.ops import op
from lab.requests import Request

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_of_a_page_run(page, download, tmp_path, monkeypatch):
    if page.name == "README.md":
        download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    monkeypatch.chdir(tmp_path)
    # An example may register an op, which other tests must not meet.
    monkeypatch.setattr(Request, "kinds", dict(Request.kinds))
    monkeypatch.setattr(op, "OPS", dict(op.OPS))
    monkeypatch.setattr(table, "MISTAKES", dict(table.MISTAKES))
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_of_a_page_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_call_that_the_manual_shows_needs_only_import_lab():
    text = " ".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"\blab\.(\w+)[\w.]*\(", text))
    assert "report" in names
    for name in names:
        lab.__getattr__(name)  # which an earlier import of the module would bypass
