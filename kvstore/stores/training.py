"""Steps, as one worker counts them; and the caller's optimizer object, as a store follows it."""

import numpy as np

from kvstore.arrays.dtypes import Indices
from kvstore.arrays.keys import Directory
from kvstore.errors import UnknownKeyError
from kvstore.kernels import scan
from kvstore.optimizer import Optimizer
from kvstore.stores.calls import Call


class PushCounts:
    """Counts this worker's pushes of each key. The step is the count of the busiest key."""

    def __init__(self, directory: Directory) -> None:
        self.step = 0
        self._directory = directory
        self._pushes = np.zeros(0, np.int64)

    @property
    def pushes(self) -> Indices:
        """Each key's count, in directory order; there may be spare entries at the end."""
        if len(self._pushes) < len(self._directory):
            self._pushes = np.concatenate([self._pushes, np.zeros(len(self._directory), np.int64)])
        return self._pushes

    @property
    def are_level(self) -> bool:
        """Whether every key has been pushed in every step."""
        return bool(self.pushes[: len(self._directory)].min() == self.step)

    def count(self, call: Call) -> None:
        for group in call.pushes:
            self.step = max(self.step, scan.count_up(self.pushes, group.keys.numbers))
        for rows in call.row_pushes:
            self.step = max(self.step, scan.count_up(self.pushes, np.array([rows.number])))

    def uncount(self, call: Call) -> None:
        """A push that has been refused is no step."""
        for group in call.pushes:
            self.pushes[group.keys.numbers] -= 1
        for rows in call.row_pushes:
            self.pushes[rows.number] -= 1
        self.step = int(self.pushes.max())


class Training(PushCounts):
    """Takes each push's learning rate from the caller's optimizer, in program order.

    That gives every device, server and shard the same rate for the same push, whatever order
    things arrive in.
    """

    def __init__(self, optimizer: Optimizer, directory: Directory) -> None:
        super().__init__(directory)
        self.optimizer = optimizer
        self.revision = optimizer.revision  # the one that the store has passed on
        self.is_checked = False

    def check_multipliers(self) -> None:
        for name in ("lr_mult", "wd_mult"):
            for key in getattr(self.optimizer, name):
                try:
                    self._directory[key]
                except UnknownKeyError:
                    raise UnknownKeyError(
                        f"{name} names key {key!r}, which is not initialised"
                    ) from None

    def rate_for(self, call: Call) -> float:
        """Count a call's pushes, and return the learning rate for them."""
        self.count(call)
        try:
            return self.optimizer.advance_to(self.optimizer.begin_num_update + self.step)
        except BaseException:  # from the scheduler
            self.uncount(call)
            raise
