"""Learning-rate schedules. Each is a pure function of the step, and the first step is 1.

A step is one push of the busiest key, whatever the number of devices or workers.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise

from kvstore.errors import InvalidArgumentError


@dataclass
class LRScheduler:
    """Warm-up, followed by the rate that a subclass gives in `decayed`."""

    _: KW_ONLY
    base_lr: float = 0.01
    warmup_steps: int = 0
    warmup_begin_lr: float = 0.0
    warmup_mode: str = "linear"

    def __post_init__(self) -> None:
        self.warmup_mode = self.warmup_mode.strip().lower()
        self._require(
            self.warmup_mode in ("linear", "constant"), "warmup_mode", "linear or constant"
        )
        self._require(0 <= self.base_lr < math.inf, "base_lr", "at least 0")
        self._require(self.warmup_steps >= 0, "warmup_steps", "at least 0")
        self._require(0 <= self.warmup_begin_lr <= self.base_lr, "warmup_begin_lr", "0 to base_lr")

    def __call__(self, num_update: int) -> float:
        if num_update >= self.warmup_steps:
            return self.decayed(num_update)
        progress = num_update / self.warmup_steps if self.warmup_mode == "linear" else 0
        return self.warmup_begin_lr + (self.base_lr - self.warmup_begin_lr) * progress

    def decayed(self, num_update: int) -> float:
        """The rate once warm-up is over."""
        return self.base_lr

    def _require(self, holds: bool, name: str, expected: str) -> None:
        if not holds:
            raise InvalidArgumentError(
                f"{type(self).__name__}: {name} must be {expected}, got {getattr(self, name)!r}"
            )


@dataclass
class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` steps, down to `stop_factor_lr`."""

    step: int
    factor: float = 1.0
    stop_factor_lr: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.step >= 1, "step", "at least 1")
        self._require(0 <= self.factor <= 1, "factor", "0 to 1")

    def decayed(self, num_update: int) -> float:
        rate = self.base_lr * self.factor ** max(0, (num_update - 1) // self.step)
        return max(rate, min(self.stop_factor_lr, self.base_lr))


@dataclass
class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each of the steps in `step`."""

    step: Sequence[int]
    factor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.step = list(self.step)
        rising = bool(self.step) and all(a < b for a, b in pairwise([0, *self.step]))
        self._require(rising, "step", "a rising list of steps from 1")
        self._require(0 <= self.factor <= 1, "factor", "0 to 1")

    def decayed(self, num_update: int) -> float:
        return self.base_lr * self.factor ** sum(step < num_update for step in self.step)


@dataclass
class _Annealing(LRScheduler):
    max_update: int
    # By keyword only: MXNet's next positional argument is base_lr.
    final_lr: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.max_update > self.warmup_steps, "max_update", "above warmup_steps")
        self._require(self.final_lr >= 0, "final_lr", "at least 0")

    def _progress(self, num_update: int) -> float:
        done = min(num_update, self.max_update) - self.warmup_steps
        return done / (self.max_update - self.warmup_steps)


@dataclass
class PolyScheduler(_Annealing):
    """Falls to `final_lr` at `max_update` along a power of the steps that remain."""

    pwr: float = field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.pwr >= 0, "pwr", "at least 0")

    def decayed(self, num_update: int) -> float:
        remaining = math.pow(1 - self._progress(num_update), self.pwr)
        return self.final_lr + (self.base_lr - self.final_lr) * remaining


@dataclass
class CosineScheduler(_Annealing):
    """Falls to `final_lr` at `max_update` along half a cosine wave."""

    def decayed(self, num_update: int) -> float:
        remaining = (1 + math.cos(math.pi * self._progress(num_update))) / 2
        return self.final_lr + (self.base_lr - self.final_lr) * remaining
