"""`create`: from a store's name to the store."""

import importlib
from typing import TYPE_CHECKING, Any

from kvstore.errors import InvalidArgumentError
from kvstore.settings import Settings

if TYPE_CHECKING:
    from kvstore.stores.base import KVStore

# Imported on demand, so that nobody waits for a library that their store does not use.
_CLASSES = {
    "local": "kvstore.stores.local.LocalStore",
    "device": "kvstore.stores.device.DeviceStore",
    "nccl": "kvstore.stores.device.NcclStore",
    "dist_sync": "kvstore.stores.remote.store.RemoteStore",
    "dist_async": "kvstore.stores.remote.store.AsyncStore",
    "dist_allreduce": "kvstore.stores.allreduce.store.AllreduceStore",
}
_MXNET_NAMES = {
    "dist": "dist_sync",
    "dist_device_sync": "dist_sync",
    "dist_sync_device": "dist_sync",
    "dist_device_async": "dist_async",
    "dist_async_device": "dist_async",
}


def create(name: str = "local", **settings: Any) -> "KVStore":
    """Make a store. A setting that is not given is read from `KVSTORE_` + its name in capitals."""
    name = str(name).strip().lower()
    path = _CLASSES.get(_MXNET_NAMES.get(name, name))
    if path is None:
        valid = ", ".join([*_CLASSES, *_MXNET_NAMES])
        raise InvalidArgumentError(f"unknown store {name!r}; valid: {valid}")
    checked = Settings.read(settings)
    if checked.placement is not None and name not in ("device", "nccl"):
        raise InvalidArgumentError(f"placement is for the device and nccl stores, not {name}")
    module, _, kind = path.rpartition(".")
    store: KVStore = getattr(importlib.import_module(module), kind)(name, checked)
    if checked.timeline is not None:
        from kvstore.stores.recording import record

        record(store, checked.timeline, checked.job)
    return store
