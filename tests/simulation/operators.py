"""People. They tell the truth about what they can see, whenever they like."""

from contextlib import suppress

from sagas import Refused
from sagas.core.decide import decide
from sagas.core.events import (
    Cancel,
    FinishRequested,
    Resolve,
    RetryRequested,
    Signal,
    WakeRequested,
)
from sagas.core.plan import COMPENSATE, PREPARE, action_of, is_void
from sagas.core.state import Cause, Phase
from tests.simulation.providers import NOT_DONE, REJECTED


def meddle(actor, world):
    run = world.random.choice(list(world.runs.values()))
    more = [FinishRequested(), WakeRequested()] * world.plans.is_process
    event = world.random.choice([Cancel(), RetryRequested(), None, None, *more])
    if event is None:
        name = world.random.choice([*run.progress.live, ""])

        def resolve(run, now):
            # Looked up at this very moment, as a reconciler's answer is.
            hold, operation = run.holds.get(name), run.operations.get(name)
            if (
                not operation
                or operation.phase is not Phase.OPEN
                or (hold and hold.cause is not Cause.UNKNOWN)
            ):
                raise Refused("not worth a look")
            denial = world.random.choice([NOT_DONE, REJECTED])
            shows = world.providers.shows((run.id, name), operation.key)
            answer = world.done(run, name) if shows else denial
            return decide(run, Resolve(name, answer, attempt=operation.attempt_count), now)

        with suppress(Refused):
            yield from world.commit(actor, run.id, resolve)
    else:
        yield from world.apply(actor, run.id, event)


def signal(actor, world):
    run = world.random.choice(list(world.runs.values()))
    for step in run.plan.steps:
        if step.signal:
            yield from world.apply(actor, run.id, Signal(step.name, "1"))


def repairs(world):
    """Each run that needs a person, with the events that the person then sends."""
    for run in list(world.runs.values()):
        for name, hold in run.holds.items():
            if hold.cause is not Cause.CHILD:
                yield run.id, [_way_out(world, run, name, hold.cause)]
                break
    for run in list(world.runs.values()):
        if any(step.signal and step.name in run.progress.live for step in run.plan.steps):
            yield run.id, [Signal(step.name, "1") for step in run.plan.steps]


def _way_out(world, run, name, cause):
    providers, operation, action = world.providers, (run.id, name), (run.id, action_of(name))
    step = run.plan.action(action_of(name))
    if step and step.child and (child := run.operations[action[1]].child):
        world.written_off.add(child.run_id)
        return Resolve(name, world.done(run, name))
    if step and step.signal:
        return Resolve(name, world.done(run, name))
    rivals = [each for each in run.plan.alternatives(name) if each != name]
    if cause is Cause.SUPERSEDED and providers.standing[action]:
        if not any(providers.standing[run.id, each] for each in rivals):
            return Resolve(name, world.done(run, name))
    if cause in (Cause.PIVOT, Cause.SUPERSEDED):
        providers.standing[action] = providers.made[operation] = 0
        return Resolve(name, REJECTED, attempt=run.operations[name].attempt_count)
    if cause not in (Cause.UNKNOWN, Cause.DISPUTED) or name.endswith(PREPARE):
        return RetryRequested()
    if not providers.made[operation]:
        return Resolve(name, NOT_DONE, attempt=run.operations[name].attempt_count)
    if is_void(name):
        return Resolve(name, world.done(run, name))
    providers.made[operation] = 1  # any second effect is undone by hand
    providers.standing[action] = 0 if providers.made[run.id, action[1] + COMPENSATE] else 1
    return Resolve(name, world.done(run, name))
