from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from sqlalchemy import create_engine, event, text
from sqlalchemy.orm import Session

import sagas
from sagas.core.decide import decide
from sagas.core.events import Cancel
from sagas.store.changes import Change
from sagas.store.tables import metadata
from tests.support.waiting import until


@pytest.fixture
def cluster(make_cluster, database):
    return make_cluster(database, "folder")


@pytest.fixture
def own_engine(cluster):
    engine = create_engine(cluster.engine.database.url)
    yield engine
    engine.dispose()


def rows(cluster):
    written = metadata.tables.keys() - {"sagas_compatibility"}
    return sum(len(cluster.sql(f"SELECT * FROM {table}")) for table in written)


def test_one_order_started_from_many_threads_is_one_run(cluster):
    with ThreadPoolExecutor(12) as pool:
        runs = list(pool.map(lambda _: cluster.start("plain"), range(24)))
    assert (len(set(runs)), sum(run.created for run in runs), cluster.backlog()) == (1, 1, 1)
    assert cluster.sagas["plain"].get("o-1") == sagas.get(runs[0].id) == runs[0]
    assert runs[0].status().state == "started"
    assert cluster.start("keyed").created


def test_bad_input_stores_nothing(cluster):
    for fields in ({"cents": "many"}, {"address": "x" * 2**20}, {"order_id": "a\x00"}):
        with pytest.raises(sagas.InvalidInput):
            cluster.start("plain", **fields)
    with pytest.raises(sagas.InvalidInput, match=r"inputs\[1\].*order_id"):
        cluster.sagas["plain"].start_many([{"order_id": "a"}, {}])
    assert (rows(cluster), cluster.backlog()) == (0, 0)
    with pytest.raises(sagas.NotFound):
        cluster.sagas["plain"].get("o-1")


def test_users_text_stays_text(cluster):
    key = "'); DROP TABLE sagas_runs; -- %s :x \\ é😀\"\u00a0"
    run = cluster.start("plain", key, address="\x00%(x)s")
    status = run.cancel(reason="\x00\ud800'")
    assert (status.key, status.payloads()["input"]["address"]) == (key, "\x00%(x)s")
    assert cluster.sagas["plain"].get(key).status().history[1].detail == "\x00?'"
    assert cluster.start("plain", "007").status().key == "007"


def test_start_many_is_all_or_nothing(cluster):
    saga, first = cluster.sagas["plain"], cluster.start("plain", "o-700")
    inputs = [{"order_id": f"o-{n}"} for n in (*range(1100), 5)]
    for clash in ("o-700", "o-5"):
        with pytest.raises(sagas.Conflict):
            saga.start_many([*inputs[:600], {"order_id": clash, "cents": 1}])
    assert cluster.sql("SELECT count(*) FROM sagas_runs") == [(1,)]
    runs = saga.start_many(inputs)
    assert [n for n, run in enumerate(runs) if not run.created] == [700, 1100]
    assert (runs[700], runs[1100], runs[9].status().key) == (first, runs[5], "o-9")
    assert saga.start_many([]) == []


@pytest.mark.parametrize("kind", ["connection", "session"])
def test_a_run_exists_if_and_only_if_the_callers_transaction_commits(cluster, own_engine, kind):
    saga = cluster.sagas["plain"]
    with own_engine.connect() if kind == "connection" else Session(own_engine) as mine:
        lost = saga.start({"order_id": "lost"}, connection=mine)
        mine.rollback()
        kept = saga.start({"order_id": "kept"}, connection=mine)
        savepoint = mine.begin_nested()
        saga.start({"order_id": "undone"}, connection=mine)
        savepoint.rollback()
        assert saga.start({"order_id": "kept"}, connection=mine) == kept
        with pytest.raises(sagas.Conflict):
            saga.start({"order_id": "kept", "cents": 1}, connection=mine)
        with pytest.raises(sagas.Refused, match="inside the transaction"):
            kept.wait(60)
        assert (kept.status().state, cluster.backlog()) == ("started", 0)
        mine.commit()
    until(cluster.backlog)
    assert cluster.sql("SELECT key FROM sagas_runs") == [("kept",)]
    with pytest.raises(sagas.NotFound):
        lost.wait(60)
    with pytest.raises(TimeoutError, match="not ended or parked"):
        kept.wait(0.01)


def test_a_connection_to_another_database_is_refused(cluster, postgres, tmp_path):
    for url in (postgres.create_database(), f"sqlite:///{tmp_path}/other.sqlite3"):
        other = create_engine(url)
        with other.begin() as connection:
            with pytest.raises(sagas.ConfigurationError, match="not to the saga database"):
                cluster.sagas["plain"].start({"order_id": "o-1"}, connection=connection)
            assert connection.scalar(text("SELECT 1")) == 1
        other.dispose()


@pytest.mark.parametrize("database", ["postgresql"])
def test_open_transactions_start_runs_in_one_statement_and_do_not_block(cluster, own_engine):
    statements, saga = [], cluster.sagas["plain"]
    with own_engine.begin() as one, own_engine.begin() as two:
        saga.start({"order_id": "a"}, connection=one)
        event.listen(two, "before_cursor_execute", lambda *call: statements.append(call[2]))
        assert saga.start({"order_id": "b"}, connection=two).created
    assert len(statements) == 1


@pytest.mark.parametrize("database", ["postgresql"])
def test_start_works_after_the_database_has_restarted(cluster, postgres):
    cluster.start("plain", "before")
    postgres.stop()
    postgres.start()
    assert cluster.start("plain", "after").created


def test_a_decision_on_an_old_version_or_a_wrong_clock_stores_nothing(cluster):
    engine, run = cluster.engine, cluster.start("plain")
    seen, before = engine.load(run.id), rows(cluster)
    cancelled = decide(seen.run, Cancel(), seen.now)
    save = engine.store.commits.save
    assert save(Change(replace(seen, version=seen.version - 1), *cancelled, seen.now)) is None
    assert save(Change(seen, *cancelled, seen.now - 5, estimated=True)) is None
    assert (rows(cluster), run.status().state) == (before, "started")
    assert save(Change(seen, *cancelled, seen.now))
    assert (cluster.sql("SELECT * FROM sagas_work"), run.status().state) == ([], "failed")
