"""Joins the transaction of a SQLAlchemy `Connection` or `Session` that belongs to the caller."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event

from sagas.runtime import letters
from sagas.runtime.engine import Engine
from sagas.runtime.links import Committed, Link
from sagas.runtime.logs import log_transitions
from sagas.store.database import UNAVAILABLE, Database, Execute, executing

# SQLAlchemy announces a commit just before it happens. After these pauses the sweeper takes over.
_PAUSES = (0.002, 0.005, 0.02, 0.1, 0.4)

_checked: WeakKeyDictionary[object, Database] = WeakKeyDictionary()
_uncommitted: WeakKeyDictionary[Connection, list[Committed]] = WeakKeyDictionary()


def join(engine: Engine, given: Any) -> Link:
    connection = given.connection() if hasattr(given, "get_bind") else given
    if not isinstance(connection, Connection):
        raise TypeError(f"connection= takes a SQLAlchemy Connection or Session, not {given!r}")
    engine.check_schema(engine.database.execute)
    check_database(engine, connection)
    return Link(engine) if autocommits(connection) else _Joined(engine, connection)


def autocommits(connection: Connection) -> bool:
    raw: Any = connection.connection.dbapi_connection
    return connection.dialect.detect_autocommit_setting(raw) and not getattr(
        raw, "in_transaction", 0
    )


def check_database(engine: Engine, connection: Connection) -> None:
    if _checked.get(connection.engine) is not engine.database:
        engine.database.check_same(connection.dialect.name, executing(connection))
        _checked[connection.engine] = engine.database


class _Joined(Link):
    def __init__(self, engine: Engine, connection: Connection) -> None:
        super().__init__(engine)
        self._connection = connection
        self._transaction = connection.get_transaction() or connection.begin()

    @property
    def execute(self) -> Execute:
        return executing(self._connection)

    @property
    def in_transaction(self) -> bool:
        return self._transaction.is_active

    @property
    def hears_of_commit(self) -> bool:
        return False

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        self.engine.database.dialect.take_write_lock(self.execute)
        yield self.execute

    def after_commit(self, committed: Sequence[Committed]) -> None:
        connection, engine = self._connection, self.engine
        if connection not in _uncommitted:
            _uncommitted[connection] = []
            event.listen(connection, "commit", lambda each: _on_commit(engine, each))
            event.listen(connection, "rollback", lambda each: _uncommitted[each].clear())
        _uncommitted[connection] += committed


def _on_commit(engine: Engine, connection: Connection) -> None:
    committed, _uncommitted[connection] = _uncommitted[connection], []
    by_id = {message.id: each for each in committed for message in each.effects.send}
    mail = [letter.id for each in committed for letter in each.effects.letters]
    outbox = engine.store.outbox

    def publish_when_visible() -> None:
        """Only what the database shows, so a savepoint that was rolled back sends nothing."""
        for pause in _PAUSES:
            time.sleep(pause)
            with suppress(*UNAVAILABLE):
                taken = outbox.take_committed(list(by_id)) if by_id else []
                for message, _ in taken:
                    log_transitions(by_id[message.id].run, by_id[message.id].effects)
                engine.publish(taken)
                letters.deliver(
                    engine, found := outbox.take_committed_letters(mail) if mail else []
                )
                if taken or found:
                    return

    if by_id or mail:
        Thread(target=publish_when_visible, name="sagas-after-commit", daemon=True).start()
