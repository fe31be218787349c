"""A step with `each`. Its own operation has no attempts, and opens a few items at a time."""

from sagas.core.draft import Draft
from sagas.core.events import Answer, Outcome
from sagas.core.evidence import fail, finish
from sagas.core.items import whole
from sagas.core.moves import UNWANTED
from sagas.core.plan import COMPENSATE, StepPlan
from sagas.core.state import Operation, Phase, RunState


def begin_items(draft: Draft, step: StepPlan) -> bool:
    group = draft.edit(step.name)
    room = step.concurrency - len(_unsettled(draft.run, step))
    indexes = range(group.begun, min(group.begun + room, _count(group)))
    for index in indexes:
        draft.open(f"{step.name}[{index}]").attempt_at = group.attempt_at
        group.begun = group.left_to_undo = index + 1
    return bool(indexes)


def conclude(draft: Draft, step: StepPlan, group: Operation) -> None:
    if draft.run.unwinding:
        fail(draft, group, UNWANTED)
    elif group.begun == _count(group) and not _unsettled(draft.run, step):
        draft.note("done", step.name, detail=f"{group.begun:,} items")
        finish(draft, group, Answer(Outcome.DONE, value="null"), group.key)


def undo_items(draft: Draft, step: StepPlan) -> bool:
    """Items do not depend on each other, so several are undone at once. True if it opened any."""
    operations, opened = draft.run.operations, False
    while (
        operations[step.name].left_to_undo and len(_unsettled(draft.run, step)) < step.concurrency
    ):
        group = draft.edit(step.name)
        group.left_to_undo -= 1
        name = f"{step.name}[{group.left_to_undo}]"
        if operations[name].phase is Phase.DONE and name + COMPENSATE not in operations:
            draft.open(name + COMPENSATE)
            opened = True
    return opened


def is_undoing(run: RunState, step: StepPlan) -> bool:
    return bool(_unsettled(run, step))


def stored_result(run: RunState, name: str) -> str | None:
    """As JSON. A step over items has the list of theirs."""
    operation, step = run.operations.get(name), run.plan.action(name)
    if operation is None or operation.phase is not Phase.DONE:
        return None
    if not (step and step.concurrency and name == step.name):
        return operation.result
    operations = whole(run.operations)
    results = (operations[f"{name}[{index}]"].result for index in range(operation.begun))
    return f"[{','.join(each or 'null' for each in results)}]"


def _count(group: Operation) -> int:
    return group.shape.items if group.shape else 0


def _unsettled(run: RunState, step: StepPlan) -> list[Operation]:
    prefix = f"{step.name}["
    items = (run.operations[name] for name in run.progress.live if name.startswith(prefix))
    return [
        each
        for each in items
        # One that has just failed must first have its effect on the run.
        if each.phase is Phase.OPEN
        or each.hold
        or (each.phase is Phase.FAILED and not step.best_effort and not run.unwinding)
    ]
