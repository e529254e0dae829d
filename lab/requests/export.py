"""The request to export a net, or to check an ONNX file."""

from typing import Any, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic
from lab.requests.comparison import TENSOR_SUFFIXES

NetName = Literal[
    "lenet5", "batch_norm", "pool_argmax", "depthwise_relu6", "deepfm", "encoder", "resnet18"
]
Fault = Literal[
    "none",
    "padding",
    "epsilon",
    "swapped_weight",
    "transposed_weight",
    "wrong_axis",
    "dropped_bias",
]

_FILES, _EXPORT, _DATA = "Your model", "Export options", "Data"
DATA_SUFFIXES = (".data", ".onnx_data", ".bin", ".pb", ".weights")
_OF_BUILT_IN = {
    "net",
    "data",
    "argmax",
    "opset",
    "exporter",
    "fold",
    "dynamic_batch",
    "weights_as_inputs",
}


def _upstream(title: str, about: str, net: str, **fields: Any) -> Preset:
    return Preset(
        title=title, about=about, fields={"net": net, "data": "upstream", **fields}, upstream=True
    )


class Export(Request):
    """Export a net to ONNX, or bring your own file, and see whether a runtime computes what it
    should. If not, the lab points at the one node that is wrong."""

    kind = "export"
    title = "ONNX export"
    presets: ClassVar[dict[str, Preset]] = {
        "batch_norm": _upstream(
            "Export: batch norm",
            "Exported while training; the file uses running statistics.",
            "batch_norm",
        ),
        "lenet5": _upstream(
            "Export: LeNet5",
            "Run on ones, then with every weight set to one.",
            "lenet5",
            weights_as_inputs=True,
        ),
        "pool_argmax": _upstream(
            "Export: pool with argmax", "The net whose upstream export cannot run.", "pool_argmax"
        ),
        "depthwise_relu6": _upstream(
            "Export: depthwise and ReLU6", "A grouped convolution, clipped at 6.", "depthwise_relu6"
        ),
        "deepfm": _upstream("Export: DeepFM ops", "Two inputs, one of them integer.", "deepfm"),
        "planted_fault": Preset(
            title="Find a wrong axis",
            about="A softmax over the wrong axis, in an fp16 transformer layer.",
            fields={"net": "encoder", "fault": "wrong_axis", "precision": "fp16"},
        ),
        "int8_resnet": Preset(
            title="Rank ResNet-18's int8 layers",
            about="Which layer costs the most when quantised. Downloads 47 MB once.",
            fields={"net": "resnet18", "precision": "int8_qdq"},
        ),
    }

    net: NetName = setting(
        "lenet5",
        "Net",
        "The first five are those of MindSpore's export test. encoder: one transformer layer. "
        "resnet18: pretrained, on a photo.",
    )
    precision: Literal["unchanged", "fp16", "int8_dynamic", "int8_qdq"] = setting(
        "unchanged",
        "Convert to",
        "Converts the file with ONNX Runtime's own tools before the check.",
    )
    fault: Fault = setting(
        "none", "Plant a fault", "Spoils one node of the file, for the lab to find."
    )
    backend: str = setting(
        "onnxruntime",
        "Runtime",
        "openvino chooses its own precision. Any installed provider of ONNX Runtime can be named "
        "too, such as CUDAExecutionProvider.",
        options=("onnxruntime", "openvino", "openvino-fp32"),
        max_length=100,
    )
    arithmetic: str | Arithmetic | None = setting(
        None,
        "Also emulate",
        "Runs the graph in this arithmetic too, which shows the overflow that a CPU hides.",
        options=ARITHMETICS,
    )

    model: str | None = setting(
        None,
        "Model",
        "An ONNX file to check in place of the net.",
        group=_FILES,
        suffixes=[".onnx"],
    )
    model_data: str | None = setting(
        None,
        "Its weights",
        "The .onnx.data file that the exporter wrote beside the model, if it wrote one.",
        group=_FILES,
        suffixes=DATA_SUFFIXES,
        data_of="model",
    )
    reference: str | None = setting(
        None,
        "Reference",
        "The file that it should agree with, such as the float original. By default, its own "
        "meaning in float64.",
        group=_FILES,
        suffixes=[".onnx"],
    )
    reference_data: str | None = setting(
        None,
        "The reference's weights",
        "Its .onnx.data file, if it has one.",
        group=_FILES,
        suffixes=DATA_SUFFIXES,
        data_of="reference",
    )
    inputs: str | None = setting(
        None,
        "Inputs",
        "Tensors named as the model's inputs. By default they are made to suit it.",
        group=_FILES,
        suffixes=(".npy", ".pb", *TENSOR_SUFFIXES),
    )
    other_inputs: str | None = setting(
        None,
        "Inputs of another size",
        "By default the lab resizes the first inputs along the model's dynamic axes.",
        group=_FILES,
        suffixes=(".npy", ".pb", *TENSOR_SUFFIXES),
    )

    opset: int = setting(18, "Opset", "The version of ONNX's ops.", group=_EXPORT, ge=11, le=99)
    exporter: Literal["torchscript", "dynamo"] = setting(
        "torchscript", "Exporter", "dynamo is torch's newer one, and takes seconds.", group=_EXPORT
    )
    fold: bool = setting(
        True, "Fold batch norms", "Into the convolutions before them.", group=_EXPORT
    )
    dynamic_batch: bool = setting(
        False, "Dynamic batch", "The file is then tried at a second size too.", group=_EXPORT
    )
    weights_as_inputs: bool = setting(
        False,
        "Weights as inputs",
        "A caller may then override them. The file is also run with every one set to one.",
        group=_EXPORT,
    )
    argmax: Literal["dropped", "mindspore", "onnx", "pytorch"] = setting(
        "dropped",
        "Pool indices",
        "A second output, counted through each sample (mindspore), the batch (onnx) or each plane "
        "(pytorch).",
        group=_EXPORT,
    )

    data: Literal["random", "upstream"] = setting(
        "random", "Weights and inputs", "Upstream's constant data hides most faults.", group=_DATA
    )
    fault_node: str = setting(
        "",
        "Node for the fault",
        "Its name. By default, one in the middle.",
        group=_DATA,
        max_length=1000,
    )
    seed: int = setting(0, "Seed", "Fixes every random draw.", group=_DATA, ge=0, lt=2**32)

    @field_validator("arithmetic")
    @classmethod
    def _known(cls, value: str | Arithmetic | None) -> str | Arithmetic | None:
        if value is not None:
            get_arithmetic(value)
        return value

    @model_validator(mode="after")
    def _has_something_to_check(self) -> Self:
        if self.reference and not self.model:
            raise ValueError("model: a reference needs a model to compare with it. Give one too.")
        if self.other_inputs and not self.inputs:
            raise ValueError("inputs: those of another size need the first ones. Give them too.")
        for field in ("model", "reference"):
            if getattr(self, f"{field}_data") and not getattr(self, field):
                raise ValueError(f"{field}: a data file holds only weights. Give its .onnx too.")
        return self

    def applies(self, field: str) -> bool:
        if field in _OF_BUILT_IN and self.model:
            return False
        return {
            "argmax": self.net == "pool_argmax",
            "data": self.net not in ("encoder", "resnet18"),
            "other_inputs": bool(self.inputs),
            "fault_node": self.fault != "none",
        }.get(field, True)
