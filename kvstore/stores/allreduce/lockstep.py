"""Keeps the workers' copies equal in everything but pushes, and knows when they no longer are."""

import atexit
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvstore.arrays.dtypes import HostArray, widened
from kvstore.arrays.keys import KeySet
from kvstore.errors import (
    InvalidArgumentError,
    KVStoreError,
    PeerLostError,
    StoreClosedError,
    UnsupportedError,
    WaitTimeoutError,
)
from kvstore.settings import Settings
from kvstore.stores.allreduce import connect
from kvstore.stores.allreduce.copies import Broadcast
from kvstore.stores.allreduce.roll_call import Answers, Disagreement, RollCall, Terms
from kvstore.stores.device import DeviceStore
from kvstore.stores.first_values import FirstValues
from kvstore.table import VALUE, state_names


class LockstepStore(DeviceStore):
    """Every worker makes the same calls in the same order, apart from pulls."""

    # Either would make the order depend on timing, which differs from worker to worker.
    _fuses_calls = False
    _keeps_call_order = True

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        for setting in ("staleness", "min_workers"):
            if getattr(settings, setting) is not None:
                raise InvalidArgumentError(f"{setting} needs a server, and {name} has none")
        self._peers = connect.connect(settings)
        self.rank, self.num_workers = self._peers.rank, self._peers.size
        self._roll_call = RollCall(self._peers)
        self._action = "create"  # the public method that last had the store to itself
        self._failure: BaseException | None = None  # since which the workers are out of step
        self._interruption: BaseException | None = None
        self._is_ahead = False  # a load has changed this worker's copy alone
        facts = [(setting, repr(getattr(settings, setting))) for setting in ("reduce", "strategy")]
        try:
            with self._together("create"):
                self._agree(Terms(*facts))
        except Disagreement:
            self.close()
            raise
        atexit.register(self._close_at_exit)

    def leave(self) -> None:
        if self._peers.others:
            raise UnsupportedError(
                f"{self.type} cannot go on without one of its workers; dist_sync can"
            )
        super().leave()

    def _create(self, first: FirstValues) -> None:
        rules = Terms(*[("rule", repr(rule)) for rule in first.rules])
        with self._together(f"{self._action} of {named_keys(first.keys)}"):
            answers = self._agree(Terms.of_keys(first.specs), count=rules.digest >> 1)
            super()._create(first)
            are_rules_equal = len(set(answers.counts)) == 1
            pairs = zip(first.keys, first.rules, strict=True)
            unequal = tuple(key for key, rule in pairs if rule is None or not are_rules_equal)
            self._copy_from_rank_0(self._directory.select(unequal), VALUE)

    def _meet(self) -> Sequence[int]:
        with self._together(self._action):
            self._agree()
        return range(self.num_workers)

    def _send(self, rank: int, message: bytes) -> None:
        length, data = np.array([len(message)], np.int64), np.frombuffer(message, np.uint8).copy()
        with self._together(self._action):
            self._peers.exchange([(rank, length.view(np.uint8)), (rank, data)], [])

    def _receive(self, rank: int) -> bytes:
        length = np.empty(1, np.int64)
        with self._together(self._action):
            self._peers.exchange([], [(rank, length.view(np.uint8))])
            data = np.empty(length[0], np.uint8)
            self._peers.exchange([], [(rank, data)])
        return data.tobytes()

    def _restore(self, keys: KeySet, name: str, read_into: Callable[[HostArray], None]) -> None:
        self._is_ahead = True
        super()._restore(keys, name, read_into)

    @contextmanager
    def _alone(self, action: str) -> Iterator[None]:
        with super()._alone(action):
            self._action, is_load = action, action.startswith("load")
            try:
                yield
            except Disagreement:
                raise
            except KVStoreError:  # every worker has it, but rank 0 may have read part of the file
                if is_load and self._failure is None:
                    self._follow_load(has_failed=True)
                raise
            except BaseException as error:  # such as Ctrl-C, while the others expect a message
                if is_load or action.startswith("save"):
                    self._fail(error, None)
                raise
            if is_load:
                self._follow_load(has_failed=False)

    def _follow_load(self, has_failed: bool) -> None:
        """Rank 0 alone reads a checkpoint. Give the others what it now holds."""
        if not self._peers.others:
            return
        with self._together(self._action):
            is_ahead = self._agree(count=self._is_ahead).counts[0]
            self._is_ahead = False
            if has_failed and not is_ahead:
                return
            specs = list(self._directory)
            keys = self._directory.select(tuple(spec.key for spec in specs))
            self._copy_from_rank_0(keys, VALUE)
            kept = {spec.key: state_names(spec, self._table.optimizer) for spec in specs}
            self._agree(Terms(*[("optimizer state", repr(names)) for names in kept.values()]))
            for name in dict.fromkeys(name for names in kept.values() for name in names):
                holders = tuple(key for key, names in kept.items() if name in names)
                self._copy_from_rank_0(self._directory.select(holders), name)
            counts = np.array(self._update_counts(keys), np.int64)
            counts = self._peers.gather(counts.view(np.uint8))[0].view(np.int64)
            self._set_update_counts(keys, counts.tolist())

    def _copy_from_rank_0(self, keys: KeySet, name: str) -> None:
        if not self._peers.others:
            return
        wide_bytes = (spec.size * widened(spec.dtype).itemsize for spec in keys.specs)
        nbytes = keys.nbytes if name == VALUE else sum(wide_bytes)
        stream = Broadcast(self._peers, self._settings.strategy or "tree", nbytes)
        if self.rank == 0:
            for piece in self._export(keys, name):
                stream.write(piece)
        else:
            super()._restore(keys, name, stream.read_into)

    def _agree(self, *terms: Terms, count: int = 0) -> Answers:
        return self._roll_call.take([Terms(("the call", self._action)), *terms], count)

    @contextmanager
    def _together(self, purpose: str) -> Iterator[None]:
        """A block that all workers must finish, unless they disagree at its start."""
        self._check_in_step()
        self._peers.purpose = purpose
        try:
            yield
        except Disagreement:
            raise
        except BaseException as error:
            self._fail(error, None)
            raise

    def _check_in_step(self) -> None:
        if (failure := self._failure) is not None:
            kind = PeerLostError if isinstance(failure, PeerLostError) else StoreClosedError
            raise kind(
                f"this store has failed ({type(failure).__name__}: {failure}), and the workers "
                "are out of step; restart them all and load a checkpoint"
            ) from failure

    def _fail(self, error: BaseException, call: object) -> None:
        if self._peers.others and self._failure is None:
            self._failure = error
            memory = call, vars(self).copy()  # all that a message can point into
            self._peers.abandon(self._interruption or error, memory)
            for nccl in self._gpus.nccls.values():
                nccl.abort()

    def _interrupt(self, reason: BaseException) -> None:
        super()._interrupt(reason)
        self._interruption = reason
        self._peers.interrupt()

    def _shut_down(self, leaving: bool) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            if self._interruption is not None and self._peers.others:
                self._fail(self._interruption, None)
            elif self._failure is None:
                self._say_goodbye()
        finally:
            super()._shut_down(leaving)

    def _say_goodbye(self) -> None:
        """Connections that closed at once could take this worker's last bytes with them."""
        if self._peers.has_ended():
            return
        self._peers.purpose = "close"
        try:
            self._roll_call.say_goodbye()
        except BaseException as error:
            self._fail(StoreClosedError("it closed its store"), None)
            if not isinstance(error, PeerLostError | WaitTimeoutError):  # which lose it nothing
                raise
        else:
            self._peers.close()


def named_keys(keys: Sequence[object]) -> str:
    return f"key {keys[0]!r}" if len(keys) == 1 else f"keys {reprlib.repr(list(keys))}"
