"""A torch reference's tape beside a candidate's taps, as regions for the localiser."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from lab.arithmetic.precision import Precision, coarsest
from lab.engine.budget.reference import Reference, Rows, Tensors, cut_rows
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.judgement import Judgement
from lab.engine.judge.measures import RowErrors, row_errors
from lab.engine.judge.regions import Alignment, Inspection, Region
from lab.engine.layers.partial_sums import Steps, accumulated_gradient, split_products
from lab.engine.layers.sites import Site
from lab.engine.tape.lineage import Lineage, lineage_since
from lab.engine.tape.masks import Mask
from lab.engine.tape.rows import on_rows
from lab.engine.tape.tape import PRODUCTS, Piece
from lab.engine.tape.taps import Tap
from lab.engine.tape.trace import Trace
from lab.engine.thresholds import THRESHOLDS as T
from lab.files.layout import listed
from lab.formats import round_to
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Cause, Verdict

_NEARBY = 16
PASSING = ("add", "view", "_unsafe_view")


@dataclass(frozen=True)
class Setting:
    """What all regions of one check share."""

    trace: Trace
    arithmetic: Arithmetic
    seed: int
    mask: Mask = field(default_factory=Mask)
    explain: Callable[[TapeRegion], Iterable[Suspect]] = lambda region: ()
    ports: Callable[[Piece], Iterable[Piece]] = lambda piece: ()  # other right ways to write one
    rerun: Callable[[], object] | None = None
    names_by_reference: bool = False  # for a candidate that has no submodules of its own
    # Unless it was declared: the arithmetic of a region from how the candidate computed it.
    arithmetic_in: Callable[[Lineage], Arithmetic] | None = None
    unrounded_taps: Callable[[], Mapping[Tap, Tensor]] = dict  # from a float64 run of the candidate
    # For values that the candidate added up from stored parts: steps that only round as those did.
    partial_sums: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # A piece as its budget is drawn, where an op's noise depends on which values are pinned.
    under_noise: Callable[[Piece], Piece] = lambda piece: piece


class TapeReference(Reference):
    """The budget of a piece of tape."""

    def __init__(self, piece: Piece, setting: Setting, expected: Tensors, finish: Finish) -> None:
        sums = {v: steps for v, steps in setting.partial_sums.items() if v not in piece.feeds}
        noisy = setting.under_noise(replace(piece, edits={**sums, **piece.edits}))
        program = partial(finished, noisy, finish)
        super().__init__(program, setting.arithmetic, setting.seed, expected=expected)
        self._others = partial(map, partial(finished, finish=finish), setting.ports(piece))
        self._piece, self._setting, self._finish = piece, setting, finish

    def on_rows(self, rows: Rows) -> Reference:
        """The other rows are not even computed, where the piece allows that."""
        if (piece := on_rows(self._piece, rows)) is None:
            return super().on_rows(rows)
        masks = {name: self._counted(name)[picked] for name, picked in rows.items()}

        def finish(name: str, tensor: Tensor) -> Tensor:
            return tensor.where(masks[name], 0) if name in rows else self._finish(name, tensor)

        part = TapeReference(piece, self._setting, cut_rows(rows, self.expected), finish)
        part.stored_in = self.stored_in
        return part

    def _counted(self, name: str) -> Tensor:
        """A matrix that is true wherever no mask hides a result."""
        shape = self.expected[name].shape
        return self._finish(name, torch.tensor(True).expand(shape)).reshape(-1, shape[-1])

    def ports(self) -> Iterator[Tensors]:
        yield from super().ports()
        yield from self._others()


Finish = Callable[[str, Tensor], Tensor]


def finished(piece: Piece, finish: Finish, dtype: torch.dtype = torch.float64) -> Tensors:
    return {name: finish(name, tensor) for name, tensor in piece(dtype).items()}


class TapeAlignment(Alignment):
    is_whole = True

    def __init__(self, setting: Setting, sites: Sequence[Site]) -> None:
        self.setting, self._probes = setting, sites
        self.pinned = {site.value: site for site in sites if site.is_pin}
        self.free: dict[int, Tensor] = {}  # values of the reference's run with no pins
        self.inherited: dict[Site, RowErrors] = {}  # in the place of those that found no room
        self.split_sums: dict[tuple[Site, frozenset[Site]], Steps] = {}  # of each region so far
        self._room = T.kept

    def note_free(self, value: int, tensor: Tensor) -> None:
        """Keep a pinned value of the run with no pins, or else measure its region against it."""
        self._room -= tensor.numel()
        region = self.region(self.pinned[value], frozenset())
        if self._room >= 0:
            self.free[value] = tensor.float()
        elif values := region.values():
            self.inherited[region.site] = row_errors(values[1], region.finish(region.name, tensor))

    @cached_property
    def keys(self) -> list[Site]:
        return sorted(self._probes, key=lambda site: (site.value, not site.is_pin))

    @cached_property
    def unrounded_taps(self) -> Mapping[Tap, Tensor]:
        return self.setting.unrounded_taps()

    def release(self) -> None:
        vars(self).pop("unrounded_taps", None)

    def region(self, key: Site, unpinned: frozenset[Site]) -> TapeRegion:
        return TapeRegion(self, key, unpinned)

    def tied(self, keys: Collection[Site]) -> set[Site]:
        return {site for site in self.keys if site.forward in keys}


@dataclass(frozen=True)
class _Pins(Mapping[int, Tensor]):
    """Those that one region may start from."""

    pinned: Mapping[int, Site]
    unpinned: frozenset[Site]
    own: Site

    def __contains__(self, value: object) -> bool:
        site = self.pinned.get(value) if isinstance(value, int) else None
        return site is not None and site is not self.own and site not in self.unpinned

    def __getitem__(self, value: int) -> Tensor:
        return self.pinned[value].actual()

    def __iter__(self) -> Iterator[int]:
        return filter(self.__contains__, self.pinned)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class TapeRegion(Region):
    def __init__(self, alignment: TapeAlignment, site: Site, unpinned: frozenset[Site]) -> None:
        self.alignment, self.setting, self.site = alignment, alignment.setting, site
        self.pins = _Pins(alignment.pinned, unpinned, site)
        self.role, self.is_reported = site.role, site.is_reported
        self.is_choice = site.choice is not None

    @cached_property
    def piece(self) -> Piece:
        return Piece.of(self.setting.trace.tape, {self.name: self.site.value}, self.pins)

    @property
    def name(self) -> str:
        return self.site.name

    @property
    def layer(self) -> str | None:
        if self.setting.names_by_reference and not self.site.layer:
            tape = self.piece.tape
            working = [
                n for n in self.piece.nodes if not n.is_view and n.results[0] not in tape.tables
            ]
            if self.role == "gradient":
                return common_layer([node.scope for node in working if node.name not in PASSING])
            return common_layer([n.scope for n in working if n.results[0] in tape.activations])
        if self.site.layer is None and self.role == "gradient":
            return self._layer_of(
                [p for p in self._gradients if not self._passes_on(p)] or self._gradients
            )
        return self.site.layer

    @property
    def sources(self) -> list[Site]:
        return [self.alignment.pinned[value] for value in self.piece.feeds]

    @property
    def is_port(self) -> bool:
        return self.site.is_port

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """That of its own layers. A gradient has the dtype of its tensor, however narrow."""
        own, site = self.setting.arithmetic, self.site
        if isinstance(own, Precision):
            own = own.within(node.scope for node in self.piece.nodes if not node.is_view)
        elif self.setting.arithmetic_in and site.tap and not site.choice:
            sources = [source.tap for source in self.sources if source.tap]
            if (lineage := lineage_since([site.tap], sources)).dtypes:
                return self.setting.arithmetic_in(lineage)
        if self.role != "output" and (dtype := site.actual().dtype).is_floating_point:
            return coarsest([own, get_arithmetic(dtype)]) if dtype.itemsize < 4 else own
        return own

    @property
    def longest_sum(self) -> int:
        return self.piece.longest_sum

    def values(self) -> tuple[Tensor, Tensor] | None:
        known = None if self.pins.unpinned else self.site.expected
        try:
            computed = self.piece()[self.name] if known is None else known.double()
        except (RuntimeError, IndexError):
            return None
        expected = self.finish(self.name, computed)
        if choice := self.site.choice:
            return self._masked(choice.picked(computed, in_order=self.is_port)), expected
        return self._masked(self.site.actual().detach().cpu()), expected

    def finish(self, name: str, computed: Tensor) -> Tensor:
        """What is judged of the value that the piece computes."""
        return self._masked(self.site.choice.best(computed) if self.site.choice else computed)

    def inherited(self, expected: Tensor) -> RowErrors | None:
        if (free := self.alignment.free.get(self.site.value)) is not None:
            return row_errors(expected, self.finish(self.name, free))
        dropped = {site.value for site in self.pins.unpinned}
        is_as_measured = all(dropped.isdisjoint(node.results) for node in self.piece.nodes)
        return self.alignment.inherited.get(self.site) if is_as_measured else None

    def reference(self, expected: Tensor) -> Reference:
        sums = self.split_products() | dict(self.setting.partial_sums)
        if self.role == "gradient" and not self.site.is_activation:
            taps = [(site.forward or site).tap for site in self.sources]
            calls = max((len(tap.parts) for tap in taps if tap), default=0)
            sums = accumulated_gradient(self.site.value, expected, calls) | sums
        setting = replace(self.setting, arithmetic=self.arithmetic, partial_sums=sums)
        return TapeReference(self.piece, setting, {self.name: expected}, self.finish)

    def split_products(self) -> Steps:
        """The noise of its products that the candidate added up from parts."""
        known, key = self.alignment.split_sums, (self.site, self.pins.unpinned)
        if key not in known:
            sources = {source.tap for source in self.sources if source.tap}
            inner = lineage_since([self.site.tap] if self.site.tap else [], sources).taps - sources
            known[key] = split_products(self.piece, inner)
        return known[key]

    def run(self, piece: Piece) -> Tensors:
        """The float64 result of the region's piece as a hypothesis has changed it."""
        return finished(piece, self.finish)

    def suspects(self) -> Sequence[Suspect] | None:
        """Where the budget is many roundings, it is drawn to say how large a fault could hide."""
        steps = [node.name for node in self.piece.nodes if not node.is_view]
        amplifies = any("softmax" in name or "attention" in name for name in steps)
        return () if amplifies or sum(name in PRODUCTS for name in steps) > 3 else None

    def explanations(self) -> Iterable[Suspect]:
        return () if self.site.choice else self.setting.explain(self)

    def rerun(self) -> None:
        if self.setting.rerun:
            self.setting.rerun()

    def unrounded(self) -> TapeRegion | None:
        """Only in 16 bits, where rounding can hide a formula, and on the weights as stored."""
        sites, storage = [self.site, *self.sources], self.arithmetic.storage_format
        if storage.bits >= 32 or self.site.choice or not all(site.tap for site in sites):
            return None
        tape, read = self.piece.tape, {value for node in self.piece.nodes for value in node.reads}
        weights = (tape.leaves[v] for v in read & tape.floats - tape.tables if v in tape.leaves)
        if not all(w.itemsize < 4 or torch.equal(round_to(w, storage.name), w) for w in weights):
            return None
        taps, wide = self.alignment.unrounded_taps, []
        for site in sites:
            if site.tap is None or site.tap not in taps:
                return None
            tensor = site.held[1](taps[site.tap]) if site.held else taps[site.tap]
            wide.append(replace(site, actual=tensor.detach, expected=None, held=None, tap=None))
        setting = replace(self.setting, arithmetic=get_arithmetic("fp32"), rerun=None)
        return TapeAlignment(setting, wide).region(wide[0], frozenset())

    def inspect(self, judgement: Judgement, error: float) -> Inspection:
        """Blames a source that is out of order, or a gradient that the error is like."""
        if self.site.is_repeat and judgement.verdict is Verdict.MISMATCH:
            steps = dict.fromkeys(node.name for node in self.piece.nodes if not node.is_view)
            text = f"it leaves out the reference's {listed([*steps], 4)}"
            known = [
                cause for cause in judgement.causes if cause.name in ("residual_source", "setting")
            ]
            return Inspection((*known, Cause(name="missing_step", text=text, fix="Add that step.")))
        cause = next((cause.name for cause in judgement.causes), None)
        if cause in ("permuted_weight", "swapped_halves") and (odd := self._odd_source()):
            return Inspection(layer=odd.layer)
        if cause == "permuted_weight" and (held := self.as_held()):
            source = next(site for site in self.sources if site.value in held)
            both = common_layer([source.layer or "", self.layer or ""])
            return Inspection(layer=source.layer if source.is_named else both)
        if judgement.verdict is not Verdict.MISMATCH or self.role != "gradient" or self.site.layer:
            return Inspection()
        actual, expected = self.values() or (torch.zeros(()), torch.zeros(()))
        for source in filter(self._passes_on, self._gradients):
            passed = source.actual().double().flatten()
            is_sized = passed.numel() == actual.numel() and actual.shape == expected.shape
            if is_sized and _cosine((actual - expected).flatten(), passed) > T.same_column:
                return Inspection(layer=self._layer_of(self._gradients))
        return Inspection()

    def nearby(self) -> dict[int, Tensor]:
        """The last few pins before it, which the candidate may have taken for its inputs."""
        earlier = sorted(value for value in self.pins if value < self.site.value)
        return {value: self.pins[value] for value in earlier[-_NEARBY:]}

    def as_held(self) -> dict[int, Tensor]:
        """Its permuted sources, as a layer would take them that does not know of their order."""
        return self._as_usual() or {
            site.value: site.actual()[..., site.columns.argsort()]
            for site in self.sources
            if site.columns is not None and bool((site.columns.diff() < 0).any())
        }

    def _as_usual(self) -> dict[int, Tensor]:
        """Those with a layout that other blocks lack, and views of such, read as in the others."""
        found = {}
        for site in self.sources:
            before = self.alignment.region(site, self.pins.unpinned)
            if site.usual and site.held:
                found[site.value] = site.usual(site.held[0])
            elif all(node.is_view for node in before.piece.nodes) and (odd := before._as_usual()):
                found[site.value] = replace(before.piece, feeds=odd)()[before.name]
        return found

    def _odd_source(self) -> Site | None:
        """Where a layout that other blocks lack began. Attention hands on that of its values."""
        for source in self.sources:
            if source.value in self.as_held():
                before = self.alignment.region(source, self.pins.unpinned)._odd_source()
                if before or source.usual:
                    return before or source
        return None

    @property
    def _gradients(self) -> list[Site]:
        return [site for site in self.sources if site.forward]

    def _passes_on(self, source: Site) -> bool:
        """Whether a gradient is only added to the others, as a residual connection's is."""
        reached = {source.value}
        for node in self.piece.nodes:
            if reached.intersection(node.reads):
                if node.name not in PASSING:
                    return False
                reached.update(node.results)
        return True

    def _layer_of(self, gradients: Sequence[Site]) -> str | None:
        """With no gradients before it, the region runs back through the outputs' own layers."""
        outputs = (site for site in self.alignment.keys if site.is_port and site.role == "output")
        sites = [site.forward for site in gradients if site.forward] or outputs
        return common_layer([site.layer or "" for site in sites])

    def _masked(self, tensor: Tensor) -> Tensor:
        value = self.site.choice.indices if self.site.choice else self.site.value
        return self.setting.trace.positions_of(value)(tensor)


def _cosine(first: Tensor, second: Tensor) -> float:
    return abs(float(torch.cosine_similarity(first, second, 0)))


def common_layer(layers: Sequence[str]) -> str | None:
    """The innermost submodule that holds all of these."""
    shared = []
    for parts in zip(*(layer.split(".") for layer in layers), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared) or None
