"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, PrimaryKeyConstraint, Text, text

revision = "0001"
down_revision = None

_BYTEWISE = Text().with_variant(Text(collation="C"), "postgresql")


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False, autoincrement=False) for name in names]


def _where(flag: str) -> dict[str, Any]:
    return {"postgresql_where": text(flag), "sqlite_where": text(f"{flag} = 1")}


def upgrade() -> None:
    op.create_table("sagas_plans", *_required(Text, "id", "body"))
    op.create_index("sagas_plans_id", "sagas_plans", ["id"])

    op.create_table(
        "sagas_runs",
        *_required(_BYTEWISE, "id"),
        *_required(Text, "saga"),
        *_required(_BYTEWISE, "key"),
        *_required(Text, "plan_id", "state"),
        *_required(Integer, "version"),
        *_required(Text, "progress", "input", "generated", "steps", "error"),
        Column("parent_id", _BYTEWISE),
        Column("due_at", Double),
        *_required(Double, "created_at", "updated_at"),
        PrimaryKeyConstraint("id"),
    )
    op.create_index("sagas_runs_key", "sagas_runs", ["key", "saga"], unique=True)
    by_state = text("state IS NOT NULL")
    op.create_index("sagas_runs_state", "sagas_runs", ["state", "id"], postgresql_where=by_state)
    due = text("due_at IS NOT NULL")
    op.create_index(
        "sagas_runs_due", "sagas_runs", ["due_at"], postgresql_where=due, sqlite_where=due
    )

    op.create_table(
        "sagas_operations",
        *_required(_BYTEWISE, "run_id"),
        *_required(Boolean, "item"),
        *_required(Text, "name"),
        *_required(Boolean, "live_item"),
        *_required(Text, "body"),
        Column("result", Text),
        PrimaryKeyConstraint("run_id", "item", "name"),
    )
    op.create_index("sagas_operations_live", "sagas_operations", ["run_id"], **_where("live_item"))
    op.create_table(
        "sagas_history",
        *_required(_BYTEWISE, "run_id"),
        *_required(Integer, "version"),
        *_required(Double, "at"),
        *_required(Text, "entries"),
        PrimaryKeyConstraint("run_id", "version"),
    )

    op.create_table(
        "sagas_messages",
        *_required(_BYTEWISE, "id"),
        *_required(Text, "queue", "body"),
        *_required(Boolean, "unsent"),
        *_required(Integer, "sends"),
        *_required(Double, "sent_at", "resend_at"),
        PrimaryKeyConstraint("id"),
    )
    op.create_index("sagas_messages_queue", "sagas_messages", ["queue", "sent_at"])
    op.create_index(
        "sagas_messages_unsent", "sagas_messages", ["queue", "resend_at"], **_where("unsent")
    )

    op.create_table(
        "sagas_subscriptions",
        *_required(Text, "flow", "name", "owner", "body"),
        PrimaryKeyConstraint("flow", "name"),
    )
    op.create_table(
        "sagas_locks",
        *_required(_BYTEWISE, "run_id"),
        *_required(Text, "name"),
        *_required(Double, "arrival"),
        *_required(Integer, "tenure"),
        *_required(Boolean, "held"),
        PrimaryKeyConstraint("run_id", "name"),
    )
    op.create_index("sagas_locks_queue", "sagas_locks", ["name", "arrival", "run_id"])
    op.create_index("sagas_locks_held", "sagas_locks", ["name"], unique=True, **_where("held"))
    op.create_table(
        "sagas_gates",
        *_required(Text, "task"),
        Column("paused", Text),
        Column("paused_by", Text),
        Column("paused_at", Double),
        *_required(Integer, "max_in_flight", "per_period"),
        *_required(Double, "period"),
        PrimaryKeyConstraint("task"),
    )
    op.create_table(
        "sagas_slots",
        *_required(Text, "token", "task"),
        *_required(Double, "claimed_at"),
        *_required(Boolean, "running"),
        PrimaryKeyConstraint("token"),
    )
    op.create_index("sagas_slots_task", "sagas_slots", ["task", "claimed_at"])

    op.create_table(
        "sagas_tallies",
        *_required(Text, "task", "name"),
        *_required(Double, "value"),
        PrimaryKeyConstraint("task", "name"),
    )
    op.create_table(
        "sagas_leases",
        *_required(Text, "id"),
        *_required(Double, "until"),
        *_required(Text, "claims", "reached"),
        Column("offers", Text),
        PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "sagas_sweeper",
        *_required(Integer, "id"),
        *_required(Double, "steady_since", "seen_at", "finished_at"),
        *_required(Text, "finished_by"),
        PrimaryKeyConstraint("id"),
    )

    if op.get_bind().dialect.name == "postgresql":
        # By default vacuum waits for a fifth of a table to die, which the queries for due work
        # would have to step over once millions of finished runs are stored.
        for table in ("sagas_runs", "sagas_messages"):
            op.execute(
                f"ALTER TABLE {table} SET "
                "(autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000)"
            )
        # A run's row is rewritten at each step. With room on its page, no index is written.
        op.execute("ALTER TABLE sagas_runs SET (fillfactor = 50)")
