"""Single starts at the same moment share a statement, and each keeps its own answer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import create_engine

import sagas
from sagas.runtime import group_commit
from tests.support.waiting import until


@pytest.fixture
def cluster(make_cluster, monkeypatch):
    monkeypatch.setattr(group_commit, "PATIENCE", 60)
    return make_cluster("postgresql", "folder")


@contextmanager
def holding(cluster, key):
    """An open transaction that has started this key, and is rolled back."""
    engine = create_engine(cluster.engine.database.url)
    with engine.connect() as connection, connection.begin() as transaction:
        cluster.sagas["plain"].start({"order_id": key}, connection)
        yield
        transaction.rollback()
    engine.dispose()


def together(cluster, pool, *starts):
    """They queue behind a statement that is on its way."""
    shared = cluster.engine.shared_starts()
    shared.is_busy = True
    futures = [pool.submit(cluster.start, name, key, **more) for name, key, more in starts]
    until(lambda: len(shared._waiting) == len(starts))
    shared._hand_over()
    return futures


def test_each_caller_gets_its_own_run_or_its_own_conflict(cluster):
    cluster.start("plain", "taken", cents=1)
    starts = [("plain", f"o-{n}", {}) for n in range(6)]
    starts += [("plain", "o-0", {}), ("keyed", "o-0", {}), ("plain", "taken", {"cents": 2})]
    with ThreadPoolExecutor(len(starts) + 1) as pool:
        *futures, conflicting = together(cluster, pool, *starts)
    runs = [each.result() for each in futures]
    assert isinstance(conflicting.exception(), sagas.Conflict)
    assert [(run.status().saga, run.status().key) for run in runs] == [s[:2] for s in starts[:-1]]
    assert (len(set(runs)), sum(run.created for run in runs)) == (7, 7)
    commits = "SELECT DISTINCT CAST(xmin AS text) FROM sagas_runs WHERE key LIKE 'o-%'"
    assert len(cluster.sql(commits)) == 2  # one for each saga


def test_a_key_that_an_open_transaction_holds_delays_only_its_own_start(cluster, caplog):
    with ThreadPoolExecutor(3) as pool:
        with holding(cluster, "held"):
            held, free = together(cluster, pool, ("plain", "held", {}), ("plain", "free", {}))
            assert free.result().created
            until(lambda: not cluster.engine.shared_starts().is_busy)
            assert not held.done()
        assert held.result().created
    assert "has not answered" not in caplog.text
