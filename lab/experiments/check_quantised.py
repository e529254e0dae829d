"""`lab.check` where the weights are quantised: a module, a GGUF file, or dumps with `weights=`."""

from collections.abc import Callable
from typing import Any

from lab.arithmetic.precision import Precision
from lab.engine.judge.exhibits import layer_exhibits
from lab.engine.tape.masks import Mask
from lab.errors import LabError
from lab.frontends.dumps.files import read_dumps, recorded
from lab.frontends.llama_cpp import nodes
from lab.frontends.llama_cpp.program import find_build
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.quantised.examination import StoredModel
from lab.frontends.quantised.modules import (
    checkpoint_of,
    has_bf16_kernels,
    has_quantised_storage,
    is_on_another_grid,
)
from lab.frontends.weights.exhibits import exhibits_of
from lab.frontends.weights.outcome import outcome_of
from lab.progress import Progress
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Entry, Result
from lab.results.ledger import Waivers

FORWARD_ONLY = "only the forward pass was judged"


def stored_weights(
    candidate: Any, weights: Any, reference: Any, declared: Arithmetic | None
) -> Any:
    """The weights to audit and to judge the computation on, or None for a plain check."""
    is_model = nodes.is_gguf_model(candidate)
    if weights is not None and (is_model or callable(candidate)):
        raise LabError("weights: it is for dumps. A model has weights of its own, so leave it out.")
    if is_model:
        find_build()  # a missing llama.cpp is reported before the audit is spent
        return candidate
    sides = candidate, reference, declared
    if has_quantised_storage(*sides) or is_on_another_grid(*sides):
        return checkpoint_of(candidate)
    return weights


def check_quantised(
    candidate: Any,
    weights: Any,
    reference: Callable[..., Any],
    inputs: Inputs,
    declared: Arithmetic | None,
    seed: int,
    mask: Mask,
    waivers: Waivers,
    names: tuple[str, str],
    progress: Progress,
    *,
    is_run: bool = False,
    given: Any = None,
) -> Result:
    """Audit the weights, and judge the forward pass on them.

    `names` are those of the two sides. `is_run` says that dumps are the lab's own, of a whole run.
    `given` is the user's own `arithmetic`, where "int4" leaves that of the products open.
    """
    title, label = " against ".join(names), names[0]
    is_format_only = isinstance(given, str) and "+" not in given and isinstance(declared, Precision)
    if is_narrowed := declared is None and has_bf16_kernels(candidate):
        declared = get_arithmetic("bf16")
    model = StoredModel(
        weights,
        reference,
        inputs,
        declared,
        waivers,
        progress.part(0, 0.2),
        is_format_only=is_format_only,
    )
    audit, runs_llama_cpp = model.audit, candidate is weights and not callable(candidate)
    progress(0.2, "Running the candidate")
    try:
        caveats, source = [FORWARD_ONLY] if is_run else [], candidate
        if runs_llama_cpp:
            caveats, source = [nodes.HOW_IT_RAN], nodes.dumped_nodes(candidate, inputs, audit)
        elif callable(candidate):
            caveats, source = [FORWARD_ONLY], recorded(candidate, inputs)
        if is_narrowed:
            caveats.append("bitsandbytes multiplies in bf16 on this CPU, and was judged as that")
        dumps, contents = read_dumps(source)
        dumps = nodes.in_reference_order(dumps, audit)
        is_whole = is_run or source is not candidate
        found = model.examine(dumps, seed, mask, progress.part(0.3, 1), is_whole=is_whole)
    except LabError as error:
        if not audit.wrong:
            raise
        notes = [f"Only the weights were judged. {error}"]
        return Result.of(title, [outcome_of(audit)], exhibits=exhibits_of(audit), notes=notes)
    unread = [Entry(name=n, status="open", reason="it could not be read") for n in contents.unread]
    found = found.with_remarks(
        entries=[*found.remarks.entries, *unread],
        caveats=[*found.remarks.caveats, *caveats],
        notes=[*found.remarks.notes, *contents.notes],
    )
    outcome = model.outcome(found.outcome(label, "supplied"))
    outcome = nodes.with_keys_named(outcome, audit)
    of_layers = tuple(layer_exhibits(found.layers, label, inputs.token_shape))
    of_weights = tuple(exhibits_of(model.audit))
    exhibits = of_weights + of_layers if audit.wrong else of_layers + of_weights
    return Result.of(title, [outcome], exhibits=exhibits, seed=seed)
