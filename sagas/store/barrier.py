"""The barrier's table, in a participant's own database: the last answer under each key."""

from sqlalchemy import Text, bindparam, sql, text, update

from sagas.core.barrier import Kept
from sagas.store.dialects import Dialect, Execute
from sagas.store.records import Format

_CREATE = (
    "CREATE TABLE IF NOT EXISTS sagas_barrier "
    "(key text PRIMARY KEY, answer text, created_at double precision NOT NULL)"
)
table = sql.table("sagas_barrier", *map(sql.column, ("key", "answer", "created_at")))

_KEPT: Format[Kept] = Format(Kept)


class BarrierRows:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        insert = dialect.insert(table).values(
            key=bindparam("wanted", type_=Text), created_at=dialect.clock
        )
        # The update changes nothing, but it waits for a transaction that holds the row.
        self._lock = insert.on_conflict_do_update(
            index_elements=[table.c.key], set_={"key": insert.excluded.key}
        ).returning(table.c.answer)
        self._keep = (
            update(table)
            .where(table.c.key == bindparam("wanted"))
            .values(answer=bindparam("kept", type_=Text))
        )

    def create(self, execute: Execute) -> None:
        self.dialect.take_turn(execute)
        # On PostgreSQL the service may lack the right to create. On SQLite a transaction that has
        # read is refused the write lock without waiting.
        if not (self.dialect.chains_writes and self.dialect.has_table(execute, table.name)):
            execute(text(_CREATE), {})

    def lock(self, execute: Execute, key: str) -> Kept | None:
        [[stored]] = execute(self._lock, {"wanted": key})
        return _KEPT.load(stored) if stored else None

    def keep(self, execute: Execute, key: str, kept: Kept) -> None:
        execute(self._keep, {"wanted": key, "kept": _KEPT.dump(kept)})
