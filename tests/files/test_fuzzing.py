import pytest

from tests.files.fuzzing import NAMES, fuzz, use, write_samples


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    write_samples(folder := tmp_path_factory.mktemp("samples"))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_is_read_or_refused_in_plain_words(samples, name):
    assert use(samples / name)
    assert fuzz(samples / name, rounds=200, seed=0) < 200
