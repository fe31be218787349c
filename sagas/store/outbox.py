"""What a commit has left to be passed on. A row comes up again until it is dropped."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Double, Integer, Text, bindparam, delete, func, select, update

from sagas.store.bookmarks import SINCE, Bookmark
from sagas.store.database import Database, as_rows, id_rows
from sagas.store.durability import undurable
from sagas.store.tables import outbox

MESSAGE = "message"  # an internal one, which any process can deliver
LIFECYCLE = "lifecycle"  # an event, for the broker of a process that has its saga
REPORT = "report"  # a service's, for a process that has the stub; filed under its task


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database, dialect, row = database, database.dialect, outbox.c
        named = dialect.among(row.id, select(dialect.rows("ids", id=Text)))
        now, sagas = select(dialect.clock).scalar_subquery(), dialect.rows("sagas", name=Text)
        is_due = (row.kind == bindparam("wanted", type_=Text), row.due_at.between(SINCE, now))
        times = select(row.due_at).where(*is_due, row.saga == sagas.c.name).order_by(row.due_at)
        first = select(func.min(times.limit(1).correlate(sagas).scalar_subquery()))
        self._first_due: dict[str, Bookmark] = defaultdict(  # by kind
            lambda: Bookmark(database, "sagas_outbox_due", first.select_from(sagas), now)
        )
        due = (
            select(row.id)
            .where(*is_due, dialect.among(row.saga, select(sagas)))
            .limit(bindparam("most", type_=Integer))
            .with_for_update(skip_locked=True)
            .cte("due")
        )
        self._take = undurable(
            update(outbox)
            .where(dialect.among(row.id, select(due)))
            .values(due_at=dialect.clock + bindparam("seconds", type_=Double))
            .returning(row.id)
        )
        # Apart, since rows stay locked while a large result waits for a frozen client.
        self._bodies = select(row.id, row.body).where(named)
        self._visible = database.hot(select(row.id).where(named))
        self._drop = database.hot(undurable(delete(outbox).where(named)))
        self._hurry = update(outbox).where(named).values(due_at=dialect.clock)
        given: dict[str, Any] = {
            name: bindparam(f"new_{name}") for name in ("id", "kind", "saga", "body")
        }
        self._post = (
            dialect.insert(outbox).values(**given, due_at=dialect.clock).on_conflict_do_nothing()
        )

    def take(self, kind: str, most: int, sagas: Collection[str] = ("",)) -> dict[str, str]:
        """The bodies of those that are due, by id."""
        values = {"wanted": kind, "most": most, "seconds": self._database.lease / 2}
        values |= as_rows(sagas=[{"name": each} for each in sagas])
        if (since := self._first_due[kind].first(values)) is None:
            return {}
        values["since"] = since
        taken = [row[0] for row in self._database.execute(self._take, values)]
        rows = self._database.execute(self._bodies, id_rows(taken)) if taken else ()
        return {row[0]: row[1] for row in rows}

    def post(self, id: str, kind: str, saga: str, body: str) -> None:
        values = {"new_id": id, "new_kind": kind, "new_saga": saga, "new_body": body}
        self._database.execute(self._post, values)

    def visible(self, ids: Sequence[str]) -> set[str]:
        return {row[0] for row in self._database.execute(self._visible, id_rows(ids))}

    def hurry(self, ids: Sequence[str]) -> None:
        """Leaves them to the next sweep."""
        self._database.execute(self._hurry, id_rows(ids))

    def drop(self, ids: Collection[str]) -> None:
        self._database.execute(self._drop, id_rows(ids))
