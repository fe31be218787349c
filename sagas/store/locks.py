"""The queues for locks. A run gets all of its locks at once, when it is first in every queue.

A run joins and leaves the queues in its own commits. A unique index allows a lock one holder.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Text, bindparam, exc, func, literal_column, select, true, update

from sagas.core.state import State
from sagas.store.database import Database, Execute, as_rows
from sagas.store.durability import undurable
from sagas.store.tables import PRUNED, locks, runs


@dataclass(frozen=True)
class Blocker:
    """A run that holds a lock, or is first in its queue."""

    lock: str
    run_id: str
    key: str
    state: State


class Locks:
    def __init__(self, database: Database) -> None:
        self._database, dialect = database, database.dialect
        row, mine, other = locks.c, locks.alias("mine").c, locks.alias("other").c

        def first_in(name: Any) -> Any:
            """The holder, if there is one."""
            queue = (
                select(other.run_id).where(other.name == name).correlate_except(other.name.table)
            )
            earliest = queue.order_by(other.arrival, other.run_id).limit(literal_column("1"))
            holder = queue.where(other.held == true())
            return func.coalesce(holder.scalar_subquery(), earliest.scalar_subquery())

        names = dialect.rows("names", name=Text)
        heads = select(first_in(names.c.name).label("run_id")).select_from(names).cte("heads")
        # Not EXISTS, for which the planner may read every lock if it takes the table for empty.
        behind = select(mine.name).where(
            mine.run_id == heads.c.run_id, first_in(mine.name) != mine.run_id
        )
        blocked = behind.limit(literal_column("1")).correlate(heads).scalar_subquery().is_not(None)
        self._grant = database.hot(
            undurable(
                update(locks)
                .where(dialect.among(row.run_id, select(heads).where(~blocked)))
                .values(held=true())
                .returning(row.run_id, row.tenure)
            )
        )
        self._blockers = (
            select(mine.name, runs.c.id, runs.c.key, runs.c.state)
            .where(mine.run_id == bindparam("waiter"), runs.c.id != mine.run_id)
            .where(runs.c.id == first_in(mine.name))
            .order_by(mine.name)
        )

    def grant(self, names: Collection[str]) -> dict[str, int]:
        """Returns the tenure of each run that now holds one of these locks."""
        values = as_rows(names=[{"name": name} for name in names])
        while True:
            try:
                return {row[0]: row[1] for row in self._database.execute(self._grant, values)}
            except exc.IntegrityError:
                continue  # another process has granted one of them meanwhile

    def blockers(self, run_id: str, execute: Execute) -> list[Blocker]:
        rows = execute(self._blockers, {"waiter": run_id})
        return [
            Blocker(name, other, key, State(state.removeprefix(PRUNED)))
            for name, other, key, state in rows
        ]
