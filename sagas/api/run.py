import asyncio
import getpass
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from threading import Event as Flag
from typing import TYPE_CHECKING, Any
from uuid import UUID

from sagas.api.connections import awaited, joined
from sagas.api.status import Status
from sagas.api.waiting import Wait
from sagas.core.errors import InvalidInput, NotFound, Refused
from sagas.core.events import (
    Answer,
    Cancel,
    Event,
    FinishRequested,
    Resolve,
    RetryRequested,
    Signal,
    WakeRequested,
)
from sagas.core.signals import KEPT
from sagas.core.state import RESTING
from sagas.core.stopping import obstacle_to_finishing
from sagas.definition.arguments import check_can_complete
from sagas.definition.calls import clipped, stated
from sagas.definition.durations import Duration, seconds
from sagas.definition.names import suggestion
from sagas.definition.outcomes import Again, Done, NotDone, Rejected
from sagas.definition.steps import Operation, R
from sagas.definition.waits import Signal as SignalStep
from sagas.runtime import registry, retention
from sagas.runtime.engine import Engine
from sagas.runtime.framework import framework_of
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.failures import UNAVAILABLE

if TYPE_CHECKING:
    from sagas.api.connections import AsyncJoinable, Joinable


class Run:
    """A handle on one run. `created` is true only for the `start` that made it."""

    def __init__(
        self, engine: Engine, id: str, created: bool = False, started_on: UnitOfWork | None = None
    ) -> None:
        self.id, self.created = id, created
        self._engine, self._started_on = engine, started_on

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def status(self) -> Status:
        """Reads the run from the database, as it is now."""
        execute = self._unit().execute
        snapshot = self._engine.load(self.id, execute, with_history=True)
        return Status(self._engine, snapshot, self._unit)

    def wait(self, timeout: Duration | None = None) -> Status:
        """Returns at `completed`, `failed` or `manual_intervention`, or raises `TimeoutError`."""
        woken = Flag()
        with self._wait(timeout, woken.set) as wait:
            while not (status := self._at_rest(wait)):
                woken.wait(wait.next_pause())
                woken.clear()
        return status

    async def status_async(self) -> Status:
        """`status` without blocking the event loop."""
        return await self._awaited(None, lambda _: self.status())

    async def wait_async(self, timeout: Duration | None = None) -> Status:
        """`wait` without blocking the event loop, or holding a thread between looks."""
        framework = framework_of(self._engine)
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        begin = partial(self._wait, timeout, partial(loop.call_soon_threadsafe, woken.set))

        async def at_rest() -> Status | None:
            if wait.found and (status := self._at_rest(wait)) and not status._needs_database:
                return status
            if wait.found or wait.should_look:
                return await framework.in_thread(
                    lambda: (status := self._at_rest(wait)) and status.with_history()
                )
            return None

        with await framework.in_thread(begin) if framework.needs_a_thread else begin() as wait:
            while not (status := await at_rest()):
                timer = loop.call_later(wait.next_pause(), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
                woken.clear()
        return status

    def cancel(
        self, reason: str = "", by: str | None = None, *, connection: "Joinable | None" = None
    ) -> Status:
        """Unwinds the run, once every attempt in flight has an outcome."""
        return self._on(connection, "cancel")._apply(Cancel(clipped(reason), who(by)))

    async def cancel_async(
        self, reason: str = "", by: str | None = None, *, connection: "AsyncJoinable | None" = None
    ) -> Status:
        """`cancel` without blocking the event loop."""
        return await self._awaited(connection, lambda on: self.cancel(reason, by, connection=on))

    def finish(
        self, reason: str = "", by: str | None = None, *, connection: "Joinable | None" = None
    ) -> Status:
        """Completes the run once every attempt in flight has an outcome, and skips the rest."""
        run = self._on(connection, "finish")
        run._check_can_finish()
        return run._apply(FinishRequested(clipped(reason), who(by)))

    async def finish_async(
        self, reason: str = "", by: str | None = None, *, connection: "AsyncJoinable | None" = None
    ) -> Status:
        """`finish` without blocking the event loop."""
        return await self._awaited(connection, lambda on: self.finish(reason, by, connection=on))

    def wake(
        self, reason: str = "", by: str | None = None, *, connection: "Joinable | None" = None
    ) -> Status:
        """Ends a delay, the wait for the next round, or a backoff, now."""
        return self._on(connection, "wake")._apply(WakeRequested(clipped(reason), who(by)))

    async def wake_async(
        self, reason: str = "", by: str | None = None, *, connection: "AsyncJoinable | None" = None
    ) -> Status:
        """`wake` without blocking the event loop."""
        return await self._awaited(connection, lambda on: self.wake(reason, by, connection=on))

    def retry(
        self, reason: str = "", by: str | None = None, *, connection: "Joinable | None" = None
    ) -> Status:
        """Gives a parked run fresh attempts. It never repeats an operation on a guess."""
        return self._on(connection, "retry")._apply(RetryRequested(clipped(reason), who(by)))

    async def retry_async(
        self, reason: str = "", by: str | None = None, *, connection: "AsyncJoinable | None" = None
    ) -> Status:
        """`retry` without blocking the event loop."""
        return await self._awaited(connection, lambda on: self.retry(reason, by, connection=on))

    def resolve(
        self,
        operation: str | Operation[..., Any],
        outcome: Done[Any] | Again | NotDone | Rejected,
        reason: str = "",
        by: str | None = None,
        attempt: int | None = None,
        *,
        connection: "Joinable | None" = None,
    ) -> Status:
        """Answers for an operation as its reconciler would.

        It is refused unless `attempt` is the operation's latest, which is 0 if it has had none.
        Only an operation's first `NotDone` may leave `attempt` out.
        """
        run = self._on(connection, "resolve")
        return run._resolve(operation, outcome, reason, by, attempt, as_json=False)

    async def resolve_async(
        self,
        operation: str | Operation[..., Any],
        outcome: Done[Any] | Again | NotDone | Rejected,
        reason: str = "",
        by: str | None = None,
        attempt: int | None = None,
        *,
        connection: "AsyncJoinable | None" = None,
    ) -> Status:
        """`resolve` without blocking the event loop."""
        return await self._awaited(
            connection,
            lambda on: self.resolve(operation, outcome, reason, by, attempt, connection=on),
        )

    def send(
        self,
        signal: "str | SignalStep[R]",
        value: "R | Mapping[str, Any] | None" = None,
        by: str | None = None,
        *,
        connection: "Joinable | None" = None,
    ) -> Status:
        """Gives a signal its value, now or before the run comes to it. A repeat counts once."""
        return self._on(connection, "send")._send(signal, value, by, as_json=False)[0]

    async def send_async(
        self,
        signal: "str | SignalStep[R]",
        value: "R | Mapping[str, Any] | None" = None,
        by: str | None = None,
        *,
        connection: "AsyncJoinable | None" = None,
    ) -> Status:
        """`send` without blocking the event loop."""
        return await self._awaited(
            connection, lambda on: self.send(signal, value, by, connection=on)
        )

    def _send(
        self, signal: str | Operation[..., Any], value: object, by: str | None, as_json: bool
    ) -> tuple[Status, bool]:
        engine, storage = self._engine, self._engine.settings.storage
        run = engine.load(self.id, self._unit().execute).run
        name, known = engine.names(run, signal)
        signals = [step.name for step in run.plan.steps if step.signal]
        if name not in signals:
            raise Refused(f"the run has no signal {name!r}. {suggestion(name, signals)}")
        saga = engine.definition(run, known)
        stored = saga.done(known, value, storage, as_json).value or ""
        snapshot, effects = self._unit().apply(self.id, Signal(name, stored, who(by)))
        kept = snapshot.run.operations[KEPT + name].result or ""
        if not operator.eq(
            *(saga.restore(known, each, "", storage.keyring) for each in (stored, kept))
        ):
            raise Refused(f"the run has already had {name}, with another value")
        is_news = any(each.event == "signalled" for each in effects.history)
        return Status(engine, snapshot, self._unit), is_news

    def erase(self, reason: str = "", by: str | None = None) -> None:
        """Deletes a finished run's input, results and history. Its key stays taken."""
        retention.erase(self._unit(), self.id, clipped(reason), who(by))

    def _resolve(
        self,
        operation: str | Operation[..., Any],
        outcome: object,
        reason: str,
        by: str | None,
        attempt: int | None,
        as_json: bool,
        cause: str | None = None,
    ) -> Status:
        if attempt is not None and (type(attempt) is not int or attempt < 0):
            raise InvalidInput("the attempt must be a whole number, such as 1")
        if not isinstance(outcome, Done | Again | NotDone | Rejected):
            raise InvalidInput("the outcome must be Done(result), NotDone() or Rejected(reason)")
        engine = self._engine
        run = engine.load(self.id, self._unit().execute).run
        name, known = engine.names(run, operation)

        def done(value: object) -> Answer:
            return engine.definition(run, known).done(
                known, value, engine.settings.storage, as_json
            )

        answer = stated(outcome, done, engine.settings.storage)
        return self._apply(Resolve(name, answer, clipped(reason), who(by), attempt, cause))

    def _check_can_finish(self) -> None:
        engine, execute = self._engine, self._unit().execute
        run = engine.load(self.id, execute).run
        if (saga := engine.sagas.get(run.plan.saga)) and not obstacle_to_finishing(run):
            check_can_complete(saga, run)

    def _apply(self, event: Event) -> Status:
        snapshot, _ = self._unit().apply(self.id, event)
        return Status(self._engine, snapshot, self._unit)

    def _on(self, connection: object, verb: str) -> "Run":
        """Another handle, since this one may be shared with code outside that transaction."""
        if connection is None:
            return self
        return Run(self._engine, self.id, started_on=joined(self._engine, connection, verb))

    async def _awaited(self, connection: object, verb: Callable[[Any], Status]) -> Status:
        if connection is None and self._started_on and self._started_on.is_async:
            connection = self._started_on
        return await awaited(self._engine, connection, lambda on: verb(on).with_history())

    def _unit(self) -> UnitOfWork:
        if self._started_on and self._started_on.in_transaction:
            return self._started_on
        return framework_of(self._engine).unit(self._engine)

    def _at_rest(self, wait: Wait) -> Status | None:
        if wait.found:
            return Status(self._engine, wait.found, self._unit)
        if not wait.should_look:
            return None
        unit, wait.outage = self._unit(), None
        try:
            if self._engine.store.reads.state(self.id, unit.execute) not in (None, *RESTING):
                return None
            status = self.status()
        except UNAVAILABLE as error:
            if unit.in_transaction:
                raise
            wait.outage = error
            return None
        return status if status.state in RESTING else None

    def _wait(self, timeout: Duration | None, wake: Callable[[], object]) -> Wait:
        limit = inf if timeout is None else seconds("timeout", timeout, error=InvalidInput)
        self._engine.hasten(self.id, limit)
        if self._unit().hides(self.id):
            raise Refused(
                "cannot wait for a run inside the transaction that starts or locks it: no worker "
                "can move the run until that commits"
            )
        return Wait(self._engine, self.id, limit, wake)


def who(by: str | None) -> str:
    """By default the account that this process runs under."""
    if by is None:
        with suppress(KeyError, OSError):  # a container's user may have no name
            by = getpass.getuser()
    return clipped(by or "")[:200]


def get(run_id: str | UUID) -> Run:
    """The run with this id."""
    engine = registry.current()
    try:
        canonical = str(UUID(str(run_id).strip()))
    except ValueError:
        raise NotFound("that is not a run id, which is a UUID") from None
    execute = framework_of(engine).unit(engine).execute
    if engine.store.reads.state(canonical, execute) is None:
        raise NotFound(f"there is no run {canonical}")
    return Run(engine, canonical)


async def get_async(run_id: str | UUID) -> Run:
    """`get` without blocking the event loop."""
    return await awaited(registry.current(), None, lambda _: get(run_id))
