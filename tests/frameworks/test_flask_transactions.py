"""What commits with what under Flask, and on which connections."""

import sqlite3
from contextlib import ExitStack, nullcontext, suppress

import psycopg2
import pytest
from flask_migrate import init, migrate
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError

import sagas
from sagas.runtime import registry
from tests.apps.factory import Archived, Entry, create_app, db
from tests.apps.scripted import finish, through
from tests.support import tenants
from tests.support.waiting import until

PUSHED = "tests.frameworks.pushed"


@pytest.fixture
def project(make_project, database, postgres, tmp_path):
    project = make_project("tests.apps.factory_worker", database)
    project.engine.migrate()
    is_sqlite = database == "sqlite"
    archive = f"sqlite:///{tmp_path}/archive" if is_sqlite else postgres.create_database()
    project.config["archive"] = archive
    return project


@pytest.fixture
def make_app(project):
    with ExitStack() as stack:

        def make(**config):
            app = create_app(project.config | config)
            with app.app_context():
                db.create_all()
                for engine in db.engines.values():
                    stack.callback(engine.dispose)
            stack.callback(lambda: registry.current().database.close())
            return app

        yield make


def keys(project):
    return {key for [key] in project.sql("SELECT key FROM sagas_runs")}


def rows(app):
    with app.app_context():
        return Entry.query.count(), Archived.query.count()


def test_a_start_in_a_handler_starts_the_run(project, make_app):
    app = make_app()
    project.worker(concurrency=1)
    for saga, lines, starts in (
        ("plain", ["start"], True),
        ("plain", ["count", "start", "reject"], True),
        ("plain", ["enter", "start"], True),
        ("plain", ["enter", "flush", "start", "commit"], True),
        ("plain", ["enter", "flush", "start", "reject"], False),  # it followed the handler's writes
        ("atomic", ["flush", "start"], True),
        ("atomic", ["flush", "start", "reject"], False),
    ):
        status = finish(app.extensions[saga], *lines)
        assert status.state == ("failed" if "reject" in lines else "completed")
        assert (f"{status.key} child" in keys(project)) == starts, lines
    finish(app.extensions["plain"], "start_many")
    assert app.extensions["plain"].get("start_many 2").wait(60).state == "completed"
    assert rows(app) == (2, 0)

    atomic = app.extensions["atomic"]
    for lines in (["archive"], ["archive", "flush"], ["enter apart"]):
        assert "was refused, as it would not roll back" in finish(atomic, *lines).failure.reason
    assert finish(atomic, "enter", "count").result("act") == "3"
    assert rows(app) == (3, 0)


@pytest.mark.parametrize("database", ["postgresql"])
def test_with_the_runs_elsewhere_an_atomic_step_only_reads_the_session(project, make_app, postgres):
    own = project.config["saga_database_url"]
    project.config |= {"own_database": own, "saga_database_url": postgres.create_database()}
    app = make_app()
    project.worker(concurrency=1)
    assert "was refused" in finish(app.extensions["atomic"], "enter").failure.reason
    assert finish(app.extensions["atomic"], "count").result("act") == "0"
    finish(app.extensions["plain"], "count", "start")
    assert "count; start child" in keys(project)


@pytest.mark.parametrize("database", ["postgresql"])
def test_tenants_and_careless_defaults(project, make_app):
    app, barrier = make_app(), sagas.Barrier(db.session)
    with app.app_context():
        through(barrier, lambda _: None)
        tenants.prepare(project)
        db.engine.dispose()
        through(barrier, lambda each: each.execute(text(f"SET ROLE acme; {tenants.HOLD}")))
        assert "was refused" in through(barrier, lambda _: Archived.query.delete()).reason
        assert db.session.scalar(text(tenants.WHO)) == tenants.AS_BEFORE
        db.session.execute(text("SET LOCAL search_path = acme"))
        run = (atomic := app.extensions["atomic"]).start({"key": "first"})
        db.session.commit()
    project.worker(concurrency=1)
    assert run.wait(60).state == "completed"
    for lines in tenants.AS_TENANT:
        assert finish(atomic, *lines).state == "completed"
        assert finish(atomic, f"{tenants.WHO} -- {lines}").result("act") == tenants.AS_BEFORE
    assert tenants.holds(project) == len(tenants.AS_TENANT) + 1
    noted = tenants.commits(project)
    assert (noted["sagas_barrier"], set(noted.values())) == ("on", {"on"})


@pytest.mark.parametrize("database", ["sqlite"])
@pytest.mark.parametrize(
    ("then", "status", "exists"),
    [
        ("", None, False),
        ("redirect", None, False),
        ("close", None, False),
        ("savepoint", None, False),
        ("teardown_appcontext rollback", None, False),
        ("refuse", 409, False),
        ("raise", 500, False),
        ("rollback", 200, False),
        ("commit", 200, True),
        ("after_request commit", 200, True),
        ("teardown_request commit", 200, True),
        ("teardown_appcontext commit", 200, True),
    ],
)
def test_a_request_cannot_succeed_with_an_uncommitted_start(
    project, make_app, then, status, exists
):
    app = make_app()
    if " " in then:
        hook, verb = then.split()
        getattr(app, hook)(lambda given: getattr(db.session, verb)() or given)

    @app.post("/")
    def view():
        app.extensions["plain"].start({"key": "k"})
        if then == "savepoint":
            db.session.begin_nested().commit()
            db.session.begin_nested().rollback()
        elif then in ("commit", "rollback", "close"):
            getattr(db.session, then)()
        assert then != "raise"
        return "", {"redirect": 303, "refuse": 409}.get(then, 200)

    if status:
        assert app.test_client().post("/").status_code == status
    else:
        with pytest.raises(sagas.SagaError, match="of plain was never committed"):
            app.test_client().post("/")  # which a WSGI server answers with 500
    assert bool(keys(project)) == exists


@pytest.mark.parametrize("database", ["sqlite"])
def test_nor_can_a_command_or_a_task(make_app):
    app = make_app()

    @app.cli.command()
    def begin():
        app.extensions["plain"].start({"key": "k"})

    assert "never committed" in str(app.test_cli_runner().invoke(args="begin").exception)
    with pytest.raises(sagas.SagaError, match="never committed"), app.app_context():
        app.extensions["plain"].start({"key": "k"}, db.session)
    with pytest.raises(sagas.SagaError, match="never committed"), app.app_context():
        app.extensions["plain"].start({"key": "k"}, db.session.connection())
    with app.app_context():
        app.extensions["plain"].start({"key": "committed"}, connection := db.session.connection())
        connection.commit()
    with app.app_context(), db.session.begin_nested() as savepoint:
        app.test_client().get("/")  # as a test does, in a context that outlives the request
        app.extensions["plain"].start({"key": "k"})
        savepoint.rollback()


@pytest.mark.parametrize("database", ["postgresql"])
def test_nor_under_an_app_context_that_is_never_popped(project, make_app):
    app = make_app()
    project.module = PUSHED
    worker = project.worker(concurrency=1)
    # What a task left open, the commit of the last one would keep.
    for task, then in (
        ("plain", ""),
        ("plain", "raise"),
        ("custom", ""),
        ("custom", "commit"),
        ("outer", "commit"),
    ):
        app.extensions["celery"].send_task(task, (f"{task} {then}", then))
    until(lambda: "outer commit" in keys(project))
    assert worker.output.count("raised unexpected: SagaError('a start or an event of plain") == 2
    assert "never committed" in project.python(PUSHED, "script", "", fails=True)
    project.python(PUSHED, "script commit", "commit")

    @app.post("/<int:status>")
    def view(status):
        app.extensions["plain"].start({"key": "view"})
        return "", status

    with app.app_context():
        with pytest.raises(sagas.SagaError, match="never committed"):
            app.test_client().post("/202")
        assert app.test_client().post("/409").status_code == 409
        db.session.commit()
    assert keys(project) == {"custom commit", "outer commit", "script commit"}


@pytest.mark.parametrize("database", ["postgresql"])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_commit_fails_after_an_error_that_was_caught(project, make_app, driver):
    url = project.config["saga_database_url"].replace("postgresql", f"postgresql+{driver}")
    app = make_app(saga_database_url=url)
    with app.app_context(), db.engine.connect() as connection:
        for number, given in enumerate((db.session, connection)):
            for around in (nullcontext, given.begin_nested):
                assert app.extensions["plain"].start({"key": str(number)}, given).created
                with suppress(DBAPIError), around():
                    given.execute(text("SELECT 1 / 0"))
                if around is nullcontext:
                    with pytest.raises(sagas.SagaError, match="error was caught"):
                        given.commit()
                    given.rollback()
            given.commit()
    assert keys(project) == {"0", "1"}


@pytest.mark.parametrize("database", ["postgresql"])
def test_and_so_does_a_handler(project, make_app):
    app = make_app()
    project.module = PUSHED
    project.worker(concurrency=1)
    for failure in ("fail in sql", "fail in a flush"):
        run = app.extensions["plain"].start({"key": failure, "lines": ["enter", "start", failure]})
        until(lambda run=run: run.status().state == "manual_intervention")
    assert len(keys(project)) == 2


@pytest.mark.parametrize("database", ["postgresql"])
def test_under_autocommit_a_start_keeps_the_sessions_rows(project, make_app):
    project.config["flask"] = {"SQLALCHEMY_ENGINE_OPTIONS": {"isolation_level": "AUTOCOMMIT"}}
    app = make_app()
    with app.app_context():
        db.session.add(Entry())
        app.extensions["plain"].start({"key": "k"})
        assert project.sql("SELECT count(*) FROM entry") == [(1,)]
    project.worker(concurrency=1)
    assert finish(app.extensions["plain"], "enter", "start", "archive").state == "completed"
    assert rows(app) == (2, 1)


@pytest.mark.parametrize("database", ["postgresql"])
@pytest.mark.parametrize("way", ["connect_args", "creator", "do_connect"])
def test_our_connections_are_made_as_the_apps_are(project, make_app, way):
    url, named = project.config["saga_database_url"], {"application_name": "shop"}
    options = {
        "connect_args": {"connect_args": named | {"cursor_factory": psycopg2.extensions.cursor}},
        "creator": {"creator": lambda: psycopg2.connect(url, **named)},
    }
    app = make_app(
        saga_database_url=url.replace("postgresql", "postgresql+psycopg2"),
        flask={"SQLALCHEMY_ENGINE_OPTIONS": options.get(way, {})},
    )
    if way == "do_connect":
        with app.app_context():
            event.listen(db.engine, "do_connect", lambda *given: given[-1].update(named))
    database = registry.current().database
    for execute in (database.execute, database.search):
        assert execute(text("SHOW application_name"), {}) == [("shop",)]
    assert app.extensions["plain"].start({"key": "k"}).status().state == "started"


@pytest.mark.parametrize("database", ["sqlite"])
def test_sqlite_is_synced_to_the_disk(project, make_app):
    def careless():
        connection = sqlite3.connect(project.engine.database.url.database, check_same_thread=False)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    app = make_app(flask={"SQLALCHEMY_ENGINE_OPTIONS": {"creator": careless}})
    engine, level = registry.current(), text("PRAGMA synchronous")
    assert engine.database.execute(level, {}) == engine.database.search(level, {}) == [(2,)]
    with app.app_context(), engine.framework.atomic(engine, 60) as atomic:
        assert atomic.execute(level, {}) == [(2,)]


def test_an_embedded_broker_is_refused_beside_the_apps_database_on_another_host(tmp_path):
    options = {"SQLALCHEMY_ENGINE_OPTIONS": {"connect_args": {"host": "far.invalid"}}}
    config = {"saga_database_url": "postgresql:///shop", "flask": options}
    create_app(config | {"embedded": tmp_path})
    with pytest.raises(sagas.ConfigurationError, match="broker_url is not set"):
        registry.current().settings  # noqa: B018


@pytest.mark.filterwarnings("ignore:'get_engine' is deprecated")  # in Flask-Migrate's template
@pytest.mark.parametrize("database", ["sqlite"])
def test_autogenerate_leaves_our_tables_alone(project, make_app, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.config.fileConfig", lambda *_: None)
    app, folder = make_app(), tmp_path / "migrations"
    for name in ("dropped", "by_name", "by_object"):
        project.sql(f"CREATE TABLE {name} (id integer)")
    app.extensions["migrate"].configure_args |= {
        "include_name": lambda name, *_: name != "by_name",
        "include_object": lambda _, name, *__: name != "by_object",
    }
    with app.app_context():
        through(sagas.Barrier(db.session), lambda _: None)
        init(str(folder))
        migrate(str(folder))
    [revision] = (path.read_text() for path in folder.glob("versions/*.py"))
    assert (revision.count("drop_"), revision.count("drop_table('dropped')")) == (1, 1)
