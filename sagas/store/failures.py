"""How a wait for the database ends when it fails: by a deadline, with an error of a known kind."""

import logging
import os
import socket
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event, exc

from sagas.store.watchdog import clear_timer, set_timer

# Worth trying again. An error that would only come again is raised as a plain `DatabaseError`.
UNAVAILABLE = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
PATIENCE = "sagas_patience"  # in a connection's `info`: the seconds that a statement may take
# Connections, transactions that lost a race or their primary, resources, locks, and shutdowns.
_PASSING = (
    *("08", "25", "40", "53", "55", "57", "58"),
    *("BUSY", "LOCKED", "IOERR", "FULL", "CANTOPEN", "PROTOCOL", "NOMEM"),  # SQLite's
)


def describe_error(error: BaseException) -> str:
    """Its kind and code. The text may quote a payload."""
    original = getattr(error, "orig", None) or error
    return " ".join(filter(None, (type(original).__name__, _code(original))))


def is_lock_timeout(error: BaseException) -> bool:
    return _code(getattr(error, "orig", error)) == "55P03"


def classified(error: Any) -> Any:
    """SQLAlchemy's error, or one that is not among `UNAVAILABLE` if it would only come again."""
    code = _code(getattr(error, "orig", None) or error).removeprefix("SQLITE_")
    if code and not code.startswith(_PASSING) and isinstance(error, UNAVAILABLE):
        if not isinstance(error, exc.TimeoutError) and not error.connection_invalidated:
            return exc.DatabaseError(error.statement, None, error.orig)  # type: ignore[arg-type]
    return error


def classify_errors(engine: Engine) -> None:
    def on_error(context: Any) -> None:
        if (error := classified(context.sqlalchemy_exception)) is not context.sqlalchemy_exception:
            raise error

    event.listen(engine, "handle_error", on_error)


def keep_deadlines(engine: Engine, seconds: float) -> None:
    """A connection that has gone silent answers TCP's probes, so only the client can give up."""

    def before(connection: Connection, *_: object) -> None:
        if not connection.invalidated:
            raw = connection.connection.dbapi_connection
            start_deadline(raw, connection.info.get(PATIENCE, seconds))

    def after(connection: Connection, *_: object) -> None:
        end_deadline(connection.connection.dbapi_connection)

    def returned(raw: Any, record: Any) -> None:
        end_deadline(raw)
        record.info.pop(PATIENCE, None)

    event.listen(engine, "connect", lambda raw, _: start_deadline(raw, seconds), insert=True)
    for name in ("before_cursor_execute", "commit", "rollback"):
        event.listen(engine, name, before)
    event.listen(engine, "after_cursor_execute", after)
    event.listen(engine, "checkin", returned)


def start_deadline(raw: Any, seconds: float) -> None:
    set_timer(id(raw), seconds, partial(_hang_up, raw, seconds))


def end_deadline(raw: Any) -> None:
    clear_timer(id(raw))


def _hang_up(raw: Any, seconds: float) -> None:
    with socket.socket(fileno=os.dup(raw.fileno())) as own:
        own.shutdown(socket.SHUT_RDWR)
    message = "the database has not answered for %g s, so that connection is given up"
    logging.getLogger("sagas").warning(message, seconds)


def _code(error: BaseException) -> str:
    names = ("sqlstate", "pgcode", "sqlite_errorname")
    return str(next(filter(None, (getattr(error, name, "") for name in names)), ""))
