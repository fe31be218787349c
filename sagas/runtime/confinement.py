"""While an atomic handler runs, the project's other connections may only read.

What it wrote there would stay after a rollback, and be written again by the next attempt.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakSet

from sqlalchemy import Engine, event

from sagas.core.errors import SagaError
from sagas.store.read_only import read_only

# A context variable follows the handler into its coroutines, and into the threads that they use.
_connection: ContextVar[Any] = ContextVar("sagas_atomic_connection", default=None)
_watched: WeakSet[object] = WeakSet()
_lock = Lock()


@contextmanager
def confined_to(connection: object) -> Iterator[None]:
    token = _connection.set(connection)
    try:
        yield
    finally:
        _connection.reset(token)


def atomic_connection() -> Any:
    """The `ctx.connection` of the atomic operation or barrier that is running here, if any."""
    return _connection.get()


def is_outside(connection: object) -> bool:
    own = _connection.get()
    return own is not None and own is not connection


def reading(
    vendor: str, connection: Any, sql: object, place: str, cure: str
) -> AbstractContextManager[None]:
    """Around a statement on a driver's connection that is outside."""
    refusal = SagaError(
        f"a write to {place} was refused, as it would not roll back with this atomic operation; "
        f"{cure}, or write in an operation that is not atomic"
    )
    return read_only(vendor, connection, sql, refusal)


def watch(engine: Engine) -> None:
    """From now on this engine's connections keep the rule. Other code is not affected."""
    with _lock:
        if engine.dialect not in _watched:
            _watched.add(engine.dialect)
            for method in ("do_execute", "do_executemany", "do_execute_no_params"):
                event.listen(engine, method, partial(_execute, method))


def _execute(method: str, cursor: Any, sql: str, *rest: Any) -> bool:
    """Returns whether it has run the statement in SQLAlchemy's place."""
    connection = rest[-1].root_connection
    if not is_outside(connection):
        return False
    place = f"another connection, on the database {connection.engine.url.database},"
    cure = "keep the table in the database of ctx.connection and write in its transaction"
    with reading(connection.dialect.name, connection.connection.dbapi_connection, sql, place, cure):
        getattr(connection.dialect, method)(cursor, sql, *rest)
    return True
