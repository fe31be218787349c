"""The schema as it is today. A test holds it equal to what the migrations build.

Times are seconds since the epoch. JSON is stored as ASCII text, since JSONB refuses some strings
and rewrites numbers.
"""

from sqlalchemy import Boolean, Column, Double, Index, Integer, MetaData, Table, Text, false, text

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
_NAMES_A_STATE = text("state IS NOT NULL")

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
    # A line for each operation: its JSON, a tab and its result. Null once the run has outgrown
    # this row; then its operations and its further history are in the next two tables.
    Column("operations", Text),
    # A line for each commit: its version, its time and its entries.
    Column("history", Text, nullable=False, server_default=""),
    Column("input", Text, nullable=False),
    Column("generated", Text, nullable=False),
    # For operators' queries: `,step,step,` and the latest setback. See `RunState.whereabouts`.
    Column("steps", Text, nullable=False),
    Column("error", Text, nullable=False),
    Column("parent_id", Bytewise),
    # Counts the runs that have had this key before, all of which have failed.
    Column("generation", Integer, nullable=False, server_default=text("0")),
    Column("awaited", Boolean, nullable=False, server_default=false()),  # see `awaited.py`
    Column("due_at", Double),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Index("sagas_runs_key", "key", "saga", "generation", unique=True),
    # The condition keeps these to queries that name a state. Otherwise a plan that is made while
    # the table is small may look for an id by reading all of one.
    Index("sagas_runs_state", "state", "created_at", postgresql_where=_NAMES_A_STATE),
    Index("sagas_runs_saga", "saga", "state", "created_at", postgresql_where=_NAMES_A_STATE),
    Index(
        "sagas_runs_due",
        "due_at",
        postgresql_where=text("due_at IS NOT NULL"),
        sqlite_where=text("due_at IS NOT NULL"),
    ),
)

labels = Table(
    "sagas_labels",
    metadata,
    Column("run_id", Bytewise, primary_key=True),
    Column("name", Bytewise, primary_key=True),
    Column("value", Bytewise, primary_key=True),
    Column("created_at", Double, nullable=False),  # its run's, so that a page needs no sort
    Index("sagas_labels_value", "value", "name", "created_at"),
)

operations = Table(
    "sagas_operations",
    metadata,
    Column("run_id", Bytewise, primary_key=True),
    # Items lie apart, so that a run loads without its finished ones; see `core/items.py`.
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

work = Table(
    "sagas_work",
    metadata,
    Column("id", Bytewise, primary_key=True),  # the attempt's command key
    Column("queue", Bytewise, nullable=False),
    Column("task", Bytewise, nullable=False),
    Column("run_id", Bytewise, nullable=False),
    Column("priority", Integer, nullable=False, server_default=text("3")),  # 1 goes first
    Column("tenant", Integer, nullable=False, server_default=text("0")),
    Column("era", Integer, nullable=False, server_default=text("0")),  # see `eras.py`
    Column("operation", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("remote", Boolean, nullable=False),
    Column("ready_at", Double, nullable=False),
    # No index has these, so changing them writes none.
    Column("reserved_until", Double, nullable=False, server_default=text("0")),
    Column("sent_at", Double, nullable=False, server_default=text("0")),  # of a remote command
    Column("problem", Text),  # why it could not be claimed or sent
    # The condition keeps it to queries that name an era. Statistics often say that the queue is
    # empty, and a plan may then look for an id by reading all of this.
    Index(
        "sagas_work_lane",
        *("era", "queue", "task", "priority", "tenant", "id"),
        postgresql_where=text("era IS NOT NULL"),
    ),
)

# The greatest number is the queue's current era. Without a row, that is 0.
eras = Table(
    "sagas_eras", metadata, Column("number", Integer, primary_key=True, autoincrement=False)
)

outbox = Table(
    "sagas_outbox",
    metadata,
    Column("id", Bytewise, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("saga", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("sagas_outbox_due", "kind", "saga", "due_at"),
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
    # As for `sagas_work_lane`, the condition keeps it to queries that give a name.
    Index(
        "sagas_locks_queue", "name", "arrival", "run_id", postgresql_where=text("name IS NOT NULL")
    ),
    _partial_index("sagas_locks_held", "held", "name", unique=True),
)

pauses = Table(
    "sagas_pauses",
    metadata,
    Column("task", Text, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("paused_by", Text, nullable=False),
    Column("paused_at", Double, nullable=False),
)

slots = Table(
    "sagas_limits",
    metadata,
    Column("task", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("taken_at", Double, nullable=False),
    Column("token", Text),  # of the attempt that is in flight
    Index("sagas_limits_free", "task", "kind", "taken_at"),
    Index("sagas_limits_token", "token"),
)

# Counters that workers add to, for metrics.
counters = Table(
    "sagas_counters",
    metadata,
    Column("task", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
)

# The same counters for each of the last minutes. A minute takes over the slot of an older one, so
# the table does not grow and needs no pruning.
recent_counters = Table(
    "sagas_recent_counters",
    metadata,
    Column("task", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("slot", Integer, primary_key=True, autoincrement=False),
    Column("minute", Integer, nullable=False),  # since the epoch
    Column("value", Double, nullable=False),
)

# One row per worker process.
leases = Table(
    "sagas_leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("until", Double, nullable=False),
    Column("claims", Text, nullable=False),
    Column("working_on", Text, nullable=False),
    Column("capabilities", Text),
    Column("progress", Text),  # from `ctx.progress`, by claim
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

# One row: the oldest revision whose code can run on this schema. A migration that only adds
# leaves it as it is.
compatibility = Table(
    "sagas_compatibility", metadata, Column("oldest_revision", Text, nullable=False)
)
