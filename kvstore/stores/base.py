"""The interface of every store. It checks each call, and subclasses see only its groups."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeAlias

from kvstore import optimizer as optimizers
from kvstore.arrays.dtypes import DType, HostArray, supported
from kvstore.arrays.intake import Array
from kvstore.arrays.keys import Directory, Key, KeySet, KeySpec, checked_shape
from kvstore.compression import Compression, Sender
from kvstore.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    StoreClosedError,
    UnsupportedError,
)
from kvstore.kernels import cpu
from kvstore.optimizer import Optimizer
from kvstore.settings import Settings
from kvstore.stores import checkpoints
from kvstore.stores.block import Block
from kvstore.stores.calls import (
    Call,
    Items,
    add_row_pulls,
    check_call,
    detached,
    is_many,
    listed,
    lists_id_sets,
    paired,
)
from kvstore.stores.dispatch import Dispatcher, Engine, Handle
from kvstore.stores.first_values import FirstValues, new_outs, new_row_outs
from kvstore.stores.training import Training

Updater: TypeAlias = Callable[[Key, Array, Array], object]

_STORES: "weakref.WeakSet[KVStore]" = weakref.WeakSet()


class _ThreadState(threading.local):
    block: Block | None = None


class KVStore(ABC):
    """A table of named arrays that devices and workers push to and pull from.

    Wherever a method takes `key`, it is an int or a str, or a list of them. `value` and `out`
    are then an array or a list with one for each device, or a list of those with one for each key.
    """

    rank = 0
    num_workers = 1

    _fuses_calls: ClassVar[bool] = True
    _keeps_call_order: ClassVar[bool] = False

    def __init__(self, name: str, settings: Settings) -> None:
        self.type = name
        self._settings = settings
        self._is_mean = settings.reduce == "mean"
        self._directory = Directory(self._discover)
        engine = Engine(
            self._start, self._advance, self._wake, self._fuses_calls, self._keeps_call_order
        )
        self._dispatcher = Dispatcher(engine, self._directory)
        self._training: Training | None = None
        self._updater: Updater | None = None
        self._compression: Compression | None = None
        self._senders: list[Sender] = []
        self._thread = _ThreadState()
        self._closed_because: str | None = None
        _STORES.add(self)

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
            check_call(first.directory, None, pulled, priority)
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

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Restore a checkpoint, or the values in a `.safetensors` file, and return its metadata."""
        with self._alone("load"):
            return checkpoints.load(self, path)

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
        if error is None:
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

    # What a subclass provides. Only one thread at a time is in any of these but `_wake`,
    # `_discover`, `_check` and `_interrupt`.

    @abstractmethod
    def _create(self, first: FirstValues) -> None:
        """Create the keys, and add them to the directory."""

    @abstractmethod
    def _start(self, call: Call) -> bool:
        """Begin a call. Return True if it is finished; otherwise `_advance` will return it."""

    @abstractmethod
    def _configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        """Use `optimizer`, a private copy, from the next push on. None precedes an updater."""

    @abstractmethod
    def _shut_down(self, leaving: bool) -> None:
        """Release everything."""

    @abstractmethod
    def _export(self, keys: KeySet, name: str) -> Iterator[HostArray]:
        """The array `name` (see `Table.array`) of each key in turn, as consecutive flat pieces."""

    @abstractmethod
    def _restore(self, keys: KeySet, name: str, read_into: Callable[[HostArray], None]) -> None:
        """Replace what `_export` gives; `read_into` fills consecutive flat pieces."""

    @abstractmethod
    def _update_counts(self, keys: KeySet) -> list[int]:
        """How often the optimizer has updated each key."""

    @abstractmethod
    def _set_update_counts(self, keys: KeySet, counts: Sequence[int]) -> None: ...

    @abstractmethod
    def _sender(self, position: int) -> Sender:
        """The compression state of one of this process's senders, made when first needed."""

    def _new_array(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        return cpu.zeros(shape, dtype)

    def _advance(self) -> Sequence[Call]:
        """Work until some started calls finish, and return them; or return none on `_wake`."""
        return ()

    def _wake(self) -> None:  # noqa: B027
        """Make `_advance` return."""

    def _interrupt(self, reason: BaseException) -> None:  # noqa: B027
        """Make every wait, now and later, fail at once."""

    def _meet(self) -> Sequence[int]:
        """Wait for the other workers. Returns the ranks that met, in order."""
        return (self.rank,)

    def _send(self, rank: int, message: bytes) -> None:
        """Send at most 1 MiB to another worker. It may block until that worker receives."""
        raise UnsupportedError(f"{self.type} has no other workers")

    def _receive(self, rank: int) -> bytes:
        """The next message from another worker."""
        raise UnsupportedError(f"{self.type} has no other workers")

    def _discover(self, keys: list[Key]) -> None:  # noqa: B027
        """Add to the directory those of `keys` that another worker has created."""

    def _check(self, call: Call) -> None:  # noqa: B027
        """Refuse a call that this kind of store cannot do, before anything is counted."""

    # The way from a public method to `_start`.

    def _outs(self, key: Any, out: Any) -> tuple[Items, Any]:
        if out is not None:
            return paired(key, out, "out"), None
        self._check_open()
        keys = listed(key if is_many(key) else (key,))
        outs = new_outs(self._directory, keys)
        return (keys, outs), list(outs) if is_many(key) else outs[0]

    @staticmethod
    def _round_trip(key: Any, value: Any, out: Any) -> tuple[Items, Items]:
        pushed = paired(key, value, "value")
        if out is None:
            return pushed, pushed
        return pushed, paired(pushed[0] if is_many(key) else key, out, "out")

    def _request(self, pushed: Items | None, pulled: Items | None, priority: float) -> None:
        self._check_open()
        if self._thread.block is not None:
            self._thread.block.add(pushed, pulled, priority)
        else:
            self._run(check_call(self._directory, pushed, pulled, priority))

    def _submit(
        self, pushed: Items | None, pulled: Items | None, priority: float, result: Any
    ) -> Handle:
        self._check_open()
        if (block := self._thread.block) is not None:
            block.add(pushed, pulled, priority)
            block.handles.append(Handle(None, {}))
            block.handles[-1]._result = result
            return block.handles[-1]
        pushed, pulled = pushed and detached(pushed), pulled and detached(pulled)
        call = check_call(self._directory, pushed, pulled, priority)
        self._prepare(call)
        return self._dispatcher.submit(call, result)

    def _run(self, call: Call) -> None:
        self._prepare(call)
        self._dispatcher.run(call)

    def _prepare(self, call: Call) -> None:
        self._check_pushes(call)
        self._check(call)
        training = self._training
        if training is None or not (call.pushes or call.row_pushes):
            return
        revision = training.optimizer.revision
        if revision != training.revision or not training.is_checked:
            training.check_multipliers()
            if revision != training.revision:
                with self._dispatcher.alone():
                    self._configure(training.optimizer.frozen(), keep_state=True)
            training.revision, training.is_checked = revision, True
        call.learning_rate = training.rate_for(call)

    def _check_pushes(self, call: Call) -> None:
        for group in call.pushes:
            for spec in group.keys.integers:
                self._check_integer_push(spec, len(group.devices))
        for rows in call.row_pushes:
            if rows.spec.dtype.kind in "iu":
                self._check_integer_push(rows.spec, len(rows.pieces))

    def _check_integer_push(self, spec: KeySpec, values: int) -> None:
        if self._training is not None and spec.optimize:
            raise ArgumentTypeError(
                f"key {spec.key!r}: an optimizer needs floats, and this key is {spec.dtype}; "
                "init it with optimize=False"
            )
        if self._is_mean and values * self.num_workers > 1:
            raise ArgumentTypeError(
                f'key {spec.key!r}: reduce="mean" needs floats, and this key is {spec.dtype}'
            )

    def _check_open(self) -> None:
        if self._closed_because is not None:
            raise StoreClosedError(self._closed_because)

    @contextmanager
    def _alone(self, action: str) -> Iterator[None]:
        self._check_open()
        if self._thread.block is not None:
            raise UnsupportedError(f"{action} cannot be called inside group()")
        with self._dispatcher.alone():
            yield

    def _close(self, leaving: bool) -> None:
        if self._closed_because is not None:
            return
        with self._alone("close"):
            self._closed_because = "this store is closed"
            self._dispatcher.close()
            self._shut_down(leaving)
        for handle in list(self._dispatcher.failures):
            handle.wait()

    def _abandon(self, error: BaseException) -> None:
        """Close without waiting for other workers, and without hiding `error` behind another."""
        if self._closed_because is None:
            self._interrupt(error)
            try:
                self.close()
            except Exception as later:
                if later is not error:
                    error.add_note(f"Closing the store then failed too: {later}")

    def _disown(self) -> None:
        """This process is a fork of the one that made the store."""
        self._closed_because = "this store belongs to the parent process; create one after the fork"


def _disown_all() -> None:
    for store in _STORES:
        store._disown()


os.register_at_fork(after_in_child=_disown_all)
