"""Where a test starts runs, makes time pass and injects faults."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from types import TracebackType
from typing import Any, Self
from uuid import uuid4

from sqlalchemy import Engine as Database

from sagas.api.saga import Input, Startable
from sagas.api.status import Status
from sagas.console.render import aligned
from sagas.core import keys
from sagas.core.errors import InvalidInput, SagaError
from sagas.core.state import RESTING
from sagas.definition.context import Context
from sagas.definition.durations import Duration, seconds
from sagas.runtime import registry
from sagas.testing.faults import Fault, Injection, fault_named, written
from sagas.testing.memory import InSandbox, MemoryEngine
from sagas.testing.workers import Workers

_open: list["Sandbox"] = []


class Sandbox:
    """Inside `with`, sagas start in memory, and move only when the test waits or advances time.

    `database` is the SQLAlchemy engine for atomic steps. Django and Flask bring their own.
    """

    def __init__(self, database: Database | None = None) -> None:
        self.database = database
        self.engine = MemoryEngine(self._wait, InSandbox(lambda: self.database))
        self.reset()

    def __enter__(self) -> Self:
        self._exits = ExitStack()
        self._exits.enter_context(registry.standing_in(self.engine))
        _open.append(self)
        self._exits.callback(_open.remove, self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        self._exits.close()
        if kind is None:
            self.check_faults_happened()

    def reset(self) -> None:
        """Forgets every run, fault and stub."""
        self.engine.reset()
        self.workers = Workers(self.engine)
        self._began = self.engine.memory.now

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self.engine.memory.now, UTC)

    def inject(self, operation: str, fault: Fault | str, attempt: int | None = 1) -> None:
        """Causes a fault in that attempt of the operation, in every run. None is each attempt."""
        if not isinstance(operation, str):
            raise InvalidInput("name the operation, such as 'charge' or 'charge.compensate'")
        self.workers.injections.append(Injection(operation, attempt, fault_named(fault)))

    def stub(self, step: object, returns: object = None) -> None:
        """A step, a compensation or its name gives this result or outcome, and is not called."""
        self.workers.stubs.add(step, returns)

    def run(self, saga: Startable, input: Input) -> Status:
        """Starts a run, and lets time pass until nothing more can happen."""
        run = saga.start(input)
        self.finish()
        return run.status()

    def advance(self, duration: Duration = 0) -> None:
        """Does all the work that falls due in that time."""
        until = self.engine.memory.now + seconds("duration", duration, error=InvalidInput)
        self.workers.work(until)
        self.engine.memory.now = max(until, self.engine.memory.now)

    def finish(self) -> None:
        """Lets time pass until nothing more can happen in any run."""
        self.workers.work()

    def timeline(self) -> str:
        """Every transition so far, and each fault where it struck."""
        engine, rows = self.engine, []
        for place, (at, run_id, entry) in enumerate(engine.journal):
            name = self.workers.label(engine.runs[run_id], entry.operation or "")
            attempt = f" #{entry.attempt}" if entry.attempt else ""
            rows.append((place + 0.5, at, name + attempt, entry.event, entry.detail))
        for place, at, each in self.workers.injected:
            rows.append((place, at, f"{each.operation} #{each.attempt}", "FAULT", each.fault))
        rows.sort(key=lambda row: row[0])
        lines = aligned(
            (f"+{timedelta(seconds=round(at - self._began))}", *rest) for _, at, *rest in rows
        )
        return "\n".join(lines)

    def check_faults_happened(self) -> None:
        if missed := [each for each in self.workers.injections if each not in self.workers.used]:
            seen = dict.fromkeys(f"{each.operation}#{each.attempt}" for each in self.workers.points)
            raise AssertionError(
                f"no run reached the fault {written(missed)}; the attempts were: {' '.join(seen)}"
            )

    def _wait(self, run_id: str, limit: float) -> None:
        memory = self.engine.memory

        def rests() -> bool:
            return self.engine.store.reads.state(run_id, memory.execute) in RESTING

        self.workers.work(until := memory.now + limit, rests)
        if not rests():
            memory.now = memory.now if until == float("inf") else until
            raise TimeoutError(f"run {run_id} has not ended or parked on the sandbox's clock")


def now() -> datetime:
    """The virtual time, for a fake provider that lags or forgets keys."""
    return _current().now


def stub(step: object, returns: object = None) -> None:
    """`Sandbox.stub`, for the `world` of `explore`."""
    _current().stub(step, returns)


def later(delay: Duration, action: Callable[[], object]) -> None:
    """Calls `action` after that much virtual time, as a provider would call a webhook."""
    sandbox = _current()
    sandbox.workers.at(
        sandbox.engine.memory.now + seconds("delay", delay, error=InvalidInput), action
    )


def context(*, connection: Any = None, **fields: Any) -> Context:
    """A `ctx` for calling a handler as a plain function. Any field can be given."""
    run_id, step = fields.get("run_id", str(uuid4())), fields.get("step", "step")
    key = keys.idempotency_key(run_id, step, 0)
    defaults = {
        "run_id": run_id,
        "step": step,
        "attempt": 1,
        "command_key": keys.command_key(run_id, step, fields.get("attempt", 1)),
        "idempotency_key": key,
        "action_key": key,
        "deadline": datetime.now(UTC) + timedelta(minutes=5),
    }
    return Context(**defaults | fields, _connection=connection)


def _current() -> Sandbox:
    if not _open:
        raise SagaError("there is no virtual clock outside a sandbox or explore")
    return _open[-1]
