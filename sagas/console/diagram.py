"""Sagas, flows and runs as Mermaid flowcharts. Their names need no escaping."""

from collections.abc import Collection
from datetime import timedelta

from sagas.console.admin_service import AdminService
from sagas.console.listings import state_of
from sagas.console.views import RunView
from sagas.core.plan import Plan
from sagas.definition.blueprint import Blueprint
from sagas.definition.choreography import Choreography
from sagas.runtime.subscribing import plan_with_subscribers

_FILLS = {
    "done": "#b7e4c7",
    "compensated": "#ffe8a3",
    "failed": "#ffc9c9",
    "parked": "#ffc9c9",
    "unknown": "#ffd8a8",
    "running": "#bcd9ff",
}


def of_saga(service: AdminService, name: str) -> str:
    engine, saga = service.engine, service.saga(name)
    if isinstance(saga, Choreography):
        return _of_flow(plan_with_subscribers(engine, saga, service.execute).plan)
    plan = engine.plan(saga).plan
    labels = {name: _label(plan, name) for name in plan.positions}
    lines = _chart(labels, plan.edges(), [name for name in labels if name not in plan.names])
    for number, name in enumerate(labels):
        if undo := plan.compensation(name):
            lines.append(f'    s{number} -.-> u{number}(["{_handler_name(saga, undo)}"])')
        if void := plan.void(name):
            lines.append(f'    s{number} -. void .-> v{number}(["{_handler_name(saga, void)}"])')
        if plan.policy(name).rounds:
            lines.append(f"    s{number} -- again --> s{number}")
        if saga.steps[name].may_finish:
            lines.append(f'    s{number} -- finish --> completed(["completed"])')
    if plan.deadline is not None:
        lines.append(f'    deadline>"deadline: {timedelta(seconds=plan.deadline)}"]')
    return "\n".join(lines)


def of_run(run: RunView) -> str:
    parked = {each.operation for each in run.parked}
    counts = {each.step: each.summary for each in run.fan_outs}
    labels = {
        step.name: f"{step.name}: {state_of(step, parked)}"
        + f", round {step.round}" * bool(step.rounds)
        + (f" ({counts[step.name]})" if step.name in counts else "")
        for step in run.steps
    }
    lines = _chart(labels, run.needs, [step.name for step in run.steps if step.fallback_for])
    for number, step in enumerate(run.steps):
        if step.void:
            lines.append(f'    s{number} -. void .-> v{number}(["{step.void.state}"])')
        if fill := _FILLS.get(state_of(step, parked)):
            lines.append(f"    style s{number} fill:{fill},color:#000")
    return "\n".join(lines)


def _handler_name(saga: Blueprint, operation: str) -> str:
    placed = saga.operations.get(operation)
    return placed.operation.handler.name.strip("<>") if placed else "undo"


def _of_flow(plan: Plan) -> str:
    lines = _chart({step.name: step.name for step in plan.steps}, {})
    for number, step in enumerate(plan.steps):
        lines.append(f"    {_event(step.on)} --> s{number}")
        lines += [f"    s{number} --> {_event(each)}" for each in step.emits]
        lines += [f"    s{number} -.-> {_event(step.failure)}"] if step.failure else []
    return "\n".join(lines)


def _chart(
    labels: dict[str, str], needs: dict[str, list[str]], fallbacks: Collection[str] = ()
) -> list[str]:
    ids = {name: f"s{number}" for number, name in enumerate(labels)}  # a step may be called "end"
    nodes = [f'    {ids[name]}["{label}"]' for name, label in labels.items()]
    edges = [
        f"    {ids[need]} {'-- else ' * (name in fallbacks)}--> {ids[name]}"
        for name in needs
        for need in needs[name]
    ]
    return ["flowchart TD", *nodes, *edges]


def _event(name: str) -> str:
    return f'e_{name}{{{{"{name}"}}}}'


def _label(plan: Plan, name: str) -> str:
    step, rounds = plan.action(name), plan.policy(name).rounds
    assert step
    marks = {
        "pivot": step.pivot,
        "best effort": step.best_effort,
        "each": step.concurrency,
        "child": step.child,
        "signal": step.signal,
        f"{rounds:,} rounds": rounds,
    }
    said = ", ".join(mark for mark, applies in marks.items() if applies)
    return f"{step.name} ({said})" if said else step.name
