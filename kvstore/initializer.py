"""Seeded rules for a key's first value, so that servers can fill a table that no worker holds.

An element depends on the rule and its position alone, not on how the key is sharded.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore.arrays.dtypes import FLOAT64, FLOATS, DType, HostArray, supported
from kvstore.arrays.keys import checked_shape
from kvstore.errors import InvalidArgumentError

_BLOCK = 1 << 16  # elements drawn from one generator


@dataclass(frozen=True)
class Initializer:
    """Elements of `offset + scale * x`, where x is drawn from `distribution`."""

    distribution: str  # "constant" (x is 0), "uniform" (on [0, 1)) or "normal"
    shape: tuple[int, ...]
    dtype: DType
    offset: float
    scale: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        problems = {
            "an unknown distribution": self.distribution not in ("constant", "uniform", "normal"),
            "a seed outside 0 to 2**64 - 1": not 0 <= self.seed < 2**64,
            "a negative or infinite spread": not 0 <= self.scale < math.inf,
            "random integers": self.distribution != "constant" and self.dtype not in FLOATS,
            "a value that its dtype cannot hold": self.dtype not in FLOATS and not self._fits(),
        }
        for problem, found in problems.items():
            if found:
                raise InvalidArgumentError(f"an initializer cannot have {problem}: {self}")

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, HostArray]]:
        """Pieces of the flat range from `start` to `stop`, each with its position. Skips zeros."""
        if self.offset == 0 and self.scale == 0:
            return
        for first in range(start - start % _BLOCK, stop, _BLOCK):
            values = self._draw(first // _BLOCK)[max(0, start - first) : stop - first]
            yield max(start, first), values.astype(self.dtype, copy=False)

    def _fits(self) -> bool:
        limits = np.iinfo(self.dtype)
        is_exact = abs(self.offset) < 2**53 and self.offset == int(self.offset)
        return is_exact and limits.min <= self.offset <= limits.max

    def _draw(self, block: int) -> HostArray:
        if self.distribution == "constant":
            return np.full(_BLOCK, self.offset)
        generator = np.random.Generator(np.random.PCG64([self.seed, block]))
        draw: Any = (
            generator.random if self.distribution == "uniform" else generator.standard_normal
        )
        values: HostArray = draw(_BLOCK, dtype=np.float64 if self.dtype == FLOAT64 else np.float32)
        return self.offset + self.scale * values


def _rule(name: str, shape: Any, dtype: Any, offset: float, scale: float, seed: int) -> Initializer:
    dimensions = checked_shape(shape)
    dtype = supported(dtype, "initializer")
    return Initializer(name, dimensions, dtype, float(offset), float(scale), operator.index(seed))


def constant(shape: Any, value: float = 0.0, *, dtype: Any = "float32") -> Initializer:
    return _rule("constant", shape, dtype, value, 0, 0)


def uniform(
    shape: Any, low: float = 0.0, high: float = 1.0, *, seed: int, dtype: Any = "float32"
) -> Initializer:
    return _rule("uniform", shape, dtype, low, high - low, seed)


def normal(
    shape: Any, mean: float = 0.0, std: float = 1.0, *, seed: int, dtype: Any = "float32"
) -> Initializer:
    return _rule("normal", shape, dtype, mean, std, seed)
