"""Uploads and a tab's place, without a browser or a worker."""

from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import pytest
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from streamlit.runtime.forward_msg_queue import ForwardMsgQueue
from streamlit.testing.v1 import AppTest

import lab
from lab.frontends.onnx.loading.reading import read_graph
from lab.jobs.uploads import Upload, Uploads
from lab.jobs.visitors import Tab, Visitor
from lab.requests import Diff, Request, Sweep
from lab.ui import address_of
from lab.ui.site import PAGES
from tests.app.sequences import write_model

pytestmark = pytest.mark.usefixtures("no_workers")

MODEL_FIELDS = [
    (kind, field)
    for kind in PAGES
    for field in Request.kinds[kind].file_fields()
    if Request.kinds[kind].hint(field, "suffixes") == [".onnx"] and field == "model"
]


def form_alone(kind):
    import streamlit as st

    from lab import ui
    from lab.requests import Request
    from lab.ui import session
    from lab.ui.sweep import sweep_form

    st.session_state.request = None
    with ui.plain_errors():
        st.session_state.request = sweep_form() if kind == "sweep" else ui.form(Request.kinds[kind])
    st.session_state.uploads = session.place().uploads


def opened(kind, query=()):
    app = AppTest.from_function(form_alone, args=(kind,), default_timeout=60)
    app.query_params.update(query)
    assert not app.run().exception
    return app


@pytest.fixture
def upload():
    """Gives the page's request, if it has one now, and enters the folder that it would run in."""

    def upload(app, title, *paths):
        (box,) = (box for box in app.file_uploader if box.label == title)
        files = [(path.name, path.read_bytes(), "application/octet-stream") for path in paths]
        assert not box.set_value(files if box.accept_multiple_files else files[0]).run().exception
        stack.enter_context(chdir(stack.enter_context(app.session_state.uploads.laid_out())))
        return app.session_state.request

    with ExitStack() as stack:
        yield upload


@pytest.fixture
def namesakes(tmp_path):
    for side, values in (("device", [1.0, 5.0]), ("trusted", [1.0, 2.0])):
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "out.npy", values)
    return tmp_path / "device/out.npy", tmp_path / "trusted/out.npy"


@pytest.mark.parametrize("names", [("out.npy", "out.npy"), ("a/out.npy", "b/out.npy")])
def test_a_file_is_never_taken_for_its_namesake_in_another_box(upload, namesakes, names):
    app = opened("diff", address_of(Diff(actual=names[0], expected=names[1])))
    assert upload(app, "Actual", namesakes[0]) is None
    assert lab.run(upload(app, "Expected", namesakes[1])).verdict == "mismatch"


@pytest.mark.parametrize(("kind", "field"), MODEL_FIELDS)
def test_on_every_page_a_data_file_comes_and_goes_with_its_model(upload, tmp_path, kind, field):
    old, new = write_model(tmp_path / "old", 1), write_model(tmp_path / "new", 2)
    assert old[0].read_bytes() == new[0].read_bytes()
    app, title = opened(kind), Request.kinds[kind].model_fields[field].title

    def weight(*paths):
        request = upload(app, title, *paths)
        data = getattr(request, f"{field}_data", None)
        return read_graph(getattr(request, field), data).weights["w"].copy()

    assert upload(app, title, old[1]) is None
    first = weight(old[0])
    with pytest.raises(lab.LabError, match=r"m\.onnx\.data"):
        weight(new[0])
    assert np.array_equal(weight(new[1]), 2 * first)
    assert np.array_equal(weight(*old), first)


def test_a_model_never_reads_the_data_of_the_reference(upload, tmp_path):
    model, data = write_model(tmp_path / "net", 1)
    app = opened("export")
    upload(app, "Reference", model.rename(model.with_name("other.onnx")), data)
    request = upload(app, "Model", model.with_name("other.onnx").rename(model))
    with pytest.raises(lab.LabError, match=r"m\.onnx\.data"):
        read_graph(request.model, request.model_data)


def test_a_sweep_has_a_box_for_each_file_that_it_names(upload, namesakes):
    base = {"kind": "diff", "actual": "out.npy", "expected": "out.npy"}
    app = opened("sweep", address_of(Sweep(base=base, axes={"actual": ["a.npy", "b.npy"]})))
    assert upload(app, "Actual, 1", namesakes[0]) is None
    assert upload(app, "Actual, 2", namesakes[1]) is None
    sweep = upload(app, "Expected", namesakes[1])
    assert sweep.with_files(lambda name: str(Path(name).resolve(strict=True)))
    assert [lab.run(sweep.cell(n)).verdict for n in (0, 1)] == ["mismatch", "rounding"]


def test_uploads_are_known_by_their_content_and_their_box():
    def named(box, content):
        return Uploads({box: Upload.of([("out.npy", content)])}).id

    assert named("actual", b"1") == named("actual", b"1")
    assert len({named("actual", b"1"), named("actual", b"2"), named("expected", b"1")}) == 3


def test_a_new_script_does_not_drop_the_answer_that_an_upload_waits_for():
    queue, answer = ForwardMsgQueue(), ForwardMsg(file_urls_response={"response_id": "upload"})
    queue.enqueue(answer)
    queue.clear(retain_lifecycle_msgs=True)
    assert queue.flush() == [answer]


def test_no_name_leads_out_of_the_folder():
    names = ["../a", "/b", "c/../../d", "~e", "f\\..\\g"]
    uploads = Uploads({"box": Upload.of([(name, b"") for name in names])})
    with uploads.laid_out() as folder:
        assert sum(path.is_file() for path in Path(folder).rglob("*")) == len(names)


def test_a_lagging_address_undoes_nothing_but_the_back_button_does():
    tab = Tab(Visitor(scheduler=None))
    tab.arrive("page", {})
    tab.go_to({"file": "a"}, {"file": Upload.of([("a", b"old")])})
    old = tab.place
    tab.go_to({"file": "a"}, {"file": Upload.of([("a", b"new")])})
    new = tab.place
    for lagging in ({}, old.query):
        tab.arrive("page", lagging)
        assert tab.place == new
    tab.arrive("other", {})
    tab.arrive("page", {})
    assert tab.place == new
    tab.arrive("page", old.query, is_history=True)
    assert tab.place == old
