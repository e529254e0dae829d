"""Writes `recorded/`: one matrix as compressed-tensors and bitsandbytes store and decode it.

Run `python -m tests.weights.record` with both installed. The tests then need neither.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("recorded")
GROUPS = {"strategy": "group", "group_size": 32}
SCHEMES = {
    "int4": ("pack-quantized", {"num_bits": 4, **GROUPS}),
    "int4-asymmetric": ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}),
    "int3": ("pack-quantized", {"num_bits": 3, **GROUPS}),
    "int8-packed": ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
    "nvfp4": ("nvfp4-pack-quantized", "NVFP4A16"),
    "mxfp4": ("mxfp4-pack-quantized", "MXFP4A16"),
}


def compressed(weight, format, settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if isinstance(settings, str):
        scheme = preset_name_to_scheme(settings, ["Linear"])
    else:
        scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    arguments, state = scheme.weights, {"weight": weight}
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    low, high = groups.amin(-1), groups.amax(-1)
    if arguments.strategy == "tensor":
        low, high = low.min(), high.max()
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    found = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = found
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(state, scheme)
    return parts | {"decoded": compressor.decompress(dict(parts), scheme)["weight"]}


def bitsandbytes_layers(weight):
    sys.modules["kernels"] = None  # or its import would fetch a kernel from the hub
    import bitsandbytes as bnb

    for name, kind, nested in (
        ("nf4", "nf4", False),
        ("nested", "nf4", True),
        ("fp4", "fp4", False),
    ):
        layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, None, nested, kind)
        layer.load_state_dict({"weight": weight})
        layer.to("cpu")
        decoded = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        yield name, layer.state_dict() | {"decoded": decoded}
    layer = bnb.nn.Linear8bitLt(*weight.shape[::-1], False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    layer.to("cpu")
    decoded = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    yield "int8", layer.state_dict() | {"decoded": decoded}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    weight = torch.tensor(0.03 * np.random.default_rng(0).standard_t(6, (24, 128))).bfloat16()
    np.save(FOLDER / "source.npy", weight.float().numpy())
    files = {f"bnb-{name}": parts for name, parts in bitsandbytes_layers(weight.float())}
    files |= {f"ct-{name}": compressed(weight, *scheme) for name, scheme in SCHEMES.items()}
    for name, parts in files.items():
        parts["decoded"] = parts["decoded"].bfloat16()
        save_file({k: v.contiguous() for k, v in parts.items()}, FOLDER / f"{name}.safetensors")
