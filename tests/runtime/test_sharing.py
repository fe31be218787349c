"""Who gets a slot next."""

import pytest

from tests.support.cluster import events
from tests.support.waiting import until


def calls_before(provider, order, call):
    at = provider.requests(order, call)[0].at
    return sum(each.at < at for some in list(provider._requests.values()) for each in some)


def test_runs_behind_a_rate_limit_hold_no_slot(cluster):
    limited = cluster.start_many("slowly", 300)
    cluster.worker(concurrency=1)
    assert limited[0].wait(60).state == "completed"
    assert cluster.start("other").wait(60).state == "completed"
    assert cluster.count("completed", "slowly") == 1


def test_a_small_saga_does_not_wait_for_a_large_ones_backlog(cluster, provider):
    cluster.start_many("line", 1000)
    run = cluster.start("other")
    cluster.worker(concurrency=1)
    run.wait(60)
    assert calls_before(provider, "o-1", "only") < 250


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_other_sagas_do_not_wait_for_one_runs_many_items(cluster, provider, pool):
    cluster.worker(pool=pool, concurrency=1)
    payroll = cluster.start("payroll", "staff", accounts=["slow"] * 10_000)
    until(lambda: provider.ledger("staff"))
    for number in range(10):
        assert cluster.start("other", f"o-{number}").wait(60).state == "completed"
    assert payroll.status().state == "pending"
    assert len(provider.ledger("staff")) < 5000


def test_items_that_were_claimed_ahead_do_not_begin_after_a_rejection(cluster):
    worker = cluster.worker(concurrency=1)
    assert cluster.start("payroll", "warm", accounts=["quick"] * 99).wait(60).state == "completed"
    run = cluster.start("payroll", "refused", accounts=["quick"] * 9 + ["bad"] + ["quick"] * 90)
    assert run.wait(60).state == "failed"
    done = [each.state for each in run.status().steps["pay"].items].count("done")
    history = events(run)
    assert "done" not in history[history.index("rejected") :]
    assert worker.output.count("paying refused") == done + 1


def test_a_compensation_goes_before_newer_runs(cluster, provider):
    gate = provider.gate("last", "o-1", then="reject")
    cluster.sagas["line"].pause("first.compensate")
    cluster.worker(concurrency=1)
    run = cluster.start("line")
    gate.reached()
    cluster.start_many("line", 1000)
    holding = provider.gate("first", "line-0")
    gate.open()
    holding.reached()
    until(lambda: run.status().paused)
    cluster.sagas["line"].resume("first.compensate")
    holding.open()
    assert run.wait(60).state == "failed"
    assert calls_before(provider, "o-1", "undo_first") < 250


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_an_ordinary_task_keeps_its_turn_in_a_backlog(cluster, provider, pool):
    cluster.configure(saga_lease=30)  # which also limits the pauses inside this long start
    cluster.start_many("line", 6000)
    worker = cluster.worker(pool=pool, concurrency=1)
    until(lambda: provider.ledger("line-0"))
    cluster.app.send_task("tests.nap", (0,))
    until(lambda: worker.said("'rested'"))
    assert cluster.count("started", "line") > 3000


def test_a_run_that_kills_its_process_makes_no_other_unknown(cluster, provider):
    provider.script("check", "poison", "die_after")
    orders = [*(f"o-{n}" for n in range(40)), "poison", *(f"o-{n}" for n in range(40, 80))]
    runs = cluster.sagas["quick"].start_many({"order_id": order} for order in orders)
    cluster.worker(concurrency=1)
    assert {run.wait(60).state for run in runs} == {"completed"}
    assert [run for run in runs if "unknown" in events(run)] == [runs[40]]
    assert events(runs[41]).count("claimed") == 2  # so it had been claimed with the poison
