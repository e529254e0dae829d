"""A torch module as one checked ONNX file."""

import io
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import onnx
import torch
from torch import Tensor, nn

from lab.arithmetic.internals import without_graph_dumps
from lab.errors import LabError, first_line
from lab.files.writing import atomic_write
from lab.frontends.onnx.exporting.ports import (
    FIRST_OUTPUT,
    call,
    flatten_ports,
    is_flat,
    keywords_for,
    output_tensors,
    parameter_names,
)
from lab.frontends.pytorch.copies import copy_module
from lab.requests.base import Settings, suggestion

Axes = dict[str, dict[int, str]]

_OLDEST_DYNAMO_OPSET = 18
_KEPT_METADATA = "pkg.torch.onnx.name_scopes"  # module names; the rest has paths of source files


class Options(Settings):
    """How to export. See `export`."""

    opset: int = 18
    dynamic_axes: dict[str, dict[int, str] | tuple[int, ...]] | None = None
    fold: bool = True
    weights_as_inputs: bool = False
    input_names: tuple[str, ...] | None = None
    output_names: tuple[str, ...] | None = None
    exporter: Literal["dynamo", "torchscript"] | None = None


def export(module: nn.Module, inputs: Any, path: str | PathLike[str], **options: Any) -> Path:
    """Write the module's inference form as one checked ONNX file, and return its path.

    `inputs` is an example: a tensor or array, a tuple of them, or a dict by name. The module is
    left as it was, and an earlier file survives a failed export. The options are:

    - `opset`: 18 by default.
    - `dynamic_axes`: such as `{"x": {0: "batch"}}` or `{"x": [0]}`.
    - `fold`: whether batch norms are folded into the convolutions before them. On by default.
    - `weights_as_inputs`: list the weights, unfolded, as inputs that a caller may override.
    - `input_names`, `output_names`: by default those of `forward`'s arguments, and `output`.
      Further tensors of a dict or an object, such as a key-value cache, are named by their paths.
    - `exporter`: `"dynamo"`, the default from opset 18, or the faster `"torchscript"`.
    """
    atomic_write(path, export_bytes(module, inputs, **options))
    return Path(path)


def export_bytes(module: nn.Module, inputs: Any, **options: Any) -> bytes:
    """The file that `export` writes."""
    chosen = Options(**options)
    exporter = chosen.exporter or (
        "dynamo" if chosen.opset >= _OLDEST_DYNAMO_OPSET else "torchscript"
    )
    copied = evaluation_copy(module)
    keywords: tuple[str, ...] = ()
    if isinstance(inputs, Mapping):
        keywords = keywords_for(copied, list(inputs))
        chosen = chosen.replace(input_names=chosen.input_names or tuple(inputs))
        inputs = tuple(inputs.values())
    arguments = _name_inputs(copied, inputs, chosen.input_names)
    with _blaming(exporter, chosen.opset):
        # On copies, since a call may change the module or its inputs.
        result = call(evaluation_copy(module), [t.clone() for t in arguments.values()], keywords)
    if not output_tensors(result):
        raise LabError("The module returns no tensor, so there is nothing to export.")
    names = chosen.output_names or _default_output_names(result, arguments)
    chosen = chosen.replace(output_names=names)
    axes = _dynamic_axes(chosen, arguments, {*names, *output_tensors(result)} - arguments.keys())
    if (keywords or not is_flat(result)) and not isinstance(copied, torch.jit.ScriptModule):
        flatten_ports(copied, len(arguments), keywords)
    # With gradients, dynamo traces another attention kernel than it then lowers, and T5 fails.
    no_gradients = torch.no_grad if exporter == "dynamo" and not is_flat(result) else nullcontext
    with _blaming(exporter, chosen.opset), no_gradients():
        model = _EXPORTERS[exporter](copied, arguments, axes, chosen)
        _strip_paths(model)
        if chosen.weights_as_inputs:
            _list_weights(model.graph)
        data: bytes = model.SerializeToString()
        onnx.checker.check_model(data, full_check=True)
    written = next(entry.version for entry in model.opset_import if not entry.domain)
    if written != chosen.opset:
        raise LabError(
            f"opset: the {exporter} exporter cannot write this module at opset {chosen.opset}. "
            f"Use opset {written}, or the other exporter."
        )
    return data


@contextmanager
def _blaming(exporter: str, opset: int) -> Iterator[None]:
    """Run the user's module quietly and leave the generator alone. Any failure is a LabError."""
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        raise LabError(
            f"The {exporter} exporter failed at opset {opset}: {root_cause(error)} "
            "Check that the module runs on these inputs, or try another opset or exporter."
        ) from None


def evaluation_copy(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode: exporters change flags and statistics of what they are given."""
    if not isinstance(module, nn.Module):
        raise LabError(f"Give a torch.nn.Module, not a {type(module).__name__}.")
    return _uncompiled(copy_module(module)).eval()


def _uncompiled(module: nn.Module) -> nn.Module:
    """Without the wrappers of `torch.compile`, which cannot be traced. Changes its argument."""
    module = getattr(module, "_orig_mod", module)
    for name, child in list(module.named_children()):
        if (plain := _uncompiled(child)) is not child:
            module.add_module(name, plain)
    return module


def _default_output_names(result: Any, inputs: Collection[str]) -> tuple[str, ...]:
    later = [] if is_flat(result) else list(output_tensors(result))[1:]
    taken = {FIRST_OUTPUT, *inputs}
    return (FIRST_OUTPUT, *(f"{FIRST_OUTPUT}.{name}" if name in taken else name for name in later))


def _name_inputs(module: nn.Module, inputs: Any, names: Sequence[str] | None) -> dict[str, Tensor]:
    known = parameter_names(module)
    values = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    if names is None:
        names = [*known, *(f"input_{i}" for i in range(len(known), len(values)))][: len(values)]
    if len(set(names)) != len(values):
        raise LabError(f"input_names: give {len(values)} different names, one for each input.")
    try:
        tensors = [torch.asarray(value, copy=True, requires_grad=False) for value in values]
    except (TypeError, RuntimeError, ValueError) as error:
        raise LabError(f"inputs: give tensors or arrays of numbers: {first_line(error)}.") from None
    return dict(zip(names, tensors, strict=True))


def _dynamic_axes(options: Options, arguments: dict[str, Tensor], outputs: Collection[str]) -> Axes:
    """The inputs' dynamic axes. Those of the outputs follow from them."""
    axes: Axes = {}
    for name, given in (options.dynamic_axes or {}).items():
        if name in outputs:
            continue
        if name not in arguments:
            raise LabError(f"dynamic_axes: {name!r} is no input. {suggestion(name, arguments)}")
        rank = arguments[name].ndim
        if not isinstance(given, dict):
            given = {axis: "batch" if axis == 0 else f"{name}_{axis % rank}" for axis in given}
        if any(not -rank <= axis < rank for axis in given):
            raise LabError(f"dynamic_axes: {name!r} has only {rank} axes. Count them from 0.")
        axes[name] = {axis % rank: label for axis, label in given.items()}
    return axes


def _with_torchscript(
    module: nn.Module, arguments: dict[str, Tensor], axes: Axes, options: Options
) -> onnx.ModelProto:
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(arguments.values()),
        file,  # type: ignore[arg-type]
        dynamo=False,
        opset_version=options.opset,
        input_names=list(arguments),
        output_names=list(options.output_names or ()),
        dynamic_axes=axes,
        do_constant_folding=options.fold and not options.weights_as_inputs,
        keep_initializers_as_inputs=options.weights_as_inputs,  # or equal weights would be merged
    )
    return onnx.load_from_string(file.getvalue())


def _with_dynamo(
    module: nn.Module, arguments: dict[str, Tensor], axes: Axes, options: Options
) -> onnx.ModelProto:
    examples, shapes = [], torch.export.ShapesCollection()
    for name, tensor in arguments.items():
        dynamic = axes.get(name, {})
        # Tracing takes an axis of size 1 for a constant.
        example = tensor.expand(
            [max(n, 2) if i in dynamic else n for i, n in enumerate(tensor.shape)]
        )
        examples.append(example.contiguous())
        shapes[examples[-1]] = dict(dynamic)
    program = torch.onnx.export(
        module,
        tuple(examples),
        dynamo=True,
        verbose=False,
        opset_version=options.opset,
        input_names=list(arguments),
        output_names=list(options.output_names or ()),
        dynamic_shapes=shapes.dynamic_shapes(module, tuple(examples)) if axes else None,
        optimize=options.fold and not options.weights_as_inputs,
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    return model


_EXPORTERS = {"torchscript": _with_torchscript, "dynamo": _with_dynamo}


@contextmanager
def quietly() -> Iterator[None]:
    """Exporters warn of their own deprecations and of packages that the module does not use."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), without_graph_dumps():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{first_line(error).rstrip('.')}."


def _strip_paths(message: Any) -> None:
    """Remove stack traces and descriptions from a model, at every depth."""
    for field, value in message.ListFields():
        if field.name == "doc_string":
            message.ClearField(field.name)
        elif field.name == "metadata_props":
            for entry in [entry for entry in value if entry.key != _KEPT_METADATA]:
                value.remove(entry)
        elif field.message_type is not None and field.message_type.name != "TensorProto":
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip_paths(part)


def _list_weights(graph: onnx.GraphProto) -> None:
    listed = {port.name for port in graph.input}
    graph.input.extend(
        onnx.helper.make_tensor_value_info(weight.name, weight.data_type, list(weight.dims))
        for weight in graph.initializer
        if weight.name not in listed
    )
