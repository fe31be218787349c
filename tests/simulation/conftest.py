from contextlib import closing
from functools import cache

import pytest

from tests.simulation.runtime import databases
from tests.support import servers


@pytest.fixture(scope="module")
def open_server(server):
    """A fault may be planted in a statement, so each test builds its own."""
    url = cache(lambda postgres: postgres.create_database())

    def opened(database):
        if database == "sqlite":
            return closing(databases.Sqlite())
        return closing(databases.Postgres(url(server(servers.Postgres))))

    return opened
