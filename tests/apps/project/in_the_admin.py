"""The admin and the mounted dashboard, under pytest-django."""

import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import Client
from django.urls import include, path

from tests.apps.project.bank.sagas import book

urlpatterns = [
    path("admin/", admin.site.urls),
    path("sagas/", include("sagas.contrib.django.urls")),
]
pytestmark = pytest.mark.django_db
LIST = "/admin/sagas/run/"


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
    assert "Cancel 2 runs?" in fixer.post(LIST, chosen | {"index": 0}).text
    assert other.status().state == "started"
    assert "1 of 2 runs" in fixer.post(LIST, chosen | {"reason": "both"}, follow=True).text
    assert (repairs(one), repairs(other)) == ([("ann", "typo")], [("ann", "both")])
    call_command("makemigrations", "sagas", "--check")


def test_the_dashboard_is_behind_the_projects_login():
    run = book.start({"order_id": "o-1"})
    page = f"/sagas/runs/{run.id}"
    assert Client().get(page).url == f"/accounts/login/?next={page}"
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
