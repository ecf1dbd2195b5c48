"""Who is in a job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvstore_server.session import Session


class Roster:
    def __init__(self, num_workers: int) -> None:
        self.sessions: dict[int, Session] = {}  # by rank, of those that are here now
        self.processes: dict[int, int] = {}  # by rank, of all that have ever been here
        # Ranks that count, by seniority: here, yet to come, or closed without leaving.
        self.members: dict[int, None] = dict.fromkeys(range(num_workers))
        self.closed: set[int] = set()

    @property
    def leader(self) -> int | None:
        return next(iter(self.members), None)

    @property
    def expected(self) -> list[int]:
        """Members that have not come yet."""
        return [rank for rank in self.members if rank not in self.processes]


def ranks_in_words(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"ranks {', '.join(map(str, ranks[:16]))}{more}"
