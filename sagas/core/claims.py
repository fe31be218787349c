"""Queued work becomes a worker's claim."""

from sagas.core import keys
from sagas.core.draft import Draft
from sagas.core.events import Admission, Take
from sagas.core.moves import Send, next_move
from sagas.core.state import Attempt, Claim, Operation, Queued

BARRIER_KEY_TTL = 1e10  # for good


def take(draft: Draft, event: Take) -> None:
    operation = draft.edit(event.operation)
    # The rules are applied again: time has passed, and this worker's code may be newer.
    move = next_move(draft.run, operation, draft.now)
    if isinstance(move, Send) and move.lookup == event.lookup and move.at <= draft.now:
        _claim(draft, operation, event)


def take_up_offer(draft: Draft, operation: Operation, work: Queued) -> bool:
    """Whether the worker that is reporting has claimed this, so that no message is needed."""
    offer, policy = draft.offer, draft.plan.policy(operation.name)
    if offer is None or policy.remote or policy.limited:
        return False
    if not offer.suits(draft.message(operation.name, work)):
        return False
    draft.offer = None
    event = Take(operation.name, work.lookup, work.number, offer.token, offer.lease)
    return _claim(draft, operation, event)


def _claim(draft: Draft, operation: Operation, event: Take) -> bool:
    lacks_barrier = not event.guarded and any(each.guarded for each in operation.in_doubt)
    if event.token in operation.heard or (lacks_barrier and not event.lookup):
        return False
    policy, now = draft.plan.policy(operation.name), draft.now
    # Another service renews no lease, so its claim lasts until the deadline.
    lease_until = now + (policy.timeout if policy.remote else event.lease)
    quiet = operation.quiet_at(policy.settle) <= now
    claim = event.token, event.number, operation.key, now, now + policy.timeout, lease_until, quiet
    if event.lookup:
        operation.lookup, operation.lookups = Claim(*claim), event.number
        operation.asked, operation.asked_at = operation.asked + 1, now
    else:
        key_ttl = policy.key_ttl if policy.idempotent else None
        attempt = Attempt(
            *claim,
            settle=policy.settle,
            key_ttl=BARRIER_KEY_TTL if event.guarded else key_ttl,
            atomic=policy.atomic,
            counted=policy.max_in_flight > 0,
            guarded=event.guarded,
        )
        operation.attempts.append(attempt)
        task = keys.task_name(draft.plan.saga, operation.name)
        message_id = keys.command_key(draft.run.id, operation.name, event.number)
        draft.claims = Admission(task, event.token, message_id, policy)
        operation.lookup, operation.asked, operation.lookup_at = None, 0, 0
    draft.note("asked" if event.lookup else "claimed", operation.name, len(operation.attempts))
    return True
