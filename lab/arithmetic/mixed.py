"""What a dispatch mode needs to follow a `Precision`: each op's arithmetic, and stored weights."""

from functools import cache

from torch import Tensor, UntypedStorage, nn

from lab.arithmetic.internals import version_of, without_dispatch, without_function_modes
from lab.arithmetic.precision import Precision
from lab.arithmetic.scopes import Calls, Timeline
from lab.errors import LabError
from lab.requests import Arithmetic


class Mixed:
    """An op belongs to the module that is being called, unless a replay has named its place."""

    def __init__(self, precision: Precision) -> None:
        self.precision, self.calls = precision, Calls()
        self.place: str | None = None
        self._of, self._timeline = cache(precision.of), Timeline(precision.of(""))
        self._owners: dict[UntypedStorage, tuple[str, Tensor]] = {}
        self._listed: nn.Module | None = None
        self._stored: dict[UntypedStorage, tuple[int, Tensor]] = {}

    def arithmetic(self) -> Arithmetic:
        """That of the op that is being dispatched."""
        if self.place is not None:
            return self._of(self.place)
        return self._timeline.label(self._of(self.calls.current))

    def stored(self, tensor: Tensor) -> Tensor:
        """A parameter, or any view of one, as its weight format decodes. Others are unchanged."""
        if not self.precision.weights:
            return tensor
        with without_dispatch(), without_function_modes():
            if (root := self.calls.root) is not self._listed and root is not None:
                self._list_weights(root)
            memory = tensor.untyped_storage()
            if memory not in self._owners:
                return tensor
            name, weight = self._owners[memory]
            if self._stored.get(memory, [None])[0] != version_of(weight):
                self._stored[memory] = version_of(weight), self._laid_out_as(name, weight)
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return self._stored[memory][1].as_strided(*geometry)

    def _list_weights(self, root: nn.Module) -> None:
        self._listed = root
        for module, layer in self.calls.names.items():
            for own, weight in module.named_parameters(recurse=False):
                name = f"{layer}.{own}".lstrip(".")
                if self.precision.format_of(name, weight):
                    # Each call loads an offloaded weight anew, into memory that is not listed.
                    hook = getattr(module, "_hf_hook", None)
                    if weight.is_meta or getattr(hook, "offload", False):
                        raise LabError(
                            f"weights: {name} is offloaded, and a format applies only to weights "
                            "that stay in memory. Load the model without offloading."
                        )
                    if weight.nbytes != weight.untyped_storage().nbytes():
                        raise LabError(
                            f"weights: {name} shares its memory with other tensors. Clone it."
                        )
                    self._owners.setdefault(weight.untyped_storage(), (name, weight))

    def _laid_out_as(self, name: str, weight: Tensor) -> Tensor:
        values = self.precision.stored(name, weight)
        if values.stride() == weight.stride():
            return values
        return values.new_empty_strided(weight.shape, weight.stride()).copy_(values)
