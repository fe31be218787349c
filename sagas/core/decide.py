"""The one way in which a run changes."""

from dataclasses import replace
from typing import Any

from sagas.core import evidence, keys, repairs
from sagas.core.draft import Draft
from sagas.core.events import (
    Cancel,
    Effects,
    Event,
    Finding,
    Renew,
    Report,
    Resolve,
    Start,
    Take,
    Tick,
)
from sagas.core.flow import advance, stranded_at
from sagas.core.moves import Send, next_move
from sagas.core.state import Attempt, Cause, Claim, Operation, RunState


def decide(run: RunState, event: Event, now: float) -> tuple[RunState, Effects]:
    draft = Draft(run, now)
    match event:
        case Start():
            draft.note("started")
        case Take():
            known = run.operations.get(event.operation)
            queued = known and known.queued
            if not queued or (queued.lookup, queued.number) != (event.lookup, event.number):
                return run, Effects()
            _take(draft, event)
        case Report():
            evidence.report(draft, event)
        case Finding():
            evidence.finding(draft, event)
        case Tick():
            for operation in draft.edit_live():
                evidence.silence(draft, operation, event)
                _watch_queue(draft, operation, event)
        case Cancel():
            repairs.cancel(draft, event)
        case Renew():
            repairs.retry(draft, event)
        case Resolve():
            repairs.resolve(draft, event)
    advance(draft)
    if isinstance(event, Renew):
        repairs.check_retry_helped(draft)
    return draft.run, draft.effects()


def _take(draft: Draft, event: Take) -> None:
    operation, now = draft.edit(event.operation), draft.now
    # The rules are applied again: time has passed, and this worker's code may be newer.
    move = next_move(draft.run, operation, now)
    if not isinstance(move, Send) or move.lookup != event.lookup or move.at > now:
        return
    policy = draft.plan.policy(operation.name)
    claim: dict[str, Any] = {
        "token": event.token,
        "number": event.number,
        "key": operation.key,
        "claimed_at": now,
        "deadline": now + policy.timeout,
        "lease_until": now + event.lease,
        "quiet": operation.quiet_at(policy.settle) <= now,
    }
    if event.lookup:
        operation.lookup, operation.lookups = Claim(**claim), event.number
        operation.asked, operation.asked_at = operation.asked + 1, now
    else:
        key_ttl = policy.key_ttl if policy.idempotent else None
        attempt = Attempt(**claim, settle=policy.settle, key_ttl=key_ttl, atomic=policy.atomic)
        operation.attempts.append(attempt)
        operation.lookup, operation.asked, operation.lookup_at = None, 0, 0
    draft.note("asked" if event.lookup else "claimed", operation.name, len(operation.attempts))


def _watch_queue(draft: Draft, operation: Operation, tick: Tick) -> None:
    queued = operation.queued
    if queued is None or draft.now < stranded_at(draft, operation, queued):
        return
    task = keys.task_name(draft.plan.saga, operation.name, queued.lookup)
    served = max(queued.since, tick.served.get((queued.queue, task), 0), tick.grace_until)
    operation.queued = queued = replace(queued, since=served)
    if draft.now >= stranded_at(draft, operation, queued):
        reason = f"no live worker has the handler {task} on the queue {queued.queue}"
        evidence.park(draft, operation, Cause.STRANDED, reason)
