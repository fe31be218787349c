"""The operator's verbs. Each raises `Refused`, saying why, where it cannot apply."""

from datetime import UTC, datetime
from math import ceil, inf

from sagas.core import choreography
from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import REFUSALS, Outcome, Resolve, RetryRequested, WakeRequested
from sagas.core.evidence import finish, judge_not_done, refuse, release
from sagas.core.plan import PREPARE, is_hook
from sagas.core.run import RunState
from sagas.core.state import RESTING, Cause, Code, Operation, Phase, Standing

_LATE_SUCCESSES = (Cause.PIVOT, Cause.SUPERSEDED)


def wake(draft: Draft, event: WakeRequested) -> None:
    if obstacle := obstacle_to_waking(draft.run, draft.now):
        raise Refused(obstacle)
    draft.note("woken", detail=event.reason, by=event.by)
    for name in _asleep(draft.run, draft.now):
        operation = draft.edit(name)
        operation.attempt_at = operation.lookup_at = 0


def obstacle_to_waking(run: RunState, now: float) -> str | None:
    if run.state in RESTING:
        return f"the run is {run.state}, so there is nothing to wake"
    return (
        None
        if _asleep(run, now)
        else "the run is not waiting for a delay, a retry or its next round"
    )


def _asleep(run: RunState, now: float) -> list[str]:
    return [
        each.name
        for each in run.live()
        if each.phase is Phase.OPEN and not each.having(Standing.RUNNING)
        if max(each.attempt_at, each.lookup_at if each.in_doubt else 0) > now
    ]


def retry(draft: Draft, event: RetryRequested) -> None:
    run = draft.run
    failed_hooks = [
        name
        for name, each in run.operations.items()
        if is_hook(name) and each.phase is Phase.FAILED
    ]
    if not run.holds and not failed_hooks:
        raise Refused(f"only a parked run can be retried, and this run is {run.state}")
    draft.note("retried", detail=event.reason, by=event.by)
    if run.plan.flow:
        choreography.moved(draft)
    for name in (*run.holds, *failed_hooks):
        operation = draft.edit(name)
        # No rule can count two effects that are both in doubt, or take back a done one.
        disputed = operation.hold and operation.hold.cause is Cause.DISPUTED
        several = disputed and len(operation.in_doubt) > 1
        if operation.phase is not Phase.DONE and not several and not operation.child:
            _renew(draft, operation)


def check_retry_helped(draft: Draft) -> None:
    if not draft.effects().send and (holds := draft.run.holds) and holds == draft.before.holds:
        name, hold = next(iter(holds.items()))
        instead = (
            "Repair that run" if hold.cause is Cause.CHILD else "Check the provider and resolve it"
        )
        raise Refused(f"a retry cannot help {name}: {hold.reason}. {instead}")


def resolve(draft: Draft, event: Resolve) -> None:
    name, answer = event.operation, event.answer
    if name not in draft.run.operations:
        begun = ", ".join(draft.run.operations)
        raise Refused(f"the run has no operation {name!r} that has begun; choose from: {begun}")
    operation = draft.edit(name)
    check_unchanged(operation, event.attempt, event.cause)
    cause = operation.hold and operation.hold.cause
    if operation.hold and cause is Cause.CHILD:
        raise Refused(f"{name} cannot be resolved: {operation.hold.reason}. Repair that run")
    if name.endswith(PREPARE) and answer.outcome is Outcome.DONE:
        raise Refused(f"{name} cannot be resolved as done; fix its code and retry")
    if cause is Cause.STALLED:
        raise Refused("a stalled flow can be retried or cancelled, but has nothing to resolve")
    unanswered = any(
        each.accepted or each.standing is Standing.UNKNOWN for each in operation.in_doubt
    )
    if not cause and not (operation.phase is not Phase.DONE and unanswered):
        raise Refused(f"{name} is neither parked nor unknown, so there is nothing to resolve")
    not_done, latest = answer.outcome is Outcome.NOT_DONE, operation.attempt_count
    if answer.outcome is not Outcome.DONE and event.attempt is None and operation.had_not_done:
        raise Refused(
            f"{name} may have been sent again since you looked, so this must name its attempt. "
            f"Check attempt {latest} with the provider, then pass attempt={latest} "
            f"(--attempt {latest} on the command line)"
        )
    draft.note(f"resolved_{answer.outcome}", name, latest or None, event.reason, event.by)
    if answer.outcome is Outcome.DONE:
        if cause is Cause.DISPUTED:
            _check_nothing_is_open(draft, operation)
        operation.hold, operation.tolerated = None, operation.tolerated or cause in _LATE_SUCCESSES
        finish(draft, operation, answer, operation.key)
    else:
        _check_denial(draft, operation, answer.outcome)
        judge_not_done(operation)
        _renew(draft, operation, not_done)
        operation.result, operation.lookup, operation.emits = None, None, ""
        operation.rejection, operation.refusal, operation.finishes = None, None, False
        if answer.outcome in REFUSALS:
            refuse(operation, answer)
        operation.key += answer.new_key


def check_unchanged(operation: Operation, attempt: int | None, cause: str | None) -> None:
    """An answer is about what the operator saw, and says nothing of what has happened since."""
    name, latest, hold = operation.name, operation.attempt_count, operation.hold
    if attempt is not None and attempt != latest:
        if not latest:
            raise Refused(f"{name} has had no attempt, so its attempt is 0 and not {attempt}")
        raise Refused(
            f"the latest attempt of {name} is {latest}, not {attempt}. Check attempt {latest} with "
            "the provider before you resolve it"
        )
    if cause is not None and hold and hold.cause != cause:
        raise Refused(f"{name} is now parked for another reason: {hold.reason}")


def _check_nothing_is_open(draft: Draft, operation: Operation) -> None:
    """A run waits for a void by itself. It would not wait for a request of a step that is done."""
    for each in () if draft.run.is_being_voided(operation) else operation.having(Standing.RUNNING):
        if each.accepted or each.key != operation.key:
            raise Refused(
                f"attempt {each.number} of {operation.name} is still open, and may take effect "
                f"too. It can be resolved once that is answered, or from {_utc(each.deadline)}"
            )


def _check_denial(draft: Draft, operation: Operation, outcome: Outcome) -> None:
    name, step = operation.name, draft.plan.action(operation.name)
    is_late = operation.hold and operation.hold.cause in _LATE_SUCCESSES
    is_late = is_late or (operation.phase is Phase.DONE and operation.voided_key == operation.key)
    if operation.phase is Phase.DONE and not is_late:
        raise Refused(
            f"{name} is known to have taken effect. Undo any second effect by hand, then "
            "resolve it as done"
        )
    if outcome is Outcome.AGAIN and not draft.plan.policy(name).rounds:
        raise Refused(f"{name} has no rounds=, so it cannot go on to another round")
    may_fail = is_late or draft.run.finishing or name != draft.plan.alternatives(name)[-1]
    must_succeed = step and not (step.best_effort or may_fail) and draft.run.past_pivot
    if outcome is Outcome.REJECTED and must_succeed:
        raise Refused(f"the run is past its pivot and cannot unwind; make {name} succeed")
    if outcome is Outcome.REJECTED and operation.phase is Phase.FAILED and not operation.in_doubt:
        raise Refused(
            f"{name} has already failed; retry it, or do it by hand and resolve it as done"
        )
    settle = draft.plan.policy(name).settle
    quiet_at = operation.quiet_at(settle)
    # Rule: an operator's denial is refused until quiet.
    if operation.in_doubt and quiet_at > draft.now:
        when = "from"
        if quiet_at == inf:
            when = "once its attempts have stopped, and not before"
            quiet_at = max(draft.now, operation.attempts[-1].deadline) + settle
        raise Refused(
            f"{name} has not settled yet: a request may still land. It can be resolved as not done "
            f"or rejected {when} {_utc(quiet_at)}"
        )


def _utc(time: float) -> str:
    return f"{datetime.fromtimestamp(ceil(time), UTC):%Y-%m-%d %H:%M:%S} UTC"


def _renew(draft: Draft, operation: Operation, not_done: bool = False) -> None:
    release(draft, operation)
    operation.renew_budget(not_done)
    if operation.phase is Phase.FAILED and operation.failure.code == Code.OUT_OF_ROUNDS:
        operation.key = operation.next_key  # the last round's would only get its answer again
        operation.extra_round = True
    if operation.phase is not Phase.OPEN:
        operation.phase, operation.rejection, operation.refusal = Phase.OPEN, None, None
