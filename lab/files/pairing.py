"""Which tensor of one side belongs with which of the other."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from lab.files.layout import Contents

# Added by DataParallel, torch.compile, FSDP and activation checkpointing.
_WRAPPER = r"module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
_WRAPPERS = re.compile(rf"(({_WRAPPER})\.)+")
# What may stand anywhere in the names of a file: a wrapper, or a trainer's key for the weights.
_INSIDE = [
    re.compile(rf"(?<![^./])({names})\.")
    for names in (_WRAPPER, rf"{_WRAPPER}|model|net|network|(model_)?state(_dict)?")
]
_DEEPEST_PREFIX = 32


@dataclass(frozen=True, slots=True)
class Pairing:
    """Pairs of an actual and an expected name, in the order of the expected."""

    pairs: list[tuple[str, str]]
    only_actual: list[str]
    only_expected: list[str]
    how: str = ""  # a clause, if any pair's names differ


def pair_names(actual: Collection[str], expected: Collection[str], *, lone: bool = True) -> Pairing:
    """Pair equal names, then names that differ by one prefix. With `lone`, two lone ones always."""
    actual, expected = dict.fromkeys(actual), dict.fromkeys(expected)
    partners = {name: name for name in expected if name in actual}
    spare_actual = [name for name in actual if name not in partners]
    spare_expected = [name for name in expected if name not in partners]
    how = ""
    # Once some names agree, a prefix is more likely another submodule than a wrapper.
    if prefix := _common_prefix(spare_actual, spare_expected, wrappers_only=bool(partners)):
        partners |= {name: prefix + name for name in spare_expected if prefix + name in actual}
        how = f"names are paired without the prefix {prefix!r} of the actual ones"
    elif prefix := _common_prefix(spare_expected, spare_actual, wrappers_only=bool(partners)):
        partners |= {prefix + name: name for name in spare_actual if prefix + name in expected}
        how = f"names are paired without the prefix {prefix!r} of the expected ones"
    elif lone and len(actual) == len(expected) == 1:
        partners = dict(zip(expected, actual, strict=True))
    return _pairing(partners, actual, expected, how)


def pair_nested(
    actual: Collection[str], expected: Collection[str], plain: Collection[str] = ()
) -> Pairing:
    """As `pair_names`, for the names of files, in which a prefix can stand at any depth.

    The names in `plain` are of numbers, such as an epoch, which do not keep tensors from pairing.
    """
    pairing = pair_names(actual, expected)
    steps: list[Callable[[Pairing], dict[str, str]]] = [partial(_without, p) for p in _INSIDE]
    steps += [_within_scopes, partial(_apart_from, plain)]
    for step in steps:
        if pairing.only_actual and pairing.only_expected and (found := step(pairing)):
            how = pairing.how or "names are paired as {1!r} is with {0!r}".format(
                *min(found.items())
            )
            partners = {partner: name for name, partner in pairing.pairs} | found
            pairing = _pairing(partners, actual, expected, how)
    return pairing


def wrapper_in(names: Iterable[str]) -> str:
    """The first prefix such as `_orig_mod.` that a wrapper has left in the names, if any."""
    return next((found[0] for name in names if (found := _INSIDE[0].search(name))), "")


def scopes(names: Iterable[str], pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each name, the widest part of the tree that holds it and none of the pairs."""
    settled = {prefix for pair in pairs for name in pair for prefix in _prefixes(name)}
    return {
        name: next((prefix[:-1] for prefix in _prefixes(name) if prefix not in settled), name)
        for name in names
    }


def _without(parts: re.Pattern[str], pairing: Pairing) -> dict[str, str]:
    """The partners of expected names, where one name on each side is the same without these."""
    actual, expected = (
        _grouped(names, lambda name: parts.sub("", name))
        for names in (pairing.only_actual, pairing.only_expected)
    )
    return {
        names[0]: actual[bare][0]
        for bare, names in expected.items()
        if len(names) == len(actual.get(bare, ())) == 1
    }


def _within_scopes(pairing: Pairing) -> dict[str, str]:
    """The partners that one prefix gives, in each part of the tree where no name agrees yet."""
    scope = scopes([*pairing.only_actual, *pairing.only_expected], pairing.pairs)
    actual, expected = (
        _grouped(names, scope.__getitem__) for names in (pairing.only_actual, pairing.only_expected)
    )
    found: dict[str, str] = {}
    for key in actual.keys() & expected.keys():
        shared = set.intersection(*({*_prefixes(n)} for n in (*actual[key], *expected[key])))
        start = max(shared, key=len, default="")
        inner = ([name.removeprefix(start) for name in side[key]] for side in (actual, expected))
        found |= {start + e: start + a for a, e in pair_names(*inner, lone=False).pairs}
    return found


def _apart_from(plain: Collection[str], pairing: Pairing) -> dict[str, str]:
    if any(name not in plain for name, _ in pairing.pairs):
        return {}
    sides = pairing.only_actual, pairing.only_expected
    tensors = ([name for name in names if name not in plain] for names in sides)
    return {partner: name for name, partner in pair_names(*tensors).pairs}


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _prefixes(name: str) -> list[str]:
    """Each with its separator, the shortest first."""
    return [name[: cut.end()] for cut in islice(re.finditer(r"[./]", name), _DEEPEST_PREFIX)]


def _pairing(
    partners: dict[str, str], actual: Iterable[str], expected: Collection[str], how: str
) -> Pairing:
    taken = set(partners.values())
    return Pairing(
        pairs=[(partners[name], name) for name in expected if name in partners],
        only_actual=[name for name in actual if name not in taken],
        only_expected=[name for name in expected if name not in partners],
        how=how,
    )


def pair_contents(actual: Contents, expected: Contents) -> Pairing:
    """By name, or without the names of two folders' main files, if that pairs more."""
    plain = pair_nested(actual.tensors, expected.tensors, actual.numbers | expected.numbers)
    if len(plain.pairs) == 1 and not plain.how:
        name, partner = plain.pairs[0]
        if name not in (partner, actual.stand_in) and partner != expected.stand_in:
            plain = replace(plain, how=f"the lone tensors {name!r} and {partner!r} are paired")
    if not (actual.aliases or expected.aliases):
        return plain
    left, right = ({c.aliases.get(n, n): n for n in c.tensors} for c in (actual, expected))
    numbers = {c.aliases.get(name, name) for c in (actual, expected) for name in c.numbers}
    bare = pair_nested(left, right, numbers)
    is_whole = (len(left), len(right)) == (len(actual.tensors), len(expected.tensors))
    if len(bare.pairs) <= len(plain.pairs) or not is_whole:
        return plain
    return Pairing(
        pairs=[(left[name], right[partner]) for name, partner in bare.pairs],
        only_actual=[left[name] for name in bare.only_actual],
        only_expected=[right[name] for name in bare.only_expected],
        how=bare.how or "tensors are paired without the names of their files",
    )


def pair_literals(actual: Contents, expected: Contents, tensors: Pairing) -> list[tuple[str, str]]:
    """The pairs that have a literal on either side. The other may be a tensor with no partner."""
    if not (actual.literals or expected.literals):
        return []
    sides = (
        replace(
            side,
            tensors=side.tensors | dict.fromkeys(side.literals, np.empty(0)),
            numbers=set(side.literals),
        )
        for side in (actual, expected)
    )
    left, right = (
        {*actual.literals, *tensors.only_actual},
        {*expected.literals, *tensors.only_expected},
    )
    return [
        (name, partner)
        for name, partner in pair_contents(*sides).pairs
        if name in left and partner in right
        if name in actual.literals or partner in expected.literals
    ]


def _common_prefix(longer: list[str], shorter: list[str], *, wrappers_only: bool) -> str:
    """The one prefix whose removal pairs the most names."""
    wanted = set(shorter)
    votes = Counter(
        prefix for name in longer for prefix in _prefixes(name) if name[len(prefix) :] in wanted
    )
    ranked = [
        vote for vote in votes.most_common() if not wrappers_only or _WRAPPERS.fullmatch(vote[0])
    ]
    tied = len(ranked) > 1 and ranked[0][1] == ranked[1][1]
    return ranked[0][0] if ranked and not tied else ""
