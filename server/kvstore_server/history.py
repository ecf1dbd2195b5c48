"""How a job stands to its checkpoints: where it began, and whether now is a moment to save it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from kvstore.errors import CheckpointError
from kvstore_server.task import Task

if TYPE_CHECKING:
    from kvstore_server.job import Job


class Keeper(Protocol):
    """Saves and restores jobs, on a server that keeps checkpoints."""

    def save(self, job: "Job", is_marked: bool) -> None: ...

    def restore(self, job: "Job", number: int) -> None: ...


class History:
    """Workers *mark* the ends of steps, so that all of a job's servers save the same ones."""

    def __init__(self, job: "Job", keeper: Keeper | None) -> None:
        self.on_offer: list[int] = []  # the checkpoints that the job could begin from
        self.began_at = 0
        self.is_amid_change = False  # as in a load, whose end only the next mark shows
        self.before_new_step: Callable[[], None] | None = None
        self._job = job
        self._keeper = keeper
        self._is_restored = False
        self._saved_period = 0

    @property
    def number(self) -> int:
        """What a checkpoint of this moment is called, on every server."""
        job = self._job
        return job.applied_version if job.settings.asynchronous else job.step

    @property
    def is_between_steps(self) -> bool:
        """Whether the values are surely those at the end of a step, though no mark says so."""
        job = self._job
        if self.is_amid_change or job.updates.open_offers():
            return False
        if job.settings.asynchronous:
            return job.rounds.is_idle
        # It takes two steps to tell a key that is never pushed from one that is late.
        counts = job.shard.rounds_applied
        may_lack_keys = len(counts) < len(job.shard.table.parts)
        return len(set(counts.values())) < 2 and not (may_lack_keys and 1 in counts.values())

    @property
    def can_resume(self) -> bool:
        """Whether the table and the workers' unanswered requests are all there is to the job."""
        job = self._job
        is_plain = not job.is_elastic and (not job.is_ordered or len(job.settings.servers) < 2)
        has_everyone = len(job.roster.sessions) == job.settings.num_workers
        all_open = sum(map(job.shard.is_open, job.shard.records)) == len(job.shard.table.entries)
        return is_plain and has_everyone and all_open and not job.has_unanswered_changes

    def mark(self, task: Task) -> None:
        job, period, step = self._job, task.header.period, task.header.step
        if self._keeper is None or 0 < period <= self._saved_period:
            return
        if not job.settings.asynchronous:
            if job.step > step:  # some key has run ahead
                return
            job.step = step  # this server may have had no share in it
        self._saved_period = max(period, self._saved_period)
        self._keeper.save(job, is_marked=True)
        if self.is_amid_change and job.shard.is_whole:
            self.is_amid_change = False
            job.shard.rounds_applied.clear()

    def restore(self, task: Task) -> dict[str, object]:
        number = task.header.step
        if self._keeper is not None and self.on_offer and not self._is_restored:
            self._keeper.restore(self._job, number)
            self._is_restored = True
        if number != self.began_at:
            raise CheckpointError(f"the job began at step {self.began_at}, not at {number}")
        state = self._job.state(task.session)
        state.step = self._job.first_step
        return {"state": state}
