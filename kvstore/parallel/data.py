"""`DataSource`: batches in an order that depends only on a seed."""

import operator
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kvstore.arrays.dtypes import Indices
from kvstore.errors import InvalidArgumentError
from kvstore.parallel.batches import Batch, boundary, count_examples, map_arrays, select, settled


class Share(NamedTuple):
    """The pieces from `first` up to `stop`, of a batch that is cut into `pieces`."""

    first: int = 0
    stop: int = 1
    pieces: int = 1

    def rows(self, examples: int) -> slice:
        return slice(*(boundary(examples, self.pieces, at) for at in (self.first, self.stop)))


WHOLE = Share()


class DataSource:
    """Hands out each example once an epoch, in batches; an epoch's last batch may be short.

    `data` is an array, or a tuple or dict of arrays, with a row per example. Anything that has a
    length and can be indexed by an array of row numbers counts as an array, so it may read files.
    A thread loads up to `prefetch` batches ahead. Threads may share a source.
    """

    def __init__(
        self,
        data: Batch,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        prefetch: int = 2,
    ) -> None:
        self.examples = count_examples(data)
        if not self.examples:
            raise InvalidArgumentError("data has no examples")
        self.batch_size = checked_count("batch_size", batch_size, 1)
        self.position = 0  # batches handed out, over all epochs
        self._data = map_arrays(settled, data)
        self._seed = checked_count("seed", seed, 0) if shuffle else None
        self._prefetch = checked_count("prefetch", prefetch, 0)
        self._order: tuple[int, Indices] | None = None
        self._loader = ThreadPoolExecutor(1, "kvstore-data")
        self._ahead: dict[tuple[int, Share], Future[Batch]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return -(-self.examples // self.batch_size)

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self.position // len(self)

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the current epoch."""
        epoch = self.epoch
        while (taken := self.take(WHOLE, before_epoch=epoch + 1)) is not None:
            yield taken[0]

    def take(self, share: Share, before_epoch: int) -> tuple[Batch, int] | None:
        """A share of the next batch, and the size of all of it; or None, at `before_epoch`.

        If loading fails, the same batch comes next time.
        """
        with self._lock:
            position = self.position
            if self.epoch >= before_epoch:
                return None
            wanted = [(position + ahead, share) for ahead in range(self._prefetch + 1)]
            for stale in self._ahead.keys() - wanted:
                self._ahead.pop(stale).cancel()
            for name in wanted:
                if name not in self._ahead:
                    self._ahead[name] = self._loader.submit(self._load, *name)
            loaded: tuple[Batch, int] = self._ahead.pop(wanted[0]).result()
            self.position += 1
            return loaded

    def state_dict(self) -> dict[str, Any]:
        """Plain data, from which `load_state_dict` goes on with the next batch."""
        return {
            "examples": self.examples,
            "batch_size": self.batch_size,
            "seed": self._seed,
            "position": self.position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.check_state(state)
        self.position = state["position"]

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Refuse the state of a source with another order, whose position would mislead."""
        for name, ours in self.state_dict().items():
            if name != "position" and state.get(name) != ours:
                raise InvalidArgumentError(
                    f"the saved data source has {name}={state.get(name)}, and this one has {ours}"
                )
        checked_count("position", state.get("position"), 0)

    def _load(self, position: int, share: Share) -> tuple[Batch, int]:
        epoch, number = divmod(position, len(self))
        if self._order is None or self._order[0] != epoch:
            order = np.arange(self.examples)
            if self._seed is not None:
                np.random.default_rng([self._seed, epoch]).shuffle(order)
            self._order = epoch, order
        rows = self._order[1][number * self.batch_size :][: self.batch_size]
        own = rows[share.rows(len(rows))]
        if not len(own):
            return None, len(rows)
        batch = select(self._data, own)
        if (loaded := count_examples(batch)) != len(own):
            raise InvalidArgumentError(f"data gave {loaded} rows for {len(own)} row numbers")
        return batch, len(rows)


def checked_count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise InvalidArgumentError(f"{name} must be an integer of at least {least}, got {value!r}")
    return operator.index(value)
