"""Files that users give for tensors and that hold none that can be read, with the way forward."""

from pathlib import Path

_LFS = b"version https://git-lfs.github.com/spec/"
_SAVE = "and save its arrays with numpy.savez(path, **arrays)."
_CURES = {
    (".h5", ".hdf5", ".keras"): f"Open it with h5py or Keras, {_SAVE}",
    (".parquet", ".feather", ".arrow"): f"Open it with pandas, {_SAVE}",
    (".mat",): f"Open it with scipy.io.loadmat, {_SAVE}",
    (".pkl", ".pickle", ".joblib"): f"A pickle can run code. Load it only if you trust it, {_SAVE}",
    (".xls", ".xlsx", ".ods"): "Save the sheet as CSV.",
    (".onnx",): "Compare two models with `numerics-lab onnx MODEL --reference OTHER`.",
    (".zip", ".gz", ".tgz", ".7z", ".zst"): "Unpack it, and give what it holds.",
}

LFS_CURE = "It is a Git LFS pointer, which stands in for the real file. Run `git lfs pull`."


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS)) == _LFS


def cure_for(path: Path) -> str:
    """What to do with a file whose suffix has no reader. It is empty if the suffix is unknown."""
    return next((cure for kind, cure in _CURES.items() if path.suffix.lower() in kind), "")
