"""The pytest plugin."""

from collections.abc import Iterator

import pytest

from sagas.testing.sandbox import Sandbox


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    """While it is in use, every saga that the test starts runs in memory, on a virtual clock."""
    with Sandbox() as box:
        yield box
    box.engine.release()
