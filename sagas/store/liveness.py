"""Who is alive: the workers' leases, and the sweeper's own pulse."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Double, Text, bindparam, case, delete, select

from sagas.store.database import Database, Execute
from sagas.store.tables import leases, sweeper

# Longer than an operation's patience, so that "no worker for an hour" can be told from the rows.
KEEP_OFFERS = 2 * 3600


@dataclass(frozen=True)
class Offers:
    """What a worker can take."""

    queues: Collection[str]
    tasks: Collection[str]


@dataclass
class Workers:
    now: float = 0
    leases: dict[str, float] = field(default_factory=dict)  # by claim token
    reached: dict[str, float] = field(default_factory=dict)  # newest claimed message, by queue


class Liveness:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        insert, clock = database.dialect.insert, database.dialect.clock

        lease = insert(leases).values(
            until=clock + bindparam("seconds", type_=Double),
            **{
                name: bindparam(f"new_{name}", type_=Text)
                for name in ("id", "claims", "reached", "offers")
            },
        )
        self._renew = lease.on_conflict_do_update(
            index_elements=[leases.c.id],
            set_={name: lease.excluded[name] for name in ("until", "claims", "reached", "offers")},
        )
        now = select(clock.label("now")).subquery()
        self._workers = select(
            now.c.now, leases.c.until, leases.c.claims, leases.c.reached
        ).join_from(now, leases, leases.c.until > now.c.now, isouter=True)
        self._offers = select(leases.c.until, leases.c.offers).where(leases.c.offers.is_not(None))
        self._forget = delete(leases).where(
            leases.c.until < clock - case((leases.c.offers.is_(None), 0), else_=KEEP_OFFERS)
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
        seconds: float,
        claims: Collection[str],
        reached: Mapping[str, float],
        offers: Offers | None,
    ) -> None:
        values = {
            "new_id": process,
            "seconds": seconds,
            "new_claims": json.dumps(list(claims)),
            "new_reached": json.dumps(reached),
            "new_offers": offers and json.dumps([list(offers.queues), list(offers.tasks)]),
        }
        self._execute(self._renew, values)

    def workers(self) -> Workers:
        found = Workers()
        for found.now, until, claims, reached in self._execute(self._workers, {}):
            if until is not None:
                found.leases |= dict.fromkeys(json.loads(claims), until)
                for queue, sent_at in json.loads(reached).items():
                    found.reached[queue] = max(sent_at, found.reached.get(queue, 0))
        return found

    def served(self) -> dict[tuple[str, str], float]:
        """For each queue and task, until when a worker was there to take it."""
        served: dict[tuple[str, str], float] = {}
        for until, offers in sorted(self._execute(self._offers, {})):
            queues, tasks = json.loads(offers)
            served |= {(queue, task): until for queue in queues for task in tasks}
        return served

    def pulse(self, gap: float) -> float:
        """Since when sweepers have had the database, with no break as long as `gap`."""
        return float(self._execute(self._pulse, {"gap": gap})[0][0])

    def finish_sweep(self, by: str) -> None:
        self._execute(self._forget, {})
        self._execute(self._finish, {"by": by})

    def last_sweep(self, execute: Execute | None = None) -> tuple[float, str]:
        """How long ago one finished, and who ran it."""
        rows = (execute or self._execute)(self._last, {})
        return (rows[0][0], rows[0][1]) if rows else (float("inf"), "")
