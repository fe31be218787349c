import pytest
from flask import Flask

import sagas
from sagas.contrib.flask import Sagas
from sagas.runtime import registry
from tests.apps.factory import Entry, create_app, db


@pytest.fixture
def project(make_project, database):
    return make_project("tests.apps.factory_worker", database, FLASK_APP="tests.apps.factory")


@pytest.fixture
def book(project):
    assert "flask sagas migrate`" in project.python("flask", "sagas", "list", fails=True)
    assert "Migrated" in project.python("flask", "sagas", "migrate")
    app = create_app(project.config)
    with app.app_context():
        db.create_all()
        yield app.extensions["book"]
        db.session.remove()
        db.engine.dispose()
    registry.current().database.close()


@pytest.mark.parametrize("database", ["postgresql", pytest.param("sqlite", marks=pytest.mark.cold)])
def test_start_joins_the_session(project, book):
    project.worker()
    book.start({"order_id": "lost"})
    db.session.rollback()
    run = book.start({"order_id": "kept"})
    with pytest.raises(sagas.Conflict):
        book.start({"order_id": "kept", "cents": 1})
    with pytest.raises(sagas.Refused, match="inside the transaction"):
        run.wait(60)
    db.session.commit()
    assert run.wait(60).result("ship") == "post"  # from the app context
    assert project.sql("SELECT key FROM sagas_runs") == [("kept",)]
    assert run.id in project.python("flask", "sagas", "show", "kept")


def test_atomic_steps_commit_their_models_with_the_run(project, book):
    project.provider.script("debit", "flaky", "lose_reply", "die_after")
    project.provider.script("ship", "undone", "reject")
    project.worker()
    expected = {
        "flaky": ("completed", [-499]),
        "undone": ("failed", [-499, 499]),
        "commits": ("failed", []),
    }
    runs = book.start_many({"order_id": key} for key in expected)
    db.session.commit()
    for (key, (state, entries)), run in zip(expected.items(), runs, strict=True):
        assert run.wait(60).state == state
        assert sorted(each.cents for each in Entry.query.filter_by(order_id=key)) == entries


def test_steps_get_a_fresh_connection_after_a_database_restart(project, book, database, postgres):
    project.worker(concurrency=1)
    for key in ("o-1", "o-2"):
        run = book.start({"order_id": key})
        db.session.commit()
        assert [step.attempts for step in run.wait(60).steps.values()] == [1, 1]
        db.session.remove()
        db.engine.dispose()
        postgres.stop()
        postgres.start()


def test_the_extension_needs_a_celery_app(monkeypatch):
    monkeypatch.setattr(registry, "_engine", None)
    with pytest.raises(sagas.ConfigurationError, match="needs the Celery app"):
        Sagas(Flask(__name__))


def test_the_test_kit_with_an_app_factory(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.apps.factory.call", lambda *_: None)
    app = create_app({"saga_database_url": f"sqlite:///{tmp_path}/app.sqlite3"})
    sandbox.inject("debit", "error_after")
    with app.app_context():
        db.create_all()
        assert sandbox.run(app.extensions["book"], {"order_id": "o-1"}).result("ship") == "post"
        assert [entry.cents for entry in Entry.query] == [-499]
