"""What llama.cpp expects of a GGUF file that was converted from a model of transformers'."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lab.files.gguf import gguf_package
from lab.frontends.weights import names
from lab.frontends.weights.conventions import interleaving
from lab.frontends.weights.search import Piece

Metadata = Mapping[str, Any]


class Architecture(NamedTuple):
    """How llama.cpp reads one. Nothing is demanded of an architecture that is not listed."""

    interleaves: bool = False  # it rotates neighbouring pairs of Q and K, and not their halves
    norm_offset: float = 0.0  # its norms multiply by the weight alone, and Gemma's by 1 + weight
    # The keys that only some architectures read, each with its value in a file that lacks it.
    settings: Mapping[str, float | None] = {}


ARCHITECTURES = {
    "llama": Architecture(interleaves=True),
    "granite": Architecture(
        interleaves=True,
        settings={
            "attention.scale": None,
            "embedding_scale": 1,
            "residual_scale": 1,
            "logit_scale": None,
        },
    ),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi3"), Architecture()),
    "gemma": Architecture(norm_offset=1.0),
    "gemma2": Architecture(
        norm_offset=1.0,
        settings={
            "attention.sliding_window": 4096,
            "attn_logit_softcapping": 50,
            "final_logit_softcapping": 30,
        },
    ),
    "gemma3": Architecture(
        norm_offset=1.0,
        settings={
            "attention.sliding_window": 0,
            "rope.freq_base_swa": 10000,
            "final_logit_softcapping": 0,
        },
    ),
}
_MOST_BLOCKS = 4096


def architecture_of(metadata: Metadata) -> Architecture | None:
    """None for a file that is no GGUF, or whose architecture is not listed."""
    return ARCHITECTURES.get(str(metadata.get("general.architecture")))


def gguf_names(
    source: Collection[str], converted: Collection[str], metadata: Metadata
) -> dict[str, str]:
    """What llama.cpp's converter calls each of the source's tensors, if the file has it."""
    if not metadata:
        return {}
    gguf, architecture = gguf_package(), metadata.get("general.architecture")
    known = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == str(architecture)]
    if not known or known[0] not in gguf.MODEL_TENSORS:
        return {}
    blocks = 1 + max((number for name in converted for number in names.numbers(name)), default=0)
    table = gguf.get_tensor_name_map(known[0], min(blocks, _MOST_BLOCKS))
    found = {name: table.get_name(names.plain(name), (".weight", ".bias")) for name in source}
    return {name: own for name, own in found.items() if own in converted}


def as_llama_cpp_reads(piece: Piece, metadata: Metadata) -> Piece:
    """The piece with its heads in the order, or its norm with the offset, that is expected."""
    name = str(metadata.get("general.architecture"))
    weight, own, architecture = piece.reference, piece.candidate, architecture_of(metadata)
    if not (architecture and names.plain(weight.name).startswith(("model.", "language_model."))):
        return piece
    if own.name.endswith("norm.weight"):
        return replace(piece, offset=architecture.norm_offset)
    queries = metadata.get(f"{name}.attention.head_count")
    counts = {"q": queries, "k": metadata.get(f"{name}.attention.head_count_kv", queries)}
    heads = counts.get(names.role(own.name) or "")
    is_whole = own.shape == weight.shape and "_proj" in weight.name
    if not (is_whole and isinstance(heads, int) and heads > 0):
        return piece
    plain = Piece.by_shape(weight, own) or piece
    if not architecture.interleaves:
        return plain
    count = len(plain.lines)
    if count % (2 * heads):
        return piece
    return replace(plain, lines=interleaving(count, count // heads))
