import gc
import os
from contextlib import ExitStack, closing, nullcontext
from functools import cache

import pytest
from hypothesis import settings

from sagas.runtime import registry
from sagas.store import schema
from sagas.store.database import Database
from tests.support import servers
from tests.support.cluster import Cluster, clean_environment
from tests.support.forkserver import ForkServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in os.environ.keys() - clean_environment().keys():
    del os.environ[name]


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its processes import everything for themselves")


def pytest_collection_finish():
    # Scanning all that the tests import can stop this process for longer than their short lease.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"CI skips nothing. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def forget_sagas():
    """Those that a test defines, which a later one would find, or find in place of its own."""
    before, places = dict(registry.sagas), dict(registry._defined_at)
    yield
    for name in registry.sagas.keys() - before.keys() - registry._defined_at.keys():
        del registry.sagas[name]
    for name, saga in before.items():
        if registry._defined_at.get(name) is places.get(name):  # or else a module has defined it
            registry.sagas[name] = saga


@pytest.fixture(scope="session")
def fork_server():
    with closing(ForkServer()) as server:
        yield server


@pytest.fixture(autouse=True)
def fork_unless_cold(request, fork_server):
    with nullcontext() if request.node.get_closest_marker("cold") else fork_server.in_use():
        yield


@pytest.fixture(scope="session")
def server():
    """Gives a running server of a kind, whatever the last test did to it."""
    with ExitStack() as stack:
        started = {}

        def running(kind):
            kind = servers.ScratchPostgres if kind is servers.Postgres else kind
            if kind not in started:
                started[kind] = stack.enter_context(kind())
            started[kind].start()
            return started[kind]

        yield running


@pytest.fixture
def postgres(server):
    return server(servers.Postgres)


@pytest.fixture(scope="session")
def migrated_template(server):
    """Gives a function for the URL of a database to copy, which is quicker than migrating."""

    @cache
    def url():
        created = server(servers.Postgres).create_database()
        with closing(Database(created)) as database:
            schema.migrate(database)
        return created

    return url


@pytest.fixture(params=["postgresql", "sqlite"])
def database(request):
    return request.param


@pytest.fixture
def make_cluster(server, migrated_template, tmp_path):
    brokers = {"redis": servers.Redis, "rabbitmq": servers.RabbitMQ}
    with ExitStack() as stack:

        def make(database="postgresql", broker="redis", kind=Cluster, **options):
            url = None
            if database == "postgresql":
                template = migrated_template() if options.get("migrate", True) else None
                url = server(servers.Postgres).create_database(template)
            running = None if broker == "folder" else server(brokers[broker])
            return stack.enter_context(closing(kind(tmp_path, url, running, **options)))

        yield make


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.fixture
def provider(cluster):
    return cluster.provider
