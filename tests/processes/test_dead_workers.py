"""Failure cases in which a worker, beat or the database goes away."""

import os
import signal
from datetime import UTC, datetime

import pytest

from tests.support import servers
from tests.support.cluster import SHIPPED, events, reaches
from tests.support.provider import Gate
from tests.support.waiting import until

DEFAULTS = {"saga_lease": None, "saga_sweep_interval": None}


@pytest.mark.parametrize(("victim", "beat"), [("child", True), ("worker", True), ("worker", False)])
def test_a_killed_charge_is_taken_over_on_default_settings(make_cluster, victim, beat):
    cluster = make_cluster(**DEFAULTS)
    provider = cluster.provider
    gate = provider.gate("charge", "o-1", "after")
    worker = cluster.worker()
    if beat:
        cluster.beat()
    run = cluster.start("queued")
    gate.reached()
    cluster.worker()
    if victim == "child":
        os.kill(provider.requests("o-1", "charge")[0].pid, signal.SIGKILL)
    else:
        worker.kill()
    # Far short of the five-minute timeout. `make bench` measures how soon it is.
    status = run.wait(60)
    assert status.state == "completed"
    assert provider.ledger("o-1") == SHIPPED
    assert any("lease" in entry.detail for entry in status.history)


def test_a_killed_charge_without_a_reconciler_parks(cluster, provider):
    provider.script("charge", "o-1", "die_after")
    cluster.worker()
    assert cluster.start("plain").wait(60).state == "manual_intervention"
    assert provider.ledger("o-1") == ["reserve", "charge"]


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_step_that_kills_its_process_parks_while_other_runs_go_on(make_cluster, acks_late):
    cluster = make_cluster(task_acks_late=acks_late, task_reject_on_worker_lost=acks_late)
    cluster.provider.script("charge", "poison", then="die_before")
    worker = cluster.worker()
    poison = cluster.start("keyed", "poison")
    until(lambda: cluster.provider.requests("poison", "charge"))
    assert cluster.start("keyed", "fine").wait(60).state == "completed"
    assert poison.wait(90).state == "manual_intervention"
    assert len(cluster.provider.requests("poison", "charge")) == 3
    assert worker.alive


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_slow_step_keeps_its_lease(cluster, provider, pool):
    gate = provider.gate("charge", "o-1", "after")
    cluster.worker(pool=pool, concurrency=1)
    run = cluster.start("plain")
    gate.reached()
    cluster.swept_again(times=35)  # more than two leases, by a worker whose pool is full
    gate.open()
    assert run.wait(60).state == "completed"
    assert "unknown" not in events(run)


def test_a_warm_shutdown_finishes_its_step_and_claims_no_other(cluster, provider):
    gate = provider.gate("charge", "o-1", "after")
    worker = cluster.worker()
    run = cluster.start("plain")
    gate.reached()
    worker.popen.terminate()
    until(lambda: list(cluster.folder.glob("sagas-*/stopping")))
    gate.open()
    assert worker.popen.wait(60) == 0
    assert provider.ledger("o-1") == ["reserve", "charge"]
    assert run.status().steps["ship"].attempts == 0
    assert not list(cluster.folder.glob("sagas-*"))
    cluster.worker()
    assert run.wait(60).state == "completed"


def test_postgres_restarts_while_a_dead_workers_runs_are_recovered(cluster, provider, postgres):
    orders = [f"o-{n}" for n in range(250)]
    provider.script("charge", "*", then=Gate("after"))
    lookups = Gate("before")
    provider.script("find_charge", "*", *["ok"] * 40, then=lookups)
    doomed = cluster.worker(pool="threads", concurrency=250)
    runs = cluster.sagas["reconciled"].start_many({"order_id": order} for order in orders)
    until(lambda: all("charge" in provider.ledger(order) for order in orders))
    doomed.kill()

    survivor = cluster.worker(concurrency=4)
    lookups.reached()
    postgres.stop()
    lookups.open()
    until(lambda: survivor.said("waits for the database"))
    postgres.start()
    for order, run in zip(orders, runs, strict=True):
        assert run.wait(90).state == "completed"
        assert provider.ledger(order) == SHIPPED
    assert survivor.alive


def test_a_report_outlasts_the_database_and_its_own_time_limit(cluster, provider, postgres):
    gate = provider.gate("charge", "o-1", "after")
    cluster.worker()
    cluster.app.control.rate_limit("sagas.hasty.charge", "1000/s", reply=True, limit=1, timeout=30)
    run = cluster.start("hasty")
    gate.reached()
    postgres.stop()
    gate.open()
    until(lambda: list(cluster.folder.glob("celery-sagas-*/*.journal")))
    postgres.start()
    assert reaches(run, "completed")
    assert provider.ledger("o-1") == SHIPPED


def test_a_database_outage_costs_a_live_worker_no_lease(cluster, provider, postgres):
    gate = provider.gate("charge", "o-1", "after")
    busy = cluster.worker()
    run = cluster.start("plain")
    gate.reached()
    cluster.worker()
    # Frozen, the busy worker is the last to find the database again.
    postgres.stop()
    busy.send(signal.SIGSTOP)
    stopped = datetime.now(UTC)
    until(lambda: (datetime.now(UTC) - stopped).total_seconds() > cluster.config["saga_lease"])
    postgres.start()
    cluster.swept_again(times=1)
    busy.send(signal.SIGCONT)
    gate.open()
    assert run.wait(60).state == "completed"
    assert "unknown" not in events(run)


def test_prefork_workers_go_through_pgbouncer(cluster, provider, postgres):
    with servers.PgBouncer(postgres) as bouncer:
        cluster.configure(
            saga_database_url=bouncer.in_front_of(cluster.config["saga_database_url"])
        )
        assert cluster.cli("migrate").returncode == 0
        cluster.sql("CREATE TABLE entries (order_id text, cents integer)")
        provider.script("charge", "*", "lose_reply", "busy", "lose_reply")
        workers = [cluster.worker(concurrency=3), cluster.worker(concurrency=3)]
        cluster.beat()
        runs = [cluster.start("reconciled", f"o-{n}") for n in range(60)]
        runs += [cluster.start("atomic", f"a-{n}") for n in range(10)]
        assert {run.wait(90).state for run in runs} == {"completed"}
        assert all(provider.ledger(f"o-{n}") == SHIPPED for n in range(60))
        assert not any("ERROR" in worker.output.replace("ERROR/Fork", "") for worker in workers)
        assert "prepared statement" not in postgres.process.output
