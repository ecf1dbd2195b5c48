"""The only way in to CuPy and NCCL.

Call these at each use, and keep nothing that they return in a global: `fake_gpus` swaps the
modules for the length of a block.
"""

import importlib
from typing import Any

from kvstore.errors import UnavailableError

_INSTALL = (
    "From the kvstore source directory, run `pip install '.[cuda12]'` (`'.[cuda13]'` for CUDA 13)."
)


def cupy() -> Any:
    """The `cupy` module, on a machine with a GPU that it can use."""
    try:
        module = importlib.import_module("cupy")
    except ImportError as error:
        raise UnavailableError(
            f"GPU support needs CuPy, which cannot be imported ({error}). {_INSTALL}"
        ) from error
    try:
        # Raises, rather than returning 0, where there is no GPU.
        module.cuda.runtime.getDeviceCount()
    except module.cuda.runtime.CUDARuntimeError as error:
        raise UnavailableError(
            f"CuPy found no usable NVIDIA GPU or driver ({error}). Check that `nvidia-smi` lists a "
            "GPU, that CUDA_VISIBLE_DEVICES does not hide it, and that the driver supports the "
            "installed extra (`cuda12` or `cuda13`). To run without a GPU, use the 'local' store "
            "or kvstore.testing.fake_gpus."
        ) from error
    return module


def nccl() -> Any:
    """The `cupy.cuda.nccl` module, with its library loaded."""
    cupy()
    module = importlib.import_module("cupy.cuda.nccl")
    if not module.available:
        raise UnavailableError(f"CuPy cannot find the NCCL library (libnccl.so.2). {_INSTALL}")
    return module
