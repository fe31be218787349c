"""Pauses, and the limits on a task across all workers."""

from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from typing import Any

from sqlalchemy import Boolean, Double, Integer, Text, bindparam, delete, func, select, update

from sagas.core.events import Admission
from sagas.store.database import Database, Execute, storable
from sagas.store.tables import gates, slots

_LIMITS = {"max_in_flight": Integer, "per_period": Integer, "period": Double}


@dataclass(frozen=True)
class Pause:
    reason: str
    by: str
    at: datetime


class Gates:
    def __init__(self, database: Database) -> None:
        self._execute, insert = database.execute, database.dialect.insert
        gate, slot, task = gates.c, slots.c, bindparam("task_name", type_=Text)
        now = select(database.dialect.clock).scalar_subquery()
        limits: dict[str, Any] = {
            name: bindparam(f"new_{name}", type_=kind) for name, kind in _LIMITS.items()
        }
        # The row stays locked until the claim commits, so claims are counted one at a time.
        self._lock = (
            insert(gates)
            .values(task=task, **limits)
            .on_conflict_do_update(index_elements=[gate.task], set_=limits)
        )
        own = slot.task == task
        recent = slot.claimed_at > now + bindparam("ahead", type_=Double) - gate.period
        self._state = select(
            gate.paused,
            *(gate[name] for name in _LIMITS),
            select(func.count()).where(own, slot.running).scalar_subquery(),
            select(func.count()).where(own, recent).scalar_subquery(),
            select(func.min(slot.claimed_at)).where(own, recent).scalar_subquery() - now,
        ).where(gate.task == task)
        self._occupy = insert(slots).values(
            token=bindparam("claim", type_=Text),
            task=task,
            claimed_at=now,
            running=bindparam("counted", type_=Boolean),
        )
        self._forget = delete(slots).where(
            own, ~slot.running, slot.claimed_at < now - limits["period"]
        )
        self._vacate = update(slots).where(slot.token == bindparam("claim")).values(running=False)
        pause = {
            "paused": bindparam("reason", type_=Text),
            "paused_by": bindparam("by", type_=Text),
            "paused_at": now,
        }
        self._pause = (
            insert(gates)
            .values(task=task, **pause, **dict.fromkeys(_LIMITS, 0))
            .on_conflict_do_update(
                index_elements=[gate.task], set_=pause, where=gate.paused.is_(None)
            )
            .returning(gate.task)
        )
        is_paused = gate.paused.is_not(None)
        self._resume = (
            update(gates)
            .where(gate.task == task, is_paused)
            .values(paused=None)
            .returning(gate.task)
        )
        self._paused = select(gate.task, gate.paused, gate.paused_by, gate.paused_at).where(
            is_paused
        )

    def closed_for(self, claim: Admission, execute: Execute) -> float:
        """Locks the gate, and says in how many seconds it opens: infinite if time will not do."""
        execute(self._lock, _values(claim))
        [[paused, most, per_period, period, running, recent, oldest]] = execute(
            self._state, {"task_name": claim.task, "ahead": 0}
        )
        if paused is not None or (most and running >= most):
            return inf
        return max(0.001, oldest + period) if per_period and recent >= per_period else 0

    def occupy(self, claim: Admission, execute: Execute) -> None:
        values = {"task_name": claim.task}
        execute(self._forget, {**values, "new_period": _values(claim)["new_period"]})
        counted = claim.policy.max_in_flight > 0
        execute(self._occupy, {**values, "claim": claim.token, "counted": counted})

    def vacate(self, token: str) -> None:
        self._execute(self._vacate, {"claim": token})

    def room(self, task: str, ahead: float) -> float:
        """How many claims the gate would let in, so many seconds from now."""
        for paused, most, per_period, _, running, recent, _ in self._execute(
            self._state, {"task_name": task, "ahead": ahead}
        ):
            free = (most - running if most else inf, per_period - recent if per_period else inf)
            return 0 if paused is not None else max(0, min(free))
        return inf

    def pause(self, task: str, reason: str, by: str) -> bool:
        return bool(
            self._execute(
                self._pause, {"task_name": task, "reason": storable(reason), "by": storable(by)}
            )
        )

    def resume(self, task: str) -> bool:
        return bool(self._execute(self._resume, {"task_name": task}))

    def paused(self, execute: Execute | None = None) -> dict[str, Pause]:
        rows = (execute or self._execute)(self._paused, {})
        return {
            task: Pause(reason, by, datetime.fromtimestamp(at, UTC))
            for task, reason, by, at in rows
        }


def _values(claim: Admission) -> dict[str, Any]:
    per_period, period = claim.policy.rate or (0, 0)
    return {
        "task_name": claim.task,
        "new_max_in_flight": claim.policy.max_in_flight,
        "new_per_period": per_period,
        "new_period": period,
    }
