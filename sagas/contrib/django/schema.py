"""`manage.py migrate` runs the same Alembic migrations as `sagas migrate`."""

import sys
from contextlib import closing, suppress
from typing import Any

from django.db import migrations
from django.db.migrations.loader import MigrationLoader
from sqlalchemy import delete

from sagas.contrib.django.connections import executing, saga_alias, url_of
from sagas.core.errors import ConfigurationError
from sagas.runtime import registry
from sagas.store import schema
from sagas.store.database import Database
from sagas.store.tables import metadata


class Upgrade(migrations.RunPython):
    """For a migration that is not atomic, since Alembic works on a connection of its own."""

    def __init__(self) -> None:
        super().__init__(self.noop, self.noop)

    def database_forwards(self, app_label: str, schema_editor: Any, *_: Any, **__: Any) -> None:
        """Asks no router: the tables belong where the runs are kept."""
        _upgrade(schema_editor.connection.alias)


def after_migrate_or_flush(using: str, **details: Any) -> None:
    if MigrationLoader.migrations_module("sagas")[0] is None:  # switched off, as tests often do
        _upgrade(using)
    elif "plan" in details:  # ours count as applied even if the runs were kept elsewhere then
        _upgrade(using, only_if_missing=True)
    # A TransactionTestCase ends with a flush, which knows only the tables of models.
    if "plan" not in details and using == saga_alias() and _under_test():
        for table in metadata.sorted_tables:
            executing(using)(delete(table), {})


def _upgrade(alias: str, only_if_missing: bool = False) -> None:
    if alias == saga_alias():
        with closing(Database(url_of(alias))) as database:
            if not (only_if_missing and schema.exists(database)):
                schema.migrate(
                    database, lambda line: print(f"\n    {line}", end="", file=sys.stderr)
                )


def _under_test() -> bool:
    with suppress(ConfigurationError):
        return registry.installed().framework.under_test
    return False
