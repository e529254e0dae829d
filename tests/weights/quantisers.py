"""Small models as dicts of arrays, and quantisers written from their papers and file layouts."""

import numpy as np

import lab

WIDTH, HEAD, GROUP = 64, 16, 32
SHAPES = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (WIDTH // 2, WIDTH),
    "self_attn.v_proj": (WIDTH // 2, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (2 * WIDTH, WIDTH),
    "mlp.up_proj": (2 * WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, 2 * WIDTH),
}


def source(blocks=3, biases=False, seed=0):
    random = np.random.default_rng(seed)
    weights = {"model.embed_tokens.weight": random.normal(0, 0.05, (96, WIDTH))}
    for block in (f"model.layers.{number}" for number in range(blocks)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{block}.{norm}.weight"] = random.uniform(0.5, 1.5, WIDTH)
        for kind, shape in SHAPES.items():
            weights[f"{block}.{kind}.weight"] = 0.03 * random.standard_t(8, shape)
            if biases:
                weights[f"{block}.{kind}.bias"] = random.normal(0, 0.1, shape[0])
    return {name: values.astype(np.float32) for name, values in weights.items()}


def is_projection(name):
    return name.endswith("_proj.weight")


def _grid(group, bits):
    low, high = np.minimum(group.min(1), 0), np.maximum(group.max(1), 0)
    scale = ((high - low) / (2**bits - 1)).astype(np.float16).astype(np.float64)
    return scale, np.rint(-low / scale)


def quantise(weight, bits=4, activations=None, order=None):
    """Codes, scales, zero points and groups. With activations, GPTQ's error compensation."""
    columns = weight.shape[1]
    order = np.arange(columns) if order is None else order
    weight, spread = weight[:, order].astype(np.float64), np.eye(columns)
    if activations is not None:
        hessian = activations[:, order].T @ activations[:, order]
        hessian += 0.01 * np.mean(np.diag(hessian)) * np.eye(columns)
        spread = np.linalg.cholesky(np.linalg.inv(hessian)).T
    codes, grids = np.zeros(weight.shape, np.int64), []
    for j in range(columns):
        if j % GROUP == 0:
            grids.append(_grid(weight[:, j : j + GROUP], bits))
        scale, zero = grids[-1]
        codes[:, j] = np.clip(np.rint(weight[:, j] / scale) + zero, 0, 2**bits - 1)
        error = (weight[:, j] - (codes[:, j] - zero) * scale) / spread[j, j]
        weight[:, j:] -= np.outer(error, spread[j, j:])
    scales, zeros = np.array(grids).transpose(1, 2, 0)
    back = np.argsort(order)
    return codes[:, back], scales, zeros.astype(np.int64), back // GROUP


def correlated_activations(columns, seed=0):
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    return random.normal(size=(4 * columns, columns)) @ mixing


def pack(codes, bits=4):
    """Each row as one little-endian integer with the first code lowest, cut into int32 words."""
    size = codes.shape[1] * bits // 8
    rows = (
        sum(code % 2**bits << bits * at for at, code in enumerate(row)) for row in codes.tolist()
    )
    return np.stack([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in rows])


def as_gptq(codes, scales, zeros, groups, bits=4):
    return {
        "qweight": pack(codes, bits).T.copy(),
        "qzeros": pack(zeros.T - 1, bits),
        "scales": scales.T.astype(np.float16).copy(),
        "g_idx": groups.astype(np.int32),
    }


def as_awq(codes, scales, zeros, groups, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    def packed(values):
        return pack(values.T.reshape(-1, 8)[:, order].reshape(values.T.shape))

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T.astype("f2")}


def decode(codes, scales, zeros, groups):
    return ((codes - zeros[:, groups]) * scales[:, groups]).astype(np.float32)


def checkpoint(weights, parts_of):
    """The weights with each projection replaced by `parts_of(name, weight)`."""
    stored = {}
    for name, weight in weights.items():
        if is_projection(name):
            layer = name.removesuffix("weight")
            stored |= {layer + part: each for part, each in parts_of(name, weight).items()}
        else:
            stored[name] = weight
    return stored


def with_moved_scales(weights, seed=0):
    """The same function, with factors moved across every place that AWQ uses."""
    moved, random = dict(weights), np.random.default_rng(seed)
    for block in sorted({name.rpartition(".mlp")[0] for name in weights if ".mlp" in name}):
        for before, after in (
            ("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
            ("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
            ("mlp.up_proj", ("mlp.down_proj",)),
            ("self_attn.v_proj", ("self_attn.o_proj",)),
        ):
            factors = np.exp(random.normal(0, 0.35, len(moved[f"{block}.{before}.weight"])))
            for name in {f"{block}.{before}.weight", f"{block}.{before}.bias"} & moved.keys():
                moved[name] = (moved[name].T / factors).T.astype(np.float32)
            if "v_proj" in before:
                factors = factors.reshape(-1, HEAD).repeat(2, 0).ravel()
            for name in (f"{block}.{each}.weight" for each in after):
                moved[name] = (moved[name] * factors).astype(np.float32)
    return moved


def found(candidate, reference, *arguments, **options):
    """The verdict, the culprit and the leading cause."""
    result = lab.check_weights(candidate, reference, *arguments, **options)
    return result.verdict, result.culprit, next((cause.name for cause in result.causes), None)


RIGHT = ("rounding", None, None)
