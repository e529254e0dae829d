"""The ways to quantise one ONNX node. Each writes its nodes, and computes the same in torch.

Integer products multiply unsigned activations by signed weights. x86 without VNNI clips the sum of
each two neighbouring products to 16 bits, so weights are scaled until no such sum can overflow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import ml_dtypes
import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from lab.arithmetic.weights import WeightFormat
from lab.frontends.onnx.loading.graph import Array
from lab.planning.rewriting import Writer
from lab.planning.sites import Site

Compute = Callable[[Tensor, Tensor], Tensor]
"""A site's result from its input and its weight's rows."""

INT8 = WeightFormat.of("int8")
_TINY = 1e-20


class Recipe(Protocol):
    def simulate(self, site: Site, x: Tensor, compute: Compute) -> Tensor: ...

    def write(self, site: Site, out: Writer) -> None:
        """Append nodes, of which the last gives the site's result."""


@dataclass(frozen=True)
class IntegerMatMul:
    """Weights scaled by channel, and activations scaled as they come."""

    smoothed: bool = False  # outliers' scale is moved into the weights
    per_token: bool = False
    unsigned: bool = False  # weights, which are safe with all eight bits but multiply more slowly

    def simulate(self, site: Site, x: Tensor, compute: Compute) -> Tensor:
        factors = site.smoothing() if self.smoothed else torch.ones(())
        x = x / factors
        sizes = x.abs().amax(-1, keepdim=True).clamp(min=_TINY) if self.per_token else 1.0
        x = x / sizes
        x = _quantised(x, (min(float(x.min()), 0), max(float(x.max()), 0)))
        return compute(x * sizes, torch.mul(*_codes(site.rows * factors, self.unsigned)))

    def write(self, site: Site, out: Writer) -> None:
        name, x, rows = site.node.name, site.node.inputs[0], site.rows
        if self.smoothed:
            factors = site.smoothing()
            x = out.add("Mul", [x, out.constant(f"{name}/smoothing", 1 / factors.numpy())], name)
            rows = rows * factors
        if self.per_token:
            sizes = _largest_in_rows(x, name, out)
            x = out.add("Div", [x, sizes], name)
        out.add("DynamicQuantizeLinear", [x], name, results=3)
        x, step, zero = out.nodes[-1].output
        codes, scales, zeros = _write_weight(site, rows, out, self.unsigned)
        sums = out.add("MatMulInteger", [x, codes, zero, zeros], name)
        steps = out.add("Mul", [step, scales], name)
        y = out.add("Mul", [out.add("Cast", [sums], name, to=TensorProto.FLOAT), steps], name)
        _add_bias(site, out.add("Mul", [y, sizes], name) if self.per_token else y, out)


class IntegerConv:
    """With fixed ranges, since the runtime's convolution of dynamic integers is slow."""

    def simulate(self, site: Site, x: Tensor, compute: Compute) -> Tensor:
        rows = torch.mul(*_codes(site.rows.view(site.weight.shape)))
        y = compute(_quantised(x, site.input_range), rows)
        stored = _quantised(y, site.output_range)
        return stored.where(y > 0, y) if site.is_rectified else stored

    def write(self, site: Site, out: Writer) -> None:
        node, name = site.node, site.node.name
        of_x, of_y = (
            [out.constant(f"{name}/{side}_{part}", v) for part, v in _coding(limits).items()]
            for side, limits in (("x", site.input_range), ("y", site.output_range))
        )
        weight = _write_weight(site, site.rows.view(site.weight.shape), out)
        inputs = [out.add("QuantizeLinear", [node.inputs[0], *of_x], name), *of_x, *weight, *of_y]
        if site.bias is not None:
            steps = out.weights[of_x[0]].astype(np.float64) * out.weights[weight[1]]
            codes = np.rint(site.bias / steps).clip(-(2**30), 2**30).astype(np.int32)
            inputs.append(out.constant(f"{name}/bias", codes))
        y = out.add("QLinearConv", inputs, name, **node.attributes)
        out.add("DequantizeLinear", [y, *of_y], name)


@dataclass(frozen=True)
class StoredWeights:
    """Weights in int8 or bf16, and float32 products."""

    format: WeightFormat = INT8

    def simulate(self, site: Site, x: Tensor, compute: Compute) -> Tensor:
        return compute(x, self.format.rounded(site.rows))

    def write(self, site: Site, out: Writer) -> None:
        node, name = site.node, site.node.name

        def stored(part: str, values: Array) -> str:
            """In the layout that the node reads. Of a table, only the rows that it looks up."""
            kept = out.constant(f"{name}/{part}", values.T if site.kind == "matmul" else values)
            return out.add("Gather", [kept, node.inputs[1]], name) if site.kind == "table" else kept

        # A cast and a product, as the runtime would turn DequantizeLinear into integer products.
        if self.format.is_integer:
            codes, scales = (part.numpy() for part in self.format.encode(site.rows))
            narrow = stored("codes", codes.astype(np.int8).reshape(site.weight.shape))
            steps = stored("scales", scales.reshape(-1, *[1] * (site.weight.ndim - 1)))
            weight = out.add("Cast", [narrow], name, to=TensorProto.FLOAT)
            weight = out.add("Mul", [weight, steps], name)
        else:
            narrow = stored("weight", site.weight.astype(ml_dtypes.bfloat16))
            weight = out.add("Cast", [narrow], name, to=TensorProto.FLOAT)
        if site.kind == "matmul":
            _add_bias(site, out.add("MatMul", [node.inputs[0], weight], name), out)
        elif site.kind == "conv":
            out.add("Conv", [node.inputs[0], weight, *node.inputs[2:]], name, **node.attributes)


@dataclass(frozen=True)
class FourBitMatMul(StoredWeights):
    """ONNX Runtime's `MatMulNBits`, whose products stay in float32."""

    def write(self, site: Site, out: Writer) -> None:
        name, (rows, length) = site.node.name, site.weight.shape
        codes, scales = self.format.encode(site.rows)
        nibbles = (codes + 8).to(torch.uint8).numpy()
        packed = out.constant(f"{name}/codes", nibbles[..., ::2] | nibbles[..., 1::2] << 4)
        inputs = [site.node.inputs[0], packed, out.constant(f"{name}/scales", scales[..., 0])]
        sizes = {"K": length, "N": rows, "bits": 4, "block_size": self.format.block}
        _add_bias(site, out.add("MatMulNBits", inputs, name, domain="com.microsoft", **sizes), out)


def _codes(weight: Tensor, unsigned: bool = False) -> tuple[Tensor, Tensor]:
    """Codes about zero as rows, and a scale for each row.

    Two signed neighbours add up to at most 128, so that 255 times their sum fits 16 bits. That
    costs less than the usual cure, seven-bit weights. A convolution's channels go first or last.
    """
    rows = weight.flatten(1)
    orders = () if unsigned else (rows, weight.movedim(1, -1).flatten(1))
    sizes = torch.cat([rows, *(each[:, 1:] + each[:, :-1] for each in orders)], 1).abs()
    scales = sizes.amax(1, keepdim=True) / 127
    scales = scales.where(scales > 0, 1)
    return (rows / scales).round_(), scales


def _write_weight(site: Site, weight: Tensor, out: Writer, unsigned: bool = False) -> list[str]:
    """The names of its codes, scales and zero points."""
    codes, scales = _codes(weight, unsigned)
    zero, dtype = (128, torch.uint8) if unsigned else (0, torch.int8)
    codes = (codes + zero).to(dtype).view(weight.shape)
    parts = {
        "codes": codes.T if site.kind == "matmul" else codes,
        "scales": scales.flatten(),
        "zero_points": torch.full([len(codes)], zero, dtype=dtype),
    }
    return [out.constant(f"{site.node.name}/{part}", values) for part, values in parts.items()]


def _coding(limits: tuple[float, float]) -> dict[str, np.generic]:
    scale = max((limits[1] - limits[0]) / 255, _TINY)
    return {"scale": np.float32(scale), "zero_point": np.uint8(round(-limits[0] / scale))}


def _quantised(values: Tensor, limits: tuple[float, float]) -> Tensor:
    if not np.isfinite(limits).all():
        return values * torch.nan
    scale, zero = map(float, _coding(limits).values())
    return (values / scale).round_().clamp_(-zero, 255 - zero).mul_(scale)


def _largest_in_rows(x: str, name: str, out: Writer) -> str:
    sizes = out.add("Abs", [x], name)
    if out.graph.opsets[""] >= 18:
        largest = out.add("ReduceMax", [sizes, out.constant(f"{name}/axes", [-1])], name)
    else:
        largest = out.add("ReduceMax", [sizes], name, axes=[-1])
    return out.add("Max", [largest, out.constant(f"{name}/tiny", np.float32(_TINY))], name)


def _add_bias(site: Site, y: str, out: Writer) -> None:
    if site.bias is not None:
        out.add("Add", [y, out.constant(f"{site.node.name}/bias", site.bias)], site.node.name)
