"""A cast that loses what the reference keeps."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake

_MOST = 24  # values to try, one by one


@known_mistake(
    "coarser_arithmetic", "", "Remove that cast, or declare the arithmetic that it implies."
)
def narrowing_cast(site: Site) -> Iterator[Variant]:
    tape = site.piece.tape
    floats = [
        v for v in site.used if v in tape.floats and not ((n := site.producer(v)) and n.is_view)
    ]
    tables = [value for value in floats if value in tape.tables]
    groups = {site.called(v): [v] for v in ([] if site.is_deep else floats[-_MOST:])}
    if len(site.weights) > 1:
        groups["the weights"] = list(site.weights.values())
    if len(tables) > 1:
        groups["every step of a table that the reference keeps in fp32, such as rotary angles,"] = (
            tables
        )
    for format, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        for what, values in groups.items():
            edits = dict.fromkeys(values, partial(_through, dtype))
            yield Variant(partial(site.with_edits, edits), f"it rounds {what} to {format}")


def _through(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """By torch's casts, since `round_to` would hold a large weight twice over in float64."""
    return tensor.to(dtype).to(tensor.dtype) if tensor.is_floating_point() else tensor
