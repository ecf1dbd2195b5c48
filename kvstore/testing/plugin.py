"""The pytest plugin, loaded through the `pytest11` entry point."""

from collections.abc import Iterator

import pytest

from kvstore import testing


@pytest.fixture
def fake_gpus(request: pytest.FixtureRequest) -> Iterator[testing.FakeGpus]:
    """Four fake GPUs. Parametrize with `indirect=True` for another number."""
    try:
        with testing.fake_gpus(getattr(request, "param", 4)) as gpus:
            yield gpus
    except testing.GpuMisuse as misuse:
        # pytest stops tearing down at a BaseException, which would fail every later test too.
        raise AssertionError(f"GPU misuse: {misuse}") from misuse
