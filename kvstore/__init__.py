"""An MXNet-style key-value parameter store: `create` one, then `push` and `pull`."""

import importlib
from typing import TYPE_CHECKING, Any

from kvstore import initializer, lr_scheduler, optimizer
from kvstore.arrays.sparse import RowSparse
from kvstore.errors import (
    ArgumentTypeError,
    AuthenticationError,
    CheckpointError,
    CheckpointNotFoundError,
    DeviceError,
    DuplicateKeyError,
    InvalidArgumentError,
    KVStoreError,
    LimitError,
    PeerLostError,
    ProtocolError,
    RolledBackError,
    ServerError,
    StoreClosedError,
    UnavailableError,
    UnknownKeyError,
    UnsupportedError,
    WaitTimeoutError,
)
from kvstore.factory import create

if TYPE_CHECKING:
    from kvstore.stores.base import KVStore
    from kvstore.stores.dispatch import Handle

__all__ = [
    "ArgumentTypeError",
    "AuthenticationError",
    "CheckpointError",
    "CheckpointNotFoundError",
    "DeviceError",
    "DuplicateKeyError",
    "Handle",
    "InvalidArgumentError",
    "KVStore",
    "KVStoreError",
    "LimitError",
    "PeerLostError",
    "ProtocolError",
    "RolledBackError",
    "RowSparse",
    "ServerError",
    "StoreClosedError",
    "UnavailableError",
    "UnknownKeyError",
    "UnsupportedError",
    "WaitTimeoutError",
    "create",
    "initializer",
    "lr_scheduler",
    "optimizer",
]

# These load numba or PyTorch, so they are imported on first use.
_LAZY_CLASSES = {"KVStore": "kvstore.stores.base", "Handle": "kvstore.stores.dispatch"}
_LAZY_MODULES = ("collective", "parallel", "placement", "testing", "torch")


def __getattr__(name: str) -> Any:
    if name in _LAZY_CLASSES:
        return getattr(importlib.import_module(_LAZY_CLASSES[name]), name)
    if name in _LAZY_MODULES:
        return importlib.import_module(f"kvstore.{name}")
    raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
