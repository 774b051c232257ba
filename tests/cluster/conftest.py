from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from nodes import Cluster
from services import ObjectStore, Postgres, running


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    with running(Postgres("fsync=off", "max_connections=300")) as postgres:
        yield postgres


# It takes no write in its first 15 seconds, so it starts before the tests that do not need it.
@pytest.fixture(scope="session", autouse=True)
def objects() -> Iterator[ObjectStore]:
    with running(ObjectStore()) as objects:
        yield objects


@pytest.fixture
def new_cluster(postgres: Postgres, objects: ObjectStore) -> Iterator[Callable[..., Cluster]]:
    """`new_cluster(config, **timing)` gives one with an empty database and no nodes."""
    with ExitStack() as stack:
        yield lambda config="", **timing: stack.enter_context(Cluster(postgres, objects, config, **timing))


@pytest.fixture
def background() -> Iterator[ThreadPoolExecutor]:
    """For calls that block while the test goes on."""
    threads = ThreadPoolExecutor(32)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture(autouse=True)
def _no_inherited_token(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("SANDBOXD_TOKEN", raising=False)
