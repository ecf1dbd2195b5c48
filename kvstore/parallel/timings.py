"""Where a trainer's time goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

_ADVICE = {
    "data": ("waiting for data", "make loading cheaper, or raise prefetch if it comes in bursts"),
    "compute": ("computing", ""),
    "communication": ("communicating", "use larger batches or compression, or find a slow worker"),
}
_WORTH_ADVICE = 0.25


@dataclass
class Timings:
    """Seconds of this worker's training steps. Waiting for a slower worker is communication."""

    steps: int = 0
    data: float = 0.0
    compute: float = 0.0
    communication: float = 0.0

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            setattr(self, phase, getattr(self, phase) + perf_counter() - start)

    def __str__(self) -> str:
        total = self.data + self.compute + self.communication
        if not self.steps or not total:
            return "no steps yet"
        shares = {phase: getattr(self, phase) / total for phase in _ADVICE}
        parts = ", ".join(f"{share:.0%} {_ADVICE[phase][0]}" for phase, share in shares.items())
        summary = f"{self.steps} steps of {1000 * total / self.steps:.3g} ms: {parts}"
        worst = max("data", "communication", key=shares.__getitem__)
        if shares[worst] < _WORTH_ADVICE:
            return summary
        return f"{summary}. To scale better, {_ADVICE[worst][1]}."
