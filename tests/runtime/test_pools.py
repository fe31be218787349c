"""One executor under each of Celery's pools and their options."""

import pytest

from tests.support.cluster import events, reaches
from tests.support.waiting import until


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_one_slot_runs_many_async_handlers_each_as_its_own_task(make_crowd, pool):
    cluster = make_crowd(saga_async_concurrency=20)
    runs = cluster.start_many("concurrent", 50, cents=20)
    worker = cluster.worker(pool=pool, concurrency=1)
    for number, run in enumerate(runs):
        own = [None, f"concurrent-{number}", f"{run.id}:meet:1", 20]
        assert run.wait(60).result("meet")[:4] == own
        until(lambda: worker.said(f"postrun {run.id}:meet:1"))  # noqa: B023


def test_an_async_handler_is_cancelled_at_its_deadline_and_others_go_on(make_crowd):
    cluster = make_crowd(saga_async_concurrency=20)
    cluster.worker(concurrency=1)
    hanging, others = cluster.start("hanging"), cluster.start_many("concurrent", 3, cents=3)
    until(lambda: cluster.provider.ledger("o-1") == ["cancelled"])
    assert "unknown" in events(reaches(hanging, "manual_intervention") and hanging)
    assert {run.wait(60).state for run in others} == {"completed"}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_gevent_runs_sync_and_async_handlers_at_once(make_crowd, broker):
    cluster = make_crowd(broker=broker)
    cluster.provider.script("last", "line-0", "reject")
    gate = cluster.provider.gate("first", "line-1")
    cluster.worker(pool="gevent", concurrency=8)
    plain, awaited = cluster.start_many("line", 30), cluster.start_many("concurrent", 12, cents=3)
    assert {run.wait(60).state for run in awaited} == {"completed"}
    gate.open()
    assert [run.wait(60).state for run in plain] == ["failed"] + ["completed"] * 29


def test_attempts_are_counted_though_each_process_ends_after_a_task(cluster):
    cluster.worker("--max-tasks-per-child", 1)
    for number in range(6):
        cluster.start("other", f"o-{number}").wait(60)
    until(lambda: cluster.engine.store.counters.read().get("sagas.other.only", {}).get("done") == 6)
    pids = {cluster.provider.requests(f"o-{n}", "only")[0].pid for n in range(6)}
    assert len(pids) > 2


def test_a_backlog_makes_an_autoscaled_pool_grow(cluster, provider):
    gates = [provider.gate("only", f"other-{n}") for n in range(3)]
    cluster.worker("--autoscale", "3,1")
    runs = cluster.start_many("other", 30)
    for gate in gates:
        gate.reached()
    for gate in gates:
        gate.open()
    assert {run.wait(60).state for run in runs} == {"completed"}
