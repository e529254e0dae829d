"""The ledger entries of dumps that match nothing, and of outputs that no dump stands for."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import PurePosixPath

from lab.engine.layers.layering import Layering
from lab.engine.tape.taps import Tap
from lab.files.layout import listed
from lab.frontends.dumps import stock
from lab.results import Entry

OUTPUT_NAME = re.compile(r"logits|output(\[[^.]*\])?|result_output|" + re.escape(stock.LOGITS))


def entries_of(layering: Layering) -> Iterator[Entry]:
    """A dump that is like nothing is open, unless an output after it would show its fault."""
    tape, matches, results = layering.tape, layering.found.matches, layering.trace.results
    judged = {n: v for n, v in results.items() if n in layering.seen.results or v in matches}
    shown = {value for node in tape.between((), judged.values()) for value in node.results}
    precedes_an_output = _preceding(layering, judged, shown)
    inside = _inside_matched_layers(layering)
    # Each rank or run may have a folder of its own, and one's outputs say nothing of another's.
    by_file_name = {PurePosixPath(tap.name).name: tap.name for tap in layering.matched}
    for tap in layering.unmatched:
        if tap.value.isnan().any():
            reason = "it holds NaN, and is like no tensor of the reference"
        elif tap in inside:
            continue
        elif (value := layering.trace.layers.get(tap.name)) is not None:
            if layering.tape.shapes[value].numel() == tap.value.numel():
                continue
            reason = "it is not of the size of the reference's tensor of that name"
        elif copy := by_file_name.get(PurePosixPath(tap.name).name):
            reason = f"it is like no tensor of the reference, though {copy} is"
        elif precedes_an_output(tap):
            continue
        else:
            reason = "it is like no tensor of the reference, and no output follows"
        yield Entry(name=tap.name, status="open", reason=reason)
    sizes = {layering.tape.shapes[value].numel() for value in results.values()}
    for value, match in matches.items():
        name, shape = match.tap.name, match.tap.value.shape
        is_output = value in results.values() or shape.numel() in sizes
        if OUTPUT_NAME.fullmatch(name) and not is_output and name not in layering.trace.layers:
            reason = f"no output has its shape, {list(shape)}, and it is {layering.called(value)}"
            yield Entry(name=name, status="open", reason=reason)
    for name in (name for name in results if name not in judged):
        yield _unreached(layering, name, is_inner=results[name] in shown)


def _inside_matched_layers(layering: Layering) -> set[Tap]:
    """Dumps such as `head.shard0` before `head`, whose faults that layer's own dump would show."""
    inside, prefixes = set[Tap](), tuple[str, ...]()
    for tap in reversed(layering.seen.taps):
        if tap.name.startswith(prefixes):
            inside.add(tap)
        elif tap in layering.matched and not OUTPUT_NAME.fullmatch(tap.name):
            prefixes += (f"{tap.name}.",)
    return inside


def _preceding(
    layering: Layering, outputs: Mapping[str, int], shown: Collection[int]
) -> Callable[[Tap], bool]:
    """A test of whether every place that a dump could have lies before the judged `outputs`.

    It could be any tensor of its size that they do not show, or one of them if it is as wide.
    """
    tape, matches, order = layering.tape, layering.found.matches, list(layering.seen.taps)
    unshown = tape.between(shown, layering.trace.results.values())
    sizes = {tape.shapes[value].numel() for node in unshown for value in node.results}
    dumped = [matches[value].tap for value in outputs.values() if value in matches]
    end = max(map(order.index, (*dumped, *layering.seen.outputs.values())), default=-1)
    widths = {tape.shapes[value][-1:] for value in outputs.values()}
    inner = set(layering.trace.layers.values()) - set(outputs.values())
    layers = Counter(tape.shapes[value][-1:] for value in inner)

    def precedes(tap: Tap) -> bool:
        width = tap.value.shape[-1:]
        is_inner = width not in widths or (order.index(tap) <= end and layers[width] > 1)
        return bool(outputs) and is_inner and tap.value.numel() not in sizes

    return precedes


def _unreached(layering: Layering, output: str, *, is_inner: bool) -> Entry:
    """The entry of an output that no dump stands for. Another is computed from an inner one."""
    tape, matches, value = layering.tape, layering.found.matches, layering.trace.results[output]
    steps = tape.between(matches, [value])
    read = {each for node in steps for each in node.reads}
    if is_inner or not (before := read & matches.keys()):
        return Entry(
            name=output, status="exempt", reason="it was not dumped", allowance="end_of_dumps"
        )
    last = matches[max(before)]
    reason = f"the dumps end at {last.tap.name}, which is {layering.called(last.value)}"
    # An engine that leaves out a last sigmoid or scale dumps just this as its result.
    is_alike = tape.shapes[last.value].numel() == tape.shapes[value].numel()
    has_weights = not read.isdisjoint(layering.trace.weights.values())
    if is_alike and not has_weights and last.tap.name not in layering.trace.layers:
        ops = listed([*dict.fromkeys(node.name for node in steps if not node.is_view)], 3)
        if ops:
            return Entry(name=output, status="open", reason=f"{reason}, before its {ops}")
    return Entry(name=output, status="exempt", reason=reason, allowance="end_of_dumps")
