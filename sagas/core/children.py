"""A step that is a run of another saga. The two runs inform each other by internal messages."""

from msgspec.structs import replace

from sagas.core.draft import Draft
from sagas.core.events import Answer, InternalMessage, MessageKind, Outcome
from sagas.core.evidence import dispute, fail, finish, refuse
from sagas.core.fanout import stored_result
from sagas.core.plan import COMPENSATE, action_of
from sagas.core.run import Parent, RunState
from sagas.core.state import RESTING, Cause, Child, Code, Hold, Operation, Phase, State


def tell_parent(draft: Draft, parent: Parent) -> None:
    run, progress = draft.run, draft.progress
    progress.told_parent += 1
    holds = (f"{name}: {hold.reason}" for name, hold in run.holds.items())
    reason = next(holds, str(progress.failure or ""))
    code = progress.failure.code if progress.failure else ""
    child = Child(
        run.id, progress.told_parent, run.state, reason, run.past_pivot, code, _was_cancelled(run)
    )
    results = run.failure_data(progress.failure) if run.state is State.FAILED else None
    if run.state is State.COMPLETED:
        # Under each name, since the parent's worker may have older code than this one.
        names = {name: name for name in run.plan.names}
        names |= {name: own for name, own in run.plan.aliases.items() if own in names}
        pairs = (f'"{name}":{stored_result(run, own) or "null"}' for name, own in names.items())
        results = f"{{{','.join(pairs)}}}"
    message_id = f"{run.id}:news:{child.sequence}"
    to = (parent.run_id, parent.operation)
    draft.messages.append(
        InternalMessage(message_id, MessageKind.NEWS, *to, child=child, results=results)
    )


def hear(draft: Draft, message: InternalMessage) -> None:
    operation, child = draft.edit(message.subject), message.child
    if not (child and operation.child) or child.sequence <= operation.child.sequence:
        return
    operation.child = child
    draft.note(f"child_{child.state}", operation.name, detail=f"run {child.run_id}")
    # `advance` parks a step that must succeed again, once its child is at rest.
    if operation.hold and operation.hold.cause in (Cause.CHILD, Cause.FAILED):
        operation.hold = None
    # Rule: a parent parks while a child that it no longer waits for has reopened.
    if child.state not in RESTING and not (operation.hold or _waits_for(draft.run, operation)):
        reason = f"its run {child.run_id} had ended, and is {child.state} again"
        operation.hold = Hold(Cause.CHILD, reason)
    if child.state is State.MANUAL_INTERVENTION and not operation.hold:
        operation.hold = Hold(Cause.CHILD, f"its run {child.run_id} is parked at {child.reason}")
    elif child.state is State.COMPLETED and operation.phase is Phase.OPEN:
        finish(draft, operation, Answer(Outcome.DONE, value=message.results), operation.key)
    elif child.state is State.FAILED and operation.phase is Phase.OPEN:
        refuse(
            operation, Answer(Outcome.REJECTED, child.reason, code=child.code, data=message.results)
        )
        fail(draft, operation, child.reason)
    elif child.state is State.FAILED and operation.phase is Phase.DONE and not draft.run.unwinding:
        dispute(operation, f"its run {child.run_id} completed, and has been undone since")


def conclude(draft: Draft, operation: Operation) -> None:
    """For an open action or compensation. Undoing a child that still runs is cancelling it."""
    action = draft.run.operations[action_of(operation.name)]
    child, undoes = action.child, operation.name.endswith(COMPENSATE)
    # Rule: a child's step is undone only once the child has failed.
    if undoes and (child is None or child.state is State.FAILED):
        draft.note("done", operation.name)
        finish(draft, operation, Answer(Outcome.DONE, value="null"), operation.key)
    elif undoes and child and child.past_pivot:
        fail(draft, operation, f"its run {child.run_id} is past its pivot")
    elif child and draft.run.unwinding and not action.told_to_undo and not draft.run.lacks_locks:
        draft.edit(action.name).told_to_undo = True
        failure = draft.progress.failure
        undo = InternalMessage(f"{child.run_id}:undo", MessageKind.UNDO, child.run_id)
        draft.messages.append(
            replace(undo, failure=failure, results=draft.run.failure_data(failure))
        )
    elif child and draft.run.finishing and not action.told_to_finish:
        draft.edit(action.name).told_to_finish = True
        draft.messages.append(
            InternalMessage(f"{child.run_id}:finish", MessageKind.FINISH, child.run_id)
        )


def rules_out_fallback(failed: Operation) -> bool:
    """Someone has cancelled its child, or another run with the child's key may do the work."""
    return failed.child.cancelled if failed.child else failed.failure.code == Code.KEY_TAKEN


def _waits_for(run: RunState, step: Operation) -> bool:
    undo = run.operations.get(step.name + COMPENSATE)
    return step.phase is Phase.OPEN or (undo is not None and undo.phase is not Phase.DONE)


def _was_cancelled(run: RunState) -> bool:
    """It, or the child that it has failed by. A handler may give any code, so that is no proof."""
    failure = run.progress.failure
    if failure is None or failure.step is None:
        return failure is not None and failure.code == Code.CANCELLED
    step = run.operations.get(failure.step)
    return bool(step and step.child and step.child.cancelled)
