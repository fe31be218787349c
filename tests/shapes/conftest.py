import pytest

from tests.apps import shapes
from tests.support.cluster import Cluster


class Shapes(Cluster):
    def configure(self, **config):
        super().configure(**config)
        self.module, self.sagas = "tests.apps.shapes", shapes.define()

    def threads(self):
        return self.worker(pool="threads", concurrency=8)


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(kind=Shapes)


@pytest.fixture
def on_each_database(make_cluster, database):
    return make_cluster(database, kind=Shapes)
