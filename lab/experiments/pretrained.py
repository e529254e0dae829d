"""A model of transformers', from the hub or a folder. None of its own code is run."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from lab.errors import LabError, UnavailableError, first_line
from lab.files import limits
from lab.files.local import app_folder, is_confined, local_path

CACHED_STEPS = 4
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = "model.safetensors"
_BYTES_PER_WEIGHT = 12  # the reference in float32, a candidate, and room to load it


class Pretrained:
    """Its configuration is read at once, and its weights only by `load` or `on_disk`.

    `field` is the argument that named it, with which its errors begin.
    """

    def __init__(self, name: str | PathLike[str], field: str = "model") -> None:
        if find_spec("transformers") is None:
            raise UnavailableError("Loading a model needs transformers: pip install transformers")
        import transformers

        transformers.logging.disable_progress_bar()
        self.name, self._field = fspath(name), field
        self._source = self._located()
        with self._reading():
            self.config = transformers.AutoConfig.from_pretrained(
                self._source, trust_remote_code=False
            )
            named = (getattr(transformers, kind, None) for kind in self.config.architectures or ())
            kinds = (kind for kind in named if hasattr(kind, "main_input_name"))
            self._kind: Any = next(kinds, None) or transformers.MODEL_MAPPING[type(self.config)]
        if getattr(self.config, "quantization_config", None):
            raise self._refusal("is quantised. Name the model that it was made from")

    def require_room(self) -> None:
        """Refuse a model that is too large to `load`."""
        with self._reading(), torch.device("meta"):
            empty = self._kind._from_config(self.config, attn_implementation="eager")
        size = _BYTES_PER_WEIGHT * sum(weight.numel() for weight in empty.parameters())
        limits.check_memory(size, f"Checking {self.name}", "Choose a smaller model.")

    def load(self, dtype: torch.dtype, attention: str) -> nn.Module:
        """In memory."""
        self.require_room()
        return self._loaded(attention, dtype=dtype)

    def on_disk(self) -> nn.Module:
        """As a reference, whose weights keep their files' dtypes and so stay mapped from those."""
        config = deepcopy(self.config)
        config.dtype = None  # it need not be that of the files, and would round or copy them
        # transformers' sdpa leaves out a cap on the scores.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = "sdpa" if self._kind._supports_sdpa and not is_capped else "eager"
        model = self._loaded(attention, dtype="auto", config=config)
        with self._reading():
            _restore_dtypes(model, self._source)
        return model

    def _loaded(self, attention: str, **options: Any) -> nn.Module:
        with self._reading():
            model, report = self._kind.from_pretrained(
                self._source,
                attn_implementation=attention,
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
        if missing := sorted(report["missing_keys"]):
            raise self._refusal(f"has no values for {missing[0]}")
        loaded: nn.Module = model.eval()
        return loaded

    def tokens(self, prompt: str, ids: tuple[int, ...] | None) -> tuple[list[int], list[str]]:
        """The prompt's ids, unless those are given, and the text of each."""
        from transformers import AutoTokenizer

        if (takes := self._kind.main_input_name) != "input_ids":
            raise self._refusal(
                f"takes {takes}, and a prompt gives only text. "
                "Check it with lab.check, or from a check file"
            )
        config = self.config.get_text_config()
        if ids:
            if strangers := [each for each in ids if not 0 <= each < config.vocab_size]:
                raise LabError(f"token_ids: {self.name} has no token {strangers[0]}.")
            numbers, texts = list(ids), list(map(str, ids))
        else:
            lacking = self._refusal("has no tokeniser that the lab can load. Give token_ids")
            try:
                tokeniser = AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
            except Exception as error:
                raise lacking from error
            if len(tokeniser) <= len(tokeniser.all_special_ids) + 1:
                raise lacking
            encoding = tokeniser(prompt)
            numbers = encoding.input_ids
            texts = [tokeniser.decode(each) for each in numbers]
            for position, number in enumerate(numbers):
                if "\N{REPLACEMENT CHARACTER}" in texts[position]:  # some of a character's bytes
                    span = encoding.token_to_chars(position) if encoding.is_fast else None
                    part = span and f"part of {prompt[span.start : span.end]}"
                    texts[position] = part or str(number)
        most = getattr(config, "max_position_embeddings", None) or len(numbers)
        if len(numbers) > most > 0:
            raise LabError(
                f"prompt: it has {len(numbers):,} tokens, and {self.name} takes {most:,}."
            )
        return numbers, texts

    def inputs(self, ids: list[int]) -> dict[str, Tensor]:
        """An encoder-decoder is taught to repeat its prompt."""
        inputs = {"input_ids": torch.tensor([ids])}
        if self.config.is_encoder_decoder:
            start = getattr(self.config, "decoder_start_token_id", None) or 0
            inputs["decoder_input_ids"] = torch.tensor([[start, *ids[:-1]]])
        return inputs

    @property
    def generates(self) -> bool:
        return bool(self._kind.can_generate())

    def require_cache(self, length: int) -> None:
        if not self.generates:
            raise LabError(f"decodings: {self.name} does not generate, so it has no cache.")
        if length <= CACHED_STEPS:
            raise LabError(f"prompt: cached decoding needs more than {CACHED_STEPS} tokens.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            said = first_line(error).replace(self._source, self.name)
            if "trust_remote_code" in str(error):
                said = "it brings code of its own, which the lab does not run"
            raise self._refusal(f"cannot be loaded: {said.rstrip('.')}") from error

    def _located(self) -> str:
        """A local folder if there is one of that name, and else the hub's model."""
        name = self.name
        is_hub_name = _HUB_NAME.fullmatch(name) and not (is_confined() and Path(name).exists())
        if is_hub_name and is_confined() and app_folder() is None:
            return name
        if name and (path := local_path(name)).is_dir():
            if not (path / "config.json").is_file():
                raise self._refusal("has no config.json. Give a folder that save_pretrained wrote")
            return str(path)
        if name and path.is_file():
            raise self._refusal("is a file. Give a model's folder, or compare files with lab.diff")
        if not is_hub_name:
            raise LabError(f"{self._field}: {name!r} is no folder, nor a name on Hugging Face.")
        return name

    def _refusal(self, why: str) -> LabError:
        return LabError(f"{self._field}: {self.name} {why}.")


def as_reference(reference: Callable[..., Any] | str | PathLike[str]) -> Callable[..., Any]:
    """The model that a folder or a name on the hub stands for. Anything else is left as it is."""
    if isinstance(reference, str | PathLike):
        return Pretrained(reference, "reference").on_disk()
    return reference


def _restore_dtypes(model: Any, source: str) -> None:
    """transformers casts every weight to the first one's dtype, though files may mix them."""
    from transformers.utils import cached_file

    folder, files = Path(cached_file(source, "config.json") or "").parent, {_WEIGHTS}
    if not (folder / _WEIGHTS).exists():
        index = json.loads((folder / f"{_WEIGHTS}.index.json").read_bytes())
        files = set(index["weight_map"].values())
    state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    for file in files:
        with safe_open(folder / file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                names = (key, prefix + key, key.removeprefix(prefix))
                held = next((state[name] for name in names if name in state), None)
                if held is not None and held.is_floating_point():
                    stored = tensors.get_tensor(key)
                    if stored.dtype != held.dtype and stored.shape == held.shape:
                        held.data = stored


def decode_cached(model: Callable[..., Any], **inputs: Tensor) -> Tensor:
    """All the logits, from one call that fills the cache and then a call for each last token."""
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    prompt, rest = inputs.pop(name).tensor_split([-CACHED_STEPS], dim=1)
    output = model(**inputs, **{name: prompt}, use_cache=True)
    logits, context = [output.logits], {}
    if name == "decoder_input_ids":
        context["encoder_outputs"] = (output.encoder_last_hidden_state,)
    for token in rest.split(1, dim=1):
        output = model(**context, **{name: token}, cache=output.cache, use_cache=True)
        logits.append(output.logits)
    return torch.cat(logits, dim=1)
