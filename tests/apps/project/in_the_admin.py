"""The admin and the mounted dashboard, under pytest-django."""

from urllib.parse import quote

import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.test import Client
from django.urls import include, path

from sagas import NotDone, Saga
from tests.apps.orders import Order
from tests.apps.project.bank.sagas import book
from tests.support.forms import form_in

urlpatterns = [
    path("admin/", admin.site.urls),
    path("sagas/", include("sagas.contrib.django.urls")),
]
pytestmark = pytest.mark.django_db
LIST = "/admin/sagas/run/"
if not hasattr(HttpResponse, "text"):  # new in Django 5.2
    HttpResponse.text = property(lambda response: response.content.decode())


def staff(name, *permissions, **options):
    user = User.objects.create(username=name, is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client(**options)
    client.force_login(user)
    return client


def repairs(run):
    return [(each.by, each.detail) for each in run.status().history if each.by]


def test_the_admin_is_read_only_but_for_repairs_under_their_permission():
    one, other = (book.start({"order_id": key}) for key in ("<b>one", "other"))
    nobody, reader, fixer = staff("cy"), staff("bo", "view_run"), staff("ann", "repair_run")
    page, cancel = f"{LIST}{one.id}/change/", {"verb": "cancel", "reason": "typo"}
    assert nobody.get(LIST).status_code == nobody.get(page).status_code == 403
    listed = reader.get(LIST, {"q": "<b>", "state__exact": "started"}).text
    assert ("&lt;b&gt;one" in listed, other.id in listed, "Cancel selected" in listed) == (
        True,
        False,
        False,
    )
    shown = reader.get(page).text
    assert ("Timeline" in shown, "Cancel run" in shown, "Private Lane" in shown) == (
        True,
        False,
        False,
    )
    assert reader.post(page, cancel).status_code == 403
    assert (
        fixer.get(f"{LIST}add/").status_code
        == fixer.get(f"{LIST}{one.id}/delete/").status_code
        == 403
    )

    assert "The run is now failed" in fixer.post(page, cancel, follow=True).text
    assert "Nothing was changed" in fixer.post(page, cancel, follow=True).text
    chosen = {"action": "cancel", "_selected_action": [one.id, other.id]}
    assert "Cancel 1 run?" in fixer.post(LIST, chosen | {"index": 0}).text
    assert other.status().state == "started"
    assert "1 of 2 runs" in fixer.post(LIST, chosen | {"reason": "both"}, follow=True).text
    assert (repairs(one), repairs(other)) == ([("ann", "typo")], [("ann", "both")])
    call_command("makemigrations", "sagas", "--check")


def select_all(client, address, action, *ticked):
    chosen = {"action": action, "select_across": 1, "index": 0, "_selected_action": ticked}
    return client.post(address, chosen).text


@pytest.mark.parametrize("body_limit", [2_621_440, 800], ids=["in_the_form", "in_the_session"])
def test_select_all_takes_what_the_confirmation_page_counted(settings, body_limit):
    # Its id and its start are earlier than theirs, as of a run that commits or matches only later.
    unseen, fixer = book.start({"order_id": "unseen"}), staff("ann", "repair_run")
    counted = book.start_many({"order_id": f"o-{n}"} for n in range(60))
    settings.DATA_UPLOAD_MAX_NUMBER_FIELDS, settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 10, body_limit
    address = f"{LIST}?q=o-"
    page = select_all(fixer, address, "cancel", counted[0].id)
    assert "Cancel 60 runs?" in page
    form = form_in(page, action="cancel")
    later = book.start({"order_id": "o-later"})
    with connection.cursor() as cursor:
        cursor.execute("UPDATE sagas_runs SET key = 'o-unseen' WHERE key = 'unseen'")

    again = fixer.post(address, form | {"reason": " "}).text
    assert "Cancel 60 runs?" in again
    damaged = form | {"reason": "x", "counted": form["counted"][1:]}
    assert "select the runs again" in fixer.post(address, damaged, follow=True).text
    uncounted = {"action": "cancel", "select_across": 1, "_selected_action": "x", "reason": "x"}
    assert "Cancel 62 runs?" in staff("bo", "repair_run").post(address, uncounted).text

    form = form_in(again, action="cancel") | {"reason": "recall"}
    assert "60 of 60 runs" in fixer.post(address, form, follow=True).text
    assert {run.status().state for run in counted} == {"failed"}
    assert (later.status().state, unseen.status().state) == ("started", "started")


def test_there_is_nothing_to_confirm_when_every_run_would_refuse():
    first, fixer = book.start({"order_id": "o-1"}), staff("ann", "repair_run")
    page = select_all(fixer, LIST, "retry", first.id)
    assert "No run would be retried" in page
    assert 'name="counted"' not in page


def test_a_form_for_one_attempt_is_refused_after_the_next(sandbox):
    saga, fixer = Saga("flaky", input=Order, key="order_id"), staff("ann", "repair_run")

    @saga.step
    def charge() -> None:
        raise TimeoutError

    def parks():
        run.wait()
        sandbox.advance(3600)

    run = saga.start({"order_id": "o-1"})
    parks()
    page = f"{LIST}{run.id}/change/"
    form = form_in(fixer.get(page).text, outcome="not-done") | {"reason": "none there"}
    run.resolve("charge", NotDone())
    parks()
    refused = fixer.post(page, form, follow=True).text
    assert ("is 2, not 1" in refused, "as not done (attempt 2)" in refused) == (True, True)
    assert run.wait().steps["charge"].attempts == 2
    fixer.post(page, form_in(refused, outcome="not-done") | {"reason": "none there either"})
    assert run.wait().steps["charge"].attempts == 3


def test_a_key_may_hold_slashes():
    reader = staff("bo", "view_run")
    for key in ("INV/2027/1", "a/", "/a//b", "5%30?#"):
        run, path = book.start({"order_id": key}), quote(key, safe="")
        assert reader.get(f"/sagas/api/runs/{path}").json()["id"] == run.id
        assert run.id in reader.get(f"/sagas/runs/{path}").text


def test_the_dashboard_is_behind_the_projects_login():
    run = book.start({"order_id": "o-1"})
    page = f"/sagas/runs/{run.id}"
    assert Client().get(page).url == f"/admin/login/?next={page}"
    assert (Client().get("/sagas/api/runs").status_code, staff("cy").get(page).status_code) == (
        401,
        403,
    )
    reader, fixer = staff("bo", "view_run"), staff("ann", "repair_run", enforce_csrf_checks=True)
    assert "No run is parked" in reader.get("/sagas/").text
    assert f'href="{page}"' in reader.get("/sagas/runs", {"search": "o-", "step": "debit"}).text
    form = {"verb": "cancel", "reason": "typo"}
    assert fixer.post(page, form).status_code == 403
    form["csrf"] = fixer.get(page).text.split('name="csrf" value="')[1].partition('"')[0]
    fixer.cookies["sagas_csrf"] = form["csrf"]
    assert fixer.post(page, form)["Location"] == page
    assert repairs(run) == [("ann", "typo")]
