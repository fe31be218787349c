"""An operator's questions about many runs."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Integer, and_, cast, exists, func, or_, select, union_all

from sagas.core.keys import key_label
from sagas.core.state import State
from sagas.store.database import Database, Execute, storable
from sagas.store.tables import labels, runs

_row = runs.c
MAX_GROUPS = 200


@dataclass(frozen=True, kw_only=True)
class Filter:
    states: tuple[State, ...] = ()
    saga: str | None = None
    step: str | None = None  # also its compensation
    key: str | None = None
    search: str | None = None  # a run's id, or the beginning of its key or of a part of that
    older_than: float | None = None  # seconds since it started
    newer_than: float | None = None
    since: datetime | None = None  # when it started
    until: datetime | None = None
    labels: tuple[tuple[str, str], ...] = ()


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
        query, started = select(*(_row[name] for name in columns)), _row.created_at
        if where.labels:
            first = labels.alias("first").c
            (name, value), started = where.labels[0], first.created_at
            query = query.where(first.run_id == _row.id, *_is_label(first, name, value))
            where = replace(where, labels=where.labels[1:])
        if before:
            last = runs.alias("last").c
            ended = select(last.created_at).where(last.id == storable(before)).scalar_subquery()
            query = query.where(started <= ended, or_(started < ended, _row.id < storable(before)))
        # An index has the runs of one state in order, so each state gives a page of its own.
        is_narrow = started is not _row.created_at or where.key is not None or where.search
        states = (
            [where.states]
            if is_narrow
            else [(each,) for each in dict.fromkeys(where.states or State)]
        )
        pages = (
            query.where(*self._conditions(replace(where, states=each), started))
            .order_by(started.desc(), _row.id.desc())
            .limit(most)
            .subquery()
            for each in states
        )
        found = execute(union_all(*map(select, pages)), {})
        newest = sorted(found, key=lambda row: (row[6], row[0]), reverse=True)[:most]
        return [
            Summary(run_id, saga, key, State(state), _names(steps), error, *map(_moment, times))
            for run_id, saga, key, state, steps, error, *times in newest
        ]

    def each(self, execute: Execute, where: Filter, page: int = 500) -> Iterator[list[Summary]]:
        before = None
        while found := self.runs(execute, where, page, before):
            yield found
            if len(found) < page:
                return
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
            .where(_row.created_at > since, *self._conditions(Filter()))
            .subquery()
        )
        query = select(spans.c.span, spans.c.state, func.count()).group_by(
            spans.c.span, spans.c.state
        )
        return [(span, State(state), count) for span, state, count in execute(query, {})]

    def _conditions(self, where: Filter, started: Any = _row.created_at) -> Iterator[Any]:
        # One parameter each: Django's cursor cannot expand a list.
        yield or_(*(_row.state == state.value for state in where.states or State))
        if where.saga is not None:
            yield _row.saga == storable(where.saga)
        if where.key is not None:
            yield _row.key == storable(where.key)
        if where.step:
            yield or_(*(_like(_row.steps, "%", f",{where.step}{end}") for end in ",."))
        if where.search:
            yield _row.id.in_(_found_by(where.search))
        for name, value in where.labels:
            yield exists().where(labels.c.run_id == _row.id, *_is_label(labels.c, name, value))
        if where.older_than is not None:
            yield started < self._now - where.older_than
        if where.newer_than is not None:
            yield started > self._now - where.newer_than
        if where.since:
            yield started >= where.since.timestamp()
        if where.until:
            yield started < where.until.timestamp()


def _is_label(label: Any, name: str, value: str) -> tuple[Any, ...]:
    return label.name == storable(name), label.value == storable(value)


def _found_by(text: str) -> Any:
    """The ids. The parts of a key may be typed one after another, as in `acme/17` or `acme, 17`."""
    run, label = runs.alias("found").c, labels.alias("part").c
    splits = (re.split(between, text.strip()) for between in (r"\s*[,/:]\s*", r"\s*,\s*", r"\s+"))
    as_parts = {json.dumps(each, ensure_ascii=False)[:-2] for each in splits if len(each) > 1}
    return union_all(
        select(run.id).where(run.id == storable(text.lower())),
        *(select(run.id).where(_begins(run.key, each)) for each in sorted({text, *as_parts})),
        select(label.run_id).where(_begins(label.value, text), _begins(label.name, key_label(""))),
    )


def _begins(column: Any, text: str) -> Any:
    """As a range, since LIKE ignores case on SQLite."""
    return and_(column >= storable(text), column < storable(text) + "\U0010ffff")


def _like(column: Any, before: str, text: str) -> Any:
    escaped = storable(text).replace("/", "//").replace("%", "/%").replace("_", "/_")
    return column.like(f"{before}{escaped}%", escape="/")


def _names(steps: str) -> list[str]:
    return list(filter(None, steps.split(",")))


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)
