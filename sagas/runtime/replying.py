"""Finds the operation that an idempotency key belongs to, and gives it a reply."""

from collections.abc import Callable
from hashlib import sha256

from sagas.core import keys
from sagas.core.errors import NotFound
from sagas.core.events import Answer, Reply
from sagas.core.shelf import whole
from sagas.core.state import RunState
from sagas.runtime.links import Link


def reply(link: Link, key: str, id: str, answer: Callable[[RunState, str], Answer]) -> bool:
    """Returns whether it was news. `answer` takes the run and the operation's name."""
    engine = link.engine
    ids = engine.store.reads.beginning_with(key[: keys.SHARED_PREFIX], link.execute)
    for snapshot in engine.store.reads.load(ids, link.execute):
        run = snapshot.run
        for name, operation in whole(run.operations).items():
            for generation in {attempt.key for attempt in operation.attempts}:
                if keys.idempotency_key(run.id, name, generation) == key:
                    event = Reply(name, generation, short(id), answer(run, name), not id.strip())
                    history = engine.apply(run.id, event, link)[1].history
                    return any(each.event.startswith("replied_") for each in history)
    raise NotFound(f"no operation has been sent under the key {key}")


def short(id: str) -> str:
    """A sender's id, in a size and alphabet that is safe to store and show."""
    return sha256(id.encode(errors="replace")).hexdigest()[:16]
