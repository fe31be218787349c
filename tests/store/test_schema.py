import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import sagas
from sagas.store import schema
from sagas.store.tables import metadata
from tests.support.cluster import ROOT


def test_the_migrations_build_the_schema_that_the_code_uses(make_cluster, database):
    def differences(connection):
        options = {"version_table": schema.VERSION_TABLE}
        return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)

    assert make_cluster(database, "folder").engine.database.run(differences) == []
    head = ScriptDirectory(ROOT / "sagas/store/migrations").get_current_head()
    assert head == schema.REVISION


def test_several_migrations_at_once(make_cluster, database):
    cluster = make_cluster(database, "folder", migrate=False)
    processes = [cluster.spawn("sagas", "migrate") for _ in range(4)]
    assert [each.popen.wait(90) for each in processes] == [0] * 4
    assert sum("Migrated" in each.output for each in processes) == 1
    assert cluster.start("plain").created


def test_a_missing_schema_names_the_command(make_cluster, database):
    cluster = make_cluster(database, "folder", migrate=False)
    with pytest.raises(sagas.SchemaError, match=r"no saga tables; run `sagas -A \S+ migrate`"):
        cluster.start("plain")
    worker = cluster.worker(ready=False)
    assert worker.popen.wait(60) != 0
    assert "run `sagas -A tests.apps.main migrate`" in worker.output
    cluster.engine.migrate()
    assert cluster.start("plain").created


def test_a_release_runs_on_a_newer_schema_until_that_says_otherwise(make_cluster, database):
    cluster = make_cluster(database, "folder")
    worker = cluster.worker(pool="threads")
    cluster.sql("UPDATE sagas_version SET version_num = '9999'")
    cluster.sql("ALTER TABLE sagas_runs ADD COLUMN added text")
    assert not cluster.engine.migrate()
    assert cluster.start("plain").wait(60).state == "completed"
    cluster.sql("UPDATE sagas_compatibility SET oldest_revision = '9999'")
    assert (worker.popen.wait(60), "too new for this release" in worker.output) == (0, True)
    cluster.configure()
    for use in (lambda: cluster.start("plain"), cluster.engine.migrate):
        with pytest.raises(sagas.SchemaError, match="deploy the release that migrated it"):
            use()


def test_nothing_says_to_install_this_package_from_an_index():
    """Its name there is not ours."""
    paths = [*ROOT.glob("sagas/**/*.py"), *ROOT.glob("sagas/**/*.html"), *ROOT.glob("docs/*.md")]
    for path in (*paths, *ROOT.glob("*.md")):
        assert not re.search(r"pip install[^`\n]*sagas", path.read_text()), path
