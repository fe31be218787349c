"""The `saga_*` settings of a Celery app."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from celery import Celery
from cryptography.fernet import Fernet

from sagas.core.errors import ConfigurationError
from sagas.definition.codec import Storage
from sagas.definition.durations import seconds
from sagas.definition.names import suggestion
from sagas.definition.secrets import Keyring

DEFAULTS: dict[str, Any] = {
    "saga_database_url": None,
    "saga_secret_keys": (),
    "saga_lease": 10,
    "saga_sweep_interval": 1,
    "saga_max_value_bytes": 1024 * 1024,
}


@dataclass(frozen=True)
class Settings:
    database_url: str = field(repr=False)
    storage: Storage
    lease: float
    sweep_interval: float

    @property
    def resend_after(self) -> float:
        """How long a message may take from its commit to a worker before it can count as lost."""
        return self.lease / 2


def read_settings(app: Celery, embedded: Path | None) -> Settings:
    prefix = f"{app.namespace.lower().rstrip('_')}_" if app.namespace else ""
    for key in app.conf.finalize():
        name = str(key).lower().removeprefix(prefix)
        ours = name.startswith(("saga_", "sagas_")) and str(key).lower().startswith(prefix)
        if ours and (name not in DEFAULTS or not (prefix or key == name)):
            raise ConfigurationError(f"unknown setting {key}. {suggestion(name, DEFAULTS)}")
    given = {name: app.conf.get(name) for name in DEFAULTS}
    values = {name: DEFAULTS[name] if value is None else value for name, value in given.items()}

    url, keys = values["saga_database_url"], values["saga_secret_keys"]
    if not isinstance(keys, list | tuple):
        raise ConfigurationError("saga_secret_keys must be a list of Fernet keys, newest first")
    if not url and embedded:
        _make_private_folder(embedded)
        url = f"sqlite:///{embedded / 'sagas.sqlite3'}"
        keys = keys or [_embedded_key(embedded)]
    if not url:
        raise ConfigurationError(
            "saga_database_url is not set; set it in the Celery config, or use "
            'sagas.install(app, embedded=".sagas") to develop without a server'
        )
    max_bytes = values["saga_max_value_bytes"]
    if type(max_bytes) is not int or max_bytes < 1:
        raise ConfigurationError("saga_max_value_bytes must be a whole number of bytes")
    lease, interval = (
        seconds(name, values[name], least=0.01, error=ConfigurationError)
        for name in ("saga_lease", "saga_sweep_interval")
    )
    return Settings(url, Storage(Keyring(keys), max_bytes), lease, interval)


def _make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # It holds a key. Only our own files are listed, in case the folder is also the user's.
    if not (ignore := folder / ".gitignore").exists():
        ignore.write_text(".gitignore\nsecret.key\nsagas.sqlite3*\nbroker/\n")


def _embedded_key(folder: Path) -> bytes:
    path = folder / "secret.key"
    if not path.exists():
        with NamedTemporaryFile(dir=folder, buffering=0) as draft:
            draft.write(Fernet.generate_key())
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)  # whole, and only if no other process was first
    return path.read_bytes()
