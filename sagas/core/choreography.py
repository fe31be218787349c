"""How a flow goes on: each event is delivered to its subscribers, whose results are events."""

from math import inf

from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import Emit, Tick
from sagas.core.items import whole
from sagas.core.moves import UNWANTED
from sagas.core.plan import FlowPlan, Subscription
from sagas.core.run import FROM_APP, LATER_EVENT, LATER_STEP, RunState
from sagas.core.state import RESTING, Cause, Emitted, Hold, Operation, Phase

STALL = "flow.deadline"  # an operation without a handler, which parks a stalled flow
MAX_EVENTS = 1000
IN_PROGRESS = 32  # events and deliveries; later ones are stored as items


def emit(draft: Draft, event: Emit) -> None:
    name = f"{FROM_APP}{event.answer.emits}:{event.id}"
    if name in draft.run.operations:
        return
    if draft.run.unwinding or draft.progress.ended:
        raise Refused("the flow has " + ("failed" if draft.run.unwinding else "completed"))
    if draft.run.event_count >= MAX_EVENTS:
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
        draft.run.operations = whole(draft.run.operations)  # in one request, as all are needed
        draft.progress.joined += tuple(newcomers)
        draft.progress.delivered = ()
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
        step = draft.plan.action(operation.name)
        undoable = run.position(operation.name) is not None
        is_contradicted = operation.hold and operation.hold.cause is Cause.SUPERSEDED
        if is_contradicted or run.is_being_voided(operation):
            continue
        if operation.emits and operation.emits != flow.completes:
            final = bool(step) and not undoable
            _announce_once(draft, operation, Emitted(operation.emits, operation.name, final))
        elif operation.phase is Phase.FAILED and step and step.failure and undoable:
            if operation.reason != UNWANTED and not operation.hold:
                event = Emitted(step.failure, operation.name, run.unwinding)
                _announce_once(draft, operation, event)


def deliver(draft: Draft) -> bool:
    """Opens an operation for each subscriber that an event has not reached. True if any."""
    run, progress, opened = draft.run, draft.progress, False
    seen = dict(progress.delivered)
    for index in range(sum(seen.values()), min(run.event_count, MAX_EVENTS)):
        event = run.event(index)
        count = seen[event.name] = seen.get(event.name, 0) + 1
        if not event.final and (run.unwinding or progress.ended):
            continue
        for step in draft.plan.steps:
            name = step.name if count == 1 else f"{step.name}[{count}]"
            if step.on == event.name and name not in run.operations:
                delivery, opened = draft.open(name), True
                delivery.event = index
                if not event.final:
                    _add_to_trail(draft, delivery)
    progress.delivered = tuple(seen.items())
    return opened


def end(draft: Draft, flow: FlowPlan) -> bool:
    """Emits the last event, now that nothing is in flight that could make it untrue."""
    run = draft.run
    if draft.progress.ended:
        return False
    if failure := draft.progress.failure:
        last = Emitted(flow.fails, failure.step or "", final=True)
    else:
        # An operation that has emitted this is always loaded; see `RunState.needs`.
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
    if run.event_count > MAX_EVENTS:
        return f"it is past the limit of {MAX_EVENTS:,} events"
    last = run.event(run.event_count - 1).name
    if any(step.on == last for step in run.plan.steps):
        return f"no event has followed {last}"
    return f"nobody subscribes to {last}"


def _announce_once(draft: Draft, source: Operation, event: Emitted) -> None:
    early = ((each.name, each.source) for each in draft.progress.events)
    if event.name not in source.announced and (event.name, event.source) not in early:
        if len(draft.progress.events) >= IN_PROGRESS:
            source.announced += (event.name,)
        _announce(draft, event)


def _announce(draft: Draft, event: Emitted) -> None:
    if len(draft.progress.events) < IN_PROGRESS:
        draft.progress.events += (event,)
    else:
        _record(draft, LATER_EVENT.format(draft.run.event_count), event)
        draft.progress.later_events += 1
    draft.note("emitted", event.source or None, detail=event.name)


def _add_to_trail(draft: Draft, delivery: Operation) -> None:
    progress = draft.progress
    progress.cursor = draft.run.action_count
    if len(progress.trail) < IN_PROGRESS:
        progress.trail += (delivery.name,)
    else:
        _record(draft, LATER_STEP.format(progress.cursor), Emitted(delivery.name))
        delivery.place, progress.later_steps = progress.cursor, progress.later_steps + 1


def _record(draft: Draft, name: str, content: Emitted) -> None:
    operation = draft.open(name)
    operation.phase, operation.record = Phase.DONE, content
