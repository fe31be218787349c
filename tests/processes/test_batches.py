"""Many runs in one message and one commit, and what each run costs."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import signals
from sqlalchemy import event, text

from sagas import Saga
from sagas.core.decide import decide
from sagas.core.events import Cancel
from sagas.runtime import in_place, tasks
from sagas.runtime.host import STAMP, Host
from sagas.store.commits import Change
from tests.apps.orders import Order
from tests.support.cluster import SHIPPED, events
from tests.support.waiting import until

ORDERS = [f"o-{n}" for n in range(20)]


def start_all(cluster, saga="keyed"):
    return cluster.sagas[saga].start_many({"order_id": order} for order in ORDERS)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_slow_run_does_not_hold_its_batch_back(make_cluster, database, pool):
    cluster = make_cluster(database)
    gate, runs = cluster.provider.gate("reserve", "o-1"), start_all(cluster)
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


def test_a_damaged_run_does_not_hold_its_batch_back(cluster):
    runs = start_all(cluster)
    cluster.sql("UPDATE sagas_runs SET progress = 'damaged' WHERE key = 'o-0'")
    cluster.worker()
    assert {run.wait(60).state for run in runs[1:]} == {"completed"}


def test_a_batch_that_is_lost_doubled_paused_or_partly_cancelled(cluster, provider):
    runs, client = start_all(cluster), cluster.broker.client
    message = json.loads(client.rpop("celery"))
    runs[3].cancel()
    cluster.sagas["keyed"].pause("ship")
    cluster.worker()
    until(lambda: all("ship" in run.status().paused for run in runs if run != runs[3]))
    for number in range(2):
        message["properties"]["delivery_tag"] += str(number)
        client.lpush("celery", json.dumps(message))
    cluster.sagas["keyed"].resume("ship")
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
        return Change(*decide(seen.run, Cancel(), seen.now), seen.version, seen.now)

    with engine.database.transaction() as connection:
        connection.execute(text("SELECT 1 FROM sagas_runs WHERE key = 'o-2' FOR UPDATE"))
        saved = engine.store.commits.save_apart([cancelling(runs[n]) for n in (0, 0, 1, 2)])
    assert [at is not None for at in saved] == [True, False, True, False]

    def cancel(run):
        return bool(engine.commit(run.id, lambda run, now: decide(run, Cancel(), now))[1])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(cancel, runs[2:]))
    assert all(events(run).count("cancelled") == 1 for run in runs)


class Counted:
    """A worker in this process, whose statements and messages can be counted."""

    def __init__(self, cluster, monkeypatch, idempotent):
        self.cluster, self.statements, self.messages = cluster, [], []
        self.saga, database = (
            Saga("counted", input=Order, key="order_id"),
            cluster.engine.store.database,
        )
        for name in "abcd":
            self.saga.step(name=name, idempotent=idempotent)(lambda: None)
        tasks.register(cluster.engine)
        run = database._prepared.run
        monkeypatch.setattr(
            database._prepared, "run", lambda *given: self.statements.append(given) or run(*given)
        )
        monkeypatch.setattr(cluster.engine.handler_pace, "note", lambda *_: None)
        monkeypatch.setattr("sagas.runtime.batches.TOO_LONG", 60)
        monkeypatch.setattr("sagas.runtime.execution.IN_PLACE_SECONDS", 60)
        monkeypatch.setattr("sagas.store.commits.MAX_CLOCK_ERROR", 60)

    def work(self):
        with self.cluster.app.connection_for_read() as connection:
            queue = self.cluster.app.amqp.queues["celery"](connection.default_channel)
            while message := queue.get(no_ack=True, accept=["json"]):
                self.messages.append(message)
                args, _, hidden = message.decode()
                request = {**message.headers, **hidden, STAMP: Host(self.cluster.folder / "host")}
                in_place.tracer(self.cluster.app.tasks[request["task"]])(
                    request["id"], args, {}, request
                )

    @property
    def of_runs(self):
        return [each for each in self.statements if "sagas_runs" in str(each[0])]


@pytest.mark.parametrize(("count", "idempotent"), [(1, False), (1, True), (50, True)])
def test_four_steps_cost_one_message_and_seven_statements(cluster, monkeypatch, count, idempotent):
    """The start, one read, the first claim and four reports: for one run, and for a whole batch."""
    counted, task_ids = Counted(cluster, monkeypatch, idempotent), []

    def note(task_id, **_):
        task_ids.append(task_id)

    signals.task_prerun.connect(note)
    with cluster.engine.database.transaction() as connection:
        counted.saga.start({"order_id": "first"}, connection).cancel()  # checks the connection
    with cluster.engine.database.transaction() as connection:
        starts = []
        event.listen(connection, "before_cursor_execute", lambda *given: starts.append(given[2]))
        runs = counted.saga.start_many([{"order_id": f"o-{n}"} for n in range(count)], connection)
    assert len(starts) == (1 if count == 1 else 2)  # several first look for a conflict
    until(cluster.backlog)
    counted.statements.clear()
    counted.work()
    assert (len(counted.messages), len(counted.of_runs)) == (1, 6)
    assert {f"{run.id}:{name}:1" for run in runs for name in "abcd"} <= set(task_ids)
    assert {run.status().state for run in runs} == {"completed"}


def test_plans_made_on_an_empty_database_look_rows_up_by_index(cluster, monkeypatch):
    counted = Counted(cluster, monkeypatch, idempotent=True)
    cluster.sql("VACUUM ANALYZE")
    counted.saga.start({"order_id": "alone"})
    counted.work()
    counted.saga.start_many({"order_id": order} for order in ORDERS)
    counted.work()
    prepared = cluster.sql("SELECT name, cardinality(parameter_types) FROM pg_prepared_statements")

    def scans(node):
        if "Scan" in node["Node Type"] and (
            "Index Name" in node or node["Node Type"] == "Seq Scan"
        ):
            yield node.get("Index Name", node.get("Relation Name")), "Index Cond" in node
        for inner in node.get("Plans", ()):
            yield from scans(inner)

    found = set()
    for name, count in prepared:
        [[[plan]]] = cluster.sql(
            f"EXPLAIN (FORMAT JSON) EXECUTE {name} ({', '.join(['NULL'] * count)})"
        )
        found |= set(scans(plan["Plan"]))
    assert ("sagas_runs_pkey", True) in found
    assert {name for name, by_index in found if not by_index} <= {"sagas_gates_pkey"}
