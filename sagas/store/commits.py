"""The two writes that change runs: creating them, and a compare-and-swap on their version.

Each carries the runs' operations, history and messages with it, and is one statement on
PostgreSQL. Stored times come from the database's clock, never from the caller's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Any, Literal

from pydantic_core import to_json
from sqlalchemy import (
    Boolean,
    Double,
    Executable,
    FromClause,
    Integer,
    Text,
    and_,
    bindparam,
    case,
    delete,
    exists,
    func,
    literal_column,
    select,
    true,
    update,
)

from sagas.core.events import Effects
from sagas.core.state import RunState
from sagas.store import records
from sagas.store.database import Database, Execute, as_rows, executing, id_rows, storable
from sagas.store.durability import durable
from sagas.store.outbox import NOTICES, letter_row
from sagas.store.records import PlanRecord
from sagas.store.tables import gates, history, messages, operations, plans, runs

# A decision may be made on an estimate of the database's time. This far off, it is not stored.
MAX_CLOCK_ERROR = 0.5
MAX_ERROR = 200
_Kind = Literal["create", "one", "several"]
_ONE: Any = literal_column("1")


@dataclass(slots=True)
class Change:
    run: RunState
    effects: Effects
    version: int  # that the decision was made on; 0 for a new run
    now: float
    estimated: bool = False  # `now` was not read from the database


@dataclass(slots=True)
class NewRun:
    change: Change
    key: str
    input: str
    generated: list[str]


class Commits:
    def __init__(self, database: Database, resend_after: float) -> None:
        self._database, self._dialect = database, database.dialect
        self._resend_after = resend_after
        self._statements = cache(self._build)

    def create(
        self, plan: PlanRecord, new: Sequence[NewRun], execute: Execute, unsent: bool
    ) -> dict[str, float]:
        """Returns the time for each run whose key was free. `unsent` puts publishing off."""
        rows = [
            _run_row(each.change)
            | {
                "key": each.key,
                "input": each.input,
                "generated": to_json(each.generated, ensure_ascii=True).decode(),
            }
            for each in new
        ]
        values = {"saga_name": plan.plan.saga, "plan": plan.id, "plan_body": plan.body}
        values |= as_rows(runs=rows)
        return self._write("create", values, [each.change for each in new], execute, unsent)

    def save(
        self,
        changes: Sequence[Change],
        execute: Execute | None = None,
        unsent: bool = False,
    ) -> dict[str, float]:
        """Returns the time for each run that nobody else had changed, nor paused its claim.

        Of several, one whose row is locked is passed over, so that it holds up no other.
        """
        values = as_rows(runs=[_run_row(change) for change in changes])
        if len(changes) == 1:
            return self._write("one", values | {"run": changes[0].run.id}, changes, execute, unsent)
        values |= id_rows(change.run.id for change in changes)
        return self._write("several", values, changes, execute, unsent)

    def save_apart(self, changes: list[Change]) -> list[float | None]:
        """For changes that know nothing of each other, so that two may be to one run."""
        firsts = {change.run.id: change for change in reversed(changes)}
        saved = self.save(list(firsts.values()))
        return [saved.get(each.run.id) if firsts[each.run.id] is each else None for each in changes]

    def _write(
        self,
        kind: _Kind,
        values: dict[str, Any],
        changes: Sequence[Change],
        execute: Execute | None,
        unsent: bool,
    ) -> dict[str, float]:
        if execute is None and not self._dialect.chains_writes:
            with self._database.transaction() as connection:
                return self._write(kind, values, changes, executing(connection), unsent)
        execute, carried = execute or self._database.execute, _carried_rows(changes)
        values |= as_rows(**carried)
        values |= {"is_unsent": unsent, "resend_after": 0 if unsent else self._resend_after}
        first, *rest = self._statements(kind, *carried)
        written = dict(map(tuple, execute(first, values)))
        if written and rest:
            values |= as_rows(written=[{"id": run_id} for run_id in written])
            for statement in rest:
                execute(statement, values)
        return written

    def _build(self, kind: _Kind, *parts: str) -> list[Executable]:
        """Without the writes that have no rows, each of which would cost as much as one row."""
        first = self._insert_runs() if kind == "create" else self._update_runs(kind == "several")
        first = first.returning(runs.c.id, runs.c.updated_at)
        chained = self._dialect.chains_writes
        written: FromClause = (
            durable(first).cte("written") if chained else self._dialect.rows("written", id=Text)
        )
        rest = {name: each for name, each in self._carried(written).items() if name in parts}
        if kind == "create":
            rest["plan_row"] = self._insert_plan()
        if not chained:
            return [first, *rest.values()]
        writes = (statement.cte(f"write_{name}") for name, statement in rest.items())
        return [self._database.hot(select(written.c.id, written.c.updated_at).add_cte(*writes))]

    def _run_rows(self, **more: Any) -> FromClause:
        return self._dialect.rows(
            "runs",
            id=Text,
            state=Text,
            progress=Text,
            steps=Text,
            error=Text,
            due_in=Double,
            **more,
        )

    def _insert_runs(self) -> Any:
        new, clock = (
            self._run_rows(key=Text, input=Text, generated=Text, parent_id=Text).c,
            self._dialect.clock,
        )
        values = {
            **{
                name: new[name]
                for name in (
                    "id",
                    "key",
                    "state",
                    "progress",
                    "steps",
                    "error",
                    "input",
                    "generated",
                    "parent_id",
                )
            },
            "saga": bindparam("saga_name", type_=Text),
            "plan_id": bindparam("plan", type_=Text),
            "version": _ONE,
            "due_at": clock + new.due_in,
            "created_at": clock,
            "updated_at": clock,
        }
        return self._insert(runs, values, true()).on_conflict_do_nothing()

    def _insert_plan(self) -> Any:
        values = {"id": bindparam("plan", type_=Text), "body": bindparam("plan_body", type_=Text)}
        return self._insert(plans, values, ~exists().where(plans.c.id == values["id"]))

    def _update_runs(self, several: bool) -> Any:
        new, clock = (
            self._run_rows(version=Integer, now=Double, claims=Text, clock_error=Double).c,
            self._dialect.clock,
        )
        due_at = new.now + new.due_in
        # An early look does no harm, and while no indexed column changes, no index is written.
        soon_enough = and_(new.claims.is_not(None), runs.c.due_at.between(new.now, due_at))
        named: Any = runs.c.id == bindparam("run", type_=Text)
        if several:
            among, free = self._dialect.among, runs.alias("free").c.id
            ids = select(free).where(among(free, select(self._dialect.rows("ids", id=Text))))
            named = among(runs.c.id, ids.with_for_update(skip_locked=True, key_share=True))
        return (
            update(runs)
            .where(runs.c.id == new.id, runs.c.version == new.version)
            .where(named)
            .where(func.abs(clock - new.now) < new.clock_error)
            .where(~exists().where(gates.c.task == new.claims, gates.c.paused.is_not(None)))
            .values(
                state=new.state,
                progress=new.progress,
                steps=new.steps,
                error=new.error,
                version=new.version + _ONE,
                due_at=case((soon_enough, runs.c.due_at), else_=due_at),
                updated_at=clock,
            )
        )

    def _carried(self, written: FromClause) -> dict[str, Any]:
        rows, clock = self._dialect.rows, self._dialect.clock

        def is_written(run_id: Any) -> Any:
            # With IS TRUE the ids are hashed. A join, planned for one row, would be quadratic.
            return run_id.in_(select(written.c.id)).is_(true())

        changed = rows(
            "changed",
            run_id=Text,
            item=Boolean,
            name=Text,
            live_item=Boolean,
            body=Text,
            result=Text,
        ).c
        upsert = self._insert(operations, dict(changed), is_written(changed.run_id))
        noted = rows("noted", run_id=Text, version=Integer, entries=Text).c
        withdrawn = rows("withdrawn", run_id=Text, id=Text).c
        sent = rows("sent", run_id=Text, id=Text, queue=Text, body=Text).c
        message = {
            **{name: sent[name] for name in ("id", "queue", "body")},
            "unsent": bindparam("is_unsent", type_=Boolean),
            "sends": _ONE,
            "sent_at": clock,
            "resend_at": clock
            + case((sent.queue == NOTICES, 0), else_=bindparam("resend_after", type_=Double)),
        }
        return {
            "changed": upsert.on_conflict_do_update(
                index_elements=operations.primary_key.columns,
                set_={name: upsert.excluded[name] for name in ("live_item", "body", "result")},
            ),
            "noted": self._insert(history, {**noted, "at": clock}, is_written(noted.run_id)),
            "withdrawn": delete(messages).where(
                self._dialect.among(
                    messages.c.id, select(withdrawn.id).where(is_written(withdrawn.run_id))
                )
            ),
            "sent": self._insert(
                messages, message, is_written(sent.run_id)
            ).on_conflict_do_nothing(),
        }

    def _insert(self, table: FromClause, values: dict[str, Any], condition: Any) -> Any:
        source = select(*values.values()).where(condition)
        return self._dialect.insert(table).from_select(list(values), source)


def _run_row(change: Change) -> dict[str, Any]:
    run, parent = change.run, change.run.progress.parent
    steps, error = run.whereabouts()
    return {
        "steps": f",{','.join(steps)},",
        "error": error and storable(error[:MAX_ERROR]),
        "parent_id": parent and parent.run_id,
        "id": run.id,
        "version": change.version,
        "now": change.now,
        "clock_error": MAX_CLOCK_ERROR if change.estimated else 1e12,
        "claims": change.effects.claims and change.effects.claims.task,
        "state": run.state,
        "progress": records.PROGRESS.dump(run.progress),
        "due_in": None if run.due_at == inf else run.due_at - change.now,
    }


def _carried_rows(changes: Sequence[Change]) -> dict[str, list[dict[str, Any]]]:
    changed, noted, withdrawn, sent = [], [], [], []
    for change in changes:
        run, effects = change.run, change.effects
        for name in effects.changed:
            operation = run.operations[name]
            item = run.is_item(name)
            changed.append(
                {
                    "run_id": run.id,
                    "item": item,
                    "name": name,
                    "live_item": item and name in run.progress.live,
                    "body": records.OPERATION.dump(operation),
                    "result": operation.result,
                }
            )
        if effects.history:
            entries = records.ENTRIES.dump(effects.history)
            noted.append({"run_id": run.id, "version": change.version + 1, "entries": entries})
        for message in effects.withdraw:
            withdrawn.append({"run_id": run.id, "id": message.id})
        for message in effects.send:
            body = records.MESSAGE.dump(message)
            sent.append({"run_id": run.id, "id": message.id, "queue": message.queue, "body": body})
        for notice in effects.notices:
            body = records.NOTICE.dump(notice)
            sent.append({"run_id": run.id, "id": notice.id, "queue": NOTICES, "body": body})
        sent += ({**letter_row(letter), "run_id": run.id} for letter in effects.letters)
    parts: dict[str, Any] = {
        "changed": changed,
        "noted": noted,
        "withdrawn": withdrawn,
        "sent": sent,
    }
    return {name: rows for name, rows in parts.items() if rows}
