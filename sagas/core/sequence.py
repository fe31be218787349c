"""A saga going forward: a step begins when those that it needs have ended."""

from sagas.core import fanout
from sagas.core.draft import Draft
from sagas.core.plan import PREPARE, StepPlan
from sagas.core.run import RunState
from sagas.core.state import Phase, Shape


def go_on(draft: Draft) -> bool:
    """Opens whatever is ready. True if it did."""
    run, progress, steps = draft.run, draft.progress, draft.plan.steps
    while progress.cursor < len(steps) and _ended(run, steps[progress.cursor].name):
        progress.cursor += 1
    if progress.cursor == len(steps):
        return False
    opened = _begin(draft, steps[progress.cursor])
    for step in draft.plan.branches:
        if not _ended(run, step.name) and all(_ended(run, each) for each in step.needs or ()):
            opened |= _begin(draft, step)
    return opened


def _ended(run: RunState, step: str) -> bool:
    operation = run.operations.get(step)
    if operation is None or not (operation.fell_back or operation.void):
        return operation is not None and operation.phase is not Phase.OPEN
    # Rule: a step has not ended while a fallback or a void of it is open.
    return not any(
        each.phase is Phase.OPEN or run.is_being_voided(each) for each in run.tried(step)
    )


def _begin(draft: Draft, step: StepPlan) -> bool:
    operations, shape = draft.run.operations, None
    if step.name in operations:
        return step.concurrency > 0 and fanout.begin_items(draft, step)
    if step.prepared:
        prepare = operations.get(step.name + PREPARE)
        if prepare is None:
            draft.open(step.name + PREPARE)
        if prepare is None or prepare.phase is Phase.OPEN:
            return prepare is None
        shape = prepare.shape or Shape(skip=True)  # only a best-effort step gets here without one
    operation = draft.open(step.name)
    operation.shape = shape
    if shape and shape.skip:
        operation.phase = Phase.SKIPPED
        draft.note("skipped", step.name)
    elif shape and (shape.not_before or shape.after):
        operation.attempt_at = max(shape.not_before, draft.now + shape.after)
        draft.note(
            "asleep", step.name, detail=f"for {max(0, operation.attempt_at - draft.now):.0f} s"
        )
    elif step.signal:
        operation.waiting_since = draft.now
        draft.note("waiting", step.name, detail="for its signal")
    return True
