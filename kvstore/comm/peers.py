"""The other worker processes of a job, reached by an engine's send and receive.

Messages from one rank to another arrive in the order they were sent. Nothing blocks inside the
engine, so a wait can warn, time out, hear Ctrl-C and say whom it is missing.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays.dtypes import BY_NAME, HostArray
from kvstore.arrays.intake import address_of
from kvstore.errors import PeerLostError, StoreClosedError, WaitTimeoutError
from kvstore.kernels import cpu

Bytes: TypeAlias = NDArray[np.uint8]
Messages: TypeAlias = Sequence[tuple[int, Bytes]]  # each with the rank that it is to or from

WARN_SECONDS = 60.0

log = logging.getLogger("kvstore")


class Peers(ABC):
    """One thread at a time may use it, apart from `interrupt`."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self.others = [other for other in range(size) if other != rank]
        self.purpose = "create"  # what this worker is doing, for warnings and errors
        self._timeout = timeout
        self._is_interrupted = False
        self._scratch: dict[object, tuple[Bytes, int]] = {}

    @abstractmethod
    def start(self, sends: Messages, receives: Messages) -> Any:
        """Begin moving messages, none of them empty. One may be shorter than its buffer."""

    @abstractmethod
    def start_all_reduce(self, array: HostArray) -> Any:
        """Begin the engine's own sum over all ranks, in place."""

    @abstractmethod
    def close(self) -> None:
        """Release everything, once all ranks are known to need nothing more."""

    @abstractmethod
    def abandon(self, error: BaseException, memory: object) -> None:
        """Stop at once, and make the others' waits for this rank fail.

        `memory` owns whatever unfinished messages are read from or written to.
        """

    @abstractmethod
    def _finishes(self, started: Any, waited: float) -> bool:
        """Give what was started a moment, and say whether it has finished."""

    @abstractmethod
    def _missing(self, started: Any) -> Sequence[int]:
        """The ranks that it still waits for; none, if the engine does not say."""

    def has_ended(self) -> bool:
        """Whether the script has shut the engine down."""
        return False

    def wait(self, started: Any) -> None:
        if not self._finishes(started, 0.0):
            check = self.patience(lambda: self._missing(started))
            while not self._finishes(started, check()):
                pass

    def patience(self, missing: Callable[[], Sequence[int]] = tuple) -> Callable[[], float]:
        """For a loop that waits: a function that warns or gives up, and says how long it was."""
        start, warn_at = time.monotonic(), WARN_SECONDS

        def check() -> float:
            nonlocal warn_at
            waited = time.monotonic() - start
            if self._is_interrupted:
                raise StoreClosedError(f"the store was closed during {self.purpose}")
            if waited > self._timeout:
                raise WaitTimeoutError(
                    f"waited {self._timeout:g} s for {_named(missing())} in {self.purpose}"
                )
            if waited > warn_at:
                warn_at += WARN_SECONDS
                who = _named(missing())
                log.warning("still waiting for %s in %s after %d s", who, self.purpose, waited)
            return waited

        return check

    def interrupt(self) -> None:
        """From any thread: make every wait, now and later, fail."""
        self._is_interrupted = True

    def exchange(self, sends: Messages, receives: Messages) -> None:
        sends, receives = ([m for m in messages if len(m[1])] for messages in (sends, receives))
        self.wait(self.start(sends, receives))

    def gather(self, data: Bytes) -> list[Bytes]:
        """Every rank's bytes, of any length, by rank."""
        lengths = np.full((self.size, 1), len(data), np.int64)
        self.swap(list(lengths.view(np.uint8)))
        found = [np.empty(length, np.uint8) for (length,) in lengths.tolist()]
        found[self.rank] = data
        self.swap(found)
        return found

    def swap(self, by_rank: Sequence[Bytes]) -> None:
        """Send this rank's item to all the others, and fill in theirs."""
        own = by_rank[self.rank]
        self.exchange([(r, own) for r in self.others], [(r, by_rank[r]) for r in self.others])

    def scratch(self, name: object, nbytes: int) -> tuple[Bytes, int]:
        """A reused buffer and its address. It moves, and loses its contents, when it grows."""
        found = self._scratch.get(name)
        if found is None or len(found[0]) < nbytes:
            memory = cpu.zeros((nbytes,), BY_NAME["uint8"])
            found = self._scratch[name] = memory, address_of(memory)
        return found[0][:nbytes], found[1]

    def _lost(self, rank: int | None, why: object) -> PeerLostError:
        who = "another worker" if rank is None else f"rank {rank}"
        return PeerLostError(f"lost {who} during {self.purpose}: {why}")


class Nobody(Peers):
    """The peers of a lone worker."""

    def __init__(self, timeout: float) -> None:
        super().__init__(0, 1, timeout)

    def start(self, sends: Messages, receives: Messages) -> None:
        assert not sends and not receives

    def start_all_reduce(self, array: HostArray) -> None:
        """The array is its own sum."""

    def close(self) -> None:
        self._scratch.clear()

    def abandon(self, error: BaseException, memory: object) -> None:
        self.close()

    def _finishes(self, started: None, waited: float) -> bool:
        return True

    def _missing(self, started: None) -> Sequence[int]:
        return ()


def _named(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in sorted(set(ranks))) or "the other workers"
