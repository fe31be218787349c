"""Lets one of the application's statements read, and keeps it from writing."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from sagas.store.dialects import Postgres

_CONTROLS = {"BEGIN", "START", "SAVEPOINT", "RELEASE", "ROLLBACK", "COMMIT", "SET", "PRAGMA"}
_READS = {"SELECT", "WITH", "VALUES", "SHOW", "EXPLAIN", "DESCRIBE"}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_WRITING = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|INTO)\b")
_READ_ONLY_TRANSACTION = "25006"


@contextmanager
def read_only(vendor: str, connection: Any, sql: object, refusal: Exception) -> Iterator[None]:
    """Around the execution of `sql` on a driver's connection. A write raises `refusal`."""
    bare = _QUOTED.sub(" ", str(sql)).upper()
    verbs = {words[0] for each in bare.split(";") if (words := re.findall(r"\w+", each))}
    if verbs <= _CONTROLS:
        yield
    elif vendor == Postgres.name:  # where even a SELECT may write, so the server must judge
        with _read_only_transaction(connection, refusal):
            yield
    elif verbs <= _READS | _CONTROLS and not _WRITING.search(bare):
        yield
    else:
        raise refusal


@contextmanager
def _read_only_transaction(connection: Any, refusal: Exception) -> Iterator[None]:
    """One for each statement: a setting of the session would not hold behind a pooler."""
    is_open = hasattr(connection, "info") and connection.info.transaction_status
    if connection.autocommit and not is_open:
        begin, end, undo = "BEGIN READ ONLY", "COMMIT", "ROLLBACK"
    else:
        begin, end = "SAVEPOINT sagas_read; SET TRANSACTION READ ONLY", "RELEASE sagas_read"
        undo = f"ROLLBACK TO sagas_read; {end}"
    with closing(connection.cursor()) as cursor:
        cursor.execute(begin)
        try:
            yield
        except BaseException as error:
            with suppress(Exception):  # the first error says why the connection is broken
                cursor.execute(undo)
            if getattr(error, "sqlstate", getattr(error, "pgcode", "")) == _READ_ONLY_TRANSACTION:
                raise refusal from None
            raise
        cursor.execute(end)
