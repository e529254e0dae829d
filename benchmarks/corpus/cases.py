"""Every case of the corpus: each family's own candidates, and those that apply to any family."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch

from benchmarks.corpus import blocks, layers
from benchmarks.corpus.family import Family, with_gradient_of
from lab.frontends.onnx.exporting.export import export_bytes
from lab.frontends.onnx.runtimes.session import Session

FAMILIES = (*layers.FAMILIES, *blocks.FAMILIES)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SIZES = ((8, 48), (16, 128), (32, 256))  # rows and width


@dataclass(frozen=True)
class Case:
    family: Family
    name: str
    is_bug: bool
    dtype: torch.dtype
    size: tuple[int, int]
    seed: int
    candidate: Callable

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.family.name}, {self.name}, {dtype}, {self.size}, seed {self.seed}"

    def inputs(self):
        return self.family.make_inputs(*self.size, self.dtype, self.seed)


def cases(seeds=(0, 1), compiled=False) -> Iterator[Case]:
    """Compiling takes seconds for each shape and dtype, so it is done at one size only."""
    for family, dtype, size, seed in product(FAMILIES, DTYPES, SIZES, seeds):
        reference = family.reference
        correct = {"fused": _fused(reference), **family.correct}
        if any(t.ndim == 4 for t in family.make_inputs(*size, dtype, seed)):
            correct["channels last"] = _channels_last(reference)
        if dtype == torch.float32:
            correct["ONNX Runtime"] = _onnx_runtime(reference, family.exporter)
        if compiled and size == SIZES[0]:
            correct["compiled"] = _compiled(reference, dtype)
        # Faults from 1 to 64 times the format's spacing, to probe the edge of what can be seen.
        fault = torch.finfo(dtype).eps * 4 ** ((SIZES.index(size) + 2 * seed) % 4)
        bugs = family.bugs | {name: _planted(reference, f, fault) for name, f in _FAULTS.items()}
        for is_bug, candidates in ((False, correct), (True, bugs)):
            for name, candidate in candidates.items():
                yield Case(family, name, is_bug, dtype, size, seed, candidate)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _fused(function):
    def run(*tensors):
        dtype = tensors[0].dtype
        wide = torch.float64 if dtype == torch.float32 else torch.float32
        outputs = function(*(t.to(wide) if t.is_floating_point() else t for t in tensors))
        return tuple(output.to(dtype) for output in as_tuple(outputs))

    return run


def _channels_last(function):
    layout = torch.channels_last
    return lambda *tensors: function(
        *(t.contiguous(memory_format=layout) if t.ndim == 4 else t for t in tensors)
    )


@cache
def _compiled(function, dtype):
    def run(*tensors):
        return function(*tensors)

    # A code object of its own, or the compiler would count all families against one limit.
    run.__code__ = run.__code__.replace(co_name=f"run_{id(function)}_{dtype.itemsize}{dtype}"[:60])
    return torch.compile(run, fullgraph=True, dynamic=False)


def _onnx_runtime(function, exporter):
    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    @cache
    def session(*specs):
        tensors = tuple(torch.ones(shape, dtype=dtype) for shape, dtype in specs)
        names = [f"x{i}" for i in range(len(tensors))]
        return Session(export_bytes(Wrapper(), tensors, exporter=exporter, input_names=names))

    def run(*tensors):
        feeds = {f"x{i}": t.detach().numpy() for i, t in enumerate(tensors)}
        outputs = session(*((t.shape, t.dtype) for t in tensors)).run(feeds)
        return tuple(torch.from_numpy(output) for output in outputs.values())

    return run


def _one_element(y, size):
    bump = torch.zeros(y.numel(), dtype=y.dtype)
    bump[y.numel() // 3] = 4 * size * y.detach().abs().max()
    return y + bump.view(y.shape)


_FAULTS = {
    "scaled": lambda y, size: y * (1 + size),
    "one element off": _one_element,
    "gradient scaled": lambda y, size: with_gradient_of(y, y * (1 + size)),
}


def _planted(function, fault, size):
    def run(*tensors):
        first, *rest = as_tuple(function(*tensors))
        return fault(first, size), *rest

    return run
