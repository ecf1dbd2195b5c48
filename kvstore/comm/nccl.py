"""The communicator on NCCL."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from kvstore.arrays import cuda
from kvstore.arrays.dtypes import BY_NAME
from kvstore.comm.communicator import Span
from kvstore.comm.schedules import Operation
from kvstore.errors import DeviceError
from kvstore.kernels.cuda import CudaBackend

NcclCall: TypeAlias = tuple[Callable[..., None], tuple[int, ...]]

# Communicators that share GPUs deadlock unless all GPUs see their launches in one order.
_LAUNCH_LOCK = threading.Lock()


class Nccl:
    """This process's ranks of one NCCL communicator.

    `connect` returns a `cupy.cuda.nccl.NcclCommunicator` for each of `ranks`. By default, those
    are all the ranks that there are. It is called at first use, and again after an `abort`.
    """

    takes_any_memory = True

    def __init__(
        self, ranks: Sequence[CudaBackend], connect: Callable[[], list[Any]] | None = None
    ) -> None:
        self._nccl = nccl = cuda.nccl()
        self._ranks = ranks
        devices = [rank.device for rank in ranks]
        self._connect = connect or (lambda: nccl.NcclCommunicator.initAll(devices))
        self._handles: list[Any] = []
        self.has_failed_in_flight = False
        self._types = {t: getattr(nccl, f"NCCL_{name.upper()}") for name, t in BY_NAME.items()}

    @property
    def is_connected(self) -> bool:
        return bool(self._handles)

    @property
    def handles(self) -> list[Any]:
        if not self._handles:
            with _LAUNCH_LOCK, self._failures_named():
                self._handles = self._connect()
        return self._handles

    def run(self, operation: Operation, spans: Sequence[Span]) -> None:
        calls: list[NcclCall] = []
        add, byte = self._nccl.NCCL_SUM, self._nccl.NCCL_UINT8
        for at, (handle, rank) in enumerate(zip(self.handles, self._ranks, strict=True)):
            rank.is_busy, stream = True, rank.stream.ptr
            for dtype, size, root, sources, targets in spans:
                ends = sources[at], targets[at]
                if operation == "broadcast":
                    nbytes = size * dtype.itemsize
                    calls.append((handle.broadcast, (*ends, nbytes, byte, root, stream)))
                elif operation == "reduce":
                    calls.append(
                        (handle.reduce, (*ends, size, self._types[dtype], add, root, stream))
                    )
                else:
                    calls.append((handle.allReduce, (*ends, size, self._types[dtype], add, stream)))
        if calls:
            self.launch(calls)

    def launch(self, calls: Sequence[NcclCall]) -> None:
        """Make calls on `handles` as one group. Half a group would wait for ever."""
        nccl = self._nccl
        with _LAUNCH_LOCK, _interrupts_deferred(), self._failures_named():
            nccl.groupStart()
            try:
                for function, arguments in calls:
                    function(*arguments)
            except BaseException:
                with suppress(nccl.NcclError):  # it repeats the first error
                    nccl.groupEnd()
                raise
            nccl.groupEnd()

    def check(self) -> None:
        """Raise if work that was launched has failed."""
        try:
            with self._failures_named():
                for handle in self._handles:
                    handle.check_async_error()
        except NcclFailure:
            self.has_failed_in_flight = True
            raise

    def abort(self) -> None:
        """Stop whatever is running. Its results are undefined."""
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.abort()

    def close(self) -> None:
        """Release the communicator, once its streams are idle."""
        handles, self._handles = self._handles, []
        with _LAUNCH_LOCK:
            for handle in handles:
                handle.destroy()

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            devices = [rank.device for rank in self._ranks]
            raise NcclFailure(
                f"NCCL failed on GPUs {devices}: {error}. Set NCCL_DEBUG=WARN for its reasons"
            ) from error


class NcclFailure(DeviceError):
    """The communicator must be aborted before it is used again."""


def ranks_can_share_a_gpu() -> bool:
    """NCCL allows this from version 2.30.3, on request."""
    is_asked_for = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    return is_asked_for and cuda.nccl().get_version() >= 23003


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Handle a Ctrl-C when the block ends, not in the middle of it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
