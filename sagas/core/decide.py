"""The one way in which a run changes."""

from msgspec.structs import replace

from sagas.core import (
    children,
    choreography,
    claims,
    evidence,
    keys,
    locks,
    repairs,
    replies,
    signals,
    stopping,
    voids,
)
from sagas.core.advance import advance, stranded_at
from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import (
    Answer,
    Cancel,
    ClaimRequested,
    Effects,
    Emit,
    Event,
    FinishRequested,
    InternalMessage,
    MessageKind,
    Offer,
    Outcome,
    ReconcileResult,
    Reply,
    Report,
    Resolve,
    RetryRequested,
    Signal,
    Start,
    Tick,
    WakeRequested,
    Work,
)
from sagas.core.run import RunState
from sagas.core.state import Attempt, Cause, Claim, Operation

_OF_EVERY_RUN = {Start, ClaimRequested, Report}


def decide(
    run: RunState, event: Event, now: float, offer: Offer | None = None
) -> tuple[RunState, Effects]:
    if run.progress.pruned:
        if isinstance(event, ClaimRequested | Report | ReconcileResult | InternalMessage | Tick):
            return run, Effects()
        raise Refused(f"the run was {run.state}, and has been pruned")
    draft = Draft(run, now)
    if run.plan.deadline is not None:
        stopping.check_deadline(draft)
    match event:
        case Report() | ReconcileResult():
            if event.operation not in run.operations:
                return run, Effects()
            if event.answer.outcome is not Outcome.HANDED_BACK:
                draft.offer = offer
            _hear(draft, event)
        case ClaimRequested():
            if is_queued(run, event):
                claims.take(draft, event)
            elif not claims.extend(draft, event):
                return run, Effects()
        case Start():
            draft.note("started")
        case Reply():
            replies.reply(draft, event)
        case Emit():
            choreography.emit(draft, event)
        case Signal():
            signals.receive(draft, event)
        case InternalMessage(kind=MessageKind.NEWS):
            children.hear(draft, event)
        case InternalMessage(kind=MessageKind.UNDO):
            stopping.undo_for_parent(draft, event)
        case InternalMessage(kind=MessageKind.FINISH):
            stopping.finish_for_parent(draft)
        case InternalMessage(kind=MessageKind.ADMIT):
            locks.admit(draft, event)
        case Tick():
            draft.grace_until = event.grace_until
            if run.plan.flow:
                choreography.admit_subscribers(draft, event)
            for operation in draft.edit_live():
                evidence.silence(draft, operation, event)
                _watch_queue(draft, operation, event)
        case Cancel():
            stopping.cancel(draft, event)
        case FinishRequested():
            stopping.finish(draft, event)
        case WakeRequested():
            repairs.wake(draft, event)
        case RetryRequested():
            repairs.retry(draft, event)
        case Resolve():
            repairs.resolve(draft, event)
    advance(draft)
    if type(event) not in _OF_EVERY_RUN:
        voids.leave_to_newer_code(draft, isinstance(event, Tick))
        if isinstance(event, RetryRequested):
            repairs.check_retry_helped(draft)
    return draft.run, draft.effects()


def is_queued(run: RunState, work: Work | ClaimRequested) -> bool:
    known = run.operations.get(work.operation)
    queued = known.queued if known else None
    return queued is not None and (queued.lookup, queued.number) == (work.lookup, work.number)


def held(run: RunState, token: str) -> tuple[str, Claim] | None:
    for name in reversed(run.progress.live):  # a new claim is on one of the last
        if claim := run.operations[name].claim(token):
            return name, claim
    return None


def ending(operation: str, claim: Claim, answer: Answer) -> Report | ReconcileResult:
    if isinstance(claim, Attempt):
        return Report(operation, claim.token, answer)
    return ReconcileResult(operation, claim.token, claim.key, answer)


def _hear(draft: Draft, event: Report | ReconcileResult) -> None:
    not_entered = event.answer.outcome in (Outcome.HANDED_BACK, Outcome.UNBOUND)
    if not_entered and draft.plan.policy(event.operation).remote:
        replies.give_up_claim(draft, event.operation, event.token)
    if isinstance(event, Report):
        evidence.report(draft, event)
    else:
        evidence.finding(draft, event)


def _watch_queue(draft: Draft, operation: Operation, tick: Tick) -> None:
    queued = operation.queued
    if queued is None or draft.now < stranded_at(draft, operation, queued):
        return
    task = keys.task_name(draft.plan.saga, operation.name, queued.lookup)
    served = max(queued.since, tick.served.get((queued.queue, task), 0), tick.grace_until)
    tasks = (not queued.lookup and draft.plan.policy(operation.name).tasks) or (task,)
    since = draft.now if any(each in tick.held_back for each in tasks) else served
    operation.queued = queued = replace(queued, since=since)
    if draft.now >= stranded_at(draft, operation, queued):
        reason = f"no live worker has the handler {task} on the queue {queued.queue}"
        evidence.park(draft, operation, Cause.STRANDED, reason)
