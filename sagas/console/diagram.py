"""Sagas, flows and runs as Mermaid flowcharts. Their names need no escaping."""

from sagas.console.admin_service import AdminService
from sagas.console.views import RunView
from sagas.core.plan import Plan, StepPlan
from sagas.definition.choreography import Choreography
from sagas.runtime.subscribing import plan_with_subscribers

_FILLS = {
    "done": "#b7e4c7",
    "compensated": "#ffe8a3",
    "failed": "#ffc9c9",
    "unknown": "#ffd8a8",
    "running": "#bcd9ff",
}


def of_saga(service: AdminService, name: str) -> str:
    engine, saga = service.engine, service.saga(name)
    if isinstance(saga, Choreography):
        return _of_flow(plan_with_subscribers(engine, saga, service.execute).plan)
    plan = engine.plan(saga).plan
    lines = _chart({step.name: _label(step) for step in plan.steps}, plan.edges())
    for number, step in enumerate(plan.steps):
        if undo := plan.compensation(step.name):
            handler = (
                saga.operations[undo].operation.handler.name if undo in saga.operations else "undo"
            )
            lines.append(f'    s{number} -.-> u{number}(["{handler.strip("<>")}"])')
    return "\n".join(lines)


def of_run(run: RunView) -> str:
    lines = _chart({step.name: f"{step.name}: {step.state}" for step in run.steps}, run.needs)
    for number, step in enumerate(run.steps):
        if step.state in _FILLS:
            lines.append(f"    style s{number} fill:{_FILLS[step.state]},color:#000")
    return "\n".join(lines)


def _of_flow(plan: Plan) -> str:
    lines = _chart({step.name: step.name for step in plan.steps}, {})
    for number, step in enumerate(plan.steps):
        lines.append(f"    {_event(step.on)} --> s{number}")
        lines += [f"    s{number} --> {_event(each)}" for each in step.emits]
        lines += [f"    s{number} -.-> {_event(step.failure)}"] if step.failure else []
    return "\n".join(lines)


def _chart(labels: dict[str, str], needs: dict[str, list[str]]) -> list[str]:
    ids = {name: f"s{number}" for number, name in enumerate(labels)}  # a step may be called "end"
    nodes = [f'    {ids[name]}["{label}"]' for name, label in labels.items()]
    edges = [f"    {ids[need]} --> {ids[name]}" for name in needs for need in needs[name]]
    return ["flowchart TD", *nodes, *edges]


def _event(name: str) -> str:
    return f'e_{name}{{{{"{name}"}}}}'


def _label(step: StepPlan) -> str:
    marks = {
        "pivot": step.pivot,
        "best effort": step.best_effort,
        "each": step.concurrency,
        "child": step.child,
        "signal": step.signal,
    }
    said = ", ".join(mark for mark, applies in marks.items() if applies)
    return f"{step.name} ({said})" if said else step.name
