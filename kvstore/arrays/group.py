"""Turns the keys and arrays of a call into checked groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore.arrays import cuda, intake
from kvstore.arrays.dtypes import Indices, supported
from kvstore.arrays.intake import HOST, Array
from kvstore.arrays.keys import Directory, Key, KeySet, KeySpec, checked_key
from kvstore.arrays.uniform import addresses_if_uniform
from kvstore.errors import ArgumentTypeError, InvalidArgumentError
from kvstore.kernels import scan


@dataclass(slots=True)
class Group:
    """Distinct keys, each with one packed array of its own shape and dtype on each of `devices`."""

    keys: KeySet
    addresses: Indices  # a row for each key, a column for each of `devices`
    devices: tuple[int, ...]  # HOST or GPU numbers; a device may repeat
    owners: Any  # keeps the memory alive
    streams: dict[int, Any]  # the caller's current stream on each GPU
    stand_ins: Sequence[tuple[Array, Array]] = ()  # (an `out`, the packed array used for it)

    @property
    def on_host(self) -> bool:
        return not self.streams

    def deliver(self) -> None:
        """Copy results from the stand-ins to the caller's arrays."""
        for out, stand_in in self.stand_ins:
            intake.assign(out, stand_in)


def per_device(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def current_streams(devices: Sequence[int]) -> dict[int, Any]:
    streams = {}
    for device in devices:
        if device != HOST:
            with intake.on_device(device):
                streams[device] = cuda.cupy().cuda.get_current_stream()
    return streams


def uniform_group(
    directory: Directory, keys: tuple[Any, ...], values: list[Any], as_outs: bool
) -> Group | None:
    """The usual call, at speed: distinct keys whose arrays can all be used as they are."""
    if not keys:
        return None
    chosen = directory.recall(keys)
    if chosen is None:
        keys = tuple(map(checked_key, keys))
        if len(set(keys)) < len(keys):
            return None
        chosen = directory.select(keys)
    found = addresses_if_uniform(chosen, values, as_outs)
    if found is None:
        return None
    addresses, devices, owners = found
    streams = {} if devices[0] == HOST else current_streams(devices)
    return Group(chosen, addresses, devices, owners, streams)


def any_groups(
    directory: Directory,
    keys: Sequence[Any],
    values: Sequence[Any],
    as_outs: bool,
    stand_in_for_all: bool = False,
) -> list[Group]:
    """Check each array, and make one group for each list of devices that occurs.

    The arrays of a repeated key are joined. A strided input is copied; an `out` that is strided
    or of another dtype gets a stand-in.
    """
    views: dict[Key, list[Array]] = {}
    for key, value in zip(keys, values, strict=True):
        spec = directory[key]
        if not per_device(value):
            raise InvalidArgumentError(f"key {spec.key!r}: expected an array, got an empty list")
        views.setdefault(spec.key, []).extend(
            checked_view(spec, array, spec.shape, as_outs) for array in per_device(value)
        )

    by_devices: dict[tuple[int, ...], list[Key]] = {}
    for key, arrays in views.items():
        by_devices.setdefault(tuple(map(intake.device_of, arrays)), []).append(key)

    groups = []
    for devices, members in by_devices.items():
        chosen = directory.select(tuple(members))
        used, stand_ins = [], []
        for spec in chosen.specs:
            for device, array in zip(devices, views[spec.key], strict=True):
                if not as_outs:
                    used.append(intake.packed(array))
                elif array.dtype == spec.dtype and intake.is_packed(array) and not stand_in_for_all:
                    used.append(array)
                else:
                    used.append(intake.empty(spec.shape, spec.dtype, device))
                    stand_ins.append((array, used[-1]))
        addresses = np.array(list(map(intake.address_of, used)), np.int64).reshape(len(chosen), -1)
        groups.append(Group(chosen, addresses, devices, used, current_streams(devices), stand_ins))
    return groups


def checked_view(spec: KeySpec, array: Array, shape: tuple[int, ...], as_out: bool) -> Array:
    """A view of `array`, which must have `shape` and suit the key."""
    subject = f"key {spec.key!r}"
    view = intake.view(array, subject)
    if view.shape != shape:
        raise InvalidArgumentError(f"{subject}: expected shape {shape}, got {view.shape}")
    if not as_out:
        if view.dtype != spec.dtype:
            raise ArgumentTypeError(f"{subject}: expected dtype {spec.dtype}, got {view.dtype}")
        return view
    if view.dtype != spec.dtype and view.dtype.kind not in "fiu":
        supported(view.dtype, f"{subject}: out")
    if not getattr(view.flags, "writeable", True):
        raise InvalidArgumentError(f"{subject}: out is read-only")
    if view.size and any(n > 1 and not step for n, step in zip(shape, view.strides, strict=True)):
        raise InvalidArgumentError(f"{subject}: out is broadcast, so its elements share memory")
    return view


def outs_clash(pushes: Sequence[Group], pulls: Sequence[Group]) -> bool:
    """Whether an `out` overlaps another array of the call, other than exactly and for one key."""
    groups = [*pushes, *pulls]
    # The verdict depends on the numbers alone, so it holds whenever all of them recur.
    numbers = [(group.keys, group.addresses.tobytes()) for group in groups]
    plans, name = pulls[0].keys.plans, ("clash", len(pushes))
    if plans.get(name) == numbers:
        return False
    starts = np.concatenate([group.addresses.ravel() for group in groups])
    sizes = np.concatenate([group.keys.sizes.repeat(len(group.devices)) for group in groups])
    owners = np.concatenate([group.keys.numbers.repeat(len(group.devices)) for group in groups])
    reads = sum(group.addresses.size for group in pushes)
    if scan.clashes(starts.argsort(), starts, sizes, owners, reads):
        return True
    plans[name] = numbers
    return False


def joined(directory: Directory, groups: Sequence[Group]) -> Group:
    """One group from several that have the same devices and streams, and no key in common."""
    keys = directory.select(tuple([key for group in groups for key in group.keys.keys]))
    addresses = np.concatenate([group.addresses for group in groups])
    stand_ins = [pair for group in groups for pair in group.stand_ins]
    return Group(keys, addresses, groups[0].devices, groups, groups[0].streams, stand_ins)
