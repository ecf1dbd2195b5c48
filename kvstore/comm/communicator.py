"""What a communicator is: collectives over flat runs of memory, one on each of its ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvstore.arrays.dtypes import DType
from kvstore.comm.schedules import Operation
from kvstore.kernels.sweep import Sweep


class Rank(Protocol):
    """A queue of work on one device: see `CudaBackend`. Several ranks may share a device."""

    device: int

    def run(self, sweep: Sweep) -> None: ...

    def scratch(self, name: str, nbytes: int, pinned: bool = False) -> int: ...

    def mark(self) -> Any: ...

    def wait_for(self, event: Any) -> None: ...


class Span(NamedTuple):
    """The arguments of one collective. Addresses are by rank, and may be 0 where unused."""

    dtype: DType
    size: int
    root: int
    sources: tuple[int, ...]
    targets: tuple[int, ...]


class Communicator(Protocol):
    # If not, each span is in its ranks' scratch, and its sources are its targets.
    takes_any_memory: bool

    def run(self, operation: Operation, spans: Sequence[Span]) -> None:
        """Queue a collective for each span. No span may depend on another."""
