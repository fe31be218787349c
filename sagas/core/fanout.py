"""A step with `each`. Its own operation has no attempts, and opens a few items at a time."""

from collections.abc import Iterator

from msgspec.structs import replace

from sagas.core.draft import Draft
from sagas.core.events import Answer, Outcome
from sagas.core.evidence import fail, finish
from sagas.core.items import whole
from sagas.core.moves import UNWANTED
from sagas.core.plan import StepPlan
from sagas.core.run import RunState
from sagas.core.state import Operation, Phase


def begin_items(draft: Draft, step: StepPlan) -> bool:
    group = draft.edit(step.name)
    room = step.concurrency - len(_unsettled(draft.run, step))
    indexes = range(group.begun, min(group.begun + room, _count(group)))
    for index in indexes:
        draft.open(f"{step.name}[{index}]").attempt_at = group.attempt_at
        group.begun = group.left_to_undo = index + 1
    return bool(indexes)


def conclude(draft: Draft, step: StepPlan, group: Operation) -> None:
    if draft.run.unwinding or (draft.run.finishing and _is_cut_short(draft.run, step, group)):
        fail(draft, group, UNWANTED)
    elif group.begun == _count(group) and not _unsettled(draft.run, step):
        draft.note("done", step.name, detail=f"{group.begun:,} items")
        finish(draft, group, Answer(Outcome.DONE, value="null"), group.key)


def undo_items(draft: Draft, step: StepPlan) -> bool:
    """Items do not depend on each other, so several are undone at once. True if it opened any."""
    run, opened = draft.run, False
    if step.name not in run.operations or not any(
        map(run.plan.compensation, run.plan.alternatives(step.name))
    ):
        return False
    while run.operations[step.name].left_to_undo and len(_unsettled(run, step)) < step.concurrency:
        group = draft.edit(step.name)
        group.left_to_undo -= 1
        for owed in owed_compensations(run, f"{step.name}[{group.left_to_undo}]"):
            if owed not in run.operations:
                draft.open(owed)
                opened = True
    return opened


def owed_compensations(run: RunState, action: str) -> Iterator[str]:
    """For a step or an item: those of its alternatives that took effect, newest first."""
    for each in reversed(run.tried(action)):
        # Rule: only the alternative that took effect is compensated.
        if (name := run.plan.compensation(each.name)) and each.phase is Phase.DONE:
            if name not in run.operations or run.operations[name].phase is Phase.OPEN:
                yield name


def is_undoing(run: RunState, step: StepPlan) -> bool:
    return bool(_unsettled(run, step))


def stored_result(run: RunState, name: str) -> str | None:
    """As JSON. A step over items has the list of theirs, also if a finish has cut it short."""
    operation, step = run.standing_for(name), run.plan.action(name)
    if operation is None:
        return None
    is_done = operation.phase is Phase.DONE
    if not (step and step.concurrency and name == step.name):
        return operation.result if is_done else None
    if not (is_done or (run.finishing and operation.phase is Phase.FAILED)):
        return None
    run = replace(run, operations=whole(run.operations))
    items = (run.standing_for(f"{name}[{index}]") for index in range(_count(operation)))
    results = [each and each.result for each in items]
    return f"[{','.join(each or 'null' for each in results)}]" if is_done or any(results) else None


def _is_cut_short(run: RunState, step: StepPlan, group: Operation) -> bool:
    failed = (each for each in _live_items(run, step) if _ends_its_item_in_failure(run, each))
    is_short = any(each.reason == UNWANTED or not step.best_effort for each in failed)
    return is_short or group.begun < _count(group)


def _count(group: Operation) -> int:
    return group.shape.items if group.shape else 0


def _live_items(run: RunState, step: StepPlan) -> list[Operation]:
    """With their fallbacks, voids and compensations."""
    prefixes = tuple(f"{name}[" for name in (step.name, *step.fallbacks))
    return [run.operations[name] for name in run.progress.live if name.startswith(prefixes)]


def _ends_its_item_in_failure(run: RunState, operation: Operation) -> bool:
    if operation.phase is not Phase.FAILED or not run.plan.action(operation.name):
        return False
    return all(each.phase is Phase.FAILED for each in run.tried(operation.name))


def _unsettled(run: RunState, step: StepPlan) -> list[Operation]:
    may_stop_the_run = not (step.best_effort or run.is_stopping)
    return [
        each
        for each in _live_items(run, step)
        # One that has just failed must first have its effect on the run.
        if each.phase is Phase.OPEN
        or each.hold
        or (may_stop_the_run and _ends_its_item_in_failure(run, each))
    ]
