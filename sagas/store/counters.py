"""Counters for metrics, which every worker process adds to."""

from collections.abc import Mapping

from sqlalchemy import Double, Text, select, true

from sagas.store.database import Database, as_rows
from sagas.store.tables import counters

# Upper bounds in seconds, of the histogram of attempts' durations.
BUCKETS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600, float("inf"))
SECONDS = "seconds"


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

    def add(self, counts: Mapping[tuple[str, str], float]) -> None:
        # In order, so that two processes cannot deadlock.
        rows = [{"task": key[0], "name": key[1], "value": counts[key]} for key in sorted(counts)]
        self._database.heartbeat(self._add, as_rows(counters=rows))

    def read(self) -> dict[str, dict[str, float]]:
        """By task, then by an outcome, `SECONDS`, or one of `BUCKETS` as text."""
        found: dict[str, dict[str, float]] = {}
        for task, name, value in self._database.execute(select(counters), {}):
            found.setdefault(task, {})[name] = value
        return found
