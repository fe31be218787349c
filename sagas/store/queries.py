"""An operator's questions about many runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Integer, cast, func, or_, select

from sagas.core.state import State
from sagas.store.database import Database, Execute, storable
from sagas.store.tables import runs

_row = runs.c
MAX_GROUPS = 200


@dataclass(frozen=True, kw_only=True)
class Filter:
    states: tuple[State, ...] = ()
    saga: str | None = None
    step: str | None = None  # also its compensation
    key: str | None = None
    search: str | None = None  # a run's id, or the beginning of its key
    older_than: float | None = None  # seconds since it started
    newer_than: float | None = None


@dataclass(frozen=True)
class Summary:
    id: str
    saga: str
    key: str
    state: State
    steps: list[str]
    error: str
    created_at: datetime
    updated_at: datetime


@dataclass(frozen=True)
class Group:
    saga: str
    state: State
    steps: list[str]
    error: str
    count: int
    since: datetime  # the oldest last change


class Queries:
    def __init__(self, database: Database) -> None:
        self._dialect = database.dialect
        self._now = select(database.dialect.clock).scalar_subquery()

    def runs(
        self, execute: Execute, where: Filter, most: int, before: str | None = None
    ) -> list[Summary]:
        """Newest first. `before` is the id at which the last page ended."""
        columns = ("id", "saga", "key", "state", "steps", "error", "created_at", "updated_at")
        query = select(*(_row[name] for name in columns)).where(*self._conditions(where))
        if before:
            query = query.where(_row.id < storable(before))
        return [
            Summary(run_id, saga, key, State(state), _names(steps), error, *map(_moment, times))
            for run_id, saga, key, state, steps, error, *times in execute(
                query.order_by(_row.id.desc()).limit(most), {}
            )
        ]

    def each(self, execute: Execute, where: Filter, page: int = 500) -> Iterator[list[Summary]]:
        before = None
        while found := self.runs(execute, where, page, before):
            yield found
            before = found[-1].id

    def ids(self, execute: Execute, where: Filter) -> list[str]:
        """Newest first. One statement sees one moment, where pages would take in later runs."""
        query = select(_row.id).where(*self._conditions(where)).order_by(_row.id.desc())
        return [run_id for (run_id,) in execute(query, {})]

    def groups(self, execute: Execute, where: Filter) -> list[Group]:
        by = (_row.saga, _row.state, _row.steps, _row.error)
        query = (
            select(*by, func.count(), func.min(_row.updated_at))
            .where(*self._conditions(where))
            .group_by(*by)
            .order_by(func.count().desc(), *by)
            .limit(MAX_GROUPS)
        )
        return [
            Group(saga, State(state), _names(steps), error, count, _moment(since))
            for saga, state, steps, error, count, since in execute(query, {})
        ]

    def counts(self, execute: Execute) -> dict[State, int]:
        """From an index alone."""
        query = (
            select(_row.state, func.count()).where(*self._conditions(Filter())).group_by(_row.state)
        )
        found = dict(map(tuple, execute(query, {})))
        return {state: found.get(state, 0) for state in State}

    def oldest_parked(self, execute: Execute) -> float | None:
        """Seconds since a parked run last changed."""
        query = select(self._now - func.min(_row.updated_at))
        age: float | None = execute(query.where(_row.state == State.MANUAL_INTERVENTION.value), {})[
            0
        ][0]
        return age

    def now(self, execute: Execute) -> float:
        return float(execute(select(self._dialect.clock), {})[0][0])

    def started(self, execute: Execute, since: float, width: int) -> list[tuple[int, State, int]]:
        """How many runs began in each span of `width` seconds, by their state now."""
        spans = (
            select(
                cast(func.round((_row.created_at - since) / width - 0.5), Integer).label("span"),
                _row.state,
            )
            .where(
                _row.id > first_id_at(since - 60),
                _row.created_at > since,
                *self._conditions(Filter()),
            )
            .subquery()
        )
        query = select(spans.c.span, spans.c.state, func.count()).group_by(
            spans.c.span, spans.c.state
        )
        return [(span, State(state), count) for span, state, count in execute(query, {})]

    def _conditions(self, where: Filter) -> Iterator[Any]:
        # One parameter each: Django's cursor cannot expand a list.
        yield or_(*(_row.state == state.value for state in where.states or State))
        if where.saga is not None:
            yield _row.saga == storable(where.saga)
        if where.key is not None:
            yield _row.key == storable(where.key)
        if where.step:
            yield or_(*(_like(_row.steps, "%", f",{where.step}{end}") for end in ",."))
        if where.search:
            yield (_row.id == storable(where.search.lower())) | _like(_row.key, "", where.search)
        if where.older_than is not None:
            yield _row.created_at < self._now - where.older_than
        if where.newer_than is not None:
            yield _row.created_at > self._now - where.newer_than


def first_id_at(time: float) -> str:
    """Ids begin with the time on the machine that made them."""
    digits = f"{int(max(0, time) * 1000):012x}"
    return f"{digits[:8]}-{digits[8:]}"


def _like(column: Any, before: str, text: str) -> Any:
    escaped = storable(text).replace("/", "//").replace("%", "/%").replace("_", "/_")
    return column.like(f"{before}{escaped}%", escape="/")


def _names(steps: str) -> list[str]:
    return list(filter(None, steps.split(",")))


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)
