"""The size of the reproducers of planted faults, in ports of pretrained models and in ONNX files.

The lab hands over only one that fails in a process without it. One that it refuses is a miss.
"""

import argparse
import math
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import numpy as np
import transformers

import lab
from benchmarks import onnx_models
from benchmarks.measure import show
from benchmarks.models import DTYPES, MODELS
from benchmarks.ports.tiny import cast
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.planting import plant, sites
from lab.frontends.onnx.loading.reading import read_graph


def size_of(label, result):
    """In bytes, or None if there is no mismatch to reproduce."""
    if result.verdict != "mismatch":
        print(f"  {label}: not counted, as the verdict is {result.verdict}")
        return None
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        try:
            result.write_reproducer(folder)
        except lab.LabError as error:
            print(f"  {label}: MISSED. {error}", flush=True)
            return math.inf
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    print(f"  {label}: {size / 1000:,.0f} kB, in {time.process_time() - start:.1f} s", flush=True)
    return size


def port_sizes(name, every):
    """The bugs take turns between the dtypes."""
    model = MODELS[name]
    reference, (inputs,) = model.load(), model.inputs(1)
    for turn, (precision, dtype) in enumerate(DTYPES.items()):
        port = model.port.of(model.load(dtype))
        for bug in model.bugs(port)[::every][turn :: len(DTYPES)]:
            with bug.planted(port):
                result = lab.check(port, reference, cast(inputs, dtype), gradients=False)
                yield size_of(f"{name} in {precision}, {bug.name}", result)


def onnx_sizes(every):
    """Each with whether its net is convolutional. Nodes are random, and fp16 takes every other."""
    random = np.random.default_rng(0)
    for title, feeds, kinds, pairs in onnx_models.pairings():
        cases = islice(product(pairs, kinds), 0, None, every)
        for turn, ((original, reference), fault) in enumerate(cases):
            graph = read_graph(original)
            model, node = plant(graph, fault, str(random.choice(list(sites(graph, fault)))))
            model = converted(model, "fp16", feeds) if turn % 2 else model
            result = lab.check_onnx(model, [feeds], reference)
            label = f"{title} in {('fp32', 'fp16')[turn % 2]}, {fault} in {node}"
            yield size_of(label, result), "ResNet" in title


def show_share(what, sizes, most):
    if sizes := [size for size in sizes if size is not None]:
        share = 100 * sum(size < most for size in sizes) / len(sizes)
        show(f"{what} under {most / 1000:,.0f} kB, of {len(sizes)}", share, at_least=90, unit="%")
        show("  their median", float(np.median(sizes)) / 1000, unit="kB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(MODELS)} or onnx")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth fault")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    parts = options.parts or [*MODELS, "onnx"]
    ports = [size for name in parts if name in MODELS for size in port_sizes(name, options.every)]
    show_share("Port faults", ports, 1e6)
    graphs = list(onnx_sizes(options.every)) if "onnx" in parts else []
    show_share("ONNX faults", [size for size, _ in graphs], 1e6)
    show_share("  of a convolutional net", [size for size, is_conv in graphs if is_conv], 1e5)


if __name__ == "__main__":
    main()
