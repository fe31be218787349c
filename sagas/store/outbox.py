"""Messages that wait for a worker, and which of them to send again."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Double, Integer, Text, bindparam, case, delete, select, update

from sagas.core.events import Message, Notice
from sagas.store import records
from sagas.store.database import Database, Execute, as_rows
from sagas.store.tables import messages

MAX_RESEND_DELAY = 60
NO_QUEUE = ""  # of lifecycle events


class Outbox:
    def __init__(self, database: Database, resend_after: float, retry_after: float) -> None:
        """Each send adds `resend_after` to the wait, or `retry_after` if it is known to be lost."""
        self._execute = database.execute
        row, clock = messages.c, database.dialect.clock
        now = select(clock).scalar_subquery()  # read once, so that an index can be used

        def later(step: float) -> Any:
            delay = row.sends * bindparam(None, step, type_=Double)
            return clock + case((delay < MAX_RESEND_DELAY, delay), else_=MAX_RESEND_DELAY)

        def take(*conditions: Any, order: Any) -> Any:
            chosen = (
                select(row.id)
                .where(*conditions)
                .order_by(order)
                .limit(bindparam("most", type_=Integer))
                .with_for_update(skip_locked=True)
                .cte("chosen")
            )
            return (
                update(messages)
                .where(row.id.in_(select(chosen)))
                .values(unsent=False, sends=row.sends + 1, sent_at=clock)
                .values(resend_at=later(resend_after))
                .returning(row.body, row.sent_at)
            )

        ready = (row.queue == bindparam("queue_name"), row.resend_at <= now)
        named = row.id.in_(select(database.dialect.rows("ids", id=Text)))
        self._take_unsent = take(*ready, row.unsent, order=row.resend_at)
        self._take_older = take(*ready, row.sent_at < bindparam("before"), order=row.sent_at)
        self._take_named = take(named, row.unsent, order=row.id)
        self._take_notices = take(*ready, order=row.sent_at)
        self._drop = delete(messages).where(named)
        self._mark = update(messages).where(named).values(unsent=True, resend_at=later(retry_after))
        self._next_queue = (
            select(row.queue, row.sent_at)
            .where(row.queue > bindparam("after"))
            .order_by(row.queue, row.sent_at)
            .limit(1)
        )

    def queues(self) -> Iterator[tuple[str, float]]:
        """Each queue with its oldest message's time, at one index probe however deep it is."""
        name = NO_QUEUE
        while rows := self._execute(self._next_queue, {"after": name}):
            name, oldest = rows[0]
            yield name, oldest

    def take_unsent(self, queue: str, most: int) -> list[tuple[Message, float]]:
        return self._take(self._take_unsent, {"queue_name": queue, "most": most})

    def take_older(self, queue: str, before: float, most: int) -> list[tuple[Message, float]]:
        return self._take(self._take_older, {"queue_name": queue, "before": before, "most": most})

    def take_committed(self, ids: Sequence[str]) -> list[tuple[Message, float]]:
        """Those of these messages that exist by now, and that no sweeper has taken."""
        return self._take(self._take_named, {"most": len(ids), **_id_rows(ids)})

    def take_notices(self, most: int) -> list[Notice]:
        """They come up again, after a pause, until they are dropped."""
        rows = self._execute(self._take_notices, {"queue_name": NO_QUEUE, "most": most})
        return [records.NOTICE.load(body) for body, _ in rows]

    def drop(self, ids: Sequence[str]) -> None:
        self._execute(self._drop, _id_rows(ids))

    def mark_unsent(self, ids: Sequence[str], execute: Execute | None = None) -> None:
        (execute or self._execute)(self._mark, _id_rows(ids))

    def _take(self, statement: Any, values: dict[str, Any]) -> list[tuple[Message, float]]:
        return [(records.MESSAGE.load(body), at) for body, at in self._execute(statement, values)]


def _id_rows(ids: Sequence[str]) -> dict[str, Any]:
    return as_rows(ids=[{"id": each} for each in ids])
