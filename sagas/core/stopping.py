"""The ways in which a run ends before its last step: a cancel, its deadline, and a finish."""

from math import inf

from sagas.core import choreography, unwinding
from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import Cancel, FinishRequested, InternalMessage
from sagas.core.evidence import release
from sagas.core.run import PARENT_FAILURE, RunState
from sagas.core.state import Cause, Code, Failure, Operation, Phase, Refusal, State

_PASSING = (Cause.UNKNOWN, Cause.UNBOUND, Cause.STRANDED)
_FOR_PARENT = "its parent run is unwinding"


def cancel(draft: Draft, event: Cancel) -> None:
    if obstacle := obstacle_to_cancelling(draft.run):
        raise Refused(obstacle)
    said = "cancelled" + (event.reason and f": {event.reason}")
    draft.note("cancelled", detail=event.reason, by=event.by)
    _give_up(draft, Failure(None, said, Code.CANCELLED))


def obstacle_to_cancelling(run: RunState) -> str | None:
    if obstacle := _obstacle_to_unwinding(run):
        return obstacle
    if run.state is State.COMPLETED or run.progress.ended:
        return "the run has already completed"
    return "the run has been told to finish" if run.finishing else None


def undo_for_parent(draft: Draft, message: InternalMessage) -> None:
    """Also a completed run. One past its pivot goes on, and its parent hears how it ends."""
    run = draft.run
    is_past_pivot = any(each.phase is Phase.DONE for each in run.pivots)
    if run.unwinding or run.progress.cancelling or is_past_pivot:
        return
    draft.note("cancelled", detail=_FOR_PARENT)
    if message.results:
        kept = draft.open(PARENT_FAILURE)
        kept.phase, kept.refusal = Phase.DONE, Refusal(data=message.results)
    if why := message.failure:
        _give_up(draft, Failure(None, f"{_FOR_PARENT}: {why}", why.code))
    else:  # as release 0.1.0 sent it
        _give_up(draft, Failure(None, f"cancelled: {_FOR_PARENT}", Code.CANCELLED))


def deadline_of(run: RunState) -> float:
    """Infinite where it no longer matters."""
    if run.plan.deadline is None or run.is_stopping or run.progress.cancelling:
        return inf
    is_over = run.past_pivot or run.progress.cursor == run.action_count
    return inf if is_over else run.created_at + run.plan.deadline


def check_deadline(draft: Draft) -> None:
    # Rule: a run unwinds once its deadline has passed.
    if draft.now >= deadline_of(draft.run):
        draft.note("deadline_passed")
        _give_up(draft, Failure(None, "its deadline passed", Code.DEADLINE))


def unwind_if_cancelled(draft: Draft) -> bool:
    """True if the run has begun to unwind just now."""
    run, failure = draft.run, draft.progress.cancelling
    # Rule: a cancelled run unwinds only once its pivot is known not done.
    if failure is None or any(each.phase is Phase.DONE or each.in_doubt for each in run.pivots):
        return False
    draft.progress.cancelling = None
    if run.unwinding:
        return False
    unwinding.begin(draft, failure)
    if draft.plan.flow:
        choreography.moved(draft)
    _release_holds(draft, _PASSING)
    return True


def finish(draft: Draft, event: FinishRequested) -> None:
    if obstacle := obstacle_to_finishing(draft.run):
        raise Refused(obstacle)
    draft.note("finished", detail=event.reason, by=event.by)
    _finish(draft, "")


def finish_for_parent(draft: Draft) -> None:
    if not _obstacle_to_ending_early(draft.run):
        draft.note("finished", detail="its parent run is finishing")
        _finish(draft, "")


def obstacle_to_finishing(run: RunState) -> str | None:
    """From outside."""
    obstacle, parent = _obstacle_to_ending_early(run), run.progress.parent
    if parent and not obstacle:
        return (
            f"the run is the step {parent.operation} of run {parent.run_id}, which would count it "
            "as done; finish that run, or cancel this one"
        )
    return obstacle


def _obstacle_to_ending_early(run: RunState) -> str | None:
    if run.plan.flow:
        return f"a flow ends with its event {run.plan.flow.completes}; emit that"
    if run.unwinding or (run.progress.cancelling and not run.past_pivot):
        return (
            f"the run is failing or has failed ({run.progress.failure or run.progress.cancelling})"
        )
    if run.state is State.COMPLETED:
        return "the run has already completed"
    return "the run has already been told to finish" if run.finishing else None


def finish_with(draft: Draft, operation: Operation) -> None:
    """For an action that is done, and whose handler said `Finish`."""
    run = draft.run
    if not (operation.hold or run.is_being_voided(operation) or _obstacle_to_ending_early(run)):
        draft.note("finished", operation.name)
        _finish(draft, operation.name)


def _finish(draft: Draft, by: str) -> None:
    draft.progress.finished_by = by
    _release_holds(draft, (*_PASSING, Cause.FAILED))


def _obstacle_to_unwinding(run: RunState) -> str | None:
    if run.state is State.FAILED:
        return "the run has already failed and been rolled back"
    if run.unwinding:
        return "the run is already unwinding"
    for pivot in run.pivots:
        if pivot.phase is Phase.DONE:
            return f"the pivot {pivot.name} is done, so the run can only go forward"
        if pivot.in_doubt and run.progress.cancelling:
            return f"the run will unwind if its pivot {pivot.name} turns out not done"
        if pivot.in_doubt and not (run.plan.void(pivot.name) and pivot.in_doubt[-1].accepted):
            return (
                f"the pivot {pivot.name} has been sent, and may have taken effect; the run can be "
                "cancelled only if it turns out to have had none"
            )
    return None


def _give_up(draft: Draft, failure: Failure) -> None:
    draft.progress.cancelling = failure
    unwind_if_cancelled(draft)


def _release_holds(draft: Draft, causes: tuple[Cause, ...]) -> None:
    for operation in draft.edit_live():
        if operation.hold and operation.hold.cause in causes:
            release(draft, operation)
