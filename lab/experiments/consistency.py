"""`lab.check_consistency`: one model against itself, run in other ways."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from lab.arithmetic.emulation import checked_seed
from lab.arithmetic.mode import active_mode
from lab.engine.budget.reference import NATIVE
from lab.errors import LabError
from lab.experiments import example_decoder
from lab.experiments.check import check, name_of
from lab.experiments.example_port import token_ids
from lab.experiments.pretrained import Pretrained
from lab.frontends.consistency.outcomes import result_of
from lab.frontends.consistency.sequences import sequences_of
from lab.frontends.consistency.ways import Ways
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.devices import accelerators_of, device_name
from lab.frontends.pytorch.lengths import unreached_lengths
from lab.frontends.pytorch.modules import Modules
from lab.progress import SILENT, Listener, Progress
from lab.progress_bar import progress_bar
from lab.requests.base import suggestion
from lab.requests.consistency import WAYS, Consistency
from lab.results import Result
from lab.results.environment import environment


def check_consistency(
    model: Callable[..., Any],
    inputs: Any,
    *,
    ways: str | Iterable[str] = WAYS,
    seed: int = 0,
    progress: Progress | Listener | None = None,
) -> Result:
    """Judge whether a model gives each sequence the numbers that it gets alone, however it is run.

    Each way is a candidate, with its verdict, its `culprit` and its `figures["First token"]`. One
    that the model refuses has the status `unavailable`. The model is left as it was.

    Args:
        model: A causal model of transformers', or any module that takes token ids of shape
            (batch, length). Padding needs `attention_mask`, packing `position_ids`, and the cache
            an argument such as `cache` or `past_key_values`, which it also returns.
        inputs: Token ids, a list of sequences, or a tokeniser's dict. A few dozen are enough.
        ways: Some of batch, padding, packing, cache, causality and repeat.
        seed: Fixes the tokens that are put beside the sequences, and the noise.
        progress: As in `lab.check`.
    """
    if not callable(model):
        raise LabError(f"The model must be a module or a function, not {type(model).__name__}.")
    with progress_bar(progress) as report:
        return _result(model, name_of(model), inputs, _labels(ways), checked_seed(seed), report)


def run(request: Consistency, progress: Progress) -> Result:
    """The built-in decoder or a pretrained model, on one prompt."""
    progress(0, "Loading the model")
    dtype = NATIVE[request.dtype]
    model: nn.Module
    if request.model is None:
        texts = request.prompt.split()
        ids, name = token_ids(texts)[0].tolist(), "A small decoder"
        model = example_decoder.Decoder(request.bug).to(dtype).eval()
        planted = f"The bug {request.bug} is planted in blocks.{example_decoder.BUGGY_BLOCK}."
        note = "The built-in decoder has no bug." if request.bug == "none" else planted
    else:
        pretrained, name = Pretrained(request.model), request.model
        ids, texts = pretrained.tokens(request.prompt, request.token_ids)
        model, note = pretrained.load(dtype, request.attention), f"The token ids are {ids}."
    result = _result(model, name, [ids], _labels(request.ways), 0, progress.part(0.05, 1), texts)
    return result.model_copy(update={"notes": (note,), "request": request.to_dict()})


def _result(
    model: Callable[..., Any],
    name: str,
    inputs: Any,
    labels: Sequence[str],
    seed: int,
    progress: Progress,
    texts: Sequence[str] = (),
) -> Result:
    if active_mode():
        raise LabError("lab.check_consistency cannot run inside lab.emulate. Call it outside.")
    sequences, modules = sequences_of(inputs), Modules(model)
    runs = Ways(model, sequences, seed, partial(check, progress=SILENT))
    tried = [
        runs.tried(label, progress.part(index / len(labels), (index + 1) / len(labels)))
        for index, label in enumerate(labels)
    ]
    ran_on = environment(list(map(device_name, accelerators_of(modules.parameters()))))
    caveats = list(unreached_lengths(Inputs.of(max(sequences, key=len)[None], model), modules))
    title = f"{name}, run in other ways"
    return result_of(title, tried, texts, caveats, seed=seed, environment=ran_on)


def _labels(ways: Any) -> list[str]:
    given = list(ways) if isinstance(ways, Iterable) and not isinstance(ways, str) else [ways]
    for way in given:
        if way not in WAYS:
            raise LabError(f"ways: there is no {way!r:.80}. {suggestion(str(way), WAYS)}")
    if not given:
        raise LabError(f"ways: name at least one of {', '.join(WAYS)}.")
    return [way for way in WAYS if way in given]
