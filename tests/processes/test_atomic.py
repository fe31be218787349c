"""An atomic operation's writes commit with the run, exactly once."""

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
