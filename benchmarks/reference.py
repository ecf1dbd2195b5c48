"""The right answers, in plain float64 NumPy and independent of kvstore."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks import data
from benchmarks.data import Array
from benchmarks.task import Task

RATE = 0.1  # large enough for a step to show in bfloat16
THRESHOLD = 0.5  # of 2bit compression
# MXNet's nadam shares a product of momenta between its keys, which is wrong. A momentum this
# small hides that from the check, and leaves the arithmetic to be done the same.
_NADAM_BETA1 = 1e-6
_SETTINGS = {"sgd": {"momentum": 0.9}, "nag": {"momentum": 0.9}, "nadam": {"beta1": _NADAM_BETA1}}


def hyperparameters(task: Task) -> dict[str, float]:
    """What both kvstore and MXNet take to follow the formulas below."""
    settings = _SETTINGS.get(str(task.optimizer), {})
    return {"learning_rate": RATE, "multi_precision": task.is_half, **settings}


@dataclass
class State:
    """One key's optimizer state: named arrays that start at zero."""

    size: int = 0
    t: int = 0
    arrays: dict[str, Array] = field(default_factory=lambda: defaultdict(lambda: np.zeros(1)))

    def add(self, name: str, sample: Array, decay: float = 1.0) -> Array:
        self.arrays[name] = decay * self.arrays[name] + sample
        return self.arrays[name]

    def average(self, name: str, sample: Array, decay: float) -> Array:
        return self.add(name, (1 - decay) * sample, decay)

    def unbiased(self, name: str, sample: Array, decay: float) -> Array:
        return self.average(name, sample, decay) / (1 - decay**self.t)

    def norm(self, period: Array) -> float:
        """The norm of the whole key."""
        repeats, tail = divmod(self.size, len(period))
        return math.sqrt(repeats * (period**2).sum() + (period[:tail] ** 2).sum())


def _direction(g: Array, s: State, beta1: float = 0.9) -> Array:
    """Adam's. No gradient here is small enough for an epsilon to matter."""
    direction: Array = s.unbiased("m", g, beta1) / np.sqrt(s.unbiased("v", g * g, 0.999))
    return direction


def _lamb(w: Array, g: Array, s: State) -> Array:
    direction = s.unbiased("m", g, 0.9) / (np.sqrt(s.unbiased("v", g * g, 0.999)) + 1e-6)
    return np.asarray(w - RATE * direction * s.norm(w) / s.norm(direction))


def _adadelta(w: Array, g: Array, s: State) -> Array:
    change = g * np.sqrt((s.arrays["d"] + 1e-5) / (s.average("v", g * g, 0.9) + 1e-5))
    s.average("d", change * change, 0.9)
    return np.asarray(w - change)


def _ftrl(w: Array, g: Array, s: State) -> Array:
    before, after = np.sqrt(s.arrays["v"]), np.sqrt(s.add("v", g * g))
    z = s.add("z", g - (after - before) * w / RATE)
    return np.asarray((z.clip(-0.01, 0.01) - z) * RATE / (1 + after))


def _dcasgd(w: Array, g: Array, s: State) -> Array:
    previous, s.arrays["p"] = s.arrays.get("p", w), w
    return np.asarray(w - RATE * (g + 0.04 * g * g * (w - previous)))


def _adamax(w: Array, g: Array, s: State) -> Array:
    s.arrays["v"] = np.maximum(0.999 * s.arrays["v"], abs(g))
    return np.asarray(w - RATE * s.unbiased("m", g, 0.9) / s.arrays["v"])


FORMULAS: dict[str | None, Callable[[Array, Array, State], Array]] = {
    None: lambda w, g, s: g,
    "updater": lambda w, g, s: w + g,
    "sgd": lambda w, g, s: w - RATE * s.add("m", g, 0.9),
    "nag": lambda w, g, s: w - RATE * (g + 0.9 * s.add("m", g, 0.9)),
    "signum": lambda w, g, s: w - RATE * np.sign(s.average("m", g, 0.9)),
    "adam": lambda w, g, s: w - RATE * _direction(g, s),
    "adamw": lambda w, g, s: (1 - RATE * 0.01) * w - RATE * _direction(g, s),
    "nadam": lambda w, g, s: w - RATE * _direction(g, s, _NADAM_BETA1),
    "adagrad": lambda w, g, s: w - RATE * g / np.sqrt(s.add("v", g * g) + 1e-7),
    "rmsprop": lambda w, g, s: w - RATE * g / np.sqrt(s.average("v", g * g, 0.9) + 1e-8),
    "adadelta": _adadelta,
    "adamax": _adamax,
    "dcasgd": _dcasgd,
    "ftrl": _ftrl,
    "lamb": _lamb,
}


def dense(task: Task, key: int, steps: int) -> Array:
    """The period of a key after so many steps."""
    if task.call in ("init", "broadcast"):
        return data.gradient(task, key, 0, steps - 1)
    weight, state = data.weight(task, key), State(math.prod(task.shapes[key]))
    senders = range(task.workers * task.devices)
    owed = np.zeros((len(senders), len(weight)))
    for step in range(steps):
        sent = np.array([data.gradient(task, key, sender, step) for sender in senders])
        if task.two_bit:
            owed += sent
            sent = np.sign(owed) * THRESHOLD * (abs(owed) >= THRESHOLD)
            owed -= sent
        state.t += 1
        weight = FORMULAS[task.optimizer](weight, sent.sum(axis=0), state)
    return weight


def rows(task: Task, ids: Array, steps: int) -> Array:
    """These rows of the table after so many steps. AdaGrad leaves a row that gets zeros alone."""
    width = task.shapes[0][1]
    weight: Array = data.weight(task, 0)[(ids[:, None] * width + np.arange(width)) % data.PERIOD]
    state = State()
    for step in range(steps):
        total = np.zeros_like(weight)
        for sender in range(task.workers):
            pushed = data.row_ids(task, sender, step)
            _, here, there = np.intersect1d(ids, pushed, assume_unique=True, return_indices=True)
            total[here] += data.row_gradient(task, sender, step)[there]
        weight = FORMULAS[task.optimizer](weight, total, state)
    return weight
