from unittest.mock import patch

import pytest

from sagas.runtime import registry
from tests.apps import crowd
from tests.support.cluster import Cluster


class Crowd(Cluster):
    def configure(self, **config):
        super().configure(**config)
        self.module, self.sagas = "tests.apps.crowd", crowd.define()

    def start_many(self, saga, count, **fields):
        orders = ({"order_id": f"{saga}-{n}", **fields} for n in range(count))
        return self.sagas[saga].start_many(orders)

    def count(self, state, saga):
        query = f"SELECT count(*) FROM sagas_runs WHERE state = '{state}' AND saga = '{saga}'"
        return self.sql(query)[0][0]


@pytest.fixture
def make_crowd(make_cluster):
    with patch.dict(registry.sagas, clear=True):
        yield lambda *arguments, **options: make_cluster(*arguments, kind=Crowd, **options)


@pytest.fixture
def cluster(make_crowd):
    return make_crowd()
