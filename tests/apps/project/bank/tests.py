"""The project's own tests, as `manage.py test` and pytest-django run them."""

from django.db import connection
from django.test import TestCase, TransactionTestCase

import sagas
from tests.apps.project.bank.sagas import audit, book


class StartsOnAnEmptyTestDatabase:
    def test_once(self):
        run = book.start({"order_id": "o-1"})
        assert run.created
        assert sagas.get(run.id).cancel().state == "failed"
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM sagas_runs")
            assert cursor.fetchone() == (1,)

    test_again = test_once


class RolledBack(StartsOnAnEmptyTestDatabase, TestCase):
    pass


class Flushed(StartsOnAnEmptyTestDatabase, TransactionTestCase):
    def test_a_lock_is_granted_and_no_connection_keeps_the_database_from_being_dropped(self):
        assert audit.start({"order_id": "o-1"}).status().history[-1].event == "locked"
