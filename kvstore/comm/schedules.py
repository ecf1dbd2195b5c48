"""Who sends what to whom, step by step. It is plain data, for any means of moving bytes.

Every rank has one buffer, cut into `chunks`. A step's transfers may run at once: no chunk is both
sent from and received into. A rank that adds sums its own chunk and all that the step brings it,
in rank order. After a reduce, the buffers of ranks other than the root hold partial sums.
"""

from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

Operation: TypeAlias = Literal["reduce", "broadcast", "all_reduce"]

STRATEGIES = ("centralized", "tree", "ring")
DEFAULT_STRATEGY = "centralized"  # docs/collectives.md has the measurements


class Transfer(NamedTuple):
    source: int
    target: int
    chunk: int
    adds: bool  # otherwise it replaces the target's chunk


Step: TypeAlias = tuple[Transfer, ...]


class Schedule(NamedTuple):
    chunks: int
    steps: tuple[Step, ...]

    def extent(self, chunk: int, size: int) -> range:
        """A chunk's elements, in a buffer of `size`. It may be empty."""
        each = -(-size // self.chunks)
        if each > 32:
            each += -each % 32  # so that chunks start on a cache line
        return range(min(chunk * each, size), min((chunk + 1) * each, size))


@lru_cache(maxsize=1024)
def schedule(
    operation: Operation, strategy: str, ranks: int, root: int = 0, arity: int = 2
) -> Schedule:
    """The steps of one collective. Only a tree has an `arity`."""
    if strategy == "ring":
        if operation == "all_reduce":
            return Schedule(ranks, _ring_all_reduce(ranks))
        return Schedule(ranks, _chain(ranks, root, adds=operation == "reduce"))
    down = _tree(ranks, root, ranks if strategy == "centralized" else arity)
    up = tuple(
        tuple(Transfer(child, parent, 0, True) for parent, child, _, _ in step)
        for step in reversed(down)
    )
    return Schedule(1, {"reduce": up, "broadcast": down, "all_reduce": up + down}[operation])


def _tree(ranks: int, root: int, arity: int) -> tuple[Step, ...]:
    """A broadcast, one level at a step. Nodes are numbered from the root, as in a heap."""
    steps = []
    level = range(1, min(ranks, 1 + arity))
    while level:
        pairs = [(((node - 1) // arity + root) % ranks, (node + root) % ranks) for node in level]
        steps.append(tuple(Transfer(parent, child, 0, False) for parent, child in pairs))
        level = range(level.stop, min(ranks, level.stop * arity + 1))
    return tuple(steps)


def _chain(ranks: int, root: int, adds: bool) -> tuple[Step, ...]:
    """Chunks follow one another round the ring: to the root if they add, or else from it."""
    first = root + 1 if adds else root
    return tuple(
        tuple(
            Transfer((first + hop) % ranks, (first + hop + 1) % ranks, step - hop, adds)
            for hop in range(ranks - 1)
            if 0 <= step - hop < ranks
        )
        for step in range(2 * ranks - 2)
    )


def _ring_all_reduce(ranks: int) -> tuple[Step, ...]:
    """Each chunk goes round once to be summed, and once more to be copied."""
    return tuple(
        tuple(
            Transfer(rank, (rank + 1) % ranks, (rank - step) % ranks, step < ranks - 1)
            for rank in range(ranks)
        )
        for step in range(2 * ranks - 2)
    )
