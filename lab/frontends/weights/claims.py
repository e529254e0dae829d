"""What one setting of a quantisation config claims of one layer, in terms that loaders share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lab.frontends.weights import names
from lab.frontends.weights.packed import Config
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Packing, Stored

MISSING = object()
UNREADABLE = (TypeError, AttributeError, ValueError, ArithmeticError, re.error)
# The layers that every loader builds as linear ones, under the names that they are saved with.
_PLAINLY_LINEAR = re.compile(
    r"(.*\.(self_attn|mlp)\.)?(q|k|v|o|qkv|gate|up|down|gate_up)_proj|(.*\.)?lm_head"
)


class Claim(NamedTuple):
    """One setting, as it applies to one layer."""

    key: str
    value: Any
    holds: bool | None  # None if the lab cannot tell
    fact: str  # what the layer has instead, or else why the lab cannot tell

    def doubted(self, reason: str, *, is_certain: bool = False) -> "Claim":
        """A contradiction that some loader may get past is left open."""
        is_settled = self.holds is not False or is_certain
        return self if is_settled else self._replace(holds=None, fact=reason)


@dataclass(frozen=True)
class Layer:
    """A linear layer of a checkpoint, under one config."""

    tensor: Stored
    config: Config
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        return names.layer(self.tensor.name).rstrip(".")

    @property
    def is_head(self) -> bool:
        return self.name.rpartition(".")[2] == "lm_head"

    @property
    def spellings(self) -> list[str]:
        """transformers saves a multimodal model's layers under other prefixes than it loads."""
        if not {"text_config", "vision_config"} & self.checkpoint.config.keys():
            return [self.name]
        inner = re.sub(r"^(model\.|language_model\.)+", "", self.name)
        prefixes = "", "model.", "model.language_model.", "language_model.model."
        return [self.name, *(prefix + inner for prefix in prefixes)]

    def matches(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.spellings)

    def setting(self, config: Config, key: str, default: Any) -> Any:
        """transformers' default counts only for a folder that names one of its classes."""
        return config.get(key, default if self.checkpoint.classes else MISSING)


Claims = Iterator[Claim]


def unknown_reading(value: Any) -> str:
    return f"the lab does not know how a loader reads {value!r:.40}"


def storage_of(tensor: Stored) -> str:
    return f"is stored as {tensor.packing.family}" if tensor.packing else "is not quantised"


def choice_claim(layer: Layer, key: str, is_chosen: bool) -> Claim:
    """The claim of the setting that decides whether a loader looks for codes in a layer."""
    has_codes = layer.tensor.packing is not None
    wanted = "codes" if is_chosen else "floats"
    fact = f"{storage_of(layer.tensor)}, where a loader will look for {wanted}"
    claim = Claim(key, layer.config.get(key, MISSING), is_chosen == has_codes, fact)
    reason = f"the lab cannot tell whether a loader will look for codes in {layer.name}"
    return claim.doubted(reason, is_certain=bool(_PLAINLY_LINEAR.fullmatch(layer.name)))


def bits_claim(layer: Layer, key: str, bits: Any) -> Claim:
    grid = layer.tensor.grid
    return Claim(key, bits, bits in (MISSING, grid.bits), f"is {grid.name}")


def groups_claim(layer: Layer, key: str, size: Any) -> Claim:
    """A size of -1 stands for whole rows."""
    tensor = layer.tensor
    holds = size is MISSING or has_blocks(tensor, 1, tensor.width if size == -1 else size)
    return Claim(key, size, holds, scales_of(layer.tensor))


def has_blocks(tensor: Stored, rows: int, columns: int) -> bool:
    """Whether so many rows and columns share each scale, with the columns in any order."""
    height, groups = tensor.size // tensor.width, tensor.grid.groups_of(tensor.width)
    if min(rows, columns) < 1 or min(rows, height) != min(tensor.grid.block[0], height):
        return False
    return np.array_equal(np.sort(groups), np.arange(tensor.width) // columns)


def scales_of(tensor: Stored) -> str:
    rows, columns = tensor.grid.block
    return f"has a scale for each {rows} by {columns or tensor.width} values"


def order_claim(layer: Layer, key: str, value: Any, is_read: bool) -> Claim:
    """A loader reads `g_idx` only if it is told that the columns were reordered."""
    tensor = layer.tensor
    groups = tensor.grid.groups_of(tensor.width)
    if is_read:
        has_order = tensor.grid.groups is not None or not groups.any()
        reason = f"{layer.name} has no g_idx, which only some loaders of GPTQ can do without"
        claim = Claim(key, value, has_order, "has no g_idx")
        return claim.doubted(reason, is_certain=key == "actorder")
    is_in_order = value is MISSING or bool(np.all(np.diff(groups) >= 0))
    return Claim(key, value, is_in_order, "has its groups in another order, by g_idx")


def symmetry_claim(packing: Packing, key: str, value: Any, is_symmetric: bool) -> Claim:
    fact = "has zero points, which a loader for symmetric codes drops"
    return Claim(key, value, not is_symmetric or packing.zero_points in (None, (0, 0)), fact)
