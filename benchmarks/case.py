"""A case is one row of a table: some figures, all better when lower, and targets between them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from subprocess import CalledProcessError
from typing import TypedDict

from benchmarks.session import Session
from benchmarks.task import Task
from benchmarks.team import TeamError

Figure = float | Callable[[Session], float]


class Verdict(TypedDict):
    target: str
    ratio: float | None  # the other figure over ours; None if ours is zero or one is missing
    met: bool


class Row(TypedDict):
    """The outcome of a case, as results.json holds it."""

    name: str
    unit: str
    figures: dict[str, float]
    failures: dict[str, str]
    verdicts: list[Verdict]


@dataclass(frozen=True)
class Target:
    """The column `subject` is `factor` times better than the best of the columns `others`."""

    factor: float
    others: Sequence[str]
    subject: str = "kvstore"
    otherwise: "Target | None" = None  # this counts too

    def __str__(self) -> str:
        other = " and ".join(self.others)
        claim = f"within {other}" if self.factor == 1 else f"{self.factor:.2g}x {other}"
        return claim if self.subject == "kvstore" else f"{self.subject} {claim}"

    def columns(self) -> set[str]:
        return {self.subject, *self.others}

    def judge(self, figures: Mapping[str, float]) -> Verdict:
        if not self.columns() <= figures.keys():
            return Verdict(target=str(self), ratio=None, met=False)
        ours, best = figures[self.subject], min(figures[other] for other in self.others)
        met = ours * self.factor <= best
        if not met and self.otherwise and (second := self.otherwise.judge(figures))["met"]:
            second["target"] = f"{self}, or {self.otherwise}"
            return second
        return Verdict(target=str(self), ratio=best / ours if ours else None, met=met)


@dataclass(frozen=True)
class Case:
    name: str
    columns: Mapping[str, Figure]
    targets: Sequence[Target] = ()
    unit: str = "s"

    def run(self, session: Session, only: Collection[str] = ()) -> Row:
        """Measure all columns, or `only` those named in lower case. Constants cost nothing."""
        row = Row(name=self.name, unit=self.unit, figures={}, failures={}, verdicts=[])
        for label, figure in self.columns.items():
            if not callable(figure):
                row["figures"][label] = figure
            elif not only or label.lower() in only:
                try:
                    row["figures"][label] = figure(session)
                except (TeamError, CalledProcessError) as error:
                    row["failures"][label] = str(error)
        tried = {*row["figures"], *row["failures"]}
        row["verdicts"] = [t.judge(row["figures"]) for t in self.targets if t.columns() <= tried]
        return row


def measured(contender: str, task: Task, quantity: str = "seconds", scale: float = 1) -> Figure:
    """A field of the contender's `Measurement`, times `scale`."""
    return lambda session: scale * float(getattr(session.measure(contender, task), quantity))


def timed(task: Task, *contenders: str) -> dict[str, Figure]:
    """A column with the time of a step for kvstore, and for each of `contenders`."""
    return {contender: measured(contender, task) for contender in ("kvstore", *contenders)}
