"""Where work is due and nothing moves, every interface says why."""

import pytest

from sagas.console.admin_service import AdminService
from sagas.console.metrics import exposition
from sagas.runtime.stalls import BUSY_LEASES
from tests.operators.conftest import TOKENS, Dashboard
from tests.support.provider import Gate
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("options", "env", "cause", "code"),
    [
        (("-Q", "celery"), {}, "no_worker", 1),
        (("-Q", "payments"), {"TEST_WITHOUT": "apart"}, "no_handler", 0),
    ],
)
def test_each_interface_names_the_queue_the_handler_and_the_cause(
    make_crowd, options, env, cause, code
):
    """`check` lets through the code that brings a missing handler."""
    cluster = make_crowd(**TOKENS)
    worker, run, site = cluster.worker(*options, **env), cluster.start("apart"), Dashboard(cluster)
    [stall] = until(lambda: run.status().stalled)
    assert (stall.queue, stall.task, stall.cause) == ("payments", "sagas.apart.only", cause)
    checked, health = cluster.cli("check"), site("/health")
    assert (checked.returncode, str(stall) in checked.stdout) == (code, True)
    assert (health.status, health.json["stalls"][0]["reason"]) == (503, stall.reason)
    labels = f'cause="{cause}",queue="payments",task="sagas.apart.only"'
    assert f"sagas_stalled_seconds{{{labels}}}" in site("/metrics").text
    assert str(stall) in cluster.cli("show", run.id).stdout
    until(lambda: worker.said(str(stall)))
    cluster.swept_again(20)
    assert worker.output.count(str(stall)) == 1
    cluster.worker()
    assert run.wait(60).state == "completed"
    assert site("/health").status == 200


def test_a_worker_that_has_just_started_is_not_blamed_for_old_work(cluster):
    run, old = cluster.start("apart"), BUSY_LEASES * cluster.config["saga_lease"]
    until(lambda: any(each.seconds > old for each in run.status().stalled))
    worker = cluster.worker()
    assert run.wait(60).state == "completed"
    assert "take no work" not in worker.output


def test_a_backlog_a_limit_and_a_pause_are_no_stall(cluster, provider):
    gate = provider.gate("only", "other-0")
    cluster.sagas["line"].pause("first")
    cluster.start_many("slowly", 5), cluster.start_many("line", 5)
    cluster.worker(concurrency=1)
    until(lambda: cluster.count("completed", "slowly"))
    cluster.start_many("other", 8)
    gate.reached()
    until(
        lambda: AdminService().overview().outbox_lag["celery"] > 3.5 * cluster.config["saga_lease"]
    )
    assert AdminService().health().ok
    # More workers would help only the seven that wait for a slot.
    assert b'sagas_ready{queue="celery"} 7.0' in exposition(AdminService())


def test_an_error_that_would_only_come_again_is_reported_and_fails_alone(cluster):
    runs = cluster.start_many("quick", 30)
    cluster.sql(
        "ALTER TABLE sagas_runs ADD CONSTRAINT odd CHECK (key<>'quick-7' OR version = 1) NOT VALID"
    )
    worker, refused = cluster.worker(concurrency=1), runs.pop(7)
    assert {run.wait(60).state for run in runs} == {"completed"}
    [stall] = until(lambda: refused.status().stalled)
    assert (stall.cause, "CheckViolation" in stall.reason) == ("error", True)
    assert "raised unexpected" not in worker.output
    cluster.sql("ALTER TABLE sagas_runs DROP CONSTRAINT odd")
    assert refused.wait(60).state == "completed"


def test_a_limit_that_is_filled_by_a_dead_workers_attempts(cluster, provider):
    provider.script("first", "*", then=Gate())
    doomed, runs = cluster.worker(pool="threads", concurrency=24), cluster.start_many("limited", 21)
    until(lambda: cluster.count("pending", "limited") == 20)
    cluster.swept_again(25)  # longer than a lease
    assert AdminService().health().ok
    doomed.kill()
    cluster.worker()
    [waiting] = (run for run in runs if run.status().state == "started")
    assert until(lambda: waiting.status().stalled)[0].cause == "limit"


def test_a_rate_limit_that_has_room_hides_no_stall(cluster, provider):
    gate = provider.gate("only", "o-1")
    cluster.worker(concurrency=1)
    assert cluster.start("hourly", "first").wait(60).state == "completed"
    cluster.start("apart")  # which takes the only slot, for another queue
    gate.reached()
    waiting = cluster.start("hourly", "second")
    assert until(lambda: waiting.status().stalled)[0].cause == "not_taken"


def test_a_long_async_handler_hides_no_stall_of_its_queue(make_crowd):
    cluster = make_crowd(saga_async_concurrency=5)
    gates = [cluster.provider.gate("charge", "o-1"), cluster.provider.gate("only", "o-1")]
    cluster.worker(concurrency=1)
    for saga, gate in zip(("mixed", "apart"), gates, strict=True):
        cluster.start(saga)
        gate.reached()
    waiting = cluster.start("line", "second")
    assert until(lambda: waiting.status().stalled)[0].cause == "not_taken"
