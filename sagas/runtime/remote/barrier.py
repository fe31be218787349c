"""A participant's barrier: its answer commits with its business write, in its own database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy import Engine

from sagas.core import barrier as rules
from sagas.core.errors import ConfigurationError
from sagas.core.events import EFFECTS, Answer
from sagas.definition.calls import Call
from sagas.runtime.framework import Atomic, RollBack, in_session
from sagas.runtime.joining import autocommits
from sagas.runtime.remote.envelopes import Grant
from sagas.store.autogenerate import hide_our_tables
from sagas.store.barrier import BarrierRows
from sagas.store.dialects import DIALECTS


@dataclass(frozen=True)
class Transaction:
    atomic: Atomic
    savepoint: Callable[[], AbstractContextManager[Any]]


class BaseBarrier(ABC):
    _rows: BarrierRows | None = None

    @abstractmethod
    def _transaction(self) -> AbstractContextManager[Transaction]: ...

    def run(self, call: Call, grant: Grant) -> Answer:
        rows = self._rows = self._rows or self._create_table()
        with self._transaction() as transaction:
            execute = transaction.atomic.execute
            if grant.undoes_guarded:
                if not rules.had_effect(rows.lock(execute, grant.action_key)):
                    rows.keep(execute, grant.action_key, rules.BLOCKED)
                    return rules.NOTHING_TO_UNDO
            kept = rows.lock(execute, grant.idempotency_key)
            if kept and rules.stands(kept, grant.attempt, grant.renewed):
                return kept.answer
            with suppress(RollBack), transaction.savepoint():
                answer = transaction.atomic.call(call)
                if answer.outcome not in EFFECTS:
                    raise RollBack
            rows.keep(execute, grant.idempotency_key, kept := rules.to_keep(answer, grant.attempt))
            return kept.answer

    def _create_table(self) -> BarrierRows:
        with self._transaction() as transaction:
            if transaction.atomic.vendor not in DIALECTS:
                raise ConfigurationError("a barrier needs PostgreSQL or SQLite")
            rows = BarrierRows(DIALECTS[transaction.atomic.vendor])
            rows.create(transaction.atomic.execute)
        return rows


class Barrier(BaseBarrier):
    """Makes it safe to send a participant the same command twice.

    The participant's writes and its answer commit together, in the service's own database. A
    repeated command gets the stored answer, and the handler is not called again.

    `bind` is a SQLAlchemy `Engine`, and the handler then writes through `ctx.connection`. Or it is
    a scoped session, such as Flask-SQLAlchemy's `db.session`, and the handler writes through that.
    """

    def __init__(self, bind: Any) -> None:
        from sqlalchemy.orm import scoped_session, sessionmaker

        if not isinstance(bind, Engine | scoped_session):
            raise ConfigurationError(f"Barrier takes an Engine or a scoped_session, not {bind!r}")
        self._session = sessionmaker(bind) if isinstance(bind, Engine) else bind
        hide_our_tables()

    @contextmanager
    def _transaction(self) -> Iterator[Transaction]:
        with closing(self._session()) as session, in_session(session) as atomic:
            if autocommits(atomic.connection):
                raise ConfigurationError("a barrier cannot use an AUTOCOMMIT engine")
            yield Transaction(atomic, partial(_savepoint, session))


@contextmanager
def _savepoint(session: Any) -> Iterator[None]:
    with session.begin_nested():
        session.connection()  # a session sets its savepoint only when it is used
        yield
