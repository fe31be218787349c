"""The `saga_*` settings of a Celery app."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Protocol

from celery import Celery
from sqlalchemy import URL

from sagas.core.errors import ConfigurationError
from sagas.definition.codec import ValueSettings
from sagas.definition.durations import seconds
from sagas.definition.names import service_of, suggestion
from sagas.definition.secrets import Keyring
from sagas.runtime.embedded import broker_urls, check_broker_is_near, check_database_is_near
from sagas.store.connecting import Connecting

DEFAULTS: dict[str, Any] = {
    "saga_database_url": None,
    "saga_secret_keys": (),
    "saga_service_keys": {},
    "saga_events_exchange": "sagas.events",
    "saga_retention": None,
    "saga_dashboard_token": None,
    "saga_dashboard_read_token": None,
    "saga_flower_url": "http://127.0.0.1:5555",
    "saga_lease": 10,
    "saga_sweep_interval": 1,
    "saga_max_value_bytes": 1024 * 1024,
    "saga_async_concurrency": 1,
}
MAX_ASYNC_CONCURRENCY = 10_000
_ON_REDIS = ("redis://", "rediss://", "redis+socket://", "sentinel://")


class Project(Protocol):
    """What a web framework knows of the database. `framework.Framework` has the rest."""

    @property
    def under_test(self) -> bool: ...

    def database_url(self, configured: str | None) -> str | None: ...

    def connecting(self, url: str) -> Connecting: ...

    def command(self, engine: Any, words: str) -> str: ...


@dataclass(frozen=True)
class Services:
    """The keys that a saga shares with each service, for the secrets that pass between them."""

    keyrings: dict[str, Keyring]
    max_bytes: int

    def storage_for(self, command: str) -> ValueSettings:
        service = service_of(command)
        return ValueSettings(
            self.keyrings.get(service) or _service_keyring(service, ()), self.max_bytes
        )


@dataclass(frozen=True)
class Settings:
    database_url: str | None = field(repr=False)  # as configured
    fallback_url: str = field(repr=False)
    storage: ValueSettings
    lease: float
    sweep_interval: float
    services: Services
    events_exchange: str = ""
    retention: float | None = None
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    flower_url: str = ""
    async_concurrency: int = 1


def _values(app: Celery) -> dict[str, Any]:
    prefix = f"{app.namespace.lower().rstrip('_')}_" if app.namespace else ""
    for key in app.conf.finalize():
        name = str(key).lower().removeprefix(prefix)
        ours = name.startswith("saga_") or name.replace("sagas_", "saga_") in DEFAULTS
        if ours and str(key).lower().startswith(prefix) and name not in DEFAULTS:
            raise ConfigurationError(f"unknown setting {key}. {suggestion(name, DEFAULTS)}")
    # Django's settings and Celery's old style are in capitals.
    given = {name: app.conf.first(name, name.upper()) for name in DEFAULTS}
    return {name: DEFAULTS[name] if value is None else value for name, value in given.items()}


def check_broker_client(app: Celery) -> None:
    """Without it kombu raises an AttributeError, which would pass for a broker that is down."""
    if any(url.startswith(_ON_REDIS) for url in broker_urls(app)) and not find_spec("redis"):
        raise ConfigurationError(
            'the broker is Redis, but its client is not installed; run pip install "celery[redis]"'
        )


def read_services(app: Celery) -> Services:
    """All that a service without the saga database needs."""
    check_broker_client(app)
    values = _values(app)
    max_bytes, keys = values["saga_max_value_bytes"], values["saga_service_keys"]
    if type(max_bytes) is not int or max_bytes < 1:
        raise ConfigurationError("saga_max_value_bytes must be a whole number of bytes")
    if not isinstance(keys, dict) or not all(
        isinstance(each, list | tuple) for each in keys.values()
    ):
        raise ConfigurationError(
            "saga_service_keys must map each service to a list of Fernet keys, newest first"
        )
    return Services({name: _service_keyring(name, keys[name]) for name in keys}, max_bytes)


def read_settings(app: Celery, embedded: Path | None, framework: Project) -> Settings:
    values, services = _values(app), read_services(app)
    url, keys = values["saga_database_url"], values["saga_secret_keys"]
    if not isinstance(keys, list | tuple):
        raise ConfigurationError("saga_secret_keys must be a list of Fernet keys, newest first")
    if isinstance(url, URL):
        url = url.render_as_string(hide_password=False)
    if not isinstance(url, str | None):
        raise ConfigurationError("saga_database_url must be text, or a SQLAlchemy URL")
    project_url = framework.database_url(url)
    fallback_url = project_url or (embedded and f"sqlite:///{embedded / 'sagas.sqlite3'}")
    if not fallback_url:
        raise ConfigurationError(
            "saga_database_url is not set; set it in the Celery config, or use "
            'sagas.install(app, embedded=".sagas") to develop without a server'
        )
    is_sqlite = str(fallback_url).startswith("sqlite")
    if embedded and not framework.under_test:  # a test database serves one host only
        if not is_sqlite:
            check_database_is_near(app, fallback_url, framework.connecting(fallback_url).arguments)
        elif not url:
            check_broker_is_near(app, is_the_projects=bool(project_url))
    # A key kept on this machine suits only a database that is on this machine too.
    if embedded and is_sqlite:
        _make_private_folder(embedded)
        keys = keys or [_embedded_key(embedded)]
    exchange = values["saga_events_exchange"]
    if not (isinstance(exchange, str) and exchange.strip() and exchange.isprintable()):
        raise ConfigurationError("saga_events_exchange must be the name of a topic exchange")
    lease, interval = (
        seconds(name, values[name], least=0.01, error=ConfigurationError)
        for name in ("saga_lease", "saga_sweep_interval")
    )
    storage = ValueSettings(Keyring(keys), services.max_bytes)
    retention, flower = values["saga_retention"], values["saga_flower_url"]
    if retention is not None:
        retention = seconds("saga_retention", retention, error=ConfigurationError)
    if not (isinstance(flower, str) and flower.startswith(("http://", "https://", "/"))):
        raise ConfigurationError("saga_flower_url must begin with http://, https:// or /")
    token, read_token = (
        _token(name, values[name]) for name in ("saga_dashboard_token", "saga_dashboard_read_token")
    )
    concurrency = values["saga_async_concurrency"]
    if type(concurrency) is not int or not 1 <= concurrency <= MAX_ASYNC_CONCURRENCY:
        raise ConfigurationError(
            f"saga_async_concurrency must be a whole number from 1 to {MAX_ASYNC_CONCURRENCY:,}"
        )
    return Settings(
        url,
        fallback_url,
        storage,
        lease,
        interval,
        services,
        exchange,
        retention,
        token,
        read_token,
        flower.rstrip("/"),
        concurrency,
    )


def _token(name: str, token: object) -> str | None:
    if not token:
        return None
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]{8,200}", token)):
        raise ConfigurationError(f"{name} must be 8 to 200 ASCII characters, with no spaces")
    return token


def _service_keyring(service: str, keys: Sequence[str]) -> Keyring:
    return Keyring(keys, f"saga_service_keys[{service!r}]")


def _make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # It holds a key. Only our own files are listed, in case the folder is also the user's.
    if not (ignore := folder / ".gitignore").exists():
        ignore.write_text(".gitignore\nsecret.key\nsagas.sqlite3*\nbroker/\n")


def _embedded_key(folder: Path) -> bytes:
    path = folder / "secret.key"
    if not path.exists():
        from cryptography.fernet import Fernet

        with NamedTemporaryFile(dir=folder, buffering=0) as draft:
            draft.write(Fernet.generate_key())
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)  # whole, and only if no other process was first
    return path.read_bytes()
