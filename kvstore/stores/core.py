"""What every store shares behind its interface: the way of a call, and what a subclass provides."""

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeAlias

from kvstore.arrays.dtypes import DType, HostArray
from kvstore.arrays.intake import Array
from kvstore.arrays.keys import Directory, Key, KeySet, KeySpec
from kvstore.compression import Compression, Sender
from kvstore.errors import (
    ArgumentTypeError,
    StoreClosedError,
    UnsupportedError,
)
from kvstore.kernels import cpu
from kvstore.optimizer import Optimizer
from kvstore.settings import Settings
from kvstore.stores.block import Block
from kvstore.stores.calls import (
    Call,
    Items,
    check_call,
    detached,
    each_with,
    is_many,
    listed,
    paired,
)
from kvstore.stores.dispatch import Dispatcher, Engine, Handle
from kvstore.stores.first_values import FirstValues, new_outs
from kvstore.stores.training import Training

Updater: TypeAlias = Callable[[Key, Array, Array], object]

_STORES: "weakref.WeakSet[StoreCore]" = weakref.WeakSet()


class _ThreadState(threading.local):
    block: Block | None = None


class StoreCore(ABC):
    """Checks each call and has it carried out. Subclasses see only its groups."""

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
        if type(key) is list or is_many(key):
            return pushed, each_with(pushed[0], out, "out")
        return pushed, (pushed[0], [out])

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
                self._close(leaving=False)
            except Exception as later:
                if later is not error:
                    error.add_note(f"Closing the store then failed too: {later}")

    def _close_at_exit(self) -> None:
        crash = getattr(sys, "last_value", None)
        if crash is not None and not hasattr(sys, "ps1"):  # at a prompt, an error ends nothing
            self._abandon(crash)
        else:
            self._close(leaving=False)

    def _disown(self) -> None:
        """This process is a fork of the one that made the store."""
        self._closed_because = "this store belongs to the process that this one was forked from"


def _disown_all() -> None:
    for store in _STORES:
        store._disown()


os.register_at_fork(after_in_child=_disown_all)
