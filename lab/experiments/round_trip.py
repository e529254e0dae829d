"""Train, save, and load afresh: as an inference model, and as a checkpoint to resume from."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lab.arithmetic import emulate
from lab.backends.eager import FLOAT32
from lab.engine.budget.reference import Reference, in_float64
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.driver import examine
from lab.engine.judge.subject import Display, Subject
from lab.errors import LabError
from lab.formats import get_format
from lab.frontends.onnx.exporting.export import export_bytes
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.session import Session
from lab.results import Outcome, Table, Tolerance, Verdict
from lab.results.exhibits import Cell
from lab.results.metrics import compare_tensors
from lab.training.callbacks import Appendix
from lab.training.learner import Learner
from lab.training.passes import Batch, inference, named_outputs, state_of, trainable
from lab.training.quantised import DecodedConv, deployed
from lab.training.runs import Run

Tensors = dict[str, Tensor]


class Loader(NamedTuple):
    """Where a saved model runs, and the tolerance of Paddle's test for it."""

    label: str
    arithmetic: str
    is_emulated: bool
    tolerance: Tolerance


_SINGLE, _HALF = Tolerance(rtol=1e-5, atol=1e-6), Tolerance(rtol=1e-3, atol=1e-2)
RUNTIME = Loader("reloaded in ONNX Runtime", "fp32", False, _SINGLE)
LOADERS = (
    RUNTIME,
    # These stand for an IPU: by default, with its float16 switch, and with stochastic rounding.
    Loader("reloaded in fp32", "fp32", True, _SINGLE),
    Loader("reloaded in fp16", "fp16", True, _HALF),
    Loader("reloaded in fp16-stochastic", "fp16-stochastic", True, _HALF),
)


def trained_module(learner: Learner) -> nn.Module:
    """A float32 copy of a run's module, with the master weights if it has them."""
    module = FLOAT32.adopt(learner.module)
    with torch.no_grad():
        for name, parameter in trainable(module).items():
            parameter.copy_(learner.weights.tensors[name])
    return module


def save(module: nn.Module, batch: Batch) -> bytes:
    """The inference model, unfolded, so that a loader's rounding is that of the trained model.

    Quantisers are applied first. Left in the file, fp16 would compute other levels from them.
    """
    export = partial(export_bytes, deployed(module, DecodedConv), _feeds(batch), fold=False)
    try:
        return export(exporter="torchscript")
    except LabError:  # torch's newer exporter takes seconds, but knows more modules
        return export(exporter="dynamo")


def reload(file: bytes, batch: Batch, loader: Loader) -> Tensors:
    """The outputs of a saved model, from its bytes alone."""
    graph = read_graph(file)
    feeds = {name: t.numpy() for name, t in _feeds(batch).items() if name in graph.inputs}
    if not loader.is_emulated:
        return named_outputs(map(torch.tensor, Session(file).run(feeds).values()))
    with emulate(loader.arithmetic):
        return named_outputs(Interpreter(graph).run(feeds, torch.float32).values())


class RoundTrip:
    """Saves one run at a step and at its end, and resumes a second run from that step."""

    def __init__(self, run: Run, save_at: int, is_stale: bool = False) -> None:
        self.run, self.save_at, self.is_stale = run, save_at, is_stale
        self.untrained = trained_module(run.learner)
        self.modules: dict[int, nn.Module] = {}
        self.checkpoint = b""
        self.resumed: Run | None = None
        self.batch = Batch()

    def follow(self, batch: Batch) -> None:
        learner, self.batch = self.run.learner, batch
        if self.resumed:
            self.resumed.advance(batch)
        elif self.run.is_alive and learner.steps == self.save_at:
            self.modules[self.save_at] = trained_module(learner)
            self.checkpoint = learner.checkpoint()
            self.resumed = Run("resumed from the checkpoint", Learner(learner.setup))
            self.resumed.learner.resume(self.checkpoint)

    def conclude(self) -> Appendix:
        if not (self.run.is_alive and self.resumed):
            return Appendix(notes=(f"{self.run.label} ended early, so nothing was reloaded.",))
        self.modules[self.run.learner.steps] = trained_module(self.run.learner)
        resumption = _judge_resumption(self.resumed, self.run, self.save_at)
        files = {f"checkpoint_step_{self.save_at}.pt": self.checkpoint}
        try:
            models = {
                step: save(self.untrained if self.is_stale else module, self.batch)
                for step, module in self.modules.items()
            }
            loaded = {loader: self._reload(models, loader) for loader in LOADERS}
        except LabError as error:
            failure = Outcome(
                label=RUNTIME.label, execution="native", status="failed", reason=str(error)
            )
            return Appendix((failure, resumption), files=files)
        return Appendix(
            outcomes=(*self._judge(loaded), resumption),
            exhibits=(self._table(loaded),),
            files=files | {f"model_step_{step}.onnx": file for step, file in models.items()},
            clause="the saved models compute what was trained, and a resumed run is bit-identical",
        )

    def _reload(self, models: Mapping[int, bytes], loader: Loader) -> Tensors:
        return _by_step({step: reload(file, self.batch, loader) for step, file in models.items()})

    def _outputs(self, dtype: torch.dtype, instead: nn.Module | None = None) -> Tensors:
        modules = {
            step: module if instead is None else instead for step, module in self.modules.items()
        }
        return _by_step({step: inference(m, self.batch, dtype) for step, m in modules.items()})

    def _judge(self, loaded: Mapping[Loader, Tensors]) -> Iterator[Outcome]:
        text = "the file holds stale weights, from before training"
        untrained = partial(self._outputs, instead=self.untrained)
        stale = Suspect("stale_weights", text, partial(in_float64, untrained))
        references = {
            name: Reference(self._outputs, name) for name in {a.arithmetic for a in loaded}
        }
        for loader, outputs in loaded.items():
            display = Display(tolerance=loader.tolerance)
            subject = Subject(outputs, references[loader.arithmetic], (stale,), display=display)
            yield examine(subject).outcome(
                loader.label, "emulated" if loader.is_emulated else "native"
            )

    def _table(self, loaded: Mapping[Loader, Tensors]) -> Table:
        trained = in_float64(self._outputs)
        rows = [
            (
                *(name, loader.label, loader.tolerance.rtol, loader.tolerance.atol),
                *_compare(output, loaded[RUNTIME][name], loader),
                *_compare(output, trained[name], loader),
            )
            for loader, outputs in loaded.items()
            for name, output in outputs.items()
        ]
        return Table(
            name="round_trip",
            title="Saved models, loaded afresh",
            help="At the tolerances of Paddle's IPU test. That test compares only the reloads with "
            "each other, which stale weights pass; the last two columns catch them.",
            section="Save and reload",
            columns=(
                *("tensor", "loader", "rtol", "atol"),
                *("from ONNX Runtime", "matches ONNX Runtime", "from trained", "matches trained"),
            ),
            rows=tuple(rows),
        )


def _feeds(batch: Batch) -> Tensors:
    numbered = {f"input_{index}": tensor for index, tensor in enumerate(batch.inputs)}
    return FLOAT32.cast(numbered | batch.keywords)


def _by_step(outputs: Mapping[int, Tensors]) -> Tensors:
    return {
        f"{name} at step {step}": t for step, each in outputs.items() for name, t in each.items()
    }


def _compare(actual: Tensor, expected: Tensor, loader: Loader) -> tuple[Cell, Cell]:
    """The largest difference, and whether every element is within the loader's tolerance."""
    arrays = actual.double().numpy(), expected.double().numpy()
    diff = compare_tensors("", *arrays, get_format("fp32"), tolerance=loader.tolerance, cells=0)
    return diff.metrics.max_error if diff.metrics else None, diff.outside_tolerance == 0


def _judge_resumption(resumed: Run, whole: Run, save_at: int) -> Outcome:
    actual, expected = (_everything(run.learner) for run in (resumed, whole))
    differing = [name for name in expected if not torch.equal(actual[name], expected[name])]
    same_losses = resumed.losses.tobytes() == whole.losses[save_at:].tobytes()
    reason = (
        f"every loss, weight and state after step {save_at} is the uninterrupted run's, bit for bit"
    )
    if differing or not same_losses:
        reason = (
            f"{differing[0] if differing else 'the loss'} differs from the uninterrupted run's, so "
            "some state is missing from a state_dict, or a kernel is not deterministic"
        )
    return Outcome(
        label=resumed.label,
        execution="emulated" if whole.learner.setup.execution.is_emulated else "native",
        verdict=Verdict.MISMATCH if differing or not same_losses else Verdict.ROUNDING,
        reason=reason,
    )


def _everything(learner: Learner) -> Tensors:
    state = [tensor.flatten() for tensor in learner.weights.state()]
    stored = {"the stored weights": learner.weights.vector}
    return (
        {name: tensor.cpu() for name, tensor in state_of(learner.module).items()}
        | stored
        | {"the optimiser's state": torch.cat([*state, torch.zeros(0)])}
    )
