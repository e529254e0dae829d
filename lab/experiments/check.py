"""`lab.check` and `lab.record`: the verdict on the user's own function, model or dumps."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lab.arithmetic.emulation import checked_seed
from lab.arithmetic.mode import active_mode
from lab.arithmetic.precision import declared_arithmetic
from lab.engine.budget.promotion import exclusively
from lab.engine.judge.driver import Examination
from lab.engine.judge.exhibits import layer_exhibits
from lab.engine.tape.masks import Mask
from lab.errors import LabError
from lab.experiments.check_quantised import FORWARD_ONLY, check_quantised, stored_weights
from lab.experiments.pretrained import as_reference
from lab.frontends.dumps.activations import examine_dumps
from lab.frontends.dumps.files import Dumps, recorded, write_dumps
from lab.frontends.dumps.mlx_run import (
    as_tensors,
    is_mlx,
    recorded_mlx,
    stored_mlx,
    watched_kernels,
)
from lab.frontends.parallel.check import check_step, holds_a_step
from lab.frontends.parallel.examination import Terms
from lab.frontends.pytorch.arguments import Inputs, as_tensor
from lab.frontends.pytorch.departure import find_departure
from lab.frontends.pytorch.explanations import with_further_causes
from lab.frontends.pytorch.frameworks import on_tensors
from lab.frontends.pytorch.second_looks import examine_thoroughly, with_padding_tested
from lab.frontends.pytorch.trial import Trial
from lab.progress import SILENT, Listener, Progress
from lab.progress_bar import progress_bar
from lab.requests import Arithmetic
from lab.results import Result, Verdict
from lab.results.environment import environment
from lab.results.ledger import Waivers


def check(
    candidate: Callable[..., Any] | Dumps,
    reference: Callable[..., Any] | str | PathLike[str],
    inputs: Any,
    arithmetic: str | Arithmetic | Mapping[str, Any] | None = None,
    *,
    gradients: bool | None = None,
    mask: Any = None,
    ignore: Collection[str] = (),
    weights: Any = None,
    seed: int = 0,
    progress: Progress | Listener | None = None,
) -> Result:
    """Judge whether a candidate differs from a reference by rounding alone, and find where not.

    Each layer is judged on the inputs that it really received, and so are the outputs, updated
    buffers and gradients. Inputs, modules and random generators are left as they were.

    Args:
        candidate: Any callable, or the activations that it dumped: a dict, a file or a folder.
            A folder may also hold the ranks of a step, from `lab.recording` or SGLang.
            A GGUF model is run by llama.cpp, and a `.onnx` file gets `check_onnx`'s answer.
        reference: A torch function or module, or a NumPy or JAX function. It is run in float64.
            Or a transformers model's folder or name on the hub, whose weights stay on the disk.
        inputs: A tuple of arguments, or a dict of named ones.
        arithmetic: What the candidate claims to compute in. By default, each layer is judged in
            the dtypes that it computed in, if its inputs or weights have one as coarse.
        gradients: By default, those of every input and parameter that requires one. False judges
            the forward pass alone, and True also asks for those of all floating-point inputs.
        mask: True where a position counts, such as a batch's `attention_mask`.
        ignore: Patterns for what need not be judged, such as `["grad(*.bias)"]`. They cover
            outputs, gradients, writes, weights and layers, by their names in the ledger.
        weights: For dumps, the converted or quantised checkpoint that the engine ran. It is
            audited, as a quantised candidate's own weights are, and the dumps are judged on it.
        seed: Fixes the upstream gradient, the noise and any dropout.
        progress: Called with the share done, a text and None. By default, a long check draws a
            bar in a terminal or a notebook.
    """
    if isinstance(candidate, str | PathLike) and Path(candidate).suffix.lower() == ".onnx":
        from lab.frontends.onnx.check import check_onnx  # its imports are slow

        if gradients or mask is not None or weights is not None:
            raise LabError("An ONNX file takes no gradients=True, mask or weights. Leave them out.")
        original: Any = reference  # a module or another file, as `check_onnx` will insist
        with progress_bar(progress) as report:
            return check_onnx(
                candidate, inputs, original, arithmetic, ignore=ignore, seed=seed, progress=report
            )
    reference, label = as_reference(reference), name_of(candidate)
    if runs_mlx := is_mlx(candidate):
        assert callable(candidate)
        inputs = as_tensors(inputs)
        with watched_kernels() as used:
            dumps = recorded_mlx(candidate, Inputs.of(inputs, reference))
        weights = stored_mlx(candidate, reference, dumps, used) if weights is None else weights
        candidate = dumps
    is_dump, is_step = isinstance(candidate, Mapping | str | PathLike), holds_a_step(candidate)
    check_arguments(candidate, reference, None if is_step else gradients, is_dump)
    seed, arguments = checked_seed(seed), Inputs.of(inputs, reference)
    declared = None if arithmetic is None else declared_arithmetic(arithmetic)
    waivers = Waivers.of(ignore)
    if (stored := stored_weights(candidate, weights, reference, declared)) is not None:
        if gradients or is_step:
            raise LabError("gradients: a quantised model is judged on the forward pass alone.")
        names = label, name_of(reference)
        function = on_tensors(reference, arguments, is_reference=True)
        setting = function, arguments, declared, seed, _mask(mask), waivers
        with exclusively(), progress_bar(progress) as report:
            return check_quantised(
                candidate, stored, *setting, names, report, is_run=runs_mlx, given=arithmetic
            )
    if is_step:
        terms = Terms(reference, arguments, declared, seed, _mask(mask), waivers)
        title = f"{name_of(candidate)} against {name_of(reference)}"
        with exclusively(), progress_bar(progress) as report:
            return check_step(candidate, title, terms, report, gradients=gradients is not False)
    if gradients:
        arguments.require_gradients()

    if callable(candidate):
        sides = (
            on_tensors(candidate, arguments),
            on_tensors(reference, arguments, is_reference=True),
        )

    def new_trial(kept: Mask, waivers: Waivers = waivers, **options: Any) -> Trial:
        trains = gradients is not False
        given = *sides, arguments, declared, seed
        return Trial(*given, gradients=trains, mask=kept, waivers=waivers, **options)

    def examined(kept: Mask, report: Progress = SILENT) -> Examination:
        if not callable(candidate):
            given = candidate, reference, arguments, declared, seed, kept
            found = examine_dumps(*given, waivers, report, is_whole=runs_mlx)
            caveats = [*found.remarks.caveats, FORWARD_ONLY]
            return found.with_remarks(caveats=caveats) if runs_mlx else found
        report(0, "Running the candidate")
        return examine_thoroughly(partial(new_trial, kept), report)

    with exclusively(), progress_bar(progress) as report:
        found = examined(_mask(mask), report)
        if mask is None and found.verdict is Verdict.MISMATCH:
            found = with_padding_tested(found, arguments, examined)
        departure = None
        if callable(candidate) and found.verdict is Verdict.MISMATCH:
            departure = find_departure(partial(new_trial, _mask(mask)), found)
    found = with_further_causes(found, arguments.token_shape)
    outcome = found.outcome(label, "supplied")
    exhibits = tuple(layer_exhibits(found.layers, label, arguments.token_shape))
    if departure:
        outcome = outcome.model_copy(update={"source": departure.source})
        exhibits = (*exhibits, departure.ops)
    title = f"{label} against {name_of(reference)}"
    ran_on = environment(found.remarks.devices)
    return Result.of(
        title, [outcome], exhibits=exhibits, seed=seed, environment=ran_on
    ).with_origin(
        "check",
        candidate=candidate,
        reference=reference,
        inputs=arguments,
        arithmetic=declared,
        gradients=gradients is not False,
        mask=_mask(mask),
        waivers=waivers,
        seed=seed,
    )


def record(
    model: Callable[..., Any], inputs: Any, path: str | PathLike[str] | None = None
) -> dict[str, Tensor]:
    """What a model's layers received and returned, by name, for `check` to take as a candidate.

    With a `path`, they are also written there as safetensors. The model is left as it was.
    """
    if not callable(model):
        raise LabError(f"The model must be a function or module, not {type(model).__name__}.")
    if path is not None and Path(path).suffix != ".safetensors":
        raise LabError(f"path: {path} should end in .safetensors, which is what is written.")
    tensors = recorded(model, Inputs.of(inputs, model))
    if path is not None:
        write_dumps(tensors, path)
    return tensors


def check_arguments(candidate: Any, reference: Any, gradients: Any, is_dump: bool) -> None:
    if not callable(reference):
        raise LabError(
            "The reference must be a function or module, or a transformers model's folder or name, "
            f"not {type(reference).__name__}. To compare two arrays, use lab.diff."
        )
    if not callable(candidate) and not is_dump:
        raise LabError(
            f"The candidate must be a function, a module or dumps, not {type(candidate).__name__}. "
            'Give one tensor as {"output": tensor}, or compare two arrays with lab.diff.'
        )
    if not isinstance(gradients, bool | None):
        raise LabError(f"gradients: give True, False or None, not {gradients!r:.80}.")
    if gradients and is_dump:
        raise LabError("gradients: dumps are judged on the forward pass alone. Leave it out.")
    if active_mode():
        raise LabError(
            "lab.check cannot run inside lab.emulate, which would round the reference too. "
            "Enter lab.emulate inside the candidate."
        )


def _mask(mask: Any) -> Mask:
    if mask is None:
        return Mask()
    given = as_tensor(mask if isinstance(mask, Tensor) else np.asarray(mask)).detach().cpu()
    if not given.ndim or not given.any() or not (given.eq(0) | given.eq(1)).all():
        raise LabError("mask: give 1 or True at each position that counts, and 0 at the others.")
    return Mask(given.bool())


def name_of(function: Any) -> str:
    if isinstance(function, Mapping | str | PathLike) and not callable(function):
        return "dumps" if isinstance(function, Mapping) else Path(function).absolute().name
    name: str = getattr(function, "__name__", type(function).__name__)
    return "function" if name == "<lambda>" else name
