"""Connections to the saga database, safe across threads and forks."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakSet

from pydantic_core import to_json
from sqlalchemy import Connection, Executable, QueuePool, create_engine, event, exc, make_url

from sagas.core.cached import cached_property
from sagas.core.errors import ConfigurationError
from sagas.store.connecting import SQLITE_BUSY_SECONDS, Connecting
from sagas.store.dialects import Dialect, Postgres, Sqlite
from sagas.store.dialects import Execute as Execute
from sagas.store.durability import durable, durably, keep_synced
from sagas.store.prepared import Prepared, prepare_nothing

T = TypeVar("T")

# Worth trying again once the database is back. A standby that was the primary raises the third.
UNAVAILABLE = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
_IN_MEMORY = (None, "", ":memory:")


def executing(connection: Connection, schema: str | None = None) -> Execute:
    """With `Database.schema`, it finds our tables whatever the connection's search path is."""
    return durably(connection.dialect.name, _executing(connection, schema))


def _executing(connection: Connection, schema: str | None = None) -> Execute:
    options: Any = {"schema_translate_map": {None: schema}} if schema else None

    def execute(statement: Executable, values: Mapping[str, Any]) -> Sequence[Any]:
        result = connection.execute(statement, values, execution_options=options)
        return result.all() if result.returns_rows else ()

    return execute


def as_rows(**tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The parameters for `Dialect.rows`."""
    values: dict[str, Any] = {}
    for name, rows in tables.items():
        values[name], values[f"{name}_count"] = to_json(rows).decode(), len(rows)
    return values


def storable(text: str) -> str:
    """PostgreSQL has no way to hold a NUL, nor UTF-8 a lone surrogate."""
    return text.replace("\0", "?").encode(errors="replace").decode()


def id_rows(ids: Iterable[str]) -> dict[str, Any]:
    return as_rows(ids=[{"id": each} for each in ids])


class Database:
    def __init__(self, url: str, connecting: Connecting | None = None) -> None:
        connecting = connecting or Connecting()
        try:
            self.url = make_url(url)
        except (exc.ArgumentError, ValueError):
            raise ConfigurationError("saga_database_url is not a database URL") from None
        self.dialect: Dialect
        self._gate: AbstractContextManager[Any] = nullcontext()
        if self.url.get_backend_name() in ("postgresql", "postgres"):
            self.dialect, (self.url, options) = Postgres(), connecting.for_postgres(self.url)
        elif self.url.get_backend_name() == "sqlite" and self.url.database not in _IN_MEMORY:
            self.dialect, (self.url, options) = Sqlite(), connecting.for_sqlite(self.url)
            # Threads take turns here rather than in SQLite's sleep loop, and a fork waits its turn.
            self._gate = RLock()
        else:
            raise ConfigurationError(
                "saga_database_url must name a PostgreSQL database (postgresql://...) or a "
                "SQLite file (sqlite:///...)"
            )
        options |= {"hide_parameters": True, "poolclass": QueuePool, "pool_use_lifo": True}
        self._statements = create_engine(
            self.url,
            isolation_level="AUTOCOMMIT",
            pool_size=10,
            max_overflow=0,
            pool_reset_on_return=None,
            **options,
        )
        # Apart, so that slow atomic operations cannot keep a lease from being renewed.
        self._transactions = create_engine(
            self.url,
            isolation_level="READ COMMITTED" if self.dialect.chains_writes else "SERIALIZABLE",
            max_overflow=-1,
            pool_pre_ping=True,
            **options,
        )
        is_psycopg = self.url.get_driver_name() == "psycopg"
        for engine in (self._statements, self._transactions):
            keep_synced(engine, at="connect")
            if is_psycopg:
                event.listen(engine, "connect", prepare_nothing, insert=True)
        self._prepared = Prepared(self._statements) if is_psycopg else None
        self.execute = durably(self.dialect.name, self._execute)
        _databases.add(self)

    def hot(self, statement: T) -> T:
        """Marks a statement that every run repeats. It must not depend on the tables' sizes."""
        if self._prepared:
            self._prepared.add(durable(statement))
        return statement

    @cached_property
    def schema(self) -> str | None:
        """Where our own connections find the tables. Ask only once these exist."""
        return self.dialect.schema_of(self.execute, "sagas_runs")

    def __str__(self) -> str:
        return self.url.set(drivername=self.dialect.name, query={}).render_as_string()

    def run(self, work: Callable[[Connection], T]) -> T:
        """Each statement commits by itself. `work` must bear being repeated."""
        with self._gate:
            try:
                with self._statements.connect() as connection:
                    return work(connection)
            except exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
            # The pooled connection was from before a restart.
            with self._statements.connect() as connection:
                return work(connection)

    def _execute(self, statement: Executable, values: Mapping[str, Any], /) -> Sequence[Any]:
        if self._prepared and (rows := self._prepared.run(statement, values)) is not None:
            return rows
        return self.run(lambda connection: _executing(connection)(statement, values))

    def search(self, statement: Executable, values: Mapping[str, Any], /) -> Sequence[Any]:
        """For a query whose best plan depends on its values, which `execute` does not look at."""
        with self._gate, self._transactions.connect() as connection:
            return executing(connection)(statement, values)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._gate, self._transactions.begin() as connection:
            if isinstance(self.dialect, Sqlite):
                # A transaction that reads first would be refused the write lock without waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def owns(self, engine: object) -> bool:
        return engine is self._transactions

    def is_same(self, dialect: str, execute: Execute) -> bool:
        """Whether a connection of the caller's leads to this database."""
        identity = self.dialect.identity
        return dialect == self.dialect.name and identity(execute) == identity(self.execute)

    def not_same(self) -> ConfigurationError:
        return ConfigurationError(
            f"this connection is not to the saga database, {self}, so no worker would see "
            "the run; point saga_database_url at the same database"
        )

    def prepare(self) -> None:
        """Lets SQLite's readers work while another process writes. The file remembers it."""
        give_up = time.monotonic() + SQLITE_BUSY_SECONDS
        while isinstance(self.dialect, Sqlite):
            try:
                self.run(lambda each: each.exec_driver_sql("PRAGMA journal_mode=WAL").all())
                return
            except exc.OperationalError as error:
                # This pragma does not wait for the lock.
                busy = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > give_up:
                    raise
                time.sleep(0.05)

    def keep_no_connections(self) -> None:
        """For a test database, which cannot be dropped while one is open."""
        for engine in (self._statements, self._transactions):
            event.listen(engine, "checkin", lambda _, record: record.invalidate())

    def close(self, inherited: bool = False) -> None:
        for engine in (self._statements, self._transactions):
            engine.dispose(close=not inherited)


_databases: WeakSet[Database] = WeakSet()
_forking: list[Database] = []


def _before_fork() -> None:
    # A child that inherits an open SQLite file believes that it holds the parent's locks.
    for database in list(_databases):
        if isinstance(database.dialect, Sqlite):
            database._gate.__enter__()
            _forking.append(database)
            database.close()


def _after_fork_in_parent() -> None:
    while _forking:
        _forking.pop()._gate.__exit__(None, None, None)


def _after_fork_in_child() -> None:
    _after_fork_in_parent()
    for database in _databases:
        database.close(inherited=True)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
