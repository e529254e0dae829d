"""A slice of benchmarks/onnx_models.py."""

import onnx
import pytest

import lab
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.planting import plant
from lab.frontends.onnx.loading.reading import read_graph
from lab.ops import resnet
from tests.onnx_files.minilm import ONNX_REPOSITORY, SENTENCES
from tests.onnx_files.models import exported, flagged, notes
from tests.onnx_files.restoring import output_error, with_float_node

pytestmark = pytest.mark.network


def fixed(path):
    """MiniLM at the sentences' size, which spares the second trial."""
    model = onnx.load(path)
    for port in model.graph.input:
        for axis, size in zip(
            port.type.tensor_type.shape.dim, SENTENCES[port.name].shape, strict=True
        ):
            axis.dim_value = size
    return model


def test_only_the_planted_node_of_resnet_is_flagged(download):
    download(resnet.REPOSITORY, "model.safetensors")
    module, feeds = resnet.pretrained_resnet18(), {"x": resnet.photo()[..., :96, :96].numpy()}
    model, name = plant(read_graph(exported(module, feeds)), "padding")
    result = lab.check_onnx(model, feeds, module)
    assert (result.culprit, flagged(result)) == (name, [name])


def test_minilm_in_fp16_is_rounding_and_its_clamps_are_notes(download):
    original = fixed(download(ONNX_REPOSITORY, "onnx/model.onnx"))
    result = lab.check_onnx(converted(original, "fp16", SENTENCES), SENTENCES, original)
    assert (result.verdict, flagged(result)) == ("rounding", [])
    assert "clamped" in notes(result)


def test_restoring_the_top_layer_of_quantised_minilm_helps(download):
    original = fixed(download(ONNX_REPOSITORY, "onnx/model.onnx"))
    quantised = fixed(download(ONNX_REPOSITORY, "onnx/model_quantized.onnx"))
    rows = lab.check_onnx(quantised, SENTENCES, original).exhibit("ranking").rows
    layers = [row[0] for row in rows[:3] if row[1] == "MatMulInteger"]
    left = [
        output_error(with_float_node(quantised, original, n), original, SENTENCES) for n in layers
    ]
    assert layers[0] == rows[0][0]
    assert left[0] == min(left) < 0.8 * output_error(quantised, original, SENTENCES)
