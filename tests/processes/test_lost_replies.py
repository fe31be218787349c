"""Failure cases in which the provider or a deadline leaves the outcome unknown."""

import signal
import time

import pytest

import sagas
from sagas import Done, NotDone, Rejected
from tests.support.cluster import SHIPPED, events, reaches
from tests.support.waiting import until


def test_a_reply_lost_once_is_sent_again_under_the_same_key(cluster, provider):
    provider.script("charge", "o-1", "lose_reply")
    cluster.worker()
    assert cluster.start("keyed").wait(60).state == "completed"
    assert provider.ledger("o-1") == SHIPPED
    first, second = provider.requests("o-1", "charge")
    assert (first.key, first.attempt, second.attempt) == (second.key, 1, 2)
    assert len(first.key) == 36


def test_when_every_reply_is_lost_the_reconciler_finds_the_charge(cluster, provider):
    provider.script("charge", "o-1", then="lose_reply")
    cluster.worker()
    status = cluster.start("reconciled").wait(60)
    assert (status.state, status.result("charge")) == ("completed", "charge-o-1")
    assert provider.ledger("o-1") == SHIPPED


@pytest.mark.parametrize(("saga", "sent"), [("plain", 1), ("keyed", 3)])
def test_without_a_reconciler_the_run_parks_with_the_stock_held(cluster, provider, saga, sent):
    provider.script("charge", "o-1", then="lose_reply")
    cluster.worker()
    run = cluster.start(saga)
    assert run.wait(60).state == "manual_intervention"
    assert provider.ledger("o-1") == ["reserve", "charge"]
    assert len(provider.requests("o-1", "charge")) == sent

    run.resolve("charge", Done("ch_by_hand"), reason="seen at the provider")
    assert run.wait(60).state == "completed"
    assert provider.ledger("o-1") == SHIPPED
    assert provider.requests("o-1", "confirm")[0].data == "ch_by_hand"


def test_a_request_that_never_arrived_is_repeated_only_after_settling(cluster, provider):
    provider.script("charge", "o-1", "drop")
    cluster.worker()
    run = cluster.start("reconciled")
    assert run.wait(60).state == "completed"
    assert provider.ledger("o-1") == SHIPPED
    first, second = provider.requests("o-1", "charge")
    assert second.at - first.at >= 0.3


@pytest.mark.parametrize(
    ("outcome", "state", "ledger"),
    [
        (NotDone(), "completed", SHIPPED),
        (NotDone(new_key=True), "completed", SHIPPED),
        (Rejected("no such charge"), "failed", ["reserve", "release"]),
    ],
)
def test_an_operator_says_that_nothing_happened(cluster, provider, outcome, state, ledger):
    provider.script("charge", "o-1", "drop")
    cluster.worker()
    run = cluster.start("plain")
    assert run.wait(60).state == "manual_intervention"
    with pytest.raises(sagas.Refused, match="cannot help"):
        run.retry()

    def accepted():
        try:
            return run.resolve("charge", outcome)
        except sagas.Refused as refusal:
            assert "not settled" in str(refusal)  # noqa: PT017

    until(accepted)
    assert run.wait(60).state == state
    assert provider.ledger("o-1") == ledger
    keys = {request.key for request in provider.requests("o-1", "charge")}
    assert len(keys) == 1 + getattr(outcome, "new_key", 0)


@pytest.mark.parametrize(
    ("saga", "state", "ledger"),
    [
        ("forgetful", "manual_intervention", ["reserve", "charge"]),
        ("forgetful_reconciled", "completed", SHIPPED),
    ],
)
def test_nothing_is_resent_once_the_provider_has_forgotten_the_key(
    cluster, provider, saga, state, ledger
):
    provider.key_ttl = 3
    gate = provider.gate("charge", "o-1", "after")
    worker = cluster.worker()
    run = cluster.start(saga)
    gate.reached()
    worker.kill()
    until(lambda: time.monotonic() - provider.requests("o-1", "charge")[0].at > provider.key_ttl)
    cluster.worker()
    assert run.wait(60).state == state
    assert provider.ledger("o-1") == ledger
    assert len(provider.requests("o-1", "charge")) == 1


@pytest.mark.parametrize(
    ("reply", "state", "ledger"),
    [
        ("ok", "failed", ["reserve", "release", "charge", "refund"]),
        ("lose_reply", "manual_intervention", ["reserve", "release", "charge"]),
    ],
)
def test_an_attempt_that_wakes_after_the_rollback_is_undone_or_parks(
    cluster, provider, reply, state, ledger
):
    gate = provider.gate("charge", "o-1", "before", then=reply)
    frozen = cluster.worker(pool="threads")
    run = cluster.start("hasty_once")
    gate.reached()
    frozen.send(signal.SIGSTOP)
    cluster.worker()
    assert reaches(run, "failed")
    assert provider.ledger("o-1") == ["reserve", "release"]

    gate.open()
    frozen.send(signal.SIGCONT)
    until(lambda: any(event.startswith("late_") for event in events(run)))
    assert run.wait(60).state == state
    assert provider.ledger("o-1") == ledger
    if state == "manual_intervention":
        run.retry(reason="ask the reconciler again")
        assert run.wait(60).state == "failed"
        assert provider.ledger("o-1") == [*ledger, "refund"]


def test_a_live_attempt_past_its_deadline_is_not_judged_by_an_empty_lookup(cluster, provider):
    gate = provider.gate("charge", "o-1", "before")
    cluster.worker(pool="threads")
    run = cluster.start("hasty_once")
    until(lambda: len(provider.requests("o-1", "find_charge")) >= 4)  # well past the lease
    assert run.status().state == "pending"
    gate.open()
    assert run.wait(60).state == "completed"
    assert provider.ledger("o-1") == SHIPPED


def test_a_reply_and_its_deadline_arrive_together(cluster, provider):
    gates = {f"o-{n}": provider.gate("charge", f"o-{n}", "after") for n in range(12)}
    cluster.worker(pool="threads", concurrency=12)
    runs = {order: cluster.start("hasty", order) for order in gates}
    for gate in gates.values():
        gate.reached()
    # The first reply is as early as can be, the last is after its deadline, the rest race it.
    for position, (order, gate) in enumerate(gates.items()):
        sent = provider.requests(order, "charge")[0].at
        until(lambda: position == 0 or time.monotonic() > sent + 0.9 + position * 0.03)  # noqa: B023
        if position == len(gates) - 1:
            reaches(runs[order], "manual_intervention")
        gate.open()
    for order, run in runs.items():
        assert reaches(run, "completed")
        assert provider.ledger(order) == SHIPPED
        assert sum(event.endswith("done") for event in events(run, "charge")) == 1
        assert events(run, "ship").count("claimed") == 1


def test_the_time_limit_ends_a_stuck_handler_and_its_outcome_stays_unknown(cluster, provider):
    provider.gate("charge", "o-1", "after")
    cluster.worker()
    # A rate limit sends the step through the broker, so that it has its own time limit.
    cluster.app.control.rate_limit("sagas.hasty.charge", "1000/s", reply=True, limit=1, timeout=30)
    run = cluster.start("hasty")
    until(lambda: "late_unknown" in events(run))
    assert run.status().state == "manual_intervention"
    assert provider.ledger("o-1") == ["reserve", "charge"]


def test_a_result_that_cannot_be_stored_is_neither_repeated_nor_forgotten(cluster, provider):
    cluster.worker()
    run = cluster.start("unstorable")
    status = run.wait(60)
    assert (status.state, status.steps["charge"].state) == ("manual_intervention", "done")
    assert "cannot be stored" in status.failure.reason
    with pytest.raises(sagas.Refused):
        run.retry()
    with pytest.raises(sagas.InvalidInput, match="result of charge"):
        run.resolve("charge", Done("still not a number"))
    run.resolve("charge", Done(7))
    assert run.wait(60).state == "completed"
    assert provider.ledger("o-1") == ["charge", "ship"]
    assert provider.requests("o-1", "ship")[0].data == 7
