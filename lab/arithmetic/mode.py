"""The dispatch mode that runs torch code in an arithmetic.

The mode decides where rounding happens, from the table in `rules`. A subclass says what rounding
is: the real thing for an emulation, noise of the same size for a budget.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lab.arithmetic.calls import Call, floats
from lab.arithmetic.internals import OpOverload, TorchDispatchMode, dispatch_modes
from lab.arithmetic.mixed import Mixed
from lab.arithmetic.precision import Precision
from lab.arithmetic.products import Product
from lab.arithmetic.rules import rule_for
from lab.formats import Format, get_format
from lab.requests import Arithmetic


class ArithmeticMode(TorchDispatchMode, ABC):
    """Tensors keep their dtype, and carry values of the arithmetic's storage format.

    Under a `Precision`, `arithmetic` and `storage` are those of the op that is running.
    """

    opens_compound_ops = False  # whether a norm, say, rounds after each of its steps

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self.storage = arithmetic.storage_format
        self.unmodelled: set[str] = set()  # ops without a rule, which are only rounded on output
        self.is_fused = False
        self.mixed = Mixed(arithmetic) if isinstance(arithmetic, Precision) else None
        # Memory written in a format needs no rounding when it is read in it. Views share the mark.
        self._held: WeakKeyDictionary[UntypedStorage, Format] = WeakKeyDictionary()
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._entered.append(ExitStack())
        if self.mixed and len(self._entered) == 1:  # rules enter it again, to see their own steps
            self._entered[0].enter_context(self.mixed.calls.following())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *raised: Any) -> None:
        with self._entered.pop():
            super().__exit__(*raised)

    @abstractmethod
    def rounded(self, tensor: Tensor) -> Tensor:
        """A tensor from outside, such as a weight, as it would be stored. Leaves it unchanged."""

    @abstractmethod
    def round_result(self, tensor: Tensor, to: Format, call: Call | None) -> None:
        """Round what an op computed, in place."""

    @abstractmethod
    def multiply(self, product: Product, a: Tensor, b: Tensor) -> Tensor:
        """A matmul or convolution, as its accumulator holds it."""

    @abstractmethod
    def add_up(self, call: Call) -> Tensor:
        """A sum or mean, as its accumulator holds it."""

    def add_up_inside(self, call: Call, result: Tensor) -> None:
        """What the sums inside a kernel do to its result. An emulation leaves them be."""

    def attend_at_once(self, call: Call) -> tuple[Tensor, ...] | None:
        """A fused attention kernel's results, if this mode can have them without its steps."""
        return None

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.mixed:
            self.switch(self.mixed.arithmetic())
        return rule_for(func)(self, Call(func, args, kwargs or {}))

    def switch(self, arithmetic: Arithmetic) -> None:
        if arithmetic is not self.arithmetic:
            self.arithmetic, self.storage = arithmetic, arithmetic.storage_format

    @property
    def working_format(self) -> Format:
        """The storage format, or one size up inside a fused region."""
        if not self.is_fused:
            return self.storage
        return get_format("fp32" if self.storage.bits <= 16 else "fp64")

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """While this lasts, results are not rounded to the storage format."""
        before, self.is_fused = self.is_fused, True
        try:
            yield
        finally:
            self.is_fused = before

    def read(self, call: Call) -> Call:
        """The call, on its arguments as they would be stored."""
        written = call.written()
        for tensor in floats(written):
            if (loaded := self.load(tensor)) is not tensor:
                tensor.copy_(loaded)
        return call.map(lambda t: t if any(t is w for w in written) else self.load(self.decoded(t)))

    def decoded(self, tensor: Tensor) -> Tensor:
        """An argument that is only read, as a `Precision`'s format for weights leaves it."""
        return tensor

    def load(self, tensor: Tensor) -> Tensor:
        """One argument, as it would be stored."""
        return tensor if self.holds(tensor) else self.rounded(tensor)

    def store(self, results: Any, call: Call | None = None) -> None:
        """Round results in place, so that their views see it too."""
        # An op in place also returns its argument, which must not be rounded twice.
        for tensor in {id(t): t for t in floats(results)}.values():
            self.round_result(tensor, self.working_format, call)
            self.hold(tensor)

    def hold(self, results: Any) -> None:
        """Mark results as needing no more rounding."""
        for tensor in floats(results):
            memory = tensor.untyped_storage()
            if tensor.nbytes >= memory.nbytes():  # else the rest of it may still be unrounded
                self._held[memory] = self.storage
            elif self._held.get(memory, self.storage) != self.storage:
                del self._held[memory]

    def holds(self, tensor: Tensor) -> bool:
        return self._held.get(tensor.untyped_storage()) == self.storage


class _Eagerness:
    """torch's stance belongs to the process, so the last thread to leave must restore it."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stance.close()


eagerly = _Eagerness()
"""Compiled code would run eagerly under a dispatch mode anyway, and then stay so afterwards."""


def active_mode() -> ArithmeticMode | None:
    """The innermost arithmetic that this thread is running in."""
    modes = reversed(dispatch_modes())
    return next((mode for mode in modes if isinstance(mode, ArithmeticMode)), None)


def place_ops(name: str) -> None:
    """Tell the active arithmetic which submodule or node the next ops of a replay belong to."""
    if (mode := active_mode()) and mode.mixed:
        mode.mixed.place = name
        mode.switch(mode.mixed.arithmetic())
