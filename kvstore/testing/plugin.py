"""The pytest plugin, loaded through the `pytest11` entry point."""

from collections.abc import Iterator

import pytest

from kvstore import testing


@pytest.fixture
def fake_gpus(request: pytest.FixtureRequest) -> Iterator[testing.FakeGpus]:
    """Four fake GPUs. Parametrize with `indirect=True` for another number."""
    with testing.fake_gpus(getattr(request, "param", 4)) as gpus:
        yield gpus
