"""The operator's verbs. Each raises `Refused`, saying why, where it cannot apply."""

from datetime import UTC, datetime
from math import ceil, inf

from sagas.core import choreography, unwinding
from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import Cancel, Outcome, Resolve, RetryRequested
from sagas.core.evidence import finish, judge_not_done
from sagas.core.plan import PREPARE, is_hook
from sagas.core.state import Cause, Failure, Operation, Phase, RunState, Standing, State

_PASSING = (Cause.UNKNOWN, Cause.UNBOUND, Cause.STRANDED)


def cancel(draft: Draft, event: Cancel) -> None:
    if obstacle := obstacle_to_cancelling(draft.run):
        raise Refused(obstacle)
    _unwind(draft, event.reason, event.by)


def obstacle_to_cancelling(run: RunState) -> str | None:
    completed = run.state is State.COMPLETED or run.progress.ended
    return _obstacle_to_unwinding(run) or ("the run has already completed" if completed else None)


def undo_for_parent(draft: Draft) -> None:
    """Also a completed run. One that cannot unwind goes on, and its parent hears how it ends."""
    if not _obstacle_to_unwinding(draft.run):
        _unwind(draft, "its parent run is unwinding")


def _obstacle_to_unwinding(run: RunState) -> str | None:
    if run.state is State.FAILED:
        return "the run has already failed and been rolled back"
    if run.unwinding:
        return "the run is already unwinding"
    # Rule: cancel is refused after the pivot.
    for pivot in run.pivots:
        if pivot.phase is Phase.DONE:
            return f"the pivot {pivot.name} is done, so the run can only go forward"
        if pivot.in_doubt:
            return (
                f"the pivot {pivot.name} has been sent; the run can be cancelled only once "
                "that is known not to be done"
            )
    return None


def _unwind(draft: Draft, reason: str, by: str = "") -> None:
    draft.note("cancelled", detail=reason, by=by)
    unwinding.begin(draft, Failure(None, "cancelled" + (reason and f": {reason}")))
    if draft.plan.flow:
        choreography.moved(draft)
    for operation in draft.edit_live():
        if operation.hold and operation.hold.cause in _PASSING:
            _release(draft, operation)


def retry(draft: Draft, event: RetryRequested) -> None:
    run = draft.run
    failed_hooks = [
        name
        for name, each in run.operations.items()
        if is_hook(name) and each.phase is Phase.FAILED
    ]
    if not run.holds and not failed_hooks:
        raise Refused(f"the run is {run.state}; only a run in manual_intervention can be retried")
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
        raise Refused(f"the run has not begun an operation {name!r}; it has: {begun}")
    operation = draft.edit(name)
    check_unchanged(operation, event.attempt, event.cause)
    cause = operation.hold and operation.hold.cause
    if operation.hold and cause is Cause.CHILD:
        raise Refused(f"{name} cannot be resolved: {operation.hold.reason}. Repair that run")
    if name.endswith(PREPARE) and answer.outcome is Outcome.DONE:
        raise Refused(f"{name} has no effect to vouch for; fix its code and retry")
    if cause is Cause.STALLED:
        raise Refused("a stalled flow can be retried or cancelled, but has nothing to resolve")
    unanswered = any(
        each.accepted or each.standing is Standing.UNKNOWN for each in operation.in_doubt
    )
    if not cause and not (operation.phase is not Phase.DONE and unanswered):
        raise Refused(f"{name} is {operation.phase}; only a parked or unknown one can be resolved")
    not_done, latest = answer.outcome is Outcome.NOT_DONE, operation.attempt_count
    if answer.outcome is not Outcome.DONE and event.attempt is None and operation.had_not_done:
        raise Refused(
            f"{name} may have been sent again since you looked, so this must name its attempt. "
            f"Check attempt {latest} with the provider, then pass attempt={latest} "
            f"(--attempt {latest} on the command line)"
        )
    draft.note(f"resolved_{answer.outcome}", name, latest or None, event.reason, event.by)
    if answer.outcome is Outcome.DONE:
        operation.hold, operation.tolerated = None, cause is Cause.PIVOT
        finish(draft, operation, answer, operation.key)
    else:
        _check_denial(draft, operation, answer.outcome)
        judge_not_done(operation)
        _renew(draft, operation, not_done)
        operation.result, operation.lookup, operation.emits = None, None, ""
        operation.rejection = answer.reason if answer.outcome is Outcome.REJECTED else None
        operation.key += answer.new_key


def check_unchanged(operation: Operation, attempt: int | None, cause: str | None) -> None:
    """An answer is about what the operator saw, and says nothing of what has happened since."""
    name, latest, hold = operation.name, operation.attempt_count, operation.hold
    if attempt is not None and attempt != latest:
        if not latest:
            raise Refused(f"{name} has had no attempt, so its attempt is 0 and not {attempt}")
        raise Refused(
            f"the latest attempt of {name} is {latest}, not {attempt}. Check attempt {latest} with "
            "the provider before you answer for it"
        )
    if cause is not None and hold and hold.cause != cause:
        raise Refused(f"{name} is now parked for another reason: {hold.reason}")


def _check_denial(draft: Draft, operation: Operation, outcome: Outcome) -> None:
    name, step = operation.name, draft.plan.action(operation.name)
    late_pivot = operation.hold and operation.hold.cause is Cause.PIVOT
    if operation.phase is Phase.DONE and not late_pivot:
        raise Refused(
            f"{name} is known to have taken effect. Undo any second effect by hand, then "
            "resolve it as done"
        )
    if outcome is Outcome.REJECTED and step and not step.best_effort and draft.run.past_pivot:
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
        moment = datetime.fromtimestamp(ceil(quiet_at), UTC)
        raise Refused(
            f"{name} is not quiet yet: a request may still land. It can be resolved as not done "
            f"or rejected {when} {moment:%Y-%m-%d %H:%M:%S} UTC"
        )


def _release(draft: Draft, operation: Operation) -> None:
    operation.hold, operation.waiting_since = None, draft.now
    operation.asked = 0
    operation.attempt_at = operation.lookup_at = 0


def _renew(draft: Draft, operation: Operation, not_done: bool = False) -> None:
    _release(draft, operation)
    operation.resolved_not_done = not_done or operation.had_not_done
    operation.forgiven, operation.excused = operation.attempt_count, 0
    if operation.phase is not Phase.OPEN:
        operation.phase, operation.rejection = Phase.OPEN, None
