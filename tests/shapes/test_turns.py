"""Locks, limits and pauses."""

from itertools import combinations
from random import Random

import pytest

import sagas
from tests.support.cluster import reaches
from tests.support.waiting import until


def test_runs_that_share_a_lock_go_one_at_a_time_in_order_of_arrival(on_each_database):
    cluster, provider, random = on_each_database, on_each_database.provider, Random(1)
    cluster.threads(), cluster.worker()
    inputs = [{"order_id": f"o-{99 - n}", "accounts": random.sample("abcde", 2)} for n in range(40)]
    provider.script("last", "o-90", "reject")
    locked = cluster.sagas["locked"]
    runs = locked.start_many(inputs[:20]) + [locked.start(each) for each in inputs[20:30]]
    for each in inputs[30:]:
        with cluster.engine.database.transaction() as connection:
            runs.append(locked.start(each, connection))
    assert [run.wait(120).state for run in runs].count("completed") == 39

    def times(input):
        calls = ("first", "last", "undo_first")
        return [each.at for call in calls for each in provider.requests(input["order_id"], call)]

    for earlier, later in combinations(inputs, 2):
        if set(earlier["accounts"]) & set(later["accounts"]):
            assert max(times(earlier)) < min(times(later)), (earlier, later)
    until(lambda: not cluster.sql("SELECT 1 FROM sagas_locks"))


def test_a_holder_that_hangs_surfaces_and_resolving_it_admits_the_waiter(cluster, provider):
    cluster.threads()
    provider.gate("first", "holder", "after")
    holder = cluster.start("locked_hasty", "holder", accounts=["a"])
    waiter, quitter = (
        cluster.start("locked", order, accounts=["a", "b"]) for order in ("waiter", "quitter")
    )
    assert holder.wait(60).state == "manual_intervention"
    assert cluster.start("locked", "unrelated", accounts=["c"]).wait(60).state == "completed"
    [blocker] = waiter.status().blocked_by
    assert (blocker.lock, blocker.run_id, blocker.state) == (
        "account:a",
        holder.id,
        "manual_intervention",
    )
    assert holder.id in cluster.cli("show", "waiter").stdout
    assert quitter.cancel().state == "failed"
    assert provider.ledger("waiter") == []
    holder.resolve("first", sagas.Done("by hand"))
    assert waiter.wait(60).state == "completed"


def test_a_run_whose_start_commits_late_does_not_share_the_lock(cluster, provider):
    cluster.threads()
    gate = provider.gate("first", "prompt")
    with cluster.engine.database.transaction() as connection:
        slow = cluster.sagas["locked"].start({"order_id": "slow", "accounts": ["a"]}, connection)
        prompt = cluster.start("locked", "prompt", accounts=["a"])
        gate.reached()
    until(lambda: not cluster.waiting())
    assert [each.run_id for each in slow.status().blocked_by] == [prompt.id]
    gate.open()
    assert slow.wait(60).state == "completed"


def test_a_damaged_run_keeps_no_other_from_its_locks(cluster, monkeypatch):
    monkeypatch.setattr(cluster.engine, "announce", lambda *_: None)
    inputs = [{"order_id": name, "accounts": [name]} for name in "abc"]
    runs = cluster.sagas["locked"].start_many(inputs)
    cluster.sql("UPDATE sagas_runs SET progress = 'damaged' WHERE key = 'a'")
    cluster.threads()
    assert [run.wait(60).state for run in runs[1:]] == ["completed"] * 2


def test_a_script_does_not_end_before_its_runs_have_their_locks(cluster):
    script = (
        "from sagas.runtime import broker, relay, threads\n"
        "relay.SECONDS = broker.PATIENCE = threads.FLUSH_SECONDS = 60  # however slow the machine\n"
        "from tests.apps.shapes import define; locked = define()['locked']\n"
        "for n in range(30): locked.start({'order_id': f'o-{n}', 'accounts': [str(n)]})"
    )
    (cluster.folder / "script.py").write_text(script)
    cluster.python("script", PYTHONPATH=str(cluster.folder))
    assert cluster.sql("SELECT count(*) FROM sagas_locks WHERE held") == [(30,)]
    assert len(cluster.waiting()) == 30
    assert cluster.backlog()


def test_at_most_so_many_attempts_are_in_flight_across_workers(on_each_database):
    cluster, provider = on_each_database, on_each_database.provider
    orders = [f"o-{n}" for n in range(8)]
    gates = {order: provider.gate("last", order) for order in orders}
    cluster.threads(), cluster.threads()
    runs = [cluster.start("limited", order) for order in orders]

    def arrived():
        return [order for order in orders if provider.requests(order, "last")]

    opened = set()
    until(lambda: sum(":last:" in each for each in cluster.waiting()) == 6 and len(arrived()) == 2)
    while len(opened) < len(orders):
        until(lambda: len(arrived()) >= min(len(orders), len(opened) + 2))
        assert len(arrived()) <= len(opened) + 2
        opened.add(order := min(set(arrived()) - opened))
        gates[order].open()
    assert [run.wait(60).steps["last"].attempts for run in runs] == [1] * 8


def test_a_rate_holds_across_workers_and_waiting_spends_nothing(cluster):
    cluster.threads(), cluster.worker()
    runs = cluster.sagas["metered"].start_many({"order_id": f"o-{n}"} for n in range(21))
    statuses = [run.wait(60) for run in runs]
    claims = sorted(
        each.at for status in statuses for each in status.history if each.event == "claimed"
    )
    assert len(claims) == 21
    # The history's time is read just before the slot's.
    assert (
        min(
            (later - earlier).total_seconds()
            for earlier, later in zip(claims, claims[5:], strict=False)
        )
        > 0.9
    )


def test_a_pause_holds_queued_and_chained_work_until_it_is_resumed(on_each_database):
    cluster, provider = on_each_database, on_each_database.provider
    line = cluster.sagas["line"]
    queued = cluster.start("line")
    line.pause("first"), line.pause("last", reason="the provider is down")
    with pytest.raises(sagas.Refused, match="already paused"):
        line.pause("last")
    with pytest.raises(sagas.NotFound, match="Did you mean 'last'"):
        line.pause("lost")
    cluster.worker()
    until(lambda: not cluster.backlog())
    cluster.swept_again()
    assert provider.ledger("o-1") == []
    line.resume("first")
    cancelled = cluster.start("line", "o-2")
    for run in (queued, cancelled):
        until(lambda: "last" in run.status().paused)  # noqa: B023
    assert queued.status().paused["last"].reason == "the provider is down"
    cluster.swept_again(8)  # longer than its timeout
    cancelled.cancel()
    reaches(cancelled, "failed")
    assert (provider.ledger("o-1"), cluster.backlog()) == (["first"], 0)
    line.resume("last")
    assert queued.wait(60).steps["last"].attempts == 1
    with pytest.raises(sagas.Refused, match="no paused operation"):
        line.resume("last")
