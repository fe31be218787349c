"""What a repair will do, in sentences. Each is read from the core's own decision on it."""

from collections.abc import Iterator

from sagas.console.wording import named
from sagas.core.decide import decide
from sagas.core.events import Event, Outcome, Resolve
from sagas.core.moves import in_flight
from sagas.core.plan import COMPENSATE, action_of, is_void, step_of
from sagas.core.state import Operation, Phase, RunState, State


def forecast(before: RunState, event: Event, now: float) -> str:
    """Raises `Refused` as the repair would. The run comes with all of its items."""
    after, effects = decide(before, event, now)
    resolved = event.operation if isinstance(event, Resolve) else None
    sent = [each for each in effects.send if each.operation != resolved]
    again = [e.operation for e in sent if not e.lookup and _is_repeat(after, e.operation)]
    sentences = [
        *(_of_resolved(before, after, event) if isinstance(event, Resolve) else ()),
        _about(again, "will be sent again."),
        _about([e.operation for e in sent if e.lookup], "will be looked up by its reconciler."),
        *_of_run(before, after, {resolved, *again, *(e.operation for e in sent if e.lookup)}),
    ]
    return " ".join(filter(None, sentences))


def _is_repeat(run: RunState, name: str) -> bool:
    operation = run.operations[name]
    return operation.attempt_count > 0 and (operation.round == 1 or operation.spent > 0)


def _of_resolved(before: RunState, after: RunState, event: Resolve) -> Iterator[str]:
    name, was, now = event.operation, *(r.operations[event.operation] for r in (before, after))
    if event.answer.outcome is Outcome.DONE:
        yield f"{name} will count as done. Check with its provider first."
    elif now.round > was.round:
        yield f"Round {now.round:,} of {name} will begin, under a new key."
    elif now.phase is Phase.OPEN:
        yield f"{name} will be sent again. If it did take effect, that may happen twice."
    else:
        yield f"{name} will not be sent again. If it did take effect, that will not be undone."


def _of_run(before: RunState, after: RunState, told: set[str | None]) -> Iterator[str]:
    if after.holds:
        yield f"The run will {'stay' if before.holds else 'be'} parked at {named(after.holds)}."
    if after.unwinding:
        yield from _of_unwinding(after)
    elif after.progress.cancelling and not after.past_pivot:
        pivots = named(each.name for each in after.pivots)
        yield f"The run will unwind only if its pivot {pivots} turns out not done."
    elif after.finishing:
        yield _about(_in_doubt(after), "must have an outcome first.")
        yield "The run will complete, and nothing will be undone."
        yield _about(_never_run(after), "will be skipped.")
    elif after.state is State.COMPLETED:
        yield "The run will complete." if before.state is not State.COMPLETED else ""
    elif not after.holds:
        following = (step_of(each.name) for each in in_flight(after) if each.name not in told)
        steps = named(dict.fromkeys(following))
        yield f"The run will go on with {steps}." if steps else "The run will go on."


def _of_unwinding(run: RunState) -> Iterator[str]:
    owed, standing = [], []
    for each in run.operations.values():
        if each.phase is Phase.DONE and _has_an_effect(run, each):
            undo = run.operations.get(each.name + COMPENSATE)
            if not run.plan.compensation(each.name) or (each.child and each.child.past_pivot):
                standing.append(each.name)
            elif not (undo and undo.phase is Phase.DONE):
                owed.append(each.name)
    waited_for = in_flight(run)
    voided = [action_of(each.name) for each in waited_for if is_void(each.name)]
    doubtful = [name for name in _in_doubt(run) if run.plan.action(name) and name not in voided]
    yield _about(voided, "will be withdrawn by its void.")
    yield _about([each.name for each in waited_for if each.child], "will be told to unwind.")
    for can_undo, then in ((True, "will be undone"), (False, "will stay")):
        names = [name for name in doubtful if bool(run.plan.compensation(name)) is can_undo]
        yield _about(names, f"must have an outcome first, and {then} if it took effect.")
    if owed:
        yield _about(owed, "will be undone after that." if run.holds else "will be undone.")
    elif not waited_for and not run.holds:
        yield "There is nothing to undo."
    yield _about(standing, "cannot be undone, and will stay done.")
    yield "" if run.holds else "The run will end as failed."


def _has_an_effect(run: RunState, operation: Operation) -> bool:
    step = run.plan.action(operation.name)
    if step is None or step.signal or run.position(operation.name) is None:
        return False
    return not (step.concurrency and operation.name == step.name)


def _in_doubt(run: RunState) -> list[str]:
    return [each.name for each in in_flight(run) if each.in_doubt]


def _never_run(run: RunState) -> list[str]:
    def has_run(name: str) -> bool:
        each = run.operations.get(name)
        return bool(each and (each.phase is not Phase.FAILED or each.attempts or each.begun))

    return [name for name in run.plan.names if not has_run(name)]


def _about(names: list[str], predicate: str) -> str:
    return f"{named(names)} {predicate}" if names else ""
