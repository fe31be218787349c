"""The admin's list, its bulk repairs and its pauses, under pytest-django."""

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from sagas import Saga
from tests.apps.project.bank.sagas import book
from tests.apps.project.in_the_admin import LIST, staff
from tests.support.chromium import check_fits, new_page

pytestmark = pytest.mark.django_db


class Invoice(BaseModel):
    tenant: str
    number: str
    region: str


def test_the_list_has_the_dashboards_search_and_filters():
    saga = Saga("invoice", input=Invoice, key=("tenant", "number"), labels=["region"])
    saga.step(name="post")(lambda: None)
    both = saga.start({"tenant": "acme", "number": "17", "region": "north"})
    lower, upper = (book.start({"order_id": key}) for key in ("acme ltd 5%", "Acme"))
    reader = staff("bo", "view_run")

    def found(**given):
        return {each.id for each in reader.get(LIST, given).context["cl"].result_list}

    assert found(q="acme ltd 5%") == found(key="acme ltd 5%") == {lower.id}
    assert found(q="Ac") == found(q=upper.id) == {upper.id}
    assert found(q="17") == found(q="acme/1") == found(label="region=north") == {both.id}
    assert found(label=["region=north", "tenant=acme"], step="post", q="a") == {both.id}
    assert len(found(newer_than="15 min", since="2020-01-01", key="")) == 3
    assert found(until="2020-01-01") == found(q="ltd") == found(older_than="soon") == set()
    assert "is not a duration" in reader.get(LIST, {"older_than": "soon"}).text
    assert "Hold back" not in reader.get(f"{LIST}health/").text
    pause = {"pause": "book.debit", "reason": "outage"}
    assert reader.post(f"{LIST}health/", pause).status_code == 403
    assert staff("cy").get(f"{LIST}health/").status_code == 403


def test_an_outage_in_a_browser(live_server):
    runs = book.start_many({"order_id": f"o-{n}"} for n in range(104))
    long = book.start({"order_id": "k" * 200})
    long.cancel()
    session = staff("ann", "repair_run").cookies["sessionid"].value
    with new_page() as page:
        page.context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])
        page.goto(live_server.url + LIST)
        expect(page.locator("td.field-started").first).to_contain_text("UTC")
        expect(page.locator("td.field-state").first).to_be_in_viewport()
        page.get_by_role("link", name="Queues, steps and pauses").click()
        page.get_by_label("Hold back").select_option("book.debit")
        page.get_by_label("Reason").fill("the bank is down")
        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_text("Paused debit of book")).to_be_visible()
        check_fits(page, "admin-health")
        page.get_by_role("link", name="104 runs are waiting for it").click()
        expect(page.locator(".paginator")).to_contain_text("104 runs")
        page.goto(f"{live_server.url}{LIST}?newer_than=1+hour")
        check_fits(page, "admin-list")

        page.locator("#action-toggle").check()
        page.get_by_text("Select all 105").click()
        page.locator("select[name=action]").select_option("cancel")
        page.locator("button[name=index]").click()
        expect(page.get_by_text("104 of 105 runs would be cancelled")).to_be_visible()
        check_fits(page, "admin-preview")
        page.get_by_label("Reason").fill("recall")
        page.get_by_role("button", name="Confirm").click()
        expect(page.get_by_role("status")).to_have_text("104 of 105 runs were cancelled.")
        expect(page.get_by_role("row", name="k" * 200)).to_contain_text("already failed")
        check_fits(page, "admin-repaired")

        page.get_by_role("link", name="Back to the list").click()
        page.get_by_role("button", name="Resume debit").click()
        expect(page.get_by_text("Resumed debit of book")).to_be_visible()
    assert {run.status().state for run in runs} == {"failed"}
