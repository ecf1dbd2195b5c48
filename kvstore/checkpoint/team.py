"""The workers that save or load together. The lowest rank leads, and alone touches files."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from kvstore import errors
from kvstore.errors import CheckpointError, KVStoreError

MESSAGE_BYTES = 1 << 20

_MORE, _LAST = b"+", b"."


class Team:
    def __init__(
        self,
        rank: int,
        ranks: Sequence[int],
        send: Callable[[int, bytes], None],
        receive: Callable[[int], bytes],
    ) -> None:
        self.rank = rank
        self.ranks = ranks
        self.leader = ranks[0]
        self.leads = rank == self.leader
        self.send = send
        self.receive = receive

    def each(self, step: Callable[[], Any]) -> list[Any]:
        """Run `step` on every worker, and give each all the results, which must suit JSON.

        If it fails anywhere, every worker raises the same error.
        """
        failure = None
        try:
            outcome = {"result": step()}
        except Exception as error:
            if len(self.ranks) == 1:
                raise
            failure = error
            outcome = {"error": type(error).__name__, "message": str(error), "rank": self.rank}
        if self.leads:
            outcomes = [outcome, *map(self._receive_json, self.ranks[1:])]
            for rank in self.ranks[1:]:
                self._send_json(rank, outcomes)
        else:
            self._send_json(self.leader, outcome)
            outcomes = self._receive_json(self.leader)
        for outcome in outcomes:
            if "error" in outcome:
                raise _rebuilt(**outcome) from failure
        return [outcome["result"] for outcome in outcomes]

    def lead(self, step: Callable[[], Any]) -> Any:
        """Run `step` on the leader, and give every worker its result or its error."""
        return self.each(step if self.leads else lambda: None)[0]

    def _send_json(self, rank: int, value: Any) -> None:
        data, size = json.dumps(value).encode(), MESSAGE_BYTES - 1
        for start in range(0, len(data), size):
            mark = _MORE if start + size < len(data) else _LAST
            self.send(rank, mark + data[start : start + size])

    def _receive_json(self, rank: int) -> Any:
        messages = [bytes(self.receive(rank))]
        while messages[-1].startswith(_MORE):
            messages.append(bytes(self.receive(rank)))
        return json.loads(b"".join(message[1:] for message in messages))


def _rebuilt(error: str, message: str, rank: int) -> KVStoreError:
    kind = getattr(errors, error, None)
    if isinstance(kind, type) and issubclass(kind, KVStoreError):
        return kind(f"rank {rank}: {message}")
    return CheckpointError(f"rank {rank}: {error}: {message}")
