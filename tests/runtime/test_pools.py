"""One executor under each of Celery's pools and their options."""

import signal

import pytest

from tests.support.cluster import events, reaches
from tests.support.waiting import until

ASYNC_SAGAS = "concurrent exiting hanging mixed"  # which gevent cannot run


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


def test_an_async_handler_that_exits_ends_only_its_own_attempt(make_crowd):
    cluster = make_crowd(saga_async_concurrency=20)
    worker = cluster.worker(concurrency=1)
    others = cluster.start_many("concurrent", 2, cents=3)  # which wait for a third
    until(lambda: all("claimed" in events(run) for run in others))
    assert "HandlerExited" in cluster.start("exiting").wait(60).parked[0].reason
    others.append(cluster.start("concurrent", "third", cents=3))
    assert {run.wait(60).state for run in others} == {"completed"}
    until(lambda: worker.said("a task or callback of an async handler raised: RuntimeError"))
    assert not worker.said("quotes o-1")


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_long_async_handlers_keep_nothing_else_out_of_the_slot(make_crowd, pool):
    cluster = make_crowd(saga_async_concurrency=20)
    worker, runs, gates = cluster.worker(pool=pool, concurrency=1), [], []
    for number in range(3):
        gates.append(cluster.provider.gate("charge", f"o-{number}"))
        runs.append(cluster.start("mixed", f"o-{number}"))
        gates[-1].reached()
        cluster.swept_again(6)  # longer than a turn
    assert cluster.start("mixed", "quick").wait(60).state == "completed"
    cluster.app.send_task("tests.nap", (0,))
    until(lambda: worker.said("'rested'"))

    worker.popen.terminate()
    until(lambda: list(cluster.folder.glob("sagas-*/stopping")))
    for gate in gates:
        gate.open()
    assert worker.popen.wait(60) == 0
    assert [events(run, "charge") for run in runs] == [["claimed", "done"]] * 3
    assert [worker.output.count(f"postrun {run.id}:charge:1") for run in runs] == [1] * 3


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_cold_shutdown_waits_for_no_async_handler(make_crowd, pool):
    cluster = make_crowd(saga_async_concurrency=20)
    worker = cluster.worker(pool=pool)
    [run] = cluster.start_many("concurrent", 1, cents=2)  # it waits for a second
    until(lambda: events(run, "meet"))
    worker.stop(signal.SIGQUIT)
    assert "done" not in events(run)


def test_a_process_that_is_replaced_first_finishes_its_async_handlers(make_crowd):
    cluster = make_crowd(saga_async_concurrency=20)
    cluster.worker("--max-tasks-per-child", 1)
    runs = cluster.start_many("mixed", 30)
    assert {run.wait(60).steps["charge"].attempts for run in runs} == {1}
    assert cluster.count("completed", "mixed") == 30


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_gevent_runs_sync_handlers_at_once_and_refuses_async_ones(make_crowd, broker):
    cluster = make_crowd(broker=broker)
    refusing = cluster.worker(pool="gevent", ready=False)
    assert refusing.popen.wait(60) != 0
    assert "cannot run the async handler sagas.concurrent.meet" in refusing.output
    cluster.provider.script("last", "line-0", "reject")
    gate = cluster.provider.gate("first", "line-1")
    cluster.worker(pool="gevent", concurrency=8, TEST_WITHOUT=ASYNC_SAGAS)
    runs = cluster.start_many("line", 30)
    assert {run.wait(60).state for run in runs[2:]} == {"completed"}
    gate.open()
    assert [run.wait(60).state for run in runs[:2]] == ["failed", "completed"]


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


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_a_backlog_fills_a_pool_without_a_message_for_each_slot(cluster, provider, pool):
    gates = [provider.gate("only", f"other-{n}") for n in range(100)]
    worker = cluster.worker(pool=pool, concurrency=100, TEST_WITHOUT=ASYNC_SAGAS)
    runs = cluster.start_many("other", 100)
    for gate in gates:
        gate.reached()
    assert worker.output.count("] received") < 70
    worker.popen.terminate()
    for gate in gates:
        gate.open()
    assert worker.popen.wait(60) == 0
    assert [events(run, "only") for run in runs] == [["claimed", "done"]] * 100
