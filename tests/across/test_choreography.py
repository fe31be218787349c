from itertools import product

import pytest

import sagas
from tests.apps.across.definitions import OrderCreated, OrderFailed, ParcelSigned
from tests.support.cluster import QUEUES, REFUNDED, SHIPPED, reaches
from tests.support.waiting import until

SERVICES = ("inventory", "payments", "shipping", "orders")
HAPPY = [
    "OrderCreated",
    "InventoryReserved",
    "PaymentProcessed",
    "ShipmentCreated",
    "OrderFulfilled",
]


def names(run):
    return [event.name for event in run.status().events]


def test_services_that_do_not_know_each_other_fulfil_and_unwind(make_services, database):
    cluster = make_services(database)
    provider = cluster.provider
    for service, queue in zip(SERVICES, (*QUEUES[1:], "celery,mail"), strict=True):
        cluster.worker("-Q", queue, pool="solo", TEST_SUBSCRIBERS=service)
    provider.script("charge", "declined", "reject")
    provider.script("ship", "unshippable", "reject")
    release = provider.gate("release", "unshippable")
    good, declined, unshippable = (
        cluster.sagas["checkout"].emit(OrderCreated(order_id=order))
        for order in ("good", "declined", "unshippable")
    )
    release.reached()
    assert names(unshippable) == [*HAPPY[:3], "ShipmentFailed"]  # and no OrderFailed yet
    release.open()

    assert (good.wait(60).state, names(good), provider.ledger("good")) == (
        "completed",
        HAPPY,
        SHIPPED,
    )
    assert declined.wait(60).state == unshippable.wait(60).state == "failed"
    assert names(declined) == [*HAPPY[:2], "PaymentFailed", "OrderFailed"]
    assert provider.ledger("declined") == ["reserve", "release", "apologise"]
    assert provider.ledger("unshippable") == [*REFUNDED, "apologise"]
    assert provider.requests("declined", "apologise")[0].data == "charge: Declined"
    assert provider.requests("unshippable", "refund")[0].data == "v-secret"
    for run in (good, declined, unshippable):
        events = run.status().events
        assert [each.causation_id for each in events] == [None, *(each.id for each in events[:-1])]
    created, reserved = good.status().events[:2]
    seen = ["tok_4242secret", "reserve-good", good.id, "InventoryReserved", reserved.id, created.id]
    assert provider.requests("good", "charge")[0].data == seen
    shown = cluster.cli("show", "unshippable").stdout
    assert "after ShipmentFailed" in shown
    assert "compensated" in shown


def test_every_event_is_lost_doubled_and_reordered_in_turn(on_each_broker):
    cluster, provider = on_each_broker, on_each_broker.provider
    cluster.subscribers(*SERVICES)
    forward = ("reserve", "charge", "ship", "fulfil", "confirm")
    backward = ("charge.compensate", "reserve.compensate", "apologise")
    runs = {}
    for operation, fault in product(forward + backward, ("lose", "double", "late")):
        order = f"{operation} {fault}"
        provider.script("ship", order, then="reject" if operation in backward else "ok")
        runs[order] = cluster.start_tampered("checkout", order, f"command {operation}", fault)
    for run in runs.values():
        run.wait(120)
    # A step that a busy worker finds by itself has no message to harm.
    spared = cluster.untouched_rules()
    assert len(spared) < len(runs) / 2
    late = len(runs) / 3 - sum(each.endswith("late") for each in spared)
    until(lambda: len(list(cluster.folder.glob("late-*"))) >= late)
    assert cluster.start("checkout").wait(60).state == "completed"  # behind every late message
    for order, run in runs.items():
        expected = (
            ("completed", SHIPPED)
            if order.split()[0] in forward
            else ("failed", [*REFUNDED, "apologise"])
        )
        assert (run.status().state, provider.ledger(order)) == expected, order
        assert all(step.attempts == 1 for step in run.status().steps.values()), order


def test_an_event_reaches_its_subscriber_across_a_broker_flush(on_each_broker):
    cluster = on_each_broker
    cluster.subscribers("payments").kill()
    cluster.worker("-X", "payments", TEST_SUBSCRIBERS="inventory shipping orders")
    run = cluster.start("checkout")
    until(lambda: cluster.backlog("payments"))
    cluster.broker.flush(QUEUES)
    cluster.subscribers("payments")
    assert (run.wait(60).state, cluster.provider.ledger("o-1")) == ("completed", SHIPPED)


def test_a_flow_that_stalls_parks_and_goes_on_once_it_has_a_subscriber(cluster, provider):
    cluster.subscribers("inventory", "payments", "orders")
    retried, cancelled = cluster.start("checkout_hasty"), cluster.start("checkout_hasty", "o-2")
    for run in (retried, cancelled):
        [parked] = run.wait(60).parked
        assert parked.reason.endswith("nobody subscribes to PaymentProcessed")
    assert f"cancel {retried.id}" in cluster.cli("show", "o-1").stdout
    cancelled.cancel()
    reaches(cancelled, "failed")
    cluster.subscribers(*SERVICES)
    retried.retry()
    reaches(retried, "completed")
    assert (provider.ledger("o-1"), provider.ledger("o-2")) == (SHIPPED, [*REFUNDED, "apologise"])


def test_a_flow_may_start_before_any_service_has(cluster, provider):
    run = cluster.start("checkout")
    cluster.subscribers(*SERVICES)
    assert (run.wait(60).state, provider.ledger("o-1")) == ("completed", SHIPPED)


def test_a_renamed_subscriber_replaces_itself_and_charges_once(cluster, provider):
    old = cluster.subscribers("inventory", "payments", "shipping", "signatures")
    in_flight = cluster.start("checkout")
    until(lambda: "ShipmentCreated" in names(in_flight))
    old.kill()
    cluster.subscribers("inventory", "payments_renamed", "shipping", "signatures")
    fresh = cluster.start("checkout", "o-2")
    for order, run in (("o-1", in_flight), ("o-2", fresh)):
        until(lambda: "ShipmentCreated" in names(run))  # noqa: B023
        cluster.sagas["checkout"].emit(ParcelSigned(order_id=order, by="a neighbour"))
        assert run.wait(60).state == "completed"
        assert provider.ledger(order) == ["reserve", "charge", "ship", "signed"]
    listed = cluster.cli("subscribers", "checkout", "--remove", "ship").stdout
    assert [line.split()[0] for line in listed.splitlines()[1:]] == ["collect", "fulfil", "reserve"]
    assert cluster.cli("subscribers", "checkout", "--remove", "ship").returncode == 1


def test_a_retired_subscriber_serves_only_the_runs_that_began_with_it(cluster, provider):
    cluster.subscribers(*SERVICES).kill()
    in_flight = cluster.start("checkout")
    cluster.subscribers("inventory", "payments", "shipping_retired", "orders")
    assert (in_flight.wait(60).state, provider.ledger("o-1")) == ("completed", SHIPPED)
    [parked] = cluster.start("checkout_hasty", "o-2").wait(60).parked
    assert "ship" not in provider.ledger("o-2")
    assert parked.cause == "stalled"


def test_a_remote_subscriber_is_sent_its_command_though_the_sweeper_lacks_the_stub(cluster):
    cluster.subscribers("inventory", "payments", "orders")
    cluster.beat()
    cluster.worker("-Q", "stubs", TEST_SUBSCRIBERS="shipping_remote", concurrency=1)
    cluster.service("shipping")
    assert cluster.start("checkout").wait(30).state == "completed"
    assert cluster.provider.ledger("o-1") == SHIPPED
    assert cluster.provider.requests("o-1", "ship")[0].data == "12 Private Lane"


def test_the_application_emits_in_its_own_transaction_and_once(cluster, provider):
    cluster.subscribers("signatures")
    flow, signed = cluster.sagas["checkout"], ParcelSigned(order_id="o-1", by="a neighbour")
    with pytest.raises(sagas.NotFound):
        flow.emit(signed)
    run = flow.emit(OrderCreated(order_id="o-1"))
    with cluster.engine.database.transaction() as connection:
        flow.emit(signed, connection=connection)
        connection.rollback()
    assert names(run) == ["OrderCreated"]
    with cluster.engine.database.transaction() as connection:
        assert (
            flow.emit(signed, connection=connection)
            == flow.emit(signed, connection=connection)
            == run
        )
    assert run.wait(60).state == "completed"
    flow.emit(signed)
    assert [each.data for each in provider.requests("o-1", "signed")] == ["a neighbour"]
    with pytest.raises(sagas.Refused, match="has completed"):
        flow.emit(signed, id="another")
    with pytest.raises(sagas.InvalidInput, match="cancel"):
        flow.emit(OrderFailed(order_id="o-1", reason="no"))


def test_an_event_starts_an_orchestrated_saga(cluster, provider):
    cluster.subscribers(*SERVICES, "loyalty")
    assert cluster.start("checkout").wait(60).state == "completed"
    [award] = until(lambda: provider.requests("points:o-1", "award"))
    assert award.data == ["charge-o-1", 5]
