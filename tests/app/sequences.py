"""Random sequences of clicks while a slow run goes on, beside a model of what the page must show.

Uploads, changes and Stop follow one another with no pause. A reload and Back first wait for the
address, since a browser drops an upload that is under way when it leaves a page. So does
a step back to a state that was not yet seen to be left, which the screen could not tell from a lag.
"""

import random
import time
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import expect

import lab
from lab.jobs.uploads import Upload, Uploads
from tests.app.browser import PATIENCE, box, visit

ERROR = "an error"
_WEIGHTS = {"upload": 5, "change": 3, "stop": 2, "reload": 1, "back": 2, "finish": 1}
_WATCH = """new MutationObserver(() => {
    const shown = document.querySelector('[data-testid=stException]');
    if (shown) sessionStorage.exception = shown.innerText;
}).observe(document, {childList: true, subtree: true})"""
_STILL = """addEventListener('DOMContentLoaded', () => document.head.insertAdjacentHTML('beforeend',
    '<style>* { animation-duration: 0s !important; transition: none !important }</style>'))"""
_SCREEN = """title => ({
    exception: sessionStorage.exception ?? null,
    setting: document.querySelector(`input[aria-label="${title}"]`)?.value,
    files: [...document.querySelectorAll('[class*=st-key-held] p:has(strong)')]
        .map(line => line.textContent.replaceAll('\\u2060', '').replace('description', '').trim()),
    answer: !document.querySelector('[data-test-script-state=notRunning]') ? null
        : document.querySelector('.stProgress, [data-testid=stAlertContentWarning]') ? null
        : document.querySelector('[data-testid=stAlertContentError]') ? 'an error'
        : document.querySelector('.lab-answer span')?.textContent,
})"""


class Scene(NamedTuple):
    """A page, what each of its boxes may be given, and one of its settings."""

    kind: str
    address: str
    boxes: dict[str, list[tuple[Path, ...]]]  # by field. Its title is that, capitalised.
    setting: str
    title: str
    group: str
    values: tuple[str, ...]  # the first is the default


def write_model(folder, factor):
    """Whatever the factor, the .onnx has the same bytes and the data file the same name."""
    weight = factor * np.random.default_rng(0).standard_normal((8, 16)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"], "product")],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 8])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 16])],
        [numpy_helper.from_array(weight, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    folder.mkdir()
    apart = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    onnx.save(model, folder / "m.onnx", **apart)
    return folder / "m.onnx", folder / "m.onnx.data"


def scenes(folder):
    """Files of one name and other contents, so that only the verdict tells which was used."""

    def tensor(name, factor):
        (folder / name).mkdir()
        values = np.linspace(1, 2, 32, dtype=np.float32).reshape(4, 8)
        np.save(folder / name / "x.npy", values**factor)
        return (folder / name / "x.npy",)

    tensors = [tensor(f"tensor{n}", factor) for n, factor in enumerate((1, 1.01, 1.5))]
    models = [write_model(folder / f"model{n}", factor) for n, factor in enumerate((1, 1.25))]
    compared = {"actual": tensors, "expected": tensors[:2]}
    checked = {"model": [*models, models[0][:1]], "reference": models[:1], "inputs": tensors[::2]}
    rtol = "rtol", "Relative tolerance", "Verdict", ("", "0.1", "0.001")
    return [
        Scene("diff", "your_tensors", compared, *rtol),
        Scene("export", "export", checked, "seed", "Seed", "Data", ("0", "1", "2")),
    ]


def watched_tab(browser):
    """A tab that remembers any exception, even one that shows for a moment, across reloads too.

    Drawing would take most of the time, so it has few pixels and no animations.
    """
    page = visit(browser.new_context(device_scale_factor=0.25), "about:blank")
    page.add_init_script(_WATCH)
    page.add_init_script(_STILL)
    return page


def play(page, server, scene, seed, length):
    """One sequence in a `watched_tab`, by a new visitor. It gives the steps taken."""
    player, chance = _Player(page, server, scene), random.Random(seed)
    steps = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=length)
    try:
        for step in ["upload", *steps, "finish"]:
            player.steps.append(step)
            getattr(player, step)(chance)
    finally:
        server.hold.unlink(missing_ok=True)
    return player.steps


class _Player:
    def __init__(self, page, server, scene):
        self.page, self.hold, self.scene = page, server.hold, scene
        self.held, self.value, self.steps = {}, scene.values[0], []
        self.unseen = [self._state()]  # the states since the screen was last seen to agree
        each = product(*([None, *offers] for offers in scene.boxes.values()))
        states = [{f: p for f, p in zip(scene.boxes, state, strict=True) if p} for state in each]
        self.states = {_id_of(tuple(state.items())): state for state in states}
        self.hold.touch()
        page.context.clear_cookies()
        page.goto(f"{server.url}/{scene.address}")
        page.context.new_cdp_session(page).send("Page.resetNavigationHistory")
        self.first_entry = page.evaluate("navigation.currentEntry.key")

    def upload(self, chance):
        offers = [(field, paths) for field, each in self.scene.boxes.items() for paths in each]
        field, paths = chance.choice([offer for offer in offers if offer not in self.held.items()])
        self._move_to(self.held | {field: paths}, self.value)
        chooser = box(self.page, field.capitalize())
        # A click on the box empties it too. Chromium reports no choice of the same file twice.
        chooser.evaluate("input => { input.value = null; }")
        chooser.set_input_files(self.held[field])

    def change(self, chance):
        others = [value for value in self.scene.values if value != self.value]
        self._move_to(self.held, chance.choice(others))
        group = self.page.locator("summary", has_text=self.scene.group)
        entry = self.page.get_by_label(self.scene.title, exact=True)
        # While a script runs, a widget that it has moved is also still in its old place.
        expect(group).to_have_count(1, timeout=PATIENCE)
        if not group.first.evaluate("summary => summary.parentElement.open"):
            group.first.dispatch_event("click")
        expect(entry).to_have_count(1, timeout=PATIENCE)
        entry.first.fill(self.value)
        entry.first.press("Enter")

    def stop(self, chance):
        self._click_if_there("Stop")

    def reload(self, chance):
        self._await()
        self.page.reload()
        self._await()

    def back(self, chance):
        self._await()
        if self.page.evaluate("navigation.currentEntry.key") != self.first_entry:
            self.page.go_back()
            self.value, uploads = self._address()
            self.held = dict(self.states[uploads])
            self._await()

    def finish(self, chance):
        self._await()
        self.hold.unlink()
        paths = tuple((field, files[0]) for field, files in self.held.items())
        # A model that was given alone has its data beside it here, but not on the server.
        lacks_data = self.scene.kind == "export" and len(self.held.get("model", ())) == 1
        setting = ((self.scene.setting, self.value),) if self.value else ()
        self._await(answer=ERROR if lacks_data else _answer(self.scene.kind, paths + setting))
        self.hold.touch()

    def _state(self):
        return self.held, self.value

    def _move_to(self, held, value):
        if (held, value) in self.unseen:
            self._await()
        self.held, self.value = held, value
        self.unseen.append(self._state())

    def _await(self, **more):
        """The address and the screen must come to show every upload and the last change."""
        held = [self.held[field] for field in self.scene.boxes if field in self.held]
        expected = {
            "exception": None,
            "address": (self.value, _id_of(tuple(self.held.items()))),
            "setting": self.value,
            "files": [" with ".join(path.name for path in paths) for paths in held],
            **more,
        }
        deadline = time.monotonic() + PATIENCE / 1000
        while True:
            screen = self.page.evaluate(_SCREEN, self.scene.title) | {"address": self._address()}
            if (shown := {name: screen.get(name) for name in expected}) == expected:
                self.unseen = [self._state()]
                return
            is_hopeless = screen["exception"] or time.monotonic() > deadline
            assert not is_hopeless, f"after {self.steps}, {shown} is not {expected}"
            if more and self.page.get_by_text("You stopped the run").count():
                self._click_if_there("Run again")
            self.page.wait_for_timeout(200)

    def _address(self):
        query = dict(parse_qsl(urlsplit(self.page.url).query))
        return query.get(self.scene.setting, self.scene.values[0]), query.get("uploads")

    def _click_if_there(self, name):
        with suppress(BrowserTimeout):
            self.page.get_by_role("button", name=name).dispatch_event("click", timeout=1500)


@cache
def _id_of(held):
    boxes = {}
    for field, paths in held:
        boxes[field] = Upload(paths[0].name, Upload.of_model(_sent(paths), None).files)
    return Uploads(boxes).id if boxes else None


def _sent(paths):
    return [(path.name, path.read_bytes()) for path in paths]


@cache
def _answer(kind, fields):
    try:
        return lab.run({"kind": kind, **{name: str(value) for name, value in fields}}).answer
    except lab.LabError:
        return ERROR
