"""`cupy.cuda.runtime`."""

from operator import index

import numpy as np

from kvstore.testing.fake_cupy.machine import Machine, active
from kvstore.testing.fake_cupy.memory import Allocation, bytes_at, require_pointers
from kvstore.testing.fake_cupy.ordering import GpuMisuse

memcpyHostToHost = 0
memcpyHostToDevice = 1
memcpyDeviceToHost = 2
memcpyDeviceToDevice = 3
memcpyDefault = 4
streamPerThread = 2

_ERRORS = {
    1: "cudaErrorInvalidValue: invalid argument",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
    217: "cudaErrorPeerAccessUnsupported: peer access is not supported between these two devices",
    400: "cudaErrorInvalidResourceHandle: invalid resource handle",
    600: "cudaErrorNotReady: device not ready",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    704: "cudaErrorPeerAccessAlreadyEnabled: peer access is already enabled",
    712: "cudaErrorHostMemoryAlreadyRegistered: "
    "part or all of the requested memory range is already mapped",
    713: "cudaErrorHostMemoryNotRegistered: "
    "pointer does not correspond to a registered memory region",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(_ERRORS.get(status, f"CUDA error {status}"))
        self.status = status


def _known(device: int) -> int:
    if not 0 <= index(device) < active().devices:
        raise CUDARuntimeError(101)
    return index(device)


def getDeviceCount() -> int:
    return active().devices


def getDeviceProperties(device: int) -> dict[str, object]:
    _known(device)
    return {"name": b"Fake GPU", "totalGlobalMem": 16 << 30}


def driverGetVersion() -> int:
    return 12080


def runtimeGetVersion() -> int:
    return 12080


def getDevice() -> int:
    return active().thread.device


def setDevice(device: int) -> None:
    active().thread.device = _known(device)
    active().counters.devices.add(getDevice())


def deviceSynchronize() -> None:
    machine = active()
    with machine.call("a sync"):
        for queue in [*machine.default_queues, *machine.queues.values()]:
            if queue.device == machine.thread.device:
                machine.synchronize(queue)


def streamQuery(stream: int) -> int:
    """A status, not an error: 0 if the stream is idle."""
    require_pointers(stream)
    machine = active()
    with machine.call("a sync"):
        queue = machine.queue(stream)
        return machine.status(queue, machine.position(queue))


def eventQuery(event: int) -> int:
    require_pointers(event)
    machine = active()
    with machine.call("a sync"):
        return machine.status(*machine.events[event].recorded())


def deviceCanAccessPeer(device: int, peerDevice: int) -> int:
    return int(_known(device) != _known(peerDevice) and active().peer_access)


def deviceEnablePeerAccess(peerDevice: int) -> None:
    pair = getDevice(), _known(peerDevice)
    if not deviceCanAccessPeer(*pair):
        raise CUDARuntimeError(101 if pair[0] == pair[1] else 217)
    if pair in active().peers:
        raise CUDARuntimeError(704)
    active().peers.add(pair)


def _device_of(machine: Machine, address: int) -> int | None:
    allocation = machine.memory.find(address)
    return allocation.device if allocation else None


def memcpyAsync(dst: int, src: int, size: int, kind: int, stream: int) -> None:
    """As in CUDA, a pageable source is read at once, and a pageable target blocks the host."""
    require_pointers(dst, src, stream)
    size = index(size)
    machine = active()
    with machine.call("a copy"):
        queue = machine.queue(stream)
        if size == 0:
            return
        sender, receiver = _device_of(machine, src), _device_of(machine, dst)
        from_device, to_device = sender is not None, receiver is not None
        if kind not in (memcpyDefault, 2 * from_device + to_device):
            raise GpuMisuse(f"memcpyAsync of kind {kind} was given other (or freed) memory")
        reads, writes = (
            [machine.memory.span(end, size, "memcpyAsync")]
            if end == 0 or machine.memory.find(end)
            else []
            for end in (src, dst)
        )
        source = reads[0].data if reads else bytes_at(src, size).copy()
        target = writes[0].data if writes else bytes_at(dst, size)
        machine.counters.copies += 1
        if sender is not None and receiver is not None and sender != receiver:
            machine.counters.peer_bytes[sender, receiver] += size
        machine.submit(queue, "memcpyAsync", lambda: np.copyto(target, source), reads, writes)
        if not writes:
            machine.synchronize(queue)


def memcpyPeerAsync(
    dst: int, dstDevice: int, src: int, srcDevice: int, size: int, stream: int
) -> None:
    machine = active()
    with machine.call("a copy"):
        for address, device in (dst, dstDevice), (src, srcDevice):
            if size and _device_of(machine, index(address)) != _known(device):
                raise GpuMisuse(f"memcpyPeerAsync: {address:#x} is not live on GPU {device}")
        memcpyAsync(dst, src, size, memcpyDeviceToDevice, stream)


def memsetAsync(ptr: int, value: int, size: int, stream: int) -> None:
    require_pointers(ptr, stream)
    value, size = index(value), index(size)
    machine = active()
    with machine.call("a memset"):
        queue = machine.queue(stream)
        if size:
            span = machine.memory.span(ptr, size, "memsetAsync")
            if span.allocation.device not in (None, queue.device):
                raise GpuMisuse(f"memsetAsync on {queue.name} was given another GPU's memory")
            machine.counters.kernels += 1
            machine.submit(queue, "memsetAsync", lambda: span.data.fill(value & 0xFF), (), [span])


def hostRegister(ptr: int, size: int, flags: int) -> None:
    require_pointers(ptr)
    size = index(size)
    machine = active()
    with machine.call("an allocation"):
        if ptr == 0 or size <= 0:
            raise CUDARuntimeError(1)
        if machine.memory.find(ptr) or machine.memory.find(ptr + size - 1):
            raise CUDARuntimeError(712)
        machine.counters.allocations += 1
        machine.memory.add(Allocation(bytes_at(ptr, size), None, next(machine.ticks)))


def hostUnregister(ptr: int) -> None:
    require_pointers(ptr)
    machine = active()
    with machine.call("a free"):
        allocation = machine.memory.find(ptr)
        if allocation is None or allocation.start != ptr or allocation.device is not None:
            raise CUDARuntimeError(713)
        machine.memory.remove(allocation)
