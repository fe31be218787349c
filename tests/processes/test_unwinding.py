"""Failure cases about compensation, cancelling and operators."""

from decimal import Decimal

import pytest

import sagas
from tests.support.cluster import REFUNDED, SHIPPED, events
from tests.support.waiting import until


def test_a_refund_that_always_fails_parks_alerts_once_and_is_retried(cluster, provider):
    provider.script("ship", "o-1", "reject")
    provider.script("refund", "o-1", then="busy")
    cluster.worker()
    run = cluster.start("plain")
    assert run.wait(60).state == "manual_intervention"
    assert provider.ledger("o-1") == ["reserve", "charge"]
    first, second, third = provider.requests("o-1", "refund")
    assert second.at - first.at >= 0.05
    assert third.at - second.at >= 0.1
    until(lambda: provider.ledger("alerts:o-1"))

    provider.script("refund", "o-1")
    assert run.retry(reason="fixed").state == "compensating"
    status = sagas.get(run.id).wait(60)
    assert (status.state, status.failure.step) == ("failed", "ship")
    assert provider.ledger("o-1") == REFUNDED
    assert len(provider.requests("alerts:o-1", "alert")) == 1


def test_an_email_that_fails_after_shipping_undoes_nothing(cluster, provider):
    provider.script("confirm", "o-1", then="drop")
    cluster.worker()
    status = cluster.start("plain").wait(60)
    assert (status.state, status.failure) == ("completed", None)
    assert status.steps["confirm"].state == "failed"
    assert "TimeoutError" in status.steps["confirm"].reason
    assert provider.ledger("o-1") == ["reserve", "charge", "ship"]


def test_cancel_in_mid_step_and_again_during_the_rollback(cluster, provider):
    charge, refund = provider.gate("charge", "o-1"), provider.gate("refund", "o-1")
    cluster.worker()
    run = cluster.start("pivoted")
    charge.reached()
    assert run.cancel(reason="changed my mind").state == "compensating"
    cluster.swept_again()
    assert provider.ledger("o-1") == ["reserve"]
    charge.open()
    refund.reached()
    with pytest.raises(sagas.Refused, match="already unwinding"):
        run.cancel()
    refund.open()
    status = run.wait(60)
    assert (status.state, status.failure.reason) == ("failed", "cancelled: changed my mind")
    assert provider.ledger("o-1") == REFUNDED
    assert [len(provider.requests("o-1", call)) for call in ("refund", "release")] == [1, 1]


def test_cancel_is_refused_from_the_pivots_first_claim(cluster, provider):
    ship, confirm = provider.gate("ship", "o-1"), provider.gate("confirm", "o-1")
    cluster.worker()
    run = cluster.start("pivoted")
    for gate in (ship, confirm):
        gate.reached()
        with pytest.raises(sagas.Refused, match="the pivot ship"):
            run.cancel()
        gate.open()
    assert run.wait(60).state == "completed"
    assert provider.ledger("o-1") == SHIPPED


def test_a_parcel_that_has_left_parks_the_run_before_any_refund(cluster, provider):
    ship = provider.gate("ship", "o-1")
    provider.script("unship", "o-1", then="reject")
    cluster.worker()
    run = cluster.start("plain")
    ship.reached()
    run.cancel()
    ship.open()
    status = run.wait(60)
    assert status.state == "manual_intervention"
    assert [each.operation for each in status.parked] == ["ship.compensate"]
    cluster.swept_again()
    assert provider.ledger("o-1") == ["reserve", "charge", "ship"]

    run.resolve("ship.compensate", sagas.Done(), reason="the parcel came back")
    assert run.wait(60).state == "failed"
    assert provider.ledger("o-1")[3:] == ["refund", "release"]


def test_async_handlers_typed_results_and_hooks(cluster, provider):
    provider.script("thank", "good", "die_before", "drop")
    provider.script("ship", "bad", "reject")
    cluster.worker(concurrency=1)
    bad = cluster.start("asynchronous", "bad")
    assert bad.wait(60).state == "failed"
    until(lambda: provider.ledger("bad") == ["charge", "refund", "apologise"])
    assert provider.requests("bad", "refund")[0].data == "v-secret"
    assert provider.requests("bad", "charge")[0].data == provider.requests("bad", "ship")[0].data

    good = cluster.start("asynchronous", "good")
    receipt = good.wait(60).result(cluster.sagas["asynchronous"].steps["charge"])
    assert (receipt.amount, receipt.voucher.get_secret_value()) == (Decimal("4.99"), "v-secret")
    until(lambda: provider.ledger("good") == ["charge", "ship", "thank"])
    assert provider.requests("good", "thank")[-1].data == "4.99"
    assert events(good).count("completed") == 1


def test_an_order_submitted_again_is_the_same_run_in_every_state(cluster, provider):
    provider.script("ship", "refunded", "reject")
    cluster.worker()
    for order, state, ledger in (("o-1", "completed", SHIPPED), ("refunded", "failed", REFUNDED)):
        first, at_once = cluster.start("plain", order), cluster.start("plain", order)
        assert first.wait(60).state == state
        later = cluster.start("plain", order)
        assert first.id == at_once.id == later.id
        assert (first.created, at_once.created, later.created) == (True, False, False)
        with pytest.raises(sagas.Conflict, match="cents"):
            cluster.start("plain", order, cents=500)
        cluster.swept_again()
        assert provider.ledger(order) == ledger
