"""A model's stored tensors. Large ones in a data file are mapped only while they are in use."""

import math
import os
from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from lab.errors import LabError, first_line
from lab.files import limits

Array = NDArray[Any]

_LARGE = 1024  # elements; runtimes need shapes and axes inside the model, to infer from them
_ONE_FILE = 2**31 - 1  # bytes, protobuf's limit


@dataclass(frozen=True)
class Stored:
    """A weight that is still on the disk."""

    proto: TensorProto
    folder: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.proto.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(self.proto.data_type))

    @property
    def file(self) -> Path:
        return self.folder / _location(self.proto).value

    def read(self) -> Array:
        """A read-only map, whose pages leave this process when it is dropped."""
        return np.asarray(_lazily(self.proto, self.folder).numpy())


class Weights(UserDict[str, Any]):
    """Arrays by name. `data` gives their shapes and dtypes without reading any."""

    def __getitem__(self, name: str) -> Array:
        weight: Array | Stored = self.data[name]
        return weight.read() if isinstance(weight, Stored) else weight

    @classmethod
    def of(cls, graph: onnx.GraphProto, folder: Path | None) -> "Weights":
        return cls(
            {
                w.name: Stored(w, folder)
                if folder and _is_external(w)
                else numpy_helper.to_array(w)
                for w in graph.initializer
            }
        )


def locate_data(model: ModelProto, path: Path | None, name: str, data: Path | None) -> Path | None:
    """Check the external tensors, read in the small ones, and give the folder that has the rest.

    Their locations are rewritten to the real files, since runtimes refuse symbolic links. `data`
    stands in for the model's one data file.
    """
    external = []
    for tensor in _tensors(model):
        if _is_external(tensor):
            external.append(tensor)
        else:
            limits.FILE_ELEMENTS.check(math.prod(tensor.dims), f"The weight {tensor.name!r}")
    if not external:
        return None
    if path is None:
        raise LabError(f"{name} keeps its weights in another file. Give its path instead.")
    locations = {_location(tensor).value for tensor in external}
    if data and len(locations) > 1:
        raise LabError(
            f"{name} has {len(locations):,} data files, and only one was given. Save it with "
            "`all_tensors_to_one_file=True`."
        )
    files = {place: data.resolve() if data else _data_file(path, place) for place in locations}
    folder = Path(os.path.commonpath([file.parent for file in files.values()]))
    lazy = {w.name for w in model.graph.initializer if math.prod(w.dims) > _LARGE}
    held = 0
    for tensor in external:
        place = _location(tensor).value
        _location(tensor).value = files[place].relative_to(folder).as_posix()
        try:
            stored = _lazily(tensor, folder)
            if files[place].stat().st_size < (stored.offset or 0) + stored.nbytes:
                raise ValueError(f"it ends before the weight {tensor.name!r} does")
            if tensor.name not in lazy:
                limits.UNPACKED_BYTES.check(held := held + stored.nbytes, name)
                _read_in(tensor, folder)
        except LabError:
            raise
        except (OSError, ValueError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else first_line(error)
            raise LabError(
                f"{name} keeps its weights in {place!r}, which cannot be read: {reason}. Keep the "
                "data file beside the model, or upload it too."
            ) from None
    return folder if any(map(_is_external, model.graph.initializer)) else None


def self_contained(model: ModelProto, folder: Path | None) -> ModelProto:
    """A copy with all its weights inside, as converters and downloads need."""
    copy = ModelProto()
    copy.CopyFrom(model)
    external = [weight for weight in copy.graph.initializer if _is_external(weight)]
    size = sum(_lazily(w, folder or Path()).nbytes for w in external)
    if size > _ONE_FILE:
        raise LabError(
            f"The model has {size / 1e9:.2g} GB of weights. The lab checks a model above 2 GB as "
            "it is, but cannot write a changed copy of it."
        )
    for weight in external:
        _read_in(weight, folder or Path())
    return copy


def densify(graph: onnx.GraphProto) -> None:
    """Write sparse initialisers and constants out, as runtimes do when they load them."""
    held = 0

    def dense(sparse: onnx.SparseTensorProto) -> TensorProto:
        nonlocal held
        name, size = sparse.values.name, math.prod(sparse.dims)
        limits.check_elements(size, f"The sparse weight {name!r}")
        values, indices = (numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
        limits.UNPACKED_BYTES.check(held := held + size * values.itemsize, "The model")
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.put(
            np.ravel_multi_index(indices.T, array.shape) if indices.ndim > 1 else indices, values
        )
        return numpy_helper.from_array(array, name)

    for each in graphs_in(graph):
        each.initializer.extend([dense(sparse) for sparse in each.sparse_initializer])
        del each.sparse_initializer[:]
        for attribute in (a for node in each.node for a in node.attribute):
            if attribute.name == "sparse_value":
                attribute.CopyFrom(
                    onnx.helper.make_attribute("value", dense(attribute.sparse_tensor))
                )


def graphs_in(graph: Any) -> Iterator[Any]:
    """A graph or function, and the bodies of its branches and loops at any depth."""
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute):
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graphs_in(body)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that a model holds, at any depth."""
    for graph in (each for root in (model.graph, *model.functions) for each in graphs_in(root)):
        attributes = [a for node in graph.node for a in node.attribute]
        attributes += getattr(graph, "attribute_proto", ())
        sparse = [*getattr(graph, "sparse_initializer", ())]
        yield from getattr(graph, "initializer", ())
        for attribute in attributes:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _location(tensor: TensorProto) -> onnx.StringStringEntryProto:
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    if len(entries) != 1:
        raise LabError(f"The weight {tensor.name!r} does not name its data file. Export it again.")
    entry: onnx.StringStringEntryProto = entries[0]
    return entry


def _data_file(path: Path, location: str) -> Path:
    """It lies in the model's folder, or beside the real model, as in the hub cache's `blobs`."""
    file, folder = (path.parent / location).resolve(), path.parent.resolve()
    is_named_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
    if not is_named_inside or not (
        file.is_relative_to(folder) or file.parent == path.resolve().parent
    ):
        raise LabError(
            f"{path.name} keeps weights in {location!r}, outside its own folder, which the lab "
            "does not read. Save the model with its data beside it."
        )
    return file


def _lazily(tensor: TensorProto, folder: Path) -> Any:
    import onnx_ir  # it loads sympy, which takes longer than many a check

    return onnx_ir.serde.deserialize_tensor(tensor, folder)


def _read_in(tensor: TensorProto, folder: Path) -> None:
    tensor.raw_data = _lazily(tensor, folder).tobytes()
    tensor.ClearField("data_location")
    del tensor.external_data[:]
