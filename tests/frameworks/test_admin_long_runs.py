from tests.frameworks.test_admin_run_page import APP, SETTINGS


def test_long_runs_and_health_in_the_admin(make_project):
    project = make_project(APP, "sqlite", TEST_SETTINGS=SETTINGS)
    options = ("-o", "addopts=", "--noconftest", "--ds", f"{APP}.with_admin")
    inner = ("--liveserver", "127.0.0.1", "tests/apps/project/long_runs_in_the_admin.py")
    assert "3 passed" in project.python("pytest", *options, *inner)
