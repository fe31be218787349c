"""Delivers letters: at once after their commit, and from the sweep if that did not happen."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from threading import Lock, Thread
from time import monotonic
from typing import TYPE_CHECKING

from sagas.core.decide import deciding
from sagas.core.errors import NotFound
from sagas.core.events import Errand, Letter
from sagas.runtime import gating
from sagas.runtime.dispatch import LINGER
from sagas.runtime.links import Committed
from sagas.runtime.logs import log_error
from sagas.store.database import UNAVAILABLE, executing

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine

BATCH = 500
SECONDS = 1  # one letter may lead to the next, and the caller may be a web request


class Courier:
    """Admissions to locks take turns, so in a burst one thread brings all that this process has.

    Otherwise the caller does: a script may end next, and can then no longer start a thread.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._lock = engine, Lock()
        self._waiting: list[Letter] = []
        self._thread: Thread | None = None
        self._delivered_at = -inf

    def deliver(self, letters: Sequence[Letter]) -> None:
        with self._lock:
            if self._thread or monotonic() - self._delivered_at < LINGER:
                self._waiting += (each for each in letters if each.errand is Errand.LOCKS)
                letters = [each for each in letters if each.errand is not Errand.LOCKS]
            if self._waiting and not self._thread:
                self._thread = Thread(target=self._serve, name="sagas-courier", daemon=True)
                self._thread.start()
        deliver(self._engine, letters)
        self._delivered_at = monotonic()

    def finish(self) -> None:
        if thread := self._thread:
            thread.join(2 * SECONDS)

    def _serve(self) -> None:
        while True:
            with self._lock:
                letters, self._waiting = self._waiting, []
                if not letters:
                    self._thread = None
                    return
            try:
                deliver(self._engine, letters)
            except Exception as error:
                log_error("letters were left to the sweep", error)


def deliver(engine: "Engine", letters: Sequence[Letter]) -> None:
    out_of_time = monotonic() + SECONDS
    with suppress(*UNAVAILABLE):
        while letters:
            following, late = [], []
            for batch in _batches(letters):
                if monotonic() < out_of_time:
                    following += _deliver_batch(engine, batch)
                else:
                    late += batch
            if late:
                engine.store.outbox.hurry([each.id for each in late])
            letters = following


def _batches(letters: Sequence[Letter]) -> Iterator[list[Letter]]:
    for errand in Errand:
        alike = [each for each in letters if each.errand is errand]
        size = BATCH if errand in (Errand.LOCKS, Errand.ADMIT) else 1
        yield from (alike[first : first + size] for first in range(0, len(alike), size))


def _deliver_batch(engine: "Engine", batch: list[Letter]) -> list[Letter]:
    """Returns the letters that follow."""
    act = {Errand.LOCKS: _follow_locks, Errand.VACATE: _vacate}.get(batch[0].errand, _tell_runs)
    try:
        following = act(engine, batch)
    except UNAVAILABLE:
        raise
    except Exception as error:
        if len(batch) > 1:  # one damaged run must not hold up the others
            return [each for letter in batch for each in _deliver_batch(engine, [letter])]
        log_error(f"cannot deliver a letter about run {batch[0].run_id}", error)
        return []
    engine.store.outbox.drop([each.id for each in batch])
    return following


def _follow_locks(engine: "Engine", batch: list[Letter]) -> list[Letter]:
    store = engine.store
    with store.database.transaction() as connection:
        store.locks.take_turn(execute := executing(connection))
        runs = [each.run for each in store.reads.load([each.run_id for each in batch], execute)]
        admissions = [
            Letter(f"{run_id}:admit:{tenure}", Errand.ADMIT, run_id, tenure=tenure)
            for run_id, tenure in store.locks.follow(execute, runs).items()
        ]
        if admissions:
            store.outbox.post(admissions, execute)
    return admissions


def _vacate(engine: "Engine", batch: list[Letter]) -> list[Letter]:
    for letter in batch:
        engine.store.gates.vacate(letter.token)
        gating.let_through(engine, letter.subject, 1)
    return []


def _tell_runs(engine: "Engine", batch: list[Letter]) -> list[Letter]:
    by_run = {each.run_id: each for each in batch}
    known = engine.store.reads.load(list(by_run)) if len(batch) > 1 else []
    saved = engine.commit_together([(each, deciding(by_run[each.run.id])) for each in known])
    committed = [Committed.of(*each) for each in saved.values()]
    try:
        for letter in batch:
            if letter.run_id not in saved or letter is not by_run[letter.run_id]:
                with suppress(NotFound):  # pruned
                    committed.append(Committed.of(*engine.commit(letter.run_id, deciding(letter))))
    finally:
        engine.send(committed)
    return [letter for each in committed for letter in each.effects.letters]
