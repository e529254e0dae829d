"""A right case and a bug for each allowance that only ONNX needs. The ledger's tests run them."""

import numpy as np

import lab
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.runtimes.base import OnnxRuntime
from lab.frontends.onnx.runtimes.session import RefusalError
from tests.onnx_files.models import parsed

PORTS = "(float[3,4] x) => (float[3,4] y)"


def outputs_only(bug):
    class Closed(OnnxRuntime):
        def observe(self, graph, feeds):
            raise RefusalError("it hides its tensors")

    model = parsed(PORTS, f"a = {'Erf' if bug else 'Tanh'}(x) y = Exp(a)")
    reference = parsed(PORTS, "a = Tanh(x) y = Exp(a)")
    return lab.check_onnx(model, reference=reference, backend=Closed())


def opaque_kernel(bug):
    model, reference = (parsed(PORTS, f"y = Celu<alpha = {a}>(x)") for a in (1 + bug / 1e3, 1.0))
    return lab.check_onnx(model, reference=reference)


def harmless_clamp(bug):
    body = "a = Add(x, big) " + ("b = Abs(a) y = Log(b)" if bug else "y = Softmax(a)")
    model = parsed(PORTS, body, big=np.float32([0, 0, 0, -1e30]))
    return lab.check_onnx(converted(model, "fp16", {}), reference=model)
