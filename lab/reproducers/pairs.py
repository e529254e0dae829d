"""A candidate's program beside a reference's, and the draft that they make."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lab.engine.budget.reference import Reference
from lab.engine.tape.tape import Piece, Read
from lab.frontends.pytorch.devices import device_name
from lab.reproducers.calls import ImportedCall
from lab.reproducers.folder import Draft, UncapturedError, script
from lab.reproducers.listing import as_listed, helpers, listing
from lab.reproducers.programs import Data, Program, added, aten
from lab.reproducers.shrinking import Case, Cut, widened
from lab.reproducers.tolerance import Tolerance
from lab.reproducers.user_code import UserCode
from lab.requests import Arithmetic

_LISTED_BYTES = 100_000  # that the reference's ops may add, or else as much as there is already


@dataclass
class Pair(Case):
    candidate: Program
    reference: Program
    tensors: Mapping[str, Tensor]
    activations: set[str]
    arithmetic: Arithmetic
    seed: int
    last_cut: Cut | None = None

    def __post_init__(self) -> None:
        self.candidate, got = self.candidate.run(self.tensors, self.last_cut)
        self.reference, expected = self.reference.run(self.tensors, self.last_cut)
        self.got, self.expected = widened(got), widened(expected)

    def cut(self, cut: Cut) -> Pair:
        tensors = {n: part(t, cut, n in self.activations) for n, t in self.tensors.items()}
        return replace(self, tensors=tensors, last_cut=cut)

    def budget(self) -> Reference:
        piece = self.reference.piece(self.tensors)
        return Reference(piece, self.arithmetic, self.seed, expected={"result": self.expected})

    def cuts_both_sides(self, cut: Cut) -> bool:
        """Fewer of the columns that the reference picks from a fused input would not."""
        candidate, reference = (
            {value for value, name in side.leaves.items() if self.is_cut(name, cut)}
            for side in (self.candidate, self.reference)
        )
        picks = (node for node in self.reference.nodes if node.name == "index_select")
        return bool(candidate and reference) and all(n.reads[1] not in reference for n in picks)

    def constants(self) -> Iterable[float]:
        return (*self.candidate.constants(), *self.reference.constants())


def part(tensor: Tensor, cut: Cut, is_activation: bool) -> Tensor:
    """A window that is dense if the tensor was, and else keeps its strides."""
    window = tensor[cut.index(tuple(tensor.shape), is_activation)]
    return window.clone() if window.shape != tensor.shape and _is_dense(tensor) else window


def reference_program(piece: Piece, name: Callable[[int], tuple[str, bool]], data: Data) -> Program:
    """`name` gives each leaf's label, and whether it is an activation."""
    (result,), leaves = piece.results.values(), {}
    for value in dict.fromkeys([*(v for node in piece.nodes for v in node.reads), result]):
        tensor = piece.feeds[value] if value in piece.feeds else piece.tape.leaves.get(value)
        if tensor is not None:
            label, is_activation = name(value)
            leaves[value] = data.share(label, tensor, is_activation=is_activation)
    scopes = {node.results[0]: node.scope for node in piece.nodes if node.scope}
    return Program(piece.nodes, leaves, result, piece.tape, comments=scopes)


def call_program(
    call: ImportedCall, parameters: list[str], data: Data, devices: frozenset[torch.device]
) -> Program:
    program, reads = Program([], {}, 0), list[Read]()
    for name in parameters:
        program, read = program.leaf(name)
        reads.append(read)
    node = added(call, *reads)
    homes = {value: data.homes[name] for value, name in program.leaves.items()}
    return replace(program, nodes=[node], result=node.results[0]).on_devices(homes, devices)


def masked(program: Program, kept: Tensor | None, data: Data) -> Program:
    """With zeros at the positions that do not count."""
    if kept is None:
        return program
    program, hidden = program.leaf(data.share("padding", ~kept, is_activation=True))
    return program.then(aten.masked_fill.Scalar, hidden, 0)


def drafts_of(
    about: list[str],
    candidate: Program,
    reference: Program | None,
    tensors: Mapping[str, Tensor],
    tolerance: Tolerance,
) -> Iterator[Draft]:
    """One of recorded ops. Code of the user's is imported, and failing that, copied."""
    if reference is not None and not _is_worth_listing(reference, candidate, tensors, tolerance):
        reference = None
    programs = {"candidate": candidate} | ({"reference": reference} if reference else {})
    names = dict.fromkeys(name for each in programs.values() for name in each.leaves.values())
    data = {name: _compact(tensors[name]) for name in names} | tolerance.data
    torch.save(data, file := io.BytesIO())
    functions = [*helpers(*programs.values()), *(listing(p, n, data) for n, p in programs.items())]
    fields = {"functions": functions, "limits": tolerance.limits, "has_reference": bool(reference)}
    fields["has_empty"] = any("empty" in node.name for node in candidate.nodes)
    fields["devices"] = sorted(map(str, candidate.needs))
    if needed := " and ".join(sorted(map(device_name, candidate.needs))):
        about = [*about, f"It needs a device like the one that the candidate ran on: {needed}."]
    call = next((n.op for n in candidate.nodes if isinstance(n.op, ImportedCall)), None)
    if call is None:
        how = "`candidate` is the aten ops that it ran, each under the line that called it."
        text = script("torch", [*about, how], imports_code=False, **fields)
        yield {"reproduce.py": text, "reproduce.pt": file.getvalue()}
        return
    for copies in (False, True):
        code = UserCode(call.objects, copies=copies)
        text = script("torch", [*about, _provenance(code, call)], imports_code=True, **fields)
        yield {"reproduce.py": text, "reproduce.pt": file.getvalue(), **code.files}
        if not code.imported:
            return


def _provenance(code: UserCode, call: ImportedCall) -> str:
    ways = []
    if code.imported:
        ways.append(f"imports it from {', '.join(code.imported)}")
    if code.copied:
        ways.append(f"holds a copy of {', '.join(code.copied).replace('<lambda>', 'a lambda')}")
    text = (
        f"The candidate could not be captured, as {call.why}. So this script imports its code: "
        f"culprit.py {' and '.join(ways) or 'imports it from an installed package'}."
    )
    has_pickles = len(code.files) > 1
    return f"{text} Its objects are pickles, which can run code too." if has_pickles else text


def _is_worth_listing(
    reference: Program, candidate: Program, tensors: Mapping[str, Tensor], tolerance: Tolerance
) -> bool:
    """Whether it is small, and passes as the script would run it."""
    own = set(candidate.leaves.values())
    more = sum(tensors[name].nbytes for name in set(reference.leaves.values()) - own)
    if more <= max(_LISTED_BYTES, sum(tensors[name].nbytes for name in own)):
        with suppress(RuntimeError, TypeError, ValueError, AttributeError, UncapturedError):
            return tolerance.excess(widened(as_listed(reference, tensors))) <= 1
    return False


def _is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _compact(tensor: Tensor) -> Tensor:
    """A view is saved with all its memory, which a fault of strides or offsets may need."""
    is_small_part = tensor.untyped_storage().nbytes() > max(4 * tensor.nbytes, _LISTED_BYTES)
    return tensor.detach().clone() if is_small_part and _is_dense(tensor) else tensor.detach()
