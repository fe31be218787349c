"""Django's own commands, on a SQLite database that holds a run. Run by pytest."""

import django
import pytest
from django.core.management import call_command
from django.db import connection, transaction

django.setup()

from tests.apps.project.bank.models import Entry  # noqa: E402
from tests.apps.project.bank.sagas import enter, on_default, script  # noqa: E402


@pytest.mark.parametrize("options", [(), ("--all", "--natural-foreign")])
def test_dump_flush_and_load(tmp_path, options):
    entry = enter()
    call_command("dumpdata", *options, output=(dump := str(tmp_path / "dump.json")))
    call_command("flush", interactive=False)
    with transaction.atomic():
        on_default(None, "DELETE FROM sagas_runs")  # as in a new database
        call_command("loaddata", dump)
        assert Entry.objects.filter(pk=entry.pk).exists()
        transaction.set_rollback(True)


def test_the_test_runners_copy():
    connection.creation.deserialize_db_from_string(connection.creation.serialize_db_to_string())


def test_the_model_needs_no_migration():
    call_command("makemigrations", "sagas", check=True, dry_run=True)


def test_a_start_is_synced_to_the_disk():
    on_default(None, "PRAGMA synchronous = OFF")
    script.start({"key": "synced"})
    assert on_default(None, "PRAGMA synchronous") == 2
