"""Connections to the saga database, safe across threads and forks."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from threading import RLock
from typing import Any, TypeVar
from urllib.parse import unquote
from weakref import WeakSet

from sqlalchemy import (
    Connection,
    Engine,
    Executable,
    QueuePool,
    create_engine,
    event,
    exc,
    text,
)

from sagas.core.cached import cached_property
from sagas.core.errors import ConfigurationError
from sagas.store.connecting import SQLITE_BUSY_SECONDS, Connecting
from sagas.store.dialects import Dialect, Postgres, Sqlite
from sagas.store.dialects import Execute as Execute
from sagas.store.durability import durable, durably, keep_synced
from sagas.store.failures import (
    PATIENCE,
    classify_errors,
    end_deadline,
    keep_deadlines,
    start_deadline,
)
from sagas.store.hosts import PrimaryFinder, parse_url
from sagas.store.prepared import Prepared, prepare_nothing
from sagas.store.records import encode

T = TypeVar("T")

DEFAULT_LEASE = 10
STATEMENT_SECONDS = 5  # at least; the statements of a transition take milliseconds
SEARCH_SECONDS = 60
LONGEST = 24 * 24 * 3600  # that PostgreSQL takes as a timeout
# The second is for a client that stops in the middle of reading a result.
_LIMIT_IDLING = text(
    "SELECT set_config('idle_in_transaction_session_timeout', :time, true), "
    "set_config('tcp_user_timeout', :time, true)"
)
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
        values[name], values[f"{name}_count"] = encode(rows).decode(), len(rows)
    return values


def storable(text: str) -> str:
    """PostgreSQL has no way to hold a NUL, nor UTF-8 a lone surrogate."""
    return text.replace("\0", "?").encode(errors="replace").decode()


def id_rows(ids: Iterable[str]) -> dict[str, Any]:
    return as_rows(ids=[{"id": each} for each in ids])


class Database:
    timer = staticmethod(time.monotonic)  # for how long ago the database's clock was read

    def __init__(
        self, url: str, connecting: Connecting | None = None, lease: float = DEFAULT_LEASE
    ) -> None:
        connecting, self.lease = connecting or Connecting(), lease
        try:
            self.url = parse_url(url)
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
        single = {"isolation_level": "AUTOCOMMIT", "max_overflow": 0, "pool_reset_on_return": None}
        self._statements = create_engine(self.url, pool_size=10, **single, **options)
        # Apart, so that nothing else can keep a lease from being renewed.
        self._heartbeats = create_engine(self.url, pool_size=1, **single, **options)
        self._transactions = create_engine(
            self.url,
            isolation_level="READ COMMITTED" if self.dialect.chains_writes else "SERIALIZABLE",
            max_overflow=-1,
            **options,
        )
        self._engines = (self._statements, self._heartbeats, self._transactions)
        is_psycopg = self.url.get_driver_name() == "psycopg"
        patience, finder = max(STATEMENT_SECONDS, lease / 2), PrimaryFinder()
        for engine in self._engines:
            keep_synced(engine, at="connect")
            classify_errors(engine)
            if is_psycopg:
                event.listen(engine, "connect", prepare_nothing, insert=True)
            if self.dialect.chains_writes:
                finder.serve(engine)
                keep_deadlines(
                    engine, max(1, lease / 4) if engine is self._heartbeats else patience
                )
        self._prepared = Prepared(self._statements, patience) if is_psycopg else None
        self.execute = durably(self.dialect.name, self._execute)
        self.heartbeat = durably(self.dialect.name, partial(self._execute_on, self._heartbeats))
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
        place = {name: self.url.query[name] for name in ("host", "port") if name in self.url.query}
        return unquote(self.url.set(drivername=self.dialect.name, query=place).render_as_string())

    def run(self, work: Callable[[Connection], T]) -> T:
        """Each statement commits by itself. `work` must bear being repeated."""
        with self._connected(self._statements, work) as (_, result):
            return result

    def _execute(self, statement: Executable, values: Mapping[str, Any], /) -> Sequence[Any]:
        if self._prepared and (rows := self._prepared.run(statement, values)) is not None:
            return rows
        return self._execute_on(self._statements, statement, values)

    def _execute_on(
        self, engine: Engine, statement: Executable, values: Mapping[str, Any], /
    ) -> Sequence[Any]:
        with self._connected(engine, lambda each: _executing(each)(statement, values)) as (_, rows):
            return rows

    @contextmanager
    def _connected(
        self, engine: Engine, first: Callable[[Connection], T]
    ) -> Iterator[tuple[Connection, T]]:
        """Tries `first` on a second connection, if the pooled one was from before a restart."""
        with self._gate, engine.connect() as connection:
            try:
                result = first(connection)
            except exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                connection.rollback()
                result = first(connection)
            yield connection, result

    @contextmanager
    def detached(self) -> Iterator[Any]:
        """A connection of the driver's, to keep and to close. It has a deadline only in here."""
        pooled = self._statements.raw_connection()
        connection = pooled.driver_connection
        pooled.detach()
        start_deadline(connection, STATEMENT_SECONDS)
        try:
            yield connection
        finally:
            end_deadline(connection)

    def search(self, statement: Executable, values: Mapping[str, Any], /) -> Sequence[Any]:
        """For a query whose best plan depends on its values, which `execute` does not look at."""
        if not self.dialect.chains_writes:
            return self.execute(statement, values)
        with self.transaction(SEARCH_SECONDS) as connection:
            return executing(connection)(statement, values)

    @contextmanager
    def writing(self) -> Iterator[Execute]:
        """Several writes of ours. If this process freezes, the server ends them within a lease."""
        with self.transaction(SEARCH_SECONDS, idle=self.lease) as connection:
            yield executing(connection)

    @contextmanager
    def transaction(self, seconds: float = LONGEST, idle: float = 0) -> Iterator[Connection]:
        """Each statement may take `seconds`, and each pause between them `idle` or `seconds`."""

        def begin(connection: Connection) -> None:
            if self.dialect.chains_writes:
                self.limit_idling(_executing(connection), idle or seconds)
            else:  # A transaction that reads first would be refused the write lock without waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE")

        with self._connected(self._transactions, begin) as (connection, _):
            connection.info[PATIENCE] = seconds
            yield connection
            connection.commit()

    def limit_idling(self, execute: Execute, seconds: float) -> None:
        """Has the server end this transaction, and free its locks, if its client goes quiet."""
        if self.dialect.chains_writes:
            execute(_LIMIT_IDLING, {"time": str(round(1000 * min(seconds, LONGEST)))})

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
        for engine in self._engines:
            event.listen(engine, "checkin", lambda _, record: record.invalidate())

    def close(self, inherited: bool = False) -> None:
        for engine in self._engines:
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
