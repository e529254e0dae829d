"""An op's inputs: declared by name, and drawn from the seed unless they are given."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lab.errors import LabError
from lab.files import limits
from lab.requests.base import suggestion
from lab.requests.comparison import Comparison

Role = Literal["data", "parameter", "state"]
Shape = Sequence[int]
Sampler = Callable[[np.random.Generator, Shape], NDArray[np.float64]]


def _outliers(random: np.random.Generator, shape: Shape) -> NDArray[np.float64]:
    values = random.standard_normal(shape)
    chosen = random.choice(values.size, math.ceil(values.size / 200), replace=False)
    values.flat[chosen] *= 100
    return values


DISTRIBUTIONS: dict[str, Sampler] = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "uniform": lambda random, shape: random.random(shape),
    "large_offset": lambda random, shape: 100 + random.standard_normal(shape),
    "tiny_variance": lambda random, shape: 1e-3 * random.standard_normal(shape),
    "outliers": _outliers,
    "ties": lambda random, shape: random.integers(-4, 5, shape) / 2,
}


class Inputs:
    """Collects an op's inputs, as float64 tensors.

    Each name has a random stream of its own, so adding a bias leaves the other tensors as they
    were. Every method returns the tensor that was chosen, from which later ones can be derived.
    """

    def __init__(self, request: Comparison, given: Mapping[str, Tensor]) -> None:
        if request.inputs not in DISTRIBUTIONS:
            offer = suggestion(request.inputs, [*DISTRIBUTIONS, "designed"])
            raise LabError(f"inputs: there are none called {request.inputs!r}. {offer}")
        self._request = request
        self._given = given
        self.tensors: dict[str, Tensor] = {}
        self.roles: dict[str, Role] = {}

    def data(self, name: str, shape: Shape) -> Tensor:
        """An activation, from the request's distribution and at its scale."""
        values = self._request.scale * self.sample(name, shape, self._request.inputs)
        return self.add(name, values, "data")

    def parameter(self, name: str, shape: Shape, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """A trained tensor, from a normal distribution."""
        return self.add(name, mean + std * self.sample(name, shape), "parameter")

    def add(self, name: str, values: Tensor, role: Role = "state") -> Tensor:
        """A tensor that the op made itself. State, such as a running mean, gets no gradient."""
        self.tensors[name], self.roles[name] = self.choose(name, values), role
        return self.tensors[name]

    def choose(self, name: str, values: Tensor) -> Tensor:
        """The tensor given under this name, or else these values."""
        chosen = self._given.get(name, values)
        if chosen.shape != values.shape and not chosen.numel() == values.numel() == 1:
            raise LabError(
                f"{name} has shape {tuple(chosen.shape)}, but these settings and the other tensors "
                f"need {tuple(values.shape)}. Check its layout and the settings."
            )
        dtype = torch.float64 if values.is_floating_point() else values.dtype
        return chosen.to(dtype).reshape(values.shape)

    def sample(self, name: str, shape: Shape, distribution: str = "normal") -> Tensor:
        """Seeded random numbers that are not yet an input."""
        limits.check_elements(math.prod(shape), name)
        random = np.random.default_rng([self._request.seed, zlib.crc32(name.encode())])
        return torch.as_tensor(DISTRIBUTIONS[distribution](random, tuple(shape)))


def image_shape(tensors: Mapping[str, Tensor], name: str, *fields: str) -> dict[str, int]:
    """The sizes of a given 4-D tensor, under the names of the settings that they decide."""
    if name not in tensors:
        return {}
    if tensors[name].ndim != 4 or not tensors[name].numel():
        raise LabError(
            f"{name} has shape {tuple(tensors[name].shape)}. It needs four axes, none of them "
            f"empty: {', '.join(fields)}."
        )
    return dict(zip(fields, tensors[name].shape, strict=True))
