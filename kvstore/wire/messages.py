"""Translates between the library's objects and the messages of `proto/kvstore.proto`."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from kvstore import errors
from kvstore.arrays.dtypes import BY_NAME, NAMES
from kvstore.arrays.keys import Key, KeySpec, checked_key
from kvstore.initializer import Initializer
from kvstore.optimizer.base import Description
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.limits import MAX_DIMENSIONS, MAX_OPTIMIZER_BYTES

SERVICE = "kvstore.v1.KVStore"
ATTACH_METADATA = "kvstore-attach-bin"
ERROR_METADATA = "kvstore-error-bin"

T = TypeVar("T")

_ERROR_LENGTH = 2000
_ERRORS: dict[Any, type[errors.KVStoreError]] = {
    pb.Error.INVALID_ARGUMENT: errors.InvalidArgumentError,
    pb.Error.WRONG_TYPE: errors.ArgumentTypeError,
    pb.Error.UNKNOWN_KEY: errors.UnknownKeyError,
    pb.Error.DUPLICATE_KEY: errors.DuplicateKeyError,
    pb.Error.LIMIT: errors.LimitError,
    pb.Error.PROTOCOL: errors.ProtocolError,
    pb.Error.PEER_LOST: errors.PeerLostError,
    pb.Error.SERVER_LOST: errors.ServerError,
    pb.Error.CHECKPOINT: errors.CheckpointError,
    pb.Error.ROLLED_BACK: errors.RolledBackError,
}
_CODES = {kind: code for code, kind in _ERRORS.items()}


def error_message(error: BaseException) -> pb.Error:
    code = _CODES.get(type(error))  # type: ignore[arg-type]
    text = str(error) if code else ": ".join(filter(None, [type(error).__name__, str(error)]))
    return pb.Error(code=code, message=text[:_ERROR_LENGTH].encode(errors="replace").decode())


def read_error(message: pb.Error) -> errors.KVStoreError:
    """Another process chose its text, so that is made one line with no control characters."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message.message[:_ERROR_LENGTH])
    return _ERRORS.get(message.code, errors.ServerError)(text)


def key_name(key: Key, **fields: Any) -> pb.Key:
    return pb.Key(text=key, **fields) if isinstance(key, str) else pb.Key(number=key, **fields)


def read_key_name(message: pb.Key) -> Key:
    return checked_key(message.text if message.HasField("text") else message.number)


def key_message(
    spec: KeySpec, bounds: Iterable[int], rule: Initializer | None = None, **fields: Any
) -> pb.Key:
    _check_shape(spec.key, spec.shape)
    if rule is not None:
        fields["initializer"] = pb.Initializer(
            distribution=rule.distribution, offset=rule.offset, scale=rule.scale, seed=rule.seed
        )
    dtype, assign = NAMES[spec.dtype].upper(), not spec.optimize
    return key_name(spec.key, shape=spec.shape, dtype=dtype, assign=assign, bounds=bounds, **fields)


def read_spec(message: pb.Key) -> KeySpec:
    key, shape = read_key_name(message), tuple(message.shape)
    if message.dtype not in pb.DType.values():
        raise errors.ArgumentTypeError(f"key {key!r}: unknown dtype number {message.dtype}")
    _check_shape(key, shape)
    return KeySpec(key, shape, BY_NAME[pb.DType.Name(message.dtype).lower()], not message.assign)


def _check_shape(key: Key, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 2**59:
        raise errors.LimitError(f"key {key!r}: the shape {shape[:MAX_DIMENSIONS]} is too large")


def read_initializer(message: pb.Key, spec: KeySpec) -> Initializer | None:
    if not message.HasField("initializer"):
        return None
    rule = message.initializer
    return Initializer(
        rule.distribution, spec.shape, spec.dtype, rule.offset, rule.scale, rule.seed
    )


def optimizer_message(description: Description) -> pb.Optimizer:
    message = pb.Optimizer(name=description.name)
    for name, value in description.hyperparameters.items():
        field = message.hyperparameters[name]
        if isinstance(value, bool):
            field.flag = value
        elif value is not None:
            field.number = value
    for listed, factors in (
        (message.lr_mult, description.lr_mult),
        (message.wd_mult, description.wd_mult),
    ):
        listed.extend(pb.Multiplier(key=key_name(key), factor=x) for key, x in factors.items())
    _check_size(message)
    return message


def _check_size(message: pb.Optimizer) -> None:
    if (size := message.ByteSize()) > MAX_OPTIMIZER_BYTES:
        raise errors.LimitError(
            f"the optimizer, with its lr_mult and wd_mult, takes {size:,} bytes; "
            f"the limit is {MAX_OPTIMIZER_BYTES:,}"
        )


def read_optimizer(message: pb.Optimizer) -> Description:
    _check_size(message)
    hyperparameters = {
        name: getattr(field, kind) if (kind := field.WhichOneof("value")) else None
        for name, field in message.hyperparameters.items()
    }
    lr_mult, wd_mult = (
        {read_key_name(item.key): item.factor for item in listed}
        for listed in (message.lr_mult, message.wd_mult)
    )
    return Description(message.name, hyperparameters, lr_mult, wd_mult)


def header_sized(items: list[T]) -> Iterator[list[T]]:
    """Batches of keys few enough for one header, however long their names and shapes."""
    return (items[start : start + 1024] for start in range(0, len(items), 1024))
