"""Each format is written by its own library and read by ours."""

import tracemalloc
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

import lab
from lab import LabError
from lab.files import Hints, folders, layout, read_tensors

VALUES = np.array([[0.5, -1.5, 3.0], [0.0, 0.25, -6.0]])
TORCH_TYPES = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def only(path, **hints):
    (tensor,) = read_tensors(path, Hints(**hints)).values()
    return tensor


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["<f2", ">f4", ">f8", ">i2", "?", np.longdouble, ml_dtypes.bfloat16, "float8_e5m2"]
)
def test_numpy_files_keep_their_values_and_type(tmp_path, dtype, order):
    array = np.array(VALUES.astype(dtype), order=order)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", **{"layer/x": array})
    for found in (only(tmp_path / "a.npy"), read_tensors(tmp_path / "a.npz")["layer/x"]):
        assert found.dtype.name == array.dtype.name
        assert found.astype(float).tolist() == array.astype(float).tolist()


def test_a_large_folder_stays_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_MAP_FOLDERS_FROM", 1 << 20)
    values = np.arange(1 << 18, dtype=np.float32)
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "b.npz", x=values)
    torch.save({"x": torch.tensor(values)}, tmp_path / "c.pt")
    save_file({"x": torch.tensor(values)}, tmp_path / "d.safetensors")
    tracemalloc.start()
    found = read_tensors(tmp_path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < values.nbytes / 2
    assert [bool(lab.diff(each, values, rtol=0)) for each in found.values()] == [True] * 4


def test_an_fp8_type_that_numpy_did_not_record_must_be_given(tmp_path):
    np.save(path := tmp_path / "a.npy", VALUES.astype(ml_dtypes.float8_e4m3fn))
    with pytest.raises(LabError, match="Give its dtype"):
        only(path)
    assert only(path, dtype="e4m3").astype(float).tolist() == VALUES.tolist()


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", ["a.safetensors", "A.PT", "a.pth", "pytorch_model.bin"])
def test_torch_files_keep_every_type_with_scalars_and_empty_tensors(
    tmp_path, monkeypatch, name, mapped
):
    monkeypatch.setattr(layout, "_MAP_FROM", 0 if mapped else 10**9)
    tensors = {str(dtype): torch.tensor(VALUES).to(dtype) for dtype in TORCH_TYPES}
    tensors |= {"scalar": torch.tensor(2.0).bfloat16(), "empty": torch.zeros(0, 3).bfloat16()}
    (save_file if "safe" in name else torch.save)(tensors, tmp_path / name)
    found = read_tensors(tmp_path / name)
    assert found.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert (f"torch.{found[key].dtype.name}", found[key].shape) == (
            str(tensor.dtype),
            tensor.shape,
        )
        assert found[key].astype(float).tolist() == tensor.double().tolist()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_nested_checkpoint_gets_dotted_names_and_loses_its_plain_values(tmp_path, zipped):
    weight = torch.nn.Parameter(torch.tensor(VALUES).T)
    state = {"model": OrderedDict(w=weight), "moments": [weight[0], {7: weight.to_sparse()}]}
    state |= {"epoch": 3, "name": "x", "betas": (0.9, 0.99)}
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    found = read_tensors(tmp_path / "a.pt")
    assert list(found) == ["model.w", "moments.0", "moments.1.7"]
    assert found["model.w"].tolist() == found["moments.1.7"].tolist() == VALUES.T.tolist()


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_may_hold_all_that_training_leaves_in_one(tmp_path):
    values = torch.tensor(VALUES).float()
    tagged = values.clone()
    tagged.note = "an attribute"
    same = {
        "tagged": tagged,
        "quantised": torch.quantize_per_tensor(values, 0.25, 3, torch.qint8),
        "per_channel": torch.quantize_per_channel(
            values, torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8
        ),
        "rows": values.to_sparse_csr(),
        "view": torch.cat([values, values])[2:],
    }
    plain = [b"bytes", {1}, 1j, Counter("aa"), values.shape, values.device, values.dtype]
    more = {"plain": plain, "net": torch.nn.BatchNorm1d(2).state_dict()}
    torch.save(same | more | {"wide": values.abs().to(torch.uint16)}, tmp_path / "a.pt")
    found = read_tensors(tmp_path / "a.pt")
    assert [name for name in same if found[name].tolist() != VALUES.tolist()] == []
    assert found["net.running_var"].tolist() == [1, 1]
    assert found["wide"].tolist() == [[0, 1, 3], [0, 0, 6]]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_onnx_tensors(tmp_path, dtype):
    onnx.save_tensor(onnx.numpy_helper.from_array(VALUES.astype(dtype), "y"), tmp_path / "a.pb")
    assert only(tmp_path / "a.pb").astype(float).tolist() == VALUES.tolist()


def test_raw_bytes_need_a_dtype_and_a_shape_that_fits(tmp_path):
    path = tmp_path / "a.BIN"
    path.write_bytes(VALUES.astype(ml_dtypes.bfloat16).view("u2").astype(">u2").tobytes())
    assert only(path, dtype=">bf16", shape=(-1, 3)).astype(float).tolist() == VALUES.tolist()
    with pytest.raises(LabError, match="Give its dtype and shape"):
        only(path)
    with pytest.raises(LabError, match=r"12 bytes, but fp32 of shape \(2, 3\) takes 24"):
        only(path, dtype="fp32", shape=(2, 3))


def test_a_folder_names_tensors_by_their_files_and_joins_shards(tmp_path):
    (tmp_path / "sub").mkdir()
    np.save(tmp_path / "sub" / "x.npy", VALUES)
    np.savez(tmp_path / "pack.npz", y=VALUES)
    save_file({"w": torch.ones(1)}, tmp_path / "model-00001-of-00001.safetensors")
    for clutter in ("README.txt", "config.json", "._x.npy"):
        (tmp_path / clutter).write_text("not a tensor")
    assert sorted(read_tensors(tmp_path)) == ["pack/y", "sub/x", "w"]
    np.savetxt(tmp_path / "sub" / "x.csv", VALUES)
    assert sorted(read_tensors(tmp_path)) == ["pack/y", "sub/x", "sub/x.csv", "w"]


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([1j]), "complex"),
        (np.array(["a"]), "not numbers"),
        (np.zeros(1, "f4,f4"), "records"),
    ],
)
def test_what_is_no_real_number_is_refused(tmp_path, array, words):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(LabError, match=words):
        only(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("a.npy", None, "no such file"), ("a.pt", b"", "empty"), ("a.xlsx", b"PK", "names no format")],
)
def test_a_missing_empty_or_foreign_file_is_named(tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(LabError, match=f"{name}: .*{words}"):
        read_tensors(tmp_path / name)
