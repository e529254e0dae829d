"""The types of the tensors after one of ONNX Runtime's own ops, where ONNX's inference stops."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from onnxruntime.capi._pybind_state import get_all_operator_schema

from lab.frontends.onnx.loading.graph import Node

_MIXED = ("If", "Loop", "Scan")  # one type variable stands for tensors of any types


def with_types_passed_on(nodes: Iterable[Node], known: Mapping[str, int]) -> dict[str, int]:
    """An output has the type of an input that shares its type variable in the op's schema."""
    types = dict(known)
    for node in nodes:
        missing = [name for name in node.outputs if name and name not in types]
        if not missing or node.op in _MIXED:
            continue
        if not (schema := _schemas().get((node.proto.domain, node.proto.op_type))):
            continue
        read = zip(schema.inputs, node.inputs, strict=False)
        bound = {slot.typeStr: types[name] for slot, name in read if name in types}
        slots = schema.outputs
        for index, name in enumerate(node.outputs):
            variable = slots[min(index, len(slots) - 1)].typeStr  # the last may be variadic
            code = node.attributes.get("to") if node.op == "Cast" else bound.get(variable)
            if name in missing and code:
                types[name] = code
    return types


@cache
def _schemas() -> dict[tuple[str, str], Any]:
    """The newest of each op."""
    ordered = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {(schema.domain, schema.name): schema for schema in ordered}
