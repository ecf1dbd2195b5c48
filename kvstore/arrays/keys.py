"""Keys, what is known about each, and the sets of them that calls name."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from kvstore.arrays.dtypes import FLOATS, DType
from kvstore.arrays.intake import HOST
from kvstore.errors import (
    ArgumentTypeError,
    DuplicateKeyError,
    InvalidArgumentError,
    LimitError,
    UnknownKeyError,
)
from kvstore.recent import Recent

Key: TypeAlias = int | str

MAX_KEY_BYTES = 1024
MAX_KEYS = 1_000_000


def checked_key(key: Any) -> Key:
    """`key` as a plain int or str."""
    if type(key) is int and 0 <= key < 2**63:
        return key
    if isinstance(key, str):
        try:
            size = len(key.encode())
        except UnicodeEncodeError:
            raise ArgumentTypeError(f"key {key!r} is not valid Unicode") from None
        if size > MAX_KEY_BYTES:
            raise LimitError(f"key {key[:40]!r}... has {size} bytes; the limit is {MAX_KEY_BYTES}")
        return str.__str__(key)
    if isinstance(key, bool) or not isinstance(key, int | np.integer):
        raise ArgumentTypeError(f"a key is an int or a str, got {type(key).__name__} {key!r}")
    if not -(2**63) <= key < 2**63:
        raise LimitError(f"key {key} does not fit in 64 bits")
    return operator.index(key)


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        dimensions = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ArgumentTypeError(f"a shape is an int or a tuple of ints, got {shape!r}") from None
    if any(size < 0 for size in dimensions):
        raise InvalidArgumentError(f"the shape {dimensions} has a negative dimension")
    return dimensions


@dataclass(eq=False, slots=True)
class KeySpec:
    """What `init` fixes about a key."""

    key: Key
    shape: tuple[int, ...]
    dtype: DType
    optimize: bool = True  # False: a push assigns, whatever optimizer or updater is set
    device: int = HOST  # where the first value was, and so where new arrays are made
    size: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def describe(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.optimize else " (optimize=False)")


class KeySet:
    """Distinct keys in the order of a call. It is reused whenever the same keys come again."""

    def __init__(self, specs: Sequence[KeySpec], numbers: Iterable[int] = ()) -> None:
        self.specs = tuple(specs)
        self.keys = tuple(spec.key for spec in specs)
        self.numbers = np.fromiter(numbers, np.int64)  # each key's position in the directory
        self.sizes = np.array([spec.nbytes for spec in specs], np.int64)  # in bytes
        self.nbytes = int(self.sizes.sum())
        self.integers = [spec for spec in specs if spec.dtype not in FLOATS]
        # Whatever a layer works out about these keys once. Addresses of arrays are never kept.
        self.plans: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.specs)


class Directory:
    """The keys of one store.

    `discover` is asked about keys that are not here, and may add them: a worker can pull a
    key that only rank 0 initialised.
    """

    def __init__(self, discover: Callable[[list[Key]], None] = lambda keys: None) -> None:
        self._discover = discover
        self._specs: list[KeySpec] = []
        self._numbers: dict[Key, int] = {}
        self._sets: Recent[tuple[Any, ...], KeySet] = Recent()

    def __len__(self) -> int:
        return len(self._specs)

    def __iter__(self) -> Iterator[KeySpec]:
        return iter(self._specs)

    def __contains__(self, key: Key) -> bool:
        return key in self._numbers

    def __getitem__(self, key: Any) -> KeySpec:
        return self.select((checked_key(key),)).specs[0]

    def check_new(self, keys: Sequence[Key]) -> None:
        """Refuse keys that repeat, exist already or are not of the store's kind."""
        if len(self) + len(keys) > MAX_KEYS:
            raise LimitError(f"{len(self) + len(keys)} keys; the limit is {MAX_KEYS}")
        seen, kind = set(), type(next(iter(self._numbers or keys), None))
        for key in keys:
            if key in self._numbers or key in seen:
                raise DuplicateKeyError(f"key {key!r} is already initialised")
            seen.add(key)
            if type(key) is not kind:
                raise ArgumentTypeError(
                    f"key {key!r}: this store's keys are of type {kind.__name__}; "
                    "one store cannot mix int and str keys"
                )

    def add(self, specs: Iterable[KeySpec]) -> None:
        for spec in specs:
            self._numbers[spec.key] = len(self._specs)
            self._specs.append(spec)
        # Room for every key alone and in a few groupings.
        self._sets.capacity = 4096 + 8 * len(self)

    def clear(self) -> None:
        """Forget every key, and so release whatever their plans hold."""
        self._specs.clear()
        self._numbers.clear()
        self._sets.clear()

    def recall(self, keys: tuple[Any, ...]) -> KeySet | None:
        """The set that `select` last gave for these keys, if it is still remembered."""
        return self._sets.get(keys)

    def select(self, keys: tuple[Key, ...]) -> KeySet:
        """The set of these distinct keys."""
        found = self._sets.get(keys)
        if found is None:
            if unknown := [key for key in keys if key not in self._numbers]:
                self._discover(unknown)
            for key in unknown:
                if key not in self:
                    raise UnknownKeyError(f"key {key!r} is not initialised; call init first")
            numbers = [self._numbers[key] for key in keys]
            found = KeySet([self._specs[number] for number in numbers], numbers)
            self._sets.put(keys, found, len(keys))
        return found
