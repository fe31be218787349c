"""The two writes that change runs: creating them, and a compare-and-swap on their version.

Each carries all that follows from the change, and is one statement on PostgreSQL, so no lock
outlives it. Stored times come from the database's clock, never from the caller's.
"""

from collections.abc import Sequence
from functools import cache
from json import dumps
from typing import Any, Literal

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
    cast,
    delete,
    exists,
    false,
    func,
    literal_column,
    select,
    true,
    update,
)

from sagas.store import eras, limits
from sagas.store.awaited import NOTIFYING
from sagas.store.changes import Change, NewRun, Rows, carried_rows
from sagas.store.database import Database, Execute, as_rows, id_rows, storable
from sagas.store.durability import durable
from sagas.store.outbox import MESSAGE
from sagas.store.records import PlanRecord
from sagas.store.tables import (
    history,
    labels,
    locks,
    operations,
    outbox,
    pauses,
    plans,
    runs,
    slots,
    work,
)

_Kind = Literal["create", "one", "several"]
_ZERO: Any = literal_column("0")
_ONE: Any = literal_column("1")
_SPACE: Any = literal_column("' '", Text)
_COMMA: Any = literal_column("','", Text)
_NOTHING: Any = literal_column("''", Text)
# Or a few runs that another transaction has locked would take all of a worker's connections.
_LOCK_TIMEOUT = "1s"
_KEY_TIMEOUT = "50ms"  # for starts that others are waiting behind


class Commits:
    def __init__(self, database: Database) -> None:
        self._database, self._dialect = database, database.dialect
        self._statements = cache(self._build)

    def create(
        self, plan: PlanRecord, new: Sequence[NewRun], execute: Execute, patient: bool = True
    ) -> dict[str, float]:
        """Returns the time for each whose key was free.

        Unless `patient`, it soon gives up on a key that another transaction holds, with an error.
        """
        rows = [
            each.change.run_row()
            | {
                "key": each.change.before.key,
                "generation": each.generation,
                "input": each.change.before.input,
                "generated": dumps(each.generated, separators=(",", ":")),
                "parent_id": (parent := each.change.run.progress.parent) and parent.run_id,
            }
            for each in new
        ]
        values: dict[str, Any] = {
            "saga_name": plan.plan.saga,
            "plan": plan.id,
            "plan_body": plan.body,
        }
        values["lock_timeout"] = None if patient else _KEY_TIMEOUT
        carried = carried_rows([each.change for each in new])
        for each in new:
            for name, value in {(name, storable(value)) for name, value in each.labels}:
                carried["labelled"].append(
                    {"run_id": each.change.run.id, "name": name, "value": value}
                )
        return self._write("create", (), values | as_rows(runs=rows), carried, execute)

    def save(
        self, change: Change, execute: Execute | None = None, patient: bool = True
    ) -> float | None:
        """Returns the time, unless the run has changed, or a pause or a limit forbids its claim.

        Unless `patient`, it soon gives up on a row that is locked, with an error.
        """
        limited = next((each for each in change.effects.claims if each.policy.limited), None)
        values = as_rows(runs=[change.run_row()]) | {"run": change.run.id}
        values |= {"lock_timeout": None if patient else _LOCK_TIMEOUT}
        kinds: tuple[str, ...] = ()
        if limited:
            kinds = tuple(limits.of(limited.policy))
            values |= limits.values_for(limited.task, limited.policy) | {"claim": limited.token}
        return self._write("one", kinds, values, carried_rows([change]), execute).get(change.run.id)

    def save_together(self, changes: Sequence[Change]) -> list[float | None]:
        """Passes over a row that is locked, a claim under a limit, and a run's second change."""
        firsts = {
            change.run.id: change
            for change in reversed(changes)
            if not any(each.policy.limited for each in change.effects.claims)
        }
        values = as_rows(runs=[each.run_row() for each in firsts.values()]) | id_rows(firsts)
        saved = (
            self._write("several", (), values, carried_rows(list(firsts.values())), None)
            if firsts
            else {}
        )
        return [
            saved.get(each.run.id) if firsts.get(each.run.id) is each else None for each in changes
        ]

    def _write(
        self,
        kind: _Kind,
        limited: tuple[str, ...],
        values: dict[str, Any],
        carried: Rows,
        execute: Execute | None,
    ) -> dict[str, float]:
        if execute is None and not self._dialect.chains_writes:
            with self._database.writing() as execute:
                return self._write(kind, limited, values, carried, execute)
        execute = execute or self._database.execute
        values |= as_rows(**carried)
        first, *rest = self._statements(kind, limited, frozenset(carried))
        written = dict(map(tuple, execute(first, values)))
        if written and rest:
            values |= id_rows(written)
            for statement in rest:
                execute(statement, values)
        return written

    def _build(
        self, kind: _Kind, limited: tuple[str, ...], parts: frozenset[str]
    ) -> list[Executable]:
        """Without the writes that have no rows, each of which would cost as much as one row."""
        chained = self._dialect.chains_writes
        free = {each: limits.free_slot(self._dialect, each) for each in limited}
        first = self._insert_runs() if kind == "create" else self._update_runs(kind == "several")
        for slot in free.values():
            first = first.where(exists(select(slot)))
        first = first.returning(runs.c.id, runs.c.updated_at)
        if chained and kind != "create":
            first = first.returning(NOTIFYING)
        written: FromClause = (
            durable(first).cte("written") if chained else self._dialect.rows("ids", id=Text)
        )
        rest = {name: each for name, each in self._carried(written).items() if name in parts}
        for name, slot in free.items():
            rest[name] = limits.taking(self._dialect, name, slot).where(exists(select(written)))
        if kind == "create":
            rest["plan_row"] = self._insert_plan()
        if not chained:
            return [first, *rest.values()]
        writes = (statement.cte(f"write_{name}") for name, statement in rest.items())
        return [self._database.hot(select(written.c.id, written.c.updated_at).add_cte(*writes))]

    def _run_rows(self, **more: Any) -> Any:
        texts = ("id", "state", "progress", "operations", "entries", "steps", "error")
        columns = dict.fromkeys(texts, Text) | {"version": Integer, "due_in": Double}
        return self._dialect.rows("runs", **columns, **more).c

    def _history_line(self, new: Any) -> Any:
        version, at = cast(new.version + _ONE, Text), cast(self._dialect.clock, Text)
        end = bindparam("line_end", "\n", type_=Text)
        return func.coalesce(version + _SPACE + at + _SPACE + new.entries + end, _NOTHING)

    def _insert_runs(self) -> Any:
        given = dict.fromkeys(("key", "input", "generated", "parent_id"), Text)
        new = self._run_rows(**given, generation=Integer)
        # Read once, so that ids order the runs of one statement, and their labels have that time.
        clock = select(select(self._dialect.clock.label("at")).cte("now").c.at).scalar_subquery()
        copied = ("id", "state", "progress", "operations", "steps", "error", "generation", *given)
        values = {
            **{name: new[name] for name in copied},
            "saga": bindparam("saga_name", type_=Text),
            "plan_id": bindparam("plan", type_=Text),
            "version": _ONE,
            "history": self._history_line(new),
            "due_at": clock + new.due_in,
            "created_at": clock,
            "updated_at": clock,
        }
        return self._insert(runs, values, self._limiting_waits()).on_conflict_do_nothing()

    def _limiting_waits(self) -> Any:
        return self._dialect.setting("lock_timeout", bindparam("lock_timeout", type_=Text))

    def _insert_plan(self) -> Any:
        values = {"id": bindparam("plan", type_=Text), "body": bindparam("plan_body", type_=Text)}
        return self._insert(plans, values, ~exists().where(plans.c.id == values["id"]))

    def _update_runs(self, several: bool) -> Any:
        dialect, clock = self._dialect, self._dialect.clock
        new = self._run_rows(now=Double, claims=Text, clock_error=Double)
        # Never in the past, where it would lie behind the sweep's bookmark.
        due_at = new.now + case((new.due_in < _ZERO, _ZERO), else_=new.due_in)
        # An early look does no harm, and while no indexed column changes, no index is written.
        soon_enough = and_(new.claims.is_not(None), runs.c.due_at.between(new.now, due_at))
        if several:
            named = dialect.unlocked(runs.c.id, select(dialect.rows("ids", id=Text)))
        else:
            named = runs.c.id == bindparam("run", type_=Text)
            named &= self._limiting_waits()
        is_paused = dialect.position(new.claims, _COMMA + pauses.c.task + _COMMA) > _ZERO
        return (
            update(runs)
            .where(runs.c.id == new.id, runs.c.version == new.version, named)
            .where(func.abs(clock - new.now) < new.clock_error, ~exists().where(is_paused))
            .values(
                **{
                    name: new[name]
                    for name in ("state", "progress", "operations", "steps", "error")
                },
                history=runs.c.history + self._history_line(new),
                version=new.version + _ONE,
                due_at=case((soon_enough, runs.c.due_at), else_=due_at),
                updated_at=clock,
            )
        )

    def _carried(self, written: FromClause) -> dict[str, Any]:
        among, clock = self._dialect.among, self._dialect.clock

        def rows(name: str, /, **columns: Any) -> tuple[Any, Any]:
            """And the condition that their run was written."""
            found = self._dialect.rows(name, run_id=Text, **columns).c
            # With IS TRUE the ids are hashed. A join, planned for one row, would be quadratic.
            return found, found.run_id.in_(select(written.c.id)).is_(true())

        def insert(table: FromClause, name: str, columns: dict[str, Any], **more: Any) -> Any:
            found, is_written = rows(name, **columns)
            values = {each: found[each] for each in found.keys() if each in table.c}  # noqa: SIM118
            made = {each: make(found) for each, make in more.items()}
            return self._insert(table, values | made, is_written)

        def named(column: Any, name: str, key: str) -> Any:
            found, is_written = rows(name, **({} if key == "run_id" else {key: Text}))
            return among(column, select(found[key]).where(is_written))

        def now(_: object) -> Any:
            return clock

        def created_at(found: Any) -> Any:
            if self._dialect.chains_writes:
                return select(func.max(written.c.get("updated_at"))).scalar_subquery()
            return select(runs.c.created_at).where(runs.c.id == found.run_id).scalar_subquery()

        def texts(*names: str) -> dict[str, Any]:
            return dict.fromkeys(names, Text)

        flags = {"item": Boolean, "live_item": Boolean}
        changed = insert(operations, "changed", texts("name", "body", "result") | flags)
        place = texts("id", "queue", "task", "operation") | {"remote": Boolean}
        place |= dict.fromkeys(("number", "priority", "tenant"), Integer)
        # The process that commits a message delivers it, so the sweep leaves it alone at first.
        wait = bindparam("delivered_within", self._database.lease / 5, type_=Double)
        wanted = insert(
            locks,
            "wanted",
            {"name": Text, "tenure": Integer},
            arrival=lambda _: select(clock).scalar_subquery(),  # read once for all rows
            held=lambda _: false(),
        )
        return {
            "changed": changed.on_conflict_do_update(
                index_elements=operations.primary_key.columns,
                set_={name: changed.excluded[name] for name in ("live_item", "body", "result")},
            ),
            "noted": insert(history, "noted", {"version": Integer, "entries": Text}, at=now),
            "labelled": insert(labels, "labelled", texts("name", "value"), created_at=created_at),
            "withdrawn": delete(work).where(named(work.c.id, "withdrawn", "id")),
            "queued": insert(
                work, "queued", place, ready_at=now, era=lambda _: eras.for_new_work(self._dialect)
            ).on_conflict_do_nothing(),
            "released": update(slots)
            .where(named(slots.c.token, "released", "token"))
            .values(token=None, taken_at=_ZERO),
            "posted": insert(
                outbox,
                "posted",
                texts("id", "kind", "saga", "body"),
                due_at=lambda found: clock + case((found.kind == MESSAGE, wait), else_=_ZERO),
            ).on_conflict_do_nothing(),
            "unlocked": delete(locks).where(named(locks.c.run_id, "unlocked", "run_id")),
            "wanted": wanted.on_conflict_do_update(
                index_elements=locks.primary_key.columns, set_={"tenure": wanted.excluded.tenure}
            ),
        }

    def _insert(self, table: FromClause, values: dict[str, Any], condition: Any) -> Any:
        source = select(*values.values()).where(condition)
        return self._dialect.insert(table).from_select(list(values), source)
