"""An inference engine for the built-in transformer, with one fault."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lab.experiments.example_port import Transformer
from lab.requests.logprobs import Fault

_WINDOW = 40  # tokens
_TEXT = (
    "The ferry left the harbour an hour late , because fog had settled over the strait and the "
    "pilot would not sail . By noon the sun had burnt it off , and the passengers came up on deck "
    "to watch the gulls . Far ahead lay the island , low and green , with a white tower at one end "
    "and a row of sheds at the other . Nobody minded the delay by then , and the cook sold all his "
    "soup ."
)


class Example(NamedTuple):
    """A model with random weights, a text, and what the engine says of it."""

    model: nn.Module
    words: list[str]  # by their id
    input_ids: Tensor
    logprobs: Tensor

    def decode(self, ids: list[int]) -> str:
        """As a tokeniser does."""
        return "".join(self.words[each] for each in ids)


def example(fault: Fault) -> Example:
    """The engine computes in bf16."""
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        model = Transformer().bfloat16().eval()
    words = list(dict.fromkeys(_TEXT.split()))
    ids = torch.tensor([[words.index(word) for word in _TEXT.split()]])
    with torch.no_grad():
        logits = _logits(model, ids, fault).float()[:, :-1]
    if fault == "temperature":
        logits /= 0.9
    if fault in ("top_k", "top_p"):
        ranked, order = logits.softmax(-1).sort(descending=True)
        ranks = order.argsort()
        mass_before = (ranked.cumsum(-1) - ranked).gather(-1, ranks)
        is_cut = ranks >= 50 if fault == "top_k" else mass_before >= 0.9
        logits[is_cut.scatter(-1, ids[:, 1:, None], False)] = -torch.inf
    scores = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    logprobs = nn.functional.pad(scores, (0, 1) if fault == "shift" else (1, 0))
    return Example(model, [f" {word}" if word.isalpha() else word for word in words], ids, logprobs)


def _logits(model: nn.Module, ids: Tensor, fault: Fault) -> Tensor:
    if fault == "doubled_first_token":
        return torch.as_tensor(model(torch.cat([ids[:, :1], ids], dim=1))[:, 1:])
    logits: Tensor = model(ids)
    if fault == "window":
        windows = ids[0].unfold(0, _WINDOW, 1)
        logits[0, _WINDOW - 1 :] = model(windows)[:, -1]
    return logits
