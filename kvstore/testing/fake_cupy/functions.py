"""The functions of `cupy` and `cupyx` that are more than NumPy's function of the same name."""

from typing import Any

import numpy as np

from kvstore.testing.fake_cupy.arrays import apply, copy_between, ndarray
from kvstore.testing.fake_cupy.machine import active
from kvstore.testing.fake_cupy.memory import HostArray
from kvstore.testing.fake_cupy.streams import Device, Stream, get_current_stream
from kvstore.testing.fake_cupy.tensor import ForeignTensor


def empty(shape: Any, dtype: Any = float, order: str = "C") -> ndarray:
    return ndarray(shape, dtype, order=order)


def empty_like(
    prototype: Any, dtype: Any = None, order: str = "K", subok: None = None, shape: Any = None
) -> ndarray:
    if order in "KA":
        order = "F" if prototype.flags.f_contiguous and not prototype.flags.c_contiguous else "C"
    shape = prototype.shape if shape is None else shape
    return empty(shape, prototype.dtype if dtype is None else dtype, order)


def zeros_like(
    a: Any, dtype: Any = None, order: str = "K", subok: None = None, shape: Any = None
) -> ndarray:
    zeros = empty_like(a, dtype, order, subok, shape)
    zeros.fill(0)
    return zeros


def array(
    obj: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: Any = "K",
    *,
    blocking: bool = False,
) -> ndarray:
    if isinstance(obj, ForeignTensor):
        obj = obj.through_cuda_array_interface()
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        obj = apply(np.stack, obj)
    if isinstance(obj, ndarray):
        if obj.device != Device():
            obj, copy = obj.copy(), False
        result: ndarray = obj.astype(obj.dtype if dtype is None else dtype, order, copy=bool(copy))
        return result
    host = np.asarray(obj, dtype, order)
    result = empty_like(host)
    result.set(host)
    machine = active()
    with machine.call():
        # Unlike `set`, this keeps a pinned source alive until it has been read.
        if machine.memory.find(host.ctypes.data):
            machine.submit(machine.current_queue(), "a copy", lambda: host)
    if blocking:
        get_current_stream().synchronize()
    return result


def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, blocking: bool = False
) -> ndarray:
    return array(a, dtype, copy, order or "K", blocking=blocking)


def ascontiguousarray(a: Any, dtype: Any = None) -> ndarray:
    if not isinstance(a, ndarray):
        raise TypeError(f"expected a cupy.ndarray, got {type(a)}")
    result: ndarray = a.astype(a.dtype if dtype is None else dtype, "C", copy=False)
    return result if result.ndim else result.reshape(1)


def asnumpy(
    a: Any,
    stream: Stream | None = None,
    order: Any = "C",
    out: HostArray | None = None,
    *,
    blocking: bool = True,
) -> HostArray:
    if isinstance(a, ndarray):
        return a.get(stream, order, out, blocking)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def copyto(dst: ndarray, src: Any, casting: str = "same_kind", where: Any = None) -> None:
    if not isinstance(dst, ndarray):
        raise TypeError(f"expected a cupy.ndarray, got {type(dst)}")
    if (
        where is None
        and isinstance(src, ndarray)
        and (dst.shape, dst.dtype) == (src.shape, src.dtype)
        and any(dst.flags[name] and src.flags[name] for name in ("C_CONTIGUOUS", "F_CONTIGUOUS"))
    ):
        copy_between(dst, src, active().current_queue())
    else:
        apply(np.copyto, dst, src, casting=casting, where=True if where is None else where)


def from_dlpack(array: Any, *, device: Any = None, copy: bool | None = None) -> ndarray:
    """A view. The current stream of its device waits for the producer's: once, now."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{type(array)} does not support DLPack")
    kind, device_id = array.__dlpack_device__()
    if kind != 2:
        raise BufferError("the fake CuPy imports only arrays that are on a GPU")
    view: ndarray = array.__dlpack__(stream=get_current_stream(device_id).ptr or 1)
    with view.device:
        return view.copy() if copy else view


def get_array_module(*args: Any) -> Any:
    return __import__("cupy") if any(isinstance(arg, ndarray) for arg in args) else np


class Memory:
    """A block straight from `cudaMalloc`. It has no earlier owner, and belongs to no stream."""

    def __init__(self, size: int) -> None:
        self._machine = machine = active()
        with machine.call("an allocation"):
            self._allocation = machine.allocate(size, machine.thread.device)
        self._allocation.dtypes.add(np.dtype(np.uint8))
        self.ptr, self.size, self.device_id = self._allocation.start, size, machine.thread.device

    def __del__(self) -> None:
        machine, allocation = self._machine, self._allocation
        machine.release("a free", lambda: machine.memory.free(allocation))


class _PinnedMemory:
    """The base of a pinned NumPy array, which frees the block when its last view goes."""

    def __init__(self, nbytes: int) -> None:
        self._machine = active()
        self._allocation = self._machine.allocate(nbytes, None)
        self.__array_interface__ = self._allocation.data.__array_interface__

    def __del__(self) -> None:
        machine, allocation = self._machine, self._allocation
        machine.release("a free", lambda: machine.memory.free(allocation))


def empty_pinned(shape: Any, dtype: Any = float, order: Any = "C") -> HostArray:
    layout = np.broadcast_to(np.empty((), dtype), shape)
    with active().call("an allocation"):
        data = np.asarray(_PinnedMemory(layout.nbytes))
    return np.ndarray(layout.shape, layout.dtype, data, order=order)


def zeros_pinned(shape: Any, dtype: Any = float, order: Any = "C") -> HostArray:
    zeros = empty_pinned(shape, dtype, order)
    zeros.fill(0)
    return zeros
