import subprocess
import sys

import pytest

import lab
from lab import LabError
from lab.files import atomic_write

WRITER = """
import os, resource, signal, sys
from lab.files import atomic_file
with atomic_file(sys.argv[1]) as file:
    if sys.argv[2] == "full disk":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    file.write(bytes(100_000))
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("mishap", ["kill", "full disk"])
def test_a_mishap_leaves_the_earlier_file_whole(tmp_path, pytestconfig, mishap):
    (path := tmp_path / "run.lab").write_bytes(b"earlier")
    command = [sys.executable, "-c", WRITER, path, mishap]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert path.read_bytes() == b"earlier"
    if mishap == "kill":
        assert ended.returncode == -9
    else:
        assert "LabError: Cannot write" in ended.stderr
        assert list(tmp_path.iterdir()) == [path]


def test_a_link_and_a_mode_survive_a_write(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    atomic_write(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_read_only_file_stays(tmp_path):
    (path := tmp_path / "golden").write_bytes(b"earlier")
    path.chmod(0o444)
    with pytest.raises(LabError, match="read-only"):
        atomic_write(path, b"new")
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize("name", ["", "missing/a"])
def test_a_place_that_cannot_be_written_is_named(tmp_path, name):
    with pytest.raises(LabError, match="Cannot write"):
        atomic_write(tmp_path / name, b"")


def test_a_report_replaces_no_file_that_was_compared_with_python_objects(tmp_path, monkeypatch):
    (golden := tmp_path / "golden.csv").write_text("1.5,2.5\n")
    result = lab.diff([1.5, 2.5], golden)
    monkeypatch.chdir(tmp_path)
    for name in ("golden.csv", "missing/../golden.csv"):
        with pytest.raises(lab.LabError, match="Cannot write"):
            result.to_csv(name)
    assert golden.read_text() == "1.5,2.5\n"
    golden.write_text("Another file, which was never read.")
    assert result.to_csv(golden) == golden.read_bytes().decode("utf-8-sig")
