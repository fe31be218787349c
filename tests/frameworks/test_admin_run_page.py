APP = "tests.apps.project"
SETTINGS = "INSTALLED_APPS += ['django.contrib.staticfiles']; TIME_ZONE = 'Asia/Tokyo'"


def test_the_admins_page_of_a_run_in_a_browser(make_project):
    project = make_project(APP, "sqlite", TEST_SETTINGS=SETTINGS)
    options = ("-o", "addopts=", "--noconftest", "--ds", f"{APP}.with_admin")
    inner = ("--liveserver", "127.0.0.1", "tests/apps/project/on_the_admins_run_page.py")
    assert "5 passed" in project.python("pytest", *options, *inner)
