import pytest

from tests.frameworks.test_django import APP, DRIVERS


@pytest.mark.parametrize("driver", DRIVERS)
def test_many_runs_in_the_admin(make_project, driver):
    database = "sqlite" if driver == "sqlite3" else "postgresql"
    project = make_project(APP, database, TEST_DRIVER=driver)
    options = ("-o", "addopts=", "--noconftest", "--ds", f"{APP}.with_admin")
    options += ("--liveserver", "127.0.0.1", "tests/apps/project/many_in_the_admin.py")
    styled = "INSTALLED_APPS += ['django.contrib.staticfiles']; ALLOWED_HOSTS = ['127.0.0.1']"
    assert "2 passed" in project.python("pytest", *options, TEST_SETTINGS=styled)
