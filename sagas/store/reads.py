"""Reading runs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from sqlalchemy import (
    Boolean,
    Double,
    Integer,
    Text,
    bindparam,
    case,
    cast,
    false,
    literal,
    null,
    select,
    true,
    union_all,
    update,
)

from sagas.core.events import Entry
from sagas.core.plan import Plan
from sagas.core.shelf import Shelved
from sagas.core.state import Operation, RunState, State
from sagas.store import records
from sagas.store.database import Database, Execute, as_rows, id_rows
from sagas.store.tables import PRUNED, history, operations, plans, runs

LONG = 32 * 1024
KEPT_LONG = 16
_ELIDED = "#"  # and the size, in place of a long value; no JSON begins so


@dataclass(slots=True)
class Snapshot:
    """A run as it was at `now` on the database's clock, read just after `read_at` on ours."""

    run: RunState
    version: int
    key: str
    input: str
    updated_at: float
    now: float
    read_at: float

    def followed_by(self, run: RunState, at: float, read_at: float) -> "Snapshot":
        return Snapshot(run, self.version + 1, self.key, self.input, at, at, read_at)

    def clock(self) -> float:
        """The database's time by now, erring late."""
        return self.now + monotonic() - self.read_at


@dataclass(frozen=True)
class Existing:
    id: str
    stored: str
    generated: list[str]


class Reads:
    def __init__(self, database: Database, deployed: Callable[[Plan], Plan]) -> None:
        """`deployed` gives a stored plan the policies of the code that is running."""
        self._execute, self._deployed = database.execute, deployed
        self._plans: dict[str, Plan] = {}
        self._long: dict[tuple[str, str, str], str] = {}
        dialect = database.dialect

        ids = select(dialect.rows("ids", id=Text))
        own = (runs.c.plan_id, runs.c.state, runs.c.version, runs.c.key, runs.c.due_at)
        own_times = (runs.c.created_at, runs.c.updated_at, dialect.clock.label("now"))

        def short(text: Any) -> Any:
            size = dialect.size(text)
            return case((size > LONG, literal(_ELIDED) + cast(size, Text)), else_=text)

        itself = select(runs.c.id, null().label("name"), runs.c.progress, short(runs.c.input))
        row = operations.c
        parts = select(row.run_id, row.name, row.body, short(row.result))
        padded = parts.add_columns(*(null() for _ in (*own, *own_times))).where(
            dialect.among(row.run_id, ids)
        )
        # One statement sees one moment, and a union does not repeat the input for each operation.
        self._load: Any = union_all(
            itself.add_columns(*own, *own_times).where(dialect.among(runs.c.id, ids)),
            padded.where(row.item == false()),
            padded.where(row.live_item == true()),
        )
        database.hot(self._load)
        of_run = row.run_id == bindparam("run", type_=Text)
        self._all_items = select(row.name, row.body, row.result).where(of_run, row.item == true())
        self._items = self._all_items.where(row.name.in_(ids))
        self._long_input = select(runs.c.input).where(runs.c.id == bindparam("run", type_=Text))
        self._long_result = select(row.result).where(
            of_run, row.item == bindparam("is_item", type_=Boolean), row.name == bindparam("named")
        )
        self._find = select(runs.c.key, runs.c.id, runs.c.input, runs.c.generated).where(
            runs.c.saga == bindparam("saga_name"),
            runs.c.key.in_(select(dialect.rows("keys", key=Text))),
        )
        self._state = database.hot(select(runs.c.state).where(runs.c.id == bindparam("run_id")))
        self._between = select(runs.c.id).where(
            runs.c.id > bindparam("low", type_=Text), runs.c.id < bindparam("high", type_=Text)
        )
        due = (
            select(runs.c.id)
            .where(runs.c.due_at <= select(dialect.clock).scalar_subquery())
            .order_by(runs.c.due_at)
            .limit(bindparam("most", type_=Integer))
            .with_for_update(skip_locked=True)
            .cte("due")
        )
        self._take_due = (
            update(runs)
            .where(runs.c.id.in_(select(due)))
            .values(due_at=dialect.clock + bindparam("seconds", type_=Double))
            .returning(runs.c.id)
        )

    def load(self, ids: Sequence[str], execute: Execute | None = None) -> list[Snapshot]:
        if not ids:
            return []
        execute, read_at = execute or self._execute, monotonic()
        rows = execute(self._load, id_rows(ids))
        snapshots = {row[0]: self._snapshot(row, read_at, execute) for row in rows if not row[1]}
        for run_id, name, body, result, *_ in rows:
            if name:
                run = snapshots[run_id].run
                run.operations[name] = _operation(
                    body, result and self._whole(run, name, result, execute)
                )
        return list(snapshots.values())

    def load_apart(self, ids: list[str]) -> list[Snapshot | None]:
        found = {each.run.id: each for each in self.load(list(set(ids)))}
        return [found.get(run_id) for run_id in ids]

    def take_due(self, most: int, seconds: float) -> list[str]:
        """Runs whose time has come. Other sweepers pass over them for `seconds`."""
        return [row[0] for row in self._execute(self._take_due, {"most": most, "seconds": seconds})]

    def find(self, saga: str, keys: Sequence[str], execute: Execute) -> dict[str, Existing]:
        values = {"saga_name": saga, **as_rows(keys=[{"key": key} for key in keys])}
        return {
            key: Existing(run_id, stored, json.loads(generated))
            for key, run_id, stored, generated in execute(self._find, values)
        }

    def beginning_with(self, prefix: str, execute: Execute) -> list[str]:
        rows = execute(self._between, {"low": prefix, "high": prefix + "g"})
        return [row[0] for row in rows]

    def state(self, run_id: str, execute: Execute) -> State | None:
        rows = execute(self._state, {"run_id": run_id})
        return State(rows[0][0].removeprefix(PRUNED)) if rows else None

    def history(self, run_id: str, version: int, execute: Execute) -> list[tuple[float, Entry]]:
        query = (
            select(history.c.at, history.c.entries)
            .where(history.c.run_id == run_id, history.c.version <= version)
            .order_by(history.c.version)
        )
        rows = execute(query, {})
        return [(at, entry) for at, entries in rows for entry in records.ENTRIES.load(entries)]

    def _snapshot(self, row: Sequence[Any], read_at: float, execute: Execute) -> Snapshot:
        run_id, _, progress, stored, plan_id, state, version, key, due_at, *times = row
        created_at, updated_at, now = times
        if plan_id not in self._plans:
            body = execute(select(plans.c.body).where(plans.c.id == plan_id), {})[0][0]
            self._plans[plan_id] = records.PLAN.load(body)
        plan, progress = self._deployed(self._plans[plan_id]), records.PROGRESS.load(progress)
        if progress.joined:
            plan = plan.joined_by(progress.joined).under(plan)
        due_at = inf if due_at is None else due_at
        run = RunState(
            run_id, plan, created_at, State(state.removeprefix(PRUNED)), progress, due_at=due_at
        )
        if plan.fans_out:
            run.operations = Shelved({}, partial(self._fetch_items, run_id))
        return Snapshot(
            run, version, key, self._whole(run, "", stored, execute), updated_at, now, read_at
        )

    def _fetch_items(self, run_id: str, names: list[str] | None) -> list[Operation]:
        """On our own connection, as a snapshot may outlive the transaction that read it."""
        if names is None:
            rows = self._execute(self._all_items, {"run": run_id})
        else:
            rows = self._execute(self._items, {"run": run_id, **id_rows(names)})
        return [_operation(body, result) for _, body, result in rows]

    def _whole(self, run: RunState, name: str, text: str, execute: Execute) -> str:
        """A result or, without a name, the input. Neither changes, so a long one is read once."""
        if not text.startswith(_ELIDED):
            return text
        key = run.id, name, text
        if (found := self._long.get(key)) is None:
            values = {"run": run.id, "named": name, "is_item": run.is_item(name)}
            [[found]] = execute(self._long_result if name else self._long_input, values)
            self._long = dict([*self._long.items()][1 - KEPT_LONG :]) | {key: found}
        return found


def _operation(body: str, result: str | None) -> Operation:
    operation = records.OPERATION.load(body)
    operation.result = result
    return operation
