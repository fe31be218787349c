"""Messages that wait for a worker, and which of them to send again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import (
    Double,
    Integer,
    Text,
    bindparam,
    case,
    delete,
    false,
    literal,
    select,
    true,
    update,
)

from sagas.core.events import Letter, Message, Notice
from sagas.store import records
from sagas.store.database import Database, Execute, as_rows, id_rows
from sagas.store.tables import messages

MAX_RESEND_DELAY = 60
# Queues that exist only in the table.
INTERNAL = "sagas:"
NOTICES = f"{INTERNAL}notices"
LETTERS = f"{INTERNAL}letters"
GATED = f"{INTERNAL}gated:"  # and the task's name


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
        named = database.dialect.among(row.id, select(database.dialect.rows("ids", id=Text)))
        self._take_unsent = take(*ready, row.unsent, order=row.resend_at)
        self._take_unsent_now = take(ready[0], row.unsent, order=row.resend_at)
        self._take_older = take(*ready, row.sent_at < bindparam("before"), order=row.sent_at)
        self._take_named = take(named, row.unsent, order=row.id)
        self._take_again = take(named, ready[0], order=row.id)
        self._take_ready = take(*ready, order=row.sent_at)
        new = database.dialect.rows("letters", id=Text, queue=Text, body=Text).c
        first_sent = {
            "unsent": false(),
            "sends": literal(1),
            "sent_at": clock,
            "resend_at": clock + resend_after,
        }
        self._post = (
            database.dialect.insert(messages)
            .from_select(
                [*new.keys(), *first_sent], select(*new, *first_sent.values()).where(true())
            )
            .on_conflict_do_nothing()
        )
        self._first = (
            select(row.body)
            .where(ready[0])
            .order_by(row.sent_at)
            .limit(bindparam("most", type_=Integer))
        )
        self._move = (
            update(messages)
            .where(named, ready[0])
            .values(
                queue=bindparam("to", type_=Text),
                unsent=False,
                sends=1,
                sent_at=clock,
                resend_at=clock + resend_after,
            )
            .returning(row.body, row.sent_at)
        )
        self._hold_back = update(messages).where(named).values(queue=bindparam("to", type_=Text))
        self._hurry = update(messages).where(named).values(resend_at=clock)
        self._drop = database.hot(delete(messages).where(named))
        self._mark = update(messages).where(named).values(unsent=True, resend_at=later(retry_after))
        self._next_queue = (
            select(row.queue, row.sent_at)
            .where(row.queue > bindparam("after"))
            .order_by(row.queue, row.sent_at)
            .limit(1)
        )

    def queues(self, execute: Execute | None = None) -> Iterator[tuple[str, float]]:
        """Each queue with its oldest message's time, at one index probe however deep it is."""
        name = ""
        while rows := (execute or self._execute)(self._next_queue, {"after": name}):
            name, oldest = rows[0]
            yield name, oldest

    def take_unsent(self, queue: str, most: int, wait: bool = True) -> list[tuple[Message, float]]:
        """Without `wait`, also those whose backoff is not over."""
        statement = self._take_unsent if wait else self._take_unsent_now
        return self._take(statement, {"queue_name": queue, "most": most})

    def take_older(self, queue: str, before: float, most: int) -> list[tuple[Message, float]]:
        return self._take(self._take_older, {"queue_name": queue, "before": before, "most": most})

    def take_committed(self, ids: Sequence[str]) -> list[tuple[Message, float]]:
        """Those of these messages that exist by now, and that no sweeper has taken."""
        return self._take(self._take_named, {"most": len(ids), **id_rows(ids)})

    def take_again(self, some: Sequence[Message]) -> list[tuple[Message, float]]:
        """Those of these messages, all of one queue, that still wait in it."""
        values = {"queue_name": some[0].queue, "most": len(some)} | id_rows(m.id for m in some)
        return sorted(self._take(self._take_again, values), key=lambda each: each[0].run_id)

    def take_notices(self, most: int) -> list[Notice]:
        """They come up again, after a pause, until they are dropped."""
        rows = self._execute(self._take_ready, {"queue_name": NOTICES, "most": most})
        return [records.NOTICE.load(body) for body, _ in rows]

    def take_letters(self, most: int) -> list[Letter]:
        rows = self._execute(self._take_ready, {"queue_name": LETTERS, "most": most})
        return [records.LETTER.load(body) for body, _ in rows]

    def take_committed_letters(self, ids: Sequence[str]) -> list[Letter]:
        rows = self._execute(self._take_named, {"most": len(ids), **id_rows(ids)})
        return [records.LETTER.load(body) for body, _ in rows]

    def post(self, letters: Sequence[Letter], execute: Execute) -> None:
        execute(self._post, as_rows(letters=[letter_row(each) for each in letters]))

    def hold_back(self, message_id: str, task: str, execute: Execute | None = None) -> None:
        """Out of its queue, so that it is not taken for lost and sent again."""
        (execute or self._execute)(self._hold_back, {"to": GATED + task, **id_rows([message_id])})

    def let_through(self, task: str, most: int) -> list[tuple[Message, float]]:
        """Puts those that have been held back longest in their queues again."""
        values, by_queue = {"queue_name": GATED + task}, defaultdict[str, list[str]](list)
        for [body] in self._execute(self._first, {**values, "most": most}):
            message = records.MESSAGE.load(body)
            by_queue[message.queue].append(message.id)
        return [
            each
            for queue, ids in by_queue.items()
            for each in self._take(self._move, {**values, "to": queue, **id_rows(ids)})
        ]

    def hurry(self, ids: Sequence[str]) -> None:
        """Leaves them to the next sweep."""
        self._execute(self._hurry, id_rows(ids))

    def drop(self, ids: Sequence[str]) -> None:
        self._execute(self._drop, id_rows(ids))

    def mark_unsent(self, ids: Sequence[str], execute: Execute | None = None) -> None:
        (execute or self._execute)(self._mark, id_rows(ids))

    def _take(self, statement: Any, values: dict[str, Any]) -> list[tuple[Message, float]]:
        return [(records.MESSAGE.load(body), at) for body, at in self._execute(statement, values)]


def letter_row(letter: Letter) -> dict[str, str]:
    return {"id": letter.id, "queue": LETTERS, "body": records.LETTER.dump(letter)}
