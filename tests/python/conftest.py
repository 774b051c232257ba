import signal
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import Browser

from connected import Setting
from console import Organization, chromium
from harness import ENABLED, Daemon, delegated_cgroup
from host import Host
from mcp_server import MODERN
from sandboxd import Client, Session
from sdks import typescript_project

StartDaemon = Callable[..., Daemon]


def pytest_configure() -> None:
    # A script's background job starts with SIGINT ignored, which the tests and their programs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # This comes before the workers start, while this process is alone in its group.
    delegated_cgroup()


@contextmanager
def _daemons() -> Iterator[StartDaemon]:
    with ExitStack() as stack:

        def start(config: str = "", *flags: str) -> Daemon:
            # pytest's own directories can be too long for a socket's path.
            daemon = Daemon(Path(stack.enter_context(tempfile.TemporaryDirectory())), config, *flags)
            stack.callback(lambda: print(f"the end of the daemon's log:\n{daemon.log()[-4000:]}"))
            stack.callback(daemon.close)
            daemon.start()
            return daemon

        yield start


@pytest.fixture
def start_daemon() -> Iterator[StartDaemon]:
    """`start_daemon(config, *flags)` gives a running daemon, which is stopped after the test."""
    with _daemons() as start:
        yield start


@pytest.fixture(scope="module")
def start_module_daemon() -> Iterator[StartDaemon]:
    """The same, for a daemon that a module's tests share."""
    with _daemons() as start:
        yield start


@pytest.fixture
def daemon(start_daemon: StartDaemon) -> Daemon:
    """One whose commands need no approval. A module may override this, for `client` and `session` too."""
    return start_daemon(ENABLED)


@pytest.fixture
def client(daemon: Daemon) -> Iterator[Client]:
    with Client(daemon.addr) as client:
        yield client


@pytest.fixture
def session(client: Client) -> Session:
    return client.open("test")


@pytest.fixture
def set_up(start_daemon: StartDaemon, tmp_path: Path) -> Iterator[Callable[..., Setting]]:
    """`set_up(version, keys, config)` gives a daemon with a connection, whose table gets `keys`."""
    with ExitStack() as stack:
        yield lambda version=MODERN, keys="", config="": Setting(stack, start_daemon, tmp_path, version, keys, config)


@pytest.fixture
def host() -> Iterator[Host]:
    """Needs root."""
    with ExitStack() as stack:
        yield Host(stack)


@pytest.fixture
def background() -> Iterator[ThreadPoolExecutor]:
    """For a call that blocks while the test goes on."""
    threads = ThreadPoolExecutor(16)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture(autouse=True)
def _no_inherited_daemon(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    """No test may reach a daemon that it did not start."""
    monkeypatch.setenv("SANDBOXD_ADDR", f"unix:{tmp_path}/none")
    monkeypatch.delenv("SANDBOXD_TOKEN", raising=False)
    monkeypatch.delenv("SANDBOXD_CA", raising=False)


@pytest.fixture(scope="session")
def node_project(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return typescript_project(tmp_path_factory.mktemp("node"))


@pytest.fixture(scope="session")
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    """For no longer than a module, since Playwright holds this thread's event loop meanwhile."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def org(daemon: Daemon, browser: Browser) -> Iterator[Organization]:
    with Organization(daemon, browser) as org:
        yield org
        assert not org.mishaps
