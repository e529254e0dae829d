"""What an entry of the table is, and how entries become suspects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from lab.engine.budget.reference import Tensors
from lab.engine.causes.fitting import Rank, Suspect
from lab.engine.causes.mistakes.site import Site
from lab.engine.tape.tape import Piece


@dataclass(frozen=True)
class Variant:
    """One way to make a mistake at one site.

    With `guesses`, `make` takes a parameter, which is fitted, and `{}` in the text stands for it.
    """

    make: Callable[..., Piece]
    text: str = ""  # a clause, if it can say more than the entry's
    guesses: tuple[float, ...] = ()
    name: str = ""  # likewise
    rank: Rank = Rank.KNOWN
    fix: str = ""  # a sentence, if it can say more than the entry's


Variants = Callable[[Site], Iterable[Variant | Piece]]


@dataclass(frozen=True)
class Entry:
    name: str
    text: str
    fix: str
    variants: Variants
    backward: bool  # whether it is also made rightly in a backward pass


MISTAKES: dict[str, Entry] = {}


def known_mistake(
    name: str, text: str, fix: str, *, backward: bool = False
) -> Callable[[Variants], Variants]:
    """Add a function to the table. It yields the reference with the mistake made in it.

    `text` is a clause on what the candidate does, and `fix` a sentence on what to change.
    """

    def add(variants: Variants) -> Variants:
        MISTAKES[name] = Entry(name, text, fix, variants, backward)
        return variants

    return add


def suspects(site: Site, run: Callable[[Piece], Tensors]) -> Iterator[Suspect]:
    """Every mistake that can be made at a site. Nothing runs until it is asked for."""
    for entry in list(MISTAKES.values()):
        if site.is_backward and not entry.backward:
            continue
        for found in _variants(entry, site):
            variant = found if isinstance(found, Variant) else Variant(partial(_itself, found))
            name = variant.name or entry.name
            yield Suspect(
                name,
                variant.text or entry.text,
                partial(_run, run, variant.make),
                variant.guesses,
                variant.fix or MISTAKES.get(name, entry).fix,
                variant.rank,
            )


def _variants(entry: Entry, site: Site) -> list[Variant | Piece]:
    """An entry that raises, as torch does for some ops on complex values, costs only itself."""
    found: list[Variant | Piece] = []
    with suppress(Exception):
        found.extend(entry.variants(site))
    return found


def _itself(piece: Piece) -> Piece:
    return piece


def _run(run: Callable[[Piece], Tensors], make: Callable[..., Piece], *parameter: float) -> Tensors:
    return run(make(*parameter))
