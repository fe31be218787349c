"""An engine whose store is a dictionary and whose clock is a number. It decides nothing itself."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import count
from time import time
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from celery import Celery
from cryptography.fernet import Fernet

from sagas.core.decide import Decision, deciding
from sagas.core.errors import SagaError
from sagas.core.events import Effects, Entry, Errand, Letter, Message
from sagas.core.state import Locking, State
from sagas.definition.codec import Storage
from sagas.definition.secrets import Keyring
from sagas.runtime import installation
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Framework
from sagas.runtime.links import Committed, Link
from sagas.runtime.settings import Services, Settings, read_services
from sagas.runtime.stores import Store
from sagas.store.commits import NewRun
from sagas.store.database import Execute
from sagas.store.gates import Pause
from sagas.store.locks import Blocker
from sagas.store.reads import Existing, Snapshot

T = TypeVar("T")


class Memory:
    """Answers the few questions that application code puts to the store."""

    def __init__(self) -> None:
        self.now = time()
        self.runs: dict[str, Snapshot] = {}
        self.outbox: dict[str, Message] = {}
        self.journal: list[tuple[float, str, Entry]] = []  # with the run's id
        self._entries: defaultdict[str, list[tuple[int, float, Entry]]] = defaultdict(list)
        self._keys: dict[tuple[str, str], Existing] = {}
        self._lock_queue: dict[str, None] = {}
        self._paused: dict[str, Pause] = {}

    def put(self, snapshot: Snapshot, effects: Effects) -> None:
        run_id = snapshot.run.id
        self.runs[run_id] = snapshot
        for message in effects.withdraw:
            del self.outbox[message.id]
        for message in effects.send:
            self.outbox[message.id] = message
        for entry in effects.history:
            self._entries[run_id].append((snapshot.version, self.now, entry))
            self.journal.append((self.now, run_id, entry))

    def create(self, _: object, new: Sequence[NewRun], *__: object) -> dict[str, float]:
        written = {}
        for each in new:
            run, now = each.change.run, self.now
            existing = Existing(run.id, each.input, each.generated)
            if self._keys.setdefault((run.plan.saga, each.key), existing) is existing:
                run = replace(run, created_at=now, due_at=now + run.due_at)
                self.put(Snapshot(run, 1, each.key, each.input, now, now, 0), each.change.effects)
                written[run.id] = now
        return written

    def load(self, ids: Sequence[str], _: object = None) -> list[Snapshot]:
        return [replace(self.runs[each], now=self.now) for each in ids if each in self.runs]

    def find(self, saga: str, keys: Sequence[str], _: object) -> dict[str, Existing]:
        return {key: self._keys[saga, key] for key in keys if (saga, key) in self._keys}

    def state(self, run_id: str, _: object) -> State | None:
        return self.runs[run_id].run.state if run_id in self.runs else None

    def history(self, run_id: str, version: int, _: object) -> list[tuple[float, Entry]]:
        return [(at, entry) for seen, at, entry in self._entries[run_id] if seen <= version]

    def beginning_with(self, prefix: str, _: object) -> list[str]:
        return [run_id for run_id in self.runs if run_id.startswith(prefix)]

    def admissions(self, changed: str) -> Iterator[Letter]:
        self._lock_queue[changed] = None
        if self.runs[changed].run.progress.locking is Locking.RELEASED:
            del self._lock_queue[changed]
        for run_id in self._lock_queue:
            progress = self.runs[run_id].run.progress
            if progress.locking is Locking.WAITING and not self.blockers(run_id):
                yield Letter("", Errand.ADMIT, run_id, tenure=progress.tenure)

    def blockers(self, run_id: str, _: object = None) -> list[Blocker]:
        wanted, found = self.runs[run_id].run.progress.locks, dict[str, Blocker]()
        for other in map(self.runs.__getitem__, self._lock_queue):
            if other.run.id == run_id:
                break
            for name in set(wanted) & set(other.run.progress.locks):
                found.setdefault(name, Blocker(name, other.run.id, other.key, other.run.state))
        return [found[name] for name in sorted(found)]

    def pause(self, task: str, reason: str, by: str) -> bool:
        was_running = task not in self._paused
        self._paused.setdefault(task, Pause(reason, by, datetime.fromtimestamp(self.now, UTC)))
        return was_running

    def resume(self, task: str) -> bool:
        return self._paused.pop(task, None) is not None

    def paused(self, _: object = None) -> dict[str, Pause]:
        return self._paused

    def as_store(self) -> Store:
        parts = SimpleNamespace(
            reads=self,
            commits=self,
            locks=SimpleNamespace(enqueue=lambda *_: {}, blockers=self.blockers),
            gates=SimpleNamespace(
                pause=self.pause, resume=self.resume, paused=self.paused, room=lambda *_: 0
            ),
            subscriptions=SimpleNamespace(of=lambda *_: []),
        )
        return cast(Store, parts)


class MemoryEngine(Engine):
    def __init__(self, hasten: Callable[[str, float], None]) -> None:
        super().__init__(_app(), None, installation.defined(), _InMemory())
        keyring = Keyring([Fernet.generate_key()])
        max_bytes = read_services(installation.installed_app() or _app()).max_bytes
        storage = Storage(keyring, max_bytes)
        self.settings = Settings(None, "", storage, 10, 1, _AnyService({"": keyring}, max_bytes))
        self._hasten = hasten
        self.reset()

    def reset(self) -> None:
        self.memory, self._numbers = Memory(), count(1)
        self._memory_store = self.memory.as_store()

    @property
    def store(self) -> Store:
        return self._memory_store

    def own_link(self) -> Link:
        return _MemoryLink(self)

    def hasten(self, run_id: str, seconds: float) -> None:
        self._hasten(run_id, seconds)

    def new_run_id(self) -> str:
        """New, for a provider that outlives the sandbox. Its end sets the jitter, and repeats."""
        return f"{super().new_run_id()[:24]}{next(self._numbers):012x}"

    def commit(
        self, run_id: str, decision: Decision, *_: Any, **__: Any
    ) -> tuple[Snapshot, Effects]:
        memory = self.memory
        before = memory.runs.get(run_id) or self.load(run_id)
        run, effects = decision(before.run, memory.now)
        memory.put(after := before.followed_by(run, memory.now, 0), effects)
        return after, effects

    def announce(self, committed: Sequence[Committed], execute: Execute | None = None) -> None:
        pending = [letter for each in committed for letter in each.effects.letters]
        while pending:
            letter = pending.pop(0)
            if letter.errand is Errand.LOCKS:
                pending += self.memory.admissions(letter.run_id)
            elif letter.errand is not Errand.VACATE:
                pending += self.commit(letter.run_id, deciding(letter))[1].letters


class _AnyService(Services):
    def storage_for(self, command: str) -> Storage:
        return Storage(self.keyrings[""], self.max_bytes)


class _MemoryLink(Link):
    @property
    def execute(self) -> Execute:
        return no_database

    search = execute

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        yield no_database


class _InMemory(Framework):
    """Runs do not join the application's transactions."""

    def link_for_start(self, engine: Engine) -> Link:
        return engine.own_link()

    def join(self, engine: Engine, connection: object) -> Link:
        return engine.own_link()

    def in_thread(self, call: Callable[[], T]) -> Awaitable[T]:
        return installation.framework().in_thread(call)


def no_database(*_: object) -> Any:
    raise SagaError("this sandbox has no database; give it database=<a SQLAlchemy engine>")


@cache
def _app() -> Celery:
    return Celery("sandbox", set_as_current=False, fixups=[])
