"""The interface of every store."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from kvstore import optimizer as optimizers
from kvstore.arrays.dtypes import HostArray, supported
from kvstore.arrays.keys import checked_shape
from kvstore.compression import Compression
from kvstore.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    UnsupportedError,
)
from kvstore.optimizer import Optimizer
from kvstore.stores import checkpoints
from kvstore.stores.block import Block
from kvstore.stores.calls import (
    Call,
    add_row_pulls,
    check_call,
    is_many,
    lists_id_sets,
    paired,
)
from kvstore.stores.core import StoreCore, Updater
from kvstore.stores.dispatch import Handle
from kvstore.stores.first_values import FirstValues, new_row_outs
from kvstore.stores.training import Training

__all__ = ["KVStore", "Updater"]


class KVStore(StoreCore):
    """A table of named arrays that devices and workers push to and pull from.

    Wherever a method takes `key`, it is an int or a str, or a list of them. `value` and `out`
    are then an array or a list with one for each device, or a list of those with one for each key.
    """

    def init(self, key: Any, value: Any, *, optimize: bool = True) -> None:
        """Create keys, each from one array, `RowSparse` or initializer. Rank 0's value wins.

        A push to a key made with `optimize=False` always assigns, as for batch-norm statistics.
        """
        with self._alone("init"):
            first = FirstValues(self._directory, paired(key, value, "value"), optimize)
            if first.specs:
                self._create(first)

    def push(self, key: Any, value: Any, priority: float = 0) -> None:
        """Sum all values given for each key and update it once; with no optimizer, assign the sum.

        A value may be a `RowSparse` or a PyTorch sparse tensor. `priority` changes no result.
        """
        self._request(paired(key, value, "value"), None, priority)

    def pull(
        self, key: Any, out: Any = None, priority: float = 0, ignore_sparse: bool = True
    ) -> Any:
        """Fill `out`, cast to its dtype, or else return new arrays.

        A `RowSparse` out gets the rows that are not zero, whatever MXNet's `ignore_sparse` is.
        """
        pulled, result = self._outs(key, out)
        self._request(None, pulled, priority)
        return result

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: float = 0) -> None:
        """Push, then pull into `out`, or else into `value`."""
        self._request(*self._round_trip(key, value, out), priority)

    def broadcast(self, key: Any, value: Any, out: Any, priority: float = 0) -> None:
        """Create keys from rank 0's values, and pull them into `out`."""
        with self._alone("broadcast"):
            first = FirstValues(self._directory, paired(key, value, "value"), optimize=True)
            pulled = paired(first.keys if is_many(key) else key, out, "out")
            check_call(first.directory(), None, pulled, priority)
            if first.specs:
                self._create(first)
        self._request(None, pulled, priority)

    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: float = 0, row_ids: Any = None
    ) -> Any:
        """Pull the rows `row_ids`, sorted and without repeats, into `out` or new `RowSparse`s.

        Give one array of ids for each key, or one for each out. A dense out has just those rows
        overwritten.
        """
        self._check_open()
        if row_ids is None:
            raise InvalidArgumentError("row_sparse_pull needs row_ids")
        key = list(key) if is_many(key) else key
        if is_many(key) and not lists_id_sets(row_ids):
            row_ids = [row_ids] * len(key)
        keys, wanted = paired(key, row_ids, "row_ids")
        result = None
        if out is None:
            outs = new_row_outs(self._directory, keys, wanted)
            out = result = outs if is_many(key) else outs[0]
        pulled = paired(key, out, "out")
        if self._thread.block is not None:
            self._thread.block.add_row_pulls(pulled, wanted, priority)
        else:
            call = Call(priority)
            add_row_pulls(call, self._directory, pulled, wanted)
            self._run(call)
        return result

    def push_async(self, key: Any, value: Any, priority: float = 0) -> Handle:
        """Start a `push`. A higher `priority` goes first, but calls on one key keep their order."""
        return self._submit(paired(key, value, "value"), None, priority, None)

    def pull_async(self, key: Any, out: Any = None, priority: float = 0) -> Handle:
        """Start a `pull`. Without `out`, the handle's `wait` returns the new arrays."""
        pulled, result = self._outs(key, out)
        return self._submit(None, pulled, priority, result)

    def pushpull_async(self, key: Any, value: Any, out: Any = None, priority: float = 0) -> Handle:
        """Start a `pushpull`."""
        return self._submit(*self._round_trip(key, value, out), priority, None)

    @contextmanager
    def group(self) -> Iterator[None]:
        """Run this thread's pushes and pulls in the block as one call, when the block ends.

        Their arrays are checked, read and written only then. If the block raises, none runs.
        """
        if self._thread.block is not None:
            yield
            return
        block = self._thread.block = Block(self._directory)
        failure: BaseException | None = None
        try:
            yield
            self._thread.block = None
            self._check_open()
            calls = block.calls()
            for call in calls:
                self._check_pushes(call)
                self._check(call)
            for call in calls:
                self._run(call)
        except BaseException as error:
            failure = error
            raise
        finally:
            self._thread.block = None
            for handle in block.handles:
                handle._finish(failure)

    def set_optimizer(self, optimizer: Optimizer | str) -> None:
        """Update with `optimizer`, from empty state. Workers must give the same settings."""
        optimizer = optimizers.create(optimizer) if isinstance(optimizer, str) else optimizer
        if not isinstance(optimizer, Optimizer):
            raise ArgumentTypeError(
                f"expected an optimizer from kvstore.optimizer, got {type(optimizer).__name__}"
            )
        with self._alone("set_optimizer"):
            training = Training(optimizer, self._directory)
            if len(self._directory):  # otherwise the first push checks
                training.check_multipliers()
            optimizer.rule(1.0, 0.0, 0)  # a faulty formula fails here, not in mid-step
            self._configure(optimizer.frozen(), keep_state=False)
            self._training, self._updater = training, None

    def set_updater(self, updater: Updater) -> None:
        """Update by calling `updater(key, merged, stored)`, which changes `stored` in place."""
        if not callable(updater):
            raise ArgumentTypeError(f"expected a function, got {type(updater).__name__}")
        with self._alone("set_updater"):
            self._configure(None, keep_state=False)
            self._training, self._updater = None, updater

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """Compress dense float32 pushes from now on, as in `{"type": "2bit", "threshold": 0.5}`."""
        compression = Compression.read(compression_params)
        with self._alone("set_gradient_compression"):
            if self._compression not in (None, compression):
                raise UnsupportedError(
                    "compression is set already; a change would lose its residuals"
                )
            self._compression = compression

    def save(self, path: str | os.PathLike[str], metadata: Any = None) -> None:
        """Write a checkpoint of one step, with any JSON `metadata`. Every worker calls this."""
        with self._alone("save"):
            checkpoints.save(self, path, metadata)

    def load(
        self, path: str | os.PathLike[str], *, check: Callable[[Any], object] | None = None
    ) -> Any:
        """Restore a checkpoint, or the values in a `.safetensors` file, and return its metadata.

        `check(metadata)` runs before anything changes, and may raise to refuse the checkpoint.
        """
        with self._alone("load"):
            return checkpoints.load(self, path, check)

    def save_optimizer_states(
        self, fname: str | os.PathLike[str], dump_optimizer: bool = False
    ) -> None:
        """Write optimizer state and update counts, and with `dump_optimizer` its settings too."""
        with self._alone("save_optimizer_states"):
            checkpoints.save_optimizer_states(self, fname, dump_optimizer)

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Restore what `save_optimizer_states` wrote. An optimizer must be set."""
        with self._alone("load_optimizer_states"):
            checkpoints.load_optimizer_states(self, fname)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer in use, as given to `set_optimizer` or restored by `load`."""
        return None if self._training is None else self._training.optimizer

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> HostArray:
        """A host array of the kind that this store moves fastest."""
        self._check_open()
        return self._new_array(checked_shape(shape), supported(dtype, "empty"))

    def barrier(self) -> None:
        """Wait for this worker's calls to finish, and for every worker to get here."""
        with self._alone("barrier"):
            self._meet()

    def is_capable(self, capability: str) -> bool:
        if capability.strip().lower() != "optimizer":
            raise InvalidArgumentError(f"unknown capability {capability!r}; valid: optimizer")
        return True

    def leave(self) -> None:
        """Close this store, and let the other workers go on without it."""
        self._close(leaving=True)

    def close(self) -> None:
        """Finish all calls and release everything. Raises any error that no `wait` has raised."""
        self._close(leaving=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abandon(error)

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.num_workers}"
        return f"<KVStore {self.type}, {place}, {len(self._directory)} keys>"

    def _set_updater(self, updater: Updater) -> None:  # MXNet's spelling
        self.set_updater(updater)

    def _barrier(self) -> None:  # MXNet's spelling
        self.barrier()
