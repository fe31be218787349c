"""A step that waits for a value from outside, holding no worker and no message."""

from math import inf

from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import Answer, Outcome, Signal
from sagas.core.evidence import fail, finish
from sagas.core.moves import UNWANTED
from sagas.core.plan import StepPlan
from sagas.core.run import RunState
from sagas.core.state import Cause, Code, Operation, Phase

KEPT = "signal."  # an operation without a handler holds the value until the step comes to it


def receive(draft: Draft, event: Signal) -> None:
    run, step = draft.run, draft.plan.action(event.step)
    if step is None or not step.signal:
        raise Refused(f"the run has no signal {event.step!r}")
    if KEPT + step.name in run.operations:
        return
    waiting = run.operations.get(step.name)
    if run.unwinding:
        raise Refused(f"the run is failing or has failed ({run.progress.failure})")
    is_over = (
        waiting
        and not waiting.hold
        and (waiting.phase is not Phase.OPEN or draft.now >= expires_at(run, step, waiting))
    )
    if is_over or run.finishing:
        raise Refused(f"the run no longer waits for {step.name}")
    kept = draft.open(KEPT + step.name)
    kept.phase, kept.result = Phase.DONE, event.value
    draft.note("signalled", step.name, by=event.by)
    if waiting and waiting.hold and waiting.hold.cause is Cause.FAILED:  # too late, after a pivot
        waiting = draft.edit(step.name)
        waiting.phase, waiting.hold, waiting.refusal = Phase.OPEN, None, None


def conclude(draft: Draft, step: StepPlan, operation: Operation) -> None:
    if draft.run.is_stopping:
        fail(draft, operation, UNWANTED)
    elif kept := draft.run.operations.get(KEPT + step.name):
        draft.note("done", step.name)
        finish(draft, operation, Answer(Outcome.DONE, value=kept.result), operation.key)
    elif draft.now >= expires_at(draft.run, step, operation):
        fail(draft, operation, "its signal did not come in time", Code.TIMEOUT)


def expires_at(run: RunState, step: StepPlan, operation: Operation) -> float:
    if step.signal_timeout is None:
        return inf
    return max(operation.waiting_since, run.created_at) + step.signal_timeout
