import os
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from e2b import Sandbox

from door import Door


def pytest_configure() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("an SDK could reach its default address from here; run scripts/test-e2b")
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("E2B_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def door() -> Iterator[Door]:
    with tempfile.TemporaryDirectory() as directory, closing(Door(Path(directory))) as door:
        door.start()
        os.environ.update(door.variables(door.key("free")))
        yield door
        assert "panicked" not in door.log()


@pytest.fixture
def sandbox(door: Door) -> Iterator[Sandbox]:
    """One in which nothing needs approval."""
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.fixture
def watched(door: Door) -> Iterator[Sandbox]:
    """One in which commands and ports do."""
    with Sandbox.create(api_key=door.key("watched")) as sandbox:
        yield sandbox


@pytest.fixture
def background() -> Iterator[ThreadPoolExecutor]:
    threads = ThreadPoolExecutor(16)
    yield threads
    threads.shutdown(wait=False)
