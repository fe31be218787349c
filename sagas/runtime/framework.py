"""What differs between Django, Flask and no framework. This is the last; `contrib` has the rest."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, event

from sagas.core.errors import SagaError
from sagas.runtime import loops
from sagas.runtime.links import Link
from sagas.store.database import Execute, executing

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine

T = TypeVar("T")


class RollBack(Exception):
    """Leaves a transaction without committing it."""


@dataclass(frozen=True)
class Atomic:
    """The transaction of an atomic operation."""

    connection: Any  # for the handler
    execute: Execute  # for the commit of the run
    finish: Callable[[Awaitable[Any]], Any] = loops.finish


class Framework:
    @property
    def under_test(self) -> bool:
        return False

    def database_url(self, configured: str | None) -> str | None:
        return configured

    def command(self, engine: "Engine", words: str) -> str:
        """The command line that a message tells the user to run."""
        modules = (
            name
            for name, module in sorted(sys.modules.copy().items())
            if name != "__main__" and getattr(module, "__dict__", {}).get("app") is engine.app
        )
        return f"sagas -A {next(modules, '<module>')} {words}"

    def link(self, engine: "Engine") -> Link:
        """For reading and repairing runs."""
        return engine.own_link()

    def link_for_start(self, engine: "Engine") -> Link:
        return self.link(engine)

    def join(self, engine: "Engine", connection: object) -> Link:
        """A SQLAlchemy transaction that the caller names."""
        from sagas.runtime import joining

        return joining.join(engine, connection)

    def in_thread(self, call: Callable[[], T]) -> Awaitable[T]:
        """Makes a blocking call for async code."""
        return asyncio.to_thread(call)

    def around_handler(self) -> AbstractContextManager[object]:
        return nullcontext()

    def around_request(self) -> AbstractContextManager[object]:
        """For the dashboard's own server, which has a thread for each connection."""
        return nullcontext()

    def finish(self, awaitable: Awaitable[T]) -> T:
        """Runs an `async def` handler."""
        return loops.finish(awaitable)

    @contextmanager
    def atomic(self, engine: "Engine") -> Iterator[Atomic]:
        """Commits at the end, and rolls back on any exception."""
        with engine.database.transaction() as connection, guarded(connection) as execute:
            yield Atomic(connection, execute)

    def finish_in_test(self, awaitable: Awaitable[T]) -> T:
        """As `finish`, on the test's own database connection."""
        return self.finish(awaitable)

    def own_transaction(self) -> AbstractContextManager[Atomic] | None:
        """As `atomic` without a saga database, for the test kit."""
        return None


@contextmanager
def in_session(session: Any) -> Iterator[Atomic]:
    """A transaction of a SQLAlchemy `Session`, whose models are flushed before our own writes."""
    with session.begin(), guarded(connection := session.connection()) as execute:

        def after_flush(statement: Any, values: Any) -> Any:
            session.flush()
            return execute(statement, values)

        yield Atomic(connection, after_flush)


@contextmanager
def guarded(connection: Connection) -> Iterator[Execute]:
    """Keeps a handler from committing apart from its run, or from having dropped its writes."""
    transaction = connection.get_transaction()

    def refuse(_: Connection) -> None:
        # After a failed commit SQLAlchemy does not roll back, and the pool would keep the writes.
        connection.connection.rollback()
        raise SagaError("an atomic operation must not commit: its writes commit with the run")

    def execute(statement: Any, values: Any) -> Any:
        if not (transaction and transaction.is_active):
            raise SagaError("the handler ended its own transaction")
        return executing(connection)(statement, values)

    event.listen(connection, "commit", refuse)
    try:
        yield execute
    finally:
        event.remove(connection, "commit", refuse)
