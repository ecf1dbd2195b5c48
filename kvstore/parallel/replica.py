"""One device's part in a trainer: its copy of the parameters, and its weighted gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kvstore.arrays import cuda, intake
from kvstore.arrays.dtypes import FLOAT64
from kvstore.arrays.intake import HOST, Array
from kvstore.arrays.keys import Key
from kvstore.errors import ArgumentTypeError, InvalidArgumentError
from kvstore.parallel.batches import Batch, map_arrays
from kvstore.stores.base import KVStore


class Replica:
    """`arrays` are the parameters and `sent` their gradients. Last in each is the loss."""

    def __init__(
        self, kv: KVStore, device: int, first: Mapping[Key, Array], is_named: bool
    ) -> None:
        self.device = device
        self._keys = list(first)
        self._is_named = is_named
        kinds = [*((array.shape, array.dtype) for array in first.values()), ((1,), FLOAT64)]
        self.arrays, self.sent = (
            [kv.empty(*kind) if device == HOST else intake.empty(*kind, device) for kind in kinds]
            for _ in range(2)
        )
        self._views = [_read_only(array) for array in self.arrays[:-1]]

    @property
    def params(self) -> Any:
        """In the form in which they were given."""
        if self._is_named:
            return dict(zip(self._keys, self._views, strict=True))
        return list(self._views)

    def call(self, function: Callable[[Any, Batch], Any], piece: Batch) -> Any:
        """`function(params, piece)`, with the piece's arrays on this device, which is current."""
        return function(self.params, map_arrays(self._moved, piece))

    def compute(self, function: Callable[[Any, Batch], Any], piece: Batch, weight: float) -> None:
        """Fill `sent` with `weight` times a piece's gradients and loss; with no piece, zeros."""
        if piece is None:
            for array in self.sent:
                array.fill(0)
            return
        result = self.call(function, piece)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentTypeError("loss_and_gradients must return a pair: (loss, gradients)")
        library = np if self.device == HOST else cuda.cupy()
        for key, gradient, out in zip(self._keys, self._listed(result[1]), self.sent, strict=False):
            gradient = intake.view(gradient, f"the gradient of {key!r}")
            if gradient.shape != out.shape or intake.device_of(gradient) != self.device:
                raise InvalidArgumentError(
                    f"the gradient of {key!r}: expected {_describe(out)}, got {_describe(gradient)}"
                )
            library.multiply(gradient, weight, out=out, casting="unsafe")
        self.sent[-1].fill(weight * as_number(result[0], "the loss"))

    def wait(self) -> None:
        """Until the GPU is done, so that its time is counted as compute."""
        if self.device != HOST:
            cuda.cupy().cuda.get_current_stream().synchronize()

    def _listed(self, gradients: Any) -> Sequence[Array]:
        if isinstance(gradients, Mapping):
            if odd := gradients.keys() ^ set(self._keys):
                names = ", ".join(sorted(map(repr, odd)))
                raise InvalidArgumentError(f"the gradients and the parameters differ in {names}")
            return [gradients[key] for key in self._keys]
        if self._is_named or not isinstance(gradients, list | tuple):
            form = "dict" if self._is_named else "list"
            raise ArgumentTypeError(f"the gradients must be a {form}, like the parameters")
        if len(gradients) != len(self._keys):
            raise InvalidArgumentError(
                f"expected {len(self._keys)} gradients, one per parameter, got {len(gradients)}"
            )
        return gradients

    def _moved(self, array: Any) -> Any:
        if not hasattr(array, "__dlpack_device__"):
            return array
        view = intake.view(array, "a batch")
        return intake.converted(view, view.dtype, self.device)


def on_host(value: Any, subject: str) -> Any:
    is_array = hasattr(value, "__dlpack_device__")
    return intake.to_host(intake.view(value, subject)) if is_array else np.asarray(value)


def as_number(value: Any, subject: str) -> float:
    array = on_host(value, subject)
    if array.size != 1 or array.dtype.kind in "OSU":
        got = f"shape {array.shape}" if array.size != 1 else repr(value)
        raise ArgumentTypeError(f"{subject} must be one number, the batch's mean; got {got}")
    return float(array.item())


def _read_only(array: Array) -> Array:
    """A change to a copy would be lost at the next step."""
    view = array.view()
    if isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view


def _describe(array: Array) -> str:
    return f"shape {array.shape} on {intake.device_name(intake.device_of(array))}"
