"""From a candidate's taps and a reference's trace to the findings along the model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain

from torch import Size, Tensor

from lab.engine.budget.steps import step_roundoff
from lab.engine.layers.alignment import Setting, TapeAlignment
from lab.engine.layers.matching import Matches, match
from lab.engine.layers.sites import Site
from lab.engine.layers.tap_index import Match
from lab.engine.tape.layouts import Layout, distance, sketch
from lab.engine.tape.tape import PRODUCTS, Piece
from lab.engine.tape.taps import Frame, Tap, numbered
from lab.engine.tape.trace import UntraceableError
from lab.engine.tape.weights import are_equal
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import first_line
from lab.files.pairing import pair_names
from lab.progress import SILENT, Progress
from lab.results import gradient_name, role_of


@dataclass(frozen=True)
class Observed:
    """All that was seen of a candidate's run."""

    taps: Sequence[Tap]
    results: Mapping[str, Tensor]  # outputs, gradients and state, under the reference's names
    outputs: Mapping[str, Tap] = field(default_factory=dict)  # the taps that are outputs
    owners: Mapping[str, str] = field(default_factory=dict)  # the submodule of a weight's result
    writes: Mapping[str, Tap] = field(default_factory=dict)  # of the results written in place
    is_dump: bool = False
    certain: Collection[Tap] = ()  # those that are held to their namesakes with no confirming


class Layering:
    """One candidate's taps, matched."""

    def __init__(self, setting: Setting, seen: Observed, progress: Progress = SILENT) -> None:
        self.setting, self.seen, self.trace = setting, seen, setting.trace
        self.tape = self.trace.tape
        inner = {tap for name, tap in seen.outputs.items() if not self._is_last(name)}
        taps = [tap for tap in seen.taps if tap not in inner or tap.is_layer or not tap.is_result]
        unit = step_roundoff(setting.arithmetic)
        self.found: Matches = match(self.trace, taps, self._namesakes, setting.mask, unit, progress)
        self.matched = {found.tap for found in self.found.matches.values()}
        for guess in [] if seen.is_dump else list(self._in_the_same_place()):
            self.found.add(guess, setting.mask)
            self.matched.add(guess.tap)

    @cached_property
    def alignment(self) -> TapeAlignment:
        """The matched taps and the results, as regions for the driver."""
        sites = [*self.pins, *self._choices(), *self._ports(), *self._aliases()]
        alignment = TapeAlignment(self.setting, sites)
        alignment.together = tuple(self._together())
        alignment.noun = "tensor" if self.seen.is_dump else "layer"
        return alignment

    def free_run(self, wanted: Mapping[str, int]) -> dict[str, Tensor]:
        """Some values in float64, with no pins. From then on, findings have inherited errors."""

        def keep(value: int, tensor: Tensor) -> Tensor:
            if value in wanted.values():
                self.alignment.free[value] = tensor
            else:
                self.alignment.note_free(value, tensor)
            return tensor

        values = {site.value for site in self.pins} | self.tape.floats.intersection(wanted.values())
        nodes = self.tape.between((), values | set(wanted.values()))
        edits = {value: partial(keep, value) for value in values}
        try:
            results = Piece(self.tape, nodes, {}, wanted, edits=edits)()
        except RuntimeError as error:
            raise UntraceableError(
                f"its ops do not replay in float64 ({first_line(error)})"
            ) from None
        for name, tensor in results.items():
            live = self.trace.sketches.get(wanted[name])
            if live is None or not live.any() or not tensor.is_floating_point():
                continue
            if distance(sketch(self.setting.mask(tensor)), live) > T.tight_most:
                raise UntraceableError(f"its ops give another {name} when they are replayed")
        return results

    @cached_property
    def pins(self) -> list[Site]:
        """The matched activations, and their gradients."""
        ports = {(self.trace.results.get(name), tap) for name, tap in self.seen.outputs.items()}
        forward, backward = [], dict[int, Site]()
        for value, found in sorted(self.found.matches.items()):
            if value in self._unused:
                continue
            tap, is_dump = found.tap, self.seen.is_dump
            site = Site(
                f"{tap.name} as {self.called(value)}" if found.first else tap.name,
                value,
                partial(self.found.pins.__getitem__, value),
                tap.name if is_dump else self._holder(found),
                is_repeat=found.first is not None,
                is_port=((value, tap) in ports and found.layout.is_plain)
                or (tap in self.seen.certain and found.is_named)
                or (is_dump and found.is_named and self._is_summed(value)),
                is_reported=is_dump,
                expected=self.found.expected.get(value),
                usual=self.found.usual.get(value),
                is_named=self._namesakes.get(value) is tap,
                held=(tap.value, found.layout),
                tap=tap,
            )
            forward.append(site)
            gradient = self.trace.gradients.get(value)
            if tap.gradient is not None and gradient in self.tape.producers and not found.first:
                assert gradient is not None
                actual = partial(found.layout, tap.gradient)
                name, held = gradient_name(tap.name), (tap.gradient, found.layout)
                # A sum hands one gradient to all its terms. The earliest works on it.
                backward.setdefault(
                    gradient,
                    Site(name, gradient, actual, None, "gradient", forward=site, held=held),
                )
        return [*forward, *backward.values()]

    @cached_property
    def _unused(self) -> set[int]:
        """Matched values that lead to nothing judged. A dump is judged because it was given."""
        if self.seen.is_dump or not self.seen.results:
            return set()
        ends = [*self.trace.results.values(), *(choice.scores for choice in self.trace.choices)]
        return self.found.matches.keys() - self.tape.leading_to(ends)

    @property
    def unmatched(self) -> list[Tap]:
        """Layers' results that are no tensor of the reference."""
        covered = {part for tap in self.matched for part in tap.parts}
        return [
            tap
            for tap in self.seen.taps
            if tap.is_layer and tap.value.is_floating_point() and not tap.parts
            if tap not in covered
            and tap not in self.seen.outputs.values()
            and not self._is_matched(tap)
        ]

    @cached_property
    def _namesakes(self) -> dict[int, Tap]:
        layers = [tap for tap in self.seen.taps if tap.is_layer]
        # Calls that the reference makes one by one too are no pieces, and keep their numbers.
        calls = {tap for _, tap in self._by_name([tap for tap in layers if not tap.parts])}
        taps = [tap for tap in layers if not (tap.parts and calls.issuperset(tap.parts))]
        named = dict(reversed(self._by_name(taps)))
        last = {name: tap for name, tap in self.seen.outputs.items() if self._is_last(name)}
        return named | {self.trace.results[name]: tap for name, tap in last.items()}

    def _by_name(self, taps: Sequence[Tap]) -> list[tuple[int, Tap]]:
        named = numbered(taps)
        pairs = pair_names(named, self.trace.layers, lone=False).pairs
        return [(self.trace.layers[layer], named[name]) for name, layer in pairs]

    def _in_the_same_place(self) -> Iterator[Match]:
        """An unmatched layer and an unmatched product, if they alone have their input and shape.

        Nothing else would find a layer that is wholly wrong and that later ones all but hide.
        """
        values = {match.tap.fingerprint: value for value, match in self.found.matches.items()}
        places: dict[tuple[int | None, Size], tuple[list[Tap], list[int]]] = {}
        for tap in self.seen.taps:
            source = tap.frame.source
            is_spare = tap.is_result and tap not in self._parts and tap.fingerprint not in values
            if is_spare and not tap.is_choice and tap not in self.seen.outputs.values():
                place = values.get(source.fingerprint, -1) if source else None, tap.value.shape
                places.setdefault(place, ([], []))[0].append(tap)
        for value, source_value in self.trace.layer_inputs.items():
            place = source_value, self.tape.shapes[value]
            if place in places and value not in self.found.matches and self._is_product(value):
                places[place][1].append(value)
        for (_, shape), (taps, products) in places.items():
            if len(taps) == len(products) == 1:
                yield Match(products[0], taps[0], Layout(shape), 1.0)

    def _is_summed(self, value: int) -> bool:
        """Whether a value is added to other data, after which nothing could undo a scale on it."""
        return any(
            self._is_summed(node.results[0])
            if node.is_view
            else node.name == "add" and len(self.tape.activations.intersection(node.reads)) > 1
            for node in self.tape.readers.get(value, ())
        )

    def _is_product(self, value: int) -> bool:
        while (node := self.tape.producers.get(value)) and node.is_view:
            value = node.reads[0]
        return node is not None and node.name in PRODUCTS

    def _together(self) -> Iterator[tuple[str, str]]:
        """Each unmatched tap, and the next one that is matched."""
        aliases = {site.tap for site in self._aliases()}
        unmatched, waiting = set(self.unmatched) - aliases, []
        for tap in self.seen.taps:
            if tap in unmatched:
                waiting.append(tap.name)
            elif tap in self.matched:
                yield from ((name, tap.name) for name in waiting)
                waiting.clear()
        yield from ((name, "the outputs") for name in waiting)

    @property
    def ties(self) -> list[str]:
        """A clause on the indices that the candidate picked otherwise, if there are any."""
        taken = [choice for choice in self.trace.choices if choice.tap]
        count = sum(int((choice.taken != choice.own).sum()) for choice in taken)
        words = "index differs" if count == 1 else "indices differ"
        return (
            [f"{count:,} {words} from the reference's, all on ties or near ties"] if count else []
        )

    def _is_last(self, output: str) -> bool:
        """Whether nothing goes on from an output, as attention does from the cache."""
        readers = self.tape.readers.get(self.trace.results.get(output, -1), ())
        return output in self.trace.results and all(node.is_backward for node in readers)

    def _choices(self) -> Iterator[Site]:
        for choice in self.trace.choices:
            if tap := choice.tap:
                layer = tap.name if self.seen.is_dump else self._layer(tap.frame)
                is_port = choice.indices in self.trace.results.values()
                name = f"the scores picked by {tap.name.lstrip('.')}"
                yield Site(
                    name,
                    choice.scores,
                    tap.value.long,
                    layer,
                    is_pin=False,
                    is_port=is_port,
                    choice=choice,
                )

    def _ports(self) -> Iterator[Site]:
        pinned = {site.value: site for site in self.pins}
        for name, actual in self.seen.results.items():
            value, tap = self.trace.results[name], self.seen.outputs.get(name)
            pin = pinned.get(value)
            if pin and pin.is_port and self.found.matches[value].tap is tap:
                continue
            layer = self.seen.owners.get(name)
            if tap:  # a right tensor in the place of another is the fault of whoever returned it
                is_other = tap in self.matched and not (pin and pin.tap is tap)
                layer = self._layer(tap.holder if is_other else self._maker(tap))
            yield Site(
                name,
                value,
                actual.detach,
                tap.name if tap and self.seen.is_dump else layer,
                role_of(name),
                is_pin=False,
                is_port=True,
                is_reported=self.seen.is_dump or name in self.seen.owners,
                tap=tap or self.seen.writes.get(name),
                is_activation=name not in self.seen.owners,
            )

    def _aliases(self) -> Iterator[Site]:
        """Dumps under a name of the reference, whose value is pinned to a dump of another name."""
        for tap in self.unmatched if self.seen.is_dump else ():
            value = self.trace.layers.get(tap.name)
            if (
                value is not None
                and (shape := self.tape.shapes[value]).numel() == tap.value.numel()
            ):
                actual = partial(tap.value.reshape, shape)
                yield Site(
                    tap.name,
                    value,
                    actual,
                    tap.name,
                    is_pin=False,
                    is_port=True,
                    is_reported=True,
                    tap=tap,
                )

    def _holder(self, found: Match) -> str | None:
        """A step that was left out belongs to the layer that should have taken it."""
        if found.first is None:
            return self._layer(self._maker(found.tap))
        named = (name for name in found.tap.names if self.trace.layers.get(name) == found.value)
        names = chain(named, self._idle_layers(found, found.first))
        scopes = {self.tape.producers[each.value].scope for each in (found, found.first)}
        return next(names, None) or self._layer(
            found.tap.frame if len(scopes) == 1 else found.tap.holder
        )

    def _maker(self, tap: Tap) -> Frame:
        """A tensor that only joins a layer's pieces, in their order, was made by that layer."""
        for whole in reversed(self._joined):
            if whole.value.numel() == tap.value.numel() and whole.fingerprint == tap.fingerprint:
                pieces = [part.value for part in whole.parts]
                if any(_is_join(tap.value, pieces, axis) for axis in range(tap.value.ndim)):
                    return whole.frame
        return tap.frame

    def _idle_layers(self, found: Match, first: Match) -> Iterator[str]:
        """Submodules that only copy the tap, where the steps left out are one whole layer."""
        steps = self.tape.between([first.value], [found.value])
        scopes = {node.scope for node in steps if node.results[0] in self.tape.activations}
        if len(scopes) == 1 and self.trace.layers.get(scopes.pop()) == found.value:
            for tap in self.seen.taps:
                is_next = tap.is_layer and tap.frame.source is found.tap
                if is_next and tap.fingerprint == found.tap.fingerprint:
                    yield tap.frame.layer

    def called(self, value: int) -> str:
        names = [name for name, each in self.trace.layers.items() if each == value]
        return f"the reference's {names[0] if names else self.tape.producers[value].name}"

    def _layer(self, frame: Frame) -> str | None:
        """The innermost layer whose input was matched, and which therefore holds any fault."""
        while frame.parent and frame.source and not self._is_matched(frame.source):
            frame = frame.parent
        return frame.layer or None

    def _is_matched(self, tap: Tap) -> bool:
        if tap in self.matched or tap in self._parts:
            return True
        size = tap.value.numel()
        return self._is_input(tap) or any(
            t.value.numel() == size and t.fingerprint == tap.fingerprint for t in self.matched
        )

    def _is_input(self, tap: Tap) -> bool:
        """Whether it is an input of the model, which a first step may cast to another dtype."""
        leaves = self.tape.leaves
        inputs = (leaves[value] for value in leaves.keys() & self.tape.activations)
        return any(x.shape == tap.value.shape and are_equal(x, tap.value) for x in inputs)

    @cached_property
    def _joined(self) -> list[Tap]:
        return [tap for tap in self.seen.taps if tap.parts]

    @cached_property
    def _parts(self) -> set[Tap]:
        matched = (tap for tap in self._joined if tap in self.matched or self._is_input(tap))
        return {part for tap in matched for part in tap.parts}


def _is_join(whole: Tensor, pieces: Sequence[Tensor], axis: int) -> bool:
    sizes = [piece.shape[axis] for piece in pieces if piece.ndim == whole.ndim]
    if len(sizes) < len(pieces) or sum(sizes) != whole.shape[axis]:
        return False
    return all(map(Tensor.equal, whole.split(sizes, axis), pieces))
