"""Measures one contender on one task: warm up, check, time."""

import re
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.task import Task
from benchmarks.team import ROOT, Lineup, Team, python_for

_CHECKED_STEPS = 2  # with different gradients, so that the second depends on optimizer state
_MOST_STEPS = 5000
_MOST_IDLE_WORKERS = 2  # a larger team is not kept for the next task


@dataclass(frozen=True)
class Measurement:
    seconds: float  # of a step: the slowest worker's median
    first_call: float  # seconds of the first step
    start_up: float  # seconds from the start of the processes to the end of that step
    worker_cpu: float  # seconds a step, over all workers
    server_cpu: float  # seconds a step
    server_peak: float  # resident bytes, shared memory included
    server_growth: float  # resident bytes gained over the timed steps


def _cpu_clock(pid: int) -> int:
    """Linux's clock of a process's CPU time. /proc would round that to 10 ms."""
    return ~pid << 3 | 2


@dataclass(frozen=True)
class _Usage:
    cpu: float = 0.0
    resident: float = 0.0
    peak: float = 0.0

    @classmethod
    def of(cls, pids: list[int]) -> "_Usage":
        def memory(pid: int, name: str) -> int:
            status = Path(f"/proc/{pid}/status").read_text()
            return int(re.findall(rf"{name}:\s*(\d+) kB", status)[0]) * 1024

        return cls(
            cpu=sum(time.clock_gettime(_cpu_clock(pid)) for pid in pids),
            resident=sum(memory(pid, "VmRSS") for pid in pids),
            peak=sum(memory(pid, "VmHWM") for pid in pids),
        )


class Session:
    """Takes each measurement once, and keeps teams for later tasks until `dismiss`."""

    def __init__(self, seconds: float, min_steps: int) -> None:
        self._seconds, self._min_steps = seconds, min_steps
        self._teams: dict[Lineup, Team] = {}
        self._measured: dict[tuple[str, Task], Measurement] = {}

    def measure(self, contender: str, task: Task) -> Measurement:
        if (contender, task) not in self._measured:
            lineup = Lineup.of(contender, task)
            if task.cold:
                self.dismiss()
            started = time.perf_counter()
            team = self._teams.pop(lineup, None) or Team(lineup)
            try:
                self._measured[contender, task] = self._run(team, contender, task, started)
                if task.workers <= _MOST_IDLE_WORKERS:
                    self._teams[lineup] = team
            finally:
                if lineup not in self._teams:
                    team.close()
        return self._measured[contender, task]

    def time_import(self, contender: str) -> float:
        """The median time that importing the contender's package takes a new interpreter."""
        clock = "time.perf_counter()"
        program = f"import time; t = {clock}; import {contender.lower()}; print({clock} - t)"
        command = [python_for(contender), "-c", program]
        runs = [subprocess.check_output(command, cwd=ROOT) for _ in range(self._min_steps)]
        return statistics.median(map(float, runs))

    def dismiss(self) -> None:
        while self._teams:
            self._teams.popitem()[1].close()

    def _run(self, team: Team, contender: str, task: Task, started: float) -> Measurement:
        server = team.ask_server_host("serve", contender, task, team.host)
        team.ask("begin", contender, task, server)
        first_call = max(team.ask("rehearse", 0))
        start_up = time.perf_counter() - started
        for step in range(1, _CHECKED_STEPS):
            team.ask("rehearse", step)
        team.ask("check", _CHECKED_STEPS)

        steps = task.steps or self._steps_that_fit(team)
        team.ask("time", steps // 10)  # the rest of the warm-up
        groups = team.ask("pid"), [server.pid] if server else []
        workers_before, server_before = map(_Usage.of, groups)
        durations = team.ask("time", steps)
        workers_after, server_after = map(_Usage.of, groups)

        if not (task.optimizer or task.two_bit):  # nothing depends on how many steps were timed
            team.ask("rehearse", _CHECKED_STEPS)
            team.ask("check", _CHECKED_STEPS + 1)
        team.ask("end")
        team.ask_server_host("end")
        return Measurement(
            seconds=max(map(statistics.median, durations)),
            first_call=first_call,
            start_up=start_up,
            worker_cpu=(workers_after.cpu - workers_before.cpu) / steps,
            server_cpu=(server_after.cpu - server_before.cpu) / steps,
            server_peak=server_after.peak,
            server_growth=max(0, server_after.resident - server_before.resident),
        )

    def _steps_that_fit(self, team: Team) -> int:
        start = time.perf_counter()
        team.ask("time", 1)
        fitting = int(self._seconds / (time.perf_counter() - start))
        return max(self._min_steps, min(fitting, _MOST_STEPS))
