"""Pruning, erasing and re-encrypting stored runs, a bounded batch at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping

from sqlalchemy import (
    Double,
    Text,
    bindparam,
    delete,
    exists,
    func,
    literal,
    select,
    update,
)

from sagas.core.events import Entry
from sagas.core.run import Progress
from sagas.core.state import State
from sagas.store import records
from sagas.store.bookmarks import SINCE, Bookmark
from sagas.store.database import Database, Execute, as_rows, id_rows
from sagas.store.tables import PRUNED, history, labels, operations, runs

BATCH = 200
_FINISHED = (State.COMPLETED.value, State.FAILED.value)
_EMPTIED = records.PROGRESS.dump(Progress(pruned=True))


class Upkeep:
    def __init__(self, database: Database) -> None:
        self._database, row, dialect = database, runs.c, database.dialect
        parent = runs.alias("parent").c
        cutoff = bindparam("cutoff", type_=Double)
        self._prunable = (
            row.state == bindparam("finished", type_=Text),
            row.created_at < cutoff,  # which bounds the scan
            row.updated_at < cutoff,
            # A due run still has an attempt or a handler, and a parent may yet ask for an undo.
            row.due_at.is_(None),
            ~exists().where(parent.id == row.parent_id, ~parent.state.startswith(PRUNED)),
        )
        times = select(row.created_at).where(*self._prunable, row.created_at >= SINCE)
        times = times.order_by(row.created_at)
        self._first: dict[tuple[str, float], Bookmark] = defaultdict(  # by state and age
            lambda: Bookmark(database, "sagas_runs_state", times.limit(1), cutoff)
        )
        self._batch = (
            times.with_only_columns(row.id, row.saga, row.input, row.generated)
            .limit(BATCH)
            .with_for_update(skip_locked=True, of=runs)
        )
        self._ids = ids = select(dialect.rows("ids", id=Text))
        left = dialect.rows("left", id=Text, input=Text).c
        self._empty = (
            update(runs)
            .where(row.id == left.id)
            .values(
                state=literal(PRUNED) + func.replace(row.state, PRUNED, ""),
                version=row.version + 1,
                input=left.input,
                progress=_EMPTIED,
                generated="[]",
                operations="",
                history="",
                steps=",,",
                error="",
            )
        )
        self._clear = [
            delete(table).where(table.c.run_id.in_(ids)) for table in (operations, history, labels)
        ]

    def prune(self, older_than: float, leave: Callable[[str, str, list[str]], str]) -> int:
        """One batch of each finished state. `leave` makes what stays of a saga's input."""
        pruned, cutoff = 0, self._cutoff(older_than)
        for state in _FINISHED:
            values = {"finished": state, "cutoff": cutoff}
            if (since := self._first[state, older_than].first(values)) is None:
                continue
            with self._database.writing() as execute:
                rows = execute(self._batch, values | {"since": since})
                self._empty_out(
                    execute, {row[0]: leave(row[1], row[2], json.loads(row[3])) for row in rows}
                )
            pruned += len(rows)
        return pruned

    def count_prunable(self, older_than: float) -> int:
        count, cutoff = select(func.count()).where(*self._prunable), self._cutoff(older_than)
        return sum(
            self._database.search(count, {"finished": state, "cutoff": cutoff})[0][0]
            for state in _FINISHED
        )

    def erase(self, execute: Execute, versions: Mapping[str, int], left: str, entry: Entry) -> bool:
        """False if one of the runs has changed. The caller then rolls back."""
        query = (
            select(runs.c.id, runs.c.version).where(runs.c.id.in_(self._ids)).order_by(runs.c.id)
        )
        if dict(map(tuple, execute(query.with_for_update(), id_rows(versions)))) != versions:
            return False
        self._empty_out(execute, dict.fromkeys(versions, left))
        noted = select(
            runs.c.id,
            runs.c.version,
            self._database.dialect.clock,
            literal(records.ENTRIES.dump((entry,))),
        )
        insert = history.insert().from_select(
            history.c.keys(), noted.where(runs.c.id.in_(self._ids))
        )
        execute(insert, id_rows(versions))
        return True

    def rewrite(
        self, after: str, marker: str, change: Callable[[str], str]
    ) -> tuple[str | None, int]:
        """Changes each value that holds `marker`, in the batch of runs after this id.

        Returns the last id, and how many values there were.
        """
        row, operation, count = runs.c, operations.c, 0

        def changed(value: str) -> str:
            nonlocal count
            count += marker in value
            return change(value) if marker in value else value

        def in_body(body: str) -> str:
            return records.OPERATION.dump(records.OPERATION.load(body).with_values(changed))

        with self._database.writing() as execute:
            batch = select(row.id, row.input, row.operations).where(row.id > after)
            found = execute(batch.order_by(row.id).limit(BATCH).with_for_update(), {})
            is_held = operation.result.contains(marker) | operation.body.contains(marker)
            named = (operation.run_id, operation.item, operation.name)
            holding = select(*named, operation.body, operation.result)
            holding = holding.where(operation.run_id.in_(self._ids), is_held)
            apart = execute(holding, id_rows(each[0] for each in found))
            for run_id, item, name, body, result in apart:
                this = (operation.run_id == run_id, operation.item == item, operation.name == name)
                new = {"body": in_body(body), "result": result and changed(result)}
                execute(update(operations).where(*this).values(new), {})
            large = {each[0] for each in apart}
            for run_id, stored, inline in found:
                if run_id in large or marker in stored or marker in (inline or ""):
                    lines = (line.split("\t") for line in (inline or "").splitlines())
                    inline = inline and "\n".join(f"{in_body(a)}\t{changed(b)}" for a, b in lines)
                    # A new version, or a worker could write back what it had read.
                    new = {
                        "input": changed(stored),
                        "operations": inline,
                        "version": row.version + 1,
                    }
                    execute(update(runs).where(row.id == run_id).values(new), {})
        return max((each[0] for each in found), default=None), count

    def _cutoff(self, older_than: float) -> float:
        [[now]] = self._database.execute(select(self._database.dialect.clock), {})
        return float(now - older_than)

    def _empty_out(self, execute: Execute, left: Mapping[str, str]) -> None:
        if left:
            execute(self._empty, as_rows(left=[{"id": key, "input": left[key]} for key in left]))
            for statement in self._clear:
                execute(statement, id_rows(left))
