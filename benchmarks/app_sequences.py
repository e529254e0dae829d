"""Random sequences of upload, replace, change, stop, reload and back, while a slow run goes on.

A sequence passes if no exception shows, no upload or change is lost, and each verdict on the
screen is that of `lab.run` on the files and settings on the screen.

    python -m benchmarks.app_sequences [--seeds 0:500] [--length 8]
"""

import argparse
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from playwright.sync_api import Error as BrowserError

import lab
from tests.app.browser import launch, serve, settle
from tests.app.sequences import play, scenes, watched_tab


def seeds(text):
    return range(*map(int, text.split(":")))


def cpu_seconds():
    """Of this process and all under it, those that have ended too."""
    total, root = 0.0, psutil.Process()
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:500", help="from:to, without the last")
    parser.add_argument("--length", type=int, default=8, help="random steps in each")
    options = parser.parse_args()
    steps, failed = Counter(), []
    with (
        TemporaryDirectory() as folder,
        launch(shutil.which("chromium")) as browser,
        serve(FORGET_RESULTS="1") as server,
    ):
        pages, page = scenes(Path(folder)), watched_tab(browser)
        page.goto(f"{server.url}/export")
        settle(page)  # the workers are then warm
        for scene in pages:  # and so is this process
            lab.run({"kind": scene.kind, **{f: str(o[0][0]) for f, o in scene.boxes.items()}})
        start, spent = time.monotonic(), cpu_seconds()
        for seed in options.seeds:
            try:
                steps.update(play(page, server, pages[seed % len(pages)], seed, options.length))
                print(f"seed {seed} passed", flush=True)
            except (AssertionError, BrowserError) as error:
                failed.append(seed)
                print(f"seed {seed} FAILED: {error}", flush=True)
                page.context.close()
                page = watched_tab(browser)
        count = len(options.seeds)
        wall, cpu = (time.monotonic() - start) / count, (cpu_seconds() - spent) / count
    print(f"Each took {wall:.1f} s, and {cpu:.1f} s of CPU.")
    print(f"{count - len(failed)} of {count} sequences passed: {dict(steps)}")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
