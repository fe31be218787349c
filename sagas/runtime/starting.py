"""Starts runs, once per key, on the engine's own connection or in the caller's transaction."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from secrets import randbits
from uuid import UUID

from sagas.core.decide import decide
from sagas.core.errors import Conflict, DefinitionError, InvalidInput
from sagas.core.events import Start
from sagas.core.state import RunState
from sagas.definition.blueprint import Blueprint
from sagas.definition.choreography import Choreography
from sagas.definition.inputs import ValidInput
from sagas.runtime.engine import Engine
from sagas.runtime.links import Committed, Link
from sagas.runtime.subscribing import plan_with_subscribers
from sagas.store.commits import Change, NewRun
from sagas.store.database import Execute
from sagas.store.reads import Existing
from sagas.store.records import PlanRecord

BATCH_RUNS = 500
BATCH_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class Started:
    run_id: str
    created: bool


def accept_all(engine: Engine, saga: Blueprint, inputs: Iterable[object]) -> list[ValidInput]:
    accepted = []
    for position, each in enumerate(inputs):
        try:
            accepted.append(saga.input.accept(each, engine.settings.storage))
        except InvalidInput as error:
            raise InvalidInput(f"inputs[{position}]: {error}") from None
    return accepted


def start(saga: Blueprint, inputs: Sequence[ValidInput], link: Link) -> list[Started]:
    """Creates the runs whose keys are free. After a conflict, none has been created."""
    engine, several = link.engine, len(inputs) > 1
    plan, ours_to_undo = engine.plan(saga), not link.in_transaction
    if not (plan.plan.steps or plan.plan.flow):
        raise DefinitionError(f"the saga {saga.name} has no steps")
    engine.store  # noqa: B018  # checks the schema outside the transaction
    with link.writing(several) as execute:
        if isinstance(saga, Choreography):
            plan = plan_with_subscribers(engine, saga, execute)
        batch = _Batch(engine, saga, plan, inputs)
        if several and not ours_to_undo:
            batch.match_existing(execute)
        batch.create(execute, unsent=not link.hears_of_commit)
    link.after_commit(
        [Committed(new.change.run, new.change.effects, at) for new, at in batch.created]
    )
    fresh = {new.key for new, _ in batch.created}
    started = []
    for each in inputs:
        started.append(Started(batch.ids[each.key], each.key in fresh))
        fresh.discard(each.key)
    return started


class _Batch:
    def __init__(
        self, engine: Engine, saga: Blueprint, plan: PlanRecord, inputs: Sequence[ValidInput]
    ) -> None:
        self._store, self._keyring = engine.store, engine.settings.storage.keyring
        self._saga, self._plan = saga, plan
        self.ids: dict[str, str] = {}
        self.created: list[tuple[NewRun, float]] = []
        self._inputs: dict[str, ValidInput] = {}
        for each in inputs:
            first = self._inputs.setdefault(each.key, each)
            self._check_same(each, first, "an earlier input in this call")

    def match_existing(self, execute: Execute) -> None:
        for keys in self._unmatched():
            for key, run in self._store.reads.find(self._saga.name, keys, execute).items():
                self._check_same(self._inputs[key], run, f"run {run.id}")
                self.ids[key] = run.id

    def create(self, execute: Execute, unsent: bool) -> None:
        offered = [self._new_run(each) for key, each in self._inputs.items() if key not in self.ids]
        by_key = {new.key: new for new in offered}
        written: dict[str, float] = {}
        for keys in self._unmatched():
            written |= self._store.commits.create(
                self._plan, [by_key[k] for k in keys], execute, unsent
            )
        self.ids |= {new.key: new.change.run.id for new in offered if new.change.run.id in written}
        self.match_existing(execute)
        # A commit whose acknowledgement was lost shows up as a run that has our own id.
        self.created = [
            (new, written.get(new.change.run.id, 0))
            for new in offered
            if self.ids[new.key] == new.change.run.id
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
        run, effects = decide(RunState(_new_run_id(), self._plan.plan), Start(), 0)
        return NewRun(Change(run, effects, 0, 0), accepted.key, accepted.stored, accepted.generated)

    def _check_same(self, new: ValidInput, old: ValidInput | Existing, owner: str) -> None:
        if fields := self._saga.input.differences(new, old.stored, old.generated, self._keyring):
            raise Conflict(
                f"this {self._saga.name} key already belongs to {owner}, whose input differs in: "
                + ", ".join(fields)
            )


def _new_run_id() -> str:
    """A version 7 UUID: ids that begin with their time keep the indexes compact."""
    milliseconds, rest = divmod(time.time_ns(), 1_000_000)
    fraction = rest * 4096 // 1_000_000
    return str(UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | randbits(62)))
