"""Gradient compression: what a sender keeps back, and what it lets through.

This module decides the values. `kvstore.wire.encodings` packs them for the network.
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Indices
from kvstore.arrays.intake import address_of
from kvstore.arrays.keys import Directory, KeySet, KeySpec
from kvstore.errors import InvalidArgumentError
from kvstore.kernels.sweep import Backend, Operands, Segments, Sweep
from kvstore.optimizer import Optimizer, Step, Value, where
from kvstore.table import Entry, Table

RESIDUAL = "residual"

_OPTIONS = {"2bit": ["threshold"], "1bit": ["threshold"], "fp16": [], "bf16": [], "topk": ["ratio"]}


@dataclass(frozen=True)
class Compression:
    """The argument of `set_gradient_compression`, checked."""

    type: str
    threshold: float = 0.5
    ratio: float = 0.01

    @classmethod
    def read(cls, params: Mapping[str, Any]) -> "Compression":
        if not isinstance(params, Mapping):
            raise InvalidArgumentError(
                f'expected a dict such as {{"type": "2bit"}}, got {params!r}'
            )
        options = dict(params)
        kind = str(options.pop("type", None)).strip().lower()
        if kind not in _OPTIONS:
            raise InvalidArgumentError(
                f"unknown compression type {params.get('type')!r}; valid: {', '.join(_OPTIONS)}"
            )
        for name, value in options.items():
            if name not in _OPTIONS[kind]:
                raise InvalidArgumentError(f"{kind} compression has no option {name!r}")
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise InvalidArgumentError(f"{kind}: {name} must be a finite number, got {value!r}")
        chosen = cls(kind, **{name: float(value) for name, value in options.items()})
        if kind == "2bit" and chosen.threshold <= 0:
            raise InvalidArgumentError(f"2bit: threshold must be positive, got {chosen.threshold}")
        if not 0 < chosen.ratio <= 1:
            raise InvalidArgumentError(
                f"topk: ratio must be above 0 and at most 1, got {chosen.ratio}"
            )
        return chosen

    def params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("type", *_OPTIONS[self.type])}

    @property
    def half(self) -> DType | None:
        """The type that gradients are rounded to, if that is all that is done to them."""
        return {"fp16": FLOAT16, "bf16": BFLOAT16}.get(self.type)

    @staticmethod
    def applies_to(spec: KeySpec) -> bool:
        return spec.dtype == FLOAT32 and spec.optimize


class _ErrorFeedback(Optimizer):
    """Its weight is what is sent now, and its state is what is still owed."""

    def __init__(self, compression: Compression) -> None:
        super().__init__()
        self._compression = compression

    def state_names(self) -> tuple[str, ...]:
        return (RESIDUAL,)

    def update(self, step: Step, weight: Value, state: Sequence[Value]) -> Sequence[Any]:
        owed, threshold = state[0] + step.grad, self._compression.threshold
        sent: Any = 0  # topk chooses afterwards, from the whole key
        if self._compression.type == "1bit":
            sent = where(owed > threshold, 1, -1)
        elif self._compression.type == "2bit":
            sent = where(owed < threshold, where(owed > -threshold, 0, -threshold), threshold)
        if self._compression.type != "topk":
            sent += 0 * owed  # NaN if it is not finite, which would otherwise be hidden for ever
        return sent, owed - sent


class Sender:
    """The compression of one device or worker, with a residual for each key."""

    def __init__(self, compression: Compression, directory: Directory, backend: Backend) -> None:
        self.table = Table(backend)
        self._compression = compression
        self._directory = directory
        if compression.half is None:
            self.table.configure(_ErrorFeedback(compression))

    def entry(self, number: int) -> Entry:
        """What is held for the key at this position of the directory."""
        if number >= len(self.table.entries):
            specs = list(self._directory)[len(self.table.entries) :]
            specs = [dataclasses.replace(s, optimize=Compression.applies_to(s)) for s in specs]
            self.table.add([(spec, 0, spec.size) for spec in specs])
        return self.table.entries[number]

    def compress(self, keys: KeySet, addresses: Indices) -> Indices:
        """Sum each row of `addresses`, and return a column of where what is to be sent lies."""
        if self not in keys.plans:
            entries = [self.entry(number) for number in keys.numbers.tolist()]
            column = np.array([[address_of(entry.value)] for entry in entries], np.int64)
            keys.plans[self] = column, [e for e in entries if e.spec.optimize and e.parts]
        column, lossy = keys.plans[self]
        for selection in self.table.select_keys(keys):
            self.table.update(selection, Operands.of(addresses))
        if self._compression.type == "topk":
            with self.table.backend.active():
                for entry in lossy:
                    self._take_largest(entry)
        elif self._compression.half is not None and lossy:
            self._round(lossy, self._compression.half)
        return column  # type: ignore[no-any-return]

    def _take_largest(self, entry: Entry) -> None:
        owed = self.table.array(entry, RESIDUAL)
        kept_back = len(owed) - math.ceil(self._compression.ratio * len(owed))
        largest = abs(owed).argpartition(kept_back)[kept_back:]
        entry.value[largest] = owed[largest]
        owed[largest] = 0

    def _round(self, entries: list[Entry], half: DType) -> None:
        backend = self.table.backend
        sizes = np.array([len(entry.value) for entry in entries])
        values = np.array([[address_of(entry.value)] for entry in entries], np.int64)
        rounded = backend.zeros((int(sizes.sum()),), half)
        halves = address_of(rounded) + half.itemsize * (np.cumsum(sizes) - sizes)[:, None]
        rows = np.arange(len(entries))
        for target, dtype, source, source_dtype in (
            (halves, half, values, FLOAT32),
            (values, FLOAT32, halves, half),
        ):
            segments = Segments.build(dtype, sizes, row=rows, value=target[:, 0])
            backend.run(Sweep(segments, Operands.of(source), source_dtype=source_dtype))
