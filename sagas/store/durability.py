"""Has each commit of ours reach the disk, whatever the database's defaults are.

A claim that is acknowledged and then lost in a crash would let its operation run twice.
"""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Engine, Text, event, literal_column

from sagas.store.dialects import Execute, Postgres, Sqlite

# For this transaction only, so it holds behind a pooler. A stronger setting stays as it is.
SYNCHRONOUS = literal_column(
    "CASE WHEN current_setting('synchronous_commit') = 'off' "
    "THEN set_config('synchronous_commit', 'on', true) END",
    Text,
).label("synchronous")
_ASYNCHRONOUS = literal_column("set_config('synchronous_commit', 'off', true)", Text).label("lazy")
_FULL = 2

_durable: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def durable(statement: Any) -> Any:
    """A PostgreSQL write that sets `SYNCHRONOUS` in one more column, and so at no round trip."""
    if not statement.is_dml:
        return statement
    if statement not in _durable:
        _durable[statement] = statement.returning(SYNCHRONOUS)
    return _durable[statement]


def undurable(statement: Any) -> Any:
    """Exempts a write that commits by itself, and whose loss would cost only time."""
    _durable[statement] = statement.returning(_ASYNCHRONOUS)
    return statement


def durably(vendor: str, execute: Execute) -> Execute:
    """Makes each write `durable`, and hides the column that this adds."""

    def execute_durably(statement: Any, values: Mapping[str, Any]) -> Sequence[Any]:
        rows = execute(durable(statement), values)
        return [row[:-1] for row in rows] if statement.is_dml else rows

    return execute_durably if vendor == Postgres.name else execute


def sync_fully(connection: Any, *_: object) -> None:
    """SQLite has this setting for each connection, and changes it only between transactions."""
    if not connection.in_transaction:
        if connection.execute("PRAGMA synchronous").fetchone()[0] < _FULL:
            connection.execute(f"PRAGMA synchronous = {_FULL}")


def keep_synced(engine: Engine, at: str = "checkout") -> None:
    """`at` is a pool event. The application's engine may have connections already."""
    if engine.dialect.name == Sqlite.name and not event.contains(engine, at, sync_fully):
        event.listen(engine, at, sync_fully)
