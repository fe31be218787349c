"""While a transaction holds a snapshot, PostgreSQL keeps every dead row and its index entries."""

from time import monotonic

import psycopg
import pytest
from sqlalchemy import create_engine

from sagas import Saga
from sagas.runtime import coordinator
from sagas.store.outbox import MESSAGE
from tests.apps.orders import Order
from tests.support.in_process import WorkerInProcess
from tests.support.waiting import until

DEAD = 40_000
NOW = "date_part('epoch', clock_timestamp())"
WORK = f"""
    INSERT INTO sagas_work (id, queue, task, run_id, operation, number, remote, ready_at, era)
    SELECT '0-' || md5(random()::text), 'celery', 'sagas.counted.a', '', 'a', 1, false, 0,
        (SELECT coalesce(max(number), 0) FROM sagas_eras)
    FROM generate_series(1, {DEAD});
    DELETE FROM sagas_work WHERE run_id = ''
"""
RUNS = f"""
    INSERT INTO sagas_runs (id, saga, key, plan_id, state, version, progress, input, generated,
        steps, error, due_at, created_at, updated_at)
    SELECT n, 'gone', n, '', 'completed', 1, '', '', '', '', '', {NOW} - 1000, {NOW} - 1000, 0
    FROM generate_series(1, {DEAD}) n;
    DELETE FROM sagas_runs WHERE saga = 'gone'
"""
OUTBOX = f"""
    INSERT INTO sagas_outbox SELECT n, 'message', '', '', {NOW} - 1000
    FROM generate_series(1, {DEAD}) n;
    DELETE FROM sagas_outbox
"""


@pytest.fixture
def worker(cluster, monkeypatch):
    """With the snapshot held."""
    with psycopg.connect(cluster.config["saga_database_url"]) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT 1")
        yield WorkerInProcess(cluster, monkeypatch)


@pytest.fixture
def clock(cluster, monkeypatch):
    """The process's own, which moves only as a test adds to it."""
    now = [monotonic()]
    monkeypatch.setattr(cluster.engine.database, "timer", lambda: now[0])
    return now


def count_read(cluster, index, action, what="idx_tup_read"):
    """Entries, by default. A backend reports its counts as it ends."""
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle'"

    def total():
        cluster.engine.database.close()
        until(lambda: not cluster.sql(others))
        views = "pg_stat_user_indexes NATURAL JOIN pg_statio_user_indexes"
        return cluster.sql(f"SELECT {what} FROM {views} WHERE indexrelname = '{index}'")[0][0]

    before = total()
    action()
    return total() - before


def leave_dead_work_behind(cluster):
    cluster.sql(WORK)
    for _ in range(3):
        cluster.engine.store.eras.advance()


def era(cluster):
    return cluster.sql("SELECT coalesce(max(number), 0) FROM sagas_eras")[0][0]


@pytest.mark.parametrize("analysed", [False, True])
def test_workers_do_not_read_the_queues_dead_entries(cluster, worker, clock, analysed):
    leave_dead_work_behind(cluster)
    if analysed:
        cluster.sql("ANALYZE")
    runs = worker.saga.start_many({"order_id": f"o-{n}"} for n in range(5))
    store = cluster.engine.store

    def look():
        [lane] = store.work.all_lanes()
        assert len(store.work.reserve(lane, 10, print)) == len(runs)
        store.eras.advance()

    store.eras.advance()
    for index in ("sagas_work_lane", "sagas_work_pkey"):
        cluster.sql("UPDATE sagas_work SET reserved_until = 0")
        assert 0 < count_read(cluster, index, look) < 200


@pytest.mark.parametrize("analysed", [False, True])
@pytest.mark.parametrize("index", ["sagas_runs_due", "sagas_runs_state", "sagas_outbox_due"])
def test_a_sweep_does_not_read_dead_entries_again(cluster, worker, clock, index, analysed):
    cluster.sql(OUTBOX if "outbox" in index else RUNS)
    if analysed:
        cluster.sql("ANALYZE")

    def sweep():
        coordinator.sweep(cluster.engine, "test")
        cluster.engine.store.upkeep.prune(100, lambda *_: "")

    assert count_read(cluster, index, sweep) >= DEAD
    assert count_read(cluster, index, lambda: [sweep() for _ in range(3)]) < 200


def test_rows_behind_a_bookmark_are_found_the_sooner_the_nearer_they_are(cluster, worker, clock):
    outbox = cluster.engine.store.outbox
    cluster.sql(OUTBOX)
    assert not outbox.take(MESSAGE, 10)
    for name, age in (("late", 30), ("very late", 500)):
        cluster.sql(f"INSERT INTO sagas_outbox VALUES ('{name}', 'message', '', '', {NOW} - {age})")
    assert list(outbox.take(MESSAGE, 10)) == ["late"]
    outbox.drop(["late"])
    clock[0] += 60
    assert list(outbox.take(MESSAGE, 10)) == ["very late"]


def test_without_dead_entries_every_scan_is_a_whole_one(make_cluster, database):
    cluster = make_cluster(database)
    run, reads = cluster.start("plain"), cluster.engine.store.reads
    for _ in range(3):
        assert reads.take_due(10, 1000) == []
        cluster.sql("UPDATE sagas_runs SET due_at = 1")
        assert reads.take_due(10, 1000) == [run.id]
    coordinator.sweep(cluster.engine, "test")
    assert era(cluster) == 0


def test_waiting_work_is_moved_along_and_keeps_its_order(cluster, worker):
    work = cluster.engine.store.work
    worker.saga.pause("a")
    runs = [worker.saga.start({"order_id": f"o-{n}"}, priority=n) for n in (4, 2)]
    leave_dead_work_behind(cluster)
    leave_dead_work_behind(cluster)
    assert era(cluster) >= 4
    runs.append(worker.saga.start({"order_id": "newest"}))
    worker.saga.resume("a")
    [lane] = work.lanes("celery")
    order = [each.snapshot.run.id for each in work.reserve(lane, 10, print)]
    assert order == [runs[n].id for n in (1, 2, 0)]


def test_a_lane_in_two_eras_shows_its_best_row(cluster, worker):
    worker.saga.start({"order_id": "old"})
    cluster.sql(WORK)
    cluster.engine.store.eras.advance()
    for priority, best in ((4, (3, 0)), (3, (3, 0)), (1, (1, 1))):
        worker.saga.start({"order_id": f"o-{priority}"}, priority=priority)
        [lane] = cluster.engine.store.work.lanes("celery")
        assert (lane.priority, lane.era) == best


def test_a_large_backlog_is_not_moved_for_a_few_dead_entries(cluster, worker):
    worker.saga.start_many({"order_id": f"o-{n}"} for n in range(3000))
    cluster.sql(WORK.replace(str(DEAD), "3000"))
    cluster.engine.store.eras.advance()
    assert era(cluster) == 0


def test_work_from_a_long_transaction_is_ready_without_a_sweep(cluster, worker, clock):
    with cluster.engine.database.transaction() as connection:
        worker.saga.start({"order_id": "late"}, connection)
        leave_dead_work_behind(cluster)
        clock[0] += 2
    until(lambda: cluster.engine.store.work.lanes("celery"))


def test_work_from_an_old_snapshot_is_ready_at_once(cluster, worker, monkeypatch):
    # Or the sender's thread might move it to another era, between the look and the reservation.
    monkeypatch.setattr(cluster.engine.store.eras, "bring_forward", lambda _: None)
    engine = create_engine(cluster.engine.database.url, isolation_level="REPEATABLE READ")
    with engine.begin() as connection:
        connection.exec_driver_sql("SELECT 1")
        leave_dead_work_behind(cluster)
        old = "SELECT statement_timestamp() - now() > '0.5 s'"
        until(lambda: connection.exec_driver_sql(old).scalar())
        run = worker.saga.start({"order_id": "old"}, connection)
    engine.dispose()
    store = cluster.engine.store
    assert store.work.backlogs(store.database.execute)["celery", "sagas.counted.a"][0] == 1
    [lane] = store.work.lanes("celery")
    assert [each.snapshot.run.id for each in store.work.reserve(lane, 10, print)] == [run.id]


def test_the_sweep_finds_work_that_was_queued_in_an_old_era(cluster, worker):
    leave_dead_work_behind(cluster)
    worker.saga.start({"order_id": "its sender died"})
    cluster.sql("UPDATE sagas_work SET era = 0")
    assert not cluster.engine.store.work.lanes("celery")
    until(lambda: cluster.engine.store.eras.advance() or cluster.engine.store.work.lanes("celery"))


def test_a_retry_runs_eras_after_its_run_began(cluster, worker, provider):
    provider.script("charge", "o-1", "busy")
    run = cluster.start("plain")
    leave_dead_work_behind(cluster)
    cluster.worker()
    assert run.wait(60).state == "completed"
    assert len(provider.requests("o-1", "charge")) == 2


@pytest.mark.parametrize("index", ["sagas_locks_pkey", "sagas_locks_queue", "sagas_locks_held"])
def test_a_lock_is_found_without_reading_the_others(cluster, worker, index):
    """Statistics that call the table empty make every index look as good as the right one."""
    rows = f"SELECT md5(n::text), n, 0, 1, true FROM generate_series(1, {DEAD}) n"
    cluster.sql(f"INSERT INTO sagas_locks {rows}; DELETE FROM sagas_locks")
    cluster.sql("ANALYZE")
    saga = Saga("with_a_lock", input=Order, key="order_id", locks=["order:{order_id}"])
    saga.step(name="only")(lambda: None)

    def lock_and_unlock():
        saga.start({"order_id": "o-1"}).cancel()
        until(lambda: not cluster.sql("SELECT 1 FROM sagas_outbox WHERE kind = 'message'"))

    assert count_read(cluster, index, lock_and_unlock, "idx_blks_hit + idx_blks_read") < 100
