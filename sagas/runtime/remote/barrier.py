"""A participant's barrier: its answer commits with its business write, in its own database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqlalchemy import Engine

from sagas.core.errors import ConfigurationError
from sagas.core.events import Answer, Outcome
from sagas.definition.calls import Call
from sagas.runtime.framework import EFFECTS, Atomic, RollBack, in_session
from sagas.runtime.joining import autocommits
from sagas.runtime.remote.envelopes import Grant
from sagas.store.autogenerate import hide_our_tables
from sagas.store.barrier import BarrierRows, Kept
from sagas.store.dialects import DIALECTS

_BLOCKED = Kept(Answer(Outcome.REJECTED, "its compensation came first"), None)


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
                action = rows.lock(execute, grant.action_key)
                if not (action and action.answer.outcome in EFFECTS):
                    rows.keep(execute, grant.action_key, _BLOCKED)
                    return Answer(
                        Outcome.DONE, "its action had not run, and now never will", "null"
                    )
            kept = rows.lock(execute, grant.idempotency_key)
            if kept and _stands(kept, grant):
                return kept.answer
            with suppress(RollBack), transaction.savepoint():
                answer = transaction.atomic.call(call)
                if answer.outcome not in EFFECTS:
                    raise RollBack
            if answer.outcome in (Outcome.UNKNOWN, Outcome.NOT_DONE):  # its writes are gone
                answer = replace(answer, outcome=Outcome.TRY_AGAIN)
            rows.keep(execute, grant.idempotency_key, Kept(answer, grant.attempt))
            return answer

    def _create_table(self) -> BarrierRows:
        with self._transaction() as transaction:
            if transaction.atomic.vendor not in DIALECTS:
                raise ConfigurationError("a barrier needs PostgreSQL or SQLite")
            rows = BarrierRows(DIALECTS[transaction.atomic.vendor])
            rows.create(transaction.atomic.execute)
        return rows


class Barrier(BaseBarrier):
    """On a SQLAlchemy `Engine`, or on a scoped session such as Flask-SQLAlchemy's."""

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


def _stands(kept: Kept, grant: Grant) -> bool:
    if kept.attempt is None or kept.answer.outcome in EFFECTS or grant.attempt <= kept.attempt:
        return True
    return kept.answer.outcome is Outcome.REJECTED and kept.attempt > grant.renewed
