"""Makes the fake importable as `cupy` and `cupyx`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import numpy as np

from kvstore.testing.fake_cupy import arrays, functions, kernels, nccl, runtime, streams


def _package(name: str, like: ModuleType | None = None, /, **members: Any) -> ModuleType:
    """A package of `members`. For other names, the functions of `like` run as kernels."""

    def from_numpy(attribute: str) -> Any:
        if attribute.startswith("_") or not hasattr(like, attribute):
            raise AttributeError(f"the fake {name} has no attribute {attribute!r}")
        value = getattr(like, attribute)
        is_function = callable(value) and not isinstance(value, type)
        return partial(arrays.apply, value) if is_function else value

    package = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(package).pop("__file__", None)  # `inspect` walks all modules, and fails on a None there
    vars(package).update(members, __getattr__=from_numpy)
    return package


def _pick(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _build() -> dict[str, ModuleType]:
    cuda = _package(
        "cupy.cuda",
        nccl=nccl,
        runtime=runtime,
        Memory=functions.Memory,
        is_available=lambda: True,
        **_pick(streams, "Device Event Stream get_current_stream"),
    )
    linalg = _package("cupy.linalg", np.linalg)
    cupy = _package(
        "cupy",
        np,
        __version__="14.0.0+fake",
        cuda=cuda,
        linalg=linalg,
        random=_package("cupy.random", np.random),
        is_available=cuda.is_available,
        ndarray=arrays.ndarray,
        RawKernel=kernels.RawKernel,
        **_pick(functions, "array asarray ascontiguousarray asnumpy copyto empty empty_like"),
        **_pick(functions, "from_dlpack get_array_module zeros_like"),
    )
    cupyx = _package("cupyx", **_pick(functions, "empty_pinned zeros_pinned"))
    packages = {package.__name__: package for package in (cupy, cuda, linalg, cupy.random, cupyx)}
    return packages | {"cupy.cuda.nccl": nccl, "cupy.cuda.runtime": runtime}


def _remove_cupy() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in ("cupy", "cupyx")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def installed() -> Iterator[None]:
    hidden = _remove_cupy()
    sys.modules.update(_build())
    try:
        yield
    finally:
        _remove_cupy()
        sys.modules.update(hidden)
