"""How a flow goes on: each event is delivered to its subscribers, whose results are events."""

from collections import Counter
from math import inf

from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import Emit, Tick
from sagas.core.moves import UNWANTED
from sagas.core.plan import FlowPlan, Subscription
from sagas.core.state import RESTING, Cause, Emitted, Hold, Phase, RunState

# Two operations without a handler: one holds a stalled flow, the other an application's event.
STALL = "flow.deadline"
FROM_APP = "event."
MAX_EVENTS = 1000


def emit(draft: Draft, event: Emit) -> None:
    name = f"{FROM_APP}{event.answer.emits}:{event.id}"
    if name in draft.run.operations:
        return
    if draft.run.unwinding or draft.progress.ended:
        raise Refused("the flow has " + ("failed" if draft.run.unwinding else "completed"))
    if len(draft.progress.events) >= MAX_EVENTS:
        raise Refused(f"the flow has had {MAX_EVENTS:,} events, which is the limit")
    operation = draft.open(name)
    operation.phase, operation.result = Phase.DONE, event.answer.value
    operation.emits = event.answer.emits
    draft.note("received", name)


def admit_subscribers(draft: Draft, tick: Tick) -> None:
    """Only where an event leads nowhere, or a renamed subscriber would do its work twice."""
    plan = draft.plan
    taken = {step.on for step in plan.steps}
    carried_on = {step.on for step in plan.steps if step.emits}
    newcomers: list[Subscription] = []
    for each in tick.subscriptions.get(plan.saga, ()):
        if (step := each.step) and step.name not in plan.positions:
            if step.on not in (carried_on if step.emits else taken):
                newcomers.append(each)
    if newcomers and not draft.progress.ended:
        draft.progress.joined += tuple(newcomers)
        draft.plan = draft.run.plan = plan.joined_by(newcomers)
        for each in newcomers:
            draft.note("subscribed", each.name)


def record_events(draft: Draft, flow: FlowPlan) -> None:
    run = draft.run
    if not draft.progress.events:
        _announce(draft, Emitted(flow.starts))
    for operation in draft.edit_live():
        earlier = draft.original(operation.name)
        if operation.phase is not Phase.OPEN and operation.name != STALL:
            if earlier is None or earlier.phase is not operation.phase:
                moved(draft)
        step, undoable = draft.plan.action(operation.name), operation.name in run.actions
        if operation.emits and operation.emits != flow.completes:
            _announce(draft, Emitted(operation.emits, operation.name, bool(step) and not undoable))
        elif operation.phase is Phase.FAILED and step and step.failure and undoable:
            if operation.reason != UNWANTED and not operation.hold:
                _announce(draft, Emitted(step.failure, operation.name, run.unwinding))


def deliver(draft: Draft) -> bool:
    """Opens an operation for each subscriber that an event has not reached. True if any."""
    run, progress = draft.run, draft.progress
    seen: Counter[str] = Counter()
    opened = False
    for index, event in enumerate(progress.events[:MAX_EVENTS]):
        seen[event.name] += 1
        if not event.final and (run.unwinding or progress.ended):
            continue
        for step in draft.plan.steps:
            name = step.name if seen[event.name] == 1 else f"{step.name}[{seen[event.name]}]"
            if step.on == event.name and name not in run.operations:
                draft.open(name).event, opened = index, True
                if not event.final:
                    progress.trail += (name,)
                    progress.cursor = len(progress.trail) - 1
    return opened


def end(draft: Draft, flow: FlowPlan) -> bool:
    """Emits the last event, now that nothing is in flight that could make it untrue."""
    run = draft.run
    if draft.progress.ended:
        return False
    if failure := draft.progress.failure:
        last = Emitted(flow.fails, failure.step or "", final=True)
    else:
        sources = (each.name for each in run.operations.values() if each.emits == flow.completes)
        if (source := min(sources, default=None)) is None:
            return False
        last = Emitted(flow.completes, source, final=True)
    draft.progress.ended = True
    _announce(draft, last)
    return True


def moved(draft: Draft) -> None:
    draft.progress.moved_at = draft.now
    if STALL in draft.progress.live:
        draft.edit(STALL).hold = None


def watch(draft: Draft, flow: FlowPlan, busy: bool) -> float:
    """Parks a flow that stands still, and says when to look at it again."""
    run, progress = draft.run, draft.progress
    if run.holds or (progress.ended and not busy):
        return inf
    if draft.before.state in RESTING:
        moved(draft)
    since = max(progress.moved_at, run.created_at)
    if draft.now < since + flow.deadline:
        # With nothing in flight, it looks for new subscribers ever less often.
        return min(since + flow.deadline, inf if busy else draft.now + max(1, draft.now - since))
    stall = draft.edit(STALL) if STALL in run.operations else draft.open(STALL)
    stall.phase = Phase.DONE
    stall.hold = Hold(Cause.STALLED, f"nothing has happened for {flow.deadline:g} s: {_why(run)}")
    return inf


def _why(run: RunState) -> str:
    if waiting := [each.name for each in run.live() if each.phase is Phase.OPEN]:
        return f"it waits for {', '.join(waiting)}"
    if len(run.progress.events) > MAX_EVENTS:
        return f"it is past the limit of {MAX_EVENTS:,} events"
    last = run.progress.events[-1].name
    if any(step.on == last for step in run.plan.steps):
        return f"no event has followed {last}"
    return f"nobody subscribes to {last}"


def _announce(draft: Draft, event: Emitted) -> None:
    events = draft.progress.events
    if not any((each.name, each.source) == (event.name, event.source) for each in events):
        draft.progress.events += (event,)
        draft.note("emitted", event.source or None, detail=event.name)
