"""Many ready runs: claimed ahead and committed together, or each in its turn."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from sagas.core.decide import decide
from sagas.core.events import Cancel
from sagas.store.changes import Change
from tests.support.cluster import SHIPPED, events
from tests.support.in_process import WorkerInProcess
from tests.support.waiting import until

ORDERS = [f"o-{n}" for n in range(20)]


def start_all(cluster, saga="keyed"):
    return cluster.sagas[saga].start_many({"order_id": order} for order in ORDERS)


@pytest.mark.parametrize(
    ("database", "saga"), [("postgresql", "keyed"), ("postgresql", "unkeyed"), ("sqlite", "keyed")]
)
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_slow_run_does_not_hold_its_batch_back(make_cluster, database, saga, pool):
    cluster = make_cluster(database)
    gate, runs = cluster.provider.gate("reserve", "o-1"), start_all(cluster, saga)
    assert cluster.backlog() == 1
    cluster.worker(pool=pool)
    gate.reached()
    for run in (runs[0], *runs[2:]):
        assert run.wait(60).steps["reserve"].attempts == 1
    gate.open()
    assert runs[1].wait(60).state == "completed"
    assert all(cluster.provider.ledger(order) == SHIPPED for order in ORDERS)


def test_a_worker_that_dies_in_a_batch_leaves_only_idempotent_attempts_unknown(cluster, provider):
    provider.script("reserve", "o-10", "die_after")
    provider.script("charge", "o-10", "die_after")
    runs = start_all(cluster, "plain")
    cluster.worker()
    states = [run.wait(60).state for run in runs]
    assert states == ["completed"] * 10 + ["manual_intervention"] + ["completed"] * 9
    assert all(events(run, "charge") == ["claimed", "done"] for run in runs if run != runs[10])
    assert all(len(provider.requests(order, "charge")) == 1 for order in ORDERS)


def test_a_worker_that_dies_in_one_runs_turn_has_claimed_no_other(make_cluster, database):
    cluster = make_cluster(database)
    cluster.provider.script("reserve", "o-1", "die_after")
    runs = start_all(cluster, "unkeyed")
    cluster.worker()
    assert runs.pop(1).wait(60).state == "manual_intervention"
    assert {run.wait(60).state for run in runs} == {"completed"}
    assert all(events(run, "reserve") == ["claimed", "done"] for run in runs)
    assert [len(cluster.provider.requests(order, "reserve")) for order in ORDERS] == [1] * 20


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_one_message_fills_every_idle_slot_and_no_more(cluster, provider, pool):
    gates = [provider.gate("reserve", order) for order in ORDERS]
    cluster.worker(pool=pool, concurrency=4)
    runs = start_all(cluster, "unkeyed")

    def arrived():
        return sum(bool(provider.requests(order, "reserve")) for order in ORDERS)

    until(lambda: arrived() >= 4)
    cluster.swept_again()
    assert arrived() == 4
    for gate in gates:
        gate.open()
    assert {run.wait(60).state for run in runs} == {"completed"}


def test_a_shutdown_leaves_the_runs_whose_turn_has_not_come(cluster, monkeypatch):
    worker = WorkerInProcess(cluster, monkeypatch, handler=lambda: worker.host.begin_stopping())
    runs = worker.saga.start_many({"order_id": order} for order in ORDERS)
    worker.work(most=1)
    assert [run.status().steps["a"].attempts for run in runs] == [1] + [0] * 19
    assert len(cluster.waiting()) == 20  # with the first run's next step
    until(cluster.backlog)


@pytest.mark.parametrize("saga", ["keyed", "unkeyed"])
def test_a_damaged_run_does_not_hold_its_batch_back(cluster, saga):
    runs = start_all(cluster, saga)
    cluster.sql("UPDATE sagas_runs SET progress = 'damaged' WHERE key = 'o-0'")
    cluster.worker()
    assert {run.wait(60).state for run in runs[1:]} == {"completed"}


@pytest.mark.parametrize("saga", ["keyed", "unkeyed"])
def test_a_batch_that_is_lost_doubled_paused_or_partly_cancelled(cluster, provider, saga):
    runs, client = start_all(cluster, saga), cluster.broker.client
    message = json.loads(client.rpop("celery"))
    runs[3].cancel()
    cluster.sagas[saga].pause("ship")
    cluster.worker()
    until(lambda: all("ship" in run.status().paused for run in runs if run != runs[3]))
    for number in range(2):
        message["properties"]["delivery_tag"] += str(number)
        client.lpush("celery", json.dumps(message))
    cluster.sagas[saga].resume("ship")
    assert Counter(run.wait(60).state for run in runs) == {"completed": 19, "failed": 1}
    assert [len(provider.requests(order, "reserve")) for order in ORDERS] == [1] * 3 + [0] + [
        1
    ] * 16


def test_of_two_threads_that_change_one_run_only_one_wins_and_a_locked_row_holds_up_no_other(
    cluster,
):
    engine, runs = cluster.engine, start_all(cluster)

    def cancelling(run):
        seen = engine.load(run.id)
        return Change(seen, *decide(seen.run, Cancel(), seen.now), seen.now)

    with engine.database.transaction() as connection:
        connection.execute(text("SELECT 1 FROM sagas_runs WHERE key = 'o-2' FOR UPDATE"))
        saved = engine.store.commits.save_together([cancelling(runs[n]) for n in (0, 0, 1, 2)])
    assert [at is not None for at in saved] == [True, False, True, False]

    def cancel(run):
        return bool(engine.apply(run.id, Cancel()).effects)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(cancel, runs[2:]))
    assert all(events(run).count("cancelled") == 1 for run in runs)
