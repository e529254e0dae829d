import torch

from lab.arithmetic import emulate
from lab.ops.case import make_case
from lab.ops.fake_quant import fake_quantise
from lab.ops.op import Source
from lab.requests import ConvBnFold


def check(recording):
    config = recording.config
    request = ConvBnFold(
        variants="two_conv",
        padding="valid",
        convention="mindspore_fold",
        epsilon=config["eps"],
        momentum=config["momentum"],
        quantiser={"bits": config["bits"], "stored_range": "initial"},
    )
    tensors = {name: recording.tensor(name) for name in ("x", "w", "label")}
    trained = new_layer_in_fp16(request.replace(training=True), tensors)
    # Much tighter than the recorded tolerance, which would pass with no quantiser at all.
    recording.expect("published_loss", trained["loss"], limit=1e-3)

    tensors = {name: recording.tensor(f"doc_{name}") for name in ("x", "w")}
    recording.expect("doc_y", new_layer_in_fp16(request, tensors)["y"])

    low, high = torch.tensor([-6.0, 6.0])
    quantised = fake_quantise(recording.tensor("doc_quant_x"), low, high, request.quantiser)
    recording.expect("doc_quant_y", quantised)


def new_layer_in_fp16(request, tensors):
    ones = torch.ones(len(tensors["w"]))
    norm = {"gamma": ones, "beta": 0 * ones, "running_mean": 0 * ones, "running_var": ones}
    case = make_case(request, Source("", tensors={**tensors, **norm}))
    with emulate("fp16"):
        return case.program(case.op.form("two_conv"))(torch.float32)
