"""The product's own ops against results from real frameworks.

LAB_RECORDINGS names another folder of recordings to use instead.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.recorded.recording import Recording

FOLDER = Path(os.environ.get("LAB_RECORDINGS") or Path(__file__).with_name("recordings"))
NAMES = sorted({path.stem for path in FOLDER.glob("*") if path.suffix in (".json", ".npz")})

pytestmark = pytest.mark.recordings


@pytest.mark.parametrize("name", NAMES or [None])
def test_recording_is_reproduced(name):
    assert name, f"{FOLDER} holds no recordings"
    recording = Recording(FOLDER / f"{name}.json")
    checker = f"tests.recorded.{recording.kind}"
    assert find_spec(checker), f"nothing checks recordings of kind {recording.kind!r}"
    import_module(checker).check(recording)
