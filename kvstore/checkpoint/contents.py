"""What a store's checkpoint says, as plain data, and what its tensors are called."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec

from kvstore import lr_scheduler
from kvstore import optimizer as optimizers
from kvstore.arrays.dtypes import FLOAT32, supported, widened
from kvstore.arrays.keys import Key, KeySpec
from kvstore.checkpoint import manifest
from kvstore.checkpoint.tensors import RESERVED_NAME, Tensor
from kvstore.errors import CheckpointError
from kvstore.optimizer import Optimizer
from kvstore.table import VALUE

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]

_SCHEDULERS: dict[str, type[lr_scheduler.LRScheduler]] = {
    kind.__name__: kind
    for kind in (
        lr_scheduler.LRScheduler,
        lr_scheduler.FactorScheduler,
        lr_scheduler.MultiFactorScheduler,
        lr_scheduler.PolyScheduler,
        lr_scheduler.CosineScheduler,
    )
}


@dataclass
class SavedKey:
    key: Key
    dtype: str
    shape: tuple[Count, ...]
    optimize: bool | None = None  # None: not known, as in a plain safetensors file
    state: tuple[str, ...] = ()  # the optimizer's arrays for this key
    updates: Count = 0  # by the optimizer
    pushes: Count = 0  # by one worker

    def spec(self) -> KeySpec:
        dtype = supported(self.dtype, f"key {self.key!r}")
        return KeySpec(self.key, self.shape, dtype, self.optimize is not False)


@dataclass
class SavedScheduler:
    name: str
    settings: dict[str, Any] | None  # None: the user's own, which is code and not data

    @classmethod
    def of(cls, scheduler: Any) -> Self:
        kind = type(scheduler)
        if kind in _SCHEDULERS.values():
            return cls(kind.__name__, dataclasses.asdict(scheduler))
        return cls(getattr(scheduler, "__name__", kind.__name__), None)

    def build(self, own: Any) -> Any:
        """`own` is the scheduler that the user has set, if any."""
        if self.settings is None:
            if own is None:
                raise CheckpointError(
                    f"it was saved with the custom lr_scheduler {self.name!r}, which a file cannot "
                    "hold; call set_optimizer with that scheduler before loading"
                )
            return own
        try:
            return _SCHEDULERS[self.name](**self.settings)
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"cannot rebuild its scheduler {self.name!r}: {error}") from None


@dataclass
class SavedSettings:
    """An optimizer's settings. Multipliers are pairs, since JSON has no int keys."""

    hyperparameters: dict[str, bool | int | float | None]
    lr_mult: list[tuple[Key, float]]
    wd_mult: list[tuple[Key, float]]
    scheduler: SavedScheduler | None

    @classmethod
    def of(cls, optimizer: Optimizer) -> Self:
        described, scheduler = optimizer.describe(), optimizer.lr_scheduler
        return cls(
            dict(described.hyperparameters),
            list(described.lr_mult.items()),
            list(described.wd_mult.items()),
            None if scheduler is None else SavedScheduler.of(scheduler),
        )

    def apply(self, optimizer: Optimizer, own_scheduler: Any) -> None:
        scheduler = self.scheduler.build(own_scheduler) if self.scheduler else None
        optimizer.lr_scheduler = None  # or the rate could not be set
        for name, value in self.hyperparameters.items():
            optimizer._check_name(name)
            setattr(optimizer, name, value)
        optimizer.set_lr_mult(dict(self.lr_mult))
        optimizer.set_wd_mult(dict(self.wd_mult))
        optimizer.lr_scheduler = scheduler


@dataclass
class Contents:
    keys: list[SavedKey]
    optimizer: str | None = None
    settings: SavedSettings | None = None
    compression: dict[str, Any] | None = None
    residuals: list[list[Key]] = field(default_factory=list)  # the keys that each sender owes on
    metadata: Any = None

    @classmethod
    def read(cls, data: Any) -> Self:
        try:
            return msgspec.convert(data, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise CheckpointError(f"its manifest is not that of a store: {error}") from None

    @property
    def step(self) -> int:
        """The scheduler's position."""
        return max((key.pushes for key in self.keys), default=0)

    def plain(self) -> Any:
        fields = {**vars(self), "keys": [vars(key) for key in self.keys]}
        fields["settings"] = self.settings and dataclasses.asdict(self.settings)
        return manifest.plain(fields)

    def optimizer_after(self, own: Optimizer | None, rehearsal: bool) -> Optimizer | None:
        """The optimizer to go on with: `own` if it is of the saved kind, with the saved settings.

        A `rehearsal` raises the same errors, and leaves `own` as it is.
        """
        if self.optimizer is None:
            return own
        if own is not None and own.name == self.optimizer:
            optimizer = own.frozen() if rehearsal else own
        elif self.settings is not None:
            optimizer = optimizers.create(self.optimizer)
        else:
            raise CheckpointError(
                f"it holds the state of {self.optimizer}, and the store has {own and own.name}"
            )
        if self.settings is not None:
            self.settings.apply(optimizer, own and own.lr_scheduler)
        return optimizer


def tensor_of(spec: KeySpec, name: str) -> Tensor:
    """Where a key's VALUE, or one of its optimizer's arrays, is kept."""
    if name != VALUE:
        return Tensor(f"optimizer/{name}/{spec.key}", widened(spec.dtype), spec.shape)
    # One more underscore, for the name that safetensors reserves and those that would then clash.
    escape = "_" if re.fullmatch(f"{RESERVED_NAME}_*", str(spec.key)) else ""
    return Tensor(f"{spec.key}{escape}", spec.dtype, spec.shape)


def key_of(name: str, prefer_int: bool) -> Key:
    """The key whose value has this name."""
    if prefer_int and re.fullmatch("0|-?[1-9][0-9]{0,18}", name):
        return int(name)
    return name[:-1] if re.fullmatch(f"{RESERVED_NAME}_+", name) else name


def residual_of(spec: KeySpec, sender: int) -> Tensor:
    return Tensor(f"residual/{sender}/{spec.key}", FLOAT32, spec.shape)
