"""Turns the outbox's messages into the broker's: commands get data, and a burst is batched."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import Lock, Timer
from time import monotonic
from typing import TYPE_CHECKING

from sagas.core.events import Message
from sagas.runtime.pace import ROUND
from sagas.runtime.publisher import Parcel
from sagas.runtime.remote.commands import compose
from sagas.store.database import UNAVAILABLE, Execute

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine

Stamped = tuple[Message, float]  # with the time of its commit

# Once a process has sent BURST times within LINGER, what can be batched waits that long for more.
BURST = 8
LINGER = 0.04


class Dispatcher:
    def __init__(self, engine: "Engine") -> None:
        self._engine, self._lock = engine, Lock()
        self._recent: deque[float] = deque([-LINGER], maxlen=BURST)
        self._lingering: list[Stamped] = []

    def publish(
        self, messages: Sequence[Stamped], execute: Execute | None, most: int | None
    ) -> None:
        self._recent.append(now := monotonic())
        in_burst = now - self._recent[0] <= LINGER
        if most or len(messages) > 1 or not in_burst or self._batch_size(messages[0][0]) < BURST:
            self._send(messages, execute, most)
            return
        with self._lock:
            self._lingering += messages
            if len(self._lingering) == 1:
                timer = Timer(LINGER, self.flush)
                timer.daemon = True
                timer.start()

    def flush(self) -> None:
        with self._lock:
            messages, self._lingering = self._lingering, []
        if messages:
            self._send(messages, None, None)

    def _send(self, messages: Sequence[Stamped], execute: Execute | None, most: int | None) -> None:
        engine, commands = self._engine, {}
        if remote := [message for message, _ in messages if message.remote]:
            with suppress(*UNAVAILABLE):
                commands = compose(engine, remote)
        ready = [each for each in messages if not each[0].remote or each[0].id in commands]
        lost = [each for each in remote if each.id not in commands]
        lost += engine.publisher.send(list(self._parcels(ready, most)), commands)
        if lost:
            with suppress(*UNAVAILABLE):  # unmarked, they are still found, only later
                engine.store.outbox.mark_unsent([message.id for message in lost], execute)

    def _parcels(self, messages: Sequence[Stamped], most: int | None) -> Iterator[Parcel]:
        """A batch holds one task, and each run once."""
        filling: dict[tuple[str, str], tuple[dict[str, Message], float]] = {}
        for message, sent_at in messages:
            if not message.batchable:
                yield [message], sent_at
                continue
            kind = message.task, message.queue
            batch, first_sent_at = filling.setdefault(kind, ({}, sent_at))
            if batch.setdefault(message.run_id, message) is not message:
                yield [message], sent_at
            if len(batch) >= (most or self._batch_size(message)):
                del filling[kind]
                yield list(batch.values()), first_sent_at
        yield from ((list(batch.values()), sent_at) for batch, sent_at in filling.values())

    def _batch_size(self, message: Message) -> int:
        return self._engine.handler_pace.fitting(message.task, ROUND) if message.batchable else 1
