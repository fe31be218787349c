"""An atomic operation's writes commit with the run, exactly once."""

from contextlib import nullcontext

import pytest

from tests.apps.scripted import finish, on_its_connection, scripted
from tests.support import servers, tenants
from tests.support.cluster import events
from tests.support.waiting import until


def prepared(cluster):
    cluster.sql("CREATE TABLE entries (order_id text, cents integer)")
    return cluster.provider


def entries(cluster, order):
    rows = cluster.sql(f"SELECT cents FROM entries WHERE order_id = '{order}' ORDER BY cents")
    return [cents for (cents,) in rows]


def test_errors_and_crashes_roll_the_writes_back(make_cluster, database):
    cluster = make_cluster(database)
    provider = prepared(cluster)
    provider.script("debit", "flaky", "lose_reply", "die_after")
    provider.script("debit", "rejected", "reject")
    provider.script("debit", "hopeless", then="drop")
    provider.script("ship", "undone", "reject")
    cluster.worker()
    expected = {
        "good": ("completed", [-499]),
        "flaky": ("completed", [-499]),
        "rejected": ("failed", []),
        "hopeless": ("failed", []),
        "undone": ("failed", [-499, 499]),
        "commits": ("failed", []),
        "rolls-back": ("failed", []),
    }
    runs = {order: cluster.start("atomic", order) for order in expected}
    assert {o: (run.wait(60).state, entries(cluster, o)) for o, run in runs.items()} == expected
    assert not any("unknown" in events(run) for run in runs.values())


def test_an_attempt_that_outlives_its_timeout_cannot_commit(cluster):
    gate = prepared(cluster).gate("debit", "o-1")
    cluster.worker(pool="threads")
    run = cluster.start("atomic_hasty")
    assert run.wait(60).state == "completed"
    gate.open()
    until(lambda: "late_try_again" in events(run))
    assert entries(cluster, "o-1") == [-499]
    assert "revoked" in events(run)


def script_on(cluster, **options):
    cluster.module = "tests.apps.scripted_worker"
    cluster.worker(concurrency=1, **options)
    return scripted("script", on_its_connection, atomic=True)


@pytest.mark.parametrize(
    ("pooled", "default"), [(False, "off"), (True, "off"), (False, "remote_apply")]
)
def test_commits_are_durable_and_a_tenants_settings_end_with_its_step(
    cluster, postgres, pooled, default
):
    tenants.prepare(cluster, default)
    with servers.PgBouncer(postgres) if pooled else nullcontext() as bouncer:
        if pooled:
            url = bouncer.in_front_of(cluster.config["saga_database_url"])
            cluster.configure(saga_database_url=url)
        script = script_on(cluster)
        for lines in [*tenants.AS_TENANT, ["SET search_path = acme", "start"]]:
            assert finish(script, *lines).state == "completed", lines
            assert finish(script, f"{tenants.WHO} -- {lines}").result("act") == tenants.AS_BEFORE
        assert script.get("SET search_path = acme; start child").wait(60).state == "completed"
        assert tenants.holds(cluster) == len(tenants.AS_TENANT)
        with cluster.engine.database.transaction() as connection:
            connection.exec_driver_sql("SET LOCAL search_path = acme")
            run = script.start({"key": "in a tenant's transaction"}, connection)
            assert connection.exec_driver_sql(tenants.WHO).scalar() == "sagas acme"
        assert run.wait(60).state == "completed"
        script.pause("act")
        cluster.swept_again()
        noted = tenants.commits(cluster)
        assert noted.keys() >= {"sagas_runs", "sagas_pauses", "sagas_leases", "sagas_sweeper"}
        assert set(noted.values()) == {"on" if default == "off" else default}


def test_a_start_in_an_atomic_step_commits_with_it(make_cluster, database):
    script = script_on(cluster := make_cluster(database))
    assert finish(script, "start", "reject").state == "failed"
    assert finish(script, "start").state == script.get("start child").wait(60).state == "completed"
    assert len(cluster.sql("SELECT 1 FROM sagas_runs")) == 3
