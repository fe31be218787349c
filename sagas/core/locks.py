"""A run's side of its locks. The store keeps the queue, and admits a run to all of them at once."""

from sagas.core.draft import Draft
from sagas.core.events import InternalMessage, MessageKind
from sagas.core.run import Locking
from sagas.core.state import State


def admit(draft: Draft, message: InternalMessage) -> None:
    progress = draft.progress
    if progress.locking is Locking.WAITING and message.tenure == progress.tenure:
        progress.locking = Locking.HOLDING
        draft.note("locked")


def follow_state(draft: Draft) -> None:
    """A parked run keeps what it has. One that reopens queues again."""
    run, progress = draft.run, draft.progress
    ended, released = (
        run.state in (State.COMPLETED, State.FAILED),
        progress.locking is Locking.RELEASED,
    )
    if ended and not released:
        progress.locking = Locking.RELEASED
    elif released and not ended and run.state is not State.MANUAL_INTERVENTION:
        progress.locking, progress.tenure = Locking.WAITING, progress.tenure + 1
    else:
        return
    message_id = f"{run.id}:{progress.locking}:{progress.tenure}"
    draft.messages.append(InternalMessage(message_id, MessageKind.LOCKS, run.id))
