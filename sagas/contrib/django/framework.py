"""Application code reaches runs through Django's connection; workers keep their own."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar, cast

from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async
from django.db import (
    DEFAULT_DB_ALIAS,
    Error,
    InterfaceError,
    OperationalError,
    connections,
    transaction,
)
from sqlalchemy import make_url

from sagas.contrib.django import transactions
from sagas.contrib.django.confinement import watch_open_connections
from sagas.contrib.django.connections import ALIAS_SETTING, executing, saga_alias, url_of
from sagas.core.errors import ConfigurationError
from sagas.runtime.confinement import atomic_connection
from sagas.runtime.engine import Committed, Engine
from sagas.runtime.framework import Atomic, Framework
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.connecting import Connecting, same_address
from sagas.store.database import Database, Execute
from sagas.store.durability import sync_fully

T = TypeVar("T")


class Django(Framework):
    needs_a_thread = True
    unavailable = (*Framework.unavailable, OperationalError, InterfaceError)

    def __init__(self) -> None:
        self._real_names = {alias: each["NAME"] for alias, each in connections.settings.items()}
        self._urls: dict[tuple[str, str], str] = {}
        self._checked: Database | None = None
        self._dropping: Future[None] | None = None

    @property
    def under_test(self) -> bool:
        """Test runners rename the database once the apps are loaded."""
        alias = saga_alias()
        return bool(connections.settings[alias]["NAME"] != self._real_names[alias])

    def database_url(self, configured: str | None) -> str | None:
        if configured and not self.under_test:
            return configured
        alias = saga_alias()
        key = alias, connections.settings[alias]["NAME"]
        if key not in self._urls:
            self._urls[key] = url_of(alias)
        return self._urls[key]

    def connecting(self, url: str) -> Connecting:
        """For a `saga_database_url` that names the project's database without its OPTIONS."""
        with suppress(ConfigurationError):
            if same_address(url, own := url_of(saga_alias())):
                options, named = make_url(own).query, make_url(url).query
                return Connecting({name: options[name] for name in options.keys() - named.keys()})
        return Connecting()

    def command(self, engine: Engine, words: str) -> str:
        if words != "migrate" or engine.settings.database_url:
            return f"manage.py sagas {words}"
        return migrate_command()

    def unit(self, engine: Engine) -> UnitOfWork:
        unit, database = _DjangoUnitOfWork(engine, saga_alias()), engine.database
        if self._checked is not database:
            connection = connections[unit.alias]
            connection.ensure_connection()  # where a test runner forbids the database, it says so
            engine.check_schema()
            if engine.settings.database_url and not self.under_test:
                if not database.is_same(connection.vendor, unit.execute):
                    raise database.not_same()
            self._checked = database
        return unit

    def unit_for_start(self, engine: Engine) -> UnitOfWork:
        unit, alias = self.unit(engine), saga_alias()
        ours, default = connections[alias], connections[DEFAULT_DB_ALIAS]
        commits_first = transactions.began(default) < transactions.began(ours)
        if commits_first and atomic_connection() is not ours:  # which lets `default` only read
            raise ConfigurationError(
                f"the open transaction is on another database than {ALIAS_SETTING}, so a "
                "rollback would not undo the start; start the run once that has committed, as in "
                f"transaction.on_commit, or make atomic(using={alias!r}) the outermost block"
            )
        return unit

    def in_thread(self, call: Callable[[], T]) -> Awaitable[T]:
        return sync_to_async(call)()

    @contextmanager
    def around_handler(self) -> Iterator[None]:
        if not self.under_test:  # where a test may be forbidden an earlier one's connection
            drop_stale_connections()
        yield

    @contextmanager
    def around_request(self) -> Iterator[None]:
        try:
            yield
        finally:
            connections.close_all()

    def finish(self, awaitable: Awaitable[T]) -> T:
        # The async ORM has one thread of its own, which takes this before the handler's queries.
        # The handler does not wait for it: that thread may be in another handler's slow query.
        if self._dropping is None or self._dropping.running() or self._dropping.done():
            self._dropping = SyncToAsync.single_thread_executor.submit(drop_stale_connections)
        return super().finish(awaitable)

    @contextmanager
    def atomic(self, engine: Engine, seconds: float) -> Iterator[Atomic]:
        with self.unit(engine).writing(several=True):
            atomic = atomic_on(saga_alias(), engine.database.schema)
            engine.database.limit_idling(atomic.execute, seconds)
            yield atomic

    def finish_in_test(self, awaitable: Awaitable[T]) -> T:
        return cast(T, _finish_in_this_transaction(awaitable))

    @contextmanager
    def own_transaction(self) -> Iterator[Atomic]:
        # A write that is refused must not spoil the test's transaction on that other database.
        others = [
            each.alias for each in connections.all(initialized_only=True) if each.in_atomic_block
        ]
        with ExitStack() as blocks:
            for alias in dict.fromkeys([saga_alias(), *others]):
                blocks.enter_context(transaction.atomic(alias))
            yield atomic_on(saga_alias())


class _DjangoUnitOfWork(UnitOfWork):
    def __init__(self, engine: Engine, alias: str) -> None:
        super().__init__(engine)
        self.alias = alias

    @property
    def execute(self) -> Execute:
        return executing(self.alias, self.engine.database.schema)

    search = execute

    @property
    def in_transaction(self) -> bool:
        return connections[self.alias].in_atomic_block or not self.hears_of_commit

    @property
    def hears_of_commit(self) -> bool:
        connection = connections[self.alias]
        return connection.in_atomic_block or connection.get_autocommit()

    def hides(self, run_id: str) -> bool:
        connection = connections[self.alias]
        if connection.vendor == "sqlite" or not self.hears_of_commit:
            return self.in_transaction
        hooks = (hook for _, hook, *_ in connection.run_on_commit)
        return any(isinstance(hook, _Announcement) and run_id in hook.run_ids for hook in hooks)

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        dialect = self.engine.database.dialect
        needed = not self.in_transaction and (several or not dialect.chains_writes)
        with durable_transaction(self.alias) if needed else nullcontext():
            dialect.take_write_lock(self.execute)
            yield self.execute

    def after_commit(self, committed: Sequence[Committed]) -> None:
        if committed and self.in_transaction:
            transactions.guard(connections[self.alias])
        if committed and self.hears_of_commit:
            transaction.on_commit(_Announcement(self, committed), using=self.alias)


class _Announcement(transactions.Written):
    def __init__(self, unit: UnitOfWork, committed: Sequence[Committed]) -> None:
        self._unit, self._committed = unit, committed
        self.run_ids = {each.after.run.id for each in committed}

    def __call__(self) -> None:
        with suppress(Error):  # the commit stands, and the sweeper sends what this did not
            self._unit.engine.announce(self._committed)


def migrate_command() -> str:
    alias = saga_alias()
    return "manage.py migrate" + ("" if alias == DEFAULT_DB_ALIAS else f" --database {alias}")


@contextmanager
def durable_transaction(alias: str) -> Iterator[None]:
    """On PostgreSQL our statements see to that themselves."""
    if (connection := connections[alias]).vendor == "sqlite":
        connection.ensure_connection()
        sync_fully(connection.connection)
    with transaction.atomic(alias):
        yield


def atomic_on(alias: str, schema: str | None = None) -> Atomic:
    watch_open_connections()
    connection, execute = connections[alias], executing(alias, schema)
    return Atomic(connection, execute, connection.vendor, _finish_in_this_transaction)


def _finish_in_this_transaction(awaitable: Awaitable[Any]) -> Any:
    """Under `async_to_sync` the async ORM comes back to this thread, and so to its connection."""

    async def finish() -> Any:
        return await awaitable

    return async_to_sync(finish)()


def drop_stale_connections() -> None:
    """Or a database restart would surface inside the handler, and make its outcome unknown."""
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
            if connection.connection is not None and not connection.is_usable():
                connection.close()
