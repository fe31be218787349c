"""What must hold, read from the providers' ledger."""

from sagas.core.plan import COMPENSATE, action_of, is_void
from sagas.core.run import Locking
from sagas.core.state import RESTING, Code, Phase, State
from tests.simulation.providers import Violation


def commit(world, run, effects):
    for entry in effects.history:
        if entry.event == "claimed" and run.lacks_locks:
            raise Violation(f"{entry.operation} was claimed without the run's locks")
        if entry.event == "claimed" and entry.operation.endswith(COMPENSATE):
            _nothing_later_stands(world, run, entry.operation)
        if entry.event == "claimed" and run.plan.action(entry.operation):
            _may_be_sent(world, run, run.operations[entry.operation])
        _follow_sleep(world, run, entry)
        _follow_child(world, run, entry)
    if run.unwinding and run.id not in world.unwinding:
        world.unwinding.add(run.id)
        if any(world.providers.standing[run.id, name] for name in run.plan.pivots):
            if not world.providers.sent_after_stopping:
                raise Violation("the run has begun to unwind, and its pivot stands")
    if any(work.priority != world.priority_of(run) for work in effects.send):
        raise Violation("work has lost the priority of its run, or of that run's parent")
    holders = (each for each in world.runs.values() if each.progress.locking is Locking.HOLDING)
    held = [name for each in holders for name in each.progress.locks]
    if len(held) > len(set(held)):
        raise Violation("two runs hold one lock")


def at_rest(world):
    for run in world.runs.values():
        awaits_a_person = any(
            step.signal and step.name in run.progress.live for step in run.plan.steps
        )
        if (
            run.state not in RESTING
            and not awaits_a_person
            and run.progress.locking is not Locking.WAITING
        ):
            raise Violation(f"the run is left {run.state}")
        if run.state in (State.COMPLETED, State.FAILED):
            _matches_the_ledger(world, run)


def at_end(world):
    for run in world.runs.values():
        if run.state not in (State.COMPLETED, State.FAILED):
            raise Violation(f"after every repair the run is {run.state}")
        _matches_the_ledger(world, run)


def _may_be_sent(world, run, action):
    attempt, name = action.attempts[-1], action.name
    is_excepted = action.extra_round or len(action.in_doubt) > 1
    if action.round > max(1, run.plan.policy(name).rounds) and not is_excepted:
        raise Violation(f"{name} has had more than its rounds")
    if attempt.claimed_at < world.asleep_until.get((run.id, name), 0):
        raise Violation(f"{name} was sent before its time, and nobody woke it")
    if len(action.in_doubt) > 1:  # sent again to establish an outcome
        return
    if run.finishing:
        raise Violation(f"{name} was sent after the run was told to finish")
    if run.plan.deadline and attempt.claimed_at >= run.created_at + run.plan.deadline:
        if not run.past_pivot and run.progress.cursor < run.action_count:
            raise Violation(f"{name} was sent after the run's deadline")


def _follow_child(world, run, entry):
    operation = run.operations.get(entry.operation)
    if not (operation and operation.child):
        return
    if entry.event == "fell_back":
        failure = world.runs[operation.child.run_id].progress.failure
        if failure.code == Code.CANCELLED:
            raise Violation(f"{operation.name} fell back, and its child was cancelled")
    elif operation.phase is Phase.FAILED and operation.child.state is not State.FAILED:
        if run.state is not State.MANUAL_INTERVENTION:
            raise Violation(f"the run is {run.state}, and knows that its child has reopened")


def _follow_sleep(world, run, entry):
    if entry.event == "asleep":
        world.asleep_until[run.id, entry.operation] = run.operations[entry.operation].attempt_at
    elif entry.event == "woken":
        for run_id, name in list(world.asleep_until):
            operation = run.operations[name] if run_id == run.id else None
            if operation and operation.phase is Phase.OPEN and not operation.in_doubt:
                if operation.attempt_at > world.now:
                    raise Violation(f"{name} sleeps on after a wake")
                del world.asleep_until[run_id, name]
    elif entry.event.startswith(("resolved", "retried", "late_", "replied")):
        world.asleep_until = {k: at for k, at in world.asleep_until.items() if k[0] != run.id}


def _nothing_is_left_open(world, run):
    for operation in run.operations.values():
        if run.plan.void(operation.name) and not operation.void:
            if any(each.accepted for each in operation.surplus):
                raise Violation(f"{operation.name} is done, and has left another request open")
    had_help = any(each.event == "parked" for run_id, each in world.history if run_id == run.id)
    for operation in () if had_help else run.operations.values():
        requests = {each.token for each in operation.attempts if each.accepted}
        if requests & world.providers.abandoned and operation.phase is Phase.FAILED:
            if not (operation.void or run.plan.never_parks(operation.name)):
                raise Violation(f"nobody has tried to withdraw the request of {operation.name}")


def _nothing_later_stands(world, run, compensation):
    providers = world.providers
    if providers.sent_after_stopping:
        return
    place = run.position(action_of(compensation))
    for (run_id, name), standing in providers.standing.items():
        if standing and run_id == run.id and (run.position(name) or 0) > place:
            if not _is_never_undone(run, name):
                raise Violation(f"{compensation} began while the later {name} stands")


def _matches_the_ledger(world, run):
    providers, completed = world.providers, run.state is State.COMPLETED
    _nothing_is_left_open(world, run)
    for (run_id, name), made in providers.made.items():
        if run_id != run.id or _only_recorded(run, name) or is_void(name):
            continue
        if made > 1:
            raise Violation(
                f"the run is {run.state}, and nobody was told that {name} happened twice"
            )
        if name.endswith(COMPENSATE) and completed:
            raise Violation(f"the run is completed, and {name} has happened")
        is_owed = run.position(name) is not None and not _is_never_undone(run, name)
        if not completed and providers.standing[run_id, name] and is_owed:
            raise Violation(f"the run has failed, and {name} stands")
    for name in _owed(world, run) if completed else ():
        step, operation = run.plan.action(name), run.standing_for(name)
        names = run.plan.alternatives(name)
        standing = [
            e for e in names if providers.standing[run.id, e] and not _only_recorded(run, e)
        ]
        if len(standing) > 1:
            raise Violation(f"the run is completed, and {' and '.join(standing)} stand")
        is_done = operation and operation.phase is Phase.DONE
        if (run.finishing or (step.best_effort and operation)) and not is_done:
            if standing:
                raise Violation(f"{name} is recorded as not done, and stands")
        elif is_done and _only_recorded(run, operation.name) and operation.void:
            continue
        elif not is_done or not (
            providers.made[run.id, operation.name]
            or (operation.name == name and (step.child or step.signal))
        ):
            raise Violation(f"the run is completed without {name}")
    for operation in run.operations.values():
        child = operation.child and world.runs[operation.child.run_id]
        if child and child.id not in world.written_off:
            stands = completed and operation.phase is Phase.DONE
            if child.state is not (State.COMPLETED if stands else State.FAILED):
                raise Violation(f"the run is {run.state}, and its child is {child.state}")


def _owed(world, run):
    for step in run.plan.steps:
        shape = world.plans.shapes.get((run.plan.saga, step.name))
        operation = run.operations.get(step.name)
        given_up = step.best_effort and shape and operation and operation.phase is Phase.SKIPPED
        if step.on in ("Trouble", "Undone") or (shape and shape.skip) or given_up:
            continue
        yield from (
            [f"{step.name}[{n}]" for n in range(shape.items)] if step.concurrency else [step.name]
        )


def _only_recorded(run, name):
    return _is_never_undone(run, name) and run.plan.alternatives(name)[-1] == name


def _is_never_undone(run, name):
    step = run.plan.action(name)
    return step and step.best_effort and step.name + COMPENSATE not in run.plan.policies
