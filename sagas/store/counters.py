"""Counters for metrics, which every worker process adds to."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Double, Integer, Text, case, cast, func, select, true

from sagas.store.database import Database, Execute, as_rows
from sagas.store.tables import counters, recent_counters

# Upper bounds in seconds, of the histogram of attempts' durations.
BUCKETS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600, float("inf"))
SECONDS = "seconds"
RECENT_MINUTES = 15
# By task, then by an outcome, `SECONDS`, or one of `BUCKETS` as text.
Counts = dict[str, dict[str, float]]


class Counters:
    def __init__(self, database: Database) -> None:
        self._database = database
        new = database.dialect.rows("counters", task=Text, name=Text, value=Double).c
        insert = database.dialect.insert(counters).from_select(
            new.keys(), select(*new).where(true())
        )
        self._add = insert.on_conflict_do_update(
            index_elements=counters.primary_key.columns,
            set_={"value": counters.c.value + insert.excluded.value},
        )
        recent, now = recent_counters.c, select(database.dialect.clock).scalar_subquery()
        minute = cast(func.round(now / 60 - 0.5), Integer)
        insert = database.dialect.insert(recent_counters).from_select(
            [*new.keys(), "slot", "minute"],
            select(*new, minute % RECENT_MINUTES, minute).where(true()),
        )
        kept = case((recent.minute == insert.excluded.minute, recent.value), else_=0)
        self._add_recent = insert.on_conflict_do_update(
            index_elements=recent_counters.primary_key.columns,
            set_={"value": kept + insert.excluded.value, "minute": insert.excluded.minute},
        )
        self._recent = (
            select(recent.task, recent.name, func.sum(recent.value))
            .where(recent.minute > minute - RECENT_MINUTES)
            .group_by(recent.task, recent.name)
        )

    def add(self, counts: Mapping[tuple[str, str], float]) -> None:
        # In order, so that two processes cannot deadlock.
        rows = [{"task": key[0], "name": key[1], "value": counts[key]} for key in sorted(counts)]
        for statement in (self._add_recent, self._add):
            self._database.heartbeat(statement, as_rows(counters=rows))

    def read(self) -> Counts:
        return _by_task(self._database.execute(select(counters), {}))

    def recent(self, execute: Execute) -> Counts:
        """Of the last `RECENT_MINUTES`, the last of which is still running."""
        return _by_task(execute(self._recent, {}))


def _by_task(rows: Iterable[Any]) -> Counts:
    found: Counts = {}
    for task, name, value in rows:
        found.setdefault(task, {})[name] = value
    return found
