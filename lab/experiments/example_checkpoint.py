"""A small made-up transformer, and its 4-bit copy in GPTQ's layout with a fault planted."""

import numpy as np

from lab.files.layout import Array
from lab.requests.weights import Example

_BLOCKS, _WIDTH, _GROUP = 8, 128, 32
_MATRICES = {  # outputs, inputs, and the degrees of freedom that set how heavy the tails are
    "self_attn.q_proj": (_WIDTH, _WIDTH, 6),
    "self_attn.k_proj": (_WIDTH // 2, _WIDTH, 5),
    "self_attn.v_proj": (_WIDTH // 2, _WIDTH, 30),
    "self_attn.o_proj": (_WIDTH, _WIDTH, 12),
    "mlp.gate_proj": (2 * _WIDTH, _WIDTH, 20),
    "mlp.up_proj": (2 * _WIDTH, _WIDTH, 30),
    "mlp.down_proj": (_WIDTH, 2 * _WIDTH, 8),
}
_FAULTY = "model.layers.5.mlp.up_proj"
_SWAPPED = {_FAULTY: "model.layers.5.mlp.gate_proj", "model.layers.5.mlp.gate_proj": _FAULTY}


def example_checkpoints(example: Example) -> tuple[dict[str, Array], dict[str, Array]]:
    """The candidate, and its source."""
    random = np.random.default_rng(0)
    source: dict[str, Array] = {"model.embed_tokens.weight": random.normal(0, 0.05, (256, _WIDTH))}
    candidate = {name: values.astype(np.float16) for name, values in source.items()}
    for block in range(_BLOCKS):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            name = f"model.layers.{block}.{norm}.weight"
            source[name] = candidate[name] = random.uniform(0.5, 1.5, _WIDTH).astype(np.float16)
        for kind, (outputs, inputs, freedom) in _MATRICES.items():
            layer = f"model.layers.{block}.{kind}"
            source[f"{layer}.weight"] = 0.03 * random.standard_t(freedom, (outputs, inputs))
            parts = _quantised(
                source[f"{layer}.weight"], example if layer == _FAULTY else "correct"
            )
            layer = _SWAPPED.get(layer, layer) if example == "swapped" else layer
            candidate |= {f"{layer}.{part}": values for part, values in parts.items()}
    return candidate, source


def _quantised(weight: Array, fault: Example) -> dict[str, Array]:
    groups = weight.reshape(len(weight), -1, _GROUP)
    scales = (np.abs(groups).max(-1, keepdims=True) / 7).astype(np.float16)
    codes = (np.rint(groups / scales) + 8).reshape(weight.shape)
    zeros = np.full(scales.shape[1::-1], 6 if fault == "zero_point" else 7)  # stored less one
    if fault == "scale":
        scales[32:96] *= 1.3
    if fault == "nibbles":
        codes = codes.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(weight.shape)
    return {"qweight": _packed(codes).T, "qzeros": _packed(zeros), "scales": scales[..., 0].T}


def _packed(codes: Array) -> Array:
    nibbles = codes.astype(np.uint8)
    return np.asarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
