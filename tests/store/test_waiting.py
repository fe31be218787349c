"""`wait` is told of a run's end. With no worker here, a cancel brings a run to rest at once."""

import asyncio
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import psycopg
import pytest
from sqlalchemy import event, exc

from sagas.api.waiting import Wait
from sagas.runtime import notifier
from sagas.store.awaited import CHANNEL
from tests.support.cluster import ROOT
from tests.support.servers import PgBouncer
from tests.support.waiting import until

LISTENERS = (
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query ^@ 'LISTEN'"
)
UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent
from sagas.runtime import notifier, registry
from tests.apps import main
from tests.support.waiting import until
notifier.LOOK_EVERY = 1000
run = registry.sagas["plain"].start({"order_id": "green"})
waiter = gevent.spawn(run.wait)
until(lambda: run.id in notifier.notifier_of(registry.current().store)._covered)
run.cancel()
assert waiter.get(timeout=60).state == "failed"
"""


@pytest.fixture(autouse=True)
def only_notifications(monkeypatch):
    monkeypatch.setattr(notifier, "LOOK_EVERY", 1000)


@pytest.fixture
def waiter(cluster):
    """Gives the future of a wait, once that has stopped polling."""
    with ThreadPoolExecutor() as pool:

        def waiter(run, covered=True):
            future = pool.submit(run.wait, 90)
            own = notifier.notifier_of(cluster.engine.store)
            until(lambda: run.id in (own._covered if covered else own._waiters))
            with own._lock:  # which the waiter holds until it has joined
                return future

        yield waiter


def connect(cluster, **options):
    return psycopg.connect(cluster.config["saga_database_url"], **options)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_workers_commit_wakes_the_waiter(cluster, waiter, monkeypatch, driver):
    if driver == "psycopg2":
        monkeypatch.setattr("sagas.store.connecting.find_spec", lambda _: None)
        cluster.configure()
    assert cluster.engine.database.url.get_driver_name() == driver
    future = waiter(cluster.start("plain"))
    assert cluster.sql("SELECT version, awaited FROM sagas_runs") == [(1, True)]
    cluster.worker(pool="threads")
    assert future.result(60).state == "completed"


def test_only_the_end_of_an_awaited_run_notifies(cluster, waiter):
    with connect(cluster, autocommit=True) as connection:
        connection.execute(f"LISTEN {CHANNEL}")
        cluster.start("plain", "ignored").cancel()
        future = waiter(run := cluster.start("plain"))
        cluster.worker(pool="threads")
        future.result(60)
        cluster.sql(f"NOTIFY {CHANNEL}, 'end'")
        heard = []
        for each in connection.notifies(timeout=60):
            if each.payload == "end":
                break
            heard.append(each.payload)
    assert heard == [run.id]


def test_runs_that_end_soon_are_polled_together_and_never_marked(cluster, waiter, monkeypatch):
    first, quick = cluster.start("plain", "first"), cluster.start("plain", "quick")
    futures, own = [waiter(first)], notifier.notifier_of(cluster.engine.store)
    monkeypatch.setattr(notifier, "POLLING_SPELL", 1000)
    futures.append(waiter(quick, covered=False))
    assert own.covers(quick.id)
    quick.cancel(), first.cancel()
    assert [each.result(60).state for each in futures] == ["failed"] * 2
    assert cluster.sql("SELECT id FROM sagas_runs WHERE awaited") == [(first.id,)]


def test_a_waiter_beside_others_sends_no_statement_of_its_own(cluster, waiter):
    first, run = cluster.start("plain", "first"), cluster.start("plain")
    future, own, threads = waiter(first), notifier.notifier_of(cluster.engine.store), set()

    async def main():
        waiting = asyncio.create_task(run.wait_async(90))
        await asyncio.to_thread(until, lambda: run.id in own._covered)
        await asyncio.to_thread(run.cancel)
        return await waiting

    def note_thread(*_):
        threads.add(current_thread().name.partition("_")[0])

    event.listen(cluster.engine.database._statements, "checkout", note_thread)
    history = asyncio.run(main()).history
    assert threads == {"sagas-notifier", "asyncio"}  # the second is this test's, which cancels
    assert history == run.status().history
    assert history[-1].event == "failed"
    first.cancel()
    future.result(60)


def test_a_waiter_is_not_handed_what_was_read_before_it_began(cluster):
    run = cluster.start("plain")
    run.cancel()
    earlier = cluster.engine.load(run.id)
    wait = Wait(cluster.engine, run.id, 60, lambda: None)
    wait._hear(earlier)
    assert wait.found is None
    wait._hear(later := cluster.engine.load(run.id))
    assert wait.found is later


def test_a_locked_run_is_marked_later_and_holds_up_no_other(cluster, waiter):
    locked, free = cluster.start("plain", "locked"), cluster.start("plain", "free")
    with connect(cluster) as connection:
        connection.execute("SELECT FROM sagas_runs WHERE id = %s FOR UPDATE", [locked.id])
        futures = [waiter(locked, covered=False), waiter(free)]
        assert cluster.sql("SELECT id FROM sagas_runs WHERE awaited") == [(free.id,)]
    until(lambda: not cluster.sql("SELECT id FROM sagas_runs WHERE NOT awaited"))
    locked.cancel(), free.cancel()
    assert [each.result(60).state for each in futures] == ["failed"] * 2


def test_a_lost_notification_costs_only_time(cluster, waiter, monkeypatch):
    monkeypatch.setattr(notifier, "LOOK_EVERY", 0.1)
    monkeypatch.setattr("sagas.store.awaited.Notifications.read", lambda _: [])
    future = waiter(run := cluster.start("plain"))
    run.cancel()
    assert future.result(60).state == "failed"


def test_waiters_outlast_the_listening_connection(cluster, waiter):
    first, second = cluster.start("plain", "first"), cluster.start("plain", "second")
    futures = [waiter(first), waiter(second)]
    [[pid]] = cluster.sql(LISTENERS)
    cluster.sql(f"SELECT pg_terminate_backend({pid}, 60000)")
    first.cancel()
    assert futures[0].result(60).state == "failed"
    until(lambda: cluster.sql(LISTENERS))
    second.cancel()
    assert futures[1].result(60).state == "failed"


def test_waiters_outlast_the_database(cluster, postgres, waiter):
    future = waiter(run := cluster.start("plain"))
    postgres.stop()
    with pytest.raises(TimeoutError, match=r"cannot be read after 0\.3 s") as raised:
        run.wait(0.3)
    assert isinstance(raised.value.__cause__, exc.OperationalError)
    postgres.start()
    run.cancel()
    assert future.result(60).state == "failed"


def test_the_connection_is_closed_once_nobody_waits(cluster, monkeypatch):
    monkeypatch.setattr(notifier, "LINGER", 0)
    with pytest.raises(TimeoutError):
        cluster.start("plain").wait(0.5)
    own = notifier.notifier_of(cluster.engine.store)
    until(lambda: not own._is_running and not cluster.sql(LISTENERS))
    assert not own._waiters


@pytest.mark.parametrize("obstacle", ["pooler", "role", "read-only"])
def test_waiters_poll_where_listening_cannot_work(cluster, postgres, waiter, obstacle):
    run, url = cluster.start("plain"), cluster.config["saga_database_url"]
    reader = f"reader_{cluster.engine.database.url.database}"
    cluster.sql(f"CREATE ROLE {reader} LOGIN IN ROLE pg_read_all_data")
    logged = len(postgres.process.output)
    with PgBouncer(postgres) as bouncer:
        urls = {
            "pooler": bouncer.in_front_of(url),
            "role": url.replace("sagas@", f"{reader}@"),
            "read-only": f"{url}?options=-cdefault_transaction_read_only%3Don",
        }
        cluster.configure(saga_database_url=urls[obstacle])
        future = waiter(cluster.run(run.id), covered=False)
        assert cluster.engine.store.awaited.listen() is None
        run.cancel()
        assert future.result(60).state == "failed"
    assert "ERROR" not in postgres.process.output[logged:]


def test_a_thousand_async_waiters_share_one_connection(cluster):
    runs = cluster.sagas["plain"].start_many({"order_id": f"o-{n}"} for n in range(200))
    own = notifier.notifier_of(cluster.engine.store)

    def end_them():
        until(lambda: sum(map(len, list(own._waiters.values()))) == 1000)
        until(lambda: all(run.id in own._covered for run in runs))
        assert len(cluster.sql(LISTENERS)) == 1
        for run in runs[1:]:
            run.cancel()

    async def main():
        tasks = [asyncio.create_task(run.wait_async(90)) for run in runs for _ in range(5)]
        await asyncio.to_thread(end_them)
        for each in tasks[:5]:
            each.cancel()
        return await asyncio.gather(*tasks[5:])

    assert {each.state for each in asyncio.run(main())} == {"failed"}
    assert not own._waiters


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_listens_for_itself(cluster, waiter):
    ours, theirs = cluster.start("plain", "parent"), cluster.start("plain", "child")
    future = waiter(ours)
    child = multiprocessing.get_context("fork").Process(target=theirs.wait, args=(90,))
    child.start()
    until(lambda: len(cluster.sql(LISTENERS)) == 2)
    listeners = set(cluster.sql(LISTENERS))
    theirs.cancel()
    child.join(60)
    assert child.exitcode == 0
    ours.cancel()
    assert future.result(60).state == "failed"
    assert until(lambda: len(left := set(cluster.sql(LISTENERS))) == 1 and left) < listeners


def test_a_greenlet_is_woken(cluster):
    command = [sys.executable, "-c", UNDER_GEVENT]
    subprocess.run(command, env=cluster.env(), cwd=ROOT, check=True, timeout=120)
