"""The devices of one `fake_gpus` block: their queues, their memory, and the host's waits."""

import gc
import itertools
import random
import threading
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from kvstore.errors import UnavailableError
from kvstore.testing.fake_cupy.memory import AddressSpace, Allocation, Span, poisoned
from kvstore.testing.fake_cupy.ordering import Clock, GpuMisuse, Queue, Stamp, Work, advance, join

_running: list["Machine"] = []
_stream_pointers = itertools.count(0x1000, 0x10)
_NOT_READY, _ILLEGAL_ADDRESS = 600, 700


def active() -> "Machine":
    if not _running:
        raise UnavailableError("the fake CuPy was used after its fake_gpus block ended")
    return _running[-1]


@dataclass
class Counters:
    kernels: int = 0
    copies: int = 0
    allocations: int = 0
    nccl_groups: int = 0
    nccl_calls: Counter[str] = field(default_factory=Counter)  # By name, once for each rank.
    syncs: Counter[str] = field(default_factory=Counter)  # By stream.
    devices: set[int] = field(default_factory=set)  # Made current, which gives each a context.
    # What raw kernels and `memcpyAsync` have moved, by sending and receiving GPU.
    peer_bytes: Counter[tuple[int, int]] = field(default_factory=Counter)


@dataclass
class Fault:
    call: str | None
    after: int
    error: Exception


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.outer_devices: list[int] = []
        self.streams: dict[int, list[Any]] = {}  # For each device, a stack.
        self.own_streams: dict[int, int] = {}  # The per-thread default stream of each device.
        self.group: Any = None
        self.collecting_garbage = False


class Machine:
    def __init__(self, devices: int, peer_access: bool, seed: int, hang_after: float) -> None:
        self.devices = devices
        self.peer_access = peer_access
        self.hang_after = hang_after
        self.random = random.Random(seed)
        self.lock = threading.Condition()
        self.thread = ThreadState()
        self.counters = Counters()
        self.misuses: list[GpuMisuse] = []
        self.memory = AddressSpace()
        self.ticks = itertools.count(1)
        self.peers: set[tuple[int, int]] = set()
        self.default_queues = [
            Queue(device, f"the default stream of GPU {device}", True) for device in range(devices)
        ]
        self.queues: dict[int, Queue] = {}
        self.events: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.crashed: set[int] = set()
        # What the host has waited for. Threads share it, since their own locks cannot be seen.
        self.host: Clock = {}
        # Finalizers can run in the middle of anything, so they only leave a note here.
        self.released: deque[Callable[[], None]] = deque()
        self.faults: list[Fault] = []
        self.stall_next_launch = False
        self.open_groups = 0
        self.cliques: dict[object, Any] = {}
        self.final_checks: list[Callable[[], None]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        _running.append(self)
        gc.callbacks.append(self._note_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note_collection)
            _running.remove(self)
            with suppress(GpuMisuse), self.call():
                self._finish()
            if self.misuses:
                raise self.misuses[0]

    def _note_collection(self, phase: str, info: object) -> None:
        self.thread.collecting_garbage = phase == "start"

    def _finish(self) -> None:
        if self.open_groups:
            raise GpuMisuse("an NCCL group was left open")
        for queue in [*self.default_queues, *self.queues.values()]:
            if not advance(queue.tail):
                raise GpuMisuse(f"{queue.name} would hang: an NCCL call on it never finishes")
        for check in self.final_checks:
            check()

    @contextmanager
    def call(self, not_in_group: str | None = None) -> Iterator[None]:
        """Surrounds each call into the fake. `not_in_group` names one that groups forbid."""
        with self.lock:
            try:
                while self.released:
                    self.released.popleft()()
                if not_in_group and self.thread.group:
                    raise GpuMisuse(f"{not_in_group} inside an open NCCL group")
                yield
            except GpuMisuse as misuse:
                if misuse not in self.misuses:
                    self.misuses.append(misuse)
                raise

    def release(self, what: str, action: Callable[[], None]) -> None:
        """Called by finalizers: `action` runs before the next call."""
        # The program does not choose when the cycle collector runs.
        if self.thread.group and not self.thread.collecting_garbage:
            self.misuses.append(GpuMisuse(f"{what} inside an open NCCL group"))
        self.released.append(action)

    def new_stream(self, blocking: bool, device: int) -> int:
        pointer = next(_stream_pointers)
        name = f"stream {len(self.queues) + 1} of GPU {device}"
        self.queues[pointer] = Queue(device, name, blocking)
        return pointer

    def queue(self, pointer: int, device: int | None = None) -> Queue:
        """The queue of a stream pointer. 0 and 1 mean the default stream of `device`.

        2 means the calling thread's own default stream there.
        """
        device = self.thread.device if device is None else device
        if pointer in (0, 1):
            return self.default_queues[device]
        if pointer == 2:
            if device not in self.thread.own_streams:
                self.thread.own_streams[device] = self.new_stream(True, device)
            pointer = self.thread.own_streams[device]
        if pointer not in self.queues:
            raise GpuMisuse(f"{pointer:#x} is not a stream of this fake_gpus block")
        return self.queues[pointer]

    def current_queue(self, device: int | None = None) -> Queue:
        stack = self.thread.streams.get(self.thread.device if device is None else device)
        return self.queue(stack[-1].ptr if stack else 0, device)

    def position(self, queue: Queue) -> Clock:
        """All that work issued to `queue` now would come after."""
        clock = join(queue.tail, self.host)
        default = self.default_queues[queue.device]
        if queue is default:
            for other in self.queues.values():
                if other.blocking and other.device == queue.device:
                    clock = join(clock, other.tail)
        elif queue.blocking:
            clock = join(clock, default.tail)
        return clock

    def enqueue(self, queue: Queue, label: str, run: Callable[[Work], Clock | None]) -> Work:
        after = self.position(queue)
        stamp = Stamp(queue, queue.finished + len(queue.pending) + 1, label)
        work = Work(stamp, after, next(self.ticks), run)
        queue.pending.append(work)
        queue.tail = after | {queue: stamp.number}
        if label != "free":
            queue.last_use = stamp
        return work

    def submit(
        self,
        queue: Queue,
        label: str,
        action: Callable[[], object],
        reads: Sequence[Span] = (),
        writes: Sequence[Span] = (),
    ) -> None:
        """Enqueue work whose memory is known now."""
        pinned = [span for span in (*reads, *writes) if span.allocation.device is None]
        checksums = [zlib.crc32(span.data.data) for span in pinned]

        def run(work: Work) -> None:
            for span in reads:
                span.touch(work, writes=False)
            for span in writes:
                span.touch(work, writes=True)
            # The host's writes cannot be seen, but their effect can.
            for span, checksum in zip(pinned, checksums, strict=True):
                by_device = span.allocation.written_at > work.issued_at
                if not by_device and zlib.crc32(span.data.data) != checksum:
                    raise GpuMisuse(f"the host changed pinned memory during {work.stamp}")
            for span in writes:
                span.allocation.written_at = next(self.ticks)
            action()

        self.enqueue(queue, label, run)

    def wait(self, queue: Queue, clock: Clock) -> None:
        """Block the host until `clock`, a position of `queue`, has run."""
        self.counters.syncs[queue.name] += 1
        if not self.lock.wait_for(lambda: advance(clock), self.hang_after):
            raise GpuMisuse(f"waiting for {queue.name} would hang: an NCCL call never finishes")
        self.host = join(self.host, clock)

    def synchronize(self, queue: Queue) -> None:
        self.wait(queue, self.position(queue))

    def status(self, queue: Queue, clock: Clock) -> int:
        """What CUDA answers when asked whether `clock`, a position of `queue`, has run."""
        if queue.device in self.crashed:
            return _ILLEGAL_ADDRESS
        return 0 if self._poll(queue, clock) else _NOT_READY

    def _poll(self, queue: Queue, clock: Clock) -> bool:
        """Whether `clock` has run. Work is never finished the first time that it is asked."""
        if join(self.host, clock) is self.host:
            return True
        asked_before, queue.polled = queue.polled is not None, clock
        if not (asked_before and advance(clock)):
            return False
        queue.polled = None
        self.wait(queue, clock)
        return True

    def allocate(self, nbytes: int, device: int | None, queue: Queue | None = None) -> Allocation:
        """A poisoned block, from the pool of `queue` or of pinned memory."""
        self.counters.allocations += 1
        earlier = queue.recycled if queue else None
        if earlier:
            earlier = earlier._replace(label=f"its last owner in the pool ({earlier.label})")
        block = Allocation(poisoned(max(nbytes, 1)), device, next(self.ticks), earlier)
        return self.memory.add(block)

    def free(self, allocation: Allocation, queue: Queue) -> None:
        """Return a block to the pool of `queue`, whose later work may then overwrite it."""

        def run(work: Work) -> None:
            Span(allocation, allocation.start, allocation.stop).touch(work, writes=True)
            self.memory.free(allocation)

        queue.recycled = queue.last_use
        self.enqueue(queue, "free", run)
