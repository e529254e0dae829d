"""A tiny language model, text sampled from it, and an engine's ways to score that text."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP

__all__ = ["Temperature", "TopK", "TopP", "llama", "sampled", "scored"]


def llama(dtype=torch.bfloat16, seed=0):
    """Its vocabulary is large enough to be kept in groups, and its distributions are peaked."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=400, num_hidden_layers=1, initializer_range=0.15, **sizes)
    model = LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        weight.data = (weight.data * (4 if "lm_head" in name else 1)).to(dtype)
    return model


@torch.no_grad()
def sampled(model, rows=3, length=40):
    """Each token is one of the three likeliest."""
    torch.manual_seed(0)
    ids = torch.randint(3, 400, (rows, 1))
    while ids.shape[1] < length:
        logits = TopK(3)(None, model(ids).logits[:, -1].float())
        ids = torch.cat([ids, logits.softmax(-1).multinomial(1)], dim=1)
    return ids


@torch.no_grad()
def scored(model, ids, *warpers, **arguments):
    """[b, t] scores token t, after transformers' own warpers."""
    logits = model(ids, **arguments).logits[:, :-1].float().flatten(0, 1)
    for warper in warpers:
        logits = warper(None, logits)
    scores = logits.log_softmax(-1).gather(1, ids[:, 1:].reshape(-1, 1)).view(len(ids), -1)
    return torch.nn.functional.pad(scores, (1, 0))
