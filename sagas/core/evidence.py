"""What reports, lookups and silence prove about an operation."""

from math import inf
from zlib import crc32

from msgspec.structs import replace

from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import (
    EFFECTS,
    REFUSALS,
    Answer,
    Outcome,
    ReconcileResult,
    Report,
    TaskRetry,
    Tick,
)
from sagas.core.moves import is_out_of_attempts
from sagas.core.state import Attempt, Cause, Child, Hold, Operation, Phase, Refusal, Standing

MAX_LOOKUP_DELAY = 60
_WITH_OTHER_WAIT = (Outcome.AGAIN, Outcome.ACCEPTED)  # their `after` is not for the next lookup
_KEPT_BY_A_BARRIER = (*EFFECTS, *REFUSALS, Outcome.TRY_AGAIN)


def report(draft: Draft, event: Report) -> None:
    operation, answer = draft.edit(event.operation), event.answer
    attempt = operation.claim(event.token)
    if not isinstance(attempt, Attempt) or attempt.reported:
        return
    same_effect = attempt.guarded and operation.phase is Phase.DONE
    if attempt.answered and (same_effect or answer.outcome is not Outcome.DONE):
        attempt.replayed = answer.new_key
        draft.note(answer.outcome, operation.name, attempt.number, "its outcome was already known")
        attempt.reported, attempt.stopped_at = True, attempt.stopped_at or draft.now
        return
    late = attempt.standing is not Standing.RUNNING and not attempt.answered
    if attempt.atomic and answer.outcome is Outcome.DONE:
        # Rule: a revoked atomic attempt cannot commit.
        if late or draft.now > attempt.deadline:
            raise Refused("the attempt was revoked, so its transaction must not commit")
    elif attempt.atomic and answer.outcome is Outcome.UNKNOWN:
        answer = replace(answer, outcome=Outcome.TRY_AGAIN)
    if answer.task_retry is TaskRetry.EXHAUSTED:
        operation.excused = 0
    if _gives_up_unfinished(draft, operation, answer):
        answer = replace(answer, outcome=Outcome.UNKNOWN)
    draft.note(f"late_{answer.outcome}" if late else answer.outcome, operation.name,
               attempt.number, answer.reason, error=answer.error)  # fmt: skip
    attempt.reported, operation.progress = True, answer.progress or operation.progress
    if attempt.stopped_at is None or answer.outcome in (Outcome.DONE, Outcome.UNKNOWN):
        attempt.stopped_at = draft.now
    if operation.phase is not Phase.OPEN and draft.plan.never_parks(operation.name):
        return
    reconsider(draft, operation)
    if attempt.guarded and answer.outcome in _KEPT_BY_A_BARRIER:
        _fence_earlier(draft, operation, attempt)
    match answer.outcome:
        case Outcome.DONE:
            _succeeded(draft, operation, attempt, answer)
        case Outcome.UNKNOWN:
            _errored(draft, operation, attempt, answer.reason, answer.after)
            _excuse(draft, operation, answer)
        case Outcome.ACCEPTED:
            attempt.replayed, operation.data = answer.new_key, answer.data or operation.data
            _accepted(draft, operation, attempt, answer.after or 0)
        case Outcome.REJECTED | Outcome.AGAIN:
            attempt.replayed = answer.new_key
            _rejected(draft, operation, attempt, answer)
        case Outcome.TRY_AGAIN | Outcome.NOT_DONE:
            attempt.standing, attempt.replayed = Standing.NO_EFFECT, answer.new_key
            attempt.unfinished = answer.task_retry is TaskRetry.UNFINISHED
            operation.excused += answer.task_retry is not None
            _excuse(draft, operation, answer)
            # Rule: TryAgain only backs off, and does not speak for another attempt.
            back_off(draft, operation, answer.reason, answer.after)
        case Outcome.UNBOUND | Outcome.HANDED_BACK:
            _not_entered(draft, operation, attempt, answer)


def finding(draft: Draft, event: ReconcileResult) -> None:
    operation, answer = draft.edit(event.operation), event.answer
    lookup = operation.claim(event.token)
    if lookup is None and (answer.outcome is not Outcome.DONE or operation.phase is Phase.DONE):
        return  # a repeat, or a lookup that was given up and proves nothing
    if lookup:
        _end_lookup(draft, operation, None if answer.outcome in _WITH_OTHER_WAIT else answer.after)
    denies = answer.outcome in (Outcome.NOT_DONE, *REFUSALS)
    # Rule: a reconciler's NotDone is believed only when quiet.
    too_early = denies and not (lookup and lookup.quiet)
    detail = "ignored, since the request may still take effect" if too_early else answer.reason
    draft.note(
        f"found_{answer.outcome}",
        operation.name,
        operation.attempt_count,
        detail,
        error=answer.error,
    )
    if operation.phase is Phase.DONE or too_early:
        return
    if operation.phase is Phase.FAILED and draft.plan.never_parks(operation.name):
        return
    if answer.outcome is Outcome.DONE:
        found_done(draft, operation, answer, event.key)
    elif denies:
        judge_not_done(operation, event.key)
        # The handler's own word says more: its code, and whether another round follows.
        if answer.outcome in REFUSALS and event.key == operation.key and not operation.refusal:
            refuse(operation, answer)
    elif answer.outcome is Outcome.ACCEPTED:
        _found_accepted(draft, operation, answer, event.key)
    elif answer.outcome is Outcome.UNBOUND:
        park(draft, operation, Cause.UNBOUND, f"its reconciler cannot be called: {answer.reason}")


def silence(draft: Draft, operation: Operation, tick: Tick) -> None:
    """Deadlines and leases. Only the sweeper knows the leases, so only a tick comes here."""
    for claim in (*operation.attempts, operation.lookup):
        if claim is None or (isinstance(claim, Attempt) and claim.stopped_at is not None):
            continue
        renewed = tick.leases.get(claim.token, 0)
        claim.lease_until = max(claim.lease_until, renewed, tick.grace_until)
        lapsed, overdue = draft.now >= claim.lease_until, draft.now >= claim.deadline
        if not (lapsed or overdue) or draft.now < tick.grace_until:
            continue
        reason = "its deadline passed" if overdue else "its worker stopped renewing the lease"
        if isinstance(claim, Attempt) and claim.accepted:
            reason = "no reply came in time"
        if not isinstance(claim, Attempt):
            draft.note("found_unknown", operation.name, operation.attempt_count, reason)
            _end_lookup(draft, operation, None)
            continue
        # Rule: a silent attempt stops only past both its lease and its deadline.
        if claim.atomic or (lapsed and overdue):
            claim.stopped_at = draft.now
        if claim.standing is Standing.RUNNING:
            draft.note(
                "revoked" if claim.atomic else "unknown", operation.name, claim.number, reason
            )
            # Rule: a silent attempt is unknown, unless it is atomic.
            claim.standing = Standing.NO_EFFECT if claim.atomic else Standing.UNKNOWN
            operation.waiting_since = draft.now
            back_off(draft, operation, reason)


def found_done(draft: Draft, operation: Operation, answer: Answer, key: int) -> None:
    """The provider says that the key has an effect, whichever attempt made it."""
    reconsider(draft, operation)
    if any(attempt.key > key for attempt in operation.attempts):
        dispute(operation, "a request under an earlier key took effect")
    finish(draft, operation, answer, key)


def finish(draft: Draft, operation: Operation, answer: Answer, key: int) -> None:
    operation.phase, operation.key, operation.emits = Phase.DONE, key, answer.emits
    operation.result, operation.reason, operation.lookup = answer.value, "", None
    operation.shape = answer.shape or operation.shape
    operation.finishes |= answer.finishes  # also when an operator has to supply its result
    if operation.hold and operation.hold.cause is not Cause.DISPUTED:
        operation.hold = None
    if answer.value is None and not draft.plan.never_parks(operation.name):
        reason = f"it took effect, but its result cannot be stored: {answer.reason}"
        park(draft, operation, Cause.UNSTORABLE, reason)


def judge_not_done(operation: Operation, key: int | None = None) -> None:
    """The attempts under that key, or else all."""
    for attempt in operation.having(Standing.UNKNOWN):
        if key in (None, attempt.key):
            attempt.standing = Standing.JUDGED


def refuse(operation: Operation, answer: Answer) -> None:
    """It fails or ends its round, once no attempt is in doubt."""
    again = (answer.after or 0) if answer.outcome is Outcome.AGAIN else None
    has_details = answer.code or answer.data or again is not None
    operation.rejection = answer.reason
    operation.refusal = Refusal(answer.code, answer.data, again) if has_details else None


def fail(draft: Draft, operation: Operation, reason: str, code: str | None = None) -> None:
    operation.phase, operation.reason, operation.lookup = Phase.FAILED, reason, None
    if code is not None:
        operation.refusal = Refusal(code)
    draft.note("gave_up", operation.name, operation.attempt_count or None, reason)


def park(draft: Draft, operation: Operation, cause: Cause, reason: str) -> None:
    if draft.plan.never_parks(operation.name):
        fail(draft, operation, reason, "")
    elif operation.hold is None:
        operation.hold = Hold(cause, reason)


def release(draft: Draft, operation: Operation) -> None:
    """Unparks it, and ends its waits. `advance` parks it again if need be."""
    operation.hold, operation.waiting_since = None, draft.now
    operation.asked = 0
    operation.attempt_at = operation.lookup_at = 0


def _gives_up_unfinished(draft: Draft, operation: Operation, answer: Answer) -> bool:
    """Running out of attempts says nothing about what a task began before it polled."""
    if answer.outcome in EFFECTS or not operation.is_unfinished:
        return False
    if answer.task_retry:
        return answer.task_retry is TaskRetry.EXHAUSTED
    is_last = is_out_of_attempts(operation, draft.plan.policy(operation.name))
    return is_last and answer.outcome in (Outcome.TRY_AGAIN, Outcome.NOT_DONE)


def _succeeded(draft: Draft, operation: Operation, attempt: Attempt, answer: Answer) -> None:
    # Rule: a late success beside another attempt parks.
    if _may_be_second_effect(operation, attempt, draft.now) and not draft.plan.never_parks(
        operation.name
    ):
        dispute(operation, f"attempt {attempt.number} succeeded, and another may have too")
    attempt.standing = Standing.DONE
    if answer.child:
        operation.child = Child(answer.child)
    elif operation.result is None:
        finish(draft, operation, answer, attempt.key)


def _errored(
    draft: Draft, operation: Operation, attempt: Attempt, reason: str, after: float | None = None
) -> None:
    lands_by = draft.now + attempt.settle
    if operation.phase is Phase.DONE:
        contradicts = _may_be_second_effect(operation, attempt, lands_by)
    else:
        # A lookup would find one effect, and could not tell that there are two.
        rivals = any(other is not attempt for other in operation.in_doubt)
        outlived_key = rivals and lands_by >= operation.key_expiry(attempt.key)
        # Rule: a late error past the key's expiry parks.
        contradicts = attempt.standing is Standing.JUDGED or outlived_key
        operation.phase, operation.waiting_since = Phase.OPEN, draft.now
        back_off(draft, operation, reason, after)
    # Rule: a late error from a judged attempt parks.
    if contradicts and not draft.plan.never_parks(operation.name):
        dispute(operation, f"attempt {attempt.number} reported late, and may have taken effect")
    # Rule: an error is not a rejection.
    attempt.standing = Standing.UNKNOWN
    for claim in (*operation.attempts, operation.lookup):
        if claim:
            # Rule: a late error voids a denial in progress.
            claim.quiet = False


def _excuse(draft: Draft, operation: Operation, answer: Answer) -> None:
    """A provider's outage may last longer than a few attempts, while a bug will not go away."""
    policy = draft.plan.policy(operation.name)
    if answer.network_error and policy.persistent and policy.idempotent:
        recent = (each for each in operation.attempts if each.number > operation.forgiven)
        began = next((each.claimed_at for each in recent), -inf)
        operation.excused = operation.excused + 1 if draft.now < began + policy.patience else 0


def _accepted(draft: Draft, operation: Operation, attempt: Attempt, within: float) -> None:
    if attempt.standing is not Standing.RUNNING or draft.now > attempt.deadline:
        _errored(draft, operation, attempt, "it was accepted late")
    attempt.standing, attempt.accepted, attempt.stopped_at = Standing.RUNNING, True, None
    attempt.deadline = attempt.lease_until = draft.now + within


def _found_accepted(draft: Draft, operation: Operation, answer: Answer, key: int) -> None:
    """Stands for an acceptance that was lost. It does not prolong one that was heard of."""
    sent = [each for each in operation.in_doubt if each.key == key]
    is_one_request = len(sent) == 1 or draft.now < operation.key_expiry(key)
    if sent and is_one_request and not any(each.accepted for each in sent):
        attempt, operation.data = sent[-1], answer.data
        attempt.standing, attempt.accepted, attempt.stopped_at = Standing.RUNNING, True, None
        attempt.counted, attempt.replayed = False, answer.new_key
        attempt.deadline = attempt.lease_until = draft.now + (answer.after or 0)


def _fence_earlier(draft: Draft, operation: Operation, attempt: Attempt) -> None:
    """A barrier gives earlier attempts this one's answer, so they have no effect of their own."""
    for other in operation.in_doubt:
        if other.guarded and other.key == attempt.key and other.number < attempt.number:
            other.standing, other.answered = Standing.NO_EFFECT, True
            other.stopped_at = other.stopped_at or draft.now


def _rejected(draft: Draft, operation: Operation, attempt: Attempt, answer: Answer) -> None:
    attempt.standing = Standing.NO_EFFECT
    # The refusal of an earlier key is the one that the operation has been tried again after.
    if operation.phase is not Phase.OPEN or attempt.key != operation.key:
        return
    refuse(operation, answer)
    # An idempotent provider would have answered with the key's effect, had there been one.
    # Rule: a retry's Rejected speaks for earlier attempts only if it was claimed when quiet.
    if (
        attempt.quiet
        and attempt is operation.attempts[-1]
        and draft.now < operation.key_expiry(attempt.key)
        and all(other.key == attempt.key for other in operation.in_doubt)
        and not draft.plan.policy(operation.name).reconciled
    ):
        judge_not_done(operation)


def _not_entered(draft: Draft, operation: Operation, attempt: Attempt, answer: Answer) -> None:
    if attempt is operation.attempts[-1]:
        operation.attempts.pop()
        operation.forgiven = min(operation.forgiven, operation.attempt_count)
    else:
        attempt.standing = Standing.NO_EFFECT
        operation.forgiven = min(operation.forgiven + 1, operation.attempt_count)
    if answer.outcome is Outcome.UNBOUND and operation.phase is Phase.OPEN:
        park(draft, operation, Cause.UNBOUND, f"its handler cannot be called: {answer.reason}")


def _may_be_second_effect(operation: Operation, attempt: Attempt, lands_by: float) -> bool:
    """Effects are counted by attempt and key: only one live idempotent key makes two into one."""
    key_is_live = lands_by < operation.key_expiry(attempt.key)
    if operation.phase is Phase.DONE and attempt.standing is Standing.JUDGED:
        if not (key_is_live and attempt.key == operation.key):
            return True
    return any(
        not (key_is_live and other.key == attempt.key)
        for other in operation.attempts
        if other.number > attempt.number
        or (other is not attempt and other.standing in (Standing.DONE, Standing.UNKNOWN))
    )


def dispute(operation: Operation, reason: str) -> None:
    operation.hold = Hold(Cause.DISPUTED, reason)


def reconsider(draft: Draft, operation: Operation) -> None:
    """A late report unparks what was parked as unknown. `advance` parks it again if need be."""
    for name, hold in draft.run.holds.items():
        waits_on_it = name in (operation.name, draft.plan.compensation(operation.name))
        if waits_on_it and hold.cause is Cause.UNKNOWN:
            draft.edit(name).hold = None


def back_off(draft: Draft, operation: Operation, reason: str, after: float | None = None) -> None:
    if operation.phase is not Phase.OPEN:
        return
    if after is None:
        policy = draft.plan.policy(operation.name)
        ceiling = min(policy.max_delay, policy.delay * 2 ** min(max(operation.spent - 1, 0), 60))
        # A hash spreads runs that failed together as well as a random number would.
        spread = (
            crc32(f"{draft.run.id[-12:]}{operation.name}{operation.attempt_count}".encode()) / 2**32
        )
        after = ceiling * (1 + spread) / 2
    operation.reason, operation.attempt_at = reason, draft.now + after


def _end_lookup(draft: Draft, operation: Operation, after: float | None) -> None:
    operation.lookup = None
    if after is None:
        after = min(MAX_LOOKUP_DELAY, 2 ** min(max(operation.asked - 1, 0), 10))
    operation.lookup_at = draft.now + after
