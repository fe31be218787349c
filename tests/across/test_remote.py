from contextlib import closing
from itertools import count, product

import pytest
from kombu import Producer

from tests.support.cluster import REFUNDED, SHIPPED, events, reaches
from tests.support.waiting import until
from tests.support.wiretap import Wiretap

MESSAGES = ("command", "claim", "grant", "report", "receipt")
OPERATIONS = ("reserve", "charge", "charge?", "ship", "charge.compensate", "reserve.compensate")


def test_every_message_is_lost_doubled_and_reordered_in_turn(on_each_broker):
    """The charge's provider ignores keys, so a handler that ran twice would show in its ledger."""
    cluster, provider = on_each_broker, on_each_broker.provider
    cluster.worker(concurrency=1), cluster.service()
    runs = {}
    for kind, operation, fault in product(MESSAGES, OPERATIONS, ("lose", "double", "late")):
        order, unwinds = f"{kind} {operation} {fault}", operation.endswith("compensate")
        provider.script("ship", order, then="reject" if unwinds else "ok")
        provider.script("charge", order, "lose_reply" if operation == "charge?" else "ok")
        runs[order] = cluster.start_tampered("remote", order, f"{kind} {operation}", fault), unwinds
    for run, _ in runs.values():
        run.wait(120)
    until(lambda: len(list(cluster.folder.glob("late-*"))) == len(runs) / 3)
    assert cluster.start("remote").wait(60).state == "completed"  # behind every late message
    assert cluster.untouched_rules() == []
    for order, (run, unwinds) in runs.items():
        expected = ("failed", REFUNDED) if unwinds else ("completed", SHIPPED)
        assert (run.status().state, provider.ledger(order)) == expected, order
        assert len(provider.requests(order, "charge")) == 1, order


@pytest.mark.parametrize(
    "on_each_broker", [pytest.param("redis", marks=pytest.mark.cold), "rabbitmq"], indirect=True
)
def test_each_service_is_sent_only_what_its_stubs_name(on_each_broker):
    cluster, provider = on_each_broker, on_each_broker.provider
    with closing(Wiretap(cluster.broker)) as pay, closing(Wiretap(cluster.broker)) as ship:
        processes = [
            cluster.worker(concurrency=1),
            cluster.service("payments", url=pay.url, pool="prefork", concurrency=1),
            cluster.service("shipping", "inventory", url=ship.url, keys=False, pool="solo"),
        ]
        provider.script("ship", "o-1", "reject")
        run = cluster.start("remote")
        assert run.wait(60).state == "failed"
        assert "12 Private Lane" in ship.traffic
        assert "card" not in ship.traffic
        assert "sagas.secret" not in ship.traffic
        assert "card" in pay.traffic
        assert "Private" not in pay.traffic
        for text in (pay.traffic, ship.traffic, *(each.output for each in processes)):
            assert "tok_4242" not in text
            assert "v-secret" not in text
    [charge], [refund] = provider.requests("o-1", "charge"), provider.requests("o-1", "refund")
    assert charge.data == [499, "tok_4242secret", run.id]
    assert refund.data == ["v-secret", "4.99", charge.key]
    assert run.status().result("charge").voucher.get_secret_value() == "v-secret"


def test_a_command_that_waits_for_its_service_spends_nothing(cluster, provider):
    cluster.worker(concurrency=1), cluster.service("inventory", "shipping")
    waits, cancelled = cluster.start("remote_blind"), cluster.start("remote_blind", "o-2")
    until(lambda: cluster.backlog("payments") == 2)
    cluster.swept_again(15)  # longer than the charge's timeout
    cancelled.cancel()
    assert cancelled.wait(60).state == "failed"
    cluster.service("payments")
    assert waits.wait(60).steps["charge"].attempts == 1
    assert (provider.ledger("o-1"), provider.ledger("o-2")) == (SHIPPED, ["reserve", "release"])


def test_a_service_that_dies_in_mid_charge_is_reconciled_or_parked(cluster, provider):
    cluster.worker(concurrency=1)
    gates = [provider.gate("charge", order, "after") for order in ("o-1", "o-2")]
    doomed = cluster.service()
    reconciled, blind = cluster.start("remote_hasty"), cluster.start("remote_blind", "o-2")
    for gate in gates:
        gate.reached()
    doomed.kill()
    cluster.service()
    assert (reconciled.wait(60).state, provider.ledger("o-1")) == ("completed", SHIPPED)
    assert blind.wait(60).parked[0].cause == "unknown"
    assert provider.ledger("o-2") == ["reserve", "charge"]


def test_a_report_outlasts_the_broker_and_the_orchestrator(on_each_broker):
    cluster, provider = on_each_broker, on_each_broker.provider
    orchestrator, gate = cluster.worker(concurrency=1), provider.gate("charge", "o-1", "after")
    cluster.service()
    run = cluster.start("remote")
    gate.reached()
    orchestrator.kill()
    gate.open()
    until(lambda: cluster.backlog("sagas.inbox.remote"))
    cluster.broker.flush(["sagas.inbox.remote"])
    cluster.worker(concurrency=1)
    assert (run.wait(60).state, provider.ledger("o-1")) == ("completed", SHIPPED)
    assert events(run, "charge") == ["claimed", "done"]


def test_a_claim_that_the_service_gave_up_is_not_granted_later(cluster, provider):
    service = cluster.service()
    run = cluster.start("remote_blind")
    until(lambda: service.said("is left for later"))
    cluster.worker(concurrency=1), cluster.worker(concurrency=1)
    assert run.wait(60).steps["reserve"].attempts == 1
    assert provider.ledger("o-1") == SHIPPED


def test_a_broken_contract_parks_the_run_before_any_effect(cluster, provider):
    keys = cluster.config["saga_service_keys"]
    orchestrator, service = cluster.worker(concurrency=1), cluster.service(keys=False)
    mismatched, locked = cluster.start("remote_mismatched"), cluster.start("remote", "o-2")
    assert "takes 'address', which its stub does not name" in mismatched.wait(60).failure.reason
    assert "saga_service_keys['billing'] must be set" in locked.wait(60).failure.reason
    service.kill(), orchestrator.kill(), cluster.service()
    cluster.configure(saga_service_keys={})
    orchestrator = cluster.worker(concurrency=1)
    unsealed = cluster.start("remote", "o-3")
    assert "saga_service_keys['billing'] must be set" in unsealed.wait(60).failure.reason
    assert [provider.ledger(f"o-{n}") for n in (1, 2, 3)] == [["reserve"]] * 3
    orchestrator.kill(), cluster.configure(saga_service_keys=keys), cluster.worker(concurrency=1)
    for run in (locked, unsealed):
        cluster.run(run.id).retry()
        reaches(run, "completed")


def test_malformed_and_unknown_messages_harm_nobody(on_each_broker):
    cluster = on_each_broker
    orchestrator, service = cluster.worker(concurrency=1), cluster.service()
    to = '{"run_id": "00000000-0000-7000-8000-000000000000", "saga": "remote", "operation": "charge", "lookup": false, "number": 1}'  # noqa: E501
    head = '"id": "0123456789abcdef", "respond_to": "sagas.responses.0123456789abcdef"'
    claim = f'"kind": "claim", "token": "0123456789abcdef", "guarded": false, "address": {to}'
    with cluster.app.connection_for_write() as connection:
        for body in ("", "tok_4242", "[" * 5000, "{}", f'{{{head}, "body": {{{claim}}}}}'):
            Producer(connection).publish(body, "sagas.inbox.remote", exchange="")
    cluster.app.send_task("billing.charge", ["x"], queue="payments")
    assert cluster.start("remote").wait(60).state == "completed"
    until(lambda: orchestrator.said("refused a message from a service (NotFound)"))
    assert orchestrator.output.count("dropped a malformed message") == 4
    assert "tok_4242" not in orchestrator.output
    until(lambda: service.said("dropped a malformed message for billing.charge"))


def test_a_worker_that_lacks_the_command_does_not_log_its_data(cluster):
    cluster.worker(concurrency=1)
    stranger = cluster.worker("-Q", "inventory", concurrency=1)
    cluster.start("remote", "private-order")
    until(lambda: stranger.said("unregistered task"))
    assert "private-order" not in stranger.output


def test_a_report_that_reaches_a_worker_without_the_stub_is_kept(cluster, provider):
    gate, first = provider.gate("charge", "o-1", "after"), cluster.worker(concurrency=1)
    cluster.service()
    run = cluster.start("remote")
    gate.reached()
    first.kill()
    older = cluster.worker(concurrency=1, TEST_OLDER="1")
    gate.open()
    until(lambda: older.said("keeps a report"))
    older.kill()
    cluster.worker(concurrency=1)
    assert run.wait(60).state == "completed"
    assert (provider.ledger("o-1"), "unknown" in events(run)) == (SHIPPED, False)


def test_a_busy_service_that_lacks_one_handler_is_a_stall(cluster):
    cluster.worker(concurrency=1), cluster.service()
    left_out, numbers = cluster.start("remote_unserved"), count()

    def stalled_beside_other_traffic():
        assert cluster.start("remote", f"o-{next(numbers)}").wait(60).state == "completed"
        return left_out.status().stalled

    [stall] = until(stalled_beside_other_traffic)
    assert (stall.cause, stall.task) == ("no_service", "sagas.remote_unserved.charge")
