"""`sagas check`: whether this code can take over the runs in flight, and what else is amiss."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace
from pydantic_core import from_json

from sagas.console.admin_service import UNFINISHED, AdminService
from sagas.core import keys
from sagas.core.errors import ConfigurationError, InvalidInput, SagaError
from sagas.core.plan import COMPENSATE, HOOK, PREPARE, VOID, handler_of, is_hook, is_void, step_of
from sagas.core.run import RunState
from sagas.core.state import Operation, Phase, State
from sagas.definition.arguments import check_can_bind
from sagas.definition.blueprint import Blueprint
from sagas.definition.choreography import Choreography
from sagas.definition.secrets import MARKER
from sagas.definition.stored_values import StoredValues
from sagas.runtime import subscribing
from sagas.runtime.broker import serializer_of
from sagas.runtime.engine import Engine
from sagas.runtime.stalls import Stall
from sagas.store.queries import Filter
from sagas.store.reads import Snapshot


@dataclass
class Checkup:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    is_stalled: bool = False  # in a way that starting workers with this code would not cure
    runs_in_flight: int = 0
    last_sweep_age: float | None = None


def check(service: AdminService) -> Checkup:
    engine, found = service.engine, Checkup()
    try:
        store = engine.store
        serializer_of(engine.app)
        for saga in engine.sagas.values():
            engine.plan(saga)
            found.errors += _missing_keys(engine, saga)
            found.warnings += _fragile(engine, saga)
    except SagaError as error:
        found.errors.append(str(error))
        return found
    problems: Counter[str] = Counter()
    doubts: Counter[str] = Counter()
    example: dict[str, str] = {}

    def damaged(run_id: str, error: Exception) -> None:
        problems[problem := f"a stored run cannot be read ({type(error).__name__})"] += 1
        example[problem] = run_id

    ours = {
        name: subscribing.once_ours(engine, each)
        for name, each in engine.sagas.items()
        if isinstance(each, Choreography)
    }
    for page in store.queries.each(service.execute, Filter(states=UNFINISHED)):
        for snapshot in store.reads.load(
            [each.id for each in page], service.execute, damaged
        ).values():
            found.runs_in_flight += 1
            notes = dict(_stranding(engine, snapshot, ours)) | _misfits(service, snapshot)
            for problem, note in (notes | dict.fromkeys(_unreadable(engine, snapshot), "")).items():
                problems[problem] += 1
                example[problem] = snapshot.run.id + (note and f" ({note})")
            for doubt in set(_perhaps_renamed(engine, snapshot.run)):
                doubts[doubt] += 1
                example[doubt] = snapshot.run.id
    for lines, counted in ((found.errors, problems), (found.warnings, doubts)):
        lines.extend(
            f"{problem}: {count:,} in flight, such as {example[problem]}"
            for problem, count in sorted(counted.items())
        )
    found.warnings += _unserved(engine)
    found.warnings += [
        f"{task} is paused, by {pause.by}" for task, pause in store.limits.paused().items()
    ]
    health = service.health()
    found.last_sweep_age, found.stalls = health.last_sweep_age, health.stalls
    found.is_stalled = health.sweeping and any(
        not (each.cause == "no_handler" and engine.task(each.task)) for each in health.stalls
    )
    if not health.sweeping:
        found.warnings.append("no sweep has finished lately, so timeouts and retries do not fire")
    return found


def _missing_keys(engine: Engine, saga: Blueprint) -> Iterator[str]:
    settings = engine.settings
    if saga.holds_secrets and settings.storage.keyring.is_empty:
        yield f"{saga.name} holds a secret, and saga_secret_keys is not set"
    for name, placed in saga.operations.items():
        command = placed.operation.policy.remote
        if command and settings.services.storage_for(command).keyring.is_empty:
            sources = {
                placed.source(each) for handler in placed.handlers() for each in handler.parameters
            }
            steps = (saga.steps[each] for each in (sources | {step_of(name)}) & saga.steps.keys())
            if any(map(saga.input.is_secret, sources & saga.input.fields)) or any(
                step.codec.holds_secrets for step in steps
            ):
                yield f"{command} passes a secret, and saga_service_keys has no key for it"


def _fragile(engine: Engine, saga: Blueprint) -> Iterator[str]:
    for name, placed in saga.named().items():
        policy, step = placed.operation.effective_policy, saga.steps.get(name)
        optional = step and step.best_effort and not step.compensation
        if not placed.operation.is_users or optional or policy.atomic or policy.reconciled:
            continue
        unless = ", unless its service has a barrier" if policy.remote else ""
        parks = f"{saga.name}.{name} parks on its first error{unless}"
        if not policy.idempotent:
            yield f"{parks}: it is not idempotent or atomic, and has no reconciler"
        elif policy.key_ttl <= policy.timeout + policy.settle:
            yield f"{parks}: it can be sent again only if key_ttl is longer than timeout + settle"
    if standing := engine.plan(saga).plan.left_standing():
        yield f"if {saga.name} fails, these steps have no compensation: {', '.join(standing)}"


def _still_needed(run: RunState) -> Iterator[str]:
    for step in run.plan.steps:
        may_come = not run.is_stopping
        for name in (step.name, *step.fallbacks):
            operation = run.operations.get(step.name if step.concurrency else name)
            yield from _needed_for(run, name, operation, may_come)
            may_come = may_come and (
                operation is None or operation.phase in (Phase.OPEN, Phase.FAILED)
            )
    yield from run.plan.hooks


def _needed_for(
    run: RunState, name: str, operation: Operation | None, may_come: bool
) -> Iterator[str]:
    """`may_come` says whether it could still begin, if it has not."""
    plan, step = run.plan, run.plan.action(name)
    assert step
    # A repair may open again what has failed and is parked.
    is_open = operation and (operation.phase is Phase.OPEN or operation.hold)
    if is_open if operation else may_come or plan.flow:
        yield name
        if step.prepared and not operation:
            yield name + PREPARE
        if plan.void(name):
            yield name + VOID
    may_stand = (
        is_open or operation.phase is Phase.DONE or step.concurrency if operation else may_come
    )
    undo = run.operations.get(name + COMPENSATE)
    if plan.compensation(name) and may_stand and not (step.child or run.past_pivot):
        if not (undo and undo.phase is Phase.DONE):
            yield name + COMPENSATE


def _stranding(
    engine: Engine, snapshot: Snapshot, ours: dict[str, set[str]]
) -> Iterator[tuple[str, str]]:
    """Each problem, with a note on it."""
    run, saga = snapshot.run, engine.sagas.get(snapshot.run.plan.saga)
    if saga is None:
        if not run.plan.flow:
            yield f"the saga {run.plan.saga} is not defined", ""
        return
    for name in _still_needed(run):
        if name not in saga.operations:
            if not run.plan.flow or step_of(name) in ours.get(saga.name, ()):
                advice = (
                    "keep it until these runs end"
                    if is_hook(name) or is_void(name)
                    else "retire it instead"
                )
                is_step = not (is_hook(name) or run.plan.flow or step_of(name) in saga.steps)
                note = f"if it has been renamed, give it was={step_of(name)!r}" if is_step else ""
                yield f"{saga.name}.{name} is gone ({advice})", note
        elif not run.plan.flow:
            yield from ((each, "") for each in _unbound(saga, name, snapshot))


def _unbound(saga: Blueprint, name: str, snapshot: Snapshot) -> Iterator[str]:
    try:
        for lookup in (False, True):
            check_can_bind(saga, snapshot.run, from_json(snapshot.input), name, lookup)
    except InvalidInput as error:
        yield f"{saga.name}.{name} cannot be called: {error}"


def _perhaps_renamed(engine: Engine, run: RunState) -> Iterator[str]:
    """A rename without `was=` looks like one step removed and another added."""
    saga = engine.sagas.get(run.plan.saga)
    if saga is None or run.plan.flow:
        return
    today = {run.plan.own_name(name): name for name in engine.plan(saga).plan.names}
    gone = [name for name in run.plan.names if name not in today]
    added = {name for own, name in today.items() if own not in run.plan.positions}
    for name in _still_needed(run) if gone and added else ():
        if placed := saga.operations.get(name):
            sources = {placed.source(p) for each in placed.handlers() for p in each.parameters}
            for source in sources & added - saga.input.fields:
                yield (
                    f"{saga.name}.{name} gets no result for {source} (if that used to be "
                    f"{' or '.join(gone)}, say so with was=)"
                )


def _misfits(service: AdminService, snapshot: Snapshot) -> dict[str, str]:
    """The stored values that a handler has yet to read and cannot, each with the reason."""
    engine, execute = service.engine, service.execute
    saga = engine.sagas.get(snapshot.run.plan.saga)
    if saga is None:
        return {}

    def whole(run: RunState) -> RunState:
        return replace(run, operations=engine.store.reads.whole(run, execute))

    def load(run_id: str) -> RunState | None:
        found = engine.store.reads.load([run_id], execute, on_damage=lambda *_: None)
        return whole(found[run_id].run) if found else None

    run, keyring = whole(snapshot.run), engine.settings.storage.keyring
    values = StoredValues(saga, run, snapshot.input, keyring, load)
    # A subscriber that has done its work may have been given its event again.
    delivered = [handler_of(name) for name in run.progress.live if run.plan.flow]
    ruled_out = {State.COMPLETED: run.unwinding, State.FAILED: run.past_pivot}
    never = tuple(f"{HOOK}{state}." for state, is_ruled_out in ruled_out.items() if is_ruled_out)
    return {
        f"{saga.name}.{saga.current_name(name)} cannot read {what}": why
        for name in {*_still_needed(run), *delivered}
        if name in saga.operations and not (is_hook(name) and name.startswith(never))
        for what, why in values.misfits(name)
    }


def _unreadable(engine: Engine, snapshot: Snapshot) -> Iterator[str]:
    results = (value for each in snapshot.run.operations.values() for value in each.values)
    for stored in (snapshot.input, *results):
        if MARKER in stored:
            try:
                engine.settings.storage.keyring.unseal(from_json(stored))
            except ConfigurationError:
                yield "no key in saga_secret_keys opens a stored secret"


def _unserved(engine: Engine) -> list[str]:
    store = engine.store
    now, served = store.leases.workers().now, store.leases.served()
    return sorted(
        {
            f"no live worker on the queue {policy.queue} has the handlers of {saga.name}"
            for saga in engine.sagas.values()
            for name, policy in engine.plan(saga).plan.policies.items()
            if name in saga.operations
            and step_of(name) not in saga.aliases
            and saga.operations[name].operation.is_task
            and not policy.remote
            if served.get((policy.queue, keys.task_name(saga.name, name)), 0) < now
        }
    )
