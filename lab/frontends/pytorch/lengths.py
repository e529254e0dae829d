"""The windows and switches in a model's configuration that only a long input reaches."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.modules import Modules

_WINDOWS = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")


def unreached_lengths(inputs: Inputs, *sides: Modules, mask: Tensor | None = None) -> Iterator[str]:
    """A clause on those that the tokens fall short of. `mask` is True at the tokens that count."""
    holders = (module for side in sides for module in side.modules())
    configs = {id(m.config): m.config for m in holders if hasattr(vars(m).get("config"), "to_dict")}
    embedded = (tensor.shape[:2] for tensor in inputs.tensors.values() if tensor.ndim == 3)
    if not configs or not (shape := inputs.token_shape or next(embedded, ())):
        return
    caches = (value for _, value in inputs.others if hasattr(value, "get_seq_length"))
    length = shape[-1] + max((int(cache.get_seq_length()) for cache in caches), default=0)
    positions = inputs.tensors.get("position_ids")
    reached = length if positions is None else int(positions.max()) + 1
    paddings = [t for name, t in inputs.tensors.items() if name.endswith("attention_mask")]
    spans = [_span(t) for t in paddings if t.ndim == 2]
    count = min(max(spans, default=length), reached)  # packed sequences begin again at 0
    if mask is not None and mask.ndim == 2 and mask.shape[1] == length:
        count = min(count, int(mask.any(0).nonzero().max()) + 1)  # a masked prompt is still seen
    short: dict[str, int] = {}
    for settings in map(vars, configs.values()):
        short |= {name: size for name, size in _windows(settings) if count <= _reach(name, size)}
        short |= {name: size for name, size in _switches(settings) if reached <= size}
    if short:
        limits = " or ".join(f"{name} of {size:,}" for name, size in short.items())
        yield f"{count:,} tokens are too few to pass the {limits}, so a fault there may not show"


def _span(attention_mask: Tensor) -> int:
    """The most tokens that any row has, from its first real one to its last."""
    is_real = attention_mask.cpu().ne(0)
    return int((is_real.cummax(1).values & is_real.flip(1).cummax(1).values.flip(1)).sum(1).max())


def _reach(name: str, size: int) -> int:
    """The most tokens that all see each other. A local window has half its size on each side."""
    return size // 2 + 1 if name == "local_attention" else size


def _windows(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    is_unused = set(settings.get("layer_types") or [None]) == {"full_attention"}
    for name in () if is_unused else _WINDOWS:
        if type(settings.get(name)) is int and settings[name] > 0:
            yield name, settings[name]


def _switches(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Where rotary scaling changes its frequencies, or begins to matter."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, Mapping))):
        is_dynamic = each.get("rope_type") == "dynamic"
        name = "max_position_embeddings" if is_dynamic else "original_max_position_embeddings"
        size = each.get(name) or settings.get(name)
        if type(size) is int and each.get("rope_type", "default") != "default":
            yield name, size
