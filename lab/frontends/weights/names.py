"""What the name of a weight says: its layer, its kind and its role. Values never depend on it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

_ROLES = {
    "q": ("q", "wq", "query"),
    "k": ("k", "wk", "key"),
    "v": ("v", "wv", "value"),
    "o": ("o", "wo", "out", "output"),
    "gate": ("gate",),
    "up": ("up",),
    "down": ("down",),
}
_PACKED = re.compile(
    r"(qweight|weight_packed|_weight_qdata|weight\.\d\.qdata|_packed_params\._packed_params\.0)$"
)
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DERIVED = re.compile(
    r"(.*[./])?(inv_freq|rope_freqs|rope_factors_\w+|freqs_cis|(cos|sin)_cached|position_ids"
    r"|token_type_ids|(causal_)?mask|masked_bias|num_batches_tracked|zero_point"
    r"|(input|output|[qkv]|kv)_(global_)?(scale|zero_point))(\.weight)?"
)
_EMBEDDING = re.compile(
    r"(.*[./])?(embed_tokens|embed_in|embeddings?|(tok|word)_embeddings|tok(en)?_embd?|wte|shared)"
    r"\.weight"
)


def plain(name: str) -> str:
    """The name that a weight had before it was packed or its module was wrapped."""
    name = _WRAPPERS.sub("", _PACKED.sub("weight", name))
    return name.replace("_packed_params._packed_params.1", "bias").replace(".base_layer.", ".")


@lru_cache(maxsize=1 << 16)
def _parsed(name: str) -> tuple[str, tuple[int, ...]]:
    parts, found = re.split(r"[./]", plain(name)), []
    for at, part in enumerate(parts):
        # The digits of w1 or ln_2 tell the layers of one block apart, and number no block.
        match = re.fullmatch(r"(\D*)(\d{1,9})(\]?)", part)
        if match and (at < len(parts) - 2 or not match[1]):
            parts[at] = f"{match[1]}*{match[3]}"
            found.append(int(match[2]))
    return ".".join(parts), tuple(found)


def kind(name: str) -> str:
    """The name with a star for each number, which the same weight of every block shares."""
    return _parsed(name)[0]


def numbers(name: str) -> tuple[int, ...]:
    """Those of its block, and perhaps of its expert."""
    return _parsed(name)[1]


def role(name: str) -> str | None:
    """Which projection of attention or of a gated MLP it is, if it is plainly one alone."""
    words = re.split(r"[_.]", ".".join(kind(name).lower().split(".")[-2:]))
    roles = [role for role, spellings in _ROLES.items() if set(spellings) & set(words)]
    return roles[0] if len(roles) == 1 else None


def layer(name: str) -> str:
    """All but the last word, which a weight shares with its bias."""
    return re.sub(r"[^./_]*$", "", plain(name))


def is_bias(name: str) -> bool:
    return plain(name).removeprefix(layer(name)) in ("bias", "b", "beta")


def is_embedding(name: str) -> bool:
    """Whether it is the table of a language model's tokens."""
    return bool(_EMBEDDING.fullmatch(plain(name)))


def is_derived(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a table, a mask, a counter or a scale of activations, and so no weight."""
    return bool(_DERIVED.fullmatch(name)) or (name.endswith(".bias") and len(shape) == 4)


def same_names(reference: Iterable[str], candidate: Iterable[str]) -> dict[str, str]:
    """The candidate's name for each of the reference's: the same, but for a prefix on one side."""
    wanted, held = ({plain(name): name for name in side} for side in (reference, candidate))
    by_prefix: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for long, short, is_reference_longer in ((wanted, held, True), (held, wanted, False)):
        for name in long:
            for cut in (0, *(dot.end() for dot in re.finditer(r"[./]", name))):
                if (end := name[cut:]) in short and (not cut or "." in end):
                    if is_reference_longer:
                        by_prefix[name[:cut], ""][long[name]] = short[end]
                    else:
                        by_prefix["", name[:cut]][short[end]] = long[name]
    best = max(by_prefix.values(), key=len, default={})
    same = {name: own for name, own in by_prefix["", ""].items() if own not in best.values()}
    return same | best
