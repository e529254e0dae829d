"""Ways in which the loader that a checkpoint is made for would miss its weights.

Values find a weight under any name and in any layout. A folder that names its class, and a GGUF
file of a known architecture, are read by code that is less patient.
"""

from lab.files.pairing import wrapper_in
from lab.frontends.weights import llama_cpp, names
from lab.frontends.weights.configs import Settings, fix_of
from lab.frontends.weights.places import Places
from lab.frontends.weights.sources import Checkpoint
from lab.results import Cause


def compare_loading(candidate: Checkpoint, reference: Checkpoint, places: Places) -> Settings:
    """Each fault under the key of its setting, or the name of its weight."""
    is_for_transformers = candidate.is_saved and bool(candidate.classes)
    is_for_llama_cpp = llama_cpp.architecture_of(candidate.metadata) is not None
    if is_for_transformers:
        yield from _missing_head(candidate, reference)
        yield from _wrapped(candidate, reference)
    if is_for_llama_cpp:
        yield from _transposed(places)
    if is_for_transformers or is_for_llama_cpp:
        yield from _misnamed(places)


def _missing_head(candidate: Checkpoint, reference: Checkpoint) -> Settings:
    is_untied = candidate.config.get("tie_word_embeddings") is False
    has_head = any("lm_head." in name for name in candidate.tensors)
    is_causal = any(str(name).endswith("ForCausalLM") for name in candidate.classes)
    if is_untied and is_causal and reference.config.get("tie_word_embeddings") and not has_head:
        key = "config.tie_word_embeddings"
        text = f"{key} is false, so a loader will look for a head, which the folder lacks"
        yield key, Cause(name="metadata", text=text, fit=1, fix=fix_of(key))


def _wrapped(candidate: Checkpoint, reference: Checkpoint) -> Settings:
    if (prefix := wrapper_in(candidate.tensors)) and not wrapper_in(reference.tensors):
        text = f"its names have the prefix {prefix!r}, under which a loader will not find them"
        yield "names", Cause(name="metadata", text=text, fit=1, fix="Save the unwrapped model.")


def _transposed(places: Places) -> Settings:
    """llama.cpp reads each matrix in the shape that a torch `Linear` has."""
    for weight, own in places.namesakes.items():
        if len(weight.shape) == 2 and weight.shape != own.shape == weight.shape[::-1]:
            text = f"{own.name} has the shape {own.shape}, where llama.cpp reads {weight.shape}"
            fix = "Write the matrix as the source has it."
            yield weight.name, Cause(name="transposition", text=text, fit=1, fix=fix)


def _misnamed(places: Places) -> Settings:
    """A weight under a name of another kind than its fellows in the other blocks have."""
    usual = {names.kind(weight.name): own for weight, own in places.namesakes.items()}
    known = {names.kind(own.name) for own in usual.values()}
    for weight, pieces in places.pieces.items():
        fellow = usual.get(names.kind(weight.name))
        if fellow and pieces and weight not in places.namesakes:
            own = pieces[0].candidate
            if own.size == weight.size and names.kind(own.name) not in known:
                text = f"it is stored as {own.name}, where a loader will not look for it"
                fix = f"Name it as the other blocks do, such as {fellow.name}."
                yield weight.name, Cause(name="misplaced", text=text, fit=1, fix=fix)
