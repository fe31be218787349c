"""The few statements that every run repeats, prepared once per connection and sent to psycopg as
they are. Planning one costs PostgreSQL several times as much as running it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Engine, event, exc

from sagas.store.connecting import has_own_session
from sagas.store.failures import classified, start_deadline
from sagas.store.pooled import IS_INSTALLED, NOT_CALLABLE, PooledStatement

_CURSOR = "sagas_cursor"
# A plan is kept for good, so it must suit a large table even if it is made for an empty one.
_SETTINGS = "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off"
# Or a statement that we have given up on would keep its connection for as long as it is blocked.
_END_WITH_CLIENT = "SET client_connection_check_interval = '1s'"


class _Compiled(NamedTuple):
    sql: bytes
    parameters: list[tuple[str, Any]]  # each with its default
    kinds: list[Any]


class Prepared:
    def __init__(self, engine: Engine, patience: float) -> None:
        self._engine, self._patience = engine, patience
        self._statements: dict[object, _Compiled | None] = {}
        self._pooled: dict[bytes, PooledStatement | None] = {}
        event.listen(engine, "connect", _set_up)

    def add(self, statement: object) -> None:
        self._statements[statement] = None

    def run(self, statement: Any, values: Mapping[str, Any]) -> Sequence[Any] | None:
        """None where the caller must take the usual way, as after a connection has broken."""
        if statement not in self._statements:
            return None
        sql, parameters, kinds = self._statements[statement] or self._compile(statement)
        connection, driver = None, self._engine.dialect.loaded_dbapi
        try:
            connection = self._engine.raw_connection()
            cursor, is_direct = connection.info[_CURSOR]
            given = [values.get(name, default) for name, default in parameters]
            start_deadline(cursor.connection, self._patience)
            if not is_direct:
                return self._run_pooled(cursor, sql, kinds, given)
            rows: Sequence[Any] = cursor.execute(sql, given, prepare=True).fetchall()
            return rows
        except driver.Error as error:
            if self._pooled.get(sql) and error.sqlstate in NOT_CALLABLE:
                self._pooled.clear()
                return None
            if connection and not cursor.connection.broken:
                raise classified(exc.DBAPIError.instance(None, None, error, driver.Error)) from None
            if connection:
                connection.invalidate()
                self._engine.dispose()  # the other connections are as old
            return None
        except BaseException:
            if connection:
                connection.invalidate()
            raise
        finally:
            if connection:
                connection.close()

    def _run_pooled(
        self, cursor: Any, sql: bytes, kinds: list[Any], given: list[Any]
    ) -> Sequence[Any]:
        if sql not in self._pooled and not cursor.execute(IS_INSTALLED).fetchone()[0]:
            self._pooled[sql] = None
        pooled = self._pooled.get(sql)
        cursor.execute(*(pooled.call(given) if pooled else (sql, given)))
        if sql not in self._pooled:
            self._pooled[sql] = PooledStatement(sql, kinds, cursor)
        rows: Sequence[Any] = cursor.fetchall()
        return rows

    def _compile(self, statement: Any) -> _Compiled:
        dialect: Any = type(self._engine.dialect)
        compiled = statement.compile(dialect=dialect(paramstyle="numeric_dollar"))
        parameters = [(name, compiled.binds[name].value) for name in compiled.positiontup]
        kinds = [compiled.binds[name].type for name in compiled.positiontup]
        self._statements[statement] = found = _Compiled(compiled.string.encode(), parameters, kinds)
        return found


def prepare_nothing(connection: Any, _: object) -> None:
    """Until the connection is known not to go through PgBouncer."""
    connection.prepare_threshold = None


def _set_up(connection: Any, record: Any) -> None:
    from psycopg import Error, RawCursor

    connection.autocommit = True
    if is_direct := has_own_session(connection):
        connection.prepare_threshold = 2**31  # only those that ask
        connection.execute(_SETTINGS)
        with suppress(Error):  # before PostgreSQL 14, and on Windows
            connection.execute(_END_WITH_CLIENT)
    record.info[_CURSOR] = RawCursor(connection), is_direct
