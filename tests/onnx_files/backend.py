"""ONNX's own node cases, run by the interpreter. One that needs a fallback counts as failed."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.rules import RULES


def declared_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    declared = {*RULES, "Constant"}
    return [
        case
        for case in cases
        if all(node.op_type in declared for node in case.model.graph.node)
        and all(map(holds_numbers, [*case.model.graph.input, *case.model.graph.output]))
    ]


def holds_numbers(port):
    return port.type.tensor_type.elem_type not in (0, onnx.TensorProto.STRING)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_case(case):
    """Raises unless every output has the right shape and values, at the case's own tolerance."""
    graph = read_graph(case.model)
    interpreter = Interpreter(graph)
    for inputs, outputs in case.data_sets:
        found = interpreter.run(dict(zip(graph.ports, map(as_array, inputs), strict=True)))
        assert not interpreter.fallbacks, "it needs a fallback"
        for actual, expected in zip(found.values(), map(as_array, outputs), strict=True):
            assert tuple(actual.shape) == expected.shape
            assert actual.is_floating_point() == ("float" in expected.dtype.name)
            with np.errstate(all="ignore"):
                stored = actual.numpy().astype(expected.dtype).astype(np.float64)
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(stored, expected.astype(np.float64), rtol, case.atol)


def failures(cases):
    failed = {}
    for case in cases:
        try:
            run_case(case)
        except Exception as error:
            failed[case.name] = " ".join(str(error).split())[:200]
    return failed
