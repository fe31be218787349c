"""The few things that PostgreSQL and SQLite spell differently."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

from sqlalchemy import (
    JSON,
    Boolean,
    ColumnElement,
    Connection,
    Double,
    Executable,
    Integer,
    Subquery,
    Text,
    any_,
    bindparam,
    case,
    cast,
    column,
    false,
    func,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.dialects.postgresql import psycopg

_ADVISORY_LOCK = text("SELECT pg_advisory_xact_lock(hashtext(:at))")
_WRITE_NOTHING = text("DELETE FROM sagas_sweeper WHERE 0")


class Execute(Protocol):
    """Runs a statement in someone's transaction, and returns its rows."""

    def __call__(self, statement: Executable, values: Mapping[str, Any], /) -> Sequence[Any]: ...


class Dialect(ABC):
    name: str
    insert: Callable[..., Any]
    clock: ColumnElement[float]
    # Whether one statement can hold several writes, and so needs no transaction around it.
    chains_writes: bool
    size: Callable[..., Any]  # of a text, without reading it
    # Whether this statement sees the tables as they were a while ago.
    has_old_snapshot: ColumnElement[bool] = false()

    @abstractmethod
    def rows(self, parameter: str, /, **columns: Any) -> Subquery:
        """A table made of a JSON list of objects, so that one statement serves any number."""

    def among(self, column: Any, values: Any) -> Any:
        """As IN, where the plan must look the values up in the column's index."""
        return column.in_(values)

    def unlocked(self, key: Any, values: Any) -> Any:
        """In an update of the rows with these keys, passes over those that another has locked."""
        return true()

    @abstractmethod
    def position(self, text: Any, part: Any) -> Any:
        """From 1, or 0 if it is not there."""

    def setting(self, name: str, value: Any) -> Any:
        """A true condition that sets this for the transaction, unless the value is null."""
        return true()

    @abstractmethod
    def identity(self, execute: Execute) -> Sequence[object]:
        """Equal for two connections to one database, whatever their URLs."""

    @abstractmethod
    def has_table(self, execute: Execute, name: str) -> bool: ...

    def schema_of(self, execute: Execute, table: str) -> str | None:
        return None

    def estimate(self, execute: Execute, query: str) -> int | None:
        """How many rows the planner expects, if it keeps statistics."""
        return None

    def count_read(self, what: Literal["blocks_fetched", "tuples_returned"], index: str) -> Any:
        """A count that grows as this connection reads the index, where dead entries stay in one."""
        return literal_column("0")

    @abstractmethod
    def has_written(self, connection: Connection) -> bool:
        """Whether its open transaction may hold writes."""

    @abstractmethod
    def take_write_lock(self, execute: Execute) -> None:
        """In a transaction that someone else began, before we read in order to write."""

    @abstractmethod
    def take_turn(self, execute: Execute, at: str = "schema") -> None:
        """Until this transaction ends, others that ask for the same turn wait."""


class Postgres(Dialect):
    name = "postgresql"
    insert = staticmethod(postgresql.insert)
    clock = literal_column("date_part('epoch', clock_timestamp())", Double)
    chains_writes = True
    size = func.octet_length
    has_old_snapshot = literal_column(
        "(current_setting('transaction_isolation') <> 'read committed' "
        "AND statement_timestamp() - now() > interval '0.5 s')",
        Boolean,
    )

    def rows(self, parameter: str, /, **columns: Any) -> Subquery:
        records = func.json_to_recordset(cast(bindparam(parameter, type_=Text), JSON))
        typed = records.table_valued(*(column(name, kind) for name, kind in columns.items()))
        # The planner would otherwise expect 100 rows, and scan a table to find one.
        count = bindparam(f"{parameter}_count", type_=Integer)
        return select(typed.render_derived(with_types=True)).limit(count).subquery()

    def among(self, column: Any, values: Any) -> Any:
        return column == any_(func.array(values.correlate(None).scalar_subquery()))

    def unlocked(self, key: Any, values: Any) -> Any:
        free = key.table.alias("free").c[key.name]
        found = select(free).where(self.among(free, values))
        return self.among(key, found.with_for_update(skip_locked=True, key_share=True))

    def position(self, text: Any, part: Any) -> Any:
        return func.strpos(text, part)

    def setting(self, name: str, value: Any) -> Any:
        done = func.set_config(literal_column(f"'{name}'"), value, true())
        return select(case((value.is_(None), true()), else_=done.is_not(None))).scalar_subquery()

    def identity(self, execute: Execute) -> Sequence[object]:
        # As a float it would be rounded for some drivers, by extra_float_digits, and not others.
        started = "CAST(CAST(date_part('epoch', pg_postmaster_start_time()) AS numeric) AS text)"
        query = f"SELECT current_database(), {started}"
        return tuple(execute(text(query), {})[0])

    def has_table(self, execute: Execute, name: str) -> bool:
        return bool(execute(select(func.to_regclass(name).is_not(None)), {})[0][0])

    def schema_of(self, execute: Execute, table: str) -> str | None:
        query = (
            "SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
            "WHERE pg_class.oid = to_regclass(:name)"
        )
        return str(execute(text(query), {"name": table})[0][0])

    def estimate(self, execute: Execute, query: str) -> int | None:
        [[found]] = execute(text(f"EXPLAIN (FORMAT JSON) {query}"), {})
        [plan] = json.loads(found) if isinstance(found, str) else found
        return int(plan["Plan"]["Plan Rows"])

    def count_read(self, what: Literal["blocks_fetched", "tuples_returned"], index: str) -> Any:
        return literal_column(f"pg_stat_get_xact_{what}(to_regclass('{index}'))")

    def has_written(self, connection: Connection) -> bool:
        return connection.scalar(select(func.txid_current_if_assigned())) is not None

    def take_write_lock(self, execute: Execute) -> None:
        """Rows are locked as they are written."""

    def take_turn(self, execute: Execute, at: str = "schema") -> None:
        execute(_ADVISORY_LOCK, {"at": f"celery-sagas {at}"})


class Sqlite(Dialect):
    name = "sqlite"
    insert = staticmethod(sqlite.insert)
    clock = literal_column("((julianday('now') - 2440587.5) * 86400.0)", Double)
    chains_writes = False
    size = func.length

    def rows(self, parameter: str, /, **columns: Any) -> Subquery:
        each = func.json_each(bindparam(parameter, type_=Text)).table_valued("value")
        return select(
            *(
                func.json_extract(each.c.value, literal_column(f"'$.{name}'"), type_=kind).label(
                    name
                )
                for name, kind in columns.items()
            )
        ).subquery()

    def position(self, text: Any, part: Any) -> Any:
        return func.instr(text, part)

    def identity(self, execute: Execute) -> Sequence[object]:
        return (Path(execute(text("PRAGMA database_list"), {})[0][2]).resolve(),)

    def has_table(self, execute: Execute, name: str) -> bool:
        return bool(execute(text("SELECT 1 FROM sqlite_master WHERE name = :name"), {"name": name}))

    def has_written(self, connection: Connection) -> bool:
        return bool(connection.connection.in_transaction)

    def take_write_lock(self, execute: Execute) -> None:
        # A transaction that has only read is refused the lock at once if another holds it.
        execute(_WRITE_NOTHING, {})

    def take_turn(self, execute: Execute, at: str = "schema") -> None:
        """There is only one write lock."""


DIALECTS: dict[str, Dialect] = {"postgresql": Postgres(), "sqlite": Sqlite()}
_DRIVERS: dict[str, Any] = {"postgresql": psycopg.dialect, "sqlite": sqlite.dialect}
_compiled: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def compiled(
    statement: Any, vendor: str, style: str, schema: str | None = None
) -> tuple[str, dict[str, Any]]:
    """The SQL and its parameters' defaults, for a cursor that SQLAlchemy does not manage."""
    known = _compiled.get(statement) or _compiled.setdefault(statement, {})
    if (key := (vendor, style, schema)) not in known:
        made = statement.compile(
            dialect=_DRIVERS[vendor](paramstyle=style),
            schema_translate_map={None: schema} if schema else None,
            render_schema_translate=bool(schema),
        )
        known[key] = made.string, {name: bind.value for bind, name in made.bind_names.items()}
    found: tuple[str, dict[str, Any]] = known[key]
    return found
