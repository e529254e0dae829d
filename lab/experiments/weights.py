"""`lab.check_weights`, and the request behind the command and the page."""

import os
from collections.abc import Iterable
from typing import Any

from lab.experiments.example_checkpoint import example_checkpoints
from lab.frontends.weights.audit import audit_weights
from lab.frontends.weights.exhibits import exhibits_of
from lab.frontends.weights.outcome import outcome_of
from lab.progress import SILENT, Listener, Progress
from lab.progress_bar import progress_bar
from lab.requests import Arithmetic, Weights
from lab.results import Result
from lab.results.ledger import Waivers, waived


def check_weights(
    candidate: Any,
    reference: Any,
    arithmetic: Any = None,
    *,
    ignore: str | Iterable[str] | None = None,
    progress: Progress | Listener | None = None,
) -> Result:
    """Hold a converted or quantised checkpoint against its source, with no inputs.

    Tensors are paired by value, and each is held to the step of its own format.

    Args:
        candidate: A module, a dict of tensors, a file or a folder.
        reference: What it was made from, in any of the same forms.
        arithmetic: Only for float weights that hold a narrower format's values, such as "int4",
            "nf4", "bf16" or a `Precision`. Quantised storage declares itself.
        ignore: Names or patterns of weights to leave out, as either side calls them.
        progress: Called with the share done, a text and None.
    """
    waivers = Waivers.of(ignore)
    are_paths = all(isinstance(side, str | os.PathLike) for side in (candidate, reference))
    with progress_bar(progress) as report:
        if are_paths and isinstance(arithmetic, str | None):
            paths = {"candidate": os.fspath(candidate), "reference": os.fspath(reference)}
            return run(Weights(**paths, arithmetic=arithmetic, ignore=waivers.patterns), report)
        return _result(candidate, reference, arithmetic, waivers, report)


def run(request: Weights, progress: Progress = SILENT) -> Result:
    """Audit the request's files, or else its example."""
    sides: tuple[Any, Any] = request.candidate, request.reference
    fields: dict[str, Any] = {"request": request.to_dict()}
    if request.candidate is None:
        sides = example_checkpoints(request.example)
        fields["notes"] = ["This is a made-up model in GPTQ's layout. Give two files of your own."]
    return _result(*sides, request.arithmetic, Waivers.of(request.ignore), progress, **fields)


def _result(
    candidate: Any,
    reference: Any,
    arithmetic: Any,
    waivers: Waivers,
    progress: Progress,
    **fields: Any,
) -> Result:
    declared = None if arithmetic is None else _declared(arithmetic)
    audit = audit_weights(candidate, reference, declared, waivers, progress)
    outcome = outcome_of(audit, str(declared or ""))
    unused = waivers.notes([*audit.ledger, *map(waived, audit.candidate.tensors)])
    outcome = outcome.model_copy(update={"notes": (*outcome.notes, *unused)})
    return Result.of(Weights.title, [outcome], exhibits=exhibits_of(audit), **fields)


def _declared(arithmetic: Any) -> Arithmetic:
    from lab.arithmetic.precision import declared_arithmetic  # it loads torch

    return declared_arithmetic(arithmetic)
