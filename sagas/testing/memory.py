"""The production engine, on a SQLite database in memory and a clock that is a number."""

import sqlite3
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from threading import RLock
from time import time
from typing import Any, TypeVar, cast
from weakref import WeakMethod, finalize

from celery import Celery
from cryptography.fernet import Fernet
from sqlalchemy import Double, Executable, delete, literal_column, select
from sqlalchemy import Engine as Bind
from sqlalchemy.dialects import sqlite
from sqlalchemy.schema import CreateIndex, CreateTable

from sagas.core.errors import SagaError
from sagas.core.events import Answer, Entry, Work
from sagas.core.run import RunState
from sagas.definition.calls import Call
from sagas.definition.codec import ValueSettings
from sagas.definition.secrets import Keyring
from sagas.runtime import registry, relay
from sagas.runtime.engine import Committed, Engine
from sagas.runtime.framework import Atomic, Framework, RollBack, guarded
from sagas.runtime.heartbeat import Heartbeat
from sagas.runtime.settings import Services, Settings, read_services
from sagas.runtime.threads import PerProcess
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.database import DEFAULT_LEASE, Database, Execute
from sagas.store.dialects import Sqlite, compiled
from sagas.store.store import Store
from sagas.store.tables import metadata

T = TypeVar("T")

_EMPTYING = [delete(table) for table in metadata.sorted_tables]
_PING: Any = select(literal_column("1"))
_spare_stores: list[Store] = []  # building the statements takes longer than most tests


class _VirtualTime(Sqlite):
    clock = literal_column("virtual_time()", Double)


class MemoryDatabase(Database):
    def __init__(self) -> None:
        self.now, self.lease = time(), DEFAULT_LEASE
        self.dialect, self._prepared = _VirtualTime(), None
        self.timer = lambda: self.now
        self.execute = self.heartbeat = self._execute
        self._lock = RLock()
        self._connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=512
        )
        self._connection.create_function("virtual_time", 0, self.timer)
        for table in metadata.sorted_tables:
            statements: list[Any] = [CreateTable(table), *map(CreateIndex, table.indexes)]
            for each in statements:
                self._connection.execute(str(each.compile(dialect=sqlite.dialect())))

    def __str__(self) -> str:
        return "the sandbox"

    def _execute(self, statement: Executable, values: Mapping[str, Any], /) -> Sequence[Any]:
        sql, defaults = compiled(statement, "sqlite", "named")
        with self._lock:
            return self._connection.execute(sql, {**defaults, **values}).fetchall()

    @contextmanager
    def writing(self) -> Iterator[Execute]:
        self._connection.execute("SAVEPOINT writing")
        try:
            yield self.execute
        except BaseException:
            self._connection.execute("ROLLBACK TO writing")
            raise
        finally:
            self._connection.execute("RELEASE writing")


class MemoryEngine(Engine):
    """It has no broker. The sandbox's workers look at `ready` instead."""

    framework: "InSandbox"

    def __init__(self, hasten: Callable[[str, float], None], framework: "InSandbox") -> None:
        super().__init__(_app(), None, registry.sagas, framework)
        keyring = Keyring([Fernet.generate_key()])
        max_bytes = read_services(registry.installed_app() or _app()).max_bytes
        services = _AnyService({"": keyring}, max_bytes)
        storage = ValueSettings(keyring, max_bytes)
        self.settings = Settings(None, "", storage, DEFAULT_LEASE, 1, services)
        self._store = _spare_stores.pop() if _spare_stores else Store(MemoryDatabase(), lambda p: p)
        self._store.checked, self._hasten, self.listener = True, hasten, self
        assert isinstance(self._store.database, MemoryDatabase)
        self.memory = self._store.database
        deployed = WeakMethod(self.under_deployed_code)
        self._store.reads.deployed = lambda plan: cast(Any, deployed())(plan)
        # Lets the next sandbox have the store, without waiting for the garbage collector.
        self.release = finalize(self, _spare_stores.append, self._store)
        self.heartbeat = PerProcess(lambda: Heartbeat(self._store))  # which never beats
        self.printed: set[str] = set()  # tracebacks, each of which is shown once
        self.reset()

    def reset(self) -> None:
        for statement in _EMPTYING:
            self.memory.execute(statement, {})
        self.memory.now, self._numbers = time(), count(1)
        self.runs: dict[str, RunState] = {}
        self.started_at: dict[str, float] = {}
        self.ready: dict[str, Work] = {}
        self.journal: list[tuple[float, str, Entry]] = []  # with the run's id

    def hasten(self, run_id: str, seconds: float) -> None:
        self._hasten(run_id, seconds)

    def new_run_id(self) -> str:
        """New, for a provider that outlives the sandbox. Its end sets the jitter, and repeats."""
        return f"{super().new_run_id()[:24]}{next(self._numbers):012x}"

    def record(self, committed: Sequence[Committed]) -> None:
        for after, effects in committed:
            self.runs[after.run.id] = after.run
            self.started_at.setdefault(after.run.id, self.memory.now)
            self.journal += ((self.memory.now, after.run.id, each) for each in effects.history)
            for work in effects.withdraw:
                self.ready.pop(work.id, None)
            self.ready |= {work.id: work for work in effects.send}

    def follow(self, committed: Sequence[Committed], wait: bool = False) -> None:
        if messages := [message for each in committed for message in each.effects.messages]:
            relay.deliver(self, messages)

    follow_once_visible = follow

    def wake(self, queue: str, task: str) -> None:
        """The sandbox's workers need no waking."""

    def _unchecked_store(self) -> Store:
        return self._store


class _AnyService(Services):
    def storage_for(self, command: str) -> ValueSettings:
        return ValueSettings(self.keyrings[""], self.max_bytes)


@dataclass(frozen=True)
class _TwoDatabases(Atomic):
    """The handler writes to the test's database, and the run is in ours."""

    theirs: Atomic | None = None

    def call(self, call: Call) -> Answer:
        return self.theirs.call(call) if self.theirs else super().call(call)


class InSandbox(Framework):
    """Handlers run as the project's framework has them. Runs join none of its transactions."""

    needs_a_thread = True  # a wait runs the handlers

    def __init__(self, database: Callable[[], Bind | None]) -> None:
        self._database = database
        # Of the atomic operation that is about to be called.
        self.only_starts_a_child = self.loses_its_commit = False

    def unit_for_start(self, engine: Engine) -> UnitOfWork:
        return UnitOfWork(engine)

    def join(self, engine: Engine, connection: object) -> UnitOfWork:
        return UnitOfWork(engine)

    def in_thread(self, call: Callable[[], T]) -> Awaitable[T]:
        return registry.framework().in_thread(call)

    def around_handler(self) -> AbstractContextManager[object]:
        return registry.framework().around_handler()

    def call(self, call: Call, finish: Callable[[Awaitable[Any]], Any]) -> Answer:
        return registry.framework().call(call, finish)

    def finish(self, awaitable: Awaitable[T]) -> T:
        return registry.framework().finish_in_test(awaitable)

    @contextmanager
    def atomic(self, engine: Engine, seconds: float) -> Iterator[Atomic]:
        """Ours is the outer transaction, so that it is undone when theirs cannot commit."""
        with engine.database.writing() as execute, ExitStack() as stack:
            theirs, loses_its_commit = self._begin(stack), self.loses_its_commit
            yield _TwoDatabases(_NoConnection(), execute, theirs=theirs)
            if loses_its_commit:
                raise RollBack
            if theirs:
                theirs.execute(_PING, {})  # which raises if the handler has ended the transaction

    def _begin(self, stack: ExitStack) -> Atomic | None:
        if self.only_starts_a_child:
            return None
        if database := self._database():
            return stack.enter_context(guarded(stack.enter_context(database.begin())))
        own = registry.framework().own_transaction()
        return stack.enter_context(own) if own else None


class _NoConnection:
    def __getattr__(self, name: str) -> Any:
        raise SagaError("this sandbox has no database; give it database=<a SQLAlchemy engine>")


@cache
def _app() -> Celery:
    return Celery("sandbox", set_as_current=False, fixups=[])
