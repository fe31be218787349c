from concurrent.futures import ThreadPoolExecutor

import django
import pytest

from tests.support import tenants
from tests.support.cluster import ROOT
from tests.support.processes import free_port
from tests.support.waiting import until

APP = "tests.apps.project"
DRIVERS = ["psycopg", "psycopg2", "sqlite3"]
EMBEDDED = "EMBEDDED = os.environ['TEST_EMBEDDED']"
FAR = {"ENGINE": "django.db.backends.postgresql", "NAME": "shop", "HOST": "far.invalid"}
LIST_RUNS = """
from werkzeug.test import Client
from sagas.contrib.wsgi import dashboard
from tests.apps.project.celery import app
headers = {"Authorization": "Bearer a-long-token"}
print(Client(dashboard(app)).get("/api/runs", headers=headers).text)
"""
# Older versions have no way to satisfy the check of SQLite.
ALL_IS_WELL = "no issues" if django.VERSION >= (5, 1) else "identified 1 issue"


@pytest.fixture
def driver():
    return "psycopg"


@pytest.fixture
def project(make_project, driver):
    database = "sqlite" if driver == "sqlite3" else "postgresql"
    return make_project(APP, database, DJANGO_SETTINGS_MODULE=f"{APP}.settings", TEST_DRIVER=driver)


def manage(project, *arguments, fails=False, **env):
    return project.python("django", *arguments, fails=fails, **env)


def migrate(project):
    return manage(project, "migrate", "--run-syncdb")


def start(project, order_id, saga="book"):
    manage(project, "sagas", "start", saga, f'{{"order_id": "{order_id}"}}')
    [(run_id,)] = project.sql(f"SELECT id FROM sagas_runs WHERE key = '{order_id}'")
    return project.run(run_id)


@pytest.mark.parametrize("driver", DRIVERS)
def test_views_and_atomic_steps(project):
    migrate(project)
    provider = project.provider
    provider.script("debit", "flaky", "lose_reply", "die_after")
    provider.script("debit", "rejected", "reject")
    provider.script("ship", "undone", "reject")
    provider.script("credit", "undone", "lose_reply")
    worker = project.worker()
    expected = {
        "flaky": ("completed", [-499]),
        "rejected": ("failed", []),
        "undone": ("failed", [-499, 499]),
    }
    with ThreadPoolExecutor() as pool:
        runs = dict(zip(expected, pool.map(lambda key: start(project, key), expected), strict=True))
    assert " passed" in project.python("pytest", "tests/apps/project/views.py")

    def entries(order):
        query = f"SELECT cents FROM bank_entry WHERE order_id = '{order}' ORDER BY cents"
        return [cents for (cents,) in project.sql(query)]

    assert {key: (run.wait(60).state, entries(key)) for key, run in runs.items()} == expected
    assert "no such run" not in worker.output  # nothing was published before its commit
    manage(project, "sagas", "erase", "undone")
    assert runs["undone"].status().pruned
    assert project.sql("SELECT operations FROM sagas_runs WHERE key = 'undone'") == [("",)]


@pytest.mark.parametrize("driver", ["psycopg", "sqlite3"])
@pytest.mark.parametrize("first", ["django", "sagas"])
def test_either_migration_may_run_first(project, first):
    if first == "sagas":
        assert "Migrated" in project.cli("migrate").stdout
    else:
        refusal = manage(project, "sagas", "list", fails=True)
        assert "run `manage.py sagas migrate`" in refusal
    assert "Applying sagas.0001_runs... OK" in migrate(project)
    assert "Already up to date" in manage(project, "sagas", "migrate")
    assert start(project, "o-1").status().state == "started"


def test_each_alembic_revision_has_a_django_migration():
    alembic = ROOT.glob("sagas/store/migrations/versions/v*.py")
    django = ROOT.glob("sagas/contrib/django/migrations/0*.py")
    assert {path.name[1:] for path in alembic} == {path.name for path in django}


@pytest.mark.parametrize("driver", ["psycopg", "sqlite3"])
def test_the_projects_tests_leave_the_real_database_alone(project):
    migrate(project)
    start(project, "o-1")
    # Even where the setting names the real database.
    named = f"CELERY_SAGA_DATABASE_URL = {project.config['saga_database_url']!r}"
    assert "Ran 5 tests" in manage(project, "test", f"{APP}.bank", TEST_SETTINGS=named)
    inner = ("pytest", "-o", "addopts=", "tests/apps/project/bank/tests.py")
    assert "5 passed" in project.python(*inner, "--nomigrations")
    assert project.sql("SELECT state FROM sagas_runs") == [("started",)]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_steps_get_a_fresh_connection_after_a_database_restart(project, postgres, pool):
    migrate(project)
    gate = project.provider.gate("ship", "o-2")
    project.worker(pool=pool, concurrency=1)
    assert start(project, "o-1").wait(60).state == "completed"
    run = start(project, "o-2")
    gate.reached()
    postgres.stop()
    postgres.start()
    gate.open()
    for status in (run.wait(60), start(project, "o-3").wait(60)):
        assert [(step.state, step.attempts) for step in status.steps.values()] == [("done", 1)] * 3


def test_a_slow_query_holds_up_no_async_handler_that_makes_none(project):
    project.configure(saga_async_concurrency=10)
    migrate(project)
    gate = project.provider.gate("query", "blocking")
    project.worker(concurrency=1)
    slow = start(project, "blocking", "slow")
    gate.reached()
    assert start(project, "o-1", "slow").wait(60).state == "completed"
    gate.open()
    assert slow.wait(60).state == "completed"


def test_django_celery_beat_runs_the_coordinator(project):
    migrate(project)
    worker = project.worker()
    project.celery("beat", "-S", "django_celery_beat.schedulers:DatabaseScheduler")
    until(lambda: worker.output.count("Task sagas.coordinate") >= 4)
    query = "SELECT task FROM django_celery_beat_periodictask WHERE name LIKE 'sagas%'"
    assert project.sql(query) == [("sagas.coordinate",)]


def test_manage_py_has_the_same_commands(project):
    migrate(project)
    run = start(project, "o-1")
    assert run.id in manage(project, "sagas", "list", "--state", "started")
    assert "is now failed" in manage(project, "sagas", "cancel", "o-1", "--reason", "asked")
    assert "already failed" in manage(project, "sagas", "cancel", "o-1", fails=True)
    assert "resolve" in manage(project, "sagas", "--help")


@pytest.mark.parametrize("driver", ["sqlite3"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", ALL_IS_WELL),
        ("SAGAS_DATABASE = 'default'", ALL_IS_WELL),
        ("CELERY_SAGA_LEESE = 3", "(sagas.E002) unknown setting CELERY_SAGA_LEESE"),
        ("SAGAS_DATABASE = 'other'", "(sagas.E002) SAGAS_DATABASE is 'other'"),
        ("DATABASES['default']['NAME'] = ':memory:'", "(sagas.E002) DATABASES['default'] cannot"),
        ("del CELERY_SAGA_SECRET_KEYS", "(sagas.E003) The saga book holds a secret"),
        (f"{EMBEDDED}; CELERY_BROKER_URL = 'sqs://'", "(sagas.E002) saga_database_url is not set"),
        (
            f"{EMBEDDED}; del CELERY_BROKER_URL; DATABASES['default'] = {FAR}",
            "(sagas.E002) broker_url is not set",
        ),
        ("DATABASES['default']['OPTIONS'] = {}", "(sagas.W001)"),
        ("CELERY_TASK_ALWAYS_EAGER = True", "(sagas.W002)"),
    ],
)
def test_system_checks_name_bad_settings(project, settings, message):
    assert message in manage(project, "check", fails=".E" in message, TEST_SETTINGS=settings)


def test_a_saga_database_that_is_not_the_projects_is_refused(project, postgres):
    migrate(project)
    other = {"TEST_SETTINGS": f"CELERY_SAGA_DATABASE_URL = {postgres.create_database()!r}"}
    project.python("sagas", "-A", APP, "migrate", **other)
    refusal = manage(project, "sagas", "start", "book", '{"order_id": "o"}', fails=True, **other)
    assert "not to the saga database" in refusal


@pytest.mark.parametrize("driver", ["psycopg", "sqlite3"])
def test_the_test_kit_under_pytest_django(project):
    tests = "tests/apps/project/in_the_sandbox.py"
    assert "3 passed" in project.python("pytest", "-o", "addopts=", "--no-migrations", tests)


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_admin_and_the_dashboard(project):
    options = (
        "-o",
        "addopts=",
        "--noconftest",
        "--ds",
        f"{APP}.with_admin",
        "tests/apps/project/in_the_admin.py",
    )
    assert "7 passed" in project.python("pytest", *options)


@pytest.mark.parametrize("driver", DRIVERS)
def test_runs_kept_in_another_database_than_the_default(project, driver, postgres):
    other = f"{project.folder}/other" if driver == "sqlite3" else postgres.create_database()[-17:]
    project.environment["TEST_OTHER_DATABASE"] = other
    migrate(project)
    refusal = project.python("celery", "-A", APP, "worker", fails=True)
    assert "run `manage.py migrate --database runs`" in refusal
    manage(project, "migrate", "--run-syncdb", "--database", "runs")
    project.worker(concurrency=1)
    assert " passed" in project.python("pytest", "tests/apps/project/two_databases.py")


# Only a cold process has never imported psycopg.
@pytest.mark.parametrize("driver", ["psycopg", pytest.param("psycopg2", marks=pytest.mark.cold)])
def test_tenants_and_careless_defaults(project):
    options = {"application_name": "shop", "connect_timeout": None}
    project.environment["TEST_SETTINGS"] = f"DATABASES['default']['OPTIONS'] = {options}"
    migrate(project)
    tenants.prepare(project)
    project.worker(concurrency=1)
    assert " passed" in project.python("pytest", "tests/apps/project/tenants.py")
    assert tenants.holds(project) == len(tenants.AS_TENANT) + 1
    assert set(tenants.commits(project).values()) == {"on"}


@pytest.mark.parametrize("driver", ["sqlite3"])
def test_a_dump_of_the_whole_project_loads(project):
    migrate(project)
    run = start(project, "o-1")
    assert " passed" in project.python("pytest", "tests/apps/project/fixtures.py")
    assert run.status().state == "started"


def test_a_database_that_is_down_is_named(project):
    token = "CELERY_SAGA_DASHBOARD_TOKEN = 'a-long-token'"
    down = {"TEST_SETTINGS": f"DATABASES['default']['PORT'] = {free_port()}; {token}"}
    start = ("start", "book", '{"order_id": "o-1"}')
    for program in (("django", "sagas"), ("sagas", "-A", APP)):
        said = project.python(*program, *start, fails=True, **down)
        assert "cannot use the database" in said
        assert "Traceback" not in said
    assert "the saga database cannot be reached" in manage(
        project, "shell", "-c", LIST_RUNS, **down
    )
