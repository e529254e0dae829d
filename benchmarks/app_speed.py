"""First paint against an empty Streamlit app, and what a change of view costs."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import show
from tests.app.browser import ROOT, changes_picture, launch, serve, settle, visit

EMPTY_APP = 'import streamlit as st\n\nst.title("Empty")\n'
ROUNDS = 5


def first_paint(browser, script, address):
    """Seconds to the title on a fresh server: from the command, and from opening the address."""
    start = time.perf_counter()
    with serve(script) as server:
        opened = time.perf_counter()
        page = visit(browser, f"{server.url}/{address}")
        page.wait_for_function("document.querySelector('h1')")
        painted = time.perf_counter()
        page.close()
    return painted - start, painted - opened


def measure_first_paint(browser):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / ".streamlit", Path(folder, ".streamlit"))
        empty = Path(folder, "empty.py")
        empty.write_text(EMPTY_APP)
        cases = {
            "empty app": (empty, ""),
            "home": (ROOT / "app.py", ""),
            "conv_bn_fold": (ROOT / "app.py", "conv_bn_fold"),
        }
        # The cases take turns, so that a busy moment does not fall on one of them.
        rounds = [{n: first_paint(browser, *c) for n, c in cases.items()} for _ in range(ROUNDS)]
    for which, since in enumerate(("from the command", "from opening the address")):
        best = {name: min(times[name][which] for times in rounds) for name in cases}
        floor = best.pop("empty app")
        show(f"First paint of an empty app, {since}", floor, unit="s")
        for name, seconds in best.items():
            show(f"  {name}, against that", seconds / floor, at_most=1.5, unit="x")


def measure_changes(browser):
    with serve() as server:
        page = visit(browser, f"{server.url}/conv_bn_fold")
        settle(page)
        (worker,) = psutil.Process(server.pid).children()
        time.sleep(1)  # torch's threads spin for a moment after their last work
        before = sum(worker.cpu_times()[:2])
        views = [
            timed_change(page, page.get_by_role("radio", name=measure).click)
            for measure in ("Error", "Relative", "ULPs", "Budgets") * 2
        ]
        busy = sum(worker.cpu_times()[:2]) - before
        page.get_by_text("Data", exact=True).click()
        step_seed = page.get_by_role("spinbutton", name="Seed")
        runs = [timed_change(page, lambda: step_seed.press("ArrowUp")) for _ in range(ROUNDS)]
    show("Change of view, click to picture", statistics.median(views), unit="s")
    show(f"  the worker's CPU time over {len(views)} of them", busy, at_most=0, unit="s")
    show("Change of seed, click to picture", statistics.median(runs), unit="s")


def timed_change(page, action):
    start = time.perf_counter()
    changes_picture(page, action)
    seconds = time.perf_counter() - start
    settle(page)
    return seconds


if __name__ == "__main__":
    with launch(shutil.which("chromium")) as browser:
        measure_first_paint(browser)
        measure_changes(browser)
