"""What a run does next: go forward, unwind, park or rest."""

from math import inf
from operator import attrgetter

from sagas.core import (
    children,
    choreography,
    claims,
    fallbacks,
    fanout,
    locks,
    rounds,
    sequence,
    signals,
    stopping,
    unwinding,
    voids,
)
from sagas.core.draft import Draft
from sagas.core.events import LifecycleEvent
from sagas.core.evidence import fail, park
from sagas.core.moves import EndRound, Fail, Park, Send, in_flight, next_move
from sagas.core.plan import (
    COMPENSATE,
    HOOK,
    FlowPlan,
    StepPlan,
    action_of,
    is_hook,
    is_void,
    step_of,
)
from sagas.core.state import (
    RESTING,
    Cause,
    Hold,
    Operation,
    Phase,
    Queued,
    Standing,
    State,
)

_items_begun = attrgetter("begun")


def advance(draft: Draft) -> None:
    run, flow = draft.run, draft.plan.flow
    # A claim on the only live operation ends nothing and opens nothing.
    while not (draft.claims and len(run.progress.live) == 1):
        if not _has_only_gone_on(draft):
            _conclude_all(draft)
        if run.progress.cancelling and stopping.unwind_if_cancelled(draft):
            continue
        if flow:
            choreography.record_events(draft, flow)
        if run.holds or not (_go_on_in_flow(draft, flow) if flow else _go_on(draft)):
            break
    is_busy = bool(flow and in_flight(run))
    ends_at = choreography.watch(draft, flow, is_busy) if flow else stopping.deadline_of(run)
    _enter_state(draft)
    if run.progress.locks:
        locks.follow_state(draft)
    run.due_at, still_live = ends_at, []
    for operation in draft.edit_movable():
        run.due_at = min(run.due_at, _queue_work(draft, operation))
    for operation in run.live():
        if (lapses_at := _claims_lapse_at(operation)) < run.due_at:
            run.due_at = min(run.due_at, max(lapses_at, draft.grace_until))
        if operation.phase is Phase.OPEN or operation.hold or operation.quiet_at(0) == inf:
            still_live.append(operation.name)
    draft.progress.live = tuple(still_live)


def stranded_at(draft: Draft, operation: Operation, queued: Queued) -> float:
    # A run is decided before it is stored, when the time is not yet known.
    return max(queued.since, draft.run.created_at) + draft.plan.policy(operation.name).patience


def _has_only_gone_on(draft: Draft) -> bool:
    """In a straight saga, a step that is done and one that is new have nothing to conclude."""
    run = draft.run
    if not draft.plan.is_straight or run.is_stopping:
        return False
    for name in run.progress.live:
        operation = run.operations[name]
        is_done = operation.phase is Phase.DONE and not operation.finishes
        if not (is_done or (operation.phase is Phase.OPEN and draft.has_opened(name))):
            return False
    return True


def _conclude_all(draft: Draft) -> None:
    run, plan = draft.run, draft.plan
    is_plain = not (plan.has_voids or plan.has_fallbacks)
    was = _turning_points(draft, is_plain)
    for operation in draft.edit_live() if plan.has_voids else ():
        voids.conclude(draft, operation)
    # Items before their steps, which end with them.
    for operation in sorted(draft.edit_movable(), key=_items_begun):
        # In a plain saga that goes forward, one that is done draws no consequence.
        if operation.phase is not Phase.DONE or operation.finishes or not is_plain or run.unwinding:
            _conclude(draft, operation)
    if _turning_points(draft, is_plain) != was:  # which the ones that came first have not seen
        _conclude_all(draft)


def _turning_points(draft: Draft, is_plain: bool) -> tuple[object, ...]:
    phases = None if is_plain else [each.phase for each in draft.run.live()]
    return draft.progress.failure, draft.progress.finished_by, phases


def _conclude(draft: Draft, operation: Operation) -> None:
    """Ends an operation that has no move left, and draws the consequence for the run."""
    run, name = draft.run, operation.name
    step = draft.plan.action(step_of(name))
    if operation.phase is Phase.OPEN and not operation.hold:
        if draft.plan.has_voids:
            voids.begin(draft, operation)
        match next_move(run, operation, draft.now):
            case Fail(reason, code):
                fail(draft, operation, reason, code)
            case Park(reason):
                park(draft, operation, Cause.UNKNOWN, reason)
            case EndRound():
                rounds.end(draft, operation)
    if step and operation.phase is Phase.OPEN:
        if step.concurrency and name == step.name:
            fanout.conclude(draft, step, operation)
        elif step.signal and name == step.name:
            signals.conclude(draft, step, operation)
        elif step.child:
            children.conclude(draft, operation)
    if operation.phase is Phase.FAILED:
        _follow_failure(draft, operation, step)
    elif run.unwinding and (position := run.position(action_of(name))) is not None:
        unwinding.return_to(draft, operation, position)
        # Rule: a pivot's late success parks.
        if name in draft.plan.pivots and operation.phase is Phase.DONE and not operation.tolerated:
            park(draft, operation, Cause.PIVOT, "the pivot succeeded after unwinding had begun")
    if operation.phase is Phase.DONE and draft.plan.action(name):
        _follow_success(draft, operation)


def _follow_failure(draft: Draft, operation: Operation, step: StepPlan | None) -> None:
    run, name = draft.run, operation.name
    if name.endswith(COMPENSATE):
        # Rule: a compensation that fails parks.
        park(draft, operation, Cause.FAILED, f"the compensation failed: {operation.reason}")
    elif (
        not step
        or is_void(name)
        or not (last := fallbacks.fall_back(draft, operation))
        or step.best_effort
        or run.finishing
    ):
        return
    elif run.position(name) is None:
        park(draft, last, Cause.FAILED, f"it must succeed, and did not: {last.reason}")
    # Rule: a failure after the pivot parks.
    elif run.past_pivot:
        park(draft, last, Cause.FAILED, f"it failed after the pivot: {last.reason}")
    elif not run.unwinding:
        unwinding.begin(draft, run.progress.cancelling or last.failure)


def _follow_success(draft: Draft, action: Operation) -> None:
    # Rule: a request that is open beside a success under another key is voided.
    if draft.plan.has_voids:
        voids.begin(draft, action)
    if not (action.tolerated or draft.plan.never_parks(action.name)):
        # Rule: a success that its void contradicts parks.
        if action.voided_key == action.key:
            park(draft, action, Cause.SUPERSEDED, "it succeeded, and so did its void")
    # Rule: the success of a second alternative parks.
    if not (action.tolerated or draft.run.unwinding) and (
        rival := fallbacks.rival_of(draft.run, action)
    ):
        reason = f"it succeeded, and so did {rival.name}"
        action.hold = action.hold or Hold(Cause.SUPERSEDED, reason)
    if action.finishes:
        stopping.finish_with(draft, action)


def _go_on(draft: Draft) -> bool:
    if draft.run.unwinding:
        return unwinding.go_on(draft)
    return not (draft.run.lacks_locks or draft.run.finishing) and sequence.go_on(draft)


def _go_on_in_flow(draft: Draft, flow: FlowPlan) -> bool:
    run = draft.run
    if run.unwinding and in_flight(run):
        return False
    if choreography.deliver(draft) or (run.unwinding and unwinding.go_on(draft)):
        return True
    return not in_flight(run) and choreography.end(draft, flow)


def _enter_state(draft: Draft) -> None:
    run, before, busy = draft.run, draft.before, in_flight(draft.run)
    at_end = run.progress.ended if run.plan.flow else run.progress.cursor == run.action_count
    if holds := run.holds:
        run.state = State.MANUAL_INTERVENTION
    elif run.unwinding:
        run.state = State.COMPENSATING if busy else State.FAILED
    # Rule: a run that finishes early waits for what is in flight.
    elif (at_end or run.finishing) and not busy:
        run.state = State.COMPLETED
    elif before.state is not State.STARTED or any(each.attempts for each in run.live()):
        run.state = State.PENDING
    for name, hold in holds.items():
        if hold != before.holds.get(name):
            draft.note("parked", name, run.operations[name].attempt_count or None, hold.reason)
    if run.state is before.state:
        return
    if run.progress.parent and (run.state in RESTING or before.state in RESTING):
        children.tell_parent(draft, run.progress.parent)
    if run.state in RESTING:
        draft.progress.arrivals += 1
        if not holds:
            draft.note(run.state)
            draft.lifecycle.append(_lifecycle_event(draft))
        for hook in draft.plan.hooks:
            if hook.startswith(f"{HOOK}{run.state}."):
                draft.open(f"{hook}:{draft.progress.arrivals}")


def _lifecycle_event(draft: Draft) -> LifecycleEvent:
    run, plan = draft.run, draft.plan
    if plan.flow:
        kind = plan.flow.fails if run.unwinding else plan.flow.completes
    else:
        words = f"{plan.saga}_{run.state}".replace("-", "_").split("_")
        kind = "".join(word[:1].upper() + word[1:] for word in words)
    return LifecycleEvent(
        run.id, plan.saga, kind, run.state, run.progress.arrivals, draft.now, plan.publish
    )


def _queue_work(draft: Draft, operation: Operation) -> float:
    """Queues the operation's work if it is due, and says when to look at it again."""
    queued, operation.queued = operation.queued, None
    if operation.phase is not Phase.OPEN:
        return inf
    # Rule: nothing is sent without the run's locks.
    halted = (
        draft.run.state is State.MANUAL_INTERVENTION
        and not voids.goes_on_while_parked(draft.run, operation)
    ) or draft.run.lacks_locks
    if halted and not is_hook(operation.name):
        return inf
    if (step := draft.plan.action(operation.name)) and step.signal:
        return signals.expires_at(draft.run, step, operation)
    move = next_move(draft.run, operation, draft.now)
    if not isinstance(move, Send):
        return inf
    if move.at > draft.now:
        return min(move.at, move.until)
    number = (operation.lookups if move.lookup else operation.attempt_count) + 1
    if queued is None or (queued.lookup, queued.number) != (move.lookup, number):
        queued = Queued(move.lookup, number, draft.plan.policy(operation.name).queue, draft.now)
        if claims.take_up_offer(draft, operation, queued):
            return inf
    operation.queued = queued
    return min(move.until, stranded_at(draft, operation, queued))


def _claims_lapse_at(operation: Operation) -> float:
    lookup = operation.lookup
    at = min(lookup.deadline, lookup.lease_until) if lookup else inf
    for attempt in operation.attempts:
        if attempt.stopped_at is None:
            first_of = min if attempt.standing is Standing.RUNNING else max
            at = min(at, first_of(attempt.deadline, attempt.lease_until))
    return at
