"""What programs and saved files of the release rely on. The files here are never rewritten."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import lab
from lab.files.requests import read_request
from lab.results import saved
from tests.release.surface import surface

HERE = Path(__file__).parent
RUNS = sorted(HERE.glob("runs/*.lab"))


def test_every_released_name_argument_flag_and_address_is_still_there():
    assert set((HERE / "released.txt").read_text().splitlines()) - set(surface()) == set()


def document(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("run.json"))


def stored_values(path):
    """Each value in a saved run, by its place, read without the lab."""

    def walk(place, value):
        if isinstance(value, dict) and "$array" in value:
            yield place, arrays[value["$array"]].tobytes()
        elif isinstance(value, dict) and "$bytes" in value:
            yield place, archive.read(value["$bytes"])
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk((*place, key), item)
        else:
            yield place, value

    with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
        return set(walk((), document(path)["result"]))


def test_there_are_runs_of_each_released_version():
    assert {document(path)["version"] for path in RUNS} == set(range(1, saved.VERSION))


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_a_released_run_opens_whole_and_reports(path, tmp_path):
    result = lab.load(path)
    saved.save(result, tmp_path / "again.lab")
    assert stored_values(path) <= stored_values(tmp_path / "again.lab")
    assert f"{result.answer.partition(':')[0]}: " in result.to_markdown()
    assert result.to_csv().count("\n") > 1
    assert "<html" in result.to_html()


@pytest.mark.parametrize("path", sorted(HERE.glob("runs/*.json")), ids=lambda path: path.stem)
def test_a_released_request_runs_to_its_verdict_and_exhibits(path):
    before, after = lab.load(path.with_suffix(".lab")), lab.run(read_request(path))
    assert after.verdict == before.verdict
    assert [cause.name for cause in after.causes[:1]] == [c.name for c in before.causes[:1]]
    assert {exhibit.name for exhibit in before.exhibits} <= {e.name for e in after.exhibits}
