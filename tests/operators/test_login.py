"""A login costs the operator neither their filters nor a form. SAGAS_SCREENSHOTS takes pictures."""

import os
import re
from urllib.parse import urlencode

import pytest
from flask import Flask
from playwright.sync_api import expect

from sagas.contrib import flask
from tests.operators.conftest import HOSTILE, Dashboard
from tests.operators.hosts import STANDALONE, Host, cancel
from tests.support.forms import form_in

FORM = {"Content_Type": "application/x-www-form-urlencoded"}
REASON = f"заказ отозван & {HOSTILE} " + "long " * 150 + "end"


def fits(page, name):
    for width in (375, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("SAGAS_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)


@pytest.mark.parametrize("kind", ["waitress", "django-wsgi", "flask"])
def test_filters_and_a_pending_repair_outlast_a_login(cluster, browser, kind):
    host, context = Host(cluster, kind), browser.new_context()
    run, page = cluster.run(host.start("é 1")), context.new_page()
    listing = f"{host.url}runs?{urlencode({'state': 'started', 'search': 'é 1'})}"
    page.goto(listing)
    if kind in STANDALONE:
        host.log_in(page, "a wrong token")
        expect(page.get_by_role("alert")).to_have_text("That is not the token.")
    host.log_in(page)
    expect(page).to_have_url(listing)
    page.get_by_role("link", name="é 1").click()
    fits(page, f"{kind}-logged-in")

    cancel(page, REASON, before_confirming=context.clear_cookies)
    expect(page.get_by_text("has not taken effect")).to_be_visible()
    fits(page, f"{kind}-lapsed")
    if kind in STANDALONE:
        host.log_in(page, "a wrong token")
        host.log_in(page)
    else:
        page.get_by_role("button", name="Confirm").click()  # too early, which loses nothing
        with context.expect_page() as opened:
            page.get_by_role("link", name="Log in in a new tab").click()
        host.log_in(opened.value)
        expect(opened.value.get_by_role("heading")).to_have_text("You are logged in")
    expect(page.get_by_text(REASON)).to_be_visible()
    fits(page, f"{kind}-pending")
    assert run.status().state == "started"
    page.get_by_role("button", name="Confirm").click()
    expect(page.locator("h1 .badge")).to_have_text("failed")
    assert [each.detail for each in run.status().history if each.by] == [REASON]

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("heading")).to_have_text(re.compile("Log in|You are logged out"))
    fits(page, f"{kind}-logged-out")
    assert context.request.get(f"{host.url}api/runs").status == 401


def test_what_a_login_keeps_and_what_it_does_not(make_cluster):
    cluster = make_cluster("sqlite", "folder", saga_dashboard_token="repair-token")
    cluster.configure(saga_dashboard_read_token="reading-token")
    run, site = cluster.start("plain"), Dashboard(cluster)
    path, repair = f"/runs/{run.id}", [("verb", "cancel"), ("reason", "a"), ("reason", "b")]

    def post(where, fields, **headers):
        return site(where, urlencode(fields), None, **FORM, **headers)

    def log_in(fields, token="repair-token", **headers):
        return post("/login", fields | {"token": token}, **headers)

    assert form_in(site("/?token=mistyped", token=None).text) == {"next": "/"}
    for elsewhere in ("//elsewhere", "/\\elsewhere", "/\t/elsewhere", "http://elsewhere", ""):
        assert log_in({"next": elsewhere}).headers["Location"] == "/"

    held = form_in(post(f"{path}?a=1", repair).text)
    assert held == {"next": f"{path}?a=1", "pending": urlencode(repair)}
    refused = log_in(held, "reading-token")
    assert (refused.status, form_in(refused.text)) == (403, held)
    assert log_in(held).text.count('name="reason"') == 2
    typed = log_in(held | {"pending": "verb=signal&token=tok_4242"}).text
    assert "tok_4242" not in typed.partition("<details>")[0]
    assert form_in(typed, verb="signal")["token"] == "tok_4242"
    for foreign in ({"Sec_Fetch_Site": "cross-site"}, {"Origin": "http://127.0.0.1:1"}):
        assert form_in(post(path, repair, **foreign).text) == {"next": "/"}
        assert log_in(held, **foreign).status == 303

    # A form from before the last login has an old CSRF token.
    session = log_in({}).headers["Set-Cookie"].partition(";")[0]
    cookies = {"Cookie": f"{session}; sagas_csrf=new"}
    stale = post(path, [*repair, ("csrf", "old")], **cookies)
    assert (stale.status, form_in(stale.text, verb="cancel")["csrf"]) == (403, "new")
    assert run.status().state == "started"

    assert site("/logout", token=None, **cookies).status == 405
    assert post("/logout", {"csrf": "old"}, **cookies).status == 403
    assert post("/logout", {"csrf": "new"}, Sec_Fetch_Site="same-site", **cookies).status == 403
    reader = log_in({}, "reading-token").headers["Set-Cookie"].partition(";")[0]
    left = post("/logout", {"csrf": "new"}, Cookie=f"{reader}; sagas_csrf=new")
    assert re.match("sagas_session=;.* Max-Age=0", left.headers["Set-Cookie"])
    assert post("/logout", {}).headers["Location"] == "/login"  # the session had already ended


def test_flask_without_a_login_url_says_how_to_go_on(make_cluster):
    make_cluster("sqlite", "folder")
    app, user = Flask(__name__), []
    app.register_blueprint(flask.dashboard(lambda: next(iter(user), None)), url_prefix="/ops")
    answer = app.test_client().get("/ops/runs?state=failed")
    assert answer.status_code == 401
    for text in ('href="/"', 'href="/ops/runs?state=failed"', "login_url"):
        assert text in answer.text
    user.append(flask.Access("ann"))
    assert "Log out" not in app.test_client().get("/ops/").text


def test_django_finds_a_login_that_exists(make_cluster):
    project = make_cluster("sqlite", "folder", migrate=False)
    project.configure(saga_database_url=f"sqlite:///{project.folder}/project.sqlite3")
    options = ("-o", "addopts=", "--noconftest", "--ds", "tests.apps.project.with_admin")
    embedded = "CELERY_BROKER_URL = 'memory://'"
    tests = "tests/apps/project/logged_out.py"
    assert " passed" in project.python("pytest", *options, tests, TEST_SETTINGS=embedded)
