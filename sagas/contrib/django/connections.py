"""Django's databases, as the store sees them."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from sqlalchemy import URL

from sagas.core.errors import ConfigurationError
from sagas.store.connecting import DRIVER_BEHAVIOUR
from sagas.store.database import Execute
from sagas.store.dialects import DIALECTS, compiled
from sagas.store.durability import durably

ALIAS_SETTING = "SAGAS_DATABASE"
# Django's own options, which libpq would refuse.
_NOT_FOR_LIBPQ = {"pool", "server_side_binding", "assume_role", *DRIVER_BEHAVIOUR}


def saga_alias() -> str:
    alias: str = getattr(settings, ALIAS_SETTING, DEFAULT_DB_ALIAS)
    if alias not in connections.settings:
        raise ConfigurationError(f"{ALIAS_SETTING} is {alias!r}, which is not in DATABASES")
    return alias


def url_of(alias: str) -> str:
    vendor, config = connections[alias].vendor, connections.settings[alias]
    name = str(config["NAME"])
    if vendor not in DIALECTS or name == ":memory:":
        raise ConfigurationError(
            f"DATABASES[{alias!r}] cannot hold sagas, which need PostgreSQL or a SQLite file; "
            f"name another database in {ALIAS_SETTING}"
        )
    if vendor == "sqlite" and name.startswith("file:"):
        name, _, query = name.partition("?")
        url = URL.create("sqlite", database=name, query={**dict(parse_qsl(query)), "uri": "true"})
    elif vendor == "sqlite":
        url = URL.create("sqlite", database=name)
    else:
        # As in Django, an option yields to the setting of the same name.
        overridden = {key for key in ("user", "password", "host", "port") if config[key.upper()]}
        given = {
            key: value
            for key, value in config["OPTIONS"].items()
            if value is not None and key not in overridden
        }
        options = {key: str(value) for key, value in given.items() if key not in _NOT_FOR_LIBPQ}
        if role := given.get("assume_role"):
            role = role.replace("\\", "\\\\").replace(" ", "\\ ")
            options["options"] = f"{options.get('options', '')} -c role={role}".strip()
        host = config["HOST"] or None
        if host and (host.startswith("/") or "," in host):  # neither fits in a URL's host
            options["host"], host = host, None
        port = int(config["PORT"]) if config["PORT"] else None
        user, password = config["USER"] or None, config["PASSWORD"] or None
        url = URL.create("postgresql", user, password, host, port, name or None, options)
    return url.render_as_string(hide_password=False)


def executing(alias: str, schema: str | None = None) -> Execute:
    """On Django's own cursor: lending its connection to SQLAlchemy would roll it back."""

    def execute(statement: Any, values: Mapping[str, Any]) -> Sequence[Any]:
        connection = connections[alias]
        sql, defaults = compiled(statement, connection.vendor, "pyformat", schema)
        with connection.cursor() as cursor:
            cursor.execute(sql, {name: values.get(name, each) for name, each in defaults.items()})
            return cursor.fetchall() if cursor.description else ()

    return durably(connections[alias].vendor, execute)
