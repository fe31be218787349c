"""Plays the workers, the broker and the sweeper, and does to an attempt what its fault says."""

import heapq
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import inf

from sqlalchemy import Engine as Database

from sagas.core import keys
from sagas.core.decide import ending, held
from sagas.core.errors import Refused, SagaError
from sagas.core.events import Answer, Cancel, Message, Outcome, Take, Tick
from sagas.core.plan import RECONCILE, handler_of, is_hook
from sagas.core.state import Claim, RunState
from sagas.runtime.framework import RollBack
from sagas.testing.calling import Calling, participant_for
from sagas.testing.faults import Fault, Injection
from sagas.testing.memory import MemoryEngine

MAX_MOMENTS = 1_000_000
# A frozen attempt may make a second effect, which the engine can report but not prevent.
_EXPLORED = tuple(each for each in Fault if each is not Fault.FREEZE)
_INSTEAD = {
    Fault.REJECTED: Answer(Outcome.REJECTED, "injected"),
    Fault.TRY_AGAIN: Answer(Outcome.TRY_AGAIN, "injected"),
    Fault.ERROR_BEFORE: Answer(Outcome.UNKNOWN, "the request was lost"),
}
_LOST_REPLY = Answer(Outcome.UNKNOWN, "the reply was lost")


@dataclass(frozen=True)
class Point:
    """A place where something could have gone wrong, and what."""

    operation: str
    attempt: int
    faults: tuple[Fault, ...]


class Workers:
    def __init__(self, engine: MemoryEngine, database: Callable[[], Database | None]) -> None:
        self._engine, self._memory, self._database = engine, engine.memory, database
        self.injections: list[Injection] = []
        self.injected: list[tuple[int, float, Injection]] = []  # with its place in the journal
        self.used: set[Injection] = set()
        self.points: list[Point] = []
        self.reached: set[str] = set()  # task names
        self.errors: list[tuple[str, BaseException]] = []
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._frozen: list[Callable[[], object]] = []
        self._leases: dict[str, float] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._with_effect: set[tuple[str, str, int]] = set()
        self._numbers = count()

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time, next(self._numbers), action))

    def work(self, until: float = inf, enough: Callable[[], bool] = lambda: False) -> None:
        """Until that time, until `enough` holds between moments, or until nothing is left."""
        memory = self._memory
        for _ in range(MAX_MOMENTS):
            if ready := [
                each for each in memory.outbox.values() if each.task not in memory.paused()
            ]:
                # All are claimed before any is called, as by a worker each.
                for perform in [self._claim(message) for message in ready]:
                    perform()
                continue
            if enough():
                return
            runs = [each.run for each in memory.runs.values()]
            due_at = min((run.due_at for run in runs if not self._only_paused(run)), default=inf)
            timer_at = self._timers[0][0] if self._timers else inf
            if min(due_at, timer_at) == inf and self._frozen:
                self._frozen.pop(0)()
            elif min(due_at, timer_at) == inf or min(due_at, timer_at) > until:
                return
            elif timer_at <= due_at:
                memory.now = max(memory.now, timer_at)
                heapq.heappop(self._timers)[2]()
            else:
                memory.now = max(memory.now, due_at)
                for run in runs:
                    if run.due_at <= memory.now:
                        self._engine.apply(run.id, Tick(self._leases, gated=memory.paused()))
        raise SagaError(f"the sandbox has not come to rest after {MAX_MOMENTS:,} moments")

    def visit(self, run: RunState, operation: str, offered: tuple[Fault, ...]) -> set[Fault]:
        """Records a point, and returns the faults that are meant for it."""
        label = self.label(run, operation)
        self._counts[run.id, label] = number = self._counts[run.id, label] + 1
        self.points.append(Point(label, number, offered))
        meant = [
            each
            for each in self.injections
            if each.operation == label and each.attempt in (None, number)
        ]
        self.used.update(meant)
        for each in meant:
            self.injected.append(
                (len(self._memory.journal), self._memory.now, each._replace(attempt=number))
            )
        faults = {each.fault for each in meant}
        if Fault.CANCEL in faults:
            while run.progress.parent:
                run = self._memory.runs[run.progress.parent.run_id].run
            with suppress(Refused):
                self._engine.apply(run.id, Cancel("injected"))
        return faults

    def label(self, run: RunState, operation: str) -> str:
        """An operation of a child run is `<the parent's step>/<its own name>`."""
        if parent := run.progress.parent:
            return (
                f"{self.label(self._memory.runs[parent.run_id].run, parent.operation)}/{operation}"
            )
        return operation

    def _only_paused(self, run: RunState) -> bool:
        paused, saga = self._memory.paused(), run.plan.saga
        return bool(paused) and all(
            each.queued and keys.task_name(saga, each.name) in paused for each in run.live()
        )

    def _claim(self, message: Message) -> Callable[[], None]:
        def take() -> Take:
            guarded = (
                bool(message.remote and participant_for(message).barrier) and not message.lookup
            )
            token = f"{next(self._numbers):016x}"
            return Take(message.operation, message.lookup, message.number, token, 10, guarded)

        first = take()
        snapshot, _ = self._engine.apply(message.run_id, first)
        if not (found := held(snapshot.run, first.token)):
            return lambda: None
        claim = found[1]
        self._leases[claim.token] = claim.deadline + 1e9
        calling = Calling(self._engine, self._database(), snapshot, message, claim)

        def perform() -> None:
            run, name = snapshot.run, message.operation + RECONCILE * message.lookup
            faults = self.visit(run, name, self._offered(run, message, claim))
            if Fault.DUPLICATE in faults:
                self._engine.apply(run.id, take())
            self._perform(run, message, claim, calling, faults)

        return perform

    def _offered(self, run: RunState, message: Message, claim: Claim) -> tuple[Fault, ...]:
        placed = self._engine.sagas[message.saga].operations[handler_of(message.operation)]
        faults: tuple[Fault, ...] = _EXPLORED
        if not placed.operation.is_users:
            faults = (Fault.CRASH_BEFORE, Fault.CANCEL)
        elif message.lookup:
            faults = (Fault.ERROR_BEFORE, Fault.CRASH_BEFORE, Fault.TIMEOUT, Fault.CANCEL)
        elif (run.id, message.operation, claim.key) in self._with_effect:
            faults = faults[1:]  # a provider checks the key before it rejects
        return faults[:-1] if is_hook(message.operation) else faults

    def _perform(
        self, run: RunState, message: Message, claim: Claim, calling: Calling, faults: set[Fault]
    ) -> None:
        name, settle = message.operation, run.plan.policy(message.operation).settle
        unreported = faults & {Fault.ERROR_AFTER, Fault.CRASH_AFTER}

        def report(answer: Answer) -> None:
            self._leases.pop(claim.token, None)
            self._engine.apply(run.id, ending(name, claim, answer))

        def commit(answer: Answer) -> None:
            if unreported:
                raise RollBack
            report(answer)

        def call() -> Answer:
            answer = calling(commit)
            if calling.call:
                self.reached.add(message.task)
                if calling.call.error:
                    self.errors.append((self.label(run, name), calling.call.error))
            if answer.outcome in (Outcome.DONE, Outcome.ACCEPTED, Outcome.UNKNOWN):
                if not calling.atomic and not message.lookup:
                    self._with_effect.add((run.id, name, claim.key))
            # An atomic success has been reported, or else was not allowed to commit.
            return (
                _INSTEAD[Fault.TRY_AGAIN]
                if calling.atomic and answer.outcome is Outcome.DONE
                else answer
            )

        def land_late() -> None:
            answer = call()
            self.at(claim.deadline + settle + 2, lambda: report(answer))

        if faults & {Fault.CRASH_BEFORE, Fault.CRASH_AFTER, Fault.FREEZE}:
            del self._leases[claim.token]
        if instead := faults & _INSTEAD.keys():
            report(_INSTEAD[min(instead)])
        elif Fault.FREEZE in faults:
            self._frozen.append(lambda: report(call()))
        elif Fault.TIMEOUT in faults:
            self.at(claim.deadline + min(1, settle / 2) + 1e-3, land_late)
        elif Fault.CRASH_BEFORE not in faults:
            answer = call()
            if Fault.CRASH_AFTER not in faults:
                report(_LOST_REPLY if unreported else answer)
