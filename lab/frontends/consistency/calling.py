"""How a model takes token ids, masks, positions and a cache, going by transformers' names."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.internals import WRAPPED
from lab.engine.tape import trees
from lab.errors import LabError
from lab.frontends.consistency.arrangements import Call
from lab.frontends.pytorch.devices import require_usable
from lab.frontends.pytorch.modules import Modules

_CACHES = ("cache", "past_key_values", "cache_params", "kv_cache", "past", "state", "mems")
_NEEDED = {"padding": "attention_mask", "packing": "position_ids"}
_CACHE = re.compile(r"(^|_)((kv)?caches?|pasts?|presents?|kvs?|mems|state)(_|$)|^states$")
_NO_CACHE = re.compile(
    r"^(use|output|return|encoder|shared)_|hidden|mask|pos|len|size|index|offset"
)
_OFFSET = re.compile(r"^(start|input|cur|cache)_(pos|index)$|offset$|^past_len")
_SIGNS = {  # of an argument by which a model takes a way, under a name of its own
    "padding": re.compile(r"mask|^(seq_?)?len(gth)?s$"),
    "packing": re.compile(r"^pos(itions|_ids)?$|cu_seq|^(seq|doc|document|segment)_id"),
    "cache": re.compile(f"cache|{_CACHE.pattern}|{_OFFSET.pattern}"),
}
_USUAL = re.compile(r"mask|label|target|embeds|_ids$|^y$")  # optional arguments that are no cache


class RefusedError(Exception):
    """The model cannot be run in some way, which is no fault. The message is a clause on why."""


class UncomparedError(RefusedError):
    """The model ran, but nothing that it made lines up with the sequence alone."""


class Caller:
    """A model, with what its signature and configuration say about calling it."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model, self.modules = model, Modules(model)
        require_usable(self.modules.floats())
        inner = getattr(model, WRAPPED, model)
        self._config = getattr(inner, "config", None)
        if getattr(self._config, "is_encoder_decoder", False):
            raise LabError(
                "model: an encoder-decoder takes two sequences, and only one can be rearranged. "
                "Give a causal model, or a wrapper that fixes the encoder's input."
            )
        parameters = inspect.signature(getattr(inner, "forward", inner)).parameters
        self._named = set(parameters)
        self._caches = _caches_among(parameters)
        self._spare = [
            name
            for name, parameter in parameters.items()
            if parameter.default is None and not _USUAL.search(name)
        ]
        self._returns_cache = False  # as seen in any call so far
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        devices = (weight.device for weight in self.modules.parameters() if not weight.is_meta)
        self.device = next(devices, torch.device("cpu"))

    @property
    def pad_token(self) -> int | None:
        config = self._config
        if hasattr(config, "get_text_config"):
            config = self._config.get_text_config()  # type: ignore[union-attr]
        pad = getattr(config, "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < getattr(config, "vocab_size", 0) else None

    @property
    def may_take_cache(self) -> bool:
        return self._takes_any or bool(self._caches)

    @property
    def offset(self) -> str | None:
        """An argument by which it may have to be told how many tokens its cache holds."""
        return min(filter(_OFFSET.search, self._named), default=None)

    def sign_of(self, way: str) -> str:
        """A clause on what shows that it has a way which could not be run, if anything does."""
        if way not in _SIGNS or self.names(_NEEDED.get(way, "")):
            return ""
        if way in _NEEDED and self._takes_any:  # it was given the usual argument, and refused
            return ""
        if names := sorted(filter(_SIGNS[way].search, self._named)):
            return f"it takes {(_caches_among(names) or names)[0]}"
        return "it seems to return a cache" if way == "cache" and self._returns_cache else ""

    def names(self, parameter: str) -> bool:
        return parameter in self._named

    def require(self, way: str) -> None:
        """A forward that swallows any argument is tried, since its users get no error either."""
        if way in _NEEDED and not (self.names(_NEEDED[way]) or self._takes_any):
            raise RefusedError(f"its forward takes no {_NEEDED[way]}")
        if way == "cache" and not self.may_take_cache:
            raise RefusedError("its forward takes no argument that is named as a cache")

    def __call__(self, call: Call, cache: Mapping[str, Any] | None = None) -> Any:
        """`cache` is None for a call without one, and empty for the call that starts one."""
        given = {"attention_mask": call.attention_mask, "position_ids": call.position_ids}
        arguments: dict[str, Any] = {n: t.clone() for n, t in given.items() if t is not None}
        if self.names("use_cache") or (self._takes_any and self._config is not None):
            arguments["use_cache"] = cache is not None
        arguments |= cache or {}
        if self.names("input_ids"):
            returned = self.model(input_ids=call.ids.clone(), **arguments)
        else:
            returned = self.model(call.ids.clone(), **arguments)
        self._returns_cache |= self._holds_cache(returned)
        return returned

    def cache_in(self, returned: Any) -> dict[str, Any]:
        """The argument that hands the cache of one call to the next."""
        taken = self._caches
        if taken and (place := _last_extra(returned)):
            return {taken[0]: returned[place]}
        fields = _fields(returned)
        for name in (*taken, *_caches_among(fields)):
            if name in fields:
                return {name if name in taken or not taken else taken[0]: fields[name]}
        raise RefusedError("it returns no cache that can be handed back")

    def outputs(self, returned: Any) -> dict[str, Tensor]:
        """The floating-point tensors that it returned, without its cache and any losses."""
        if self._caches and (place := _last_extra(returned)):
            returned = returned[:place]
        caches = tuple(f"output[{name}]" for name in _caches_among(_fields(returned)))
        return {
            name: part
            for name, part in trees.contents(returned, "output")
            if isinstance(part, Tensor) and part.is_floating_point() and part.ndim
            if not name.startswith(caches)
        }

    def _holds_cache(self, returned: Any) -> bool:
        """Going by its name, by its pairs of keys and values, or by an argument to take it back."""
        fields = _fields(returned)
        parts = list(fields.values()) or returned
        if not (place := _last_extra(parts)):
            return False
        extra = parts[place]
        is_nested = isinstance(extra, tuple | list) and any(isinstance(e, tuple) for e in extra)
        is_named = "cache" in type(extra).__name__.lower() or bool(_caches_among(fields))
        return is_named or is_nested or bool(self._spare)


def _caches_among(names: Iterable[str]) -> list[str]:
    """The best-known names come first."""
    found = [name for name in names if _CACHE.search(name) and not _NO_CACHE.search(name)]
    return sorted(found, key=lambda name: (*_CACHES, name).index(name))


def _fields(returned: Any) -> dict[str, Any]:
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    fields = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
    return {str(name): value for name, value in fields.items() if value is not None}


def _last_extra(returned: Any) -> int:
    """The place in a tuple of the last item that is neither None nor a loss, or else 0."""
    items = enumerate(returned) if isinstance(returned, tuple | list) else ()
    extras = [i for i, item in items if item is not None and getattr(item, "ndim", None) != 0]
    return max(extras, default=0)
