"""The devices that a trainer computes on."""

import operator
from collections.abc import Iterable
from typing import Any

from kvstore.arrays import cuda
from kvstore.arrays.intake import HOST
from kvstore.errors import ArgumentTypeError, InvalidArgumentError, UnavailableError


def available_gpus() -> list[Any]:
    """A `cupy.cuda.Device` for each GPU, real or fake. Empty without CuPy or a GPU."""
    try:
        cupy = cuda.cupy()
    except UnavailableError:
        return []
    return [cupy.cuda.Device(number) for number in range(cupy.cuda.runtime.getDeviceCount())]


def device_numbers(devices: Iterable[Any]) -> list[int]:
    """Read a list of "cpu", "cuda:N", GPU numbers or device objects."""
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise ArgumentTypeError(
            f'devices is a list, such as ["cpu"] * 2 or [0, 1]; got {devices!r}'
        )
    numbers = [_number(device) for device in devices]
    if not numbers:
        raise InvalidArgumentError('devices is empty; to use the host, give ["cpu"]')
    return numbers


def _number(device: Any) -> int:
    name = str(device).strip().lower()
    if name == "cpu":
        return HOST
    try:
        is_named = name.startswith("cuda:")
        number = int(name[5:]) if is_named else operator.index(getattr(device, "id", device))
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f'a device is "cpu", "cuda:N", a GPU number or a CuPy device; got {device!r}'
        ) from None
    count = cuda.cupy().cuda.runtime.getDeviceCount()
    if not 0 <= number < count:
        raise InvalidArgumentError(f"there is no GPU {number}; this machine has {count}")
    return number
