"""Finds the operation that an idempotency key belongs to, and gives it a reply."""

from collections.abc import Callable, Iterable
from hashlib import sha256

from sagas.core import keys
from sagas.core.errors import NotFound
from sagas.core.events import Answer, Reply
from sagas.core.run import RunState
from sagas.core.state import Operation
from sagas.runtime.unit_of_work import UnitOfWork


def reply(unit: UnitOfWork, key: str, id: str, answer: Callable[[RunState, str], Answer]) -> bool:
    """Returns whether it was news. `answer` takes the run and the operation's name."""
    reads = unit.engine.store.reads
    ids = reads.beginning_with(key[: keys.SHARED_PREFIX], unit.execute)
    runs = [each.run for each in reads.load(ids, unit.execute).values()]
    # An operation that waits for its reply is loaded with its run, unlike the finished items.
    for is_whole in (False, True):
        for run in runs:
            operations = reads.whole(run, unit.execute) if is_whole else run.operations
            for name, operation in operations.items():
                for generation in _generations(operation):
                    if keys.idempotency_key(run.id, name, generation) == key:
                        event = Reply(
                            name, generation, short(id), answer(run, name), not id.strip()
                        )
                        history = unit.apply(run.id, event).effects.history
                        return any(each.event.startswith("replied_") for each in history)
    raise NotFound(f"no operation has been sent under the key {key}")


def _generations(operation: Operation) -> Iterable[int]:
    """Newest first. The attempts of earlier rounds are not kept."""
    sent = {attempt.key for attempt in operation.attempts}
    return range(max(sent), -1, -1) if sent and operation.round > 1 else sent


def short(id: str) -> str:
    """A sender's id, in a size and alphabet that is safe to store and show."""
    return sha256(id.encode(errors="replace")).hexdigest()[:16]
