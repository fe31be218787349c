"""Why a run is parked, in sentences, and each way out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from shlex import quote

from sagas.api.operation_status import OperationStatus
from sagas.api.status import Parked, Status
from sagas.console.forms import step_for
from sagas.console.wording import named
from sagas.core.plan import PREPARE, action_of
from sagas.core.state import Cause

_NOT_KNOWN = {
    Cause.UNKNOWN: "Whether {name} took effect is not known.",
    Cause.DISPUTED: "How many times {name} took effect is not known.",
    Cause.UNSTORABLE: "{name} took effect, but its result is not known.",
    Cause.CHILD: "How {name} will end is not known.",
}


@dataclass(frozen=True)
class WayOut:
    when: str
    command: str
    verb: str  # retry, cancel, resolve, or show for another run
    outcome: str | None = None  # for resolve
    takes_result: bool = False


@dataclass(frozen=True)
class Explanation:
    operation: str
    cause: str
    reason: str
    attempt: int  # the latest, to give to `resolve`
    known: str
    not_known: str
    idempotency_key: str | None  # to look for at the provider
    ways_out: list[WayOut]
    advice: str  # what to write, so that the next run does not park
    child: str | None = None  # the run that the operation is, or undoes


def operations(status: Status) -> Iterator[OperationStatus]:
    for step in status.steps.values():
        for action in (step, *step.items):
            yield from filter(None, (action, action.void, action.compensation))
    yield from status.hooks.values()


def explanations(status: Status, command: Callable[[str], str]) -> list[Explanation]:
    by_name = {each.name: each for each in operations(status)} if status.parked else {}
    found, known = [], _known(status) if status.parked else ""
    for parked in status.parked:
        operation = by_name.get(parked.operation)
        unsure = _NOT_KNOWN.get(Cause(parked.cause), "The outcome of {name} is not in doubt.")
        if operation and operation.state == "unknown" and parked.cause != Cause.DISPUTED:
            unsure = _NOT_KNOWN[Cause.UNKNOWN]
        action = by_name.get(action_of(parked.operation))
        child = action.child if action else None
        found.append(
            Explanation(
                *(parked.operation, parked.cause, parked.reason, parked.attempt),
                known=known,
                not_known=unsure.format(name=parked.operation),
                idempotency_key=operation.idempotency_key
                if operation and operation.attempts and not child
                else None,
                ways_out=list(_ways_out(status, parked, operation, command)),
                advice=parked.advice,
                child=child,
            )
        )
    return found


def _known(status: Status) -> str:
    actions = [each for step in status.steps.values() for each in step.items or (step,)]
    done, undone = (
        named(each.name for each in actions if each.state == state)
        for state in ("done", "compensated")
    )
    return f"Done and not undone: {done or 'nothing'}." + (undone and f" Undone: {undone}.")


def _ways_out(
    status: Status, parked: Parked, operation: OperationStatus | None, command: Callable[[str], str]
) -> Iterator[WayOut]:
    name, cause = parked.operation, parked.cause

    def verb(when: str, word: str) -> WayOut:
        return WayOut(when, command(f"{word} {status.id}"), word)

    def resolve(when: str, outcome: str) -> WayOut:
        takes_result = outcome in ("done", "finish") and name == action_of(name)
        words = f"resolve {status.id} {quote(name)} {outcome}" + " --result JSON" * takes_result
        words += f" --attempt {parked.attempt}"
        return WayOut(when, command(words), "resolve", outcome, takes_result)

    if cause == Cause.CHILD and operation:
        yield WayOut("To see and repair its run", command(f"show {operation.child}"), "show")
    elif cause in (Cause.PIVOT, Cause.SUPERSEDED):
        yield resolve("Once it is undone by hand", "rejected")
        yield resolve("To let it stand", "done")
    elif cause == Cause.UNSTORABLE:
        yield resolve("To give its result", "done")
    elif cause in (Cause.UNKNOWN, Cause.DISPUTED):
        yield resolve("If it took effect, exactly once", "done")
        if status.can_finish and (step := step_for(status._basis(), name)) and step.may_finish:
            yield resolve("If it did, and that completes the run", "finish")
        if not operation or operation.state not in ("done", "compensated"):
            yield resolve("If it did not, to try again", "not-done")
            if operation and operation.round < operation.rounds:
                yield resolve("If it did not, to go on with the next round", "again")
            yield resolve("If it did not, to give up", "rejected")
            yield verb("To let the run check again", "retry")
    else:
        yield verb("Once the cause is fixed", "retry")
        if cause != Cause.STALLED and not name.endswith(PREPARE):
            yield resolve("If it was done by hand", "done")
        if status.can_cancel:
            yield verb("To unwind the run", "cancel")
