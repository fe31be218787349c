import pytest


@pytest.fixture
def make_project(make_cluster, tmp_path):
    """A cluster whose processes load another app, which owns the database."""

    def make(app, database="postgresql", **environment):
        cluster = make_cluster(database, migrate=False)
        if database == "sqlite":
            cluster.configure(saga_database_url=f"sqlite:///{tmp_path}/project.sqlite3")
        cluster.module = app
        cluster.environment |= environment
        return cluster

    return make
