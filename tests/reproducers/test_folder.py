from pathlib import Path

import pytest

import lab
from lab.reproducers.folder import placed, write

FIRST = {"reproduce.py": b"first\n", "reproduce.npz": b"1", "culprit.onnx": b"1"}
SECOND = {"reproduce.py": b"second\n", "reproduce.pt": b"2"}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def append(path):
    path.write_bytes(path.read_bytes() + b"print(1)\n")


CHANGES = {
    "an edited script": lambda f: (f / "reproduce.py").write_bytes(
        (f / "reproduce.py").read_bytes().replace(b"first", b"fixed")
    ),
    "a line below the seal": lambda f: append(f / "reproduce.py"),
    "a mended model": lambda f: append(f / "culprit.onnx"),
    "the user's own file under a reproducer's name": lambda f: (f / "reproduce.pt").touch(),
    "a link": lambda f: (f / "reproduce.pt").symlink_to("nowhere"),
    "a read-only file": lambda f: (f / "culprit.onnx").chmod(0o444),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_the_user_put_or_edited_there_stays(tmp_path, change):
    write(FIRST, tmp_path)
    change(tmp_path)
    before = contents(tmp_path)
    for name in (tmp_path, tmp_path / "missing" / ".."):
        with pytest.raises(lab.LabError, match="is there already"):
            write(SECOND, name)
    assert contents(tmp_path) == before


def test_an_untouched_reproducer_goes_whole(tmp_path):
    write(FIRST, tmp_path)
    write(SECOND, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(SECOND)


@pytest.mark.parametrize(("is_there", "renames"), [(False, 0), *((True, n) for n in range(5))])
def test_a_failure_at_any_step_leaves_all_as_it_was(tmp_path, monkeypatch, is_there, renames):
    if is_there:
        write(FIRST, tmp_path / "bug")
    before, rename, calls = contents(tmp_path), Path.rename, []

    def failing(source, target):
        calls.append(source)
        if len(calls) == renames + 1:
            raise OSError(28, "No space left on device")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(lab.LabError, match="No space"):
        write(SECOND, tmp_path / "bug")
    assert contents(tmp_path) == before


def test_code_that_only_the_root_leads_to_is_known_to_be_out_of_reach(tmp_path):
    files, is_found = placed({"culprit.py": b"_FOLDERS = ['/srv/alice/kernels']\n"}, tmp_path)
    assert (files["culprit.py"], is_found) == (b"_FOLDERS = ['kernels']\n", False)
