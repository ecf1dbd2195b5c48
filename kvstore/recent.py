"""A bounded cache for plans."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Values of a bounded total weight. It starts afresh when full, so a hit is one dict lookup."""

    def __init__(self, capacity: int = 4096) -> None:
        self.capacity = capacity
        self._values: dict[K, V] = {}
        self._weight = 0
        self.get: Callable[[K], V | None] = self._values.get

    def put(self, key: K, value: V, weight: int = 1) -> V:
        if self._weight + weight > self.capacity:
            self.clear()
        self._values[key] = value
        self._weight += weight
        return value

    def clear(self) -> None:
        self._values.clear()
        self._weight = 0
