"""What to try, and in which order: each variation once, and then mixtures."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, zip_longest
from random import Random

import torch

from lab.frontends.pytorch.modules import Modules
from lab.probing import variations
from lab.probing.sources import Kind
from lab.probing.space import Case, Change, Context, Space
from lab.probing.thresholds import LIMITS
from lab.probing.variations import Variation

_USUAL_PADDING = (-100, -1)  # torch's `ignore_index`, and what serving engines fill slots with
_NO_INDEX = 2**30


@dataclass
class Schedule:
    """Cases are made as they are needed, since the candidate's refusals shape the later ones."""

    space: Space
    random: Random
    nonfinite: bool
    has_gradients: bool
    skip: Collection[str]  # families
    _sizes: list[tuple[int, int]] = field(default_factory=list)  # that were tried, by dimension

    def __iter__(self) -> Iterator[Case]:
        yield from self._contexts()
        layouts = () if "strides" in self.skip else self._laid_out()
        turns = zip_longest(chain(self._resized(), self._long()), self._revalued(), layouts)
        yield from filter(None, chain.from_iterable(turns))

    @property
    def length(self) -> int:
        """About how many cases there are."""
        return 8 + 5 * len(self.space.dimensions) + len(self._changes)

    def mixtures(self) -> Iterator[Case]:
        """Without end. Each varies a size, and the values and strides of single tensors."""
        while True:
            case = self._fresh(self._awkward)
            if self._sizes and self.random.random() < 0.5:
                index, size = self.random.choice(self._sizes)
                case = self.space.small(case.resized(index, size), index)
            picked = self.random.sample(self._changes, min(2, len(self._changes)))
            changes = {(alone := self._alone(change)).names: alone for change in picked}
            case = replace(case, changes=tuple(changes.values()))
            if self.space.sources and "strides" not in self.skip and self.random.random() < 0.3:
                layout = Change(self.random.choice(variations.LAYOUTS), (*self.space.sources,))
                case = replace(case, layout=self._alone(layout))
            yield case

    def _contexts(self) -> Iterator[Case]:
        """At the sizes given, where a failure can have no other reason."""
        if "calls" not in self.skip:
            for context in (Context.AFTER, Context.BEFORE):
                yield replace(self._fresh(self.space.given), context=context)
            yield replace(self._fresh(self._awkward), context=Context.AFTER_EXAMPLE)
        if self.has_gradients and "strides" not in self.skip:
            yield replace(self._fresh(self._ordinary), context=Context.STRIDED_GRADIENT)

    def _resized(self) -> Iterator[Case]:
        """One dimension at a time: 1, just past a power of two, and below any tile."""
        wishes: list[Callable[[int], int]] = [lambda n: 1, _past_tile, lambda n: 3, lambda n: n + 2]
        for wish in wishes:
            for index, dimension in enumerate(self.space.dimensions):
                for case in self._sized(index, wish(dimension.size)):
                    yield case
                    if wish is _past_tile and not self.space.runs(case):  # it wants whole tiles
                        yield from self._sized(index, dimension.size * 3)
                        yield from self._sized(index, dimension.size // 2)
        if len(self.space.dimensions) > 1:
            yield self._fresh(Case(tuple(d.nearest(1) for d in self.space.dimensions)))
            # Code that tells axes by their length goes wrong where they are equal.
            least = min(self._ordinary.sizes, key=lambda size: (size < 3, size))
            yield self._fresh(Case(tuple(d.nearest(least) for d in self.space.dimensions)))

    def _sized(self, index: int, size: int) -> Iterator[Case]:
        """Nothing if that size was tried."""
        dimension = self.space.dimensions[index]
        if (size := dimension.nearest(size)) != dimension.size and (index, size) not in self._sizes:
            self._sizes.append((index, size))
            yield self._fresh(self.space.small(self._ordinary.resized(index, size), index))

    def _long(self) -> Iterator[Case]:
        """Also with positive values, whose sum grows until a narrow accumulator stalls."""
        positive = [c for c in self._changes if c.variation is variations.POSITIVE]
        for index, dimension in enumerate(self.space.dimensions):
            if (case := self._longest(index)) is None:
                continue
            if not self.space.runs(case):
                yield case
                size = dimension.nearest(1 << case.sizes[index].bit_length() - 1)
                case = case.resized(index, size)
            yield case
            yield from (self._valid(case, change) or case for change in positive)

    def _longest(self, index: int) -> Case | None:
        space, dimension = self.space, self.space.dimensions[index]
        case = self._fresh(space.small(self._ordinary, index, limit=0))
        sizes = sorted({dimension.nearest(size) for size in (*LIMITS.long, 4 * dimension.size + 1)})
        longest, before = None, None
        for size in (size for size in sizes if size > dimension.size):
            longer = case.resized(index, size)
            work = space.example.work(space.values(longer))
            if work is None:
                break
            longest = longer
            if work.total > self._affordable / 4 or (
                before and work.after(before).total > self._affordable
            ):
                break
            before = work
        return longest

    def _revalued(self) -> Iterator[Case]:
        for change in self._changes:
            if case := self._valid(self._fresh(self._awkward), change):
                yield case

    def _laid_out(self) -> Iterator[Case]:
        for layout in variations.LAYOUTS:
            case, names = self._fresh(self._ordinary), (*self.space.sources,)
            yield (together := replace(case, layout=Change(layout, names)))
            if len(names) > 1 and not self.space.runs(together):
                alone = (replace(case, layout=Change(layout, (name,))) for name in names)
                yield from filter(self.space.runs, alone)

    def _valid(self, case: Case, change: Change) -> Case | None:
        """The case with the change made to all those tensors for which the reference allows it."""

        def changed(names: tuple[str, ...]) -> Case | None:
            found = replace(case, changes=(replace(change, names=names),))
            values = self.space.values(found)
            if change.variation in variations.NONFINITE:
                return found
            return found if names and self.space.example.is_valid(values) else None

        if (found := changed(change.names)) or len(change.names) == 1:
            return found
        names = tuple(name for name in change.names if changed((name,)))
        return changed(names) or changed(names[:1])

    @cached_property
    def _changes(self) -> list[Change]:
        space, changes = self.space, []
        if reals := space.named(Kind.REAL):
            dtypes = (space.sources[name].example.dtype for name in reals)
            dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            found = (*variations.of_reals(dtype), *(variations.NONFINITE if self.nonfinite else ()))
            unique = {variation.text: variation for variation in found}.values()
            changes += [Change(v, reals) for v in unique if len(reals) > 1 or not v.is_shared]
        for name in space.named(Kind.MASK):
            changes += [Change(variation, (name,)) for variation in variations.of_masks()]
        for name in space.named(Kind.WHOLE):
            changes += [Change(variation, (name,)) for variation in self._of_whole(name)]
        for name, source in space.sources.items():
            if source.bounds and source.kind in (Kind.REAL, Kind.WHOLE):
                changes += [Change(v, (name,)) for v in variations.of_range(*source.bounds)]
        return [change for change in changes if change.variation.family not in self.skip]

    def _of_whole(self, name: str) -> Iterator[Variation]:
        """Indices make the reference fail when they are huge. Lengths do not, and nor do data."""
        example, tensor = self.space.example, self.space.sources[name].example
        yield from variations.of_indices(are_sorted=self.space.sources[name].structure is not None)
        is_wide = tensor.dtype in (torch.int32, torch.int64)
        if is_wide and example.results({name: torch.full_like(tensor, _NO_INDEX)}) is None:
            for value in self._padding(name):
                yield from variations.of_padding(value)
        elif not is_wide or not self.space.named(Kind.REAL):
            yield from variations.of_integer_data(tensor.dtype)

    def _padding(self, name: str) -> Iterator[int]:
        """A negative index that the reference only counts from the end is no padding."""
        example, tensor = self.space.example, self.space.sources[name].example
        modules = Modules(example.reference, example.inputs.others)
        tensors = (*example.tensors.values(), *modules.state().values())
        sizes = {size for each in tensors for size in each.shape}

        def results(value: int) -> list[torch.Tensor] | None:
            filled = tensor.clone(memory_format=torch.contiguous_format)
            filled.view(-1)[::2] = value
            found = example.results({name: filled})
            return None if found is None else list(found.values())

        for value in dict.fromkeys((*_stated_padding(self.space, modules), *_USUAL_PADDING)):
            if (own := results(value)) is None:
                continue
            wrapped = (results(size + value) for size in sizes if value < 0 <= size + value)
            if not any(other and all(map(torch.equal, own, other)) for other in wrapped):
                yield value

    @cached_property
    def _ordinary(self) -> Case:
        """The example's sizes, or smaller ones if it is large."""
        small = self.space.small(self.space.given)
        return small if self.space.runs(small) else self._in_powers_of_two(small)

    @cached_property
    def _awkward(self) -> Case:
        """Odd sizes, as far as the candidate takes them: many faults need a ragged last tile."""
        case = self._ordinary
        for index, dimension in enumerate(self.space.dimensions):
            odd = case.resized(index, dimension.nearest((case.sizes[index] + 2) | 1))
            case = odd if self.space.takes(odd) and self.space.runs(odd) else case
        return case

    def _in_powers_of_two(self, case: Case) -> Case:
        pairs = zip(self.space.dimensions, case.sizes, strict=True)
        even = Case(tuple(min(d.nearest(1 << (n - 1).bit_length()), d.size) for d, n in pairs))
        return even if self.space.takes(even) and self.space.runs(even) else self.space.given

    @cached_property
    def _affordable(self) -> float:
        work = self.space.example.work({})
        return max(LIMITS.work, 2 * work.total if work else 0)

    def _fresh(self, case: Case) -> Case:
        return replace(case, seed=self.random.getrandbits(31))

    def _alone(self, change: Change) -> Change:
        if change.variation.is_shared:
            return change
        return replace(change, names=(self.random.choice(change.names),))


def _past_tile(size: int) -> int:
    """One more than a power of two, and than the usual tiles."""
    return max(1 << (size - 1).bit_length(), 128) + 1


def _stated_padding(space: Space, modules: Modules) -> Iterator[int]:
    """Whole numbers that the reference's arguments, defaults or modules name as padding."""
    settings = [*space.example.numbers.items()]
    settings += [item for module in modules.modules() for item in vars(module).items()]
    if inspect.isfunction(function := inspect.unwrap(space.example.reference)):
        settings += [(n, p.default) for n, p in inspect.signature(function).parameters.items()]
    for name, value in settings:
        if type(value) is int and any(word in name for word in ("pad_", "padding_i", "ignore")):
            yield value
