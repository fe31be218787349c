"""Ready work gets a table of its own, and a small run comes to fit in one row.

No run is rewritten: one that has a row for each operation is still a valid run.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, PrimaryKeyConstraint, Text, false, text

from sagas.core.keys import key_label, task_name
from sagas.store.changes import without_child_ids

revision = "0002"
down_revision = "0001"

BATCH = 5000
_BYTEWISE = Text().with_variant(Text(collation="C"), "postgresql")
_OFTEN = "autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000"
# See `pooled.py`. It has the rights of its caller.
_EXECUTE = """
CREATE OR REPLACE FUNCTION sagas_execute(
    named text, query text, arguments text, VARIADIC texts text[] DEFAULT '{}'
) RETURNS SETOF record LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    marker text = quote_ident(named || '_is_prepared');
    ignored text;
BEGIN
    -- An empty statement stands for the real one. Trying it costs a tenth of reading the list, and
    -- a write in this block would take a second transaction id.
    BEGIN
        EXECUTE 'EXECUTE ' || marker;
    EXCEPTION WHEN invalid_sql_statement_name THEN
        IF NOT EXISTS (SELECT FROM pg_prepared_statements WHERE name = named) THEN
            EXECUTE 'PREPARE ' || quote_ident(named) || query;
        END IF;
        EXECUTE 'PREPARE ' || marker || ' AS SELECT WHERE false';
    END;
    FOR place IN 1 .. cardinality(texts) LOOP
        ignored = set_config('sagas.text_' || place, texts[place], true);
    END LOOP;
    RETURN QUERY EXECUTE 'EXECUTE ' || quote_ident(named) || arguments;
END $$
"""


def _required(kind: Any, *names: str, default: str | None = None) -> list[Column[Any]]:
    given = default and text(default)
    return [Column(each, kind, nullable=False, server_default=given) for each in names]


def _run(statement: str, values: Any = None) -> Any:
    return op.get_bind().execute(text(statement), values)


def _insert(table: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        names = list(rows[0])
        places = ", ".join(f":{name}" for name in names)
        _run(
            f"INSERT INTO {table} ({', '.join(names)}) VALUES ({places}) ON CONFLICT DO NOTHING",
            rows,
        )


def _say(progress: str) -> None:
    op.get_context().config.attributes["progress"](progress)  # type: ignore[union-attr]


def upgrade() -> None:
    op.add_column("sagas_runs", Column("operations", Text))
    op.add_column("sagas_runs", Column("history", Text, nullable=False, server_default=""))
    op.add_column("sagas_runs", Column("awaited", Boolean, nullable=False, server_default=false()))
    op.rename_table("sagas_tallies", "sagas_counters")
    _create_tables()
    _index_runs()
    _index_locks()
    _label_parts_of_keys()
    _move_leases()
    _move_limits(vacated=_move_messages())
    _mark_items_of_flows()
    _share_causes_of_parents()
    for table in ("sagas_messages", "sagas_gates", "sagas_slots"):
        op.drop_table(table)
    if op.get_bind().dialect.name == "postgresql":
        op.execute(_EXECUTE)
        op.execute(f"ALTER TABLE sagas_work SET ({_OFTEN}, fillfactor = 50)")
        op.execute(f"ALTER TABLE sagas_outbox SET ({_OFTEN})")
        # A small run's row is not compressed again at each step.
        op.execute("ALTER TABLE sagas_runs SET (toast_tuple_target = 4400, fillfactor = 90)")


def _create_tables() -> None:
    op.create_table(
        "sagas_work",
        *_required(_BYTEWISE, "id", "queue", "task", "run_id"),
        *_required(Integer, "priority", default="3"),
        *_required(Integer, "tenant", "era", default="0"),
        *_required(Text, "operation"),
        *_required(Integer, "number"),
        *_required(Boolean, "remote"),
        *_required(Double, "ready_at"),
        *_required(Double, "reserved_until", "sent_at", default="0"),
        Column("problem", Text),
        PrimaryKeyConstraint("id"),
    )
    lane = ["era", "queue", "task", "priority", "tenant", "id"]
    op.create_index("sagas_work_lane", "sagas_work", lane, postgresql_where=text("era IS NOT NULL"))
    op.create_table("sagas_eras", Column("number", Integer, primary_key=True, autoincrement=False))
    op.create_table(
        "sagas_outbox",
        *_required(_BYTEWISE, "id"),
        *_required(Text, "kind", "saga", "body"),
        *_required(Double, "due_at"),
        PrimaryKeyConstraint("id"),
    )
    op.create_index("sagas_outbox_due", "sagas_outbox", ["kind", "saga", "due_at"])
    op.create_table(
        "sagas_pauses",
        *_required(Text, "task", "reason", "paused_by"),
        *_required(Double, "paused_at"),
        PrimaryKeyConstraint("task"),
    )
    op.create_table(
        "sagas_limits",
        *_required(Text, "task", "kind"),
        *_required(Integer, "number"),
        *_required(Double, "taken_at"),
        Column("token", Text),
        PrimaryKeyConstraint("task", "kind", "number"),
    )
    op.create_index("sagas_limits_free", "sagas_limits", ["task", "kind", "taken_at"])
    op.create_index("sagas_limits_token", "sagas_limits", ["token"])
    op.create_table(
        "sagas_recent_counters",
        *_required(Text, "task", "name"),
        *_required(Integer, "slot", "minute"),
        *_required(Double, "value"),
        PrimaryKeyConstraint("task", "name", "slot"),
    )
    op.create_table("sagas_compatibility", *_required(Text, "oldest_revision"))
    _insert("sagas_compatibility", [{"oldest_revision": revision}])


def _index_runs() -> None:
    _say("Indexing the runs")
    op.add_column("sagas_runs", *_required(Integer, "generation", default="0"))
    for name in ("sagas_runs_key", "sagas_runs_state"):
        op.drop_index(name, "sagas_runs")
    op.create_index("sagas_runs_key", "sagas_runs", ["key", "saga", "generation"], unique=True)
    for name, columns in (("state", ["state"]), ("saga", ["saga", "state"])):
        where = text("state IS NOT NULL")
        op.create_index(
            f"sagas_runs_{name}", "sagas_runs", [*columns, "created_at"], postgresql_where=where
        )


def _index_locks() -> None:
    op.drop_index("sagas_locks_queue", "sagas_locks")
    columns, where = ["name", "arrival", "run_id"], text("name IS NOT NULL")
    op.create_index("sagas_locks_queue", "sagas_locks", columns, postgresql_where=where)


def _label_parts_of_keys() -> None:
    op.create_table(
        "sagas_labels",
        *_required(_BYTEWISE, "run_id", "name", "value"),
        *_required(Double, "created_at"),
        PrimaryKeyConstraint("run_id", "name", "value"),
    )
    query = (
        "SELECT id, key, created_at FROM sagas_runs WHERE key LIKE '[\"%' "
        f"AND state NOT LIKE 'pruned %' AND id > :last ORDER BY id LIMIT {BATCH}"
    )
    last = ""
    while runs := _run(query, {"last": last}).all():
        rows = [
            {"run_id": id, "name": key_label(place), "value": part, "created_at": at}
            for id, key, at in runs
            for place, part in enumerate(_parts_of(key))
        ]
        _insert("sagas_labels", rows)
        last = runs[-1][0]
    op.create_index("sagas_labels_value", "sagas_labels", ["value", "name", "created_at"])


def _parts_of(key: str) -> list[str]:
    """A key of one field may only look like a list."""
    with suppress(ValueError):
        parts: list[str] = json.loads(key)
        if all(isinstance(each, str) and each.isprintable() for each in parts):
            return parts
    return []


def _move_leases() -> None:
    """The workers have stopped, so their leases say nothing any more."""
    op.drop_table("sagas_leases")
    op.create_table(
        "sagas_leases",
        *_required(Text, "id"),
        *_required(Double, "until"),
        *_required(Text, "claims", "working_on"),
        Column("capabilities", Text),
        Column("progress", Text),
        PrimaryKeyConstraint("id"),
    )


def _messages() -> Iterator[list[Any]]:
    total, moved, last = _run("SELECT count(*) FROM sagas_messages").scalar(), 0, ""
    query = "SELECT id, queue, body, sent_at FROM sagas_messages WHERE id > :last ORDER BY id"
    while rows := _run(f"{query} LIMIT {BATCH}", {"last": last}).all():
        yield rows
        moved, last = moved + len(rows), rows[-1][0]
        _say(f"Moved {moved:,} of {total:,} waiting messages")


def _move_messages() -> set[str]:
    """Returns the tokens of the slots that were about to be freed."""
    vacated = set()
    for rows in _messages():
        ready, posted = [], []
        for id, queue, stored, sent_at in rows:
            body = json.loads(stored)
            if queue == "sagas:notices":
                posted.append({"id": id, "kind": "lifecycle", "saga": body["saga"], "body": stored})
            elif queue != "sagas:letters":
                task = task_name(body["saga"], body["operation"], body["lookup"])
                same = {name: body[name] for name in ("run_id", "queue", "operation", "number")}
                remote = bool(body.get("remote"))
                ready.append(
                    {"id": id, "task": task, "remote": remote, "ready_at": sent_at, **same}
                )
            elif (kind := body.pop("errand")) == "vacate":
                vacated.add(body["token"])
            else:
                if kind == "locks":
                    _follow_locks(body["run_id"])
                stored = json.dumps(body | {"kind": kind})
                posted.append({"id": id, "kind": "message", "saga": "", "body": stored})
        _insert("sagas_work", ready)
        _insert("sagas_outbox", [each | {"due_at": 0} for each in posted])
    return vacated


def _follow_locks(run_id: str) -> None:
    """A run's rows in the queues used to change only once this message was delivered."""
    query = "SELECT progress, updated_at FROM sagas_runs WHERE id = :run"
    stored, at = _run(query, {"run": run_id}).one()
    progress = json.loads(stored)
    if "locking" not in progress:
        _run("DELETE FROM sagas_locks WHERE run_id = :run", {"run": run_id})
        return
    own = {"run_id": run_id, "tenure": progress["tenure"]}
    _run("UPDATE sagas_locks SET tenure = :tenure WHERE run_id = :run_id", own)
    rows = [own | {"name": name, "arrival": at, "held": False} for name in progress["locks"]]
    _insert("sagas_locks", rows)


def _move_limits(vacated: set[str]) -> None:
    _run(
        "INSERT INTO sagas_pauses SELECT task, paused, paused_by, paused_at FROM sagas_gates "
        "WHERE paused IS NOT NULL"
    )
    for [task] in _run("SELECT task FROM sagas_gates").all():
        query = "SELECT token, claimed_at, running FROM sagas_slots WHERE task = :task"
        slots = _run(f"{query} ORDER BY claimed_at DESC", {"task": task}).all()
        held = [token for token, _, running in slots if running and token not in vacated]
        rows = [("in_flight", n, 1e15, token) for n, token in enumerate(held, 1)]
        rows += [("rate", n, at, None) for n, (_, at, _) in enumerate(slots, 1)]
        names = ("task", "kind", "number", "taken_at", "token")
        _insert("sagas_limits", [dict(zip(names, (task, *row), strict=True)) for row in rows])


def _share_causes_of_parents() -> None:
    query = (
        "SELECT id, error FROM sagas_runs "
        "WHERE state = 'manual_intervention' AND error LIKE '%its run %'"
    )
    if rows := [{"id": id, "error": without_child_ids(error)} for id, error in _run(query)]:
        _run("UPDATE sagas_runs SET error = :error WHERE id = :id", rows)


def _mark_items_of_flows() -> None:
    """A flow's repeated deliveries and its application's events are now stored as items."""
    _say("Looking for the items of flows")
    query = (
        "SELECT run_id, name FROM sagas_operations "
        "WHERE NOT item AND (name LIKE '%[%' OR name LIKE 'event.%:%')"
    )
    for rows in _run(query).mappings().partitions(BATCH):
        _run(
            "UPDATE sagas_operations SET item = true, live_item = true "
            "WHERE run_id = :run_id AND NOT item AND name = :name",
            [dict(row) for row in rows],
        )
