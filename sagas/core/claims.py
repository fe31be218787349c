"""Queued work becomes a worker's claim."""

from math import inf
from operator import attrgetter

from sagas.core import keys
from sagas.core.draft import Draft
from sagas.core.events import Admission, ClaimRequested
from sagas.core.moves import Send, next_move
from sagas.core.state import Attempt, Claim, Operation, Queued, Standing

BARRIER_KEY_TTL = 1e10  # for good
KEPT_ATTEMPTS = 3
_kind = attrgetter(
    *("key", "key_ttl", "settle", "atomic", "guarded", "standing"),
    *("reported", "accepted", "answered", "replayed", "unfinished"),
)


def take(draft: Draft, event: ClaimRequested) -> None:
    operation = draft.edit(event.operation)
    # The rules are applied again: time has passed, and this worker's code may be newer.
    move = next_move(draft.run, operation, draft.now)
    if isinstance(move, Send) and move.lookup == event.lookup and move.at <= draft.now:
        _claim(draft, operation, event)


def take_up_offer(draft: Draft, operation: Operation, work: Queued) -> bool:
    """Whether the worker that is reporting has claimed this, so that it need not be queued."""
    offer, policy = draft.offer, draft.plan.policy(operation.name)
    if offer is None or policy.remote or policy.limited:
        return False
    if not offer.takes(work.queue, keys.task_name(draft.plan.saga, operation.name, work.lookup)):
        return False
    draft.offer = None
    event = ClaimRequested(operation.name, work.lookup, work.number, offer.token, offer.lease)
    return _claim(draft, operation, event)


def _claim(draft: Draft, operation: Operation, event: ClaimRequested) -> bool:
    if event.token in operation.heard:
        return False
    if operation.attempts and not event.lookup:
        if not event.guarded and any(each.guarded for each in operation.in_doubt):
            return False
        _leave_a_refused_key(operation)
    policy, now = draft.plan.policy(operation.name), draft.now
    # Another service renews no lease, so its claim lasts until the deadline.
    lease_until = now + (policy.timeout if policy.remote else event.lease)
    quiet = operation.quiet_at(policy.settle) <= now
    # A late error can put an attempt under an earlier key in doubt again.
    key = operation.in_doubt[0].key if event.lookup else operation.key
    claim = event.token, event.number, key, now, now + policy.timeout, lease_until, quiet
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
        draft.claims += (Admission(operation.name, task, event.token, policy),)
        _omit_a_repetition(operation)
        operation.lookup, operation.asked, operation.lookup_at = None, 0, 0
    draft.note("asked" if event.lookup else "claimed", operation.name, operation.attempt_count)
    return True


def _leave_a_refused_key(operation: Operation) -> None:
    """Only at a claim, so that an operation's key is one that it has been sent under."""
    refused = operation.having(Standing.NO_EFFECT)
    is_stuck = any(each.replayed and each.key == operation.key for each in refused)
    is_stuck = is_stuck or operation.voided_key == operation.key
    # Rule: a refused key is replaced only when no attempt is in doubt.
    if is_stuck and not operation.in_doubt:
        operation.key = operation.next_key


def _omit_a_repetition(operation: Operation) -> None:
    """Of three ended attempts that are alike, no rule learns anything from the middle one."""
    if len(operation.attempts) > KEPT_ATTEMPTS:
        first, middle, last = operation.attempts[-4:-1]
        ended = middle.reported and (middle.stopped_at or inf) <= (last.stopped_at or 0)
        # Patience with network errors is counted from the first attempt of a renewed budget.
        begins_budget = first.number <= operation.forgiven < middle.number
        if ended and not begins_budget and _kind(first) == _kind(middle) == _kind(last):
            del operation.attempts[-3]
            operation.omitted += 1
