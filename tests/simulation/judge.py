"""What must hold, read from the providers' ledger."""

from sagas.core.plan import COMPENSATE, action_of
from sagas.core.state import RESTING, Locking, Phase, State
from tests.simulation.providers import Violation


def commit(world, run, effects):
    for entry in effects.history:
        if entry.event == "claimed" and run.lacks_locks:
            raise Violation(f"{entry.operation} was claimed without the run's locks")
        if entry.event == "claimed" and entry.operation.endswith(COMPENSATE):
            _nothing_later_stands(world, run, entry.operation)
    holders = [each for each in world.runs.values() if each.progress.locking is Locking.HOLDING]
    if len(holders) > 1:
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


def _nothing_later_stands(world, run, compensation):
    providers = world.providers
    if providers.sent_after_stopping:
        return
    place = run.position(action_of(compensation))
    for (run_id, name), standing in providers.standing.items():
        if standing and run_id == run.id and (run.position(name) or 0) > place:
            if not _only_recorded(run, name):
                raise Violation(f"{compensation} began while the later {name} stands")


def _matches_the_ledger(world, run):
    providers, completed = world.providers, run.state is State.COMPLETED
    for (run_id, name), made in providers.made.items():
        if run_id != run.id or _only_recorded(run, name):
            continue
        if made > 1:
            raise Violation(
                f"the run is {run.state}, and nobody was told that {name} happened twice"
            )
        if name.endswith(COMPENSATE) and completed:
            raise Violation(f"the run is completed, and {name} has happened")
        if not completed and providers.standing[run_id, name] and run.position(name) is not None:
            raise Violation(f"the run has failed, and {name} stands")
    for name in _owed(world, run) if completed else ():
        step, operation = run.plan.action(name), run.operations.get(name)
        if step.best_effort and operation and operation.phase is not Phase.DONE:
            if providers.standing[run.id, name] and not _only_recorded(run, name):
                raise Violation(f"{name} is recorded as failed, and stands")
        elif not operation or not (step.child or step.signal or providers.made[run.id, name]):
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
        given_up = step.best_effort and shape and run.operations[step.name].phase is Phase.SKIPPED
        if step.on in ("Trouble", "Undone") or (shape and shape.skip) or given_up:
            continue
        yield from (
            [f"{step.name}[{n}]" for n in range(shape.items)] if step.concurrency else [step.name]
        )


def _only_recorded(run, name):
    step = run.plan.action(name)
    return step and step.best_effort and step.name + COMPENSATE not in run.plan.policies
