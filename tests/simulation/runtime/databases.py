"""The production store on a real database, whose clock the simulation sets."""

from copy import copy

import psycopg

from sagas.store import outbox, schema
from sagas.store.connecting import Connecting
from sagas.store.database import Database
from sagas.store.store import Store
from sagas.store.tables import metadata
from sagas.testing.memory import MemoryDatabase

# These come before the built-in functions in the search path, so the product's SQL is unchanged.
# They read sequences, since every transaction sees a sequence's latest value.
_FUNCTIONS = """
    CREATE UNLOGGED SEQUENCE microseconds;
    CREATE UNLOGGED SEQUENCE dead_entries MINVALUE 0;
    CREATE UNLOGGED SEQUENCE scans;
    CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql
        RETURN to_timestamp(pg_sequence_last_value('microseconds') / 1e6::float);
    CREATE FUNCTION pg_stat_get_xact_tuples_returned(oid) RETURNS bigint LANGUAGE sql
        RETURN nextval('scans') * pg_sequence_last_value('dead_entries');
    CREATE FUNCTION pg_stat_get_xact_blocks_fetched(oid) RETURNS bigint LANGUAGE sql
        RETURN nextval('scans') * (pg_sequence_last_value('dead_entries') / 100);
"""
# A statement that meets a lock fails at once, and waits in virtual time. See `network.py`.
_OPTIONS = "-c search_path=public,pg_catalog -c lock_timeout=1"


class Server:
    """Its statements are built once, since that takes longer than most seeds."""

    def __init__(self, database):
        self.database, self.execute = database, database.execute
        self.writing, self.has_row_locks = database.writing, database.dialect.chains_writes
        self._store = Store(database, lambda plan: plan)
        self._store.checked = True
        for kind in (outbox.MESSAGE, outbox.LIFECYCLE):
            self._store.outbox._first_due[kind]

    def new_store(self, deployed):
        """For one process, with its own caches and bookmarks."""
        store = _copied(self._store, {id(self.database): self.database})
        store.reads.deployed = deployed
        return store


class Sqlite(Server):
    def __init__(self):
        super().__init__(MemoryDatabase())

    def reset(self, dead_entries):
        for table in metadata.sorted_tables:
            self.database._connection.execute(f"DELETE FROM {table.name}")

    def set_clock(self, now):
        self.database.now = now

    def close(self):
        self.database._connection.close()


class Postgres(Server):
    def __init__(self, url):
        self._control, self._now = psycopg.connect(url, autocommit=True), None
        if schema.migrate(plain := Database(url)):
            self._control.execute(_FUNCTIONS)
            for table in metadata.sorted_tables:  # for speed, and since a vacuum takes locks
                changes = "SET UNLOGGED, SET (autovacuum_enabled = off)"
                self._control.execute(f"ALTER TABLE {table.name} {changes}")
        plain.close()
        super().__init__(Database(url, Connecting({"options": _OPTIONS})))

    def reset(self, dead_entries):
        names = ", ".join(table.name for table in metadata.sorted_tables)
        self._control.execute(f"TRUNCATE {names}; SELECT setval('dead_entries', {dead_entries})")

    def set_clock(self, now):
        if now != self._now:
            self._now = now
            self._control.pgconn.exec_(b"SELECT setval('microseconds', %d)" % round(now * 1e6))

    def close(self):
        self.database.close()
        self._control.close()


def _copied(value, copies):
    """The store's own objects and their dictionaries. Statements are shared."""
    if id(value) not in copies:
        if isinstance(value, dict):
            copies[id(value)] = twin = copy(value)
            twin.update({key: _copied(each, copies) for key, each in value.items()})
        elif type(value).__module__.startswith("sagas.store.") and hasattr(value, "__dict__"):
            copies[id(value)] = twin = copy(value)
            vars(twin).update(_copied(vars(value), copies))
    return copies.get(id(value), value)
