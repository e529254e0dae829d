"""A server and a browser, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
LAPTOP = {"width": 1280, "height": 768}
PATIENCE = 120_000  # milliseconds; a cold worker may have to compile its kernels
PICTURE = "[...document.querySelectorAll('.hm image')].map(i => i.getAttribute('href')).join()"
CUT_OFF = """() => {  // the tables that scroll sideways, and the texts under a chart's tool bar
    const all = (within, selector) => [...within.querySelectorAll(selector)];
    const tables = all(document, '.lab-scroll').filter(t => t.scrollWidth > t.clientWidth + 1);
    const texts = all(document, '.js-plotly-plot').flatMap(chart => {
        const bar = chart.querySelector('.modebar').getBoundingClientRect();
        return all(chart, '.legendtext, .annotation-text').filter(text => {
            const box = text.getBoundingClientRect();
            return box.top < bar.bottom - 1 && box.right > bar.left && box.left < bar.right;
        });
    });
    return [...tables.map(table => table.querySelector('table')), ...texts]
        .map(part => part.ariaLabel ?? part.textContent);
}"""
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-gpu",  # emulating one takes more CPU than the app
]


class Server(NamedTuple):
    url: str
    pid: int
    hold: Path | None = None  # while this file exists, no run gets past its start


@contextmanager
def launch(chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def serve(script=ROOT / "app.py", options=(), **variables):
    """A fresh server. The script's own configuration decides its address."""
    command = [sys.executable, "-m", "tests.app.offline", "run", str(script), *options]
    command += ["--server.headless=true", "--server.port"]
    with TemporaryDirectory() as folder:
        variables |= {"PYTHONPATH": str(ROOT), "HOLD_RUNS": str(hold := Path(folder, "hold"))}
        with listening(command, env=os.environ | variables) as server:
            yield server._replace(hold=hold)


@contextmanager
def listening(command, **options):
    """Runs a command with a free port as its last argument, and waits for it to answer there."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, str(port)], stdout=subprocess.DEVNULL, **options) as process:
        try:
            while not _answers(port):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.02)
            yield Server(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.kill()


def visit(browser, url):
    """A page in a session of its own. `page.requested` lists all that it asks for."""
    page = browser.new_page()
    page.set_viewport_size(LAPTOP)
    page.set_default_timeout(PATIENCE)
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.goto(url)
    return page


def settle(page):
    """Wait for the answer, and for the script to end. Gives the answer."""
    page.wait_for_selector(".lab-answer, [data-testid=stAlertContentError]")
    page.wait_for_selector("[data-test-script-state=notRunning]")
    assert not page.locator("[data-testid=stException]").count()
    return page.locator(".lab-answer, [data-testid=stAlertContentError]").first.inner_text()


def box(page, title):
    """The file input of the upload box with this title."""
    return page.locator(f'[data-testid=stFileUploaderDropzone][aria-label="{title}"] input')


def changes_picture(page, action):
    """Act, and wait until the heatmaps differ from what they were."""
    before = page.wait_for_function(PICTURE).json_value()
    action()
    page.wait_for_function(f"before => ({PICTURE} || before) !== before", arg=before)


def downloaded(page, label):
    """Where the file that a button gives was put."""
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    return download.value.path()


def _answers(port):
    """The port opens before the app is imported, so connecting proves too little."""
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/_stcore/health")
        return connection.getresponse().status == 200
    return False
