"""The fast way to a group's addresses. It only accepts or declines; `any_groups` names faults."""

import sys
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from kvstore.arrays import cuda, intake
from kvstore.arrays.dtypes import Indices
from kvstore.arrays.intake import HOST
from kvstore.arrays.keys import KeySet
from kvstore.kernels import scan

Found: TypeAlias = tuple[Indices, tuple[int, ...], Any]  # addresses, devices, owners

_LIST, _NDARRAY = id(list), id(np.ndarray)
_shape, _dtype, _layout = attrgetter("shape"), attrgetter("dtype"), attrgetter("layout")


def addresses_if_uniform(keys: KeySet, values: list[Any], as_outs: bool) -> Found | None:
    """Accept packed arrays of one library that match their keys and are on the same devices."""
    first, width = values[0], 1
    nested = type(first) is list
    if nested:
        if not first:
            return None
        first, width = first[0], len(first)
    if type(first) is np.ndarray:
        addresses = np.empty((len(values), width), np.int64)
        expected = keys.plans.get("numpy")
        if expected is None:
            expected = keys.plans["numpy"] = _numpy_expectations(keys)
        flags = scan.WRITABLE if as_outs else scan.READABLE
        if scan.scan_arrays(id(values), _LIST, _NDARRAY, flags, expected, addresses):
            return addresses, (HOST,) * width, values
        return None

    if nested and (set(map(type, values)) != {list} or set(map(len, values)) != {width}):
        return None
    arrays = list(chain.from_iterable(values)) if nested else values
    if intake.is_tensor(first):
        return _tensors(keys, arrays, width)
    if isinstance(first, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _cupy_arrays(keys, arrays, width)
    return None


def _numpy_expectations(keys: KeySet) -> Indices:
    rows = [(id(spec.dtype), len(spec.shape), *spec.shape) for spec in keys.specs]
    return np.array(list(zip_longest(*rows, fillvalue=0)), np.int64).T.copy()


def _tensors(keys: KeySet, tensors: list[Any], width: int) -> Found | None:
    torch = sys.modules["torch"]
    tensor = torch.Tensor
    if not (
        set(map(type, tensors)) <= {tensor, torch.nn.Parameter}
        and set(map(_layout, tensors)) == {torch.strided}
        and _match(keys, tensors, width, torch)
        and all(map(tensor.is_contiguous, tensors))
        and not any(map(tensor.is_neg, tensors))
    ):
        return None
    if all(map(attrgetter("is_cpu"), tensors)):
        return _found(keys, list(map(tensor.data_ptr, tensors)), [HOST] * width, tensors)
    devices = list(map(tensor.get_device, tensors))
    if not all(map(attrgetter("is_cuda"), tensors)) or devices != devices[:width] * len(keys):
        return None
    for first in tensors[:width]:
        intake.view(first, "a tensor")  # orders CuPy's stream after PyTorch's, on that device
    return _found(keys, list(map(tensor.data_ptr, tensors)), devices[:width], tensors)


def _cupy_arrays(keys: KeySet, arrays: list[Any], width: int) -> Found | None:
    if not (
        set(map(type, arrays)) == {cuda.cupy().ndarray}
        and _match(keys, arrays, width, None)
        and all(map(attrgetter("flags.c_contiguous"), arrays))
    ):
        return None
    devices = list(map(attrgetter("device.id"), arrays))
    if devices != devices[:width] * len(keys):
        return None
    return _found(keys, list(map(attrgetter("data.ptr"), arrays)), devices[:width], arrays)


def _match(keys: KeySet, arrays: list[Any], width: int, torch: Any) -> bool:
    name = ("shapes and dtypes", width, torch)
    expected = keys.plans.get(name)
    if expected is None:
        specs = [spec for spec in keys.specs for _ in range(width)]
        dtypes = [getattr(torch, spec.dtype.name) if torch else spec.dtype for spec in specs]
        expected = keys.plans[name] = [spec.shape for spec in specs], dtypes
    return bool(expected == (list(map(_shape, arrays)), list(map(_dtype, arrays))))


def _found(keys: KeySet, addresses: list[int], devices: list[int], owners: Any) -> Found:
    return np.array(addresses, np.int64).reshape(len(keys), -1), tuple(devices), owners
