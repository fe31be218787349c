"""What a run costs in messages and statements, and how the statements find their rows."""

import pytest
from celery import signals
from sqlalchemy import event

from sagas import Rejected, Saga, State
from sagas.console.admin_service import AdminService
from sagas.runtime.celery import tasks
from sagas.store.queries import Filter
from tests.apps.shapes import Job
from tests.support.in_process import WorkerInProcess
from tests.support.waiting import until

COPIES = """
    INSERT INTO sagas_runs (id, saga, key, plan_id, state, version, progress, input, generated,
        steps, error, created_at, updated_at)
    SELECT md5(n::text), saga, md5(n::text), plan_id, 'completed', version, progress, input,
        generated, steps, error, created_at, updated_at
    FROM generate_series(1, {}) n, (SELECT * FROM sagas_runs LIMIT 1) original
"""


@pytest.mark.parametrize(
    ("count", "idempotent", "commits"),
    [(1, False, 5), (1, True, 5), (50, True, 5), (50, False, 201)],
)
def test_four_steps_cost_one_message_and_five_commits(
    cluster, monkeypatch, count, idempotent, commits
):
    """The first claim and four reports. Runs that are claimed ahead share these too."""
    worker, task_ids = WorkerInProcess(cluster, monkeypatch, idempotent), []

    def note(task_id, **_):
        task_ids.append(task_id)

    signals.task_prerun.connect(note)
    with cluster.engine.database.transaction() as connection:
        worker.saga.start({"order_id": "first"}, connection).cancel()  # checks the connection
    with cluster.engine.database.transaction() as connection:
        starts = []
        event.listen(connection, "before_cursor_execute", lambda *given: starts.append(given[2]))
        runs = worker.saga.start_many([{"order_id": f"o-{n}"} for n in range(count)], connection)
    assert len(starts) == (1 if count == 1 else 2)  # several first look for a conflict
    until(cluster.backlog)
    worker.statements.clear()
    worker.work()
    assert (worker.messages[0].headers["task"] == "sagas.wake") == (count > 1)
    assert len(worker.commits) == commits
    assert len(worker.messages) <= (1 if count == 1 else 3)  # a backlog wakes other slots
    assert {f"{run.id}:{name}:1" for run in runs for name in "abcd"} <= set(task_ids)
    assert {run.status().state for run in runs} == {"completed"}


def scans(node):
    """Each index or table that a plan reads, and whether it looks rows up there."""
    if "Index Name" in node or node["Node Type"] == "Seq Scan":
        yield node.get("Index Name", node.get("Relation Name")), "Index Cond" in node
    for inner in node.get("Plans", ()):
        yield from scans(inner)


@pytest.mark.parametrize(("stored", "analysed"), [(0, True), (0, False), (200, False), (200, True)])
def test_plans_made_on_a_small_database_suit_a_large_one(cluster, monkeypatch, stored, analysed):
    worker = WorkerInProcess(cluster, monkeypatch, idempotent=True)
    worker.saga.start_many({"order_id": f"early-{n}"} for n in range(stored))
    if analysed:
        cluster.sql("VACUUM ANALYZE")
    worker.saga.start({"order_id": "alone"})
    worker.saga.start_many({"order_id": f"o-{n}"} for n in range(20))
    worker.work()
    fanned = Saga("fanned_out", input=Job, key="order_id")
    fanned.step(name="one", each={"each": "accounts"})(lambda each: 1).compensate(lambda: None)
    fanned.step(name="end")(lambda: Rejected("undo it all"))
    tasks.register(cluster.engine)
    large = fanned.start({"order_id": "large", "accounts": ["a"] * 60})
    until(lambda: worker.work() or large.status().state == "failed")
    prepared = cluster.sql("SELECT name, cardinality(parameter_types) FROM pg_prepared_statements")
    found = set()
    for name, count in prepared:
        nulls = ", ".join(["NULL"] * count)
        [[[plan]]] = cluster.sql(f"EXPLAIN (FORMAT JSON) EXECUTE {name} ({nulls})")
        found |= set(scans(plan["Plan"]))
    assert ("sagas_runs_pkey", True) in found
    # An index that does not begin with the id is read whole, though the plan shows a condition.
    by_id = (
        "runs_pkey",
        "operations_pkey",
        "operations_live",
        "work_pkey",
        "work_lane",
        "plans_id",
    )
    few_rows = {("sagas_pauses_pkey", True), ("sagas_pauses_pkey", False), ("sagas_pauses", False)}
    few_rows.add(("sagas_eras_pkey", False))  # only its last entry
    assert found - few_rows <= {(f"sagas_{name}", True) for name in by_id}


@pytest.mark.parametrize(
    ("where", "index"),
    [
        (Filter(states=(State.MANUAL_INTERVENTION,)), "sagas_runs_state"),
        (Filter(search="c4ca4238"), "sagas_runs_key"),
    ],
)
def test_an_operator_finds_a_few_runs_among_many_by_index(cluster, where, index):
    cluster.start("plain")
    cluster.sql(COPIES.format(20_000)), cluster.sql("ANALYZE")
    database, notices = cluster.engine.database, []
    name = database.url.database
    for setting in (
        "session_preload_libraries = auto_explain",
        "auto_explain.log_min_duration = 0",
        "auto_explain.log_level = notice",
    ):
        cluster.sql(f"ALTER DATABASE {name} SET {setting}")
    database.close()

    def listen(connection, _):
        connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))

    for pool in (database._statements, database._transactions):
        event.listen(pool, "connect", listen)
    AdminService().runs(where, 50)
    [plan] = [each for each in notices if "sagas_runs.id DESC" in each]
    assert index in plan
