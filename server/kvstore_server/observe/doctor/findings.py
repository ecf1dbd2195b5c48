"""What a check reports."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_SLOW = 0.5  # of the fastest of its kind


class Finding(NamedTuple):
    """It is a problem exactly if it has a remedy, so no problem comes without one."""

    fact: str
    remedy: str | None = None
    table: Sequence[str] = ()

    @property
    def is_problem(self) -> bool:
        return self.remedy is not None


def guarded(findings: Iterable[Finding], subject: str, remedy: str) -> Iterator[Finding]:
    """A check's findings. If it raises, that is one more, and the other checks still run."""
    try:
        yield from findings
    except Exception as error:
        yield Finding(f"{subject} failed: {type(error).__name__}: {error}", remedy)


def slow_ones(rates: Mapping[T, float]) -> list[T]:
    fastest = max(rates.values(), default=0)
    return [name for name, rate in rates.items() if rate < _SLOW * fastest]
