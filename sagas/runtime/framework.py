"""What differs between Django, Flask and no framework. This is the last; `contrib` has the rest."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, event

from sagas.core.errors import SagaError
from sagas.core.events import EFFECTS, Answer, Outcome
from sagas.definition.calls import Call
from sagas.runtime import confinement, coroutines, joining
from sagas.runtime.engine import Engine
from sagas.runtime.threads import PerProcess
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.connecting import Connecting
from sagas.store.database import Execute, executing
from sagas.store.durability import keep_synced
from sagas.store.failures import UNAVAILABLE
from sagas.store.session_settings import SessionSettings

T = TypeVar("T")

# As many async starts can share a commit. The loop's own few threads are left to the application.
_threads = PerProcess(lambda: ThreadPoolExecutor(256, "sagas-async"))


class RollBack(Exception):
    """Leaves a transaction without committing it."""


@dataclass(frozen=True)
class Atomic:
    """The transaction of an atomic operation."""

    connection: Any  # for the handler
    execute: Execute  # for the commit of the run
    vendor: str = ""
    finish: Callable[[Awaitable[Any]], Any] = coroutines.finish
    flush: Callable[[], None] = lambda: None  # sends the writes that an ORM has held back

    def call(self, call: Call) -> Answer:
        """Unless the outcome is one of `EFFECTS`, the caller must roll back."""
        settings = SessionSettings(self.vendor, self.execute)
        with confinement.confined_to(self.connection):
            answer = call(self.finish, self.connection)
            if answer.outcome in EFFECTS:
                try:
                    self.flush()
                except SagaError as error:  # as if the handler had made the write itself
                    return Answer(Outcome.UNKNOWN, str(error), error=call.note_error(error))
                settings.restore()
        return answer


class Framework:
    needs_a_thread = False  # async code cannot even ask for its `unit` on the event loop
    unavailable: tuple[type[Exception], ...] = UNAVAILABLE  # for a database that is down

    @property
    def under_test(self) -> bool:
        return False

    def database_url(self, configured: str | None) -> str | None:
        return configured

    def connecting(self, url: str) -> Connecting:
        """What the project says of connecting to this database, other than in the URL."""
        return Connecting()

    def command(self, engine: Engine, words: str) -> str:
        """The command line that a message tells the user to run."""
        modules = (
            name
            for name, module in sorted(sys.modules.copy().items())
            if name != "__main__" and getattr(module, "__dict__", {}).get("app") is engine.app
        )
        return f"sagas -A {next(modules, '<module>')} {words}"

    def unit(self, engine: Engine) -> UnitOfWork:
        """For reading and repairing runs."""
        return UnitOfWork(engine)

    def unit_for_start(self, engine: Engine) -> UnitOfWork:
        """Inside an atomic operation, a start commits with it."""
        connection = confinement.atomic_connection()
        if isinstance(connection, Connection) and joining.is_saga_database(engine, connection):
            return self.join(engine, connection)
        return self.unit(engine)

    def join(self, engine: Engine, connection: object) -> UnitOfWork:
        """A SQLAlchemy transaction that the caller names."""
        return joining.join(engine, connection)

    def in_thread(self, call: Callable[[], T]) -> Awaitable[T]:
        """Makes a blocking call for async code. It goes on even if its task is cancelled."""
        loop = asyncio.get_running_loop()
        return asyncio.shield(loop.run_in_executor(_threads(), copy_context().run, call))

    def around_handler(self) -> AbstractContextManager[object]:
        return nullcontext()

    def around_request(self) -> AbstractContextManager[object]:
        """For the dashboard's own server, whose threads serve one request after another."""
        return nullcontext()

    def call(self, call: Call, finish: Callable[[Awaitable[Any]], Any]) -> Answer:
        """Calls a handler that is not atomic, within `around_handler`."""
        return call(finish)

    def finish(self, awaitable: Awaitable[T]) -> T:
        """Runs an `async def` handler."""
        return coroutines.finish(awaitable)

    @contextmanager
    def atomic(self, engine: Engine, seconds: float) -> Iterator[Atomic]:
        """Commits at the end, and rolls back on any exception or after a pause of `seconds`."""
        with engine.database.transaction(seconds) as connection, guarded(connection) as atomic:
            yield atomic

    def finish_in_test(self, awaitable: Awaitable[T]) -> T:
        """As `finish`, on the test's own database connection."""
        return self.finish(awaitable)

    def own_transaction(self) -> AbstractContextManager[Atomic] | None:
        """As `atomic` without a saga database, for the test kit."""
        return None


def framework_of(engine: Engine) -> Framework:
    return cast(Framework, engine.framework)


@contextmanager
def in_session(session: Any, schema: str | None = None) -> Iterator[Atomic]:
    """A transaction of a SQLAlchemy `Session`, on its default bind."""

    def watch(_session: object, _transaction: object, other: Connection) -> None:
        if confinement.is_outside(other):
            confinement.watch(other.engine)

    keep_synced(session.get_bind().engine)
    event.listen(session, "after_begin", watch)
    try:
        with session.begin(), guarded(session.connection(), schema) as atomic:
            yield replace(atomic, flush=session.flush)
    finally:
        event.remove(session, "after_begin", watch)


@contextmanager
def guarded(connection: Connection, schema: str | None = None) -> Iterator[Atomic]:
    """Keeps a handler from committing apart from its run, or from having dropped its writes."""
    transaction = connection.get_transaction()

    def refuse(_: Connection) -> None:
        # After a failed commit SQLAlchemy does not roll back, and the pool would keep the writes.
        connection.connection.rollback()
        raise SagaError("an atomic operation must not commit: its writes commit with the run")

    def execute(statement: Any, values: Any) -> Any:
        if not (transaction and transaction.is_active):
            raise SagaError("the handler ended its own transaction")
        return executing(connection, schema)(statement, values)

    event.listen(connection, "commit", refuse)
    try:
        yield Atomic(connection, execute, connection.dialect.name)
    finally:
        event.remove(connection, "commit", refuse)
