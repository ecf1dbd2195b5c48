"""An optimizer is a name, hyperparameters and a formula. The store holds its state."""

import copy
import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from kvstore.arrays.keys import Key, checked_key
from kvstore.errors import InvalidArgumentError
from kvstore.kernels.trace import Rule, Value, clip, trace
from kvstore.lr_scheduler import LRScheduler

Hyperparameter = bool | float | None
_Kind = TypeVar("_Kind", bound=type["Optimizer"])

_KINDS: dict[str, type["Optimizer"]] = {}


class Step(NamedTuple):
    """What a formula knows about one update of one key."""

    grad: Value  # the summed gradient, times `rescale_grad` and not yet clipped
    lr: float  # scheduled, and times the key's `lr_mult`
    wd: float  # times the key's `wd_mult`
    t: int  # counts this key's updates, from `begin_num_update + 1`


@dataclasses.dataclass(frozen=True)
class Description:
    """An optimizer as plain data, as it crosses the wire and reaches a file."""

    name: str
    hyperparameters: Mapping[str, Hyperparameter]
    lr_mult: Mapping[Key, float]
    wd_mult: Mapping[Key, float]

    def build(self) -> "Optimizer":
        optimizer = _kind(self.name)()
        for name, value in self.hyperparameters.items():
            optimizer._check_name(name)
            setattr(optimizer, name, value)
        optimizer.set_lr_mult(self.lr_mult)
        optimizer.set_wd_mult(self.wd_mult)
        return optimizer


class Optimizer:
    """Base class. A subclass declares hyperparameters as class attributes and writes `update`.

    Changing a hyperparameter or multiplier takes effect at the store's next push.
    """

    learning_rate: float = 0.01
    wd: float = 0.0
    rescale_grad: float = 1.0
    clip_gradient: float | None = None
    begin_num_update: int = 0
    multi_precision: bool = False
    lazy_update: bool = True  # a row-sparse gradient touches only its own rows

    num_update: int  # the step of the latest push

    _defaults: ClassVar[dict[str, Hyperparameter]] = {}

    def __init_subclass__(cls) -> None:
        cls._defaults = {
            name: getattr(cls, name)
            for name in dir(cls)
            if not name.startswith("_") and isinstance(getattr(cls, name), int | float | None)
        }

    def __init__(
        self, *, lr_scheduler: Callable[[int], float] | None = None, **hyperparameters: Any
    ) -> None:
        self.revision = 0  # rises with each change that a store must pass on, but for the rate
        self.lr_scheduler: Callable[[int], float] | None = None
        self.set_lr_mult(hyperparameters.pop("lr_mult", {}))
        self.set_wd_mult(hyperparameters.pop("wd_mult", {}))
        if hyperparameters.get("learning_rate", 0) is None:  # MXNet's way to ask for the default
            del hyperparameters["learning_rate"]
        for name, value in hyperparameters.items():
            self._check_name(name)
            setattr(self, name, value)
        if lr_scheduler is not None and not callable(lr_scheduler):
            raise InvalidArgumentError(f"lr_scheduler must be callable, got {lr_scheduler!r}")
        if isinstance(lr_scheduler, LRScheduler) and "learning_rate" in hyperparameters:
            lr_scheduler = dataclasses.replace(lr_scheduler, base_lr=self.learning_rate)
        self.lr_scheduler = lr_scheduler
        self.advance_to(self.begin_num_update)

    def update(self, step: Step, weight: Value, state: Sequence[Value]) -> Sequence[Value]:
        """The formula for one element: return the new weight, followed by the new state."""
        raise NotImplementedError(f"{type(self).__name__} does not define update()")

    def state_names(self) -> tuple[str, ...]:
        """Names of the arrays kept beside each weight. They start as zeros."""
        return ()

    def starts_as_weight(self) -> tuple[str, ...]:
        """Those of `state_names` that start as a copy of the weight instead."""
        return ()

    def clipped(self, gradient: Value) -> Value:
        return clip(gradient, self.clip_gradient)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def set_learning_rate(self, learning_rate: float) -> None:
        self.learning_rate = learning_rate

    def set_lr_mult(self, multipliers: Mapping[Any, float]) -> None:
        """Replace the factors on the learning rate, by key."""
        self.lr_mult = multipliers

    def set_wd_mult(self, multipliers: Mapping[Any, float]) -> None:
        """Replace the factors on weight decay, by key."""
        self.wd_mult = multipliers

    def advance_to(self, num_update: int) -> float:
        """Move to step `num_update`, and return its learning rate. Stores call this."""
        vars(self)["num_update"] = num_update
        if self.lr_scheduler is not None:
            vars(self)["learning_rate"] = self._checked(
                "learning_rate", self.lr_scheduler(num_update)
            )
        return self.learning_rate

    def describe(self) -> Description:
        hyperparameters = {name: getattr(self, name) for name in self._defaults}
        return Description(self.name, hyperparameters, dict(self.lr_mult), dict(self.wd_mult))

    def frozen(self) -> "Optimizer":
        """A copy that later changes to this object do not reach."""
        return copy.copy(self)

    def rule(self, lr: float, wd: float, count: int, sums: Sequence[float] | None = None) -> Rule:
        """Trace the update of a key that has had `count` updates."""

        def formula(grad: Value, weight: Value, *state: Value) -> Sequence[Value]:
            grad = grad if self.rescale_grad == 1 else self.rescale_grad * grad
            return self.update(Step(grad, lr, wd, self.begin_num_update + count + 1), weight, state)

        return trace(formula, len(self.state_names()), sums)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate" and self.lr_scheduler is not None:
            raise InvalidArgumentError("the learning rate is set by this optimizer's lr_scheduler")
        if name in ("lr_mult", "wd_mult"):
            pairs = dict(value).items()
            value = _Multipliers({checked_key(key): self._checked(name, x) for key, x in pairs})
        elif name not in ("revision", "lr_scheduler") and not name.startswith("_"):
            self._check_name(name)
            value = self._checked(name, value)
        vars(self)[name] = value
        if name not in ("revision", "learning_rate") and not name.startswith("_"):
            self.revision += 1

    def __repr__(self) -> str:
        changed = [
            f"{name}={getattr(self, name)!r}"
            for name, default in self._defaults.items()
            if getattr(self, name) != default
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def _check_name(self, name: str) -> None:
        if name not in self._defaults:
            raise InvalidArgumentError(
                f"{self.name} has no hyperparameter {name!r}{_hint(name, list(self._defaults))}"
            )

    def _checked(self, name: str, value: Any) -> Hyperparameter:
        default = self._defaults.get(name, 1.0)
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if value is None and default is None:
            return None
        if isinstance(default, bool):
            if isinstance(value, int) and value in (0, 1):
                return bool(value)
            expected = "True or False"
        elif not isinstance(value, numbers.Real) or not math.isfinite(value):
            expected = "a finite number"
        elif name in _DECAY_RATES and not 0 <= float(value) < 1:
            expected = "at least 0 and below 1"
        elif name in _LIMITS and value <= 0:
            expected = "positive, or None for no limit"
        elif name in _NOT_NEGATIVE and value < 0:
            expected = "at least 0"
        elif name == "begin_num_update" and value != int(float(value)):
            expected = "a whole number"
        else:
            return int(float(value)) if name == "begin_num_update" else float(value)
        raise InvalidArgumentError(f"{self.name}: {name} must be {expected}, got {value!r}")


_DECAY_RATES = {"beta1", "beta2", "gamma1", "gamma2", "rho", "momentum"}
_LIMITS = {"clip_gradient", "clip_weights"}
_NOT_NEGATIVE = {"learning_rate", "wd", "epsilon", "eps", "begin_num_update", "lr_mult", "wd_mult"}


class _Multipliers(Mapping[Key, float]):
    """Read-only, so that every change is seen; and unlike a mapping proxy, it can be copied."""

    def __init__(self, factors: dict[Key, Any]) -> None:
        self._factors = factors

    def __getitem__(self, key: Key) -> float:
        return float(self._factors[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._factors)

    def __len__(self) -> int:
        return len(self._factors)


def register(kind: _Kind) -> _Kind:
    """Class decorator: make an optimizer known to `create`, by its name in lower case."""
    name = kind.__name__.lower()
    if name in _KINDS and _KINDS[name].__module__ != kind.__module__:
        raise InvalidArgumentError(f"{_KINDS[name].__module__} has registered {name!r} already")
    _KINDS[name] = kind
    return kind


def create(name: str, **hyperparameters: Any) -> Optimizer:
    """The optimizer called `name`, such as "sgd" or "adam"."""
    return _kind(name)(**hyperparameters)


def _kind(name: str) -> type[Optimizer]:
    kind = _KINDS.get(str(name).strip().lower())
    if kind is None:
        raise InvalidArgumentError(f"unknown optimizer {name!r}{_hint(str(name), list(_KINDS))}")
    return kind


def _hint(name: str, valid: list[str]) -> str:
    close = ["learning_rate"] if name == "lr" else difflib.get_close_matches(name, valid, 1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"{guess}; valid: {', '.join(sorted(valid))}"
