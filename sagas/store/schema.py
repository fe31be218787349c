"""Creates and checks the schema."""

from collections.abc import Callable

from sqlalchemy import column, select, table

from sagas.core.errors import SchemaError
from sagas.store.database import Database, Execute, executing
from sagas.store.durability import SYNCHRONOUS
from sagas.store.tables import compatibility

VERSION_TABLE = "sagas_version"
REVISION = "0002"  # the newest migration, so that a check need not import Alembic
_IS_TOO_NEW = compatibility.c.oldest_revision > REVISION


def check(database: Database, command: str) -> None:
    """`command` is how this user runs `migrate`."""
    found = _revision(database, database.execute)
    if found is None or found < REVISION:
        what = "has no saga tables" if found is None else "has an older saga schema"
        raise SchemaError(f"the database {database} {what}; run `{command}`")
    _refuse_if_too_old(found, database, database.execute)


def exists(database: Database) -> bool:
    return _revision(database, database.execute) is not None


def migrate(database: Database, progress: Callable[[str], object] = lambda _: None) -> bool:
    """Returns whether anything changed. Safe to run from several processes at once."""
    from alembic import command as alembic
    from alembic.config import Config

    database.prepare()
    with database.transaction() as connection:
        database.dialect.take_turn(execute := executing(connection))
        if (found := _revision(database, execute)) and found >= REVISION:
            _refuse_if_too_old(found, database, execute)
            return False
        shown = progress if found else lambda _: None
        config = Config(attributes={"connection": connection, "progress": shown})
        config.set_main_option("script_location", "sagas.store:migrations")
        alembic.upgrade(config, "head")
        if database.dialect.chains_writes:  # Alembic's statements are not ours to change
            connection.execute(select(SYNCHRONOUS))
    return True


def _revision(database: Database, execute: Execute) -> str | None:
    if not database.dialect.has_table(execute, VERSION_TABLE):
        return None
    rows = execute(select(table(VERSION_TABLE, column("version_num"))), {})
    return rows[0][0] if rows else None


def _refuse_if_too_old(found: str, database: Database, execute: Execute) -> None:
    """This release runs on a newer schema, until a migration says that it no longer can."""
    if found > REVISION and execute(select(compatibility).where(_IS_TOO_NEW), {}):
        raise SchemaError(
            f"the database {database} has saga schema {found}, too new for this release's "
            f"{REVISION}; deploy the release that migrated it or a later one"
        )
