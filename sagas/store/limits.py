"""Pauses, and the limits on a task across all workers.

A limit of n is n rows, its slots. A claim takes a free one in its own statement. A slot for
`max_in_flight` is free again when its attempt has ended, and one for `rate_limit` after the period.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    Double,
    Integer,
    Select,
    Text,
    bindparam,
    delete,
    func,
    literal_column,
    select,
    true,
    union_all,
    update,
)

from sagas.core.plan import Policy
from sagas.store.database import Database, Execute, storable
from sagas.store.dialects import Dialect
from sagas.store.tables import pauses, slots

IN_FLIGHT, RATE = "in_flight", "rate"
HELD = 1e15  # the `taken_at` of a slot whose attempt is in flight, which no time passes
MAX_COUNTED = 100
LONGEST_PERIOD = 3600
_TASK = bindparam("task_name", type_=Text)
_ONE: Any = literal_column("1")


@dataclass(frozen=True)
class Pause:
    reason: str
    by: str
    at: datetime


class Room(NamedTuple):
    claims: int  # that the limits allow now, counted up to `MAX_COUNTED`
    opens_in: float  # seconds until they allow one: negative if they do, or inf if time will not do


def of(policy: Policy) -> dict[str, tuple[int, float]]:
    """The number of slots and the period, for each kind of limit that it has."""
    both = {IN_FLIGHT: (policy.max_in_flight, 0.0), RATE: policy.rate or (0, 0.0)}
    return {kind: limit for kind, limit in both.items() if limit[0]}


def counted_as(task: str, policy: Policy) -> str:
    """A renamed step keeps its first slots, which workers with the older code take too."""
    return policy.tasks[0] if policy.tasks else task


def values_for(task: str, policy: Policy) -> dict[str, Any]:
    values: dict[str, Any] = {"task_name": counted_as(task, policy)}
    for kind, (count, period) in of(policy).items():
        values |= {f"{kind}_count": count, f"{kind}_period": period}
    return values


def free_slot(dialect: Dialect, kind: str) -> CTE:
    return _free(dialect, kind).limit(_ONE).with_for_update(skip_locked=True).cte(f"free_{kind}")


def taking(dialect: Dialect, kind: str, free: CTE) -> Any:
    chosen = update(slots).where(*_of_task(kind), slots.c.number == select(free).scalar_subquery())
    if kind == RATE:
        return chosen.values(taken_at=dialect.clock)
    return chosen.values(taken_at=literal_column(str(HELD)), token=bindparam("claim", type_=Text))


def _of_task(kind: str) -> tuple[Any, ...]:
    return slots.c.task == _TASK, slots.c.kind == literal_column(f"'{kind}'")


def _within_limit(kind: str) -> tuple[Any, ...]:
    return *_of_task(kind), slots.c.number <= bindparam(f"{kind}_count", type_=Integer)


def _free_before(dialect: Dialect, kind: str) -> Any:
    return select(dialect.clock).scalar_subquery() - bindparam(f"{kind}_period", type_=Double)


def _free(dialect: Dialect, kind: str) -> Select[Any]:
    is_free = slots.c.taken_at <= _free_before(dialect, kind)
    return select(slots.c.number).where(*_within_limit(kind), is_free).order_by(slots.c.taken_at)


class Limits:
    def __init__(self, database: Database) -> None:
        self._database, dialect, slot, pause = database, database.dialect, slots.c, pauses.c
        self._room: dict[str, Any] = {}
        self._add: dict[str, Any] = {}
        for kind in (IN_FLIGHT, RATE):
            some = _free(dialect, kind).limit(literal_column(str(MAX_COUNTED))).subquery()
            oldest = select(func.min(slot.taken_at)).where(*_within_limit(kind)).scalar_subquery()
            self._room[kind] = database.hot(
                select(
                    select(func.count()).select_from(some).scalar_subquery(),
                    oldest - _free_before(dialect, kind),
                    select(func.max(slot.number)).where(*_of_task(kind)).scalar_subquery(),
                )
            )
            numbers = select(_ONE.label("n")).cte("numbers", recursive=True)
            more = numbers.c.n < bindparam(f"{kind}_count", type_=Integer)
            numbers = numbers.union_all(select(numbers.c.n + _ONE).where(more))
            new: Any = select(_TASK, literal_column(f"'{kind}'"), numbers.c.n, literal_column("0"))
            self._add[kind] = (
                dialect.insert(slots)
                .from_select(["task", "kind", "number", "taken_at"], new.where(true()))
                .on_conflict_do_nothing()
            )
        said = {name: bindparam(f"new_{name}", type_=Text) for name in ("reason", "paused_by")}
        self._pause = (
            dialect.insert(pauses)
            .values(task=_TASK, paused_at=dialect.clock, **said)
            .on_conflict_do_nothing()
            .returning(pause.task)
        )
        self._resume = delete(pauses).where(pause.task == _TASK).returning(pause.task)
        now = select(dialect.clock).scalar_subquery()
        in_use = select(slot.task).where(slot.taken_at > now - LONGEST_PERIOD).distinct()
        self._holding_back: Any = union_all(select(pause.task), in_use)
        is_full = func.min(slot.taken_at) >= HELD
        self._full = (
            select(slot.task).where(slot.kind == IN_FLIGHT).group_by(slot.task).having(is_full)
        )
        self._paused = select(pause.task, pause.reason, pause.paused_by, pause.paused_at)

    def room(self, task: str, policy: Policy, execute: Execute | None = None) -> Room:
        """For a worker, which gives no `execute`, it makes the slots of a new or raised limit."""
        values, rooms = values_for(task, policy), []
        for kind, (count, _) in of(policy).items():
            [[free, opens_in, made]] = (execute or self._database.execute)(self._room[kind], values)
            if (made or 0) < count:
                if execute is None:
                    self._database.execute(self._add[kind], values)
                free, opens_in = min(count - (made or 0), MAX_COUNTED), 0
            rooms.append((free, opens_in if free or kind == RATE else inf))
        return Room(min(each[0] for each in rooms), max(each[1] for each in rooms))

    def holding_back(self, execute: Execute | None = None) -> set[str]:
        """The tasks that are paused, or have a limit that is in use."""
        return {row[0] for row in (execute or self._database.execute)(self._holding_back, {})}

    def full(self, execute: Execute) -> set[str]:
        """The tasks that have as many attempts in flight as they may."""
        return {row[0] for row in execute(self._full, {})}

    def pause(self, task: str, reason: str, by: str) -> bool:
        values = {"task_name": task, "new_reason": storable(reason), "new_paused_by": storable(by)}
        return bool(self._database.execute(self._pause, values))

    def resume(self, task: str) -> bool:
        return bool(self._database.execute(self._resume, {"task_name": storable(task)}))

    def paused(self, execute: Execute | None = None) -> dict[str, Pause]:
        rows = (execute or self._database.execute)(self._paused, {})
        return {
            task: Pause(reason, by, datetime.fromtimestamp(at, UTC))
            for task, reason, by, at in rows
        }
