"""Views of NumPy, CuPy, PyTorch and other DLPack arrays, made without copying.

A view is a NumPy array on the host and a CuPy array on a GPU.
"""

import contextlib
import ctypes
import sys
from typing import Any, TypeAlias

import numpy as np

from kvstore.arrays import cuda
from kvstore.arrays.dtypes import BFLOAT16, DType, HostArray
from kvstore.errors import ArgumentTypeError

Array: TypeAlias = Any

HOST = -1
_DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost
_DLPACK_GPU = (2, 13)  # kDLCUDA, kDLCUDAManaged
_WRITABLE_BUFFER = 0x200

_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def view(array: Array, subject: str) -> Array:
    """A view of `array`'s memory. `subject` says what the array is, for errors.

    CuPy's current stream is made to wait for the stream of a foreign GPU array.
    """
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ())
    if not hasattr(array, "__dlpack_device__"):
        raise ArgumentTypeError(
            f"{subject}: expected a NumPy, CuPy, PyTorch or DLPack array, "
            f"got {type(array).__name__}"
        )
    try:
        return _view_dlpack(array.detach() if hasattr(array, "detach") else array)
    except (BufferError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{subject}: cannot use this array: {error}") from error


def _view_dlpack(array: Array) -> Array:
    kind, device = array.__dlpack_device__()
    if kind in _DLPACK_GPU:
        cupy = cuda.cupy()
        with cupy.cuda.Device(device):
            return array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
    if kind not in _DLPACK_HOST:
        raise TypeError("it is neither on the host nor on a CUDA device")
    if not is_tensor(array):
        return np.from_dlpack(array)
    torch = sys.modules["torch"]
    if array.dtype is torch.bfloat16:  # NumPy's DLPack has no bfloat16
        return array.view(torch.int16).numpy().view(BFLOAT16)
    return array.numpy()


def device_of(array: Array) -> int:
    """The GPU that a view is on, or HOST."""
    return HOST if isinstance(array, np.ndarray) else int(array.device.id)


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


def address_of(array: Array) -> int:
    """Where a view's first element is."""
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def on_device(device: int) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current for a block."""
    return contextlib.nullcontext() if device == HOST else cuda.cupy().cuda.Device(device)


def empty(shape: tuple[int, ...], dtype: DType, device: int) -> Array:
    with on_device(device):
        return (np if device == HOST else cuda.cupy()).empty(shape, dtype)


def is_packed(array: Array) -> bool:
    """Whether kernels can walk a view as one run of elements."""
    return bool(array.flags.c_contiguous) and address_of(array) % array.dtype.itemsize == 0


def packed(array: Array) -> Array:
    """The view itself if it is packed, or else a packed copy on the same device."""
    if is_packed(array):
        return array
    with on_device(device_of(array)):
        return array.copy(order="C")


def to_host(array: Array) -> HostArray:
    if isinstance(array, np.ndarray):
        return array
    with on_device(device_of(array)):  # CuPy reads on the current device's stream
        host: HostArray = cuda.cupy().asnumpy(array)
    return host


def assign(target: Array, source: Array, rows: Any = Ellipsis) -> None:
    """`target[rows] = source`, cast as needed, and complete on return."""
    device = device_of(target)
    if device == HOST:
        target[rows] = to_host(source)
        return
    cupy = cuda.cupy()
    if (there := device_of(source)) not in (HOST, device):
        source = packed(source)  # or CuPy would make this copy itself, after the wait
        with on_device(there):
            cupy.cuda.get_current_stream().synchronize()
    with on_device(device):
        target[rows] = cupy.asarray(source)
        cupy.cuda.get_current_stream().synchronize()


def converted(array: Array, dtype: DType, device: int) -> Array:
    """The view itself if it has this dtype and device, or else a copy that has."""
    if array.dtype == dtype and device_of(array) == device:
        return array
    copy = empty(array.shape, dtype, device)
    assign(copy, array)
    return copy


def as_tensor(array: Array) -> Array:
    """A PyTorch tensor that shares a view's memory."""
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def memory_at(address: int, nbytes: int) -> memoryview:
    """Host memory as a buffer. The caller keeps its owner alive."""
    memory: memoryview = _memory_view(address, nbytes, _WRITABLE_BUFFER)
    return memory
