"""A reference's rotary tables as they were before `.bfloat16()` rounded them with its weights."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from lab.frontends.pytorch.modules import Modules


def unrounded_tables(modules: Modules, unsaved: Collection[str]) -> dict[str, Tensor]:
    """Those of some buffers that are a rounding of what their module's config gives, as it does."""
    state, owners, tables = modules.state(), modules.by_name(), {}
    for name in unsaved:
        owner, _, key = name.rpartition(".")
        exact, held = _built_afresh(owners.get(owner), key), state[name].cpu()
        if exact is None or exact.shape != held.shape or torch.equal(exact, held.to(exact)):
            continue
        roundings = (exact.to(dtype).to(held) for dtype in (torch.bfloat16, torch.float16))
        if any(torch.equal(rounded, held) for rounded in roundings):
            tables[name] = exact
    return tables


def _built_afresh(module: nn.Module | None, key: str) -> Tensor | None:
    """transformers builds a rotary embedding, which has no weights, from the config alone."""
    if module is None or not hasattr(module, "config") or any(True for _ in module.parameters()):
        return None
    try:
        with torch.device("cpu"):
            return type(module)(module.config).get_buffer(key)
    except Exception:  # it is built in another way, so its table stays as it is
        return None
