"""How to connect to the saga database: the URL, our defaults, and what the project adds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sqlalchemy import URL, exc, make_url

SQLITE_BUSY_SECONDS = 30
# These say how a driver behaves once it has connected, which for our connections is up to us.
DRIVER_BEHAVIOUR = {
    *("autocommit", "isolation_level", "prepare_threshold", "context", "detect_types"),
    *("cursor_factory", "connection_factory", "row_factory"),
}


@dataclass(frozen=True)
class Connecting:
    """What the project says beside the URL."""

    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)
    creator: Callable[..., Any] | None = None  # makes connections in our place
    driver: str = ""  # of the creator's connections

    def for_postgres(self, url: URL) -> tuple[URL, dict[str, Any]]:
        """The URL and the options for `create_engine`."""
        defaults = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
        arguments = {name: defaults[name] for name in defaults.keys() - url.query.keys()}
        arguments |= self._passed_on()
        if "database" in arguments:  # psycopg2's other name for it
            arguments["dbname"] = arguments.pop("database")
        # A Django project that stays on psycopg2 has to uninstall psycopg 3.
        driver = "postgresql+psycopg" if find_spec("psycopg") else "postgresql+psycopg2"
        return self._with(url, driver, arguments)

    def for_sqlite(self, url: URL) -> tuple[URL, dict[str, Any]]:
        name = url.database if "uri" in url.query else str(Path(url.database or "").absolute())
        ours = {"timeout": SQLITE_BUSY_SECONDS, "check_same_thread": False}
        return self._with(url.set(database=name), "sqlite", self._passed_on() | ours)

    def _passed_on(self) -> dict[str, Any]:
        return {name: self.arguments[name] for name in self.arguments.keys() - DRIVER_BEHAVIOUR}

    def _with(self, url: URL, driver: str, arguments: dict[str, Any]) -> tuple[URL, dict[str, Any]]:
        options = {"creator": self.creator} if self.creator else {"connect_args": arguments}
        return url.set(drivername=self.driver or driver), options


def has_own_session(connection: Any) -> bool:
    """A pooler such as PgBouncer announces a process id of its own, and keeps no session state."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] == connection.info.backend_pid)


def same_address(url: str, other: str) -> bool:
    """Whether two URLs name one database and user, so that one's options suit the other."""
    try:
        first, second = (
            (each.username, each.host, each.port or 5432, each.database)
            for each in map(make_url, (url, other))
        )
    except (exc.ArgumentError, ValueError):
        return False
    return first == second
