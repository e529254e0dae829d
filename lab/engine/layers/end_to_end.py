"""A model's results from its inputs alone, and what explains their error if no layer does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

import torch

from lab.engine.budget.reference import Tensors
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.driver import Examination, examine
from lab.engine.judge.measures import relative_error, scale_error
from lab.engine.judge.subject import Remarks, Subject
from lab.engine.layers.alignment import Finish, TapeReference, finished
from lab.engine.layers.layering import Layering
from lab.engine.layers.partial_sums import Steps
from lab.engine.layers.position_tables import PositionTable
from lab.engine.tape.tape import Piece
from lab.files.layout import listed
from lab.formats import Format
from lab.progress import Progress
from lab.results import Verdict
from lab.results.ledger import Waivers


@dataclass(frozen=True)
class EndToEnd:
    """Some results of a candidate whose taps are matched."""

    layering: Layering
    results: Tensors
    values: Mapping[str, int]  # of the results, on the tape
    finish: Finish
    waivers: Waivers
    tables: Sequence[PositionTable] = ()
    explanations: Callable[[Piece], Iterable[Suspect]] = lambda piece: ()
    stored_in: Mapping[str, Format] = field(default_factory=dict)

    def examined(self, remarks: Remarks, progress: Progress, *, explain: bool) -> Examination:
        """Hand the layers and the results to the driver."""
        setting, layering = self.layering.setting, self.layering
        progress(0, "Running the reference in float64")
        as_traced = {n: self.finish(n, t) for n, t in layering.free_run(self.values).items()}
        expected = self._run(self._piece) if self._piece.feeds else as_traced
        plain = replace(setting, ports=lambda piece: (), partial_sums=self._partial_sums())
        reference = TapeReference(self._piece, plain, expected, self.finish)
        reference.stored_in = self.stored_in
        places = dict[str, str]()
        subject = Subject(
            {name: self.finish(name, tensor) for name, tensor in self.results.items()},
            reference,
            explanations=self._suspects(places),
            rerun=setting.rerun,
        )
        remarks = replace(remarks, places=places, caveats=[*layering.ties, *remarks.caveats])
        found = examine(
            subject,
            layering.alignment,
            remarks,
            waivers=self.waivers,
            explain=explain,
            progress=progress.part(0.1, 1),
        )
        if found.verdict is Verdict.MISMATCH or expected is as_traced:
            return found
        return found.with_remarks(
            caveats=[*remarks.caveats, *self._reach(found, as_traced, expected)]
        )

    @cached_property
    def _piece(self) -> Piece:
        """It goes on from a waived layer's tap, and reads the reference's own tables."""
        leaves = self.layering.tape.leaves
        pins = {t.value: t.exact for t in self.tables if t.exact is not leaves[t.value]}
        for pair in self.layering.pins if self.waivers.patterns else ():
            layer = self.layering.alignment.region(pair, frozenset()).layer
            if pair.name in self.waivers or (layer and layer in self.waivers):
                pins[pair.value] = pair.actual()
        return Piece.of(self.layering.tape, self.values, pins)

    def _partial_sums(self) -> Steps:
        alignment, sums = self.layering.alignment, Steps()
        for site in (site for site in alignment.keys if site.tap):
            sums |= alignment.region(site, frozenset()).split_products()
        return sums | dict(self.layering.setting.partial_sums)

    def _run(self, piece: Piece) -> Tensors:
        return finished(piece, self.finish)

    def _suspects(self, places: dict[str, str]) -> Iterator[Suspect]:
        """Mistakes that no single layer shows. Each puts the layer to blame among the `places`."""
        if self.tables:
            places["rounded_table"] = self.tables[0].name.rpartition(".")[0]
            feeds = {**self._piece.feeds, **{t.value: t.rounded for t in self.tables}}
            yield Suspect(
                "rounded_table",
                f"it stores {self._rounded_tables}, an error that grows with the position",
                partial(self._run, replace(self._piece, feeds=feeds)),
                fix="Keep that table in fp32. Converting a whole model rounds it; loading the "
                "model in that dtype does not.",
                rank=-1,
            )
        yield from self._accumulated_bias(places)
        yield from self.explanations(self._piece)

    def _accumulated_bias(self, places: dict[str, str]) -> Iterator[Suspect]:
        """The reference with each layer scaled as it was measured to be."""
        alignment, scales = self.layering.alignment, {}
        for pair in self.layering.pins:
            values = alignment.region(pair, frozenset()).values() if pair.role == "output" else None
            if values and (scale := scale_error(*values)):
                scales[pair] = scale
        total = sum(scales.values())
        leaning = [pair for pair, scale in scales.items() if scale * total > 0]
        if len(leaning) < 2:
            return
        places["accumulated_bias"] = leaning[0].layer or leaning[0].name
        mean = fmean(scales[pair] for pair in leaning)
        edits = {pair.value: partial(torch.mul, other=1 + s) for pair, s in scales.items()}
        yield Suspect(
            "accumulated_bias",
            f"{len(leaning)} layers each scale their result by about {1 + mean:.5g}, which adds up",
            partial(self._run, replace(self._piece, edits=edits)),
            fix="Look for a factor or a rounding mode that those layers share.",
            rank=-1,
        )

    @property
    def _rounded_tables(self) -> str:
        dtype = str(self.tables[0].rounded.dtype).removeprefix("torch.")
        return f"{listed([table.name for table in self.tables], 2)} rounded to {dtype}"

    def _reach(self, found: Examination, rounded: Tensors, exact: Tensors) -> Iterator[str]:
        """A clause on the length from which the tables' error, which grows with it, will show."""
        shares = [
            relative_error(rounded[tensor.name], exact[tensor.name]) / tensor.budget.hidden
            for tensor in found.whole.tensors
            if tensor.role == "output" and tensor.budget and tensor.budget.hidden
        ]
        if self.tables and (share := max(shares, default=0)):
            length = max(table.last_position for table in self.tables) / min(share, 1)
            yield (
                f"it stores {self._rounded_tables}, which will move the outputs beyond rounding "
                f"from about {float(f'{length:.1g}'):,.0f} positions on"
            )
