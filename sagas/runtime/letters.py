"""Delivers letters: at once after their commit, and from the sweep if that did not happen."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from sagas.core.decide import deciding
from sagas.core.errors import NotFound
from sagas.core.events import Errand, Letter
from sagas.runtime import gating
from sagas.runtime.links import Committed
from sagas.runtime.logs import log_error
from sagas.store.database import UNAVAILABLE, executing

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine

BATCH = 500
SECONDS = 1  # one letter may lead to the next, and the caller may be a web request


def deliver(engine: "Engine", letters: Sequence[Letter]) -> None:
    pending, out_of_time = deque(letters), monotonic() + SECONDS
    with suppress(*UNAVAILABLE):
        while pending and monotonic() < out_of_time:
            batch = [pending.popleft()]
            while pending and batch[0].errand is pending[0].errand is Errand.LOCKS:
                batch.append(pending.popleft())
                if len(batch) == BATCH:
                    break
            try:
                pending += _act_on(engine, batch)
                engine.store.outbox.drop([each.id for each in batch])
            except UNAVAILABLE:
                raise
            except Exception as error:
                log_error(f"cannot deliver a letter about run {batch[0].run_id}", error)
        if pending:
            engine.store.outbox.hurry([each.id for each in pending])


def _act_on(engine: "Engine", batch: list[Letter]) -> Sequence[Letter]:
    """Returns the letters that follow."""
    letter, store = batch[0], engine.store
    if letter.errand is Errand.LOCKS:
        with store.database.transaction() as connection:
            store.locks.take_turn(execute := executing(connection))
            runs = store.reads.load([each.run_id for each in batch], execute)
            admissions = [
                Letter(f"{run_id}:admit:{tenure}", Errand.ADMIT, run_id, tenure=tenure)
                for run_id, tenure in store.locks.follow(
                    execute, [each.run for each in runs]
                ).items()
            ]
            if admissions:
                store.outbox.post(admissions, execute)
        return admissions
    if letter.errand is Errand.VACATE:
        store.gates.vacate(letter.token)
        gating.let_through(engine, letter.subject, 1)
        return ()
    try:
        snapshot, effects = engine.commit(letter.run_id, deciding(letter))
    except NotFound:  # pruned
        return ()
    engine.send([Committed.of(snapshot, effects)])
    return effects.letters
