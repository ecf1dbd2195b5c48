"""Another framework's GPU tensor, with PyTorch's rules for sharing it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvstore.testing.fake_cupy.arrays import ndarray
from kvstore.testing.fake_cupy.memory import HostArray
from kvstore.testing.fake_cupy.streams import Stream


class ForeignTensor:
    """Its framework works on `stream`, which CuPy knows nothing about."""

    def __init__(self, array: ndarray, stream: Stream, requires_grad: bool) -> None:
        self._array = array
        self.stream, self.requires_grad = stream, requires_grad
        self.shape, self.dtype = array.shape, array.dtype

    def detach(self) -> "ForeignTensor":
        return ForeignTensor(self._array, self.stream, requires_grad=False)

    def set(self, host: ArrayLike) -> None:
        """Overwrite the values, as pending work on the framework's stream."""
        self._array.set(np.asarray(host, self.dtype), self.stream)

    def get(self) -> HostArray:
        """Read the values on the framework's stream."""
        return self._array.get(self.stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> ndarray:
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        with self._array.device, self.stream:
            return self._array.__dlpack__(stream=stream)

    def through_cuda_array_interface(self) -> ndarray:
        """What `cupy.asarray` gets: a view that is not ordered after anything."""
        if self.requires_grad:
            raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad")
        return self._array._view(self._array._host)
