"""Telling a waiting process that a run has come to rest.

PostgreSQL lets only one transaction that notifies commit at a time. So a waiter marks its run, and
only the commit of a marked run notifies.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from sqlalchemy import Text, and_, case, func, literal_column, or_, select, true, update

from sagas.core.state import RESTING, State
from sagas.store.connecting import has_own_session
from sagas.store.database import Database, id_rows
from sagas.store.durability import undurable
from sagas.store.tables import PRUNED, runs

CHANNEL = "sagas_at_rest"
_MAY_MARK = (
    "SELECT has_table_privilege('sagas_runs', 'UPDATE') "
    "AND current_setting('transaction_read_only') = 'off'"
)
_IS_RESTING = or_(*(runs.c.state == literal_column(f"'{each}'") for each in sorted(RESTING)))
# For the RETURNING list of a commit, which sees a mark even if that came after its snapshot.
NOTIFYING = case(
    (and_(runs.c.awaited, _IS_RESTING), func.pg_notify(literal_column(f"'{CHANNEL}'"), runs.c.id))
).label("notified")


class Notifications:
    """A connection that listens, of psycopg or psycopg2."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return int(self._connection.fileno())

    def read(self) -> list[str]:
        """The ids that have arrived. It does not block."""
        if low_level := getattr(self._connection, "pgconn", None):
            low_level.consume_input()
            return [each.extra.decode() for each in iter(low_level.notifies, None)]
        self._connection.poll()
        arrived, self._connection.notifies = self._connection.notifies, []
        return [each.payload for each in arrived]

    def close(self) -> None:
        with suppress(Exception):
            self._connection.close()


class Awaited:
    def __init__(self, database: Database) -> None:
        self._database, dialect, run = database, database.dialect, runs.c
        ids = select(dialect.rows("ids", id=Text))
        named = dialect.among(run.id, ids)
        mark = update(runs).where(named, ~run.awaited, ~_IS_RESTING, dialect.unlocked(run.id, ids))
        # If a crash loses a mark, it also ends the connection that listens.
        self._mark = database.hot(undurable(mark.values(awaited=true())))
        self._look = database.hot(select(run.id, run.state, run.awaited).where(named))

    def listen(self) -> Notifications | None:
        """None behind a pooler, and for a role or a server that only reads."""
        with self._database.detached() as connection:
            notifications, listens = Notifications(connection), False
            try:
                with connection.cursor() as cursor:
                    cursor.execute(_MAY_MARK)
                    if cursor.fetchone()[0] and has_own_session(connection):
                        cursor.execute(f"LISTEN {CHANNEL}")
                        listens = True
            finally:
                if not listens:
                    notifications.close()
        return notifications if listens else None

    def mark(self, ids: Collection[str]) -> None:
        """Passes over a run that is locked."""
        self._database.execute(self._mark, id_rows(ids))

    def look(self, ids: Collection[str]) -> tuple[set[str], set[str]]:
        """Those that are at rest, and those that will notify when they are."""
        rows = self._database.execute(self._look, id_rows(ids))
        resting = {row[0] for row in rows if State(row[1].removeprefix(PRUNED)) in RESTING}
        return resting, {row[0] for row in rows if row[2]} - resting
