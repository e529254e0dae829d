"""Judging a computation on its weights as they are stored, after the audit of those weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import unwrapped
from lab.arithmetic.precision import Precision
from lab.engine.budget.steps import step_roundoff
from lab.engine.judge.cost import Kind, output_cost
from lab.engine.judge.driver import Examination
from lab.engine.judge.measures import relative_error
from lab.engine.layers.alignment import Setting, TapeRegion
from lab.engine.layers.layering import Layering, Observed
from lab.engine.tape.layouts import sketch
from lab.engine.tape.masks import Mask
from lab.engine.tape.tape import PRODUCTS, Piece
from lab.engine.tape.trace import Trace
from lab.errors import LabError
from lab.files.layout import listed
from lab.frontends.dumps.activations import examine_dumps
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.modules import Modules
from lab.frontends.quantised import gelu, products
from lab.frontends.quantised.fitting import fit_quantisers
from lab.frontends.quantised.quantisers import static_quantisers
from lab.frontends.quantised.tables import unrounded_tables
from lab.frontends.weights.audit import Weight, audit_weights
from lab.frontends.weights.grids import EXACT
from lab.frontends.weights.names import layer
from lab.frontends.weights.outcome import (
    outcome_of,
    percent,
    reported_entries,
    rounded_reference_clause,
)
from lab.frontends.weights.undecoded import is_undecoded
from lab.progress import Progress
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Cause, Entry, Outcome, Verdict
from lab.results.ledger import Waivers

_LOOKED_UP = re.compile(r"emb|wte|shared")
_OF_TOKENS = re.compile(r"logits|head|output|embed_out")  # dumps with a column for each token
_CANCELLED = 1e-5  # of an output: what is left in float64 of scales that are known in float32
_LEAST_QUOTED = 1e-4  # a smaller share does not read well as a percentage
_UNIDENTIFIED = (
    "the product errs as rounded activations would, but by no scheme that the lab knows, so that a "
    "fault of that size would look the same"
)
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class StoredModel:
    """The audit of some weights, and the reference as it is with those in place of its own."""

    def __init__(
        self,
        weights: Any,
        reference: Callable[..., Any],
        inputs: Inputs,
        declared: Arithmetic | None,
        waivers: Waivers,
        progress: Progress,
        *,
        is_format_only: bool = False,
    ) -> None:
        self.reference, self.inputs, self.waivers = reference, inputs, waivers
        self.declared = declared
        if is_format_only:  # the dumps then tell the arithmetic
            self.declared = None
        elif isinstance(declared, Precision):  # the weights' format is the audit's concern alone
            self.declared = declared.replace(weights={}) if declared.overrides else declared.default
        modules = Modules(reference, inputs.others)
        saved = set(map(unwrapped, modules.state_dict()))  # no checkpoint holds the other buffers
        self._source = {name: t for name, t in modules.state().items() if name in saved}
        config = getattr(next(modules.children(), None), "config", None)
        source = SimpleNamespace(state_dict=lambda: self._source, config=config)
        is_later = bool(declared and declared.scales_operands)
        self.audit = audit_weights(
            weights, source, declared, waivers, progress, is_rounded_later=is_later
        )
        self._stored = {name: w for name, w in self.audit.weights.items() if w.findings}
        self._refuse_raw_codes()
        self._cut = {
            name: nn.Parameter(self._source[name].detach()[: tensor.shape[0]], requires_grad=False)
            for name, tensor in self.audit.reference.tensors.items()
            if name in self._source and tensor.shape != self._source[name].shape
        }
        self._source |= self._cut
        # llama.cpp computes its angles in fp32, whatever the reference has done to its own.
        buffers = modules.state() if self.audit.candidate.metadata else {}
        unsaved = {name: tensor for name, tensor in buffers.items() if name not in saved}
        self._tables = unrounded_tables(modules, unsaved)
        self._narrow_tables = [
            name for name, t in unsaved.items() if t.itemsize < 4 and name not in self._tables
        ]
        self._unquantised: Mapping[str, Tensor] = {}  # the reference's own outputs

    def examine(
        self,
        dumps: Mapping[str, Tensor],
        seed: int,
        mask: Mask,
        progress: Progress,
        *,
        is_whole: bool = False,
    ) -> Examination:
        """`is_whole` says that the dumps are of a whole run, and so must have every output."""
        state = {name: _values(_copies(weight)[1]) for name, weight in self._stored.items()}
        dumps, weights = self._without_padding(dumps), {**self._cut, **self._tables, **state}
        given = dumps, self.reference, self.inputs, self.declared, seed, mask, self.waivers
        copies = list(self._looked_up(dumps, state))
        found = examine_dumps(
            *given, progress, is_whole=is_whole, weights=weights, copies=copies, align=self._aligned
        )
        entries = [*found.remarks.entries, *reported_entries(self.audit)]
        entries += self._unidentified()
        caveats = [
            *self._costs(mask),
            *found.remarks.caveats,
            *rounded_reference_clause(self.audit),
        ]
        if self._tables:
            caveats.append(
                f"the reference holds {next(iter(self._tables))} rounded to 16 bits, as converting "
                "a whole model leaves it, so that table was taken from its config"
            )
        if gelu.is_ggml(self._layering.seen):
            caveats.append("ggml's GELU is a table in fp16, and was judged as that")
        found = found.with_remarks(entries=entries, caveats=caveats)
        if found.verdict is Verdict.ROUNDING and not self.audit.wrong:
            return found.with_remarks(opening=self._soundness(found))
        return found.with_remarks(notes=[*found.remarks.notes, f"It had {self._roundings()}."])

    def outcome(self, computation: Outcome) -> Outcome:
        """One verdict on both. A wrong weight comes first, since all else was judged on it.

        A wrong setting comes last, since the run shows where it enters, if the inputs reach it.
        """
        computation = self._with_narrow_tables(self._with_ruinous_scale(computation))
        weights = outcome_of(self.audit, maps_cost=False)
        ledger = {entry.name: entry for entry in (*weights.ledger, *computation.ledger)}
        changes: dict[str, Any] = {"ledger": tuple(ledger.values())}
        notes = [*computation.notes, *(note for note in weights.notes if "a run" not in note)]
        is_unreached = self.audit.wrong_settings and computation.verdict is not Verdict.MISMATCH
        if self.audit.wrong or is_unreached:
            wrong = [tensor for tensor in weights.tensors if tensor.verdict is Verdict.MISMATCH]
            changes |= {
                "verdict": Verdict.MISMATCH,
                "reason": weights.reason,
                "culprit": weights.culprit,
                "causes": (*weights.causes, *computation.causes),
                "tensors": (*wrong, *computation.tensors),
            }
            notes.insert(0, f"On the weights as stored, {computation.reason}.")
        return computation.model_copy(update=changes | {"notes": tuple(notes)})

    def _with_ruinous_scale(self, computation: Outcome) -> Outcome:
        """A stored scale that reproduces the culprit's error is its cause, whatever else fits."""
        for product in products.products_in(self._layering.tape.nodes):
            name = layer(product.storage.name)
            is_culprit = not name or name.rstrip(".") == computation.culprit
            if product.is_ruined and is_culprit and computation.verdict is Verdict.MISMATCH:
                text = f"the engine follows {name}input_scale, which does not suit the activations"
                fix = "Calibrate it on inputs like these, and store the step, not its inverse."
                cause = Cause(name="scale", text=text, fit=1, fix=fix)
                return computation.model_copy(update={"causes": (cause,)})
        return computation

    def _with_narrow_tables(self, computation: Outcome) -> Outcome:
        """If nothing explains a mismatch, a rounded table of the reference's may be behind it."""
        is_explained = any(cause.fit for cause in computation.causes)
        if computation.verdict is not Verdict.MISMATCH or is_explained or not self._narrow_tables:
            return computation
        reason = (
            f"{computation.reason}; the fault may be the reference's, which holds "
            f"{listed(self._narrow_tables, 2)} in 16 bits (build it in fp32 to tell)"
        )
        return computation.model_copy(update={"reason": reason})

    def _without_padding(self, dumps: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The candidate's logits for the tokens that the reference has."""
        held, wanted = self.audit.vocabularies
        is_padded = {
            name: held > wanted and dump.shape[-1:] == (held,) and _OF_TOKENS.search(name)
            for name, dump in dumps.items()
        }
        return {n: t[..., :wanted].contiguous() if is_padded[n] else t for n, t in dumps.items()}

    def _test_moved_scales(self, found: Trace, source: Mapping[int, Tensor]) -> None:
        """Scales cancel, in any wiring, if the reference gives the same outputs with them moved."""
        moved = {
            found.weights[name]: torch.from_numpy(weight.rescaled_source()).contiguous()
            for name, weight in self._stored.items()
            if any(finding.is_rescaled for finding in weight.findings)
        }
        plain, rescaled = (
            Piece.of(found.tape, found.results, {**source, **changes})() for changes in ({}, moved)
        )
        do_cancel = all(relative_error(rescaled[n], plain[n]) <= _CANCELLED for n in plain)
        self.audit = self.audit.with_scales_tested(do_cancel=do_cancel)

    def _refuse_raw_codes(self) -> None:
        """Codes that the audit could not decode leave nothing to judge their layers on."""
        tensors = self.audit.candidate.tensors
        weights = [w for w in self.audit.weights.values() if w.entry.status != "waived"]
        held = [finding.piece.candidate for weight in weights for finding in weight.findings]
        if not all(weight.is_whole or weight.reference.is_vector for weight in weights):
            held += [tensor for tensor in tensors.values() if tensor not in held]
        raw = [t.name for t in held if t.grid is EXACT and not t.is_vector]
        if raw := raw or [weight.name for weight in weights if is_undecoded(weight.entry)]:
            raise LabError(
                f"The lab cannot decode the codes of {listed(raw, 2)}. Store int8 or fp8 as "
                "weight and weight_scale, or record the model and give its dequantised weights: "
                'lab.check(lab.record(model, inputs), reference, inputs, "int4", weights=floats).'
            )

    def _looked_up(self, dumps: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Iterator[str]:
        """The dumps that begin and end with a row of a stored embedding."""
        for weight in self._stored.values():
            if len(weight.reference.shape) == 2 and _LOOKED_UP.search(weight.name):
                looked_up, multiplied = _copies(weight)
                table = state[weight.name] if looked_up is multiplied else _values(looked_up)
                for name, dump in dumps.items():
                    if dump.numel() and dump.shape[-1:] == table.shape[1:]:
                        rows = dump.reshape(-1, table.shape[1])[[0, -1]].to(table.dtype)
                        if all(table[table[:, 0] == row[0]].eq(row).all(1).any() for row in rows):
                            yield name

    def _aligned(self, setting: Setting, seen: Observed, progress: Progress) -> Layering:
        """Match the taps, fit the quantisers between them, and match again if those changed."""
        found, tape = setting.trace, setting.trace.tape
        source = {found.weights[name]: self._source[name].detach() for name in self._stored}
        self._unquantised = Piece.of(tape, found.results, source)(torch.float32)
        if self.audit.has_unproven_scales:
            self._test_moved_scales(found, source)
        narrow = {}
        for name, weight in self._stored.items():
            looked_up, multiplied = _copies(weight)
            if multiplied.worst.piece.candidate.grid.bits < 32:
                narrow[found.weights[name]] = self._storage(multiplied)
            for node in tape.readers.get(found.weights[name], ()):
                if node.name == "embedding" and looked_up is not multiplied:
                    products.replace_op(tape, node, partial(_look_up, _values(looked_up).detach()))
        products.put_on_tape(tape, narrow, _DTYPES.get(setting.arithmetic.storage, torch.float32))
        setting = replace(setting, under_noise=products.with_unpinned_inputs)
        layering = _matched(setting, seen, progress.part(0, 0.5))
        if fit_quantisers(layering):
            layering = _matched(setting, seen, progress.part(0.5, 1))
        if gelu.is_ggml(seen):
            tabled = gelu.in_fp16(layering)
            layering.setting = replace(
                setting, under_noise=lambda piece: tabled(products.with_unpinned_inputs(piece))
            )
        self._layering = layering
        return layering

    def _storage(self, weight: Weight) -> products.Storage:
        stored = weight.worst.piece.candidate

        def beside(key: str) -> float:
            tensor = self.audit.candidate.tensors.get(layer(stored.name) + key)
            return float(tensor.lines(tensor.flat).item()) if tensor and tensor.size == 1 else 0.0

        step, grid = beside("input_scale"), stored.grid
        static = static_quantisers(step, beside("input_zero_point")) if step else ()
        return products.Storage(weight.name, weight.format, grid.bits, bool(grid.absolute), static)

    def _unidentified(self) -> Iterator[Entry]:
        for product in products.products_in(self._layering.tape.nodes):
            if product.unexplained:
                name = f"activations({layer(product.storage.name).rstrip('.') or 'input'})"
                yield Entry(name=name, status="open", reason=_UNIDENTIFIED)

    def _outputs(self) -> dict[str, Tensor]:
        """The candidate's, by the reference's names."""
        layering = self._layering
        pins, results = layering.found.pins, layering.trace.results
        return {n: pins[v] for n, v in results.items() if v in pins} | dict(layering.seen.results)

    def _costs(self, mask: Mask) -> Iterator[str]:
        """A clause on how far the first output is from the reference's on its own weights."""
        for name, actual in list(self._outputs().items())[:1]:
            kind: Kind = "logits" if "logits" in name else "values"
            pair = [mask(t).double().numpy() for t in (actual, self._unquantised[name])]
            counted = pair[1].any(-1) if pair[1].ndim else ...  # a masked row is all zeros
            cost = output_cost([(pair[0][counted], pair[1][counted])], kind)
            yield f"quantisation costs {name} {cost}"

    def _roundings(self) -> str:
        every = products.products_in(self._layering.tape.nodes)
        names = Counter(
            "rounded in an unknown way" if product.unexplained else product.quantiser.name
            for product in every
        )
        return "activations " + (" or ".join(n for n, _ in names.most_common()) or "not rounded")

    def _soundness(self, found: Examination) -> str:
        """What could hide is quoted for the products, which are what quantisation changes."""
        judged = found.layers.judged
        multiplying = [
            finding.hidden
            for finding in judged
            if isinstance(region := finding.region, TapeRegion)
            and any(node.name in PRODUCTS for node in region.piece.nodes)
        ]
        hidden = max(multiplying or [finding.hidden for finding in judged], default=0.0)
        sizes = Counter[str]()
        for weight in self._stored.values():
            for finding in weight.findings:
                sizes[finding.piece.candidate.grid.name] += finding.tally.count
        formats = listed([name for name, _ in sizes.most_common()], 4)
        tensors = "its one tensor is" if len(judged) == 1 else f"all {len(judged):,} tensors are"
        return (
            f"the weights are right for {formats}, and on those, with {self._roundings()}, "
            f"{tensors} within {found.whole.arithmetic.name} rounding; a fault below "
            f"{percent(max(hidden, _LEAST_QUOTED))} of a product could hide"
        )


def _matched(setting: Setting, seen: Observed, progress: Progress) -> Layering:
    """Taps are matched as loosely as in fp16 at least, since a tie may fall either way."""
    found = setting.trace

    def sketched(value: int, tensor: Tensor) -> Tensor:
        found.sketches[value] = sketch(setting.mask(tensor))
        return tensor

    edits = {value: partial(sketched, value) for value in found.sketches}
    replace(found.whole(list(found.results)), edits=edits)()
    loose = max(setting.arithmetic, get_arithmetic("fp16"), key=step_roundoff)
    layering = Layering(replace(setting, arithmetic=loose), seen, progress)
    layering.setting = setting
    return layering


def _copies(weight: Weight) -> tuple[Weight, Weight]:
    """As it is looked up, and as it is multiplied: a tied weight may be stored in two formats."""
    whole = [f for f in weight.findings if f.piece.candidate.size == weight.reference.size]
    if len(whole) < 2:
        return weight, weight
    whole.sort(key=lambda finding: not _LOOKED_UP.search(finding.piece.candidate.name))
    return replace(weight, findings=(whole[0],)), replace(weight, findings=(whole[-1],))


def _values(weight: Weight) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(weight.values()).contiguous(), requires_grad=False)


def _look_up(table: Tensor, _: Tensor, indices: Tensor, *options: Any) -> Tensor:
    return nn.functional.embedding(indices, table)
