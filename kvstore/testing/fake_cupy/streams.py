"""`cupy.cuda.Device`, `Stream` and `Event`."""

import operator
from typing import Any, ClassVar, Self

from kvstore.testing.fake_cupy import runtime
from kvstore.testing.fake_cupy.machine import Machine, active
from kvstore.testing.fake_cupy.ordering import Clock, GpuMisuse, Queue, join


class Device:
    def __init__(self, device: Any = None) -> None:
        self.id = runtime.getDevice() if device is None else int(device)

    def __int__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"<CUDA Device {self.id}>"

    def __enter__(self) -> Self:
        outer = runtime.getDevice()
        self.use()
        active().thread.outer_devices.append(outer)
        return self

    def __exit__(self, *error: object) -> None:
        runtime.setDevice(active().thread.outer_devices.pop())

    def use(self) -> Self:
        runtime.setDevice(self.id)
        return self

    def synchronize(self) -> None:
        with self:
            runtime.deviceSynchronize()


class Event:
    def __init__(
        self, block: bool = False, disable_timing: bool = False, interprocess: bool = False
    ) -> None:
        self._machine = active()
        self._device = runtime.getDevice()
        self._record: tuple[Queue, Clock] | None = None
        self.ptr = id(self)
        self._machine.events[self.ptr] = self

    def record(self, stream: "Stream | None" = None) -> None:
        machine = active()
        with machine.call("an event record"):
            queue = machine.current_queue() if stream is None else machine.queue(stream.ptr)
            if queue.device != self._device or machine is not self._machine:
                raise runtime.CUDARuntimeError(400)
            queue.tail = machine.position(queue)
            self._record = queue, queue.tail

    def synchronize(self) -> None:
        with self._machine.call("a sync"):
            self._machine.wait(*self.recorded())

    @property
    def done(self) -> bool:
        return runtime.eventQuery(self.ptr) == 0

    def recorded(self) -> tuple[Queue, Clock]:
        if self._record is None:
            raise GpuMisuse("a wait on an event that was never recorded waits for nothing")
        return self._record


class Stream:
    """The null stream has no device: it means the default stream of whichever is current."""

    null: ClassVar["Stream"]
    ptds: ClassVar["Stream"]

    def __init__(
        self,
        null: bool = False,
        non_blocking: bool = False,
        ptds: bool = False,
        priority: int | None = None,
    ) -> None:
        self.ptr = runtime.streamPerThread if ptds and not null else 0
        self.device_id, self.is_non_blocking = -1, non_blocking
        self._owner = None if null or ptds else active()
        if self._owner:
            self.device_id = runtime.getDevice()
            with self._owner.call():
                self.ptr = self._owner.new_stream(not non_blocking, self.device_id)

    @property
    def _machine(self) -> Machine:
        return self._owner or active()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self) -> int:
        return self.ptr

    def __repr__(self) -> str:
        return f"<Stream {self.ptr} (device {self.device_id})>"

    def __enter__(self) -> Self:
        self._stack().append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack().pop()

    def use(self) -> Self:
        self._stack()[-1] = self
        return self

    def _stack(self) -> list["Stream"]:
        device = runtime.getDevice()
        if self.device_id not in (-1, device):
            raise RuntimeError(
                f"This stream was created on device {self.device_id}, but {device} is current"
            )
        return active().thread.streams.setdefault(device, [Stream.null])

    @property
    def done(self) -> bool:
        """As in CuPy, this is False for ever on a device that has crashed."""
        return runtime.streamQuery(self.ptr) == 0

    def synchronize(self) -> None:
        machine = self._machine
        with machine.call("a sync"):
            machine.synchronize(machine.queue(self.ptr))

    def record(self, event: Event | None = None) -> Event:
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        machine = active()
        with machine.call("an event wait"):
            queue = machine.queue(self.ptr)
            queue.tail = join(machine.position(queue), event.recorded()[1])


Stream.null = Stream(null=True)
Stream.ptds = Stream(ptds=True)


def get_current_stream(device_id: int = -1) -> Stream:
    thread = active().thread
    device = thread.device if device_id == -1 else operator.index(device_id)
    stream: Stream = thread.streams.get(device, [Stream.null])[-1]
    return stream
