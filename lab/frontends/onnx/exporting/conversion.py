"""A float model converted to fp16 or int8 by ONNX Runtime's own tools."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import onnx

from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, first_line
from lab.frontends.onnx.exporting.export import quietly
from lab.frontends.onnx.interpreting.runs import attempt
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.loading.reading import read_graph


def converted(
    model: onnx.ModelProto,
    precision: str,
    calibration: Feeds,
    skip: Sequence[str] = (),
    **options: Any,
) -> onnx.ModelProto:
    """A copy in `fp16`, `int8_dynamic` or `int8_qdq`, but for the nodes to `skip`.

    Its inputs and outputs keep their types, and an attention mask stays in float. `options` go to
    the int8 quantiser.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    try:
        with quietly(), contextlib.redirect_stdout(io.StringIO()):
            if precision == "fp16":
                return _to_half(copy, skip)
            samples = None if precision == "int8_dynamic" else calibration
            skip = [*skip, *(_masking_nodes(model, samples) if samples else ())]
            return _to_int8(copy, samples, nodes_to_exclude=list(skip), **options)
    except Exception as error:
        raise LabError(
            f"precision: ONNX Runtime cannot convert this model to {precision}: "
            f"{first_line(error)}. Choose another precision."
        ) from None


def _masking_nodes(model: onnx.ModelProto, feeds: Feeds) -> list[str]:
    """Those that make or read a mask's huge values, which would ruin a calibrated range."""
    run = attempt(read_graph(model), feeds)
    masks = {name for name, x in run.values.items() if x.min(initial=0) <= -T.mask_from}
    return [node.name for node in run.graph.nodes if masks & {*node.reads, *node.outputs}]


def _to_half(model: onnx.ModelProto, skip: Sequence[str]) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half: onnx.ModelProto = convert_float_to_float16(
        model, keep_io_types=True, node_block_list=list(skip)
    )
    return half


def _to_int8(model: onnx.ModelProto, calibration: Feeds | None, **options: Any) -> onnx.ModelProto:
    from onnxruntime import quantization

    with TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        if calibration is None:
            quantization.quantize_dynamic(source, target, **options)
        else:
            reader = SimpleNamespace(get_next=iter([calibration, None]).__next__)
            quantization.quantize_static(source, target, reader, **options)
        return onnx.load(target)
