"""With the runs in DATABASES["runs"], beside a worker. Run by pytest."""

import django
import pytest
from django.db import connection, transaction
from django.test import TestCase

import sagas

django.setup()

from sagas.contrib.django.models import Run  # noqa: E402
from tests.apps.project.bank.models import Entry  # noqa: E402
from tests.apps.project.bank.sagas import enter, script  # noqa: E402
from tests.apps.scripted import finish  # noqa: E402

INSERT = "INSERT INTO bank_entry (order_id, cents) VALUES ('raw', 1)"
WRITES = [
    "enter",
    "enter async",
    "enter in a transaction",
    INSERT,
    f"WITH a AS (SELECT 1) {INSERT}",
]
if connection.vendor == "postgresql":
    WRITES += ["SELECT nextval('bank_entry_id_seq')"]
if connection.Database.__name__ == "psycopg":
    WRITES += ["copy"]


def entries():
    return [Entry.objects.using(alias).count() for alias in ("default", "runs")]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_another_database_is_refused(write):
    failure = finish(script, "enter beside the runs", write).failure
    assert "a write to DATABASES['default'] was refused" in failure.reason
    assert "SAGAS_DATABASE" in failure.reason
    assert entries() == [0, 0]


def test_so_is_one_from_another_thread():
    assert "from another thread" in finish(script, "enter in a thread").failure.reason


def test_reads_go_on_and_writes_after_the_commit():
    reads = ("read in a transaction", "SELECT count(*) FROM bank_entry WHERE order_id <> 'delete'")
    assert finish(script, "enter beside the runs", "enter on commit", *reads).result("act") == "0"
    assert finish(script, *reads).result("act") == "1"
    assert entries() == [1, 1]
    assert Run.objects.exists()


def is_refused():
    with pytest.raises(sagas.ConfigurationError, match="would not undo the start"):
        script.start({"key": "refused"})


def test_a_start_needs_the_outermost_transaction():
    with transaction.atomic():
        is_refused()
        with transaction.atomic("runs"):
            is_refused()
    with transaction.atomic("runs"), transaction.atomic():
        assert script.start({"key": "outermost"}).created


def test_a_start_is_refused_while_default_does_not_autocommit():
    transaction.set_autocommit(False)
    try:
        is_refused()
        with transaction.atomic("runs"):
            is_refused()
    finally:
        transaction.set_autocommit(True)


def test_the_transactions_of_a_test_case_do_not_count():
    class Both(TestCase):
        databases = ("default", "runs")

    atomics = Both._enter_atomics()
    try:
        assert script.start({"key": "in a test"}).created
        with transaction.atomic():
            is_refused()
    finally:
        Both._rollback_atomics(atomics)


def test_the_test_kit_keeps_the_rule_inside_a_tests_transaction(sandbox):
    with transaction.atomic():
        before = entries()
        assert "was refused" in finish(script, "read in a transaction", "enter").failure.reason
        assert entries() == before
        enter()
