"""System checks. None of them opens a connection."""

from collections.abc import Iterator
from typing import Any

import django
from django.core import checks
from django.db import connections

from sagas.contrib.django.connections import saga_alias, url_of
from sagas.core.errors import SagaError
from sagas.runtime import registry
from sagas.runtime.engine import Engine


def check_sagas(**_: Any) -> list[checks.CheckMessage]:
    try:
        engine = registry.current()
    except SagaError:
        hint = "Import it in the project's __init__.py, or call sagas.install(app)."
        return [checks.Error("No Celery app was found for sagas.", hint, id="sagas.E001")]
    try:
        url_of(saga_alias())
        engine.database  # noqa: B018
    except SagaError as error:
        return [checks.Error(str(error), id="sagas.E002")]
    return list(_problems(engine))


def _problems(engine: Engine) -> Iterator[checks.CheckMessage]:
    for saga in engine.sagas.values():
        if saga.holds_secrets and engine.settings.storage.keyring.is_empty:
            yield checks.Error(
                f"The saga {saga.name} holds a secret, but saga_secret_keys is not set.",
                "Set CELERY_SAGA_SECRET_KEYS to a list of keys. Make one with "
                "cryptography.fernet.Fernet.generate_key().",
                id="sagas.E003",
            )
    connection = connections[saga_alias()]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    if connection.vendor == "sqlite" and mode.upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        hint = 'Set "OPTIONS": {"transaction_mode": "IMMEDIATE"} for the database.'
        if django.VERSION < (5, 1):  # where that option would keep it from connecting
            hint = 'Use PostgreSQL, or Django 5.1 or later with "transaction_mode": "IMMEDIATE".'
        yield checks.Warning(
            "Workers write to this SQLite file too, so a transaction that reads and then writes "
            'can fail with "database is locked".',
            hint,
            id="sagas.W001",
        )
    if engine.app.conf.task_always_eager:
        yield checks.Warning(
            "task_always_eager does not apply to sagas: their steps wait for a worker.",
            id="sagas.W002",
        )
