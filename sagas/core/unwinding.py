"""A run going backward: once nothing is in flight, each done step is undone, newest first."""

from sagas.core import fanout
from sagas.core.draft import Draft
from sagas.core.moves import in_flight
from sagas.core.plan import COMPENSATE, item_of, step_of
from sagas.core.state import Failure, Operation, Phase


def begin(draft: Draft, failure: Failure) -> None:
    draft.progress.failure, draft.progress.cursor = failure, draft.run.action_count - 1


def return_to(draft: Draft, operation: Operation, position: int) -> None:
    """A late report takes the unwinding back up to its step."""
    # Rule: a late success reopens the run.
    draft.progress.cursor = max(draft.progress.cursor, position)
    step, index = draft.plan.action(operation.name), item_of(operation.name)
    if step and step.concurrency and index is not None and operation.phase is Phase.DONE:
        group = draft.run.action_at(position)
        behind = draft.run.operations[group].left_to_undo <= index
        # Rule: a late success reopens its item.
        if behind and operation.name + COMPENSATE not in draft.run.operations:
            draft.edit(group).left_to_undo = index + 1


def go_on(draft: Draft) -> bool:
    """Opens the next compensation that is owed, if it is time. True if it did."""
    run, progress = draft.run, draft.progress
    # Rule: each compensation is acknowledged before the next.
    if not all(_undoes_an_item_at_the_cursor(draft, each.name) for each in in_flight(run)):
        return False
    while progress.cursor >= 0:
        name = run.action_at(progress.cursor)
        step = draft.plan.action(name)
        if step and step.concurrency:
            if (opened := fanout.undo_items(draft, step)) or fanout.is_undoing(run, step):
                return opened
        elif owed := next(fanout.owed_compensations(run, name), None):
            if is_new := owed not in run.operations:
                draft.open(owed)
            return is_new
        progress.cursor -= 1
    return False


def _undoes_an_item_at_the_cursor(draft: Draft, name: str) -> bool:
    return (
        name.endswith(COMPENSATE)
        and item_of(name) is not None
        and not draft.plan.flow
        and draft.plan.positions[step_of(name)] == draft.progress.cursor
    )
