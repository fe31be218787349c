"""Who is alive: the workers' leases, and the sweeper's own pulse."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Double, Text, bindparam, case, delete, select

from sagas.store.database import Database, Execute
from sagas.store.records import Format
from sagas.store.tables import leases, sweeper

# Longer than an operation's patience, so that "no worker for an hour" can be told from the rows.
KEEP_WORKERS = 2 * 3600


@dataclass(frozen=True)
class Capabilities:
    """What a worker's main process says of the worker."""

    queues: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    services: list[tuple[str, str]] = field(default_factory=list)  # queues and tasks lately heard
    stubs: list[str] = field(default_factory=list)  # the tasks whose commands it can send
    problems: dict[str, str] = field(default_factory=dict)  # why it cannot send, by queue
    reached: dict[str, float] = field(default_factory=dict)  # see `Inbox.reached`


@dataclass
class Workers:
    """Those that are alive."""

    now: float = 0
    leases: dict[str, float] = field(default_factory=dict)  # by claim token
    working_on: set[str] = field(default_factory=set)  # queues and tasks
    capabilities: list[Capabilities] = field(default_factory=list)


_CAPABILITIES: Format[Capabilities] = Format(Capabilities)


class Leases:
    def __init__(self, database: Database) -> None:
        self._database, row = database, leases.c
        insert, clock = database.dialect.insert, database.dialect.clock
        said = ("claims", "working_on", "capabilities")
        written = (*said, "progress")
        lease = insert(leases).values(
            until=clock + bindparam("seconds", type_=Double),
            **{name: bindparam(f"new_{name}", type_=Text) for name in ("id", *written)},
        )
        self._renew = lease.on_conflict_do_update(
            index_elements=[row.id],
            set_={name: lease.excluded[name] for name in ("until", *written)},
        )
        now = select(clock.label("now")).subquery()
        self._workers = select(now.c.now, row.until, *(row[name] for name in said)).join_from(
            now, leases, row.until > now.c.now, isouter=True
        )
        self._progress = select(row.progress).where(row.progress.is_not(None))
        self._known = select(row.until, row.capabilities).where(row.capabilities.is_not(None))
        self._forget = delete(leases).where(
            row.until < clock - case((row.capabilities.is_(None), 0), else_=KEEP_WORKERS)
        )
        first = {"steady_since": clock, "seen_at": clock, "finished_at": 0, "finished_by": ""}
        broken = sweeper.c.seen_at < clock - bindparam("gap", type_=Double)
        steady_since: Any = case((broken, clock), else_=sweeper.c.steady_since)
        self._pulse = (
            insert(sweeper)
            .values(id=1, **first)
            .on_conflict_do_update(
                index_elements=[sweeper.c.id], set_={"steady_since": steady_since, "seen_at": clock}
            )
            .returning(sweeper.c.steady_since)
        )
        self._finish = sweeper.update().values(finished_at=clock, finished_by=bindparam("by"))
        self._last = select(clock - sweeper.c.finished_at, sweeper.c.finished_by)

    def renew(
        self,
        process: str,
        claims: Collection[str],
        working_on: Collection[str],
        capabilities: Capabilities | None,
        progress: Mapping[str, tuple[float, float]],
    ) -> None:
        values = {
            "new_id": process,
            "seconds": self._database.lease,
            "new_claims": json.dumps(list(claims)),
            "new_working_on": json.dumps(list(working_on)),
            "new_capabilities": capabilities and _CAPABILITIES.dump(capabilities),
            "new_progress": json.dumps(progress) if progress else None,
        }
        self._database.heartbeat(self._renew, values)

    def workers(self, execute: Execute | None = None) -> Workers:
        found, rows = Workers(), (execute or self._database.execute)(self._workers, {})
        for found.now, until, claims, working_on, capabilities in rows:
            if until is not None:
                found.leases |= dict.fromkeys(json.loads(claims), until)
                found.working_on.update(json.loads(working_on))
                found.capabilities += [_CAPABILITIES.load(capabilities)] if capabilities else []
        return found

    def progress(self, execute: Execute) -> dict[str, tuple[float, float]]:
        """Of the attempts that are running, by claim token."""
        found = (json.loads(stored) for (stored,) in execute(self._progress, {}))
        return {token: tuple(pair) for each in found for token, pair in each.items()}

    def served(self) -> dict[tuple[str, str], float]:
        """For each queue and task, until when a worker was there to take it."""
        served: dict[tuple[str, str], float] = {}
        for until, stored in sorted(map(tuple, self._database.execute(self._known, {}))):
            each = _CAPABILITIES.load(stored)
            served |= {(queue, task): until for queue in each.queues for task in each.tasks}
            served |= dict.fromkeys(each.services, until)
        return served

    def pulse(self, gap: float) -> float:
        """Since when sweepers have had the database, with no break as long as `gap`."""
        return float(self._database.execute(self._pulse, {"gap": gap})[0][0])

    def finish_sweep(self, by: str) -> None:
        self._database.execute(self._forget, {})
        self._database.execute(self._finish, {"by": by})

    def last_sweep(self, execute: Execute | None = None) -> tuple[float, str]:
        """How long ago one finished, and who ran it."""
        rows = (execute or self._database.execute)(self._last, {})
        return (rows[0][0], rows[0][1]) if rows else (float("inf"), "")
