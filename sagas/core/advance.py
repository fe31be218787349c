"""What a run does next: go forward, unwind, park or rest."""

from math import inf

from sagas.core import choreography
from sagas.core.draft import Draft
from sagas.core.events import Notice
from sagas.core.evidence import fail, park
from sagas.core.moves import Fail, Park, Send, next_move, waits_its_turn
from sagas.core.plan import COMPENSATE, HOOK, FlowPlan, action_of, is_hook
from sagas.core.state import (
    RESTING,
    Cause,
    Failure,
    Operation,
    Phase,
    Queued,
    RunState,
    Standing,
    State,
)


def advance(draft: Draft) -> None:
    run, flow = draft.run, draft.plan.flow
    while True:
        for operation in draft.edit_live():
            _conclude(draft, operation)
        if flow:
            choreography.record_events(draft, flow)
        if run.holds or not (_go_on_in_flow(draft, flow) if flow else _go_on(draft)):
            break
    stalls_at = choreography.watch(draft, flow, _busy(run)) if flow else inf
    _enter_state(draft)
    run.due_at = min([stalls_at, *(_schedule(draft, each) for each in draft.edit_live())])
    draft.progress.live = tuple(
        each.name
        for each in run.live()
        if each.phase is Phase.OPEN
        or each.hold
        or any(attempt.stopped_at is None for attempt in each.attempts)
    )


def stranded_at(draft: Draft, operation: Operation, queued: Queued) -> float:
    # A run is decided before it is stored, when the time is not yet known.
    return max(queued.since, draft.run.created_at) + draft.plan.policy(operation.name).patience


def _conclude(draft: Draft, operation: Operation) -> None:
    """Ends an operation that has no move left, and draws the consequence for the run."""
    run, progress = draft.run, draft.progress
    if operation.phase is Phase.OPEN and not operation.hold:
        match next_move(run, operation, draft.now):
            case Fail(reason):
                fail(draft, operation, reason)
            case Park(reason):
                park(draft, operation, Cause.UNKNOWN, reason)
    step = draft.plan.action(operation.name)
    position = run.position(action_of(operation.name))
    if operation.phase is Phase.FAILED:
        if operation.name.endswith(COMPENSATE):
            park(draft, operation, Cause.FAILED, f"the compensation failed: {operation.reason}")
        elif not step or step.best_effort:
            return
        elif position is None:
            park(
                draft, operation, Cause.FAILED, f"it must succeed, and did not: {operation.reason}"
            )
        elif run.past_pivot:
            park(draft, operation, Cause.FAILED, f"it failed after the pivot: {operation.reason}")
        elif not run.unwinding:
            progress.failure = Failure(operation.name, operation.reason)
    elif run.unwinding and position is not None:
        # A late report takes the unwinding back up to its step.
        progress.cursor = max(progress.cursor, position)
        if step and step.pivot and operation.phase is Phase.DONE and not operation.tolerated:
            park(draft, operation, Cause.PIVOT, "the pivot succeeded after unwinding had begun")


def _go_on(draft: Draft) -> bool:
    """Opens the next operation that is owed, if it is time. True if it did."""
    run, progress = draft.run, draft.progress
    if _busy(run):
        return False
    if run.unwinding:
        return _undo_next(draft)
    while progress.cursor < len(run.actions):
        if run.actions[progress.cursor] not in run.operations:
            draft.edit(run.actions[progress.cursor])
            return True
        progress.cursor += 1
    return False


def _go_on_in_flow(draft: Draft, flow: FlowPlan) -> bool:
    run = draft.run
    if run.unwinding and _busy(run):
        return False
    if choreography.deliver(draft) or (run.unwinding and _undo_next(draft)):
        return True
    return not _busy(run) and choreography.end(draft, flow)


def _undo_next(draft: Draft) -> bool:
    actions, operations, progress = draft.run.actions, draft.run.operations, draft.progress
    progress.cursor = min(progress.cursor, len(actions) - 1)
    while progress.cursor >= 0:
        action = operations.get(actions[progress.cursor])
        if action and action.phase is Phase.DONE:
            compensation = draft.plan.compensation(action.name)
            if compensation and compensation not in operations:
                draft.edit(compensation)
                return True
            if compensation and operations[compensation].phase is Phase.OPEN:
                return False
        progress.cursor -= 1
    return False


def _busy(run: RunState) -> bool:
    return any(
        each.phase is Phase.OPEN and not is_hook(each.name) and not waits_its_turn(run, each)
        for each in run.live()
    )


def _enter_state(draft: Draft) -> None:
    run, before, busy = draft.run, draft.before, _busy(draft.run)
    if holds := run.holds:
        run.state = State.MANUAL_INTERVENTION
    elif run.unwinding:
        run.state = State.COMPENSATING if busy else State.FAILED
    elif not busy and (draft.progress.ended or not draft.plan.flow):
        run.state = State.COMPLETED
    elif before.state is not State.STARTED or any(each.attempts for each in run.live()):
        run.state = State.PENDING
    for name, hold in holds.items():
        if hold != before.holds.get(name):
            draft.note("parked", name, len(run.operations[name].attempts) or None, hold.reason)
    if run.state is not before.state and run.state in RESTING:
        draft.progress.arrivals += 1
        if not holds:
            draft.note(run.state)
            draft.notices.append(_notice(draft))
        for hook in draft.plan.hooks:
            if hook.startswith(f"{HOOK}{run.state}."):
                draft.edit(f"{hook}:{draft.progress.arrivals}")


def _notice(draft: Draft) -> Notice:
    run, plan = draft.run, draft.plan
    if plan.flow:
        kind = plan.flow.fails if run.unwinding else plan.flow.completes
    else:
        words = f"{plan.saga}_{run.state}".replace("-", "_").split("_")
        kind = "".join(word[:1].upper() + word[1:] for word in words)
    return Notice(
        run.id, plan.saga, kind, run.state, run.progress.arrivals, draft.now, plan.publish
    )


def _schedule(draft: Draft, operation: Operation) -> float:
    """Queues the operation's work if it is due, and says when to look at it again."""
    times = [inf]
    for attempt in operation.attempts:
        if attempt.stopped_at is None:
            first_of = min if attempt.standing is Standing.RUNNING else max
            times.append(first_of(attempt.deadline, attempt.lease_until))
    if operation.lookup:
        times.append(min(operation.lookup.deadline, operation.lookup.lease_until))
    queued, operation.queued = operation.queued, None
    parked = draft.run.state is State.MANUAL_INTERVENTION and not is_hook(operation.name)
    if operation.phase is Phase.OPEN and not parked:
        move = next_move(draft.run, operation, draft.now)
        if isinstance(move, Send) and move.at > draft.now:
            times += [move.at, move.until]
        elif isinstance(move, Send):
            number = (operation.lookups if move.lookup else len(operation.attempts)) + 1
            if queued is None or (queued.lookup, queued.number) != (move.lookup, number):
                queue = draft.plan.policy(operation.name).queue
                queued = Queued(move.lookup, number, queue, draft.now)
            operation.queued = queued
            times += [move.until, stranded_at(draft, operation, queued)]
    return min(times)
