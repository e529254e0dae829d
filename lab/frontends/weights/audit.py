"""What the candidate stores for each weight of the reference, and whether that is right."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import names
from lab.frontends.weights.causes import explain
from lab.frontends.weights.compressed_configs import as_configured
from lab.frontends.weights.configs import compare_model_configs
from lab.frontends.weights.conventions import grouped
from lab.frontends.weights.declared import as_declared, unused_format
from lab.frontends.weights.findings import Finding
from lab.frontends.weights.loaders import compare_configs
from lab.frontends.weights.loading import compare_loading
from lab.frontends.weights.metadata import compare_metadata
from lab.frontends.weights.places import Places, find_places
from lab.frontends.weights.rescaling import with_moved_scales
from lab.frontends.weights.rounded_source import with_rounded_source
from lab.frontends.weights.sources import Checkpoint, open_checkpoint
from lab.frontends.weights.stored import Stored, chunks
from lab.frontends.weights.undecoded import Undecoded
from lab.frontends.weights.vocabulary import Vocabulary
from lab.frontends.weights.wiring import Wiring
from lab.progress import SILENT, Progress
from lab.requests import Arithmetic
from lab.results import Cause, Entry, Verdict
from lab.results.ledger import NO_WAIVERS, Waivers, waived

EXPLAINED = 8  # this many wrong weights get their causes

_UNSETTLED = "it lies beyond its step, but evenly, as GPTQ or another revision would leave it"
_UNCANCELLED = "a scale was moved across it, and the reference's outputs change with that scale"
_UNPROVEN = (
    "a scale was moved across it, and the lab cannot tell that this model cancels it (that takes "
    "the config of an architecture that it knows, or a run by lab.check)"
)


@dataclass(frozen=True, eq=False)
class Weight:
    """One weight of the reference, as the candidate stores it."""

    reference: Stored
    findings: tuple[Finding, ...]  # one for each piece, and then one for each tied copy
    verdict: Verdict
    entry: Entry
    is_whole: bool  # whether the candidate holds every element
    cause: Cause | None = None

    @property
    def name(self) -> str:
        return self.reference.name

    @property
    def worst(self) -> Finding:
        """The piece that decides the verdict."""
        order = ("rounded", "fitted", "wrong")
        return max(self.findings, key=lambda each: (order.index(each.standing), each.tally.worst))

    @property
    def stored_as(self) -> str:
        """The candidate's own name for it, such as `blk.0.attn_q.weight`."""
        return " + ".join(dict.fromkeys(each.piece.candidate.name for each in self.findings))

    @property
    def format(self) -> str:
        """Such as `Q4_K`, `int4-128`, `nf4` or `bf16`."""
        return " + ".join(dict.fromkeys(each.piece.candidate.grid.name for each in self.findings))

    def values(self) -> Array:
        """The stored values, decoded now and laid out as the reference has them.

        A norm that is stored as 1 + weight gives the weight. Moved scales stay where they are. If
        the weight is not `is_whole`, the reference's own values fill the gaps.
        """
        return self._laid_out(Finding.stored)

    def rescaled_source(self) -> Array:
        """The reference's values, times the scales that were moved across the weight."""
        return self._laid_out(Finding.expected)

    def _laid_out(self, read: Callable[[Finding, Array], Array]) -> Array:
        reference = self.reference
        values = np.array(reference.lines(reference.flat)).reshape(reference.shape)
        for finding in reversed(self.findings):
            piece = finding.piece
            lines = piece.reference_view.of(values)
            for at in chunks(np.arange(len(piece.lines)), piece.length):
                lines[piece.reference_lines[at]] = read(finding, at) - piece.offset
            values = piece.reference_view.undone(lines, reference.shape)
            piece.release()
        return values


@dataclass(frozen=True, eq=False)
class Audit:
    """Every weight of the reference, by its name there, and the candidate's tensors left over."""

    candidate: Checkpoint
    reference: Checkpoint
    weights: dict[str, Weight]
    extras: tuple[Entry, ...]
    wrong_settings: dict[str, Cause]  # by their keys in the metadata or the config
    compared_settings: int  # how many were held against the source's
    vocabularies: tuple[int, int]  # the candidate's and the reference's, or zeros if they are equal

    @property
    def has_unproven_scales(self) -> bool:
        return any(weight.entry.reason == _UNPROVEN for weight in self.weights.values())

    def with_scales_tested(self, *, do_cancel: bool) -> "Audit":
        """The audit as it is once a run has shown whether the moved scales cancel."""

        def tested(weight: Weight) -> Weight:
            if weight.entry.reason != _UNPROVEN:
                return weight
            if not do_cancel:  # the lab may have missed a half of the move, so it is no mismatch
                entry = Entry(name=weight.name, status="open", reason=_UNCANCELLED)
                return replace(weight, entry=entry)
            findings = tuple(finding.proven() for finding in weight.findings)
            entry = Entry(name=weight.name, allowance="calibrated")
            return replace(weight, findings=findings, verdict=Verdict.ROUNDING, entry=entry)

        return replace(self, weights={name: tested(w) for name, w in self.weights.items()})

    @cached_property
    def ledger(self) -> tuple[Entry, ...]:
        return (*(weight.entry for weight in self.weights.values()), *self.extras)

    @cached_property
    def wrong(self) -> list[Weight]:
        """Those that have a cause come first, and otherwise they keep the reference's order."""
        wrong = [weight for weight in self.weights.values() if weight.verdict is Verdict.MISMATCH]
        return sorted(wrong, key=lambda weight: weight.cause is None or not weight.cause.fit)

    @property
    def verdict(self) -> Verdict:
        if self.wrong or self.wrong_settings:
            return Verdict.MISMATCH
        is_open = any(entry.status == "open" for entry in self.ledger)
        is_earned = not is_open and any(w.entry.status == "judged" for w in self.weights.values())
        return Verdict.ROUNDING if is_earned else Verdict.INCONCLUSIVE


def audit_weights(
    candidate: Any,
    reference: Any,
    arithmetic: Arithmetic | None = None,
    waivers: Waivers = NO_WAIVERS,
    progress: Progress = SILENT,
    *,
    is_rounded_later: bool = False,
) -> Audit:
    """Hold each of the candidate's weights against its source. Each side is read piece by piece.

    A side is a module, a dict, a file or a folder. `waivers` may use either side's names.
    `is_rounded_later` says that the engine may round them to the declared format as it runs.
    """
    progress(0.0, "Reading")
    held, source = open_checkpoint(candidate, "candidate"), open_checkpoint(reference, "reference")
    vocabulary = Vocabulary.of(held, source)
    contradictions = list(compare_configs(held, waivers))
    held, source = as_configured(vocabulary.candidate), vocabulary.reference
    progress(0.02, "Pairing the weights by their values")
    places = find_places(source, held)
    wiring = Wiring(source.config or held.config, source.tensors)
    findings = _tallied(places, arithmetic, progress.part(0.1, 0.9))
    findings = [_as_one_plus_weight(finding, wiring) for finding in findings]
    findings = with_moved_scales(with_rounded_source(findings), wiring)
    progress(0.9, "Looking for causes")
    by_weight = grouped(findings, lambda finding: finding.piece.reference)
    is_fitted = _is_fitted(findings)
    undecoded = Undecoded(_spare(held, places))
    weights = {
        name: _waived(_weight(t, tuple(by_weight[t]), places, undecoded, is_fitted), waivers)
        for name, t in source.tensors.items()
    }
    wrong = [w for w in weights.values() if w.verdict is Verdict.MISMATCH and w.cause is None]
    for weight in wrong[:EXPLAINED]:
        cause = explain(weight.worst, places.found, allows_fitting=is_fitted)
        weights[weight.name] = replace(weight, cause=cause)
    settings = dict([*compare_metadata(held, source), *compare_model_configs(held, source)])
    settings |= compare_loading(held, source, places)
    compared = sum(key not in waivers for key in settings)
    entries = {entry.name: entry for entry in (*vocabulary.entries, *_extras(held, source, places))}
    entries |= {key: Entry(name=key) for key in settings if key not in weights}
    for entry, contradiction in contradictions:
        entries[entry.name], settings[entry.name] = entry, contradiction
    if arithmetic and not is_rounded_later and (format := unused_format(findings, arithmetic)):
        reason = f"nothing was quantised, although {format} is declared"
        entries["arithmetic"] = Entry(name="arithmetic", status="open", reason=reason)
    extras = waivers.applied(list(entries.values()))
    wrong_settings = {key: why for key, why in settings.items() if why and key not in waivers}
    return Audit(held, source, weights, extras, wrong_settings, compared, vocabulary.sizes)


def _tallied(places: Places, arithmetic: Arithmetic | None, progress: Progress) -> list[Finding]:
    pieces = [piece for each in places.pieces.values() for piece in each]
    findings, done, total = [], 0, sum(len(piece.lines) * piece.length for piece in pieces)
    for piece in pieces:
        progress(done / total, f"Comparing {piece.reference.name}")
        if arithmetic:
            declared = as_declared(piece.candidate, arithmetic, piece.reference.name)
            piece = replace(piece, candidate=declared)
        findings.append(Finding(piece))
        done += findings[-1].tally.count
    return findings


def _as_one_plus_weight(finding: Finding, wiring: Wiring) -> Finding:
    """A norm that multiplies by 1 + weight may have been rounded as that sum."""
    if finding.standing == "rounded" or not wiring.adds_one(finding.piece.reference.name):
        return finding
    again = replace(finding, is_rounded_as_sum=True)
    return again if again.standing == "rounded" else finding


def _spare(held: Checkpoint, places: Places) -> list[Stored]:
    """The candidate's tensors that hold no weight of the reference's, and are no tables."""
    used = {piece.candidate for pieces in places.pieces.values() for piece in pieces}
    return [
        t for t in held.tensors.values() if t not in used and not names.is_derived(t.name, t.shape)
    ]


def _is_fitted(findings: Sequence[Finding]) -> bool:
    """GPTQ and clipping touch most matrices. One that is alone in its excess is wrong."""
    on_grids = [each for each in findings if each.piece.candidate.grid.absolute]
    sound = [each for each in on_grids if each.standing != "wrong"]
    moved = sum(not each.tally.is_nearest for each in sound)
    return moved >= max(len(sound) / 2, min(len(sound), 2), 1)


def _weight(
    tensor: Stored,
    findings: tuple[Finding, ...],
    places: Places,
    undecoded: Undecoded,
    is_fitted: bool,
) -> Weight:
    is_whole, namesake = places.covers(tensor), places.namesakes.get(tensor)

    def weight(verdict: Verdict, cause: Cause | None = None, **entry: Any) -> Weight:
        return Weight(tensor, findings, verdict, Entry(name=tensor.name, **entry), is_whole, cause)

    has_other_shape = not is_whole and namesake is not None and namesake.grid.bits < 64
    is_expected = not has_other_shape and not names.is_derived(tensor.name, tensor.shape)
    if is_expected and (entry := undecoded.entry(tensor, findings, is_whole=is_whole)):
        return Weight(tensor, (), Verdict.INCONCLUSIVE, entry, is_whole=False)
    fitted = [each for each in findings if each.standing == "fitted"]
    if any(each.standing == "wrong" for each in findings) or (fitted and not is_fitted):
        return weight(Verdict.MISMATCH, _misfolded(findings))
    if not findings and names.is_derived(tensor.name, tensor.shape):
        reason = "it is a table or a counter"
        return weight(Verdict.ROUNDING, status="exempt", reason=reason, allowance="no_weight")
    if namesake and has_other_shape:
        text = f"{namesake.name} has the shape {namesake.shape}, where {tensor.shape} is expected"
        return weight(Verdict.MISMATCH, Cause(name="shape", text=text))
    if not is_whole:
        reason = f"{'only part' if findings else 'nothing'} of it was found in the candidate"
        return weight(Verdict.INCONCLUSIVE, status="open", reason=reason)
    if not all(each.piece.candidate.grid.calibrated or each.is_rescaled for each in fitted):
        return weight(Verdict.INCONCLUSIVE, status="open", reason=_UNSETTLED)
    if not all(each.scaling.is_proven for each in findings):
        return weight(Verdict.INCONCLUSIVE, status="open", reason=_UNPROVEN)
    if fitted or any(each.is_rescaled for each in findings):
        return weight(Verdict.ROUNDING, allowance="calibrated")
    is_source_rounded = any(each.is_source_rounded for each in findings)
    return weight(Verdict.ROUNDING, allowance="rounded_reference" if is_source_rounded else "")


def _misfolded(findings: Sequence[Finding]) -> Cause | None:
    if not (matrix := next(filter(None, (each.scaling.meant_for for each in findings)), None)):
        return None
    text = f"it took the inverse of the scale on the inputs of {matrix}, but the two do not cancel"
    fix = "Fold it into the norm that the matrix reads, and in Gemma into 1 + weight."
    return Cause(name="scale", text=text, fit=1, fix=fix)


def _waived(weight: Weight, waivers: Waivers) -> Weight:
    own = [each.piece.candidate.name for each in weight.findings]
    if weight.name not in waivers and not (own and all(name in waivers for name in own)):
        return weight
    return replace(weight, verdict=Verdict.ROUNDING, entry=waived(weight.name), cause=None)


def _extras(held: Checkpoint, source: Checkpoint, places: Places) -> Iterator[Entry]:
    used = {piece.candidate for pieces in places.pieces.values() for piece in pieces}
    for name, tensor in held.tensors.items():
        if tensor in used or tensor in places.namesakes.values():
            continue
        if names.is_derived(name, tensor.shape) or _is_neutral(tensor, held):
            reason = "it is a table, a counter, a scale of activations or a bias of zeros"
            yield Entry(name=name, status="exempt", reason=reason, allowance="no_weight")
        else:
            yield Entry(name=name, status="open", reason="the reference has no source for it")
    for side in (held, source):
        for name, reason in side.unread.items():
            problem = f" ({reason.rstrip('.')})" if reason else ""
            yield Entry(name=name, status="open", reason=f"it could not be read{problem}")


def _is_neutral(tensor: Stored, held: Checkpoint) -> bool:
    """Quantised layers often get a bias of zeros, or a scalar for their outputs' grid."""
    if names.is_bias(tensor.name) and tensor.is_vector:
        return not tensor.lines(tensor.flat).any()
    layer = names.layer(tensor.name)
    return tensor.name == f"{layer}scale" and f"{layer}zero_point" in held.tensors
