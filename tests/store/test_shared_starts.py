"""Single starts at the same moment share a statement, and each keeps its own answer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from unittest.mock import Mock

import psycopg
import pytest
from sqlalchemy import create_engine

import sagas
from sagas.runtime import group_commit, unit_of_work
from tests.support.waiting import until

BLOCKED = (
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
    "AND wait_event_type = 'Lock'"
)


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


def test_starts_that_wait_for_a_key_hold_no_connection_and_then_say_why(cluster, monkeypatch):
    monkeypatch.setattr(unit_of_work, "_KEY_PAUSES", (0, 1))
    with ThreadPoolExecutor(30) as pool, holding(cluster, "held"):
        resumed, sleep = Event(), Mock(side_effect=lambda _: resumed.wait(60))
        monkeypatch.setattr(unit_of_work, "time", Mock(sleep=sleep))
        starts = [pool.submit(cluster.start, "plain", "held") for _ in range(30)]
        until(lambda: len(sleep.call_args_list) == 30)
        assert cluster.sql(BLOCKED) == []
        assert cluster.start("plain", "free").created
        resumed.set()
        for each in starts:
            with pytest.raises(sagas.Refused, match="another transaction has started this plain"):
                each.result()


def test_a_statement_that_is_given_up_ends_on_the_server(cluster, monkeypatch):
    run = cluster.start("plain")
    monkeypatch.setattr(cluster.engine.database._prepared, "_patience", 0.2)
    with psycopg.connect(cluster.config["saga_database_url"]) as connection:
        connection.execute("SELECT FROM sagas_runs FOR UPDATE")
        with ThreadPoolExecutor(1) as pool:
            cancel = pool.submit(run.cancel)
            [first] = until(lambda: cluster.sql(BLOCKED))[:1]
            until(lambda: first not in cluster.sql(BLOCKED))
            connection.rollback()
            assert cancel.result().state == "failed"


def test_async_starts_go_on_though_their_tasks_are_cancelled(cluster):
    async def main():
        starts = [saga.start_async({"order_id": f"o-{n}"}) for n in range(300)]
        tasks = list(map(asyncio.create_task, starts))
        await asyncio.sleep(0)
        assert all(each.cancel() for each in tasks)

    saga, shared = cluster.sagas["plain"], cluster.engine.shared_starts()
    shared.is_busy = True  # so that every thread waits, and the other starts wait for a thread
    asyncio.run(main())
    shared._hand_over()
    until(lambda: cluster.sql("SELECT count(*) FROM sagas_runs") == [(300,)])
