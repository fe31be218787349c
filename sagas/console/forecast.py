"""What a repair will do, in sentences. Each is read from the core's own decision on it."""

from collections.abc import Iterable, Iterator

from sagas.console.wording import named
from sagas.core.cached import cached_property
from sagas.core.decide import decide
from sagas.core.events import Event, Outcome, Resolve
from sagas.core.moves import in_flight
from sagas.core.plan import COMPENSATE, action_of, is_void, step_of
from sagas.core.run import RunState
from sagas.core.state import Phase, State


class Forecast:
    """The run comes with all of its items."""

    def __init__(self, run: RunState) -> None:
        self._before = run

    def of(self, event: Event, now: float) -> str:
        """Raises `Refused` as the repair would."""
        after, effects = decide(self._before, event, now)
        resolved = event.operation if isinstance(event, Resolve) else None
        sent = [each for each in effects.send if each.operation != resolved]
        lookups = [each.operation for each in sent if each.lookup]
        again = [e.operation for e in sent if not e.lookup and _is_repeat(after, e.operation)]
        sentences = [
            self._of_resolved(after, event) if isinstance(event, Resolve) else "",
            _about(again, "will be sent again."),
            _about(lookups, "will be looked up by its reconciler."),
            *self._of_run(after, effects.changed, told={resolved, *again, *lookups}),
        ]
        return " ".join(filter(None, sentences))

    def _of_resolved(self, after: RunState, event: Resolve) -> str:
        name = event.operation
        was, now = self._before.operations[name], after.operations[name]
        if event.answer.outcome is Outcome.DONE:
            return f"{name} will count as done. Check with its provider first."
        if now.round > was.round:
            return f"Round {now.round:,} of {name} will begin, under a new key."
        if now.phase is Phase.OPEN:
            return f"{name} will be sent again. If it did take effect, that may happen twice."
        return f"{name} will not be sent again. If it did take effect, that will not be undone."

    def _of_run(
        self, after: RunState, changed: Iterable[str], told: set[str | None]
    ) -> Iterator[str]:
        before = self._before
        if after.state is before.state and after.state in (State.COMPLETED, State.FAILED):
            return
        if after.holds:
            yield f"The run will {'stay' if before.holds else 'be'} parked at {named(after.holds)}."
        if after.unwinding:
            touched = {name: _can_undo(after, name) for name in sorted(map(action_of, changed))}
            yield from _of_unwinding(after, self._effects | touched)
        elif after.progress.cancelling and not after.past_pivot:
            pivots = named(each.name for each in after.pivots)
            yield f"The run will unwind only if its pivot {pivots} turns out not done."
        elif after.finishing:
            children = [each.name for each in in_flight(after) if each.child]
            doubtful = [e.name for e in in_flight(after) if e.in_doubt and not e.child]
            yield _about(children, "will be told to finish early too.")
            yield _about(doubtful, "must have an outcome first.")
            given_up = [n for n in sorted({*changed, *before.holds}) if _is_given_up(after, n)]
            yield _about([n for n in given_up if n not in told], "will be left not done.")
            then = "then " if children or doubtful or after.holds else ""
            yield f"The run will {then}complete, and nothing will be undone."
            yield _about(
                [n for n in after.plan.names if not _has_run(after, n)], "will be skipped."
            )
        elif after.state is State.COMPLETED:
            yield "The run will complete."
        elif not after.holds:
            following = (step_of(each.name) for each in in_flight(after) if each.name not in told)
            steps = named(dict.fromkeys(following))
            yield f"The run will go on with {steps}." if steps else "The run will go on."

    @cached_property
    def _effects(self) -> dict[str, bool | None]:
        """Found once, since a large fan-out has many repairs and each changes only a few items."""
        return {name: _can_undo(self._before, name) for name in self._before.operations}


def _of_unwinding(run: RunState, effects: dict[str, bool | None]) -> Iterator[str]:
    awaited = in_flight(run)
    voided = [action_of(each.name) for each in awaited if is_void(each.name)]
    doubtful = [e.name for e in awaited if e.in_doubt and run.plan.action(e.name)]
    yield _about(voided, "will be voided, unless it is too late for that.")
    yield _about([each.name for each in awaited if each.child], "will be told to unwind.")
    for can_undo, then in ((True, "will be undone"), (False, "will stay done")):
        names = [n for n in doubtful if bool(run.plan.compensation(n)) is can_undo]
        yield _about(names, f"must have an outcome first, and {then} if it took effect.")
    if owed := [name for name, can_undo in effects.items() if can_undo]:
        yield _about(owed, "will be undone after that." if run.holds else "will be undone.")
    elif not awaited and not run.holds:
        yield "No compensation will be sent."
    standing = [name for name, can_undo in effects.items() if can_undo is False]
    yield _about(standing, "cannot be undone, and will stay done.")
    yield "" if run.holds else "The run will end as failed."


def _can_undo(run: RunState, name: str) -> bool | None:
    """None unless it is an action whose effect stands, and which unwinding comes to."""
    operation, step = run.operations[name], run.plan.action(name)
    if operation.phase is not Phase.DONE or step is None or run.position(name) is None:
        return None
    undo = run.operations.get(name + COMPENSATE)
    if (
        step.signal
        or (step.concurrency and name == step.name)
        or (undo and undo.phase is Phase.DONE)
    ):
        return None
    return bool(run.plan.compensation(name)) and not (
        operation.child and operation.child.past_pivot
    )


def _is_repeat(run: RunState, name: str) -> bool:
    operation = run.operations[name]
    return operation.attempt_count > 0 and (operation.round == 1 or operation.spent > 0)


def _is_given_up(run: RunState, name: str) -> bool:
    operation = run.operations[name]
    return bool(run.plan.action(name) and operation.phase is Phase.FAILED and operation.attempts)


def _has_run(run: RunState, step: str) -> bool:
    each = run.operations.get(step)
    return bool(each and (each.phase is not Phase.FAILED or each.attempts or each.begun))


def _about(names: list[str], predicate: str) -> str:
    return f"{named(names)} {predicate}" if names else ""
