"""`cupy.ndarray`, and the one mechanism by which NumPy's functions become stream work."""

import operator
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from kvstore.testing.fake_cupy.machine import Machine, active
from kvstore.testing.fake_cupy.memory import POISON, Address, HostArray, Span
from kvstore.testing.fake_cupy.ordering import GpuMisuse, Queue, join
from kvstore.testing.fake_cupy.streams import Device, Stream

# NumPy functions and methods, by how they differ from "read the arguments, return new arrays".
_VIEWS = {
    *("reshape", "ravel", "transpose", "squeeze", "swapaxes", "moveaxis", "expand_dims", "view"),
    *("split", "array_split", "broadcast_to", "atleast_1d", "atleast_2d", "diagonal", "flip"),
    *("shape", "ndim", "size", "result_type", "can_cast", "may_share_memory", "shares_memory"),
}
_WRITES_FIRST_ARGUMENT = {"setitem", "copyto", "fill", "at", "put", "putmask", "fill_diagonal"}
# The values decide the result's shape, so CuPy too has to wait for them.
_SYNCHRONOUS = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract"}
_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "clip", "cumsum", "dot", "fill", "flatten"),
    *("max", "mean", "min", "nonzero", "prod", "repeat", "round", "std", "sum", "take", "var"),
    *("reshape", "ravel", "transpose", "squeeze", "swapaxes", "view", "diagonal", "argpartition"),
}
_LAYOUT = {"shape", "dtype", "size", "nbytes", "ndim", "strides", "itemsize"}


class PerformanceWarning(RuntimeWarning):
    pass


class Memory:
    """Owns a block. Pending work does not hold it, so dropping the last array frees the block."""

    def __init__(self, machine: Machine, nbytes: int) -> None:
        self.machine, self.device = machine, machine.thread.device
        self._queue = machine.current_queue()
        self.allocation = machine.allocate(nbytes, self.device, self._queue)

    def __del__(self) -> None:
        machine, allocation, queue = self.machine, self.allocation, self._queue
        machine.release("a free", lambda: machine.free(allocation, queue))


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, shape: Any, dtype: Any = float, *, order: Any = "C") -> None:
        layout = np.broadcast_to(np.empty((), dtype), shape)
        if layout.dtype.kind in "OSUMm":
            raise ValueError(f"Unsupported dtype {layout.dtype}")
        machine = active()
        with machine.call("an allocation"):
            memory = Memory(machine, layout.nbytes)
        self._bind(
            memory, np.ndarray(layout.shape, layout.dtype, memory.allocation.data, order=order)
        )

    def _bind(self, memory: Memory, host: HostArray) -> "ndarray":
        self._memory, self._host = memory, host
        memory.allocation.dtypes.add(host.dtype)
        return self

    def _view(self, host: HostArray) -> "ndarray":
        return ndarray.__new__(ndarray)._bind(self._memory, host)

    def _spans(self) -> list[Span]:
        return self._memory.allocation.spans(self._host)

    def __getattr__(self, name: str) -> Any:
        if name in _LAYOUT:
            return getattr(self._host, name)
        if name in _METHODS:
            method = getattr(np.ndarray, name)
            return lambda *args, **kwargs: apply(method, self, *args, **kwargs)
        raise AttributeError(f"the fake cupy.ndarray has no attribute {name!r}")

    @property
    def flags(self) -> "Flags":
        return Flags(self._host)

    @property
    def device(self) -> Device:
        return Device(self._memory.device)

    @property
    def data(self) -> SimpleNamespace:
        address = Address(self._host.ctypes.data if self._host.size else 0)
        address.dtype, address.contiguous = self._host.dtype, self._host.flags.c_contiguous
        return SimpleNamespace(ptr=address, device_id=self._memory.device, mem=self._memory)

    @property
    def T(self) -> "ndarray":
        return self._view(self._host.T)

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
        in_order = order in "KA" or self.flags[f"{order}_CONTIGUOUS"]
        if not copy and in_order and self.dtype == dtype:
            return self
        return apply(np.ndarray.astype, self, dtype, order)

    def copy(self, order: str = "C") -> Any:
        """A copy on the current device."""
        if self.device == Device():
            return apply(np.ndarray.copy, self, order)
        with self.device:
            source = self.astype(self.dtype, "C", copy=False)
        target = ndarray(self.shape, self.dtype)
        copy_between(target, source, active().current_queue())
        return target.astype(self.dtype, order, copy=False)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        with self.device:
            return self.copy()

    def get(
        self,
        stream: Stream | None = None,
        order: Any = "C",
        out: HostArray | None = None,
        blocking: bool = True,
    ) -> HostArray:
        if out is None:
            out = np.empty_like(self._host, order=order)
            out.ravel("K").view(np.uint8).fill(POISON)
        self._require_match(out)
        if not out.flags.forc:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        machine = self._memory.machine
        with machine.call("a copy"):
            queue = self._transfer_queue(stream)
            copy_between(out, self, queue)
            if blocking:
                machine.synchronize(queue)
        return out

    def set(self, arr: HostArray, stream: Stream | None = None) -> None:
        self._require_match(arr)
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        with self._memory.machine.call("a copy"):
            copy_between(self, arr, self._transfer_queue(stream))

    def _require_match(self, host: object) -> None:
        if not isinstance(host, np.ndarray):
            raise TypeError(f"expected a numpy.ndarray, got {type(host)}")
        if host.dtype != self.dtype:
            raise TypeError(f"{host.dtype} on the host does not match {self.dtype} on the device")
        if host.shape != self.shape:
            raise ValueError(
                f"Shape mismatch: {host.shape} on the host, {self.shape} on the device"
            )

    def _transfer_queue(self, stream: Stream | None) -> Queue:
        # CuPy picks the current stream before it switches to the array's device.
        machine = self._memory.machine
        stream = stream or machine.thread.streams.get(machine.thread.device, [Stream.null])[-1]
        return machine.queue(stream.ptr, self._memory.device)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if all(p is None or p is ... or isinstance(p, int | np.integer | slice) for p in parts):
            # With an ellipsis, NumPy gives a 0-d view rather than a scalar.
            view = self._host[parts if ... in parts else (*parts, ...)]
            if not any(isinstance(part, bool) for part in parts):
                return self._view(view)
        return apply(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, ndarray | np.ndarray | list | bool) for part in parts):
            apply(operator.setitem, self, key, value)
        else:
            apply(operator.setitem, self[key], ..., value)

    def __len__(self) -> int:
        return len(self._host)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.get(), spec)

    def __repr__(self) -> str:
        return f"<fake cupy.ndarray {self.shape} {self.dtype} on GPU {self._memory.device}>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> HostArray:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return apply(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, *args, **kwargs)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self._memory.device  # kDLCUDA

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> "ndarray":
        """Makes `stream` wait for the current one. The "capsule" suits only the fake CuPy."""
        machine, device = self._memory.machine, self._memory.device
        with machine.call("an event wait"):
            if stream != -1:
                consumer = machine.queue(stream or 0, device)
                producer = machine.position(machine.current_queue(device))
                consumer.tail = join(consumer.tail, producer)
        return self._view(self._host)


class Flags:
    """CuPy's flags are fewer than NumPy's: there is no `writeable`."""

    def __init__(self, host: HostArray) -> None:
        self.c_contiguous, self.f_contiguous = host.flags.c_contiguous, host.flags.f_contiguous
        self.forc = host.flags.forc

    def __getitem__(self, name: str) -> bool:
        return {"C_CONTIGUOUS": self.c_contiguous, "F_CONTIGUOUS": self.f_contiguous}[name]


def copy_between(target: ndarray | HostArray, source: ndarray | HostArray, queue: Queue) -> None:
    """One asynchronous copy. Pageable input is staged at once; pinned input is read later."""
    machine = next(end._memory.machine for end in (target, source) if isinstance(end, ndarray))

    def locate(end: ndarray | HostArray) -> tuple[HostArray, list[Span]]:
        if isinstance(end, ndarray):
            return end._host, end._spans()
        pinned = machine.memory.find(end.ctypes.data)
        if pinned is None or not end.flags.forc or end.size == 0:
            return end, []
        # A view of the fake's own, so that the copy does not keep the caller's array alive.
        span = machine.memory.span(end.ctypes.data, end.nbytes, "a copy")
        return np.ndarray(end.shape, end.dtype, span.data, strides=end.strides), [span]

    with machine.call("a copy"):
        (into, writes), (values, reads) = locate(target), locate(source)
        staged = values if reads else values.copy()
        machine.counters.copies += 1
        machine.submit(queue, "a copy", lambda: np.copyto(into, staged), reads, writes)


def _map(convert: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _map(convert, branch) for name, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [_map(convert, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return convert(tree)


def _leaves(tree: Any, kind: Any = object) -> list[Any]:
    leaves: list[Any] = []
    _map(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _unwrap(leaf: Any) -> Any:
    if isinstance(leaf, ndarray):
        return leaf._host
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what NumPy's `function` does, as a view or as a kernel on the current stream."""
    name = function.__name__
    inputs = _leaves((args, kwargs), ndarray)
    indexing = name in ("getitem", "setitem")
    if not indexing and any(host.ndim for host in _leaves((args, kwargs), np.ndarray)):
        raise TypeError(f"Unsupported type {np.ndarray} in {name}: move it to the GPU first")
    if name in _VIEWS:
        result = function(*_map(_unwrap, args), **_map(_unwrap, kwargs))
        views = _leaves(result, np.ndarray)
        if all(inputs and np.may_share_memory(v, inputs[0]._host) for v in views if v.size):
            return _map(lambda v: inputs[0]._view(v) if isinstance(v, np.ndarray) else v, result)
    masked = indexing and any(key.dtype == bool for key in _leaves(args[1], ndarray))
    machine = active()
    with machine.call("a kernel"):
        _require_access(machine, inputs)
        synchronous = masked or name in _SYNCHRONOUS or (name == "where" and len(args) == 1)
        return _launch(machine, function, args, kwargs, synchronous)


def _require_access(machine: Machine, arrays: list[ndarray]) -> None:
    here = machine.thread.device
    for array in arrays:
        if array._memory.machine is not machine:
            raise GpuMisuse(f"{array!r} belongs to another fake_gpus block")
        if (there := array._memory.device) != here:
            message = (
                f"The device where the array resides ({there}) is different from "
                f"the current device ({here})."
            )
            if not machine.peer_access:
                raise ValueError(f"{message} Peer access is unavailable between these devices.")
            machine.peers.add((here, there))
            warnings.warn(f"{message} Peer access has been activated.", PerformanceWarning, 4)


def _launch(machine: Machine, function: Any, args: Any, kwargs: Any, synchronous: bool) -> Any:
    queue, name = machine.current_queue(), function.__name__
    if synchronous:
        machine.synchronize(queue)
    inputs = _leaves((args, kwargs), ndarray)
    targets = _leaves(kwargs.get("out"), ndarray)
    if name in _WRITES_FIRST_ARGUMENT:
        targets += _leaves(args[0], ndarray)
    elif isinstance(function, np.ufunc):
        targets += _leaves(args[function.nin :], ndarray)

    # The values may not exist yet, so a rehearsal on zeros finds the shapes and the errors.
    stand_ins = {
        id(array): array._host.copy("K") if synchronous else np.zeros_like(array._host)
        for array in inputs
    }
    given = {id(stand_ins[id(target)]): target for target in targets}
    trial_args, trial_kwargs = _map(lambda leaf: stand_ins.get(id(leaf), leaf), (args, kwargs))
    with np.errstate(all="ignore"):
        rehearsal = function(*trial_args, **trial_kwargs)

    def allocate(value: Any) -> Any:
        if value is None or id(value) in given:
            return given.get(id(value))
        value = np.asarray(value)
        return ndarray(value.shape, value.dtype, order="F" if value.flags.fnc else "C")

    result = _map(allocate, rehearsal)
    fresh = [
        None if id(v) in given else r
        for v, r in zip(_leaves(rehearsal), _leaves(result), strict=True)
    ]
    outputs = _map(_unwrap, fresh)
    host_args, host_kwargs = _map(_unwrap, (args, kwargs))
    created = None if inputs else rehearsal

    def compute() -> None:
        try:
            with np.errstate(all="ignore"):
                values = function(*host_args, **host_kwargs) if created is None else created
            for output, value in zip(outputs, _leaves(values), strict=True):
                if output is not None:
                    output[...] = np.reshape(value, output.shape)
        except Exception as error:
            raise GpuMisuse(f"{name} failed on {queue.name}: {error}") from error

    machine.counters.kernels += 1
    reads = [span for array in inputs for span in array._spans()]
    writes = [span for array in targets + _leaves(fresh, ndarray) for span in array._spans()]
    machine.submit(queue, name, compute, reads, writes)
    return result
