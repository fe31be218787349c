"""Creates and checks the schema."""

from sqlalchemy import column, select, table

from sagas.core.errors import SchemaError
from sagas.store.database import Database, Execute, executing
from sagas.store.durability import SYNCHRONOUS

VERSION_TABLE = "sagas_version"
REVISION = "0001"  # the newest migration, so that a check need not import Alembic


def check(database: Database, command: str) -> None:
    """`command` is how this user runs `migrate`."""
    found = _revision(database, database.execute)
    if found != REVISION:
        _refuse_newer(found, database, command)
        what = "has no saga tables" if found is None else "has an older saga schema"
        raise SchemaError(f"the database {database} {what}; run `{command}`")


def exists(database: Database) -> bool:
    return _revision(database, database.execute) is not None


def migrate(database: Database, command: str) -> bool:
    """Returns whether anything changed. Safe to run from several processes at once."""
    from alembic import command as alembic
    from alembic.config import Config

    database.prepare()
    with database.transaction() as connection:
        database.dialect.take_turn(executing(connection))
        found = _revision(database, executing(connection))
        _refuse_newer(found, database, command)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "sagas.store:migrations")
        alembic.upgrade(config, "head")
        if database.dialect.chains_writes:  # Alembic's statements are not ours to change
            connection.execute(select(SYNCHRONOUS))
    return found != REVISION


def _revision(database: Database, execute: Execute) -> str | None:
    if not database.dialect.has_table(execute, VERSION_TABLE):
        return None
    rows = execute(select(table(VERSION_TABLE, column("version_num"))), {})
    return rows[0][0] if rows else None


def _refuse_newer(found: str | None, database: Database, command: str) -> None:
    if found is not None and found > REVISION:
        raise SchemaError(
            f"the database {database} has saga schema {found}, newer than this release's "
            f"{REVISION}; deploy the release that migrated it or a later one, then run `{command}`"
        )
