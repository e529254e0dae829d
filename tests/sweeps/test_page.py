import pytest
import streamlit as st
from streamlit.testing.v1 import AppTest

from lab.jobs.sweep_cells import Store
from lab.requests import Sweep
from lab.ui.forms import address_of
from lab.ui.session import visitors


def shown(page):
    assert not page.exception
    return " ".join(each.proto.body for each in page.get("html"))


@pytest.fixture
def page(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    st.cache_resource.clear()  # a worker that is already warm has another cache
    yield AppTest.from_file(pytestconfig.rootpath / "pages" / "sweep.py", default_timeout=120)
    for worker in visitors().scheduler.workers:
        worker.close()


def test_an_axis_can_be_edited_and_a_cell_opened(page):
    page.query_params.update(address_of(Sweep(base={"kind": "diff"}, axes={"atol": [5.0]})))
    assert "its one cell is within rounding" in shown(page.run())
    (values,) = [box for box in page.text_input if box.label == "Values of atol"]
    assert "of 2 cells, 1 mismatched" in shown(values.set_value("5, 0.1").run())
    assert "confined to the borders" in shown(page.main.selectbox[0].set_value(1).run())
    for path in Store().folder.glob("*.lab"):  # as when the cache is full
        path.unlink()
    assert "confined to the borders" in shown(page.run())
    page.text_input(values.key).set_value("0.1, 5").run()
    assert page.main.selectbox[0].value is None


@pytest.mark.parametrize("place", ["base", "axes"])
def test_the_address_cannot_name_a_file(page, place):
    base = {"kind": "smooth_l1", "file": "a.npz"} if place == "base" else {"kind": "smooth_l1"}
    axes = {"file": ["a.npz"]} if place == "axes" else {}
    page.query_params.update(address_of(Sweep(base=base, axes=axes)))
    assert "not one of your uploads" in page.run().error[0].value
