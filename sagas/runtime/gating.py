"""Holds work back for a pause or a limit. It waits in the outbox, and spends nothing there."""

import time
from typing import TYPE_CHECKING

from sagas.core.events import Admission
from sagas.store.commits import Change
from sagas.store.database import executing

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine

# Work is let through this long before a rate allows it, and its worker waits the rest. Otherwise
# the rate could be no finer than the sweeps.
LEAD = 0.5
BATCH = 500


class HeldBack(Exception):
    pass


def save_within_limits(engine: "Engine", change: Change, claim: Admission) -> dict[str, float]:
    """As a plain save: empty if the change must be decided again."""
    store = engine.store
    with store.database.transaction() as connection:
        execute = executing(connection)
        wait = store.gates.closed_for(claim, execute)
        if not wait:
            if saved := store.commits.save([change], execute):
                store.gates.occupy(claim, execute)
            return saved
        if wait > LEAD:
            store.outbox.hold_back(claim.message_id, claim.task, execute)
    if wait > LEAD:
        raise HeldBack
    time.sleep(wait)
    return {}


def let_through(engine: "Engine", task: str, most: int = BATCH) -> None:
    if room := int(min(most, engine.store.gates.room(task, LEAD))):
        engine.publish(engine.store.outbox.let_through(task, room))
