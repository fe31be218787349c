"""Whom a PostgreSQL connection acts as, and where it finds tables. A handler may change both."""

from sqlalchemy import text

from sagas.store.dialects import Execute, Postgres

# In the order of restoring: a change of the first also resets the second.
_SETTINGS = ("session_authorization", "role", "search_path")
_READ = text("SELECT " + ", ".join(f"current_setting('{name}')" for name in _SETTINGS))
_RESTORE = text("SELECT set_config(:name, :value, false) WHERE current_setting(:name) <> :value")
_RUN_DEFERRED = (text("SET CONSTRAINTS ALL IMMEDIATE"), text("SET CONSTRAINTS ALL DEFERRED"))


class SessionSettings:
    """Remembers them as they are now. A rollback restores them by itself."""

    def __init__(self, vendor: str, execute: Execute) -> None:
        self._execute = execute
        self._before = self._read() if vendor == Postgres.name else None

    def restore(self) -> None:
        """Before the commit, after which a pooler may give the connection to someone else."""
        if self._before and self._read() != self._before:
            for statement in _RUN_DEFERRED:  # the handler's triggers need the handler's settings
                self._execute(statement, {})
            for name, value in zip(_SETTINGS, self._before, strict=True):
                self._execute(_RESTORE, {"name": name, "value": value})

    def _read(self) -> tuple[str, ...]:
        return tuple(self._execute(_READ, {})[0])
