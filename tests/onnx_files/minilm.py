"""all-MiniLM-L6-v2 as a plain torch module, so that both exporters can be tried on it."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TORCH_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"

# Two sentences of common words, the second padded.
_IDS = np.array(
    [
        [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102],
        [101, 2023, 2003, 1037, 2460, 6251, 1012, 102, 0, 0, 0, 0],
    ]
)
SENTENCES = {
    "input_ids": _IDS,
    "attention_mask": (_IDS > 0).astype(np.int64),
    "token_type_ids": np.zeros_like(_IDS),
}


class MiniLM(nn.Module):
    def __init__(self, weights_path):
        super().__init__()
        stored = load_file(weights_path).items()
        self.weights = nn.ParameterDict(
            {name.replace(".", "_"): value for name, value in stored if value.is_floating_point()}
        )

    def dense(self, name, x):
        return functional.linear(x, self.weights[f"{name}_weight"], self.weights[f"{name}_bias"])

    def norm(self, name, x):
        scale, bias = (self.weights[f"{name}_LayerNorm_{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, (384,), scale, bias, 1e-12)

    def embed(self, name, rows):
        return functional.embedding(rows, self.weights[f"embeddings_{name}_embeddings_weight"])

    def forward(self, input_ids, attention_mask, token_type_ids):
        x = self.embed("word", input_ids) + self.embed("token_type", token_type_ids)
        x = self.norm("embeddings", x + self.embed("position", torch.arange(x.shape[1])[None]))
        hidden = (1 - attention_mask[:, None, None].to(x.dtype)) * torch.finfo(torch.float32).min
        for layer in (f"encoder_layer_{index}" for index in range(6)):
            q, k, v = (
                self.dense(f"{layer}_attention_self_{part}", x)
                .reshape(*x.shape[:2], 12, 32)
                .transpose(1, 2)
                for part in ("query", "key", "value")
            )
            mixed = torch.softmax(q @ k.transpose(2, 3) / 32**0.5 + hidden, -1) @ v
            merged = self.dense(f"{layer}_attention_output_dense", mixed.transpose(1, 2).flatten(2))
            x = self.norm(f"{layer}_attention_output", merged + x)
            wide = functional.gelu(self.dense(f"{layer}_intermediate_dense", x))
            x = self.norm(f"{layer}_output", self.dense(f"{layer}_output_dense", wide) + x)
        return x
