"""Starts runs, once per key, on the engine's own connection or in the caller's transaction."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from uuid import uuid4

from celery import signals
from msgspec.structs import replace

from sagas.core.decide import decide
from sagas.core.errors import Conflict, DefinitionError, InvalidInput, Refused
from sagas.core.events import Answer, Outcome, Start
from sagas.core.keys import task_name
from sagas.core.plan import Plan
from sagas.core.run import Parent, Progress, RunState
from sagas.core.state import Code, State
from sagas.definition.blueprint import Blueprint
from sagas.definition.calls import clipped
from sagas.definition.choreography import Choreography
from sagas.definition.inputs import ValidInput
from sagas.definition.waits import Spawn
from sagas.runtime import headers, tracing
from sagas.runtime.engine import Committed, Engine
from sagas.runtime.subscribing import plan_with_subscribers
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.changes import Change, NewRun
from sagas.store.database import Execute
from sagas.store.reads import Existing, Inline, Snapshot
from sagas.store.records import PlanRecord

BATCH_RUNS = 500
BATCH_BYTES = 4 * 1024 * 1024


@dataclass(slots=True)
class Started:
    run_id: str
    created: bool


def accept_all(engine: Engine, saga: Blueprint, inputs: Iterable[object]) -> list[ValidInput]:
    accepted = []
    for position, each in enumerate(inputs):
        try:
            accepted.append(saga.accept(each, engine.settings.storage))
        except InvalidInput as error:
            raise InvalidInput(f"inputs[{position}]: {error}") from None
    return accepted


def start(
    saga: Blueprint,
    inputs: Sequence[ValidInput],
    unit: UnitOfWork,
    origin: Progress,
    again: bool = False,
    results_are_read: bool = False,
) -> list[Started]:
    """Creates the runs whose keys are free. After a conflict, none has been created.

    `origin` has their priority, and what a child has from its parent. With `again`, a key is also
    free if its last run has failed.
    """
    engine, several = unit.engine, len(inputs) > 1
    plan, ours_to_undo = engine.plan(saga), not unit.in_transaction
    if not (plan.plan.steps or plan.plan.flow):
        raise DefinitionError(f"the saga {saga.name} has no steps")
    if results_are_read:
        plan = PlanRecord(plan.plan.with_results_read(plan.plan.names))
    engine.store  # noqa: B018  # checks the schema outside the transaction
    with tracing.starting(saga.name) as trace:
        if not origin.parent:
            origin = replace(origin, headers=_headers(engine, plan.plan, trace))
        with unit.writing(several) as execute:
            if isinstance(saga, Choreography):
                plan = plan_with_subscribers(engine, saga, execute)
            batch = _Batch(engine, saga, plan, inputs, origin)
            if again or (several and not ours_to_undo):
                batch.match_existing(execute, again)
            batch.create(unit, execute)
    unit.after_commit(batch.created)
    fresh = {each.after.key for each in batch.created}
    started = []
    for each in inputs:
        started.append(Started(batch.ids[each.key], each.key in fresh))
        fresh.discard(each.key)
    return started


def _headers(engine: Engine, plan: Plan, trace: dict[str, str]) -> str:
    """As if the first step were published now."""
    if not (trace or signals.before_task_publish.receivers):
        return ""
    first = plan.names[0] if plan.steps else "start"
    queue = plan.policies[first].queue if plan.steps else ""
    task = task_name(plan.saga, first)
    return headers.capture(engine.app, task, str(uuid4()), queue, trace)


def start_child(spawn: Spawn, parent: RunState, operation: str, unit: UnitOfWork) -> Answer:
    """The answer of the parent's step, which must commit with the child."""
    origin = parent.progress.for_child(Parent(parent.id, operation))
    origin.headers = headers.stored_in(parent)
    try:
        valid = spawn.saga.accept(spawn.input, unit.engine.settings.storage)
        [child] = start(spawn.saga, [valid], unit, origin, origin.is_repeat, spawn.results_are_read)
    except InvalidInput as error:
        return Answer(Outcome.REJECTED, clipped(str(error)))
    except (Conflict, Refused) as error:
        return Answer(Outcome.REJECTED, clipped(str(error)), code=Code.KEY_TAKEN)
    if not child.created:  # undoing it would undo someone else's work
        hint = "; only a child that has failed gets a second try" * origin.is_repeat
        reason = f"its key already belongs to run {child.run_id}{hint}"
        return Answer(Outcome.REJECTED, reason, code=Code.KEY_TAKEN)
    return Answer(Outcome.DONE, value="null", child=child.run_id)


class _Batch:
    def __init__(
        self,
        engine: Engine,
        saga: Blueprint,
        plan: PlanRecord,
        inputs: Sequence[ValidInput],
        origin: Progress,
    ) -> None:
        self._store, self._keyring = engine.store, engine.settings.storage.keyring
        self._saga, self._plan, self._origin = saga, plan, origin
        self.ids: dict[str, str] = {}
        self.created: list[Committed] = []
        self._generations: dict[str, int] = {}  # of the runs that are to follow failed ones
        self._inputs: dict[str, ValidInput] = {}
        for each in inputs:
            first = self._inputs.setdefault(each.key, each)
            self._check_same(each, first, "an earlier input in this call")
        # In the caller's order, which is then the order in which workers take them.
        self._offered_ids = {key: engine.new_run_id() for key in self._inputs}

    def match_existing(self, execute: Execute, again: bool = False) -> None:
        for keys in self._unmatched():
            found = self._store.reads.find(self._saga.name, keys, execute)
            if again and (failed := [each.id for each in found.values() if each.has_failed]):
                for each in self._store.reads.load(failed, execute).values():
                    self._check_no_parent_goes_on(each.run, execute)
            for key, run in found.items():
                if again and run.has_failed:
                    # Two callers ask for the same one, and the unique index lets one have it.
                    self._generations[key] = run.generation + 1
                else:
                    self._check_same(self._inputs[key], run, f"run {run.id}")
                    self.ids[key] = run.id

    def create(self, unit: UnitOfWork, execute: Execute) -> None:
        offered: dict[str, Change] = {}
        written: dict[str, float] = {}
        read_at = self._store.database.timer()
        # Decided list by list, since the server ends a transaction that stays quiet for a lease.
        for keys in self._unmatched():
            new = [self._new_run(self._inputs[key]) for key in keys]
            offered |= {each.change.before.key: each.change for each in new}
            written |= unit.create(self._plan, new, execute)
        self.ids |= {key: each.run.id for key, each in offered.items() if each.run.id in written}
        self.match_existing(execute)
        # A commit whose acknowledgement was lost shows up as a run that has our own id.
        self.created = [
            Committed(each.after(written.get(each.run.id, 0), read_at), each.effects)
            for key in self._inputs
            if (each := offered.get(key)) and self.ids[key] == each.run.id
        ]

    def _unmatched(self) -> Iterator[list[str]]:
        """In order of key, so that two calls that overlap cannot deadlock."""
        keys: list[str] = []
        size = 0
        for key in sorted(self._inputs.keys() - self.ids.keys()):
            keys.append(key)
            size += len(self._inputs[key].stored)
            if len(keys) == BATCH_RUNS or size > BATCH_BYTES:
                yield keys
                keys, size = [], 0
        if keys:
            yield keys

    def _new_run(self, accepted: ValidInput) -> NewRun:
        progress, generation = self._origin, self._generations.get(accepted.key, 0)
        if accepted.locks or accepted.tenant or generation:
            progress = replace(progress, locks=accepted.locks)
            progress.tenant = accepted.tenant or progress.tenant
            progress.is_repeat |= generation > 0
        run = RunState(self._offered_ids[accepted.key], self._plan.plan, progress=progress)
        before = Snapshot(run, 0, accepted.key, accepted.stored, 0, 0, 0, Inline({}, 0))
        change = Change(before, *decide(run, Start(), 0), 0)
        return NewRun(change, accepted.generated, accepted.labels, generation)

    def _check_no_parent_goes_on(self, failed: RunState, execute: Execute) -> None:
        """A parent may do its child's work another way, so only its own second try repeats that."""
        run = failed
        while parent := run.progress.parent:
            run = self._store.reads.load([parent.run_id], execute)[parent.run_id].run
            if not (self._origin.parent and run.state is State.FAILED):
                raise Refused(
                    f"this {self._saga.name} key belongs to run {failed.id}, which is part of the "
                    f"{run.plan.saga} run {run.id}; once that has failed, start it with again=True"
                )

    def _check_same(self, new: ValidInput, old: ValidInput | Existing, owner: str) -> None:
        if fields := self._saga.input.differences(new, old.stored, old.generated, self._keyring):
            raise Conflict(
                f"this {self._saga.name} key already belongs to {owner}, whose input differs in: "
                + ", ".join(fields)
                + (
                    ". That run has failed, so again=True would start another"
                    if isinstance(old, Existing) and old.has_failed
                    else ""
                )
            )
