"""Tells the database of this process's subscribers, and makes a flow's plan of everyone's.

Two services can have one app name, module and queue. So a subscriber that this process lacks may
be another service's, and only `flow.retire` or an operator takes a subscriber away.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from sagas.core.errors import DefinitionError
from sagas.core.plan import action_of
from sagas.definition.choreography import Choreography
from sagas.runtime.engine import Engine
from sagas.runtime.logs import logger
from sagas.store.database import Execute
from sagas.store.records import PlanRecord
from sagas.store.subscriptions import Owner, Registration

_plans: dict[Choreography, tuple[Engine, list[Registration], PlanRecord]] = {}  # the latest


def register(engine: Engine) -> None:
    for flow in list(engine.sagas.values()):
        if isinstance(flow, Choreography) and flow.operations:
            engine.store.subscriptions.revise(flow.name, partial(_revised, engine, flow))


def plan_with_subscribers(engine: Engine, flow: Choreography, execute: Execute) -> PlanRecord:
    """This process speaks only for code whose workers have not yet spoken for it."""
    registered = engine.store.subscriptions.of(flow.name, execute)
    if (last := _plans.get(flow)) and last[0] is engine and last[1] == registered:
        return last[2]
    subscriptions = {
        each.subscription.name: each.subscription
        for owner, own in _own(engine, flow).items()
        if not any(_is_version_of(other, owner, own) for other in registered)
        for each in own
    }
    subscriptions |= {each.name: each for _, each in registered}
    in_order = (subscriptions[name] for name in sorted(subscriptions))
    plan = PlanRecord(engine.plan(flow).plan.joined_by(in_order))
    _plans[flow] = engine, registered, plan
    return plan


def once_ours(engine: Engine, flow: Choreography) -> set[str]:
    """The subscribers that earlier versions of this process's code have recorded."""
    owners = _own(engine, flow)
    return {
        each.subscription.name
        for each in engine.store.subscriptions.of(flow.name)
        if any(_is_version_of(each, owner, own) for owner, own in owners.items())
    }


def _revised(
    engine: Engine, flow: Choreography, registered: Sequence[Registration]
) -> list[Registration]:
    owners = _own(engine, flow)
    ours = {each.subscription.name: each for own in owners.values() for each in own}
    known = {each.name for _, each in registered}
    newcomers = [each for name, each in ours.items() if name not in known]
    kept = []
    for other in registered:
        name = other.subscription.name
        label = f"{flow.name}.{name}"
        removal = engine.command(f"subscribers {flow.name} --remove {name}")
        if name in ours:
            if (here := _whose(ours[name])) != (there := _whose(other)):
                raise DefinitionError(
                    f"{label} is recorded for {there}, and this worker would replace it with the "
                    f"one of {here}. If they are two services, give this one another name=. If it "
                    f"has moved, stop starting runs, run `{removal}`, and start this worker again"
                )
        elif any(_withdraws(owner, other) for owner in owners):
            logger.info("%s is no longer a subscriber of new runs", label)
        elif renamed := next(_look_alikes(other, newcomers), None):
            raise DefinitionError(
                f"{flow.name}.{renamed} takes and returns the same events as {name}, in the same "
                f"app, module and queue, and runs would do both. If it replaces {name}, keep that "
                f"under @flow.retire or run `{removal}`; if it is another service's, give that "
                "service's Celery app another name"
            )
        else:
            kept.append(other)
            if any(owner.place == other.owner.place for owner in owners):
                logger.warning("%s is not in this worker; if it is gone, run `%s`", label, removal)
    return [*kept, *ours.values()]


def _withdraws(owner: Owner, other: Registration) -> bool:
    """Code that retires a subscriber does, and so does going back to before that code."""
    is_older = not set(owner.active).isdisjoint(other.owner.retired)
    is_retired = other.subscription.name in owner.retired
    return owner.place == other.owner.place and (is_retired or is_older)


def _is_version_of(other: Registration, owner: Owner, own: Sequence[Registration]) -> bool:
    theirs = other.owner.names
    is_related = not theirs or bool(theirs & owner.names) or any(_look_alikes(other, own))
    return owner.place == other.owner.place and is_related


def _look_alikes(other: Registration, own: Sequence[Registration]) -> Iterator[str]:
    """Those that may be the other under a new name."""
    for owner, each in own:
        if owner.place == other.owner.place and each.step and (step := other.subscription.step):
            if each.step.on == step.on and set(each.step.emits) & set(step.emits):
                yield each.name


def _whose(registration: Registration) -> str:
    """All that can tell two subscribers of one name apart."""
    step = registration.subscription.step
    event = f" on {step.on}" if step else ""
    return f"the app, module and queue `{registration.owner.place}`{event}"


def _own(engine: Engine, flow: Choreography) -> dict[Owner, list[Registration]]:
    plan = engine.plan(flow).plan
    active = {each.name: each for each in flow.subscriptions(plan)}
    places: dict[str, list[str]] = {}
    for name, each in sorted(flow.operations.items()):
        if name == action_of(name):
            place = f"{engine.app.main} {each.operation.module} {plan.policy(name).queue}"
            places.setdefault(place, []).append(name)
    owners = (
        Owner(
            place,
            active=tuple(name for name in names if name in active),
            retired=tuple(name for name in names if name not in active),
        )
        for place, names in places.items()
    )
    return {owner: [Registration(owner, active[name]) for name in owner.active] for owner in owners}
