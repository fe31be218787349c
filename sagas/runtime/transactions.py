"""Joins a transaction that belongs to the caller."""

import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Thread
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event

from sagas.core.errors import ConfigurationError
from sagas.runtime.engine import Engine
from sagas.runtime.logs import log_transitions
from sagas.store.commits import Change
from sagas.store.database import UNAVAILABLE, Execute, executing

# SQLAlchemy announces a commit just before it happens. After these pauses the sweeper takes over.
_PAUSES = (0.002, 0.005, 0.02, 0.1, 0.4)

_checked: WeakKeyDictionary[object, Engine] = WeakKeyDictionary()
_uncommitted: WeakKeyDictionary[Connection, list[Change]] = WeakKeyDictionary()


class Transaction(Protocol):
    @property
    def execute(self) -> Execute: ...

    def is_open(self) -> bool: ...

    def after_commit(self, created: Sequence[Change]) -> None:
        """Arranges for `publish_committed` to be called, if it can."""


def join(engine: Engine, given: Any) -> Transaction | None:
    """None where there is no transaction to join."""
    if given is None:
        return None
    connection = given
    if not isinstance(given, Connection) and hasattr(given, "get_bind"):
        connection = given.connection()
    if not isinstance(connection, Connection):
        raise TypeError(f"connection= takes a SQLAlchemy Connection or Session, not {given!r}")
    _check_database(engine, connection)
    raw: Any = connection.connection.dbapi_connection
    if connection.dialect.detect_autocommit_setting(raw) and not getattr(raw, "in_transaction", 0):
        return None
    return _Joined(engine, connection)


def publish_committed(engine: Engine, created: Sequence[Change]) -> bool:
    """Publishes only what the database shows, so a savepoint that was rolled back sends nothing."""
    by_id = {message.id: change for change in created for message in change.effects.send}
    taken = []
    with suppress(*UNAVAILABLE):
        taken = engine.store.outbox.take_committed(list(by_id))
    for message, _ in taken:
        log_transitions(by_id[message.id].run, by_id[message.id].effects)
    engine.publish(taken)
    return bool(taken)


class _Joined:
    def __init__(self, engine: Engine, connection: Connection) -> None:
        self._engine, self._connection = engine, connection
        self.execute = executing(connection)
        self._transaction = connection.get_transaction()

    def is_open(self) -> bool:
        return self._transaction is not None and self._transaction.is_active

    def after_commit(self, created: Sequence[Change]) -> None:
        connection, engine = self._connection, self._engine
        self._transaction = connection.get_transaction()
        if connection not in _uncommitted:
            _uncommitted[connection] = []
            event.listen(connection, "commit", lambda each: _on_commit(engine, each))
            event.listen(connection, "rollback", lambda each: _uncommitted[each].clear())
        _uncommitted[connection] += created


def _on_commit(engine: Engine, connection: Connection) -> None:
    created, _uncommitted[connection] = _uncommitted[connection], []

    def publish_when_visible() -> None:
        for pause in _PAUSES:
            time.sleep(pause)
            if publish_committed(engine, created):
                return

    if created:
        Thread(target=publish_when_visible, name="sagas-after-commit", daemon=True).start()


def _check_database(engine: Engine, connection: Connection) -> None:
    if _checked.get(connection.engine) is engine:
        return
    dialect = engine.database.dialect
    if connection.dialect.name != dialect.name or (
        dialect.identity(connection) != engine.database.run(dialect.identity)
    ):
        raise ConfigurationError(
            f"connection= is not to the saga database, {engine.database}, so no worker would see "
            "the run; point saga_database_url at the same database"
        )
    _checked[connection.engine] = engine
