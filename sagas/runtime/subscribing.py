"""Tells the database of this process's subscribers, and makes a flow's plan of everyone's."""

from typing import TYPE_CHECKING

from sagas.core.plan import Subscription
from sagas.definition.choreography import Choreography
from sagas.store.database import Execute
from sagas.store.records import PlanRecord

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine


def register(engine: "Engine") -> None:
    for flow in list(engine.sagas.values()):
        if isinstance(flow, Choreography) and flow.operations:
            engine.store.subscriptions.replace(flow.name, _own(engine, flow))


def plan_with_subscribers(engine: "Engine", flow: Choreography, execute: Execute) -> PlanRecord:
    """This process speaks only for code whose workers have not yet spoken for it."""
    registered = engine.store.subscriptions.of(flow.name, execute)
    owners = {owner for owner, _ in registered}
    subscriptions: dict[str, Subscription] = {}
    for owner, own in _own(engine, flow).items():
        subscriptions |= {each.name: each for each in own if owner not in owners}
    subscriptions |= {each.name: each for _, each in registered}
    in_order = (subscriptions[name] for name in sorted(subscriptions))
    return PlanRecord(engine.plan(flow).plan.joined_by(in_order))


def once_ours(engine: "Engine", flow: Choreography) -> set[str]:
    """The subscribers that earlier versions of this process's code have recorded."""
    owners = _own(engine, flow)
    return {
        each.name for owner, each in engine.store.subscriptions.of(flow.name) if owner in owners
    }


def _own(engine: "Engine", flow: Choreography) -> dict[str, list[Subscription]]:
    plan = engine.plan(flow).plan
    owners = {
        name: f"{engine.app.main} {each.operation.module} {plan.policy(name).queue}"
        for name, each in flow.operations.items()
    }
    by_owner: dict[str, list[Subscription]] = {owner: [] for owner in owners.values()}
    for each in flow.subscriptions(plan):
        by_owner[owners[each.name]].append(each)
    return by_owner
