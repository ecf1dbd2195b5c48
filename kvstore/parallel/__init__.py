"""Data-parallel training of any function of arrays, over devices and workers."""

from kvstore.parallel.data import DataSource
from kvstore.parallel.devices import available_gpus
from kvstore.parallel.timings import Timings
from kvstore.parallel.trainer import Trainer

__all__ = ["DataSource", "Timings", "Trainer", "available_gpus"]
