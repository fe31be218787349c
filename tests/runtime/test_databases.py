"""A database that is slow, silent or shared, and workers that freeze while they use it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from sqlalchemy import exc, text

from sagas.runtime import attempts
from tests.support.cluster import events
from tests.support.in_process import WorkerInProcess
from tests.support.waiting import until
from tests.support.wiretap import Wiretap

# A transaction that has written or taken an advisory lock, and waits for its client.
HELD = """SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE application_name = 'frozen' AND state = 'idle in transaction'
    AND locktype IN ('advisory', 'transactionid')"""


@pytest.mark.parametrize("saga", ["locked", "limited"])
def test_a_worker_that_freezes_leaves_no_transaction_open(cluster, saga):
    frozen = cluster.worker(PGAPPNAME="frozen")
    cluster.start_many(saga, 3000)
    for _ in range(25):
        frozen.send(signal.SIGCONT)
        done = min(cluster.count("completed", saga), 2999)
        until(lambda: cluster.count("completed", saga) > done)  # noqa: B023
        frozen.send(signal.SIGSTOP)
        until(lambda: not cluster.sql(HELD))
    cluster.sql("DELETE FROM sagas_work")  # the rest of the backlog is beside the point
    cluster.worker()
    assert [cluster.start(each).wait(60).state for each in (saga, "timer")] == ["completed"] * 2


def test_a_client_that_stops_reading_a_result_holds_no_ready_work(cluster, postgres):
    cluster.start_many("other", 500)
    cluster.sql("UPDATE sagas_runs SET input = input || repeat(' ', 30000)")
    direct = cluster.config["saga_database_url"]
    free = "SELECT 1 FROM sagas_work WHERE reserved_until > 0 FOR UPDATE SKIP LOCKED"
    with ThreadPoolExecutor() as pool, closing(Wiretap(postgres, direct)) as tap:
        cluster.configure(saga_database_url=tap.url)
        work = cluster.engine.store.work
        reserve = partial(work.reserve, *work.lanes("celery"))
        reserve(1, print)  # connects and prepares
        tap.reading.clear()
        pool.submit(reserve, 500, print)
        cluster.configure(saga_database_url=direct)
        until(lambda: len(cluster.sql(free)) == 500)


def test_connections_that_go_silent_are_given_up(cluster, provider, postgres):
    with closing(Wiretap(postgres, cluster.config["saga_database_url"])) as tap:
        cluster.configure(saga_database_url=tap.url)
        gate, worker = provider.gate("first", "during"), cluster.worker(pool="threads")
        during = cluster.start("line", "during")
        gate.reached()
        tap.silence()
        gate.open()
        after = cluster.start("line", "after")
        assert [run.wait(60).state for run in (during, after)] == ["completed"] * 2
        assert worker.said("the database has not answered")
        assert provider.ledger("during") == ["first", "last"]


def test_threads_that_wait_for_locked_rows_cost_no_lease(cluster, provider):
    gates = [provider.gate("only", f"other-{n}") for n in range(13)]
    worker, runs = cluster.worker(pool="threads", concurrency=13), cluster.start_many("other", 13)
    for gate in gates:
        gate.reached()
    with cluster.engine.database.transaction() as connection:
        connection.execute(text("SELECT 1 FROM sagas_runs WHERE key <> 'other-0' FOR UPDATE"))
        for gate in gates[1:]:
            gate.open()
        until(lambda: worker.said("waits for the database"))
        cluster.swept_again(35)  # two leases
    gates[0].open()
    assert {run.wait(60).state for run in runs} == {"completed"}
    assert not [run for run in runs if "unknown" in events(run)]


def test_an_outage_longer_than_a_steps_timeout_parks_nothing(make_cluster, postgres):
    cluster = make_cluster()
    gate = cluster.provider.gate("charge", "o-1", "after")
    busy, run = cluster.worker(pool="threads"), cluster.start("hasty")
    gate.reached()
    postgres.stop()
    cluster.worker(pool="threads")
    gate.open()
    until(lambda: busy.said("waits for the database"))
    busy.send(signal.SIGSTOP)  # so that the sweep is the first to find the database again
    stopped = time.monotonic()
    until(lambda: time.monotonic() - stopped > cluster.config["saga_lease"])
    postgres.start()
    cluster.swept_again(times=1)
    busy.send(signal.SIGCONT)
    assert run.wait(60).state == "completed"
    assert not {"unknown", "parked"} & set(events(run))


def test_a_database_error_while_arguments_are_read_is_tried_again(cluster, monkeypatch):
    worker, bind = WorkerInProcess(cluster, monkeypatch), attempts.bound_call
    errors = [exc.OperationalError(None, None, OSError())]

    def fails_once(*given):
        if errors:
            raise errors.pop()
        return bind(*given)

    monkeypatch.setattr(attempts, "bound_call", fails_once)
    run = worker.saga.start({"order_id": "o-1"})
    until(lambda: worker.work() or run.status().state == "completed")
    assert (errors, "unbound" in events(run)) == ([], False)


def test_two_apps_share_a_database_each_with_its_own_broker(cluster):
    mine, theirs = cluster.broker.url, cluster.broker.url[:-1] + "1"
    names = " ".join(cluster.sagas.keys() - {"timer"})
    cluster.worker(TEST_WITHOUT="timer")
    own = cluster.start_many("line", 20)
    cluster.configure(broker_url=theirs)
    other = cluster.worker(TEST_WITHOUT=names)
    timed = cluster.start_many("timer", 20)
    cluster.configure(broker_url=mine)
    assert {cluster.run(run.id).wait(60).state for run in (*own, *timed)} == {"completed"}
    until(lambda: not cluster.waiting())
    assert "saga=line" not in other.output
