"""Decides when each call starts: at once if nothing else is going on, else by key and priority.

One thread at a time *drives* the store. A blocking call on an idle store is driven by its own
thread. Anything else goes to the inbox, and the thread that drives takes it from there.
"""

import heapq
import itertools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kvstore.arrays.group import Group, joined, outs_clash
from kvstore.arrays.keys import Directory, Key
from kvstore.errors import UnsupportedError, WaitTimeoutError
from kvstore.stores.calls import Call

_FUSE_BYTES = 4 << 20  # calls are fused until their group is this large


class Handle:
    """A call that runs in the background. Leave its arrays alone until `wait` returns."""

    def __init__(self, call: Call | None, failures: "dict[Handle, None]") -> None:
        self._call = call
        self._failures = failures
        self._error: BaseException | None = None
        self._result: object = None
        self._is_done = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._keys: set[Key] = set()
        self._blockers = 0  # earlier, unfinished calls on its keys
        self._followers: list[Handle] = []
        self._order = 0

    def done(self) -> bool:
        return self._is_done

    def wait(self, timeout: float | None = None) -> object:
        """Wait for the call, and return what its blocking form returns, or raise its error."""
        if not self._is_done:
            if self._call is None:
                raise UnsupportedError("a call made inside group() runs only when the block ends")
            if not self._unfinished.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
                raise WaitTimeoutError(f"the call is still running after {timeout} s")
            self._unfinished.release()
        if self._error is not None:
            for handle in list(self._failures):  # one error can end many calls
                if handle._error is self._error:
                    self._failures.pop(handle, None)
            raise self._error
        return self._result

    def _finish(self, error: BaseException | None) -> None:
        self._error, self._is_done, self._call = error, True, None
        self._unfinished.release()


@dataclass
class Engine:
    """A store's side of the bargain."""

    start: Callable[[Call], bool]  # begins a call; True if that finished it
    advance: Callable[[], Sequence[Call]]  # blocks until calls finish, or until `wake`
    wake: Callable[[], None]  # from any thread
    fuses: bool = True  # whether small calls may be run as one
    keeps_order: bool = False  # whether calls must start in the order they were made


class _Background:
    """A thread for calls. Python would wait for an executor's at exit, even after a crash."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._first = threading.Lock()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False  # a store that closes at exit may still need the thread

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._first.acquire(blocking=False):
            threading.Thread(None, self._work, "kvstore-calls", [self._jobs], daemon=True).start()

    @staticmethod
    def _work(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
        for job in iter(jobs.get, None):
            with suppress(BaseException):  # the handles have it
                job()
            del job  # an idle thread must not keep its store alive


class Dispatcher:
    def __init__(self, engine: Engine, directory: Directory) -> None:
        self.failures: dict[Handle, None] = {}  # failed calls that nobody has waited for
        self._engine = engine
        self._directory = directory
        self._driver = threading.Lock()
        self._driving_thread: int | None = None
        self._background = _Background()
        self._is_scheduled = False
        self._inbox: deque[Handle] = deque()
        self._order = itertools.count()
        # Only the driving thread touches these.
        self._latest: dict[Key, Handle] = {}
        self._ready: list[tuple[float, int, Handle]] = []
        self._running: dict[Call, list[Handle]] = {}

    def run(self, call: Call) -> None:
        """Carry out a call, after any earlier ones on its keys."""
        if not self._driver.acquire(blocking=False):
            self._refuse_reentry()
            self.submit(call).wait()
            return
        try:
            self._driving_thread = threading.get_ident()
            if self._inbox or self._latest:
                handle = Handle(call, self.failures)
                self._inbox.append(handle)
                self._drive(handle)
                handle.wait()
            elif self._engine.start(call) or self._advance_alone(call):
                if call.error is not None:
                    raise call.error
                call.deliver()
        finally:
            self._driving_thread = None
            self._driver.release()

    def submit(self, call: Call, result: object = None) -> Handle:
        handle = Handle(call, self.failures)
        handle._result = result
        self._inbox.append(handle)
        self._engine.wake()
        if not self._is_scheduled:
            self._is_scheduled = True
            self._background.submit(self._drain)
        return handle

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A block that has the store to itself, entered once all earlier calls have finished."""
        self._refuse_reentry()
        with self._driver:
            try:
                self._driving_thread = threading.get_ident()
                self._drive(None)
                yield
            finally:
                self._driving_thread = None

    @property
    def is_driven_here(self) -> bool:
        return self._driving_thread == threading.get_ident()

    def close(self) -> None:
        self._background.stop()

    def _refuse_reentry(self) -> None:
        if self.is_driven_here:
            raise UnsupportedError(
                "an updater or signal handler cannot call the store that runs it"
            )

    def _advance_alone(self, call: Call) -> bool:
        """Drive a started call. False if others came meanwhile, and it was finished among them."""
        while not self._engine.advance():
            if self._inbox:
                handle = Handle(call, self.failures)
                self._track(handle)
                self._running[call] = [handle]
                self._drive(handle)
                handle.wait()
                return False
        return True

    def _drain(self) -> None:
        with self._driver:
            self._is_scheduled = False
            self._driving_thread = threading.get_ident()
            try:
                self._drive(None)
            finally:
                self._driving_thread = None

    def _drive(self, until: Handle | None) -> None:
        while until is None or not until._is_done:
            self._empty_inbox()
            if not self._ready and not self._running:
                return
            starting = None
            try:
                if self._ready:
                    starting, handles = self._next_call()
                    self._running[starting] = handles
                    finished: Sequence[Call] = [starting] if self._engine.start(starting) else []
                else:
                    finished = self._engine.advance()
            except BaseException as error:
                if starting is None:
                    self._fail_all(error)
                else:
                    starting.error = error
                    self._finish(starting)
                if not isinstance(error, Exception):
                    raise
            else:
                for call in finished:
                    self._finish(call)

    def _empty_inbox(self) -> None:
        while self._inbox:
            handle = self._inbox.popleft()
            self._track(handle)
            if not handle._blockers:
                self._make_ready(handle)

    def _fail_all(self, error: BaseException) -> None:
        """The store itself has failed, and so has every call made before anybody could know."""
        self._empty_inbox()
        while self._running or self._ready:
            if not self._running:
                call, handles = self._next_call()
                self._running[call] = handles
            call = next(iter(self._running))
            call.error = error
            self._finish(call)

    def _track(self, handle: Handle) -> None:
        assert handle._call is not None
        handle._order = next(self._order)
        handle._keys = {0} if self._engine.keeps_order else handle._call.keys()
        for earlier in {self._latest[key] for key in handle._keys if key in self._latest}:
            earlier._followers.append(handle)
            handle._blockers += 1
        self._latest.update(dict.fromkeys(handle._keys, handle))

    def _make_ready(self, handle: Handle) -> None:
        assert handle._call is not None
        heapq.heappush(self._ready, (-handle._call.priority, handle._order, handle))

    def _next_call(self) -> tuple[Call, list[Handle]]:
        """The most urgent ready call, fused with the small ones like it that come next."""
        handles = [heapq.heappop(self._ready)[-1]]
        first = handles[0]._call
        assert first is not None
        calls, kind, size = [first], _fusion_kind(first), _size(first)
        while self._engine.fuses and kind is not None and self._ready:
            call = self._ready[0][-1]._call
            assert call is not None
            size += _size(call)
            if size > _FUSE_BYTES or _fusion_kind(call) != kind:
                break
            handles.append(heapq.heappop(self._ready)[-1])
            calls.append(call)
        if len(calls) == 1:
            return first, handles
        fused = Call(first.priority)
        fused.learning_rate = first.learning_rate
        if first.pushes:
            fused.pushes = (joined(self._directory, [call.pushes[0] for call in calls]),)
        if first.pulls:
            fused.pulls = (joined(self._directory, [call.pulls[0] for call in calls]),)
            if outs_clash(fused.pushes, fused.pulls):
                for handle in handles[1:]:
                    self._make_ready(handle)
                return first, handles[:1]
        return fused, handles

    def _finish(self, call: Call) -> None:
        error = call.error
        if error is None:
            try:
                call.deliver()
            except Exception as failure:
                error = failure
        for handle in self._running.pop(call):
            for key in handle._keys:
                if self._latest[key] is handle:
                    del self._latest[key]
            for follower in handle._followers:
                follower._blockers -= 1
                if not follower._blockers:
                    self._make_ready(follower)
            handle._followers = []
            if error is not None:
                self.failures[handle] = None
            handle._finish(error)


def _fusion_kind(call: Call) -> object:
    """Equal for calls that can be joined; None for one that must run as it is."""
    if call.row_pushes or call.row_pulls or call.afterwards:
        return None
    if not call.is_round_trip and len(call.pushes) + len(call.pulls) != 1:
        return None
    return call.learning_rate, list(map(_places, call.pushes)), list(map(_places, call.pulls))


def _places(group: Group) -> object:
    return group.devices, [stream.ptr for stream in group.streams.values()]


def _size(call: Call) -> int:
    return sum(group.keys.nbytes for group in call.pushes or call.pulls)
