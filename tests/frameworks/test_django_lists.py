import pytest

from tests.frameworks.test_django import APP, DRIVERS


@pytest.mark.parametrize(
    ("tests", "driver"), [*(("many", each) for each in DRIVERS), ("outage", "psycopg")]
)
def test_many_runs_in_the_admin(make_project, tests, driver):
    database = "sqlite" if driver == "sqlite3" else "postgresql"
    project = make_project(APP, database, TEST_DRIVER=driver)
    options = ("-o", "addopts=", "--noconftest", "--ds", f"{APP}.with_admin")
    options += ("--liveserver", "127.0.0.1", f"tests/apps/project/{tests}_in_the_admin.py")
    styled = "INSTALLED_APPS += ['django.contrib.staticfiles']; ALLOWED_HOSTS = ['127.0.0.1']"
    assert "1 passed" in project.python("pytest", *options, TEST_SETTINGS=styled)
