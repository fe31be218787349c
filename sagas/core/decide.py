"""The one way in which a run changes."""

from dataclasses import replace
from typing import Any

from sagas.core import children, choreography, evidence, keys, locks, repairs, replies, signals
from sagas.core.advance import advance, stranded_at
from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import (
    Admission,
    Answer,
    Cancel,
    Effects,
    Emit,
    Errand,
    Event,
    Finding,
    Letter,
    Outcome,
    Renew,
    Reply,
    Report,
    Resolve,
    Signal,
    Start,
    Take,
    Tick,
)
from sagas.core.moves import Send, next_move
from sagas.core.state import Attempt, Cause, Claim, Operation, RunState

BARRIER_KEY_TTL = 1e10  # for good


def decide(run: RunState, event: Event, now: float) -> tuple[RunState, Effects]:
    if run.progress.pruned:
        if isinstance(event, Take | Report | Finding | Letter | Tick):
            return run, Effects()
        raise Refused(f"the run was {run.state}, and has been pruned")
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
        case Report() | Finding():
            if event.operation not in run.operations:
                return run, Effects()
            _hear(draft, event)
        case Reply():
            replies.reply(draft, event)
        case Emit():
            choreography.emit(draft, event)
        case Signal():
            signals.receive(draft, event)
        case Letter(errand=Errand.NEWS):
            children.hear(draft, event)
        case Letter(errand=Errand.UNDO):
            repairs.undo_for_parent(draft)
        case Letter(errand=Errand.ADMIT):
            locks.admit(draft, event)
        case Tick():
            if run.plan.flow:
                choreography.admit_subscribers(draft, event)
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


def held(run: RunState, token: str) -> tuple[str, Claim] | None:
    for operation in run.live():
        if claim := operation.claim(token):
            return operation.name, claim
    return None


def ending(operation: str, claim: Claim, answer: Answer) -> Report | Finding:
    if isinstance(claim, Attempt):
        return Report(operation, claim.token, answer)
    return Finding(operation, claim.token, claim.key, answer)


def _hear(draft: Draft, event: Report | Finding) -> None:
    not_entered = event.answer.outcome in (Outcome.HANDED_BACK, Outcome.UNBOUND)
    if not_entered and draft.plan.policy(event.operation).remote:
        replies.give_up_claim(draft, event.operation, event.token)
    if isinstance(event, Report):
        evidence.report(draft, event)
    else:
        evidence.finding(draft, event)


def _take(draft: Draft, event: Take) -> None:
    operation, now = draft.edit(event.operation), draft.now
    # The rules are applied again: time has passed, and this worker's code may be newer.
    move = next_move(draft.run, operation, now)
    if not isinstance(move, Send) or move.lookup != event.lookup or move.at > now:
        return
    lacks_barrier = not event.guarded and any(each.guarded for each in operation.in_doubt)
    if event.token in operation.heard or (lacks_barrier and not event.lookup):
        return
    policy = draft.plan.policy(operation.name)
    claim: dict[str, Any] = {
        "token": event.token,
        "number": event.number,
        "key": operation.key,
        "claimed_at": now,
        "deadline": now + policy.timeout,
        # Another service renews no lease, so its claim lasts until the deadline.
        "lease_until": now + (policy.timeout if policy.remote else event.lease),
        "quiet": operation.quiet_at(policy.settle) <= now,
    }
    if event.lookup:
        operation.lookup, operation.lookups = Claim(**claim), event.number
        operation.asked, operation.asked_at = operation.asked + 1, now
    else:
        key_ttl = (
            BARRIER_KEY_TTL if event.guarded else policy.key_ttl if policy.idempotent else None
        )
        claim |= {"key_ttl": key_ttl, "atomic": policy.atomic, "guarded": event.guarded}
        counted = policy.max_in_flight > 0
        operation.attempts.append(Attempt(**claim, settle=policy.settle, counted=counted))
        task = keys.task_name(draft.plan.saga, operation.name)
        message_id = keys.command_key(draft.run.id, operation.name, event.number)
        draft.claims = Admission(task, event.token, message_id, policy)
        operation.lookup, operation.asked, operation.lookup_at = None, 0, 0
    draft.note("asked" if event.lookup else "claimed", operation.name, len(operation.attempts))


def _watch_queue(draft: Draft, operation: Operation, tick: Tick) -> None:
    queued = operation.queued
    if queued is None or draft.now < stranded_at(draft, operation, queued):
        return
    task = keys.task_name(draft.plan.saga, operation.name, queued.lookup)
    served = max(queued.since, tick.served.get((queued.queue, task), 0), tick.grace_until)
    operation.queued = queued = replace(queued, since=draft.now if task in tick.gated else served)
    if draft.now >= stranded_at(draft, operation, queued):
        reason = f"no live worker has the handler {task} on the queue {queued.queue}"
        evidence.park(draft, operation, Cause.STRANDED, reason)
