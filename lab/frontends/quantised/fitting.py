"""Finding how each product rounded its activations, or that it did so in a way that is unknown."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from operator import itemgetter
from statistics import median_high

import torch
from torch import Tensor

from lab.engine.judge.judgement import Policy, assess
from lab.engine.judge.measures import relative_error, roundoff_level, row_weights
from lab.engine.judge.subject import Subject
from lab.engine.layers.alignment import Setting, TapeReference
from lab.engine.layers.layering import Layering
from lab.engine.tape.tape import Node, Piece
from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.quantised.products import StoredProduct, has_pinned_input, products_in
from lab.frontends.quantised.quantisers import (
    INT8_PER_TOKEN,
    NONE,
    QUANTISERS,
    Cast,
    Dynamic,
    Quantiser,
)
from lab.results import Verdict

# int8's RMS error, as a share of the largest value, if a static scale leaves two bits unused.
_INT8_ERROR = 4 / (127 * sqrt(12))


def fit_quantisers(layering: Layering) -> bool:
    """Give each product the quantiser that reproduces the next tap, and say if any has changed.

    One that none reproduces, as a faulty one, gets the commonest beside weights of its format.
    """
    tape, pins = layering.tape, layering.found.pins
    before = {product: product.quantiser for product in products_in(tape.nodes)}
    votes, fitted = defaultdict[str, Counter[Quantiser]](Counter), set[StoredProduct]()
    fits = defaultdict[str, list[_Fit]](list)

    def follow_votes(products: Sequence[StoredProduct]) -> None:
        for product in products:
            for quantiser, _ in votes[product.storage.format].most_common(1):
                product.quantiser = quantiser

    for value in sorted(pins):
        piece = Piece.of(tape, {"": value}, {v: t for v, t in pins.items() if v < value})
        if products := [each for each in products_in(piece.nodes) if each not in fitted]:
            follow_votes(products)
            fit = _Fit(layering.setting, piece, pins[value], products)
            fits[products[0].storage.format].append(fit)
            if fit.search():
                fitted.update(products)
                for product in (each for each in products if each.quantiser in QUANTISERS):
                    votes[product.storage.format][product.quantiser] += 1
    follow_votes([product for product in before if product not in fitted])
    for format, of_that_format in fits.items():
        usual = max(votes[format], key=votes[format].__getitem__, default=NONE)
        _fit_epsilon(of_that_format, usual)
        _allow_unknown_rounding(of_that_format, usual)
    return any(product.quantiser is not quantiser for product, quantiser in before.items())


def _fit_epsilon(fits: Sequence[_Fit], usual: Quantiser) -> None:
    """Find the epsilon in an engine's dynamic scales, if it has one that shows.

    It is the same for all products, so it is sought in two small ones: the first and the worst.
    """
    storage = fits[0].products[0].storage
    if storage.is_gguf or not storage.is_scaled:
        return
    is_dynamic = isinstance(usual, Dynamic)
    direct = [fit for fit in fits if fit.node] or fits
    doubtful = [fit for fit in direct if not (fit.is_exact if is_dynamic else fit.is_found)]
    if not doubtful:
        return
    typical = median_high(fit.tap.numel() for fit in doubtful)
    small = [fit for fit in doubtful if fit.tap.numel() <= typical]
    worst = max(small, key=lambda fit: fit.least_error)
    options = (usual if isinstance(usual, Dynamic) else INT8_PER_TOKEN).with_each_epsilon()
    for telling in [worst] if worst is small[0] else [worst, small[0]]:
        error, best = min(((telling.error_with(each), each) for each in options), key=itemgetter(0))
        if error**2 <= T.same_rounding * telling.least_error**2:
            for fit in fits:
                fit.adopt(best)
            return


def _allow_unknown_rounding(fits: Sequence[_Fit], usual: Quantiser) -> None:
    """Give noise of its own to each product that errs as an unknown quantiser would.

    An engine treats most weights of a format alike, so a few such products among sound ones are
    faults, unless they err less than the `usual` quantiser itself, as with outliers set apart.
    """
    if not fits[0].products[0].storage.is_scaled or fits[0].setting.arithmetic.scales_operands:
        return
    direct = [fit for fit in fits if fit.node]
    if not direct and fits[0].products[0].storage.bits != 8:
        return  # with no product in view, only bytes are likely to be multiplied by bytes
    doubtful = [fit for fit in direct or fits if not fit.is_exact]
    is_common = 2 * sum(not fit.is_found for fit in doubtful) > len(direct or fits)
    unknown = [f for f in doubtful if (is_common or f.is_within(usual)) and f.errs_like_rounding]
    telling = min((f for f in unknown if f.expands), key=lambda f: f.tap.numel(), default=None)
    if not unknown or (telling and not telling.could_come_from_inputs):
        return
    for fit in unknown:
        fit.allow_its_error()
    largest = max(product.unexplained for fit in unknown for product in fit.products)
    for fit in (fit for fit in fits if not (fit.node or fit.is_found)):
        for product in fit.products:
            product.unexplained = largest


@dataclass
class _Fit:
    """Some products, and the tap that follows them."""

    setting: Setting
    piece: Piece
    tap: Tensor
    products: Sequence[StoredProduct]
    is_exact: bool = False
    is_found: bool = False
    least_error: float = 0.0

    def search(self) -> bool:
        """Whether a quantiser was found. If none was, the products keep the ones that they had."""
        own, count = [product.quantiser for product in self.products], len(self.products)
        level = self._level
        static = zip(*(each.storage.static or (NONE,) * 3 for each in self.products), strict=True)
        options: list[Sequence[Quantiser]] = [own, [NONE] * count]
        options += static if any(each.storage.static for each in self.products) else ()
        options += ([quantiser] * count for quantiser in QUANTISERS[1:])
        # Its own is kept at once if it leaves so little. GGUF's kernels have no near rivals.
        enough = sqrt(T.same_rounding) if self.products[0].storage.is_gguf else T.same_quantiser
        errors: list[float] = []
        for option in options:
            self._use(option)
            errors.append(relative_error(*self._sides()))
            is_kept = len(errors) == 2 and errors[0] <= enough * errors[1]
            if is_kept or errors[-1] <= level:
                break
        best = min(range(len(errors)), key=errors.__getitem__)
        self.least_error, self.is_exact = errors[best], errors[best] <= level
        self.is_found = self.is_exact or errors[best] ** 2 <= T.same_rounding * max(errors[:2]) ** 2
        if self.is_found and options[best][0] in self.products[0].storage.static:
            # A stored scale that ruins the activations is a fault, however well it is applied.
            is_ruined = errors[1] > T.ruinous and self._ruins_many_rows()
            self.is_found = self.is_exact = not is_ruined
            for product in self.products:
                product.is_ruined = is_ruined
        self._use(options[best] if self.is_found else own)
        return self.is_found

    def error_with(self, quantiser: Quantiser) -> float:
        """The error that is left if all its products use this one."""
        own = [product.quantiser for product in self.products]
        self._use([quantiser] * len(own))
        error = relative_error(*self._sides())
        self._use(own)
        return error

    def adopt(self, quantiser: Quantiser) -> None:
        """Take a quantiser, unless it fits clearly worse than another, or ruins the activations."""
        error, unrounded = self.error_with(quantiser), self.error_with(NONE)
        is_exact = error <= self._level
        is_worse = not is_exact and T.same_rounding * error**2 > self.least_error**2
        if unrounded > T.ruinous or (is_worse and self.is_found):
            return
        self._use([quantiser] * len(self.products))
        self.least_error, self.is_exact = error, is_exact
        self.is_found = is_exact or error**2 <= T.same_rounding * unrounded**2

    @property
    def _level(self) -> float:
        """An error so small needs no explanation."""
        return T.screen_rms * roundoff_level(self.setting.arithmetic, self.piece.longest_sum)

    def _ruins_many_rows(self) -> bool:
        """Clipping the outliers of a few tokens is only the cost of a static scale."""
        self._use([NONE] * len(self.products))
        actual, expected = map(self._matrix, self._sides())
        sizes = expected.norm(dim=1)
        is_kept = (actual - expected).norm(dim=1) <= T.ruinous * sizes
        return bool(4 * (~is_kept).sum() > sizes.count_nonzero())

    @cached_property
    def node(self) -> Node | None:
        """The product, if it is the only one and starts from the engine's own activations."""
        first, *others = (n for n in self.piece.nodes if isinstance(n.op, StoredProduct))
        return first if not others and has_pinned_input(self.piece, first) else None

    def is_within(self, quantiser: Quantiser) -> bool:
        """Whether its least error is below what a quantiser costs. Those of GGUF are all known."""
        if isinstance(quantiser, Cast) or self.products[0].storage.is_gguf:
            return False
        own, results = [product.quantiser for product in self.products], []
        for each in (quantiser, NONE):
            self._use([each] * len(own))
            results.append(self._sides()[1])
        self._use(own)
        return self.least_error <= relative_error(*results)

    @property
    def errs_like_rounding(self) -> bool:
        """Whether it is beyond its budget, by a small error that follows no row or column."""
        actual, expected = self._sides()
        if not relative_error(actual, expected) <= T.ruinous:
            return False
        signal = self._matrix(expected)
        weights = row_weights(signal)
        error, signal = self._matrix(actual - expected) * weights, signal * weights
        patterns = (signal, 0), (signal, 1), (weights.expand_as(signal), 0)  # scales, and a bias
        if any(_explained(error, *pattern) > T.systematic for pattern in patterns):
            return False
        budget = TapeReference(
            self.piece, self.setting, {"": expected}, lambda _, t: self.setting.mask(t)
        )
        found = assess(Subject({"": actual}, budget), Policy(explain=False, stray=T.stray))
        return found.verdict is Verdict.MISMATCH

    @property
    def expands(self) -> bool:
        """Whether it is a plain linear layer with clearly more results than inputs."""
        if not self.node or self.node.name not in ("mm", "addmm"):
            return False
        product, shapes = self.products[0], self.piece.tape.shapes
        inputs, results = shapes[self.node.reads[product.weight_slot]]
        is_plain = product.slot < product.weight_slot and self._is_last
        return is_plain and results == self.tap.shape[-1] and results >= 1.5 * inputs

    @property
    def could_come_from_inputs(self) -> bool:
        """Rounded activations leave an error within the span of the weight. Misread weights do not.

        An engine that rounds the results too shows that by their few levels.
        """
        weight, (actual, expected) = self._operands()[1], self._sides()
        if len(actual.unique()) <= 256 < actual.numel() / 2:
            return True
        kept = slice(2 * len(weight))
        basis = torch.linalg.qr(weight[:, kept].T.float()).Q.double()
        error, signal = (self._matrix(t)[:, kept] for t in (actual - expected, expected))
        outside = (error - error @ basis @ basis.T).norm()
        rounding = T.tight * roundoff_level(self.setting.arithmetic, len(weight)) * signal.norm()
        return bool(outside <= max(T.same_quantiser * error.norm(), rounding))

    def allow_its_error(self) -> None:
        """As noise on the activations that would give its worst row. Unseen, they get int8's."""
        share = _INT8_ERROR
        if self.node:
            (x, weight), (actual, expected) = self._operands(), self._sides()
            worst = self._matrix(actual - expected).square().mean(1).max().sqrt()
            gain = sqrt(self.piece.longest_sum) * weight.square().mean().sqrt()
            share = float(worst / (gain * x.abs().max()))
        for product in self.products:
            product.unexplained = share

    @property
    def _is_last(self) -> bool:
        """Whether nothing but reshapes lies between the product and the tap."""
        assert self.node is not None
        later = self.piece.nodes[self.piece.nodes.index(self.node) + 1 :]
        return all(node.name in ("view", "_unsafe_view") for node in later)

    def _use(self, quantisers: Sequence[Quantiser]) -> None:
        for product, quantiser in zip(self.products, quantisers, strict=True):
            product.quantiser = quantiser

    def _sides(self) -> tuple[Tensor, Tensor]:
        return self.setting.mask(self.tap), self.setting.mask(self.piece()[""])

    def _operands(self) -> tuple[Tensor, Tensor]:
        assert self.node is not None
        product, reads = self.products[0], self.node.reads
        wanted = {"x": reads[product.slot], "weight": reads[product.weight_slot]}
        found = Piece.of(self.piece.tape, wanted, self.piece.feeds)()
        return found["x"], found["weight"]

    def _matrix(self, result: Tensor) -> Tensor:
        """With a column for each channel."""
        is_image = self.products[-1].is_convolution and result.ndim > 2
        result = result.movedim(1, -1) if is_image else result
        return result.reshape(-1, result.shape[-1] if result.ndim else 1)


def _explained(error: Tensor, pattern: Tensor, axis: int) -> float:
    """The share of an error that a multiple of the pattern in each line removes, beyond chance."""
    if (length := error.shape[axis]) < T.fitted_values:
        return 0.0
    removed = ((error * pattern).sum(axis).square() / pattern.square().sum(axis)).nan_to_num(0)
    return float((length * removed.sum() / error.square().sum() - 1) / (length - 1))
