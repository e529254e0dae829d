"""The real app in a real browser. The server is cold, and its home page is opened last."""

import html
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

import lab
from lab import report
from lab.ui.site import FILES, PAGES, SAVED_RUN
from tests.app import sequences
from tests.app.browser import (
    CUT_OFF,
    LAPTOP,
    PATIENCE,
    box,
    changes_picture,
    downloaded,
    launch,
    serve,
    settle,
    visit,
)
from tests.app.results import AWKWARD, comparison

pytestmark = pytest.mark.browser
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser(chromium):
    with launch(chromium) as browser:
        yield browser


@pytest.fixture(scope="module")
def app_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("app")


@pytest.fixture(scope="module")
def server(app_folder):
    with serve(LAB_APP_FOLDER=str(app_folder)) as server:
        yield server


@pytest.fixture(scope="module")
def window(browser):
    """Its tabs are separate sessions, but they share one cache of the app's scripts."""
    return browser.new_context()


@pytest.fixture
def open_page(window, server):
    pages = []

    def open_page(address):
        pages.append(visit(window, f"{server.url}/{address}"))
        return pages[-1]

    yield open_page
    server.hold.unlink(missing_ok=True)
    for page in pages:
        leave(page, server)


@pytest.fixture(scope="module")
def tour(window, server):
    """One tab for all pages, which the menu leads through. It opens on a deep link."""
    page = visit(window, f"{server.url}/{next(iter(PAGES.values())).address}")
    settle(page)
    yield page
    leave(page, server)


def leave(page, server):
    local = (server.url, "data:", "blob:")
    assert [url for url in page.requested if not url.startswith(local)] == []
    page.close()


def go(page, entry):
    page.get_by_role("button", name=entry.section).click()
    page.get_by_role("menuitem", name=entry.title, exact=True).click()
    page.wait_for_function("title => document.title == title", arg=entry.title)
    page.wait_for_selector("[data-test-script-state=notRunning]")


def choose(page, label, option, exact=False):
    page.get_by_role("combobox", name=label, exact=exact).fill(option)
    page.get_by_role("option", name=option).first.click()


@pytest.mark.parametrize("kind", PAGES)
def test_each_page_opens_on_an_answer_and_a_picture_and_gives_its_report(tour, kind):
    go(page := tour, PAGES[kind])
    assert urlsplit(page.url).path == f"/{PAGES[kind].address}"
    sign, answer = settle(page).split(maxsplit=1)
    assert sign in "✓?✗", answer
    picture = page.locator(".js-plotly-plot .draglayer").first.bounding_box()
    assert picture["y"] + min(picture["height"], 150) < LAPTOP["height"]
    assert page.evaluate(CUT_OFF) == []
    assert answer in html.unescape(downloaded(page, "Report").read_text(encoding="utf-8"))
    if kind in ("conv_bn_fold", "residual_block", "smooth_l1"):
        changes_picture(page, lambda: choose(page, "Inputs", "outliers"))
        assert page.url.endswith("?inputs=outliers")


def test_a_change_of_view_needs_no_worker(open_page, server):
    page = open_page("conv_bn_fold?mistake=bias_not_scaled")
    assert "Mismatch" in settle(page)
    workers = psutil.Process(server.pid).children()
    for worker in workers:
        worker.suspend()
    try:
        changes_picture(page, page.get_by_role("radio", name="Error").click)
        changes_picture(page, page.get_by_role("button", name="Jump to worst").click)
        page.get_by_role("tab", name="Gradients").click()
        expect(page.get_by_role("cell", name="grad(x)").first).to_be_visible()
    finally:
        for worker in workers:
            worker.resume()


def numbers(result):
    return [[tensor.metrics for tensor in outcome.tensors] for outcome in result.candidates]


def test_a_run_with_an_own_arithmetic_is_repeated_by_its_python_its_file_and_its_saved_run(
    open_page, server, tmp_path
):
    server.hold.touch()
    page = open_page("smooth_l1?variants=formula&candidates=torch-fp32&steps=0")
    page.get_by_text("Held").wait_for()
    page.get_by_role("button", name="Describe your own arithmetic").click()
    choose(page, "Accumulator", "bf16", exact=True)
    page.get_by_role("button", name="Use it").click()
    page.wait_for_url("**my-bf16**")
    page.reload()
    page.get_by_role("button", name="Describe your own arithmetic").click()
    expect(page.get_by_role("combobox", name="Accumulator", exact=True)).to_have_value("bf16")
    server.hold.unlink()
    settle(page)  # the end of the run leaves the dialog open
    page.get_by_role("button", name="Use it").click()
    expect(page.get_by_role("cell", name="evidence: user")).to_be_visible()
    answer = settle(page)
    page.get_by_role("tab", name="Reproduce").click()
    request = downloaded(page, "request.toml").rename(tmp_path / "request.toml")
    exec(page.locator("code", has_text="import lab").inner_text(), scope := {})
    page.get_by_role("button", name="Save as").click()
    run = downloaded(page, "Saved run").rename(tmp_path / "run.lab")
    _, own = lab.load(run).request["candidates"]
    assert (own["name"], own["accumulator"]) == ("my-bf16", "bf16")
    assert numbers(scope["result"]) == numbers(lab.run(request)) == numbers(lab.load(run))
    for path, link in {run: "Run again", request: "Run this request"}.items():
        go(page, SAVED_RUN)
        page.locator("input[type=file]").set_input_files(path)
        page.get_by_role("link", name=link).click()
        page.get_by_role("heading", name="Smooth L1").wait_for()
        assert settle(page) == answer


BLANK_FRAMES = """async () => {
    const curves = () => [...document.querySelectorAll('.scatterlayer .js-line')]
        .filter(line => line.checkVisibility({opacityProperty: true}))
        .map(line => line.getAttribute('d')).join();
    const seen = new Set();
    let blank = 0;
    while (seen.size < 3) {
        await new Promise(requestAnimationFrame);
        if (curves()) seen.add(curves());
        else if (seen.size) blank++;
    }
    return blank;
}"""


def test_a_long_run_grows_blocks_nobody_and_outlives_a_reload_a_visit_and_its_stop(
    open_page, browser, server
):
    page = open_page("training?model=one_conv&steps=100000&candidates=bf16")
    last_step = "Math.max(...document.querySelector('.js-plotly-plot')?._fullData?.[0].x ?? [0])"
    page.wait_for_function(f"{last_step} > 30")
    assert page.evaluate(BLANK_FRAMES) == 0
    before = page.evaluate(last_step)
    page.reload()
    assert page.wait_for_function(last_step).json_value() >= before
    with closing(visit(browser, f"{server.url}/smooth_l1?seed=7&steps=0")) as stranger:
        assert "Rounding" in settle(stranger)
        assert not stranger.get_by_text("Back to your run").count()
    go(page, PAGES["smooth_l1"])
    page.get_by_role("link", name="Back to your run: Training").click()
    page.get_by_text("of 100000 steps").first.wait_for()  # a growing result is drawn twice
    page.get_by_role("button", name="Stop").click()  # fails if there are two
    page.get_by_text("This is what it had kept").wait_for()
    answer = settle(page)
    assert page.wait_for_function(last_step).json_value() > before
    choose(page, "Example", "Default")
    page.wait_for_url("**/training")
    page.get_by_text("This is what it had kept").wait_for(state="detached")
    page.go_back()
    page.get_by_text("This is what it had kept").wait_for()
    assert settle(page) == answer
    page.get_by_role("button", name="Run again").click()
    page.get_by_role("button", name="Stop").wait_for()
    expect(page.get_by_role("tab").or_(page.get_by_role("button", name="Report"))).to_have_count(0)
    page.get_by_role("button", name="Stop").click()
    page.get_by_text("You stopped the run").wait_for()


def test_uploads_outlive_a_reload_are_replaced_whole_and_reach_no_other_browser(
    open_page, browser, tmp_path
):
    for name, factor in (("first", 1), ("second", 2), ("trusted", 1)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "y.npy", factor * np.arange(6.0))
    page = open_page("your_tensors")
    settle(page)
    for position, name, words in (
        (0, "first", "expected: give this file too"),
        (1, "trusted", "Rounding"),
        (0, "second", "Mismatch"),
    ):
        if name != "second":
            page.get_by_text("A whole folder").nth(position).click()
        page.locator("input[webkitdirectory]").nth(position).set_input_files(tmp_path / name)
        page.get_by_text(words).first.wait_for()
        answer = settle(page)
    assert "actual=second" in page.url
    page.reload()
    assert settle(page) == answer
    with closing(visit(browser, page.url)) as stranger:
        assert "Please upload 'second'" in settle(stranger)


def test_an_ops_page_judges_the_upload_once_each_tensor_has_its_role(open_page, tmp_path):
    x, label = np.random.default_rng(0).uniform(0, 1, (2, 3, 4)).astype(np.float32)
    np.savez(tmp_path / "dump.npz", pred=x, label=label, npu=(x - label) ** 2)  # twice too large
    page = open_page("smooth_l1?steps=0&reduction=none")
    assert "Rounding" in settle(page)
    tensor = page.get_by_role("combobox", name="Tensor")
    before = tensor.input_value()
    page.locator("input[type=file]").set_input_files(tmp_path / "dump.npz")
    page.get_by_text("does not know what to take npu for").wait_for()
    expect(page.get_by_role("cell", name="rounding")).to_have_count(0)
    choose(page, "npu", "loss")
    page.get_by_text("Mismatch: in your file").wait_for()
    page.get_by_text("label as target, npu as loss").wait_for()
    expect(tensor).to_have_value("✗ loss [3, 4]")
    assert before.startswith("loss [")
    page.get_by_role("tab", name="Values").click()
    page.get_by_role("cell", name=f"{(x - label)[2, 3] ** 2:.9g}").wait_for()


def test_a_laptop_shows_the_tolerance_and_a_phone_titles_that_do_not_overlap(open_page):
    page = open_page("conv_bn_fold?rtol=0.01&steps=0")
    page.set_viewport_size({"width": 1280, "height": 720})
    expect(page.get_by_role("columnheader", name="Tolerance").first).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("button", name=FILES)).to_be_in_viewport()
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function(
        """() => {
            const boxes = [...document.querySelectorAll('.annotation-text')]
                .map(title => title.getBoundingClientRect());
            return boxes.length == 4 && boxes.every((box, i) =>
                box.right < innerWidth && (!i || box.top > boxes[i - 1].bottom));
        }"""
    )
    assert page.evaluate(CUT_OFF) == []


def test_names_stay_text_in_the_app(open_page, tmp_path):
    name = " ".join(AWKWARD) + " www.example.com :red[x] a->b"
    comparison(label=name, name=name).save(tmp_path / "run.lab")
    page = open_page("open")
    page.locator("input[type=file]").set_input_files(tmp_path / "run.lab")
    assert name in settle(page)
    assert name in [
        text.replace("\u2060", "") for text in page.get_by_role("tab").all_inner_texts()
    ]
    page.get_by_role("tab", name="Causes").click()
    page.get_by_text(f"{name} is a note.").wait_for()
    assert not page.get_by_test_id("stMain").locator("img, a[href*=example]").count()


def test_sessions_at_once_each_get_the_answer_for_their_own_uploads(open_page, tmp_path):
    pages, answers = [open_page("your_tensors?actual=out.npy") for _ in range(3)], []
    for number, page in enumerate(pages):
        assert "upload 'out.npy'" in settle(page)
        paths = [tmp_path / str(number) / side / "out.npy" for side in ("actual", "expected")]
        for side, path in enumerate(paths):
            path.parent.mkdir(parents=True)
            np.save(path, np.arange(6.0) + side * (number + 1))
            box(page, ("Actual", "Expected")[side]).set_input_files(path)
        answers.append(lab.diff(*paths).summary())
    assert len(set(answers)) == len(pages)
    for page, answer in zip(pages, answers, strict=True):
        expect(page.locator(".lab-answer span")).to_have_text(answer)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return sequences.scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def watched_tab(browser):
    with closing(sequences.watched_tab(browser)) as page:
        yield page


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_random_clicks_during_a_run_lose_nothing_and_end_on_the_verdict_of_lab_run(
    watched_tab, server, scenes, seed
):
    sequences.play(watched_tab, server, scenes[seed % len(scenes)], seed, length=6)


def test_the_home_page_opens_an_upstream_scenario_in_one_click(open_page):
    page = open_page("")
    page.get_by_role("link", name="MindSpore's smooth L1 test").click()
    assert "Rounding" in settle(page)
    assert page.url.endswith("/smooth_l1?preset=upstream")
    expect(page.get_by_role("cell", name="pass").first).to_be_visible()


def test_a_report_draws_offline_asks_for_nothing_and_keeps_names_as_text(browser, tmp_path):
    path = tmp_path / "several.html"
    report.write([comparison(label=name, name=name) for name in AWKWARD], path)
    page = visit(browser, path.as_uri())
    page.wait_for_function(
        "() => [...document.querySelectorAll('figure')].every(f => f.querySelector('.main-svg'))"
    )
    assert [url for url in page.requested if not url.startswith("data:")] == [path.as_uri()]
    assert not page.locator("img, article a[href], article td b").count()
    assert not page.locator("[data-title*=Share]").count()
    for name, article in zip(AWKWARD, page.locator("article").all(), strict=True):
        assert name in article.locator(".lab-answer").inner_text()
        for part in (".annotation-text", ".legendtext", ".xtitle"):
            assert any(name in text for text in article.locator(part).all_text_contents())


def test_the_server_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


@pytest.mark.parametrize(
    ("host", "origin", "is_own"),
    [
        ("127.0.0.1:8501", None, True),
        ("localhost:8501", "http://localhost:8501", True),
        ("[::1]:8501", "http://[::1]:8501", True),
        ("other.invalid:8501", None, False),
        ("other.invalid:8501", "http://other.invalid:8501", False),
        ("localhost.other.invalid", None, False),
        ("localhost:8501", "http://other.invalid", False),
        ("localhost:8501", "http://localhost:8888", False),
        ("localhost:8501", "null", False),
        ("localhost:8501", "http://[", False),
    ],
)
def test_the_server_answers_only_to_its_own_names_and_pages(server, host, origin, is_own):
    """Only the headers name other hosts. A look-up would end the server: see `offline`."""
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    for path, more, status in (("/_stcore/stream", UPGRADE, 101), ("/", {}, 200)):
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("GET", path, headers=headers | more)
            assert connection.getresponse().status == (status if is_own else 403)


def test_a_check_file_runs_on_a_click_and_never_from_a_link(open_page, app_folder):
    sides = "candidate, reference, inputs = torch.sin, torch.cos, torch.rand(64)"
    ran = app_folder / "ran"
    (app_folder / "mine.py").write_text(f"import torch\nopen({str(ran)!r}, 'w').close()\n{sides}")
    page = open_page("your_model?file=mine.py")
    button = page.get_by_role("button", name="Run", exact=True)
    button.wait_for()
    assert not ran.exists()
    button.click()
    assert "Mismatch" in settle(page)
    ran.unlink()
    page.reload()
    assert "Mismatch" in settle(page)
    page.goto(f"{page.url}&dtype=fp32")
    button.wait_for()
    assert not ran.exists()


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="libraries cannot be listed")
def test_the_server_never_loads_torch(server, tour):
    assert not [
        each for each in psutil.Process(server.pid).memory_maps() if "libtorch" in each.path
    ]
