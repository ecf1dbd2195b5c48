"""Data-parallel training of any function of arrays, over devices and workers."""

from kvstore.parallel.devices import available_gpus

__all__ = ["available_gpus"]
