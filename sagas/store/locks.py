"""The queues for locks. A run gets all of its locks at once, when it is first in every queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Integer, Text, bindparam, delete, exists, false, select, true, tuple_, update

from sagas.core.state import Locking, RunState, State
from sagas.store.database import Database, Execute, as_rows, id_rows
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
        self._dialect = dialect = database.dialect
        row, mine, other = locks.c, locks.alias("mine").c, locks.alias("other").c
        new = dialect.rows("wanted", run_id=Text, name=Text, tenure=Integer).c
        arrival = select(dialect.clock).scalar_subquery()  # read once for all rows
        insert = dialect.insert(locks).from_select(
            [*new.keys(), "arrival", "held"], select(*new, arrival, false()).where(true())
        )
        self._enqueue = insert.on_conflict_do_update(
            index_elements=locks.primary_key.columns, set_={"tenure": insert.excluded.tenure}
        ).returning(row.run_id, row.tenure, row.held)
        ids = select(dialect.rows("ids", id=Text))
        self._leave = delete(locks).where(row.run_id.in_(ids)).returning(row.name)

        def first_in(name: Any, *order: Any) -> Any:
            queue = select(other.run_id).where(other.name == name)
            return queue.order_by(*order, other.arrival, other.run_id).limit(1).scalar_subquery()

        names = dialect.rows("names", name=Text)
        self._heads = select(first_in(names.c.name)).select_from(names)
        is_held = exists().where(other.name == mine.name, other.held)
        is_behind = exists().where(
            other.name == mine.name,
            tuple_(other.arrival, other.run_id) < tuple_(mine.arrival, mine.run_id),
        )
        blocked = select(mine.run_id).where(mine.run_id.in_(ids), is_held | is_behind)
        self._blocked = blocked.distinct()
        self._grant = (
            update(locks)
            .where(row.run_id.in_(ids))
            .values(held=True)
            .returning(row.run_id, row.tenure)
        )
        self._blockers = (
            select(mine.name, runs.c.id, runs.c.key, runs.c.state)
            .where(mine.run_id == bindparam("waiter"), runs.c.id != mine.run_id)
            .where(runs.c.id == first_in(mine.name, other.held.desc()))
            .order_by(mine.name)
        )

    def take_turn(self, execute: Execute) -> None:
        """Before reading the runs that `follow` is given, so that it never acts on old news."""
        self._dialect.take_turn(execute, "locks")

    def enqueue(self, execute: Execute, waiting: Sequence[RunState]) -> dict[str, int]:
        """Returns the tenure of each that turns out to hold its locks still."""
        wanted = [
            {"run_id": run.id, "name": name, "tenure": run.progress.tenure}
            for run in waiting
            for name in run.progress.locks
        ]
        rows = execute(self._enqueue, as_rows(wanted=wanted)) if wanted else ()
        return {run_id: tenure for run_id, tenure, held in rows if held}

    def follow(self, execute: Execute, changed: Sequence[RunState]) -> dict[str, int]:
        """Brings the queues in line with these runs. Returns the tenure of each run to admit."""
        waiting = [run for run in changed if run.progress.locking is Locking.WAITING]
        gone = [run.id for run in changed if run.progress.locking is Locking.RELEASED]
        admitted = self.enqueue(execute, waiting)
        names = {name for run in waiting for name in run.progress.locks}
        names |= {name for [name] in (execute(self._leave, id_rows(gone)) if gone else ())}
        rows = execute(self._heads, as_rows(names=[{"name": name} for name in names]))
        if heads := {run_id for [run_id] in rows if run_id}:
            heads -= {run_id for [run_id] in execute(self._blocked, id_rows(heads))}
        return admitted | dict(map(tuple, execute(self._grant, id_rows(heads)) if heads else ()))

    def blockers(self, run_id: str, execute: Execute) -> list[Blocker]:
        rows = execute(self._blockers, {"waiter": run_id})
        return [
            Blocker(name, other, key, State(state.removeprefix(PRUNED)))
            for name, other, key, state in rows
        ]
