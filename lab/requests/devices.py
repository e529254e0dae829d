"""The matrix units of NVIDIA's GPUs, as parameters of one model.

The parameters are from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", and from
Xie et al., "MMA-Sim". A row's `recorded` names the accumulators for which the tests reproduce
results of that very device.
"""

from typing import NamedTuple


class Row(NamedTuple):
    """The unit that some devices have for some inputs."""

    devices: tuple[str, ...]
    inputs: tuple[str, ...]
    terms: int
    alignment_bits: int
    floors: dict[str, int]  # by accumulator
    recorded: tuple[str, ...] = ()
    sum_bits: int = 23
    warp: bool = False
    group: int = 1
    caveat: str = ""


DEVICES = {
    "v100": "V100",
    "t4": "T4",
    "a100": "A100",
    "a2": "A2",
    "ada": "Ada",
    "l40s": "L40S",
    "h100": "H100",
    "h200": "H200",
    "b200": "B200",
}

_AMPERE_ON = ("a100", "a2", "ada", "l40s")
_HOPPER = ("h100", "h200")
_HOPPER_ON = (*_HOPPER, "b200")
_FP8 = ("e4m3", "e5m2")
_MX = ("mxfp8", "mxfp8-e5m2", "mxfp6", "mxfp6-e2m3")
_FP32, _FP16, _BOTH = ("fp32",), ("fp16",), ("fp32", "fp16")
_TURING_FLOORS = {"fp32": -132, "fp16": -20}
_HOPPER_FLOORS = {"fp32": -133, "fp16": -21}
_HALF_BLOCK = "The recordings fill half a block."
_FROM_ZERO = "The recordings start from a zero sum."

UNITS = (
    Row(("v100",), ("fp16",), 4, 23, {"fp32": -131, "fp16": -19}, _BOTH),
    Row(("t4",), ("fp16",), 8, 24, _TURING_FLOORS),
    Row(_AMPERE_ON, ("fp16",), 8, 24, _TURING_FLOORS, _BOTH),
    Row(_AMPERE_ON, ("bf16",), 8, 24, {"fp32": -132}, _FP32),
    Row(_AMPERE_ON, ("tf32",), 4, 24, {"fp32": -132}, _FP32),
    Row(("ada",), _FP8, 16, 13, _TURING_FLOORS, _BOTH, sum_bits=13),
    Row(("l40s",), _FP8, 16, 13, _TURING_FLOORS, _FP32, sum_bits=13),
    Row(_HOPPER_ON, ("fp16",), 16, 25, _HOPPER_FLOORS, _BOTH),
    Row(_HOPPER_ON, ("bf16",), 16, 25, {"fp32": -133}, _FP32),
    Row(_HOPPER_ON, ("tf32",), 8, 25, {"fp32": -133}, _FP32, caveat=_HALF_BLOCK),
    Row(_HOPPER, _FP8, 32, 13, _HOPPER_FLOORS, _FP32, sum_bits=13, caveat=_FROM_ZERO),
    Row(_HOPPER, _FP8, 16, 25, _HOPPER_FLOORS, _FP16, warp=True),
    Row(("b200",), _FP8, 16, 25, _HOPPER_FLOORS, _BOTH, warp=True),
    Row(("b200",), (*_FP8, "e3m2", "e2m3", "e2m1"), 32, 25, _HOPPER_FLOORS),
    Row(("b200",), _MX, 32, 25, {"fp32": -133}),
    Row(("b200",), ("mxfp4", "nvfp4"), 64, 35, {"fp32": -139}, group=16),
)
