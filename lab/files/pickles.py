"""A rehearsal of `torch.load` that makes no tensors, to learn what the real one would cost.

Torch's weights-only loader runs no foreign code, but it calls what it trusts with any arguments:
a few bytes can ask for a set of a billion elements, or for a copy of a zero-stride tensor.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from operator import index
from pathlib import Path
from typing import IO, Any

from lab.errors import LabError
from lab.files import layout, limits

CURE = "Save tensors alone, as with torch.save(model.state_dict(), path)."

_STEPS_PER_ENTRY = 64  # a tensor takes about 50
_CONSTANT = re.compile(r"torch(\.cuda|\.storage|\.nn\.parameter)?\.\w+")


class _Sealed:
    def __setstate__(self, state: object) -> None:
        raise ValueError("it changes a tensor or a function in place")


@dataclass(frozen=True)
class _StandIn(_Sealed):
    """A dtype, storage or tensor. It can be neither called nor walked."""

    itemsize: int = 1
    count: int = 0


@dataclass(frozen=True)
class _Function(_Sealed):
    call: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)


class Rehearsal:
    """Reads the pickles of one checkpoint, whose storages can hold `room` bytes in all."""

    def __init__(self, path: Path, room: int) -> None:
        self.path, self.room = path, room
        self.steps = self.unpacked = 0
        self.storages: dict[str, _StandIn] = {}

    def load(self, file: IO[bytes]) -> Any:
        """The next pickle, with stand-ins for all that is torch's."""
        find, storage = cache(self._find), self._storage

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return find(f"{module}.{name}".replace("__builtin__", "builtins"))

            def persistent_load(self, identity: Any) -> _StandIn:
                return storage(*identity[1:5])

        return Unpickler(io.BytesIO(self._scanned(file)), encoding="utf-8").load()

    def _scanned(self, file: IO[bytes]) -> bytes:
        start = file.tell()
        for op, argument, _ in pickletools.genops(file):
            self._step(1)
            if op.proto > 2:
                raise LabError("Its pickle protocol is not torch's default. Save it with that.")
            if op.name.endswith("PUT") and int(argument or 0) > self.steps:
                raise ValueError("its memo has gaps")  # which the unpickler would allocate
        length = file.tell() - start
        file.seek(start)
        return file.read(length)

    def _find(self, name: str) -> Any:
        import torch

        class Mapping(dict[Any, Any]):
            __setstate__ = staticmethod(partial(self._call, dict))

        makers: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": Mapping,
            "collections.Counter": Mapping,
            "builtins.set": set,
            "builtins.complex": complex,
            "_codecs.encode": _latin_text,
            "torch.Size": tuple,
            "torch.device": _nothing,
            "torch.serialization._get_layout": _nothing,
            "torch._tensor._rebuild_from_type_v2": lambda make, _, given, state: make(*given),
            "torch._utils._rebuild_meta_tensor_no_storage": _nothing,
            "torch._utils._rebuild_parameter": _same,
            "torch._utils._rebuild_parameter_with_state": _same,
            "torch._utils._rebuild_tensor": self._view,
            "torch._utils._rebuild_tensor_v2": self._view,
            "torch._utils._rebuild_tensor_v3": self._typed_view,
            "torch._utils._rebuild_qtensor": self._quantised,
            "torch._utils._rebuild_sparse_tensor": lambda kind, parts: self._widened(parts),
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": self._converted,
        }
        if name in makers:
            return _Function(partial(self._call, makers[name]))
        if not _CONSTANT.fullmatch(name):
            raise LabError(
                f"It holds a pickled {name:.80}, and loading that could run code. {CURE}"
            )
        bare = name.rpartition(".")[2]
        is_typed = bare.endswith("Storage") and bare != "UntypedStorage"
        dtype = torch.serialization.StorageType(bare).dtype if is_typed else vars(torch).get(bare)
        return _StandIn(dtype.itemsize if isinstance(dtype, torch.dtype) else 1)

    def _call(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """A call may copy all that it is given, each part as often as it is referred to."""
        pending: list[Any] = [arguments]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                self._step(len(value) // 64)
            elif isinstance(value, dict | list | tuple | set):
                self._step(len(value))
                pending += value.items() if isinstance(value, dict) else value
        return make(*arguments)

    def _storage(self, kind: _StandIn, key: str, device: str, count: int) -> _StandIn:
        if key not in self.storages:
            self.room -= index(count) * kind.itemsize
            if count < 0 or self.room < 0:
                raise ValueError("it holds less data than it promises")
            self.storages[key] = _StandIn(kind.itemsize, count)
        return self.storages[key]

    def _view(self, storage: _StandIn, offset: int, shape: Any, strides: Any, *_: Any) -> _StandIn:
        count = layout.check_shape(shape, "A tensor")
        reach = sum((size - 1) * index(step) for size, step in zip(shape, strides, strict=True))
        if count and offset + reach >= storage.count:  # torch would enlarge the storage
            raise ValueError("a tensor reaches past its data")
        return self._spend(storage.itemsize, count)

    def _typed_view(self, storage: _StandIn, *arguments: Any) -> _StandIn:
        itemsize = arguments[5].itemsize
        count = storage.count * storage.itemsize // itemsize
        return self._view(_StandIn(itemsize, count), *arguments)

    def _quantised(self, storage: _StandIn, *arguments: Any) -> _StandIn:
        """It is compared as float32."""
        self._widened(arguments[3])  # its scales and zero points
        return self._view(_StandIn(4, storage.count), *arguments)

    def _widened(self, parts: tuple[Any, ...]) -> _StandIn:
        """Torch may copy each part of a sparse tensor, or of a quantiser, into 64 bits."""
        return self._spend(8, sum(part.count for part in parts if isinstance(part, _StandIn)))

    def _converted(self, tensor: _StandIn, dtype: _StandIn, *_: Any) -> _StandIn:
        return self._spend(dtype.itemsize, tensor.count)

    def _spend(self, itemsize: int, count: int) -> _StandIn:
        self.unpacked += itemsize * count
        layout.check_unpacked(self.unpacked, self.path)
        return _StandIn(itemsize, count)

    def _step(self, steps: int) -> None:
        before, self.steps = self.steps, self.steps + steps
        if before >> 12 != self.steps >> 12:  # looking the limit up is slower than a step
            limits.TENSORS.check(self.steps // _STEPS_PER_ENTRY, "Its pickle")


def _latin_text(text: str, encoding: str) -> str:
    """How a pickle spells bytes. Other codecs, such as hex, double the size at each call."""
    if encoding != "latin1":
        raise ValueError("it calls a codec")
    return text


def _nothing(*_: Any) -> None:
    return None


def _same(tensor: _StandIn, *_: Any) -> _StandIn:
    return tensor
