"""The admin's bulk repairs and pauses in Chromium, under pytest-django."""

import pytest
from playwright.sync_api import expect

from tests.apps.project.bank.sagas import book
from tests.apps.project.in_the_admin import LIST, staff
from tests.support.chromium import check_fits, new_page

pytestmark = pytest.mark.django_db


def test_an_outage_in_a_browser(live_server):
    runs = book.start_many({"order_id": f"o-{n}"} for n in range(104))
    long = book.start({"order_id": "k" * 200})
    long.cancel()
    session = staff("ann", "repair_run").cookies["sessionid"].value
    with new_page() as page:
        page.context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])
        page.goto(live_server.url + LIST)
        expect(page.locator("td.field-started").first).to_contain_text("UTC")
        expect(page.locator("td.field-started").first).to_be_in_viewport(ratio=0.99)
        page.get_by_role("link", name="Queues, steps and pauses").click()
        page.get_by_label("Hold back").select_option("book.debit")
        page.get_by_label("Reason").fill("the bank is down")
        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_text("Paused book.debit")).to_be_visible()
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
        expect(page.get_by_text("Resumed book.debit")).to_be_visible()
    assert {run.status().state for run in runs} == {"failed"}
