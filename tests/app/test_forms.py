import pytest
from streamlit.testing.v1 import AppTest

from lab.files.requests import parse_request
from lab.report import reproduce
from lab.requests import Arithmetic, ConvBnFold, Request, SmoothL1, Training
from lab.requests.fields import fields_of, to_texts, to_values
from lab.ui.site import PAGES

pytestmark = pytest.mark.usefixtures("no_workers")

KINDS = [Request.kinds[kind] for kind in PAGES]
REQUESTS = {
    f"{cls.kind} {name}": cls(**fields)
    for cls in KINDS
    for name, fields in [("default", {}), *((n, p.fields) for n, p in cls.presets.items())]
} | {
    "own arithmetic": SmoothL1(candidates=("bf16", Arithmetic(base="h100-e4m3", name="a, [b]"))),
    "none against a default": Training(learning_rate=None),
    "switched on": Training(quantiser={"bits": 4}),
    "scalar": SmoothL1(shape=(), beta=1e-7),
    "nested": ConvBnFold(variants="two_conv", quantiser={"bits": 4}, kernel_width=1),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_survives_its_address_its_file_and_its_python(name, monkeypatch):
    request = REQUESTS[name]
    cls, plain = type(request), request.to_dict()
    assert cls(**to_values(cls, to_texts(request))) == request
    assert parse_request(reproduce.as_file(plain).encode()) == request
    monkeypatch.setattr("lab.run", Request.from_dict)
    program, scope = reproduce.as_python(plain).partition("print(")[0], {}
    exec(program, scope)
    assert scope["result"] == request


@pytest.mark.parametrize("cls", KINDS)
def test_every_field_has_help(cls):
    assert [path for path, field in fields_of(cls).items() if not field.help] == []


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"kind": "your_model"}, 0),
        ({"kind": "your_model", "preset": "smollm2"}, 1),
        ({"kind": "your_model", "file": "a.py", "solution": "b.py"}, 2),
        ({"kind": "export", "preset": "int8_resnet"}, 1),
        ({"kind": "conv_bn_fold", "preset": "resnet18"}, 1),
        ({"kind": "sweep", "base": {"kind": "residual_block", "preset": "resnet18"}}, 1),
        ({"kind": "sweep", "base": {"kind": "export"}, "axes": {"net": ["resnet18"]}}, 1),
        ({"kind": "sweep", "base": {"kind": "your_model"}, "axes": {"file": ["a.py", None]}}, 1),
    ],
)
def test_a_request_tells_of_each_download_and_each_file_that_it_would_run(fields, count):
    assert len(Request.from_dict(fields).effects) == count


def form_alone():
    import streamlit as st

    from lab import ui
    from lab.requests import ConvBnFold

    st.session_state.request = None
    with ui.plain_errors():
        st.session_state.request = ui.form(ConvBnFold)


def opened(**query):
    app = AppTest.from_function(form_alone, default_timeout=60)
    app.query_params.update(query)
    assert not app.run().exception
    return app


def labelled(widgets, label):
    (found,) = (widget for widget in widgets if widget.label == label)
    return found


def test_the_address_fills_the_form_and_the_form_writes_the_address():
    app = opened(stride="2", epsilon="1e-7", candidates="bf16,h100-bf16", utm_source="mail")
    expected = ConvBnFold(stride=2, epsilon=1e-7, candidates=("bf16", "h100-bf16"))
    assert app.session_state.request == expected
    assert labelled(app.text_input, "Epsilon").value == "1e-7"
    labelled(app.number_input, "Stride").set_value(1)
    labelled(app.checkbox, "Training mode").check().run()
    assert app.session_state.request == expected.replace(stride=1, training=True)
    assert set(app.query_params) == {"epsilon", "candidates", "training"}


def test_a_change_to_a_preset_keeps_the_rest_of_it():
    app = opened(preset="hidden_epsilon")
    labelled(app.number_input, "Seed").set_value(3).run()
    assert app.session_state.request == ConvBnFold(
        **ConvBnFold.presets["hidden_epsilon"].fields, seed=3
    )
    labelled(app.selectbox, "Example").set_value("").run()
    assert app.session_state.request == ConvBnFold()


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"stride": "0"}, "stride: should be greater"),
        ({"stride": "two"}, "stride: should be a valid integer"),
        ({"stride": "9" * 30}, "stride: should be less"),
        ({"stride": ""}, "stride:"),
        ({"epsilon": "NaN"}, "epsilon:"),
        ({"padding": "![](x)"}, r"!\[\](x)"),
        ({"training": "perhaps"}, "training:"),
        ({"candidates": "bf61"}, "Did you mean"),
        ({"candidates": '[{"storage": 1}, null, []]'}, "candidates"),
        ({"quantiser.bits": "1"}, "quantiser.bits:"),
        ({"groups": "3"}, "groups:"),
        ({"strid": "2"}, "Did you mean 'stride'"),
        ({"preset": "upsteam"}, "Did you mean 'upstream'"),
        ({"file": "weights.npz"}, "only files that you upload"),
    ],
)
def test_a_bad_address_gets_a_sentence_and_runs_nothing(query, words):
    app = opened(**query)
    assert words in app.error[0].value
    assert app.session_state.request is None
    labelled(app.selectbox, "Example").set_value("").run()
    assert app.session_state.request == ConvBnFold()


def test_a_field_is_shown_only_where_it_applies():
    assert "Pad" not in [widget.label for widget in opened().number_input]
    assert labelled(opened(padding="explicit").number_input, "Pad").value == 1


def test_an_arithmetic_is_offered_with_its_evidence():
    options = labelled(opened().multiselect, "Candidates").options
    assert {"torch-fp32", "h100-bf16 · hardware", "xpu-int16 · documented"} <= set(options)
