"""Where the mounted dashboard sends someone who is logged out, under pytest-django."""

import pytest
from django.contrib import admin
from django.contrib.auth.views import LoginView
from django.urls import include, path

DASHBOARD = path("sagas/", include("sagas.contrib.django.urls"))
AT_THE_ROOT = path("", include("sagas.contrib.django.urls"))
ADMIN = path("admin/", admin.site.urls)
ACCOUNTS = path("accounts/login/", LoginView.as_view(), name="login")
pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("patterns", "login_url", "expected"),
    [
        ((DASHBOARD, ADMIN), None, "/admin/login/"),
        ((DASHBOARD, ADMIN, AT_THE_ROOT), None, "/admin/login/"),
        ((DASHBOARD, ADMIN), "no-such-name", "/admin/login/"),
        ((DASHBOARD, ADMIN, ACCOUNTS), None, "/accounts/login/"),
        ((DASHBOARD, ADMIN, ACCOUNTS), "login", "/accounts/login/"),
        ((DASHBOARD, ADMIN), "/served-by-a-proxy", "/served-by-a-proxy"),
    ],
)
def test_the_login_leads_back(client, settings, patterns, login_url, expected):
    settings.ROOT_URLCONF = patterns
    settings.LOGIN_URL = login_url or settings.LOGIN_URL
    answer = client.get("/sagas/runs?saga=a")
    assert answer["Location"] == f"{expected}?next=/sagas/runs%3Fsaga%3Da"


def test_without_any_login_the_page_says_so(client, settings):
    settings.ROOT_URLCONF = (DASHBOARD,)
    answer = client.get("/sagas/")
    assert (answer.status_code, b"LOGIN_URL" in answer.content) == (401, True)
