"""Publishes what a SQLAlchemy transaction wrote, once the database shows it.

SQLAlchemy announces a commit just before it happens, and a savepoint may have been rolled back.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import TYPE_CHECKING

from sagas.runtime import letters
from sagas.runtime.dispatch import LINGER
from sagas.runtime.links import Committed
from sagas.runtime.logs import log_error, log_transitions
from sagas.store.database import UNAVAILABLE

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine

FIRST_PAUSE = 0.002
PATIENCE = 0.5  # then it is left to the sweep


class AwaitingCommit:
    def __init__(self, engine: "Engine") -> None:
        self._engine, self._lock, self._looking = engine, Lock(), False
        self._messages: dict[str, tuple[float, Committed]] = {}
        self._letters: dict[str, tuple[float, Committed]] = {}

    def add(self, committed: Sequence[Committed]) -> None:
        until = time.monotonic() + PATIENCE
        with self._lock:
            for each in committed:
                self._messages |= {message.id: (until, each) for message in each.effects.send}
                self._letters |= {letter.id: (until, each) for letter in each.effects.letters}
            if not self._looking and (self._messages or self._letters):
                self._looking = True
                Thread(target=self._look, name="sagas-after-commit", daemon=True).start()

    def _look(self) -> None:
        pause = FIRST_PAUSE
        while True:
            time.sleep(pause)
            pause = min(2 * pause, LINGER)  # in a burst, this also gathers batches
            with self._lock:
                messages, mail = dict(self._messages), list(self._letters)
            found: set[str] = set()
            try:
                with suppress(*UNAVAILABLE):
                    found = self._publish(messages, mail)
            except Exception as error:
                log_error("cannot publish after a commit", error)
            with self._lock:
                now = time.monotonic()
                for awaited in (self._messages, self._letters):
                    for id in [id for id in awaited if id in found or awaited[id][0] < now]:
                        del awaited[id]
                if not (self._messages or self._letters):
                    self._looking = False
                    return

    def _publish(self, messages: dict[str, tuple[float, Committed]], mail: list[str]) -> set[str]:
        engine, outbox = self._engine, self._engine.store.outbox
        taken = outbox.take_committed(list(messages)) if messages else []
        for each in {id(found): found for found in (messages[m.id][1] for m, _ in taken)}.values():
            log_transitions(each.run, each.effects)
        engine.publish(taken)
        letters.deliver(engine, posted := outbox.take_committed_letters(mail) if mail else [])
        return {message.id for message, _ in taken} | {letter.id for letter in posted}
