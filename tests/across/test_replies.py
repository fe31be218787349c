from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

import sagas
from sagas import Done, Rejected
from tests.support.cluster import events, reaches
from tests.support.waiting import until


def accepted(run):
    until(lambda: run.status().steps["charge"].state == "accepted")
    return run.status().steps["charge"].idempotency_key


def test_a_webhook_settles_the_operation_once_and_no_worker_waits_for_it(make_services, database):
    cluster = make_services(database)
    cluster.worker(concurrency=1)
    paid, declined = cluster.start("webhook"), cluster.start("webhook", "o-2")
    keys = accepted(paid), accepted(declined)
    with pytest.raises(sagas.InvalidInput, match="the result of charge"):
        sagas.reply(keys[0], Done("not a number"))
    with ThreadPoolExecutor(4) as pool:
        news = list(pool.map(lambda _: sagas.reply(keys[0], Done(7)), range(6)))
    assert sorted(news) == [False] * 5 + [True]
    sagas.reply(keys[0], Rejected("out of order"))
    sagas.reply(keys[1].upper(), Rejected("no funds"))
    assert paid.wait(60).state == "completed"
    assert [each.data for each in cluster.provider.requests("o-1", "ship")] == [7]
    assert str(declined.wait(60).failure) == "charge: no funds"
    for unknown in (uuid4(), paid.id, "", None, "'; DROP TABLE sagas_runs"):
        with pytest.raises(sagas.NotFound):
            sagas.reply(unknown, Done(7))


@pytest.mark.parametrize("handler_then", ["ok", "lose_reply", "die_after"])
def test_a_reply_that_comes_before_the_handler_has_returned(cluster, provider, handler_then):
    gate = provider.gate("charge", "o-1", "after", then=handler_then)
    cluster.worker()
    run = cluster.start("webhook")
    gate.reached()
    assert sagas.reply(provider.requests("o-1", "charge")[0].key, Done(7))
    assert run.wait(60).state == "completed"
    gate.open()
    cluster.swept_again()
    assert (run.status().state, provider.ledger("o-1")) == ("completed", ["charge", "ship"])


def test_past_within_it_is_unknown_and_a_late_reply_still_counts(cluster, provider):
    cluster.worker()
    run = cluster.start("webhook_hasty")
    assert "no reply came in time" in run.wait(60).failure.reason
    key = run.status().steps["charge"].idempotency_key
    sagas.reply(key, Rejected("expired"))
    assert run.status().state == "failed"
    sagas.reply(key, Done(7))
    reaches(run, "failed")
    assert provider.ledger("o-1") == ["charge", "refund"]


def test_a_reply_in_a_transaction_that_rolls_back_is_not_recorded(cluster):
    cluster.worker()
    run = cluster.start("webhook")
    key = accepted(run)
    with cluster.engine.database.transaction() as connection:
        assert sagas.reply(key, Done(1), id="evt-1", connection=connection)
        connection.rollback()
    assert events(run, "charge") == ["claimed", "accepted"]
    assert sagas.reply(key, Done(2), id="evt-1")
    assert run.wait(60).result("charge") == 2


def test_a_service_without_the_database_replies_through_the_broker(cluster, provider):
    cluster.worker(concurrency=1)
    service = cluster.service()
    run = cluster.start("remote_later")
    key = accepted(run)
    for sent, outcome, answer in (
        (str(uuid4()), "rejected", "NotFound"),
        (key, 7, "InvalidInput"),
        (key, "rejected", "True"),
        (key, "rejected", "False"),
    ):
        task = "tests.apps.across.service.on_webhook"
        cluster.app.send_task(task, [sent, outcome], queue="payments")
        until(lambda: service.said(f"webhook {sent} {answer}"))  # noqa: B023
    assert (run.wait(60).state, provider.ledger("o-1")[-1]) == ("failed", "release")
