"""A saga's runs, found by what they are and read a page at a time."""

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, time
from typing import Any

from sagas.api.run import Run
from sagas.core.errors import InvalidInput
from sagas.core.state import State
from sagas.definition.blueprint import Blueprint
from sagas.definition.durations import seconds
from sagas.definition.names import suggestion
from sagas.runtime.engine import Engine
from sagas.runtime.framework import framework_of
from sagas.store.queries import Filter, Summary

PAGE = 100


class ListedRun(Run):
    """A `Run`, with what was so when it was listed."""

    def __init__(self, engine: Engine, summary: Summary) -> None:
        super().__init__(engine, summary.id)
        self.saga, self.key, self.state = summary.saga, summary.key, summary.state
        self.created_at, self.updated_at = summary.created_at, summary.updated_at


class Listing:
    """An iterator, newest first, for `for` and `async for`."""

    def __init__(self, engine: Engine, where: Filter) -> None:
        self._engine, self._where = engine, where
        self._page: list[ListedRun] = []  # what is left of it, oldest first
        self._before: str | None = None
        self._has_more = True

    def __iter__(self) -> "Listing":
        return self

    def __aiter__(self) -> "Listing":
        return self

    def __next__(self) -> ListedRun:
        if not self._page and self._has_more:
            self._read()
        if not self._page:
            raise StopIteration
        return self._page.pop()

    async def __anext__(self) -> ListedRun:
        if not self._page and self._has_more:
            await framework_of(self._engine).in_thread(self._read)
        if not self._page:
            raise StopAsyncIteration
        return self._page.pop()

    def _read(self) -> None:
        engine = self._engine
        execute = framework_of(engine).unit(engine).search
        found = engine.store.queries.runs(execute, self._where, PAGE, self._before)
        self._page = [ListedRun(engine, each) for each in reversed(found)]
        self._before, self._has_more = found[-1].id if found else None, len(found) == PAGE


def filter_for(saga: Blueprint, given: Mapping[str, Any]) -> Filter:
    """From the arguments of `runs`. None is refused, or a missing id would match every run."""
    readers: dict[str, Any] = {
        "key": saga.input.key_text,
        **dict.fromkeys(("search", "step"), _text),
        **dict.fromkeys(("since", "until"), moment),
        **{name: lambda value: seconds("an age", value, error=InvalidInput) for name in _AGES},
    }
    chosen = {name: read(given[name]) for name, read in readers.items() if name in given}
    labels = {name: value for name, value in given.items() if name not in (*readers, "state")}
    return Filter(
        saga=saga.name,
        states=states(given["state"]) if "state" in given else (),
        labels=saga.labels.wanted(labels),
        **chosen,
    )


def states(given: object) -> tuple[State, ...]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in listed or [""]:
        if each not in list(State):
            raise InvalidInput(f"{str(each)[:40]!r} is not a state. {suggestion(str(each), State)}")
    return tuple(dict.fromkeys(State(str(each)) for each in listed))


def moment(given: object) -> datetime:
    """A date means 00:00 UTC."""
    if not isinstance(given, date):
        raise InvalidInput(f"a time must be a datetime or a date, not {type(given).__name__}")
    if not isinstance(given, datetime):
        return datetime.combine(given, time(), UTC)
    if given.utcoffset() is None:
        raise InvalidInput("a time must have a time zone, such as UTC")
    return given


def _text(given: object) -> str:
    if not (isinstance(given, str) and given.strip()):
        raise InvalidInput("search and step take text that is not empty")
    return given


_AGES = ("older_than", "newer_than")
