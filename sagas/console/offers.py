"""The repairs that a run can take now. One that the core would refuse is not offered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from sagas.api.status import Basis, Status
from sagas.console.explain import Explanation, WayOut
from sagas.console.forecast import Forecast
from sagas.console.forms import Input, inputs_for, step_for
from sagas.core.errors import Refused
from sagas.core.events import (
    Answer,
    Cancel,
    Event,
    FinishRequested,
    Outcome,
    Resolve,
    RetryRequested,
    Signal,
    WakeRequested,
)
from sagas.core.state import Cause
from sagas.definition.arguments import check_can_complete
from sagas.definition.outcomes import Finish

_OUTCOMES = {
    "done": (Outcome.DONE, "as done"),
    "finish": (Outcome.DONE, "as done, and finish the run"),
    "not-done": (Outcome.NOT_DONE, "as not done"),
    "again": (Outcome.AGAIN, "as ended, for this round"),
    "rejected": (Outcome.REJECTED, "as rejected"),
}
_SUPERSEDED = {"done": "Let {} stand", "rejected": "Mark {} as undone by hand"}


@dataclass(frozen=True)
class Offer:
    verb: str  # retry, cancel, finish, wake, signal or resolve
    label: str
    effect: str = ""  # what it will do, by a dry run
    obstacle: str = ""  # why it is refused until its operation has settled
    operation: str = ""
    outcome: str = ""
    attempt: int | None = None
    cause: str = ""
    inputs: tuple[Input, ...] = ()  # for its result or value


def offers(status: Status, parked: Sequence[Explanation]) -> list[Offer]:
    if status.pruned:
        return []
    basis = status._basis()
    forecast = Forecast(basis.run)
    tried = (_tried(basis, forecast, *each) for each in _candidates(status, basis, parked))
    return list(filter(None, tried))


def inputs_of(basis: Basis, verb: str, operation: str) -> tuple[Input, ...]:
    step = step_for(basis, operation)
    return inputs_for(step, "Value" if verb == "signal" else "Result") if step else ()


def _candidates(
    status: Status, basis: Basis, parked: Sequence[Explanation]
) -> Iterator[tuple[Offer, Event]]:
    for each in parked:
        yield from (_resolution(basis, each, way) for way in each.ways_out if way.outcome)
    yield Offer("retry", "Retry"), RetryRequested()
    for name in status.awaits:
        inputs = inputs_of(basis, "signal", name)
        yield Offer("signal", f"Send {name}", operation=name, inputs=inputs), Signal(name, "null")
    yield Offer("wake", "Wake now"), WakeRequested()
    yield Offer("finish", "Finish early"), FinishRequested()
    yield Offer("cancel", "Cancel run"), Cancel()


def _resolution(basis: Basis, parked: Explanation, way: WayOut) -> tuple[Offer, Event]:
    name, word = parked.operation, way.outcome or ""
    outcome, wording = _OUTCOMES[word]
    label = f"Mark {name} {wording}"
    if parked.cause in (Cause.PIVOT, Cause.SUPERSEDED):
        label = _SUPERSEDED[word].format(name)
    offer = Offer(
        "resolve",
        label + (f" (attempt {parked.attempt})" if parked.attempt else ""),
        operation=name,
        outcome=word,
        attempt=parked.attempt,
        cause=parked.cause,
        inputs=inputs_of(basis, "resolve", name) if way.takes_result else (),
    )
    answer, step = Answer(outcome), step_for(basis, name)
    if outcome is Outcome.DONE:
        always = step and step.may_finish and step.handler.succeeds_only_with(Finish)
        answer = Answer(outcome, value="null", finishes=word == "finish" or bool(always))
    return offer, Resolve(name, answer, attempt=parked.attempt)


def _tried(basis: Basis, forecast: Forecast, offer: Offer, event: Event) -> Offer | None:
    run, now = basis.run, basis.now
    try:
        effect = forecast.of(event, now)
        if offer.verb == "finish" and (saga := basis.engine.sagas.get(run.plan.saga)):
            check_can_complete(saga, run)
        return replace(offer, effect=effect)
    except Refused as refusal:
        obstacle = str(refusal)
    if offer.verb != "resolve" or not run.operations[offer.operation].in_doubt:
        return None
    # A denial is refused until the operation is quiet, so it is tried at that time too.
    quiet_at = run.operations[offer.operation].quiet_at(run.plan.policy(offer.operation).settle)
    try:
        effect = "" if quiet_at == inf else forecast.of(event, max(now, quiet_at))
    except Refused:
        return None
    return replace(offer, effect=effect, obstacle=obstacle)
