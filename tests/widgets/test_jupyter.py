"""A panel in a real JupyterLab, in Chromium."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest

from tests.app import browser

CELLS = [
    "import lab\nfrom lab.requests import ConvBnFold\n"
    'lab.interact(ConvBnFold(candidates=["torch-fp32"], variants=["folded"], steps=0))',
    'print("Now", _.result.verdict, _.request.mistake)',
]
KERNEL = "shell.currentWidget?.sessionContext?.session?.kernel"
OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
]


@contextmanager
def jupyter(folder):
    """The address and token of a server whose files and settings are all in the folder."""
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = os.environ | dict.fromkeys(homes, str(folder / ".home"))
    env["PYTHONPATH"] = str(browser.ROOT)
    settings = folder / ".home/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    quiet = {"fetchNews": "false", "checkForUpdates": False}
    (settings / "notification.jupyterlab-settings").write_text(json.dumps(quiet))
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS]
    with subprocess.Popen(command, cwd=folder, env=env) as server:
        try:
            while not any(folder.glob(".home/jpserver-*-open.html")):
                assert server.poll() is None, "the server did not start"
                time.sleep(0.05)
            facts = json.loads((folder / f".home/jpserver-{server.pid}.json").read_text())
            yield facts["url"], facts["token"]
        finally:
            server.terminate()


def run_cell(page, index):
    page.locator(".jp-InputArea-editor").nth(index).click()
    page.keyboard.press("Control+Enter")


@pytest.mark.browser
def test_a_panel_follows_its_form_and_is_saved_as_plain_outputs(chromium, tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "a.ipynb")
    with jupyter(tmp_path) as (url, token), browser.launch(chromium) as chrome:
        page = browser.visit(chrome, f"{url}doc/tree/a.ipynb?token={token}")
        page.set_viewport_size({"width": 1366, "height": 1600})
        page.wait_for_function(f"window.jupyterapp?.{KERNEL}?.status === 'idle'")
        run_cell(page, 0)
        page.wait_for_selector(".lab-answer:has-text('✓')")
        for label, option in {"Tensor": "grad(x)", "Measure": "ULPs"}.items():
            menu = page.get_by_label(label, exact=True)
            browser.changes_picture(page, lambda menu=menu, o=option: menu.select_option(label=o))

        page.get_by_role("tab", name="Shape").click()
        page.get_by_label("Height", exact=True).fill("-1")
        page.keyboard.press("Enter")
        page.wait_for_selector("[role=alert].lab-answer:has-text('height')")
        page.get_by_label("Height", exact=True).fill("4")
        page.get_by_role("tab", name="Main").click()
        page.get_by_label("Plant a mistake").select_option(label="bias_not_scaled")
        page.wait_for_selector(".lab-answer:has-text('✗')")
        run_cell(page, 1)
        page.wait_for_selector("text=Now mismatch bias_not_scaled")
        page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        assert not [each for each in page.requested if not each.startswith((url, "data:", "blob:"))]

    outputs = [each.data for each in nbformat.read(tmp_path / "a.ipynb", 4).cells[0].outputs]
    assert sum(each["text/plain"].startswith("Mismatch") for each in outputs) == 1
    assert sum("application/vnd.plotly.v1+json" in each for each in outputs) == 1
