"""The reproducer of an op's page: its wrong variant as a function, beside the right one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from lab.backends import Backend
from lab.engine.budget.reference import NATIVE
from lab.frontends.pytorch.arguments import Inputs
from lab.ops.case import Case, Function
from lab.progress import Progress
from lab.reproducers import model
from lab.reproducers.folder import Draft
from lab.requests import get_arithmetic


def drafts(
    answer: str, progress: Progress, *, case: Case, variant: str, runner: Backend
) -> Iterator[Draft]:
    """It runs in eager torch, and an emulated arithmetic in the dtype that it stores."""
    dtype = NATIVE.get(runner.arithmetic.storage, torch.float32)
    native = get_arithmetic(dtype)
    case, op = case.rounded(native.storage_format), case.op
    right = op.form(variant) if case.mistake_effect(variant) else op.definition
    candidate, reference = (
        partial(_by_keyword, case.bind(form)) for form in (op.form(variant, case.request), right)
    )
    yield from model.drafts(
        f"{answer} Here {variant} runs in eager torch, in {native.name}.",
        progress,
        candidate=candidate,
        reference=reference,
        inputs=Inputs.of(case.cast(dtype), reference),
        arithmetic=native,
        seed=case.request.seed,
        unseen="its fault does not show in eager torch, which is all that a reproducer can run",
    )


def _by_keyword(function: Function, /, **tensors: Tensor) -> dict[str, Tensor]:
    return function(tensors)
