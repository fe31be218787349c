"""The few things that PostgreSQL and SQLite spell differently."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Double,
    Integer,
    Subquery,
    Text,
    bindparam,
    cast,
    column,
    func,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite


class Dialect(ABC):
    name: str
    insert: Callable[..., Any]
    clock: ColumnElement[float]
    # Whether one statement can hold several writes, and so needs no transaction around it.
    chains_writes: bool

    @abstractmethod
    def rows(self, parameter: str, **columns: Any) -> Subquery:
        """A table made of a JSON list of objects, so that one statement serves any number."""

    @abstractmethod
    def identity(self, connection: Connection) -> Sequence[object]:
        """Equal for two connections to one database, whatever their URLs."""

    @abstractmethod
    def lock_schema(self, connection: Connection) -> None: ...


class Postgres(Dialect):
    name = "postgresql"
    insert = staticmethod(postgresql.insert)
    clock = literal_column("date_part('epoch', clock_timestamp())", Double)
    chains_writes = True

    def rows(self, parameter: str, **columns: Any) -> Subquery:
        records = func.json_to_recordset(cast(bindparam(parameter, type_=Text), JSON))
        typed = records.table_valued(*(column(name, kind) for name, kind in columns.items()))
        # The planner would otherwise expect 100 rows, and scan a table to find one.
        count = bindparam(f"{parameter}_count", type_=Integer)
        return select(typed.render_derived(with_types=True)).limit(count).subquery()

    def identity(self, connection: Connection) -> Sequence[object]:
        query = (
            "SELECT current_database(), date_part('epoch', pg_postmaster_start_time()), "
            "to_regclass('sagas_runs')::oid"
        )
        return tuple(connection.execute(text(query)).one())

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('celery-sagas'))"))


class Sqlite(Dialect):
    name = "sqlite"
    insert = staticmethod(sqlite.insert)
    clock = literal_column("((julianday('now') - 2440587.5) * 86400.0)", Double)
    chains_writes = False

    def rows(self, parameter: str, **columns: Any) -> Subquery:
        each = func.json_each(bindparam(parameter, type_=Text)).table_valued("value")
        return select(
            *(
                func.json_extract(each.c.value, literal_column(f"'$.{name}'"), type_=kind).label(
                    name
                )
                for name, kind in columns.items()
            )
        ).subquery()

    def identity(self, connection: Connection) -> Sequence[object]:
        return (Path(connection.execute(text("PRAGMA database_list")).all()[0].file).resolve(),)

    def lock_schema(self, connection: Connection) -> None:
        """The transaction already holds the one write lock."""
