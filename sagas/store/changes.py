"""A decided change of a run, as the rows that its commit writes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf
from typing import Any

from sagas.core.events import Effects, MessageKind
from sagas.core.run import Locking, RunState, is_item_name
from sagas.core.state import Operation, Record
from sagas.store import records
from sagas.store.database import storable
from sagas.store.outbox import LIFECYCLE, MESSAGE
from sagas.store.reads import Inline, Snapshot

# A decision may be made on an estimate of the database's time. This far off, it is not stored.
MAX_CLOCK_ERROR = 0.5
MAX_ERROR = 200
MAX_INLINE = 3500  # bytes of operations and history, all of which each commit writes again
Rows = dict[str, list[dict[str, Any]]]  # by the name of their parameter
_CHILD = re.compile(r"its run [0-9a-f]{8}-[0-9a-f-]{27}")


def without_child_ids(error: str) -> str:
    """Parents whose children stopped for one reason then share a cause in an operator's lists."""
    return _CHILD.sub("its child run", error)


class Change(Record):
    before: Snapshot  # for a new run, of version 0
    run: RunState
    effects: Effects
    now: float
    estimated: bool = False  # `now` was not read from the database
    entries: str = ""
    inline: Inline | None = None  # afterwards

    def __post_init__(self) -> None:
        history, was = self.effects.history, self.before.inline
        self.entries = records.history_line(history) if history else ""
        if was is not None:
            changed, operations = sorted(self.effects.changed), self.run.operations
            lines = was.lines | {name: _line(operations[name]) for name in changed}
            size = was.history_size + len(self.entries)
            if size + sum(map(len, lines.values())) <= MAX_INLINE:
                self.inline = Inline(lines, size)

    def after(self, at: float, read_at: float) -> Snapshot:
        was = self.before
        return Snapshot(self.run, was.version + 1, was.key, was.input, at, at, read_at, self.inline)

    def run_row(self) -> dict[str, Any]:
        run, inline, claims = self.run, self.inline, self.effects.claims
        steps, error = run.whereabouts()
        tasks = {task for each in claims for task in each.policy.tasks or (each.task,)}
        return {
            "id": run.id,
            "version": self.before.version,
            "state": run.state,
            "progress": records.PROGRESS.dump(run.progress),
            "operations": inline and "\n".join(inline.lines.values()),
            "entries": (inline and self.entries) or None,
            "steps": f",{','.join(steps)},",
            "error": error and storable(without_child_ids(error)[:MAX_ERROR]),
            "now": self.now,
            "clock_error": MAX_CLOCK_ERROR if self.estimated else 1e12,
            "claims": f",{','.join(tasks)}," if claims else None,
            "due_in": None if run.due_at == inf else run.due_at - self.now,
        }


class NewRun(Record):
    change: Change
    generated: list[str]  # paths in its input
    labels: tuple[tuple[str, str], ...] = ()
    generation: int = 0


def carried_rows(changes: Sequence[Change]) -> Rows:
    """All that is written beside the runs' own rows."""
    rows: Rows = defaultdict(list)
    for change in changes:
        for name, row in _carried(change):
            row["run_id"] = change.run.id
            rows[name].append(row)
    return rows


def _carried(change: Change) -> Iterable[tuple[str, dict[str, Any]]]:
    run, effects = change.run, change.effects
    if change.inline is None:
        for name in effects.changed if change.before.inline is None else run.operations:
            operation = run.operations[name]
            item, body = is_item_name(name), records.without_result(operation)
            row = {"item": item, "name": name, "body": body, "result": operation.result}
            yield "changed", row | {"live_item": item and run.needs(operation)}
        if change.entries:
            yield "noted", {"version": change.before.version + 1, "entries": change.entries}
    for work in effects.withdraw:
        yield "withdrawn", {"id": work.id}
    for work in effects.send:
        place = {"id": work.id, "queue": work.queue, "task": work.task, "remote": bool(work.remote)}
        place |= {"priority": work.priority, "tenant": work.tenant}
        yield "queued", place | {"operation": work.operation, "number": work.number}
    for token in effects.released:
        yield "released", {"token": token}
    for event in effects.lifecycle:
        body = records.LIFECYCLE_EVENT.dump(event)
        yield "posted", {"id": event.id, "kind": LIFECYCLE, "saga": event.saga, "body": body}
    for message in effects.messages:
        body = records.INTERNAL_MESSAGE.dump(message)
        yield "posted", {"id": message.id, "kind": MESSAGE, "saga": "", "body": body}
    if effects.messages and any(each.kind is MessageKind.LOCKS for each in effects.messages):
        if run.progress.locking is Locking.RELEASED:
            yield "unlocked", {}
        else:
            for name in run.progress.locks:
                yield "wanted", {"name": name, "tenure": run.progress.tenure}


def _line(operation: Operation) -> str:
    # JSON holds no raw tab or line break.
    return f"{records.without_result(operation)}\t{operation.result or ''}"
