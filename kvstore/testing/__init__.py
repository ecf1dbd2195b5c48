"""Test GPU code without a GPU."""

from kvstore.testing import sweep_emulator  # noqa: F401 (importing it registers it)
from kvstore.testing.fake_cupy.kernels import Launch, emulator
from kvstore.testing.fake_cupy.ordering import GpuMisuse
from kvstore.testing.gpus import FakeGpu, FakeGpus, fake_gpus

__all__ = ["FakeGpu", "FakeGpus", "GpuMisuse", "Launch", "emulator", "fake_gpus"]
