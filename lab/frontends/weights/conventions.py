"""Which of the places and layouts that values were found in can be meant.

Finding a weight is no proof that an engine will read it rightly. Each rule here takes pieces as
they were found and gives them as they should be, so that a weight which breaks it fails there.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TypeVar

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import names
from lab.frontends.weights.search import Piece
from lab.frontends.weights.stored import Stored, View

_T = TypeVar("_T")
_Key = TypeVar("_Key", bound=Hashable)
_FUSIONS = {  # the order that a fused tensor's name promises
    r"qkv|query_key_value|c_attn|in_proj|(?<![a-z])kv": ("q", "k", "v"),
    r"gate_up": ("gate", "up"),
}


def grouped(items: Iterable[_T], key: Callable[[_T], _Key]) -> dict[_Key, list[_T]]:
    """The items under each key. A key that none has gives an empty list."""
    groups: dict[_Key, list[_T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _kind(tensor: Stored) -> Hashable:
    return names.kind(tensor.name), tensor.shape


def _in_order(tensors: Iterable[Stored]) -> list[Stored]:
    return sorted(tensors, key=lambda tensor: names.numbers(tensor.name))


def _similarity(first: Stored, second: Stored) -> float:
    return SequenceMatcher(None, first.name, second.name).ratio()


def in_their_places(
    pieces: Sequence[Piece],
    wanted: Sequence[Stored],
    held: Sequence[Stored],
    fixed: Collection[Stored],
) -> list[Piece]:
    """Move each weight that is not `fixed` to the place that the names around it imply.

    Those whose places are surest come first, since two may now claim the same one.
    """
    free = [_by_role(piece, held) for piece in pieces if piece.reference not in fixed]
    free = _on_both_sides(_stacked_in_order, _on_both_sides(_fused_as_named, free))
    free = _by_block(free, [weight for weight in wanted if weight not in fixed], held)
    return [*(piece for piece in pieces if piece.reference in fixed), *free]


def _on_both_sides(
    rule: Callable[[Sequence[Piece]], list[Piece]], pieces: Sequence[Piece]
) -> list[Piece]:
    """Apply a rule about the candidate's tensors to the reference's too."""
    return [piece.swapped() for piece in rule([piece.swapped() for piece in rule(pieces)])]


def _by_role(piece: Piece, held: Sequence[Stored]) -> Piece:
    """A key's projection does not belong in a tensor that is named for the values'."""
    role, found = names.role(piece.reference.name), piece.candidate
    is_fused = found.size != piece.reference.size and len(found.shape) == len(piece.reference.shape)
    if not role or names.role(found.name) in (None, role) or is_fused:
        return piece
    siblings = [
        tensor
        for tensor in held
        if names.role(tensor.name) == role
        and names.numbers(tensor.name) == names.numbers(found.name)
        and names.is_bias(tensor.name) == names.is_bias(found.name)
        and tensor.shape == found.shape
    ]
    if not siblings:
        return piece
    return replace(piece, candidate=max(siblings, key=lambda each: _similarity(each, found)))


def _fused_as_named(pieces: Sequence[Piece]) -> list[Piece]:
    """The parts follow one another as the name says, within each expert or head that has them."""
    moved = {}
    for parts in grouped(pieces, lambda p: (p.candidate, names.numbers(p.reference.name))).values():
        name = parts[0].candidate.name.lower()
        order = next((roles for words, roles in _FUSIONS.items() if re.search(words, name)), ())
        by_role = {names.role(part.reference.name): part for part in parts}
        if not (len(by_role) == len(parts) > 1 and by_role.keys() <= set(order)):
            continue
        runs = min(1 + np.count_nonzero(np.diff(np.sort(part.lines)) > 1) for part in parts)
        if not any(len(part.lines) % runs for part in parts):
            lines = np.sort(np.concatenate([part.lines for part in parts])).reshape(runs, -1)
            for part in (by_role[role] for role in order if role in by_role):
                own, lines = np.split(lines, [len(part.lines) // runs], axis=1)
                moved[part] = replace(part, lines=own.ravel()[part.ranks])
    return [moved.get(piece, piece) for piece in pieces]


def _stacked_in_order(pieces: Sequence[Piece]) -> list[Piece]:
    """Blocks or experts that share a tensor lie in it in the order of their numbers."""
    moved: dict[Piece, Stored] = {}
    for group in grouped(pieces, lambda p: (_kind(p.reference), _kind(p.candidate))).values():
        weights = _in_order({piece.reference for piece in group})
        if len({piece.candidate for piece in group}) < len(group) == len(weights):
            slots = sorted(group, key=lambda p: (names.numbers(p.candidate.name), p.lines.min()))
            moved |= dict(zip(slots, weights, strict=True))
    return [replace(piece, reference=moved.get(piece, piece.reference)) for piece in pieces]


def _by_block(
    pieces: Sequence[Piece], wanted: Sequence[Stored], held: Sequence[Stored]
) -> list[Piece]:
    """One kind of weight goes to one kind of tensor, with the blocks in the same order."""
    weights, tensors = grouped(wanted, _kind), grouped(held, _kind)
    groups = grouped(pieces, lambda p: (_kind(p.reference), p.reference_lines.tobytes()))
    has_blocks = (
        len({names.kind(p.candidate.name) for p in pieces if names.numbers(p.candidate.name)}) > 1
    )
    placed: list[Piece] = []
    unmoved: list[Piece] = []
    for group in groups.values():
        members = _in_order(weights[_kind(group[0].reference)])
        votes = Counter(_kind(piece.candidate) for piece in group)
        model = max(
            group, key=lambda p: (votes[_kind(p.candidate)], _similarity(p.reference, p.candidate))
        )
        homes = _in_order(tensors[_kind(model.candidate)])
        found = {piece.reference: piece for piece in group}
        # Frameworks number the rising half of a U-Net from either end.
        is_rising = "up" in re.split(r"[._]", names.kind(members[0].name).partition("*")[0])
        if len(members) < 2 or is_rising:
            unmoved += group
        elif len(homes) == len(members):
            slots = [
                replace(
                    found.get(weight, replace(model, score=0)), reference=weight, candidate=home
                )
                if weight not in found or found[weight].candidate.shape == home.shape
                else replace(model, reference=weight, candidate=home, score=0)
                for weight, home in zip(members, homes, strict=True)
            ]
            agreeing = sum(found.get(s.reference, model).candidate is s.candidate for s in slots)
            placed += slots if has_blocks or 2 * agreeing >= len(slots) else group
        else:
            unmoved += group
    return placed + unmoved


def laid_out_alike(pieces: Sequence[Piece]) -> list[Piece]:
    """Every block lays out a weight as most blocks do."""
    usual: dict[Piece, Piece] = {}
    for group in grouped(pieces, lambda p: (_kind(p.reference), _kind(p.candidate))).values():
        is_stacked = len({t for p in group for t in (p.reference, p.candidate)}) < 2 * len(group)
        found = grouped((piece for piece in group if piece.score), lambda piece: piece.layout)
        if found and not is_stacked:
            model, *_ = max(found.values(), key=lambda each: (len(each), not each[0].is_transposed))
            usual |= {
                piece: replace(model, reference=piece.reference, candidate=piece.candidate)
                for piece in group
                if piece.layout != model.layout
            }
    return [usual.get(piece, piece) for piece in pieces]


def interleaving(count: int, head: int) -> Array:
    """Where each line goes when the halves of each head are interleaved, for rotary pairs."""
    return np.arange(count).reshape(-1, head // 2, 2).transpose(0, 2, 1).ravel()


def head_size(piece: Piece) -> int | None:
    """That of the heads whose halves it interleaves, or parts again. None for any other order."""
    if not piece.is_reordered:
        return None
    for order in (piece.ranks, np.argsort(piece.lines)):
        head = 2 * int(np.flatnonzero(order == 1)[0])
        is_possible = head and len(order) % head == 0
        if is_possible and np.array_equal(order, interleaving(len(order), head)):
            return head
    return None


def plainly_laid_out(pieces: Sequence[Piece]) -> list[Piece]:
    """Undo an order or a transposition that no convention of a framework accounts for."""
    by_head = grouped(pieces, head_size)
    meant = {
        piece
        for head, alike in by_head.items()
        # Queries and keys are interleaved together or not at all, and most matrices never are.
        if head and len({names.kind(piece.reference.name) for piece in alike}) > 1
        if 3 * len(alike) <= 2 * max(len(pieces), 3)
        for piece in alike
        if names.role(piece.reference.name) in ("q", "k", None)
    }
    return _transposed_alike(
        [piece if piece in meant else _in_plain_order(piece) for piece in pieces]
    )


def _is_whole_matrix(piece: Piece) -> bool:
    reference, candidate = piece.reference, piece.candidate
    return len(reference.shape) == len(candidate.shape) == 2 and reference.size == candidate.size


def _other_view(piece: Piece) -> View:
    return next(view for view in piece.reference.views() if view != piece.reference_view)


def _in_plain_order(piece: Piece) -> Piece:
    if not piece.is_reordered:
        return piece
    if piece.candidate.is_own(piece.view) or not _is_whole_matrix(piece):
        return replace(piece, lines=np.sort(piece.lines))
    # Causes are sought along the rows that the candidate stores.
    own = piece.candidate.views()[0]
    return Piece.whole(piece.reference, _other_view(piece), piece.candidate, own)


def _transposed_alike(pieces: Sequence[Piece]) -> list[Piece]:
    """A square matrix is transposed if those beside it are, whose shapes leave no doubt."""
    matrices = [piece for piece in pieces if _is_whole_matrix(piece)]
    matrices = [piece for piece in matrices if names.numbers(piece.reference.name)] or matrices
    flips = {piece.is_transposed for piece in matrices if len(piece.lines) != piece.length}
    odd = {
        piece: replace(piece, reference_view=_other_view(piece))
        for piece in matrices
        if len(piece.lines) == piece.length and flips == {not piece.is_transposed}
    }
    return [odd.get(piece, piece) for piece in pieces]


def with_one_offset(pieces: Sequence[Piece], namesakes: Mapping[Stored, Stored]) -> list[Piece]:
    """Norms of one size are all stored as 1 + weight, or none is."""
    norms = [piece for piece in pieces if not names.is_bias(piece.reference.name)]
    usual: dict[Piece, Piece] = {}
    for group in grouped(norms, lambda piece: piece.reference.size).values():
        if not any(piece.offset for piece in group):
            continue
        votes = Counter(piece.offset for piece in group if piece.score)
        offset = max(votes, key=lambda offset: (votes[offset], not offset), default=0.0)
        # Zeros in the place of a namesake's ones are a norm that was never loaded.
        is_telling = any(np.ptp(p.expected()) or p.reference not in namesakes for p in group)
        usual |= {piece: replace(piece, offset=offset if is_telling else 0.0) for piece in group}
    return [usual.get(piece, piece) for piece in pieces]
