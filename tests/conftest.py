import gc
import os
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from sagas.runtime import registry
from tests.support import servers
from tests.support.cluster import Cluster, clean_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in os.environ.keys() - clean_environment().keys():
    del os.environ[name]


def pytest_collection_finish():
    # Scanning all that the tests import can stop this process for longer than their short lease.
    gc.freeze()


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
def server():
    """Gives a running server of a kind, whatever the last test did to it."""
    with ExitStack() as stack:
        started = {}

        def running(kind):
            if kind not in started:
                started[kind] = stack.enter_context(kind())
            started[kind].start()
            return started[kind]

        yield running


@pytest.fixture
def postgres(server):
    return server(servers.Postgres)


@pytest.fixture(params=["postgresql", "sqlite"])
def database(request):
    return request.param


@pytest.fixture
def make_cluster(server, tmp_path):
    brokers = {"redis": servers.Redis, "rabbitmq": servers.RabbitMQ}
    with ExitStack() as stack:

        def make(database="postgresql", broker="redis", kind=Cluster, **options):
            url = server(servers.Postgres).create_database() if database == "postgresql" else None
            running = None if broker == "folder" else server(brokers[broker])
            return stack.enter_context(closing(kind(tmp_path, url, running, **options)))

        yield make


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.fixture
def provider(cluster):
    return cluster.provider
