"""Reading runs. A small run is one row. One that has outgrown it has a row for each operation."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, TypeVar

from sqlalchemy import (
    Boolean,
    Double,
    Integer,
    Text,
    bindparam,
    case,
    cast,
    exists,
    false,
    func,
    literal,
    literal_column,
    null,
    select,
    true,
    union_all,
    update,
)

from sagas.core.events import Entry
from sagas.core.items import LazyItems, NotLoaded, whole
from sagas.core.plan import COMPENSATE, Plan, action_of
from sagas.core.run import RunState, is_item_name
from sagas.core.state import Operation, Record, State
from sagas.store import records
from sagas.store.bookmarks import SINCE, Bookmark
from sagas.store.database import Database, Execute, as_rows, id_rows
from sagas.store.failures import UNAVAILABLE
from sagas.store.tables import PRUNED, history, operations, plans, runs

T = TypeVar("T")
OnDamage = Callable[[str, Exception], None]  # takes the run's id

LONG = 32 * 1024
KEPT_LONG = 16
MAX_READ_AHEAD = 128  # items
_ELIDED = "#"  # and the size, in place of a long value; no JSON begins so


class Inline(Record):
    """What a small run's row holds, so that a commit need only encode what it changes."""

    lines: dict[str, str]  # by operation
    history_size: int
    history: str | None = None  # if it was asked for


class Snapshot(Record):
    """A run as it was at `now` on the database's clock, read just after `read_at` on ours."""

    run: RunState
    version: int
    key: str
    input: str
    updated_at: float
    now: float
    read_at: float
    inline: Inline | None


@dataclass(frozen=True)
class Existing:
    id: str
    stored: str
    generated: list[str]
    generation: int
    has_failed: bool


class Reads:
    def __init__(self, database: Database, deployed: Callable[[Plan], Plan]) -> None:
        """`deployed` gives a stored plan the policies of the code that is running."""
        self._database, self.deployed = database, deployed
        self._plans: dict[str, Plan] = {}
        self._long: dict[tuple[str, str, str], str] = {}
        dialect, run, row = database.dialect, runs.c, operations.c
        ids = select(dialect.rows("ids", id=Text))

        def short(text: Any) -> Any:
            size = dialect.size(text)
            return case((size > LONG, literal(_ELIDED) + cast(size, Text)), else_=text)

        columns: list[Any] = [
            *(run.id, run.operations, run.progress, short(run.input), run.plan_id, run.state),
            *(run.version, run.key, run.due_at, run.created_at, run.updated_at),
            func.coalesce(dialect.size(run.history), literal_column("0")),
            dialect.clock.label("now"),
        ]
        itself = select(*columns).where(dialect.among(run.id, ids))
        self._load = database.hot(itself)
        self._load_with_history = database.hot(itself.add_columns(func.coalesce(run.history, "")))
        parts = select(row.run_id, row.name, row.body, short(row.result))
        parts = parts.add_columns(*(null() for _ in columns[4:]))
        parts = parts.where(dialect.among(row.run_id, ids))
        # One statement sees one moment, and a union does not repeat the input for each operation.
        self._load_large: Any = union_all(
            itself, parts.where(row.item == false()), parts.where(row.live_item == true())
        )
        database.hot(self._load_large)
        of_run = row.run_id == bindparam("run", type_=Text)
        self._all_items = select(row.name, row.body, row.result).where(of_run, row.item == true())
        # With IN or a join, the planner may read all of the run's items to find a few.
        wanted = dialect.rows("ids", id=Text).c.id
        item = self._all_items.where(row.name == wanted)
        found = (item.with_only_columns(each).scalar_subquery() for each in (row.body, row.result))
        self._items = database.hot(select(wanted, *found).select_from(wanted.table))
        self._long_input = select(run.input).where(run.id == bindparam("run", type_=Text))
        self._long_result = select(row.result).where(
            of_run, row.item == bindparam("is_item", type_=Boolean), row.name == bindparam("named")
        )
        newer = runs.alias("newer").c
        self._find = select(
            run.key, run.id, run.input, run.generated, run.generation, run.state
        ).where(
            run.saga == bindparam("saga_name"),
            run.key.in_(select(dialect.rows("keys", key=Text))),
            ~exists().where(
                newer.key == run.key, newer.saga == run.saga, newer.generation > run.generation
            ),
        )
        self._state = database.hot(select(run.state).where(run.id == bindparam("run_id")))
        self._between = select(run.id).where(
            run.id > bindparam("low", type_=Text), run.id < bindparam("high", type_=Text)
        )
        self._plan = select(plans.c.body).where(plans.c.id == bindparam("plan"))
        self._history: Any = union_all(
            select(null(), null(), run.history).where(run.id == bindparam("run", type_=Text)),
            select(history.c.version, history.c.at, history.c.entries).where(
                history.c.run_id == bindparam("run", type_=Text)
            ),
        )
        now = select(dialect.clock).scalar_subquery()
        times = select(run.due_at).where(run.due_at.between(SINCE, now)).order_by(run.due_at)
        self._first_due = Bookmark(database, "sagas_runs_due", times.limit(1), now)
        due = (
            times.with_only_columns(run.id)
            .limit(bindparam("most", type_=Integer))
            .with_for_update(skip_locked=True)
            .cte("due")
        )
        self._take_due = (
            update(runs)
            .where(dialect.among(run.id, select(due)))
            .values(due_at=dialect.clock + bindparam("seconds", type_=Double))
            .returning(run.id)
        )

    def load(
        self,
        ids: Iterable[str],
        execute: Execute | None = None,
        on_damage: OnDamage | None = None,
        with_history: bool = False,
    ) -> dict[str, Snapshot]:
        """With `on_damage`, a run that cannot be read is left out, and holds up no other."""
        if not (ids := list(ids)):
            return {}
        execute, read_at = execute or self._database.execute, self._database.timer()
        statement = self._load_with_history if with_history else self._load
        by_run = {row[0]: [row] for row in execute(statement, id_rows(ids))}
        if large := [run_id for run_id, [row] in by_run.items() if row[1] is None]:
            read_at = self._database.timer()
            by_run |= {run_id: [] for run_id in large}
            for row in execute(self._load_large, id_rows(large)):
                by_run[row[0]].insert(0 if row[4] else len(by_run[row[0]]), row)
        found = {}
        for run_id, own in by_run.items():
            try:
                found[run_id] = self._snapshot(own, read_at, execute)
            except UNAVAILABLE:
                raise
            except Exception as error:
                if on_damage is None:
                    raise
                on_damage(run_id, error)
        return found

    def with_items(self, run: RunState, use: Callable[[], T], execute: Execute | None = None) -> T:
        """Calls `use` again, each time that it asks for items of the run."""
        ahead = 0
        while True:
            try:
                return use()
            except NotLoaded as missing:
                self._load_items(run, missing.name, ahead, execute or self._database.execute)
                ahead = min(2 * ahead + 1, MAX_READ_AHEAD)  # unwinding asks for item after item

    def whole(self, run: RunState, execute: Execute | None = None) -> dict[str, Operation]:
        """All of its operations."""
        return self.with_items(run, lambda: whole(run.operations), execute)

    def take_due(self, most: int, seconds: float) -> list[str]:
        """Runs whose time has come. Other sweepers pass over them for `seconds`."""
        if (since := self._first_due.first({})) is None:
            return []
        values = {"since": since, "most": most, "seconds": seconds}
        return [row[0] for row in self._database.execute(self._take_due, values)]

    def find(self, saga: str, keys: Sequence[str], execute: Execute) -> dict[str, Existing]:
        """The newest run with each key."""
        values = {"saga_name": saga, **as_rows(keys=[{"key": key} for key in keys])}
        return {
            key: Existing(
                run_id,
                stored,
                json.loads(generated),
                generation,
                state.removeprefix(PRUNED) == State.FAILED,
            )
            for key, run_id, stored, generated, generation, state in execute(self._find, values)
        }

    def beginning_with(self, prefix: str, execute: Execute) -> list[str]:
        rows = execute(self._between, {"low": prefix, "high": prefix + "g"})
        return [row[0] for row in rows]

    def state(self, run_id: str, execute: Execute) -> State | None:
        rows = execute(self._state, {"run_id": run_id})
        return State(rows[0][0].removeprefix(PRUNED)) if rows else None

    def is_pruned(self, run_id: str, execute: Execute) -> bool:
        return all(row[0].startswith(PRUNED) for row in execute(self._state, {"run_id": run_id}))

    def history(self, of: Snapshot, execute: Callable[[], Execute]) -> list[tuple[float, Entry]]:
        """Needs no connection for a small run that was loaded with its history."""
        commits: list[Any] = []
        if of.inline and of.inline.history is not None:
            rows: Sequence[Any] = [(None, None, of.inline.history)]
        else:
            rows = execute()(self._history, {"run": of.run.id})
        for row in rows:
            lines = (row[2] or "").splitlines()
            commits += [row] if row[0] else [line.split(" ", 2) for line in lines]
        return [
            (float(at), entry)
            for made, at, entries in sorted(commits, key=lambda each: int(each[0]))
            if int(made) <= of.version
            for entry in records.ENTRIES.load(entries)
        ]

    def _snapshot(self, rows: list[Any], read_at: float, execute: Execute) -> Snapshot:
        run_id, lines, progress, stored, plan_id, state, version, key, due_at = rows[0][:9]
        created_at, updated_at, history_size, now = rows[0][9:13]
        if plan_id not in self._plans:
            self._plans[plan_id] = records.PLAN.load(execute(self._plan, {"plan": plan_id})[0][0])
        plan, progress = self.deployed(self._plans[plan_id]), records.PROGRESS.load(progress)
        if progress.joined:
            plan = plan.joined_by(progress.joined).under(plan)
        state, due_at = State(state.removeprefix(PRUNED)), inf if due_at is None else due_at
        run, inline = RunState(run_id, plan, created_at, state, progress, due_at=due_at), None
        if lines is not None:
            # The record of an erasure is kept apart, however small the run.
            inline = Inline({}, history_size, *(() if progress.pruned else rows[0][13:]))
            for line in lines.splitlines():
                body, _, result = line.partition("\t")
                operation = _operation(body, result or None)
                run.operations[operation.name], inline.lines[operation.name] = operation, line
        elif plan.has_items:
            run.operations = LazyItems({})
        for _, name, body, result, *_ in rows[1:]:
            run.operations[name] = _operation(
                body, result and self._whole(run, name, result, execute)
            )
        stored = self._whole(run, "", stored, execute)
        return Snapshot(run, version, key, stored, updated_at, now, read_at, inline)

    def _load_items(self, run: RunState, name: str | None, ahead: int, execute: Execute) -> None:
        items = run.operations
        assert isinstance(items, LazyItems)
        if name is None:
            rows, items.has_all = execute(self._all_items, {"run": run.id}), True
        else:
            actions = _with_earlier_items(action_of(name), ahead)
            names = {name, *actions, *(each + COMPENSATE for each in actions)}
            rows = execute(self._items, {"run": run.id, **id_rows(names)})
        items.loaded |= {name: body and _operation(body, result) for name, body, result in rows}

    def _whole(self, run: RunState, name: str, text: str, execute: Execute) -> str:
        """A result or, without a name, the input. Neither changes, so a long one is read once."""
        if not text.startswith(_ELIDED):
            return text
        key = run.id, name, text
        if (found := self._long.get(key)) is None:
            values = {"run": run.id, "named": name, "is_item": is_item_name(name)}
            [[found]] = execute(self._long_result if name else self._long_input, values)
            self._long = dict([*self._long.items()][1 - KEPT_LONG :]) | {key: found}
        return found


def _with_earlier_items(action: str, most: int) -> list[str]:
    step, _, index = action.removesuffix("]").rpartition("[")
    earlier = range(max(0, int(index) - most), int(index)) if step and index.isdigit() else ()
    return [action, *(f"{step}[{each}]" for each in earlier)]


def _operation(body: str, result: str | None) -> Operation:
    operation = records.OPERATION.load(body)
    operation.result = result
    return operation
