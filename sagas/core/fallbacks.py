"""A step's alternatives. The next is opened only when all before it are known not done."""

from sagas.core import children
from sagas.core.draft import Draft
from sagas.core.moves import is_wanted
from sagas.core.run import RunState
from sagas.core.state import Operation, Phase


def fall_back(draft: Draft, failed: Operation) -> Operation | None:
    """Returns the alternative with which the step has failed, unless another may stand for it."""
    run, names = draft.run, draft.plan.alternatives(failed.name)
    if len(names) == 1:
        return failed
    tried = run.tried(failed.name)
    if any(each.phase is not Phase.FAILED for each in tried):
        return None
    last = draft.edit(tried[-1].name)
    if len(tried) == len(names) or not is_wanted(run, following := names[len(tried)]):
        return last
    if run.progress.cancelling and last.name in draft.plan.pivots:  # it waited only for this
        return last
    step = draft.plan.action(last.name)
    # Rule: a child that was cancelled has no fallback.
    if step and step.child and children.rules_out_fallback(last):
        return last
    last.fell_back = True
    draft.note("fell_back", last.name, detail=f"to {draft.open(following).name}")
    return None


def rival_of(run: RunState, done: Operation) -> Operation | None:
    """Another alternative that has taken effect too, without an operator knowing."""
    tried = run.tried(done.name) if run.plan.has_fallbacks else ()
    others = (each for each in tried if each.name != done.name and each.phase is Phase.DONE)
    return next((each for each in others if not (each.tolerated or each.hold)), None)
