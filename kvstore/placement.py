"""Puts a model's layers, in order, on devices.

A model is an input layer, a run of numbered layers, and an output layer. A device is any value
that names one: placements only hand it back.
"""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.errors import ArgumentTypeError, InvalidArgumentError, LimitError

__all__ = ["Placement", "Stage", "by_memory", "even"]


class Stage(NamedTuple):
    """A run of consecutive layers on one device."""

    device: Any
    num_layers: int


@dataclass(frozen=True, init=False)
class Placement:
    """Where each layer lives, read off `(device, num_layers)` stages in order.

    The input lives on the first stage's device and the output on the last's, so a stage of no
    layers gives either a device to itself. A `tied` output lives with the input instead.
    """

    stages: tuple[Stage, ...]
    tied: bool

    def __init__(self, stages: Iterable[tuple[Any, int]], *, tied: bool = False) -> None:
        checked = tuple(Stage(device, _count(n, "a stage's layers")) for device, n in stages)
        if not checked:
            raise InvalidArgumentError("a placement needs at least one stage")
        object.__setattr__(self, "stages", checked)
        object.__setattr__(self, "tied", bool(tied))

    @property
    def num_layers(self) -> int:
        """How many layers there are, not counting the input and the output."""
        return sum(stage.num_layers for stage in self.stages)

    @property
    def devices(self) -> tuple[Any, ...]:
        """Each stage's device once, in order of first use."""
        devices = [stage.device for stage in self.stages]
        # By equality, since some libraries' devices cannot be hashed.
        return tuple(device for at, device in enumerate(devices) if device not in devices[:at])

    def device_of(self, layer: int | str) -> Any:
        """The device of `"input"`, of `"output"`, or of the layer with this number, from 0."""
        if isinstance(layer, str):
            ends = {"input": 0, "output": 0 if self.tied else -1}
            if (end := ends.get(layer.strip().lower())) is not None:
                return self.stages[end].device
        else:
            left = _count(layer, "a layer's number")
            for device, num_layers in self.stages:
                if left < num_layers:
                    return device
                left -= num_layers
        raise InvalidArgumentError(
            f"expected 'input', 'output' or a layer below {self.num_layers}, got {layer!r}"
        )

    def of_keys(self, layers: Mapping[Any, int | str]) -> dict[Any, Any]:
        """Each key's device, given each key's layer."""
        return {key: self.device_of(layer) for key, layer in layers.items()}


def even(devices: Iterable[Any], layers: int, *, tied: bool = False) -> Placement:
    """Share `layers` layers out by count. The first devices take the remainder.

    Devices that would get no layer are left out. With no layers at all, the first one holds the
    input and the output.
    """
    layers = _count(layers, "the number of layers")
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise ArgumentTypeError(f"expected a list of devices, got {devices!r}")
    used = list(devices)[: max(layers, 1)]
    if not used:
        raise InvalidArgumentError("a placement needs at least one device")
    each, extra = divmod(layers, len(used))
    return Placement(((device, each + (at < extra)) for at, device in enumerate(used)), tied=tied)


def by_memory(
    capacities: Mapping[Any, int] | Iterable[tuple[Any, int]],
    layers: Iterable[int],
    *,
    input: int = 0,
    output: int = 0,
    tied: bool = False,
) -> Placement:
    """Share layers out by their bytes, over devices with these capacities in bytes, in order.

    The fullest device's share of its capacity is as small as any ordered split can make it.
    Among such splits, this is the one whose shares are closest together: it has the least sum
    of load² / capacity. Devices that get nothing are left out.

    `input` and `output` are those layers' bytes. A `tied` output lives with the input, and
    `output` is what it adds to it. Raises `LimitError` if no ordered split fits.
    """
    pairs = list(capacities.items() if isinstance(capacities, Mapping) else capacities)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ArgumentTypeError("capacities: expected {device: bytes} or (device, bytes) pairs")
    pairs = [(device, _count(size, f"the capacity of {device!r}")) for device, size in pairs]
    devices = [device for device, size in pairs if size]
    room = [size for _, size in pairs if size]
    if not devices:
        raise InvalidArgumentError("a placement needs at least one device with some capacity")
    if any(device in devices[:at] for at, device in enumerate(devices)):
        raise InvalidArgumentError("a device is listed twice, so its memory would count twice")

    hidden = {f"layer {at}": _count(size, f"layer {at}'s bytes") for at, size in enumerate(layers)}
    first, last = _count(input, "the input's bytes"), _count(output, "the output's bytes")
    if tied:
        first, last = first + last, 0
    # An end of no bytes is left out, so that it never claims a device to itself.
    head = {"the input and its tied output" if tied else "the input": first} if first else {}
    sizes = head | hidden | ({"the output": last} if last else {})

    offsets = [0, *accumulate(sizes.values())]
    if _furthest_cuts(offsets, room)[-1] < len(sizes):
        raise LimitError(f"the model does not fit: {_why_not(sizes, offsets, room)}")
    cuts = _balanced_cuts(offsets, room, _tightest_limits(offsets, room))

    def layers_before(cut: int) -> int:
        return min(max(cut - len(head), 0), len(hidden))

    stages = [
        (device, layers_before(stop) - layers_before(start))
        for device, (start, stop) in zip(devices, pairwise(cuts), strict=True)
        if start < stop
    ]
    return Placement(stages or [(devices[0], 0)], tied=tied)


def _furthest_cuts(offsets: list[int], limits: list[int]) -> list[int]:
    """Fill each device to its limit in turn. Device d gets the layers `cuts[d]:cuts[d + 1]`."""
    cuts = [0]
    for limit in limits:
        cuts.append(bisect_right(offsets, offsets[cuts[-1]] + limit) - 1)
    return cuts


def _tightest_limits(offsets: list[int], room: list[int]) -> list[int]:
    """Each device's bytes at the smallest share of capacity that still holds every layer."""
    # Two different shares are at least 1 / scale apart, so this search over integers is exact.
    scale = max(room) ** 2
    low, high = 0, scale
    while low < high:
        middle = (low + high) // 2
        limits = [middle * capacity // scale for capacity in room]
        if _furthest_cuts(offsets, limits)[-1] == len(offsets) - 1:
            high = middle
        else:
            low = middle + 1
    return [high * capacity // scale for capacity in room]


def _balanced_cuts(offsets: list[int], room: list[int], limits: list[int]) -> list[int]:
    """The cuts within `limits` with the least sum of load² / capacity: dynamic programming."""
    latest = _furthest_cuts(offsets, limits)
    earliest = [len(offsets) - 1]
    for limit in reversed(limits):
        earliest.insert(0, bisect_left(offsets, offsets[earliest[0]] - limit))

    positions = np.array(offsets, dtype=np.int64)
    cost = np.zeros(len(offsets))  # Of the devices so far, by where their layers stop.
    choices = []
    for device, (capacity, limit) in enumerate(zip(room, limits, strict=True)):
        stops = np.arange(earliest[device + 1], latest[device + 1] + 1)
        lowest = np.searchsorted(positions, positions[stops] - min(limit, offsets[-1]))
        highest = np.minimum(stops, latest[device])
        weight = max(room) / capacity
        starts = _best_starts(positions, cost, weight, stops, lowest, highest)
        cost[stops] = cost[starts] + weight * (positions[stops] - positions[starts]) ** 2.0
        choices.append(starts)

    cuts = [len(offsets) - 1]
    for starts, first_stop in zip(reversed(choices), reversed(earliest), strict=False):
        cuts.insert(0, int(starts[cuts[0] - first_stop]))
    return cuts


def _best_starts(
    positions: NDArray[np.int64],
    cost: NDArray[np.float64],
    weight: float,
    stops: NDArray[np.int64],
    lowest: NDArray[np.int64],
    highest: NDArray[np.int64],
) -> NDArray[np.int64]:
    """For each stop, the start from `lowest` to `highest` of least `cost + weight * load²`.

    The square is convex, so a later stop never has an earlier best start. Each pass settles the
    stops midway between those already settled, and tries only the starts between theirs.
    """
    count = len(stops)
    best = np.full(2 * count + 1, len(positions))  # Stop i is at i + 1; the rest bound nothing.
    best[0] = 0
    for step in (1 << bit for bit in reversed(range(count.bit_length()))):
        at = np.arange(step - 1, count, 2 * step)
        low = np.clip(best[at + 1 - step], lowest[at], highest[at])
        high = np.clip(best[at + 1 + step], low, highest[at])
        widths = high - low + 1
        firsts = np.cumsum(widths) - widths
        starts = np.arange(widths.sum()) + np.repeat(low - firsts, widths)
        loads = np.repeat(positions[stops[at]], widths) - positions[starts]
        totals = cost[starts] + weight * loads**2.0
        is_best = totals == np.repeat(np.minimum.reduceat(totals, firsts), widths)
        # On a tie, the latest start leaves the remainder to the first devices.
        best[at + 1] = np.maximum.reduceat(starts * is_best, firsts)
    return best[1 : count + 1]


def _why_not(sizes: dict[str, int], offsets: list[int], room: list[int]) -> str:
    name, size = max(sizes.items(), key=operator.itemgetter(1))
    if size > max(room):
        return f"{size:,} bytes for {name} are more than the largest device's {max(room):,}"
    if offsets[-1] > sum(room):
        return f"it needs {offsets[-1]:,} bytes, and the devices hold {sum(room):,} in all"
    left_over = list(sizes)[_furthest_cuts(offsets, room)[-1]]
    return (
        f"it needs {offsets[-1]:,} of the devices' {sum(room):,} bytes, but with whole layers "
        f"in this order no room is left for {left_over}"
    )


def _count(value: Any, what: str) -> int:
    """A whole number that is not negative. Floats such as 16e9 count if they are whole."""
    try:
        is_whole_float = isinstance(value, float | np.floating) and float(value).is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{what}: expected a whole number, got {value!r}") from None
    if number < 0:
        raise InvalidArgumentError(f"{what}: expected 0 or more, got {number}")
    return number
