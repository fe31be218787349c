"""Many commands in one message: claimed together or each in its turn, and held up by no other."""

import json
import re
from contextlib import closing, suppress
from threading import Event

import pytest
from celery import signals
from kombu import Producer, Queue

from sagas.core.events import Work
from sagas.runtime.messages import COMMAND
from sagas.runtime.remote import pacing
from sagas.runtime.remote.client import RpcClient
from sagas.runtime.remote.envelopes import Address, ClaimRequest
from tests.support.cluster import SHIPPED, events
from tests.support.waiting import until

ORDERS = [f"o-{n}" for n in range(20)]
NEVER_SLOW = {"TEST_QUICK": "1000"}
# So long that only a journal, and no lapsed lease, can explain what a test sees.
LONG_LEASE = {"saga_lease": 600}


@pytest.fixture(autouse=True)
def lists(tmp_path):
    (tmp_path / "lists").touch()


def start_all(cluster, saga="remote"):
    runs = cluster.sagas[saga].start_many({"order_id": order} for order in ORDERS)
    until(lambda: cluster.backlog("inventory") == 1)
    return runs


def complete(runs):
    return {run.wait(90).state for run in runs} == {"completed"}


def requests(cluster, call):
    return [len(cluster.provider.requests(order, call)) for order in ORDERS]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_each_command_of_a_list_is_a_task_with_its_own_id_headers_and_events(make_services, broker):
    cluster, seen = make_services(broker=broker, **LONG_LEASE), set()

    def name_the_run(headers, **_):
        headers["order"] = "from the start"

    signals.before_task_publish.connect(name_the_run)
    runs = start_all(cluster)
    signals.before_task_publish.disconnect(name_the_run)
    with cluster.app.connection_for_read() as connection:
        note = {"*": lambda event: seen.add((event["type"], event.get("uuid")))}
        receiver = cluster.app.events.Receiver(connection, note)
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            with suppress(TimeoutError):
                listening.drain_events(timeout=0.1)  # on Redis, only this subscribes
            cluster.worker(concurrency=1)
            service = cluster.service(options=["-E"], **NEVER_SLOW)
            assert complete(runs)
            kinds = ("task-received", "task-started", "task-succeeded")
            wanted = {(kind, f"{run.id}:reserve:1") for run in runs for kind in kinds}
            while not wanted <= seen:
                listening.drain_events(timeout=60)
    attempts = map(json.loads, (cluster.folder / "attempts").read_text().splitlines())
    assert sorted(each[1:] for each in attempts if each[0] == "stock.reserve") == sorted(
        [f"{run.id}:reserve:1", "from the start"] for run in runs
    )
    assert all(cluster.provider.ledger(order) == SHIPPED for order in ORDERS)
    assert len(re.findall(r"Task billing\.charge\S+ received", service.output)) < len(ORDERS)


@pytest.mark.parametrize("step", ["reserve", "charge"])
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_slot_that_dies_in_a_list_holds_up_only_what_it_had_begun(make_services, broker, step):
    cluster = make_services(broker=broker, **LONG_LEASE)
    cluster.provider.script(step, "o-10", "die_after")
    runs = start_all(cluster)
    cluster.worker(concurrency=1), cluster.service(pool="prefork", concurrency=1, **NEVER_SLOW)
    begun = runs.pop(10)
    assert complete(runs)
    assert events(begun, step) == ["claimed"]
    assert requests(cluster, step) == [1] * len(ORDERS)
    assert {run.status().steps[step].attempts for run in runs} == {1}
    # What is not idempotent is never claimed ahead.
    returned = ["claimed", "handed_back"] * (step == "reserve")
    assert events(runs[-1], step) == [*returned, "claimed", "done"]


def test_a_killed_services_successor_reports_for_it(make_services):
    cluster = make_services(**LONG_LEASE)
    gate, runs = cluster.provider.gate("reserve", "o-10", "after"), start_all(cluster)
    cluster.worker(concurrency=1)
    doomed = cluster.service("inventory", **NEVER_SLOW)
    gate.reached()
    doomed.kill()
    cluster.service()
    assert complete(runs[:10] + runs[11:])
    assert requests(cluster, "reserve") == [1] * len(ORDERS)


def test_claims_made_ahead_lapse_long_before_their_timeout_if_the_machine_is_lost(on_each_broker):
    cluster = on_each_broker
    gate, runs = cluster.provider.gate("reserve", "o-10", "after"), start_all(cluster)
    cluster.worker(concurrency=1)
    doomed = cluster.service("inventory", **NEVER_SLOW)
    gate.reached()
    doomed.kill()
    for journal in cluster.folder.glob("celery-sagas-*/*.journal"):
        journal.unlink()
    cluster.service()
    assert complete(runs)
    assert all(cluster.provider.ledger(order) == SHIPPED for order in ORDERS)


@pytest.mark.parametrize("step", ["reserve", "charge"])
def test_a_handler_that_turns_out_slow_gives_up_its_list_and_keeps_its_claim(make_services, step):
    cluster = make_services(saga_lease=8)
    gate, runs = cluster.provider.gate(step, "o-5"), start_all(cluster)
    cluster.worker(concurrency=1), cluster.service(concurrency=2, TEST_QUICK="1")
    slow = runs.pop(5)
    assert complete(runs)
    cluster.swept_again(45)  # longer than the lease
    gate.open()
    assert complete([slow])
    assert events(slow, step)[-2:] == ["claimed", "done"]
    assert "unknown" not in events(slow)
    assert requests(cluster, step) == [1] * len(ORDERS)


def test_a_list_of_slow_commands_fills_every_slot(make_services):
    cluster = make_services(**LONG_LEASE)
    gates, runs = [cluster.provider.gate("reserve", order) for order in ORDERS], start_all(cluster)
    cluster.worker(concurrency=1), cluster.service(concurrency=len(ORDERS))
    for gate in gates:
        gate.reached()
    for gate in gates:
        gate.open()
    assert complete(runs)
    assert all(events(run, "reserve") == ["claimed", "done"] for run in runs)


def test_a_lost_list_is_sent_again(on_each_broker):
    cluster = on_each_broker
    runs = start_all(cluster)
    cluster.broker.flush(["inventory"])
    cluster.worker(concurrency=1), cluster.service()
    assert complete(runs)
    assert requests(cluster, "charge") == [1] * len(ORDERS)


def test_celerys_rate_limit_counts_each_command(make_services):
    cluster = make_services(**LONG_LEASE)
    runs = start_all(cluster)
    cluster.worker(concurrency=1)
    service = cluster.service(TEST_RATE_LIMIT="1000/s", **NEVER_SLOW)
    assert complete(runs)
    # A message that a worker's poll sends again has a suffix.
    received = re.findall(r"stock\.reserve\[([\w-]+):reserve:1(?::\w+)?\] received", service.output)
    assert set(received) == {run.id for run in runs}


def test_a_pause_and_a_limit_hold_for_commands_that_are_on_their_way(cluster, provider):
    gates = [provider.gate("charge", order) for order in ORDERS]
    runs = start_all(cluster, "remote_limited")
    assert cluster.cli("pause", "remote_limited", "reserve").returncode == 0
    cluster.worker(concurrency=1), cluster.service(**NEVER_SLOW)
    until(lambda: not cluster.sql("SELECT 1 FROM sagas_work WHERE sent_at > 0"))
    assert sum(requests(cluster, "reserve")) == 0
    assert cluster.cli("resume", "remote_limited", "reserve").returncode == 0
    until(lambda: all(requests(cluster, "reserve")) and sum(requests(cluster, "charge")) >= 2)
    cluster.swept_again(5)
    assert sum(requests(cluster, "charge")) == 2
    for gate in gates:
        gate.open()
    assert complete(runs)


def test_a_malformed_or_refused_command_spoils_no_other(make_services):
    cluster = make_services(**LONG_LEASE)
    runs = start_all(cluster)
    with cluster.app.connection_for_write() as connection:
        message = Queue("inventory")(connection.default_channel).get(no_ack=True)
        body = message.payload
        lines = body[2][COMMAND].split("\n")
        missing = lines[3].replace(runs[3].id, "00000000-0000-7000-8000-000000000000")
        body[2][COMMAND] = "\n".join([*lines[:5], "private {", missing, *lines[5:]])
        Producer(connection).publish(body, "inventory", exchange="", headers=message.headers)
    processes = cluster.worker(concurrency=1), cluster.service(**NEVER_SLOW)
    assert complete(runs)
    assert processes[0].said("refused a message from a service (NotFound)")
    assert processes[1].said("dropped a malformed message for stock.reserve")
    assert all("private {" not in each.output for each in processes)


def test_the_saga_grants_nothing_ahead_that_is_not_idempotent(cluster):
    cluster.worker(concurrency=1)
    run = cluster.start("guarded")
    to = Address(run_id=run.id, saga="guarded", operation="debit", lookup=False, number=1)
    with closing(RpcClient(cluster.app)) as client:
        for ahead in (True, False):
            request = ClaimRequest(address=to, token="0" * 16, guarded=False, ahead=ahead)
            assert (client.ask("guarded", request).grant is None) == ahead


def test_a_lone_command_never_waits_and_a_backlog_makes_lists(monkeypatch):
    monkeypatch.setattr(pacing, "monotonic", lambda: 0)
    pacer, sent, released = pacing.Pacer(), [], Event()

    def goes_at_once(step):
        def send(held):
            sent.extend(held)
            released.set()

        return bool(pacer.hold_back([Work("run", "saga", step, False, 1, "q", 1, "a.b")], send))

    assert [goes_at_once("first"), goes_at_once("first")] == [True, True]
    pacer.note_wait("q", 5)
    assert [goes_at_once("second"), goes_at_once("second")] == [True, False]
    assert released.wait(60)
    assert [work.operation for work in sent] == ["second"]
    pacer.note_room("a.b", 1)  # its handler is slow
    assert goes_at_once("second")
