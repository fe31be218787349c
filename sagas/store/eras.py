"""Keeps the queue's index short, however many dead entries PostgreSQL has to keep in it.

That index is not in order of time, so a bookmark cannot pass over them. It begins with an era
instead. Work is queued in the current era, and workers read that and the one before. Once these are
mostly dead entries, the sweep begins a new era, and then moves along what is still waiting.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    BigInteger,
    Integer,
    Text,
    bindparam,
    case,
    cast,
    delete,
    func,
    literal_column,
    select,
    union_all,
    update,
)

from sagas.store.bookmarks import SINCE, Bookmark
from sagas.store.database import Database, id_rows
from sagas.store.dialects import Dialect
from sagas.store.durability import undurable
from sagas.store.tables import eras, work

INDEX = "sagas_work_lane"
WORN_PAGES = 20  # of the index, beyond the allowance for live rows
ROWS_PER_PAGE = 15  # under half of what a page holds, so that fewer are moved than claimed
MAX_MOVED = 10_000  # the era of a larger backlog goes on

_ZERO: Any = literal_column("0")
_ONE: Any = literal_column("1")
# Each era has a new row, since finding one that is updated means reading its dead versions too.
_LATEST = select(eras.c.number).order_by(eras.c.number.desc()).limit(_ONE)
CURRENT = func.coalesce(_LATEST.scalar_subquery(), _ZERO)
# For the few transactions that cannot see which era it is. Workers always read it.
_UNKNOWN: Any = literal_column("-2")
READ = union_all(
    *(select(each.label("era")) for each in (CURRENT, CURRENT - _ONE, _UNKNOWN))
).subquery("recent")


def for_new_work(dialect: Dialect) -> Any:
    return case((dialect.has_old_snapshot, _UNKNOWN), else_=CURRENT)


class Eras:
    def __init__(self, database: Database) -> None:
        self._database, dialect, row = database, database.dialect, work.c
        most: Any = literal_column(str(MAX_MOVED))
        # In the index's own order, which keeps the planner to it.
        ordered = select(row.id).order_by(row.era, row.queue)
        left = ordered.where(
            row.era > _UNKNOWN, row.era >= cast(SINCE, BigInteger), row.era < CURRENT
        )
        first = left.with_only_columns(row.era).limit(_ONE)
        self._left_behind = Bookmark(database, INDEX, first, CURRENT)

        def moving(chosen: Any) -> Any:
            free = chosen.with_for_update(skip_locked=True).cte("free")
            moved = update(work).where(dialect.among(row.id, select(free)))
            return undurable(moved.values(era=CURRENT))

        self._move = moving(left.limit(most))
        named = dialect.among(row.id, select(dialect.rows("ids", id=Text)))
        self._move_named = moving(select(row.id).where(named))
        live = ordered.where(row.era >= CURRENT - _ONE).limit(most).subquery()
        count = select(func.count()).select_from(live)
        pages = dialect.count_read("blocks_fetched", INDEX)
        self._wear = select(
            CURRENT, pages.label("before"), count.scalar_subquery(), pages.label("after")
        )
        following = bindparam("following", type_=Integer)
        self._begin = dialect.insert(eras).values(number=following).on_conflict_do_nothing()
        self._forget = delete(eras).where(eras.c.number == following - _ONE)

    def advance(self) -> None:
        """Work is moved a sweep after its era has ended, by when most of it has been claimed."""
        execute = self._database.execute
        if (since := self._left_behind.first({})) is not None:
            execute(self._move, {"since": since})
        [[current, before, live, after]] = execute(self._wear, {})
        if live < MAX_MOVED and after - before > WORN_PAGES + live / ROWS_PER_PAGE:
            execute(self._begin, {"following": current + 1})
            execute(self._forget, {"following": current + 1})

    def bring_forward(self, ids: Iterable[str]) -> None:
        """Work from a transaction that was open for long, so that it need not wait for a sweep."""
        if self._database.dialect.chains_writes:  # SQLite stays in the first era
            self._database.execute(self._move_named, id_rows(ids))
