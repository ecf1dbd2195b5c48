"""Notices a request that has waited too long, however much else gets done meanwhile."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from kvstore.stores.remote.link import Request

WARN_SECONDS = 60.0


class Watchdog:
    """It takes a look now and then, so that no frame has to carry a time."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.next_look = 0.0
        self._last_look = 0.0
        self._waited: WeakKeyDictionary[Request, float] = WeakKeyDictionary()

    def look(self, now: float, holdups: Iterable[Request]) -> float | None:
        """The longest that any of `holdups` has waited, if a warning or an error is due."""
        interval = min(self.timeout, WARN_SECONDS) / 60
        # A longer gap was not spent waiting: the answer may be there, unread.
        elapsed = min(now - self._last_look, 2 * interval + 0.1)
        self._last_look, self.next_look = now, now + interval
        self._waited = WeakKeyDictionary(
            {request: self._waited.get(request, -elapsed) + elapsed for request in holdups}
        )
        waited = max(self._waited.values(), default=0.0)
        is_warning_due = waited // WARN_SECONDS > max(waited - elapsed, 0) // WARN_SECONDS
        return waited if is_warning_due or waited >= self.timeout else None
