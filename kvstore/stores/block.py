"""The calls made inside `with kv.group():`, held until the block ends."""

from dataclasses import dataclass, field
from typing import Any

from kvstore.arrays.keys import Directory
from kvstore.stores.calls import Call, Items, add_row_pulls, check_call, checked_priority, detached
from kvstore.stores.dispatch import Handle


@dataclass
class _Stage:
    """What becomes one call."""

    pushed_keys: list[Any] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    pulled_keys: list[Any] = field(default_factory=list)
    outs: list[Any] = field(default_factory=list)
    row_pulls: list[tuple[Items, list[Any]]] = field(default_factory=list)
    read: set[Any] = field(default_factory=set)


class Block:
    """Joins calls into one. A push of a key that the block has already pulled starts another."""

    def __init__(self, directory: Directory) -> None:
        self.handles: list[Handle] = []
        self._directory = directory
        self._stages = [_Stage()]
        self._priority = -float("inf")

    def add(self, pushed: Items | None, pulled: Items | None, priority: float) -> None:
        self._priority = max(self._priority, checked_priority(priority))
        if pushed is not None:
            keys, values = detached(pushed)
            if not self._stages[-1].read.isdisjoint(keys):
                self._stages.append(_Stage())
            self._stages[-1].pushed_keys += keys
            self._stages[-1].values += values
        if pulled is not None:
            keys, outs = detached(pulled)
            self._stages[-1].read.update(keys)
            self._stages[-1].pulled_keys += keys
            self._stages[-1].outs += outs

    def add_row_pulls(self, pulled: Items, wanted: list[Any], priority: float) -> None:
        self._priority = max(self._priority, checked_priority(priority))
        self._stages[-1].read.update(pulled[0])
        self._stages[-1].row_pulls.append((detached(pulled), wanted))

    def calls(self) -> list[Call]:
        """Check everything that was added."""
        calls = []
        for stage in self._stages:
            pushed = (tuple(stage.pushed_keys), stage.values) if stage.values else None
            pulled = (tuple(stage.pulled_keys), stage.outs) if stage.outs else None
            calls.append(check_call(self._directory, pushed, pulled, self._priority))
            for items, wanted in stage.row_pulls:
                add_row_pulls(calls[-1], self._directory, items, wanted)
        return calls
