"""The logits that llama.cpp's stock programs write: `llama-results` and `llama-debug`."""

from pathlib import Path

from torch import Tensor

from lab.errors import LabError
from lab.files.layout import Contents, Hints
from lab.files.reading import read_contents
from lab.frontends.pytorch.arguments import Inputs

LOGITS, _TOKENS = "llama.cpp logits", "llama.cpp tokens"
DEFAULTS = (
    "llama.cpp's cache and flash attention are in fp16 by default, so the logits were judged as "
    'that (after -ctk f32 -ctv f32 -fa off, pass arithmetic="fp32")'
)


def read_with_logits(path: Path) -> Contents:
    """Any file or folder. Those of these programs give their logits and tokens by fixed names."""
    tokens = path.with_name(f"{path.stem}-tokens.bin") if path.suffix in (".bin", ".txt") else None
    if tokens and path.name.startswith("llamacpp-") and tokens.is_file():
        # llama-debug writes the last position's logits as bytes, and again as rounded text.
        (logits,) = read_contents(path.with_suffix(".bin"), Hints("fp32")).tensors.values()
        (ids,) = read_contents(tokens, Hints("int32")).tensors.values()
        return Contents({_TOKENS: ids, LOGITS: logits})
    contents = read_contents(path)
    if path.suffix.lower() == ".gguf" and contents.tensors.keys() == {"tokens", "logits"}:
        contents.tensors = {_TOKENS: contents.tensors["tokens"], LOGITS: contents.tensors["logits"]}
    return contents


def check_tokens(dumps: dict[str, Tensor], inputs: Inputs) -> None:
    """Take the prompt out of such dumps. Logits of another prompt would pass for a fault."""
    if (tokens := dumps.pop(_TOKENS, None)) is not None:
        ids = tokens.flatten().tolist()
        if not any(given.flatten().tolist() == ids for given in inputs.tensors.values()):
            raise LabError(f"inputs: llama.cpp had other token ids. Give these: {ids!s:.200}")
