"""The schema as it is today. A test holds it equal to what the migrations build.

Times are seconds since the epoch. JSON is stored as ASCII text, since JSONB refuses some strings
and rewrites numbers.
"""

from sqlalchemy import Boolean, Column, Double, Index, Integer, MetaData, Table, Text, text

metadata = MetaData()

# Compared byte by byte in any locale, so that a range of ids is a range of time, and a search for
# the beginning of a key can use its index.
Bytewise = Text().with_variant(Text(collation="C"), "postgresql")


def _partial_index(name: str, flag: str, *columns: str, unique: bool = False) -> Index:
    where = {"postgresql_where": text(flag), "sqlite_where": text(f"{flag} = 1")}
    return Index(name, *columns, unique=unique, **where)  # type: ignore[arg-type]


# Not unique: a unique index would make one open transaction wait for another that also brings
# the plan. The id is a hash of the body, so a twin row is harmless.
plans = Table(
    "sagas_plans",
    metadata,
    Column("id", Text, nullable=False),
    Column("body", Text, nullable=False),
    Index("sagas_plans_id", "id"),
)

# A pruned run keeps its row, so its key stays taken. Its `state` then begins with this.
PRUNED = "pruned "

runs = Table(
    "sagas_runs",
    metadata,
    Column("id", Bytewise, primary_key=True),
    Column("saga", Text, nullable=False),
    Column("key", Bytewise, nullable=False),
    Column("plan_id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("progress", Text, nullable=False),
    Column("input", Text, nullable=False),
    Column("generated", Text, nullable=False),
    # For operators' queries: `,step,step,` and the latest setback. See `RunState.whereabouts`.
    Column("steps", Text, nullable=False),
    Column("error", Text, nullable=False),
    Column("parent_id", Bytewise),
    Column("due_at", Double),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Index("sagas_runs_key", "key", "saga", unique=True),
    # The condition keeps it to queries that name a state. Otherwise a plan that is made while the
    # table is small may look for an id by reading all of this index.
    Index("sagas_runs_state", "state", "id", postgresql_where=text("state IS NOT NULL")),
    Index(
        "sagas_runs_due",
        "due_at",
        postgresql_where=text("due_at IS NOT NULL"),
        sqlite_where=text("due_at IS NOT NULL"),
    ),
)

operations = Table(
    "sagas_operations",
    metadata,
    Column("run_id", Bytewise, primary_key=True),
    # The items of a step with `each` lie apart, so that a run loads without its finished ones.
    Column("item", Boolean, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("live_item", Boolean, nullable=False),
    Column("body", Text, nullable=False),
    Column("result", Text),
    _partial_index("sagas_operations_live", "live_item", "run_id"),
)

history = Table(
    "sagas_history",
    metadata,
    Column("run_id", Bytewise, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("entries", Text, nullable=False),
)

# The outbox: a row lives from the commit that queues work until the one that claims it. Rows
# for lifecycle events, letters and gated work have queues that exist only here; see `outbox`.
messages = Table(
    "sagas_messages",
    metadata,
    Column("id", Bytewise, primary_key=True),  # most begin with their run's
    Column("queue", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("unsent", Boolean, nullable=False),
    Column("sends", Integer, nullable=False),
    Column("sent_at", Double, nullable=False),
    Column("resend_at", Double, nullable=False),
    Index("sagas_messages_queue", "queue", "sent_at"),
    _partial_index("sagas_messages_unsent", "unsent", "queue", "resend_at"),
)

# Who takes part in each flow. `owner` is the code that said so; see `subscriptions.Owner`.
subscriptions = Table(
    "sagas_subscriptions",
    metadata,
    Column("flow", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("body", Text, nullable=False),
)

# The queue for each lock. All rows of a run have one `arrival`, so all queues agree on the order.
locks = Table(
    "sagas_locks",
    metadata,
    Column("run_id", Bytewise, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("arrival", Double, nullable=False),
    Column("tenure", Integer, nullable=False),
    Column("held", Boolean, nullable=False),
    Index("sagas_locks_queue", "name", "arrival", "run_id"),
    _partial_index("sagas_locks_held", "held", "name", unique=True),
)

# One row for each task that is limited or has been paused. `paused` is the reason.
gates = Table(
    "sagas_gates",
    metadata,
    Column("task", Text, primary_key=True),
    Column("paused", Text),
    Column("paused_by", Text),
    Column("paused_at", Double),
    Column("max_in_flight", Integer, nullable=False),
    Column("per_period", Integer, nullable=False),
    Column("period", Double, nullable=False),
)

# The attempts that count against a limit.
slots = Table(
    "sagas_slots",
    metadata,
    Column("token", Text, primary_key=True),
    Column("task", Text, nullable=False),
    Column("claimed_at", Double, nullable=False),
    Column("running", Boolean, nullable=False),
    Index("sagas_slots_task", "task", "claimed_at"),
)

# Counters that workers add to, for metrics.
tallies = Table(
    "sagas_tallies",
    metadata,
    Column("task", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
)

# One row per worker process.
leases = Table(
    "sagas_leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("until", Double, nullable=False),
    Column("claims", Text, nullable=False),
    Column("reached", Text, nullable=False),
    Column("offers", Text),
)

# One row.
sweeper = Table(
    "sagas_sweeper",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("steady_since", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("finished_at", Double, nullable=False),
    Column("finished_by", Text, nullable=False),
)
