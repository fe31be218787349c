"""Applies `runtime.confinement` to Django's connections.

It wraps the driver's cursor, as Django's own execute wrappers miss `copy` and `callproc`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created

from sagas.contrib.django.connections import ALIAS_SETTING
from sagas.runtime import confinement

_EXECUTING = {"execute", "executemany", "executescript", "callproc", "copy_expert", "copy_from"}


def watch_open_connections() -> None:
    """For those from before this module was imported."""
    for connection in connections.all(initialized_only=True):
        _watch(connection)


def _watch(connection: Any, **_: Any) -> None:
    if "create_cursor" not in vars(connection):
        connection.create_cursor = partial(_create_cursor, connection)


def _create_cursor(connection: Any, name: str | None = None) -> Any:
    cursor = type(connection).create_cursor(connection, name)
    return _ReadingCursor(connection, cursor) if confinement.is_outside(connection) else cursor


class _ReadingCursor:
    def __init__(self, connection: Any, cursor: Any) -> None:
        self._connection, self._cursor = connection, cursor

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._execute, found) if name in _EXECUTING else found

    def __iter__(self) -> Iterator[Any]:
        yield from self._cursor

    @contextmanager
    def copy(self, sql: object, *rest: Any, **options: Any) -> Iterator[Any]:
        with self._reading(sql), self._cursor.copy(sql, *rest, **options) as copying:
            yield copying

    def _execute(self, method: Any, sql: object, *rest: Any, **options: Any) -> Any:
        with self._reading(sql):
            return method(sql, *rest, **options)

    def _reading(self, sql: object) -> AbstractContextManager[None]:
        connection = self._connection
        place = f"DATABASES[{connection.alias!r}]"
        own = getattr(confinement.atomic_connection(), "alias", None)
        if own is None:
            cure = "write through ctx.connection"
        elif own == connection.alias:
            place += " from another thread"
            cure = "use the async ORM or sync_to_async, which return to the operation's thread"
        else:
            cure = (
                f"its transaction is on {own!r}, so keep the model there or name the model's "
                f"database in {ALIAS_SETTING} (for a barrier, in using=)"
            )
        return confinement.reading(connection.vendor, connection.connection, sql, place, cure)


connection_created.connect(_watch)
