"""A causal language model, as a program that gives the log-prob of each token after the first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.internals import without_function_modes, without_modes
from lab.engine.budget.promotion import dry_run
from lab.engine.budget.reference import in_float64
from lab.engine.budget.tables import is_table
from lab.errors import LabError, first_line
from lab.files import limits
from lab.frontends.logprobs.distributions import Distributions
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.definition import Definition
from lab.frontends.pytorch.devices import require_usable
from lab.frontends.pytorch.lengths import unreached_lengths
from lab.frontends.pytorch.modules import Modules

LOGPROBS = "logprobs"
_TOKENS_PER_CALL = 1024  # unless one sequence is longer
_ROWS = 64  # of logits, which are widened and sorted at a time
_BYTES_PER_WEIGHT = 16  # the model's own, a float64 copy, and room for the noise
_BYTES_PER_LOGIT = 24  # of one call: the logits, and the noise that is drawn for them
_BYTES_PER_TOKEN = 32_000  # its distribution, and the copies that fitting a sampler makes

Contexts = Sequence[Sequence[int]]


class LanguageModel:
    """Any torch module or function that takes [batch, tokens] ids and gives their logits."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model, self._modules = model, Modules(model)
        self._state = self._modules.state()
        require_usable(self._state.values())
        self._config = getattr(model, "config", None)
        if getattr(self._config, "is_encoder_decoder", False):
            raise LabError("model: it is an encoder-decoder. Give a causal language model.")

    @property
    def dtype(self) -> torch.dtype:
        """That of most of its weights."""
        sizes: dict[torch.dtype, int] = {}
        for tensor in self._state.values():
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
        return max(sizes, key=sizes.__getitem__, default=torch.float32)

    @property
    def has_16_bit_weights(self) -> bool:
        """Whether its matrices hold 16-bit values, as after loading most checkpoints in float32."""
        matrices = [t for t in self._state.values() if t.ndim > 1 and not is_table(t)]
        narrow = torch.bfloat16, torch.float16
        return any(all(torch.equal(t.to(d).to(t.dtype), t) for t in matrices) for d in narrow)

    def setting(self, name: str) -> int | None:
        """A whole number in its configuration, such as `bos_token_id`, if it has one."""
        value = getattr(self._config, name, None)
        return value if isinstance(value, int) else None

    def check_size(self, contexts: Contexts) -> None:
        """Refuse ids that the model lacks, and work that would not fit in memory."""
        vocabulary, largest = self.setting("vocab_size"), max(map(max, contexts))
        if vocabulary and largest >= vocabulary:
            raise LabError(f"input_ids: the model has {vocabulary:,} tokens, and so no {largest}.")
        width = vocabulary or max((len(t) for t in self._state.values() if t.ndim == 2), default=0)
        per_call = max(len(group) * max(map(len, group)) for group in _groups(contexts))
        size = _BYTES_PER_WEIGHT * sum(tensor.numel() for tensor in self._state.values())
        size += _BYTES_PER_LOGIT * per_call * width + _BYTES_PER_TOKEN * sum(map(len, contexts))
        limits.check_memory(size, "Scoring these tokens", "Give fewer or shorter sequences.")

    def caveats(self, tokens: int) -> list[str]:
        """Clauses on the windows that a sequence of so many tokens falls short of."""
        ids = torch.zeros(1, tokens, dtype=torch.long)
        return list(unreached_lengths(Inputs.of(ids, self._model), self._modules))

    def program(self, contexts: Contexts, found: list[Distributions]) -> Definition:
        """Its first run, which is the float64 one, also puts the distributions in `found`."""

        def logprobs() -> Tensor:
            self._modules.eval()  # `Definition` puts every attribute back
            is_first, values = not found, []
            for logits, tokens in self._logits(contexts):
                # Engines take the log-softmax in float32, whose error `softmax_error` gives.
                with without_modes(), without_function_modes():
                    padded = torch.tensor([*tokens, -1])
                    columns = logits[: len(tokens) - 1], padded[:-2], padded[1:-1], padded[2:]
                    for rows, *near in zip(*(c.split(_ROWS) for c in columns), strict=True):
                        values.append(rows.double().log_softmax(1).gather(1, near[1][:, None]))
                        if is_first:
                            found.append(Distributions.of(rows.double(), *near))
            with without_modes(), without_function_modes():
                return torch.cat(values)[:, 0]

        return Definition(
            logprobs,
            self._modules,
            Inputs.of((), logprobs),
            self._state,
            lambda outputs: {LOGPROBS: outputs.tensors["output"]},
            tables=[name for name, tensor in self._state.items() if is_table(tensor)],
        )

    def distributions(self, contexts: Contexts) -> Distributions:
        """In float64, for other tokens than those that are judged."""
        found: list[Distributions] = []
        in_float64(self.program(contexts, found))
        return Distributions.joined(found)

    def under_autocast(self, contexts: Contexts, dtype: torch.dtype) -> Tensor:
        """The log-probs with float32 weights, and products in a narrower dtype."""
        autocast = partial(torch.autocast, "cpu", dtype)
        with dry_run(0):
            return self.program(contexts, []).without_copies(torch.float32, autocast)[LOGPROBS]

    def _logits(self, contexts: Contexts) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """Padding goes on the right, where a causal model needs no mask for it."""
        options = {"use_cache": False} if hasattr(self._config, "use_cache") else {}
        for group in _groups(contexts):
            width = max(map(len, group))
            ids = torch.tensor([[*each, *[each[-1]] * (width - len(each))] for each in group])
            try:
                with torch.no_grad():
                    output = self._model(ids, **options)
            except Exception as error:
                said = first_line(error).rstrip(".")
                raise LabError(f"model: it fails on these input_ids: {said}.") from error
            logits = _logits_in(output)
            if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
                raise LabError("model: it must give logits, in [batch, tokens, vocabulary].")
            if (largest := max(map(max, group))) >= logits.shape[-1]:
                raise LabError(f"model: it gives no logit for the token {largest}.")
            yield from zip(logits, group, strict=True)


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


def _groups(contexts: Contexts) -> Iterator[Contexts]:
    count = max(_TOKENS_PER_CALL // max(map(len, contexts)), 1)
    return (contexts[start : start + count] for start in range(0, len(contexts), count))
