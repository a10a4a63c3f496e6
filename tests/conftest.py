import contextlib
import functools
import itertools
import os
from importlib.util import find_spec

import pytest
from hypothesis import settings

import tensorhold
from tensorhold_server.settings import Settings
from tests import gpus, parts, retaining
from tests.faults.soaking import cases, figures, pytest_terminal_summary  # noqa: F401
from tests.proxy import Proxy
from tests.servers import Server, require
from tests.terminals import cli  # noqa: F401

gpus.prepare_environment()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--transport", choices=["http", "grpc"], default="http", help="what the clients speak")
    parser.addoption("--cluster", action="store_true", help="test on two servers, PostgreSQL and S3")
    parser.addoption("--soak", type=int, default=0, metavar="KILLS", help="run the fault tests in full")
    parser.addoption("--long", action="store_true", help="run the tests of inputs and load at length")
    parser.addoption("--part", choices=["main", "paddle"], help="run only this part of the tests")


def pytest_configure(config):
    Server.transport = config.getoption("transport")


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        if config.option.part not in (None, parts.part_of(item)):
            return False
        if item.get_closest_marker("long") and not config.option.long:
            return False
        is_for_clusters = item.path.name.startswith("test_cluster")
        if config.option.transport == "grpc" and {"server", "start_server"}.isdisjoint(item.fixturenames):
            return False
        if is_for_clusters or not config.option.cluster:
            return is_for_clusters == config.option.cluster
        is_local = item.get_closest_marker("one_machine") or "start_server" in item.fixturenames
        return not is_local and not {"server", "store"}.isdisjoint(item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup(item):
    if parts.part_of(item) == "paddle":
        require(find_spec("paddle"), "this Python has no Paddle; `make test` runs the test on one that has")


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


@pytest.fixture(scope="session", autouse=True)
def backends(request, tmp_path_factory, _own_environment):
    """With --cluster, PostgreSQL and S3. The stores that tests open in their own process use them too."""
    if not request.config.option.cluster:
        yield None
        return
    from tests.clusters import running_backends  # `make test-gpu` may lack the cluster's libraries

    with running_backends(tmp_path_factory.mktemp("minio")) as running, pytest.MonkeyPatch.context() as patch:
        settings_for = functools.cache(lambda folder: Settings(folder, **running.new_store()))
        patch.setattr(retaining, "settings_for", settings_for)
        yield running


@pytest.fixture(scope="session")
def server(tmp_path_factory, backends):
    """A server that the tests share. Each uses names of its own."""
    folder = tmp_path_factory.mktemp("shared")
    with backends.cluster(folder) if backends else Server(folder) as running:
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
def is_long(request):
    return request.config.option.long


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
        running.client = tensorhold.Client(running.url, token=server.token, timeout=20, connections=4)
        yield running
        running.client.close()
