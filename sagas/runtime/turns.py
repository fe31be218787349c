"""Works off a message that names many runs one run at a time, each claimed only in its turn.

In a threads pool, idle threads take turns too. What has not begun in time goes back to the broker.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from threading import Timer
from time import monotonic

from sagas.core.decide import is_queued
from sagas.core.events import Message
from sagas.runtime import in_place
from sagas.runtime.engine import Engine
from sagas.runtime.execution import IN_PLACE_SECONDS, Delivery, Received
from sagas.runtime.logs import log_error
from sagas.runtime.pace import TOO_LONG
from sagas.store.reads import Snapshot

# Of a threads pool, oldest first. Its helpers go on from one to the next, so that the pool begins
# another message only when these have run out.
_open: dict["Turns", None] = {}


def _help() -> None:
    while turns := next((each for each in list(_open) if each.waiting), None):
        turns.take()


class Turns:
    def __init__(self, engine: Engine, received: Received) -> None:
        self._engine, self._received, self._host = engine, received, received.host
        # Among threads, a run waits only while the whole pool is busy.
        self._seconds = IN_PLACE_SECONDS if self._host.threads else TOO_LONG
        self.waiting: deque[tuple[Message, Snapshot]] = deque()

    def work(self, messages: Sequence[Message]) -> None:
        engine = self._engine
        size = engine.turn_pace.fitting(messages[0].task, self._host.slots * self._seconds / 2)
        kept = len(messages) if len(messages) <= 2 * size else size
        engine.pass_on(messages[kept:], most=size)
        by_run = {each.run_id: each for each in messages[:kept]}
        for known in sorted(engine.store.reads.load(list(by_run)), key=lambda each: each.run.id):
            if is_queued(known.run, message := by_run[known.run.id]):
                self.waiting.append((message, known))
        timer = Timer(self._seconds, self._give_up)
        timer.daemon = True
        timer.start()
        _open[self] = None
        try:
            self.take()
        finally:
            del _open[self]
            timer.cancel()

    def take(self) -> None:
        helper = self._host.threads
        for message, known in self._next():
            if self._host.stopping:
                self.waiting.appendleft((message, known))
                self._give_up()
                return
            if helper and self.waiting:
                with suppress(RuntimeError):  # the pool has shut down
                    helper.submit(_help)
                helper = None
            began = monotonic()
            with closing(Delivery(self._engine, self._received)) as delivery:
                try:
                    if job := delivery.take(message, known):
                        in_place.go_on(delivery, job)
                        self._engine.turn_pace.note(message.task, monotonic() - began)
                except Exception as error:
                    log_error(f"run={message.run_id} was abandoned to the sweeper", error)

    def _give_up(self) -> None:
        """Singly, so that every idle worker gets its share."""
        self._engine.pass_on([message for message, _ in self._next()], most=1)

    def _next(self) -> Iterator[tuple[Message, Snapshot]]:
        with suppress(IndexError):
            while True:
                yield self.waiting.popleft()
