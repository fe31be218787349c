from datetime import UTC, datetime, timedelta

import pytest

import sagas
from tests.support.cluster import events, reaches
from tests.support.provider import Gate
from tests.support.waiting import until


def test_one_of_three_branches_is_killed_and_its_retry_is_rejected(cluster, provider):
    killed, gates = (
        Gate(then="die_before"),
        [provider.gate(name, "o-1") for name in ("left", "right")],
    )
    provider.script("middle", "o-1", killed, then="reject")
    cluster.worker(concurrency=4)
    run = cluster.start("parallel")
    for gate in (killed, *gates):
        gate.reached()  # all three at once
    assert len({provider.requests("o-1", name)[0].pid for name in ("left", "middle", "right")}) == 3
    killed.open()
    reaches(run, "compensating")
    cluster.swept_again()
    assert provider.ledger("o-1") == ["first"]  # nothing is undone while the siblings run
    for gate in gates:
        gate.open()
    assert str(run.wait(60).failure) == "middle: Declined"
    assert provider.ledger("o-1")[3:] == ["undo_right", "undo_left", "undo_first"]
    assert provider.requests("o-1", "last") == []


def test_items_run_a_few_at_a_time_and_keep_their_order(on_each_database):
    cluster, provider = on_each_database, on_each_database.provider
    cluster.threads()
    guests = ["ann", "bo", "cy", "dee", "ed"]
    gates = [provider.gate("room", f"o-1:{guest}") for guest in guests]
    run, empty = cluster.start("fanned", guests=guests, car=True), cluster.start("fanned", "o-2")
    for gate in gates[:3]:
        gate.reached()
    assert [each.state for each in run.status().steps["room"].items] == ["running"] * 3
    for gate in reversed(gates):
        gate.open()
    assert run.wait(60).result("room") == ["ANN", "BO", "CY", "DEE", "ED"]
    assert provider.requests("o-1", "pay")[0].data == [["ANN", "BO", "CY"], [3, 2, 2], "car-o-1"]
    assert len({provider.requests(f"o-1:{guest}", "room")[0].key for guest in guests}) == 5
    assert empty.wait(60).steps["rent"].state == "skipped"
    assert provider.requests("o-2", "pay")[0].data == [[], [], None]


def test_a_long_list_unwinds_every_item_that_was_done_and_no_skipped_step(on_each_database):
    cluster, provider = on_each_database, on_each_database.provider
    cluster.threads()
    guests = [f"{number}{'x' * 200}" for number in range(120)]  # longer than what a load carries
    rejection = provider.gate("room", f"o-1:{guests[100]}", then="reject")
    provider.script("pay", "o-2", "reject")
    runs = [
        cluster.start("fanned", "o-1", guests=guests),
        cluster.start("fanned", "o-2", guests=guests[:9]),
    ]
    # An earlier item that no worker had claimed by the rejection would never run.
    until(lambda: all(provider.ledger(f"o-1:{guest}") for guest in guests[:100]))
    rejection.open()
    assert [str(run.wait(120).failure) for run in runs] == ["room[100]: Declined", "pay: Declined"]
    ledgers = [provider.ledger(f"o-1:{guest}") for guest in guests]
    assert ledgers[:100] == [["room", "vacate"]] * 100
    assert all(each in ([], ["room", "vacate"]) for each in ledgers)
    assert ledgers[-1] == []
    assert provider.requests(f"o-2:{guests[8]}", "vacate")[0].data == guests[8].upper()
    assert (provider.ledger("o-2"), runs[1].status().steps["room"].state) == ([], "compensated")


def test_a_child_is_undone_with_its_parent_and_each_sees_the_other(on_each_database):
    cluster, provider = on_each_database, on_each_database.provider
    cluster.threads()
    provider.script("innermost", "child fails", "reject")
    provider.script("last", "parent fails", "reject")
    provider.script("last", "parks", "reject")
    provider.script("undo_inner", "parks", "reject")
    gate = provider.gate("inner", "cancelled")
    cluster.start("child", "taken").wait(60)
    orders = ("good", "child fails", "parent fails", "parks", "cancelled", "taken")
    runs = {order: cluster.start("parent", order) for order in orders}
    gate.reached()
    runs["cancelled"].cancel()
    reaches(cluster.sagas["child"].get("cancelled"), "compensating")
    gate.open()

    assert runs["good"].wait(60).result("child") == {
        "inner": "inner-good",
        "innermost": "innermost-good",
    }
    assert str(runs["child fails"].wait(60).failure) == "child: innermost: Declined"
    assert "already belongs to run" in runs["taken"].wait(60).failure.reason
    status = runs["parks"].wait(60)
    child = sagas.get(status.steps["child"].child)
    assert (status.parked[0].cause, child.status().parent) == ("child", status.id)
    with pytest.raises(sagas.Refused, match=f"{child.id}.*Repair that run"):
        runs["parks"].retry()
    child.retry()
    whole = ["first", "inner", "innermost", "undo_innermost", "undo_inner", "undo_first"]
    part = ["first", "inner", "undo_inner", "undo_first"]
    for order, ledger in (
        ("parent fails", whole),
        ("parks", whole),
        ("child fails", part),
        ("cancelled", part),
    ):
        reaches(runs[order], "failed")
        assert provider.ledger(order) == ledger
    assert provider.ledger("taken") == ["inner", "innermost", "first", "undo_first"]


def test_a_letter_whose_sender_died_is_delivered_by_the_sweep(cluster, provider, monkeypatch):
    gate = provider.gate("inner", "o-1")
    cluster.threads()
    run = cluster.start("parent")
    gate.reached()
    monkeypatch.setattr(cluster.engine, "announce", lambda *_: None)
    run.cancel()
    reaches(cluster.sagas["child"].get("o-1"), "compensating")
    gate.open()
    assert run.wait(60).state == "failed"


def test_signals_and_timers_hold_no_worker_and_no_message(on_each_database):
    cluster = on_each_database
    soon = datetime.now(UTC) + timedelta(seconds=5)
    early, late = cluster.start("approved", at=soon), cluster.start("approved", "o-2")
    asleep = cluster.start("approved", "o-3", at=soon + timedelta(days=30))
    naive = cluster.start("approved", "o-4", at=datetime(2020, 1, 1))
    for run in (early, early, asleep, naive):
        run.send("approval", {"by": "ann"})
    with pytest.raises(sagas.Refused, match="another value"):
        early.send("approval", {"by": "bo"})
    with pytest.raises(sagas.InvalidInput, match="by"):
        late.send("approval", {})
    with pytest.raises(sagas.Refused, match="Did you mean 'approval'"):
        late.send("aproval", {})
    cluster.worker(concurrency=1)
    expired = cluster.start("expiring", "o-5")
    assert str(expired.wait(60).failure) == "approval: its signal did not come in time"
    with pytest.raises(sagas.Refused, match="failing or has failed"):
        expired.send("approval")
    assert early.wait(60).updated_at >= soon
    assert (early.status().result("approval").by, events(early).count("signalled")) == ("ann", 1)
    assert "without a time zone" in naive.wait(60).failure.reason
    assert until(lambda: asleep.status().steps["last"].until) == soon + timedelta(days=30)
    until(lambda: not cluster.waiting() and not cluster.backlog())
    assert late.status().state == "pending"
    late.send("approval", {"by": "bo"})
    asleep.cancel()
    assert (late.wait(60).state, asleep.wait(60).state) == ("completed", "failed")
