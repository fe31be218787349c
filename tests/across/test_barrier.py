import json
import signal

import pytest
from sqlalchemy import create_engine, make_url, text

from sagas import Done
from tests.support.cluster import events, reaches
from tests.support.waiting import until


class Books:
    """A service with a database of its own."""

    def __init__(self, cluster, url, kind):
        self.cluster, self.engine = cluster, create_engine(url)
        with self.engine.begin() as connection:
            connection.execute(text("CREATE TABLE entries (order_id text, cents integer)"))
        parts = make_url(url)
        django = {
            "NAME": parts.database,
            "USER": parts.username,
            "HOST": parts.host,
            "PORT": parts.port,
        }
        vendor = "postgresql" if parts.host else "sqlite3"
        django = json.dumps(django | {"ENGINE": f"django.db.backends.{vendor}"})
        self._env = {"TEST_BARRIER": kind, "TEST_BOOKS": url, "TEST_BOOKS_DJANGO": django}

    def serve(self):
        return self.cluster.service("payments", concurrency=4, **self._env)

    def entries(self, order):
        with self.engine.connect() as connection:
            query = text("SELECT cents FROM entries WHERE order_id = :order ORDER BY cents")
            return connection.execute(query, {"order": order}).scalars().all()


@pytest.fixture(params=["sqlalchemy", "django"])
def books(request, cluster, database, postgres):
    url = postgres.create_database().replace("postgresql", "postgresql+psycopg")
    url = url if database == "postgresql" else f"sqlite:///{cluster.folder}/books.sqlite3"
    cluster.worker(concurrency=1)
    books = Books(cluster, url, request.param)
    yield books
    books.engine.dispose()


def test_writes_commit_with_the_answer_and_a_repeat_gets_the_stored_one(books, cluster, provider):
    service = books.serve()
    provider.script("debit", "error", "drop", "busy")
    provider.script("debit", "rejected", "reject")
    provider.script("ship", "undone", "reject")
    provider.script("credit", "undone", "reject")
    runs = {order: cluster.start("guarded", order) for order in ("error", "rejected", "undone")}
    assert runs["error"].wait(60).state == "completed"
    assert events(runs["error"], "debit").count("try_again") == 2
    assert runs["rejected"].wait(60).state == "failed"
    assert runs["undone"].wait(60).state == "manual_intervention"
    assert [books.entries(order) for order in runs] == [[-499], [], [-499]]
    runs["undone"].retry()  # after which a stored rejection no longer stands
    assert (reaches(runs["undone"], "failed").state, books.entries("undone")) == (
        "failed",
        [-499, 499],
    )

    provider.script("debit", "refused", "reject")
    for order, state, entries in (("lost", "completed", [-499]), ("refused", "failed", [])):
        run = cluster.start_tampered("guarded_hasty", order, "report debit", "die")
        until(lambda: not service.alive)  # noqa: B023
        service = books.serve()
        assert (run.wait(60).state, books.entries(order)) == (state, entries)
        assert run.status().steps["debit"].attempts == 2
        assert len(provider.requests(order, "debit")) == 1


def test_a_compensation_that_overtakes_its_action_blocks_it_for_good(books, cluster, provider):
    frozen = books.serve()
    assert cluster.start("guarded", "first").wait(60).state == "completed"
    provider.script("ship", "o-1", "reject")
    run = cluster.start_tampered("guarded_hasty", "o-1", "entry debit", "freeze")
    until(lambda: run.status().steps["debit"].state == "unknown")
    run.resolve("debit", Done(499), reason="a mistake")
    books.serve()
    assert run.wait(60).state == "failed"
    frozen.send(signal.SIGCONT)
    until(lambda: "late_rejected" in events(run, "debit"))
    assert (run.status().state, books.entries("o-1")) == ("failed", [])
    assert provider.requests("o-1", "debit") == provider.requests("o-1", "credit") == []
