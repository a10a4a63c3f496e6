import contextlib
import itertools
import os

import pytest
from hypothesis import settings

import tensorhold
from tests import gpus
from tests.proxy import Proxy
from tests.servers import Server
from tests.terminals import cli  # noqa: F401

gpus.prepare_environment()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--transport", choices=["http", "grpc"], default="http", help="what the clients speak")


def pytest_configure(config):
    Server.transport = config.getoption("transport")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test may find, or disturb, a server that the developer runs."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in [variable for variable in os.environ if variable.startswith("TENSORHOLD_")]:
            patch.delenv(variable)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("share")))
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server that the tests share. Each uses names of its own."""
    with Server(tmp_path_factory.mktemp("shared")) as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    """Starts servers for tests that stop, damage or measure them."""
    started = []

    def start(folder=None, **options):
        started.append(Server(folder or tmp_path / f"server{len(started)}", **options))
        return started[-1].start()

    yield start
    for running in started:
        running.remove()


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture
def name():
    return f"test/{next(_numbers)}"


@pytest.fixture
def round_trip(client, name):
    def save_and_load(state, **options):
        client.save(state, name)
        return client.load(name, **options)

    return save_and_load


@pytest.fixture
def proxy(server):
    """A way to the shared server on which calls can be counted and broken."""
    with contextlib.closing(Proxy(server)) as running:
        running.client = tensorhold.Client(running.url, token=server.token, timeout=20)
        yield running
        running.client.close()
