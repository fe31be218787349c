"""What views do, on the project's real database and beside a worker. Run by pytest."""

import asyncio
import os
from contextlib import nullcontext, suppress

import django
import pytest
from django.db import DatabaseError, connection, transaction
from django.test.utils import CaptureQueriesContext

import sagas

django.setup()

from tests.apps.project.bank.models import Entry  # noqa: E402
from tests.apps.project.bank.sagas import book  # noqa: E402


def exists(order_id):
    try:
        return bool(book.get(order_id))
    except sagas.NotFound:
        return False


def test_the_driver_is_the_one_under_test():
    assert os.environ["TEST_DRIVER"] == connection.Database.__name__.partition(".")[0]


def test_a_run_follows_the_transaction_and_its_savepoints():
    with transaction.atomic():
        book.start({"order_id": "lost"})
        transaction.set_rollback(True)
    with transaction.atomic():
        kept = book.start({"order_id": "kept"})
        with transaction.atomic():
            book.start({"order_id": "savepoint"})
            transaction.set_rollback(True)
        with pytest.raises(sagas.Refused, match="inside the transaction"):
            kept.wait(60)
        assert kept.status().state == "started"
    assert kept.wait(60).state == "completed"
    assert not exists("lost")
    assert not exists("savepoint")


def test_a_duplicate_or_a_conflict_leaves_the_transaction_usable():
    key = "100% '); -- %(x)s \\ é"
    first = book.start({"order_id": key})
    with transaction.atomic():
        assert book.start({"order_id": key}) == first
        with pytest.raises(sagas.Conflict):
            book.start({"order_id": key, "cents": 1})
        with pytest.raises(sagas.Conflict):
            book.start_many([{"order_id": "with-it"}, {"order_id": key, "cents": 1}])
        Entry.objects.create(order_id="after", cents=1)
    assert Entry.objects.filter(order_id="after").exists()
    assert not exists("with-it")
    assert first.wait(60).key == key


def test_a_start_without_autocommit_waits_for_the_commit():
    transaction.set_autocommit(False)
    try:
        book.start({"order_id": "manual-lost"})
        transaction.rollback()
        run = book.start({"order_id": "manual"})
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    assert run.wait(60).state == "completed"
    assert not exists("manual-lost")


def fail_in_the_orm():
    with suppress(DatabaseError):
        Entry.objects.create(order_id="null", cents=None)


def fail_in_sql():
    with suppress(DatabaseError), connection.cursor() as cursor:
        cursor.execute("SELECT 1 / 0")


# On SQLite a transaction goes on after an error in SQL, so that loses nothing.
FAILURES = [fail_in_the_orm] if connection.vendor == "sqlite" else [fail_in_the_orm, fail_in_sql]


@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
@pytest.mark.parametrize("fail", FAILURES)
def test_a_start_is_not_lost_in_silence_to_an_error_that_was_caught(fail, around):
    loud = pytest.raises((sagas.SagaError, DatabaseError), match=r"was caught|is aborted")
    with around(), loud, transaction.atomic():
        book.start({"order_id": "caught"})
        fail()
    assert not exists("caught")
    with transaction.atomic():
        run = book.start({"order_id": f"{fail.__name__} {around.__name__}"})
        with transaction.atomic():
            fail_in_the_orm()
    assert run.wait(60).state == "completed"


def test_nor_without_autocommit():
    transaction.set_autocommit(False)
    with transaction.atomic():
        book.start({"order_id": "caught"})
    transaction.rollback()
    book.start({"order_id": "caught"})
    fail_in_sql()
    with pytest.raises(sagas.SagaError, match="was caught"):
        transaction.commit()
    transaction.set_autocommit(True)


def test_a_cancel_is_rolled_back_with_its_transaction():
    with transaction.atomic():
        run = book.start({"order_id": "cancelled"})
        with transaction.atomic():
            assert run.cancel().state == "failed"
            transaction.set_rollback(True)
    assert run.wait(60).state == "completed"


def test_an_async_view_starts_and_waits_while_the_loop_turns():
    async def view():
        run = await book.start_async({"order_id": "async"})
        waiting, turns = asyncio.ensure_future(run.wait_async(60)), 0
        while not waiting.done():
            await asyncio.sleep(0)
            turns += 1
        return waiting.result().results, turns, (await run.status_async()).history[-1].event

    results, turns, last = asyncio.run(view())
    assert (results["count"], last) == (1, "completed")
    assert turns > 2


def test_a_start_is_one_statement_on_postgresql():
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        book.start({"order_id": "counted"})
    assert len(queries) == 1 if connection.vendor == "postgresql" else len(queries) < 8


if connection.vendor == "sqlite":  # see FAILURES
    del test_nor_without_autocommit
