"""`lab.interact` and the picker, driven through their widgets with no kernel."""

import sys
import threading

import pytest

import lab
from lab.report import notebook
from lab.report.pickers import HeatmapPicker
from lab.requests import ConvBnFold, Request, SmoothL1, Training
from lab.widgets import panel as panels
from lab.widgets.form import Form

FIGURE = "application/vnd.plotly.v1+json"
SMALL = ConvBnFold(
    candidates=["torch-fp32"], variants=["folded"], height=4, width=4, in_channels=2, steps=0
)
KINDS = [cls for cls in Request.kinds.values() if cls.__module__.startswith("lab.")]


@pytest.mark.parametrize("cls", KINDS, ids=lambda cls: cls.kind)
def test_the_form_of_any_request_gives_back_each_example(cls):
    form = Form(cls(), lambda: None)
    assert form.read() == cls()
    for name, preset in cls.presets.items():
        form.examples.value = name
        assert form.read() == cls(**preset.fields)


def test_a_field_is_shown_only_where_it_applies():
    form = Form(SMALL, lambda: None)
    assert not form.is_shown("layer")
    form["inputs"].value = "resnet18"
    form.read()
    assert form.is_shown("layer")


def test_the_result_follows_the_form():
    panel = lab.interact(SMALL)
    assert (panel.request, panel.result.verdict) == (SMALL, "rounding")
    panel.heatmaps.menus["Tensor"].value = "grad(x)"

    panel.form["stride"].value = "2"
    panel.form["mistake"].value = "bias_not_scaled"
    wanted = SMALL.replace(stride=2, mistake="bias_not_scaled")
    assert (panel.request, panel.result.request) == (wanted, wanted.to_dict())
    assert panel.result.verdict == "mismatch"
    assert panel.summary.content["text/plain"] == lab.run(wanted).answer
    assert panel.heatmaps.caption.content["text/plain"].startswith("grad(x)")


def test_a_bad_value_is_a_message_and_leaves_no_old_result():
    panel = lab.interact(SmoothL1(candidates=["torch-fp32"], steps=0))
    panel.form["beta"].value = "<b>x</b>"
    with pytest.raises(lab.LabError, match="beta"):
        _ = panel.result
    assert "&lt;b&gt;x" in panel.summary.content["text/html"]
    assert FIGURE not in panel.heatmaps.figure.content

    panel.form["beta"].value = "0.5"
    assert panel.result.request["beta"] == 0.5
    assert FIGURE in panel.heatmaps.figure.content


def test_the_loss_curve_grows_and_the_run_can_be_stopped(monkeypatch):
    monkeypatch.setattr(panels, "_BETWEEN_PARTIALS", 0)
    monkeypatch.setattr("lab.training.experiment._SECONDS_BETWEEN_PARTIALS", 0)
    panel = lab.interact(Training(model="dense", candidates=["fp32"], steps=1))
    figures, grown = [], threading.Event()

    def record(content):
        figures.append(content.get(FIGURE))
        if len(figures) == 2:
            grown.set()

    monkeypatch.setattr(panel.exhibits.figure, "set", record)
    panel.form["steps"].value = "5000"
    assert grown.wait(60)
    panel.button.click()
    with pytest.raises(lab.LabError, match="stopped"):
        _ = panel.result
    first, second = (len(figure["data"][-1]["y"]["bdata"]) for figure in figures[:2])
    assert first < second


def test_the_picker_draws_the_chosen_tensor_candidate_and_measure():
    result = lab.run(SMALL.replace(candidates=["torch-fp32", "torch-bf16"]))
    picker, last = HeatmapPicker(result), result.candidates[-1]
    for title, value in {"Tensor": "grad(x)", "Candidate": last.label, "Measure": "ulps"}.items():
        picker.menus[title].value = value
    alone = result.model_copy(update={"candidates": (last,)})
    assert picker.figure.content == notebook.drawn(alone.heatmap("grad(x)", "ulps"))


def test_without_ipywidgets_the_output_is_static(monkeypatch):
    published = []
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setattr(notebook, "kernel", object)
    monkeypatch.setattr("IPython.display.publish_display_data", published.append)
    panel = lab.interact(SMALL)
    assert (panel.request, panel.result.verdict) == (SMALL, "rounding")
    assert {kind for output in published for kind in output} == {"text/plain", "text/html", FIGURE}
