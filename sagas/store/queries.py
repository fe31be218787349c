"""An operator's questions about many runs."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Integer, Select, Text, and_, cast, exists, func, or_, select, union_all

from sagas.core.keys import key_label
from sagas.core.state import State
from sagas.store.database import Database, Execute, id_rows, storable
from sagas.store.tables import labels, runs, work

_row, _found, _part = runs.c, runs.alias("found"), labels.alias("part")
MAX_GROUPS = 200
MAX_COUNTED = 10_000  # finished runs of one state, which takes about a millisecond
MAX_SORTED = 5000  # matches of a search
_FINISHED = (State.COMPLETED, State.FAILED)
_SHOWN = ("id", "saga", "key", "state", "steps", "error", "created_at", "updated_at")


class Cause(NamedTuple):
    """What the runs of a `Group` have in common, beside their saga and state."""

    steps: tuple[str, ...]
    error: str

    def __str__(self) -> str:
        """As JSON, since a form would change the line breaks of an error."""
        return json.dumps([*self.steps, self.error], ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True, kw_only=True)
class Filter:
    states: tuple[State, ...] = ()
    saga: str | None = None
    step: str | None = None  # also its compensation
    key: str | None = None  # as it is stored
    typed_key: str | None = None  # that, or all the parts of a composite key
    search: str | None = None  # a run's id, or the beginning of its key or of a part of that
    older_than: float | None = None  # seconds since it started
    newer_than: float | None = None
    since: datetime | None = None  # when it started
    until: datetime | None = None
    labels: tuple[tuple[str, str], ...] = ()
    cause: Cause | None = None
    waiting_for: str | None = None  # a task that is ready, and has not been claimed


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
    cause: str  # as a filter, with `saga` and `state`, it gives exactly these runs


class Queries:
    def __init__(self, database: Database) -> None:
        self._database, self._dialect = database, database.dialect
        self._now = select(database.dialect.clock).scalar_subquery()

    def runs(
        self, execute: Execute, where: Filter, most: int, before: str | None = None
    ) -> list[Summary]:
        """Newest first. `before` is the id at which the last page ended."""
        found = execute(self._newest(execute, _SHOWN, where, most, before), {})
        return list(map(_summary, sorted(found, key=lambda row: (row[6], row[0]))[::-1][:most]))

    def count(self, execute: Execute, where: Filter, most: int) -> int:
        """It stops at `most`, so its cost does not grow with the table."""
        return min(most, _count(execute, self._newest(execute, ["state"], where, most)))

    def named(self, execute: Execute, ids: Sequence[str]) -> dict[str, tuple[str, str]]:
        """The saga and the key of each, by its id."""
        wanted = select(self._dialect.rows("ids", id=Text))
        query = select(_row.id, _row.saga, _row.key).where(self._dialect.among(_row.id, wanted))
        rows = execute(query, id_rows(map(storable, ids))) if ids else ()
        return {run_id: (saga, key) for run_id, saga, key in rows}

    def _newest(
        self,
        execute: Execute,
        columns: Sequence[str],
        where: Filter,
        most: int,
        before: str | None = None,
    ) -> Any:
        """Rows in no order, among which are the newest `most`."""
        query, started = select(*(_row[name] for name in columns)), _row.created_at
        # Many matches are met sooner by going through the newest runs than by sorting them all.
        if where.search and _count(execute, _found_by(where.search, MAX_SORTED)) >= MAX_SORTED:
            query, where = query.where(_is_found_by(where.search)), replace(where, search=None)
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
        narrowing = (where.key, where.typed_key, where.search, where.waiting_for)
        is_narrow = started is not _row.created_at or any(narrowing)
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
        return union_all(*map(select, pages))

    def each(self, execute: Execute, where: Filter, page: int = 500) -> Iterator[list[Summary]]:
        before = None
        while found := self.runs(execute, where, page, before):
            yield found
            if len(found) < page:
                return
            before = found[-1].id

    def ids(self, execute: Execute, where: Filter, most: int | None = None) -> list[str]:
        """Newest first. One statement sees one moment, where pages would take in later runs."""
        query = self.matching(where).order_by(_row.id.desc())
        return [run_id for (run_id,) in execute(query.limit(most), {})]

    def matching(self, where: Filter) -> Select[Any]:
        """The query for the ids, for one who has a list of their own to narrow."""
        return select(_row.id).where(*self._conditions(where))

    def groups(self, execute: Execute, where: Filter, most: int) -> tuple[list[Group], int]:
        """The largest, and the number of runs in all of them and the rest."""
        by = (_row.saga, _row.state, _row.steps, _row.error)
        query = (
            select(*by, func.count(), func.min(_row.updated_at), func.sum(func.count()).over())
            .where(*self._conditions(where))
            .group_by(*by)
            .order_by(func.count().desc(), *by)
            .limit(most)
        )
        rows = execute(query, {})
        return [_group(*row[:-1]) for row in rows], int(rows[0][-1]) if rows else 0

    def counts(self, execute: Execute) -> tuple[dict[State, int], list[State]]:
        """The runs in each state, and the states whose number is an estimate.

        Finished runs pile up without end. An exact total of them would take a scan here, or a
        write to a shared row in every run's last commit.
        """

        def counted(state: State, most: int | None) -> Any:
            rows = select(_row.state).where(_row.state == state.value)
            rows = rows.order_by(_row.created_at).limit(most) if most else rows  # by the index
            return select(func.count()).select_from(rows.subquery()).scalar_subquery()

        query = select(*(counted(each, MAX_COUNTED * (each in _FINISHED)) for each in State))
        counts, estimated = dict(zip(State, execute(query, {})[0], strict=True)), []
        for state in (each for each in _FINISHED if counts[each] == MAX_COUNTED):
            rows = f"SELECT 1 FROM {runs.name} WHERE state = '{state.value}'"
            # Our own connections find the table by its bare name, and the caller's may not.
            if (guess := self._dialect.estimate(self._database.execute, rows)) is None:
                counts[state] = execute(select(counted(state, None)), {})[0][0]
            else:
                counts[state] = max(guess, MAX_COUNTED)
                estimated.append(state)
        return counts, estimated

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
        if where.typed_key is not None:
            yield or_(*(_row.key == storable(each) for each in keys_typed_as(where.typed_key)))
        if where.step:  # not LIKE, which ignores case on SQLite
            names = (storable(f",{where.step}{end}") for end in ",.")
            yield or_(*(self._dialect.position(_row.steps, each) > 0 for each in names))
        if where.cause:
            yield _row.steps == storable(f",{','.join(where.cause.steps)},")
            yield _row.error == storable(where.cause.error)
        if where.waiting_for:
            yield _row.id.in_(
                select(work.c.run_id).where(work.c.task == storable(where.waiting_for))
            )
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


def _count(execute: Execute, rows: Any) -> int:
    return int(execute(select(func.count()).select_from(rows.subquery()), {})[0][0])


def keys_typed_as(text: str) -> list[str]:
    return sorted({text, *_composite_keys(text)})


def _beginnings(text: str) -> list[str]:
    return sorted({text, *(each.removesuffix('"]') for each in _composite_keys(text))})


def _composite_keys(text: str) -> set[str]:
    """The parts of a key may be typed one after another, as in `acme/17` or `acme, 17`."""
    splits = (
        [part.strip() for part in re.split(between, text.strip(), maxsplit=most)]
        for between in (r"[,/:]", ",", r"\s+")
        for most in (0, 1)  # the second part may hold a separator, as in `acme/INV/7`
    )
    return {json.dumps(each, ensure_ascii=False) for each in splits if len(each) > 1}


def _found_by(text: str, most: int | None = None) -> Any:
    """The ids, from indexes. `most` bounds what is read of each."""
    run, label = _found.c, _part.c
    ways = [
        (run.id, select(run.id).where(run.id == storable(text.lower()))),
        *((run.key, select(run.id).where(_begins(run.key, each))) for each in _beginnings(text)),
        (label.value, select(label.run_id).where(*_part_begins(text))),
    ]
    if most is None:
        return union_all(*(query for _, query in ways))
    bounded = (query.with_only_columns(by).order_by(by).limit(most) for by, query in ways)
    return union_all(*(select(each.subquery()) for each in bounded))


def _is_found_by(text: str) -> Any:
    """The same runs as `_found_by`, as a condition on one row."""
    # Not EXISTS, for which the planner may first read every label that matches.
    part = select(_part.c.run_id).where(_part.c.run_id == _row.id, *_part_begins(text))
    return or_(
        _row.id == storable(text.lower()),
        *(_begins(_row.key, each) for each in _beginnings(text)),
        part.limit(1).scalar_subquery().is_not(None),
    )


def _part_begins(text: str) -> tuple[Any, ...]:
    return _begins(_part.c.value, text), _begins(_part.c.name, key_label(""))


def _begins(column: Any, text: str) -> Any:
    """As a range, since LIKE ignores case on SQLite."""
    return and_(column >= storable(text), column < storable(text) + "\U0010ffff")


def _summary(row: Sequence[Any]) -> Summary:
    run_id, saga, key, state, steps, error, *times = row
    return Summary(run_id, saga, key, State(state), _names(steps), error, *map(_moment, times))


def _group(saga: str, state: str, steps: str, error: str, count: int, since: float) -> Group:
    cause = Cause(tuple(_names(steps)), error)
    return Group(saga, State(state), list(cause.steps), error, count, _moment(since), str(cause))


def _names(steps: str) -> list[str]:
    return list(filter(None, steps.split(",")))


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)
