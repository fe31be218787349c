"""`manage.py migrate` runs the same Alembic migrations as `sagas migrate`."""

from contextlib import closing, suppress
from typing import Any

from django.db.migrations.loader import MigrationLoader
from sqlalchemy import delete

from sagas.contrib.django.connections import executing, saga_alias, url_of
from sagas.core.errors import ConfigurationError
from sagas.runtime import installation
from sagas.store import schema
from sagas.store.database import Database
from sagas.store.tables import metadata


def upgrade(apps: Any, schema_editor: Any) -> None:
    """For a migration that is not atomic, since Alembic works on a connection of its own."""
    _upgrade(schema_editor.connection.alias)


def after_migrate_or_flush(using: str, **details: Any) -> None:
    if MigrationLoader.migrations_module("sagas")[0] is None:  # switched off, as tests often do
        _upgrade(using)
    # A TransactionTestCase ends with a flush, which knows only the tables of models.
    if "plan" not in details and using == saga_alias() and _under_test():
        for table in metadata.sorted_tables:
            executing(using)(delete(table), {})


def _upgrade(alias: str) -> None:
    if alias == saga_alias():
        with closing(Database(url_of(alias))) as database:
            schema.migrate(database, "manage.py migrate")


def _under_test() -> bool:
    with suppress(ConfigurationError):
        return installation.installed().framework.under_test
    return False
