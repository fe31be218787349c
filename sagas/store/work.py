"""The queue. A row is ready work, from the commit that queues it until the one that claims it.

A lane is the work of one task on one queue. A worker chooses a lane, and takes its first rows.
Rows are in order of priority, tenant and run. Tenants take turns: each process goes on from the one
after the last that it took from.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    Double,
    Integer,
    Text,
    bindparam,
    exists,
    func,
    literal_column,
    or_,
    select,
    update,
)

from sagas.store import eras
from sagas.store.database import Database, Execute, id_rows, storable
from sagas.store.durability import undurable
from sagas.store.reads import OnDamage, Reads, Snapshot
from sagas.store.tables import pauses, work

RESERVED_FOR = 1  # seconds, in which the worker is to commit its claim
_ONE: Any = literal_column("1")


class Lane(NamedTuple):
    """As its first row shows it."""

    queue: str
    task: str
    priority: int
    first: str  # an id, which begins with its run's, and so with that run's time
    number: int  # of the attempt
    ready_at: float
    remote: bool
    problem: str | None
    era: int
    has_tenants: bool
    paused: bool
    now: float


class Ready(NamedTuple):
    snapshot: Snapshot
    task: str
    operation: str
    number: int


class Backlog(NamedTuple):
    count_ready: int
    age: float  # of the oldest, in seconds


class ReadyWork:
    def __init__(self, database: Database, reads: Reads) -> None:
        self._database, self._reads = database, reads
        dialect, row, other = database.dialect, work.c, work.alias("other").c
        queue, task = bindparam("queue_name", type_=Text), bindparam("task_name", type_=Text)
        now = select(dialect.clock).scalar_subquery()  # read once
        self._is_paused = exists().where(pauses.c.task == row.task)
        named = dialect.among(row.id, select(dialect.rows("ids", id=Text)))

        # One index probe for each lane, however long it is.
        def least(column: Any, era: Any, *conditions: Any) -> Any:
            found = select(column).where(other.era == era, *conditions).order_by(column).limit(_ONE)
            return found.correlate_except(column.table).scalar_subquery()

        recent, on_queue = eras.READ.c.era, other.queue == queue
        start = select(recent, least(other.task, recent, on_queue).label("task"))
        tasks = start.cte("tasks", recursive=True)
        following = least(other.task, tasks.c.era, on_queue, other.task > tasks.c.task)
        tasks = tasks.union_all(select(tasks.c.era, following).where(tasks.c.task.is_not(None)))
        first = (
            select(other.id)
            .where(other.era == tasks.c.era, on_queue, other.task == tasks.c.task)
            .where(or_(other.reserved_until <= now, other.problem.is_not(None)))
            .order_by(other.priority, other.tenant, other.id)
            .limit(_ONE)
            .correlate(tasks)
        )
        shown = (
            row.queue,
            row.task,
            row.priority,
            row.id,
            row.number,
            row.ready_at,
            row.remote,
            row.problem,
            row.era,
            exists().where(
                *(other[n] == row[n] for n in ("era", "queue", "task", "priority")),
                other.tenant > literal_column("0"),
            ),
        )
        firsts = select(first.scalar_subquery()).select_from(tasks)
        self._lanes = database.hot(
            select(*shown, self._is_paused, dialect.clock).where(dialect.among(row.id, firsts))
        )
        self._next_queue = select(
            func.min(least(other.queue, recent, other.queue > bindparam("after")))
        ).select_from(eras.READ)
        self._visible = database.hot(select(row.id).where(named))

        def taking(*conditions: Any, **values: Any) -> Any:
            chosen = (
                select(row.id)
                .where(*conditions, ~self._is_paused)
                .order_by(row.priority, row.tenant, row.id)
                .limit(bindparam("most", type_=Integer))
                .with_for_update(skip_locked=True)
                .cte("chosen")
            )
            taken = update(work).where(dialect.among(row.id, select(chosen))).values(values)
            # Not their runs. While a large result waits for a frozen client, its rows stay locked.
            taken = taken.returning(
                row.run_id, row.task, row.operation, row.number, row.priority, row.tenant, row.id
            )
            return database.hot(undurable(taken))

        era = bindparam("lane_era", type_=Integer)
        in_lane = (row.era == era, row.queue == queue, row.task == task)
        until = dialect.clock + literal_column(str(RESERVED_FOR))
        best = least(other.priority, era, on_queue, other.task == task)
        later = (
            row.priority == best,
            row.tenant > bindparam("last", type_=Integer),
        )

        def in_turn(*conditions: Any, **values: Any) -> tuple[Any, Any]:
            return taking(*later, *conditions, **values), taking(*conditions, **values)

        self._last_tenants: dict[tuple[str, str], int] = {}
        self._reserve = in_turn(*in_lane, row.reserved_until <= now, reserved_until=until)
        is_lost = row.sent_at <= bindparam("before", type_=Double)
        self._take_commands = in_turn(*in_lane, is_lost, sent_at=dialect.clock, problem=None)
        self._take_named = taking(named, is_lost, sent_at=dialect.clock, problem=None)
        problem = bindparam("cause", type_=Text)
        self._unsend = update(work).where(named).values(sent_at=0, problem=problem)
        in_run = row.id.between(bindparam("low", type_=Text), bindparam("high", type_=Text))
        pause = dialect.clock + bindparam("seconds", type_=Double)
        self._set_aside = update(work).where(in_run).values(reserved_until=pause, problem=problem)
        self._release = undurable(update(work).where(named).values(reserved_until=0))
        self._backlogs = (
            select(row.queue, row.task, func.count(), now - func.min(row.ready_at))
            .where(dialect.among(row.era, select(eras.READ)), ~self._is_paused)
            .group_by(row.queue, row.task)
        )

    def lanes(self, queue: str, execute: Execute | None = None) -> list[Lane]:
        rows = (execute or self._database.execute)(self._lanes, {"queue_name": queue})
        # Just after an era has ended, a lane may have rows in two. The better part stands for it.
        parts = sorted((Lane(*row) for row in rows), key=lambda each: (-each.priority, -each.era))
        return list({each.task: each for each in parts}.values())

    def all_lanes(self, execute: Execute | None = None) -> Iterator[Lane]:
        execute, queue = execute or self._database.execute, ""
        while queue := execute(self._next_queue, {"after": queue})[0][0]:
            yield from self.lanes(queue, execute)

    def reserve(self, lane: Lane, most: int, on_damage: OnDamage) -> list[Ready]:
        """The next rows of a lane, with their runs. Other workers pass over them for a while."""
        return self._with_runs(self._take_next(self._reserve, lane, most), on_damage)

    def take_commands(
        self, lane: Lane, sent_before: float, most: int, on_damage: OnDamage
    ) -> list[Ready]:
        """Marks them as sent. One that never was counts as sent at time 0."""
        taken = self._take_next(self._take_commands, lane, most, before=sent_before)
        return self._with_runs(taken, on_damage)

    def take_unsent(self, ids: Sequence[str], on_damage: OnDamage) -> list[Ready]:
        values = id_rows(ids) | {"most": len(ids), "before": 0}
        return self._with_runs(self._take(self._take_named, values), on_damage)

    def mark_unsent(self, ids: Sequence[str], problem: str | None = None) -> None:
        self._database.execute(self._unsend, id_rows(ids) | {"cause": problem})

    def set_aside(self, run_id: str, problem: str) -> None:
        """A run's work, for a lease, so that its lane goes on. `problem` is shown to operators."""
        values = {"low": f"{run_id}:", "high": f"{run_id};", "seconds": self._database.lease}
        self._database.execute(self._set_aside, values | {"cause": storable(problem)})

    def release(self, ids: Iterable[str]) -> None:
        """Work that was reserved and has not been claimed."""
        self._database.execute(self._release, id_rows(ids))

    def visible(self, ids: Sequence[str]) -> set[str]:
        return {row[0] for row in self._database.execute(self._visible, id_rows(ids))}

    def backlogs(self, execute: Execute) -> dict[tuple[str, str], Backlog]:
        """By queue and task, without paused work."""
        rows = execute(self._backlogs, {})
        return {(queue, task): Backlog(n, max(0, age)) for queue, task, n, age in rows}

    def held_back(self, execute: Execute) -> dict[str, int]:
        """How many runs wait for each paused task."""
        row = work.c
        query = select(row.task, func.count(row.run_id.distinct())).where(self._is_paused)
        return dict(map(tuple, execute(query.group_by(row.task), {})))

    def _take_next(
        self, statements: tuple[Any, Any], lane: Lane, most: int, **values: Any
    ) -> list[Any]:
        from_next_tenant, from_the_start = statements
        values |= {"queue_name": lane.queue, "task_name": lane.task, "lane_era": lane.era}
        rows = []
        if lane.has_tenants:
            last = self._last_tenants.get(lane[:2], -1)
            rows = self._take(from_next_tenant, values | {"most": most, "last": last})
        if len(rows) < most:
            rows += self._take(from_the_start, values | {"most": most - len(rows)})
        if rows:
            self._last_tenants[lane[:2]] = rows[-1][-2]
        return rows

    def _take(self, statement: Any, values: dict[str, Any]) -> list[Any]:
        return sorted(self._database.execute(statement, values), key=lambda row: row[-3:])

    def _with_runs(self, rows: list[Any], on_damage: OnDamage) -> list[Ready]:
        found = self._reads.load({row[0] for row in rows}, on_damage=on_damage)
        return [Ready(found[row[0]], *row[1:-3]) for row in rows if row[0] in found]
