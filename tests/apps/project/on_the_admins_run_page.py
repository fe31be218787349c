"""The admin's page of one run, in Chromium, under pytest-django."""

import re
from unittest.mock import patch

import pytest
from playwright.sync_api import expect

from sagas.console import activity
from tests.apps import incidents
from tests.apps.project.in_the_admin import LIST, staff
from tests.support.chromium import check_fits, launched


@pytest.fixture
def visit(live_server, sandbox):
    sessions = {name: staff(name, f"{name}_run").session.session_key for name in ("view", "repair")}
    with launched() as browser:
        page = browser.new_page(base_url=live_server.url)

        def visit(run, may="repair"):
            cookie = {"name": "sessionid", "value": sessions[may], "url": live_server.url}
            page.context.add_cookies([cookie])
            page.goto(f"{LIST}{run.id}/change/")
            return page

        yield visit


def test_a_large_run_with_a_long_key_fits_a_phone_and_has_pages(visit, sandbox):
    run = incidents.fan_out(sandbox, key="k" * 180, best_effort=True)
    page = visit(run)
    expect(page.get_by_role("row").filter(has_text="no vacancy").first).to_contain_text("guest=")
    expect(page.get_by_text("1 failed, 199 done.")).to_be_visible()
    check_fits(page, "admin-fan-out")
    for width in (375, 1280):  # the admin hides what overflows, so the page's width proves little
        page.set_viewport_size({"width": width, "height": 720})
        edges = (
            "[...document.querySelectorAll('.run td')].map(e => e.getBoundingClientRect().right)"
        )
        assert max(page.evaluate(edges)) <= width
    page.get_by_role("link", name="Oldest").click()
    expect(page.locator(".pager").last).to_contain_text(re.compile(r"^1 to \d+ of 4\d\d"))
    started = page.get_by_role("row").filter(has_text="started")
    expect(started).to_contain_text(f"{run.status().created_at:%H:%M:%S} UTC")
    assert "guest-" not in visit(run, "view").content()
    run.erase("request 7", "bo")
    expect(visit(run).get_by_text("erased, was completed")).to_be_visible()


def test_a_refused_form_keeps_its_text_and_may_ask_for_a_new_key(visit, sandbox):
    run = incidents.lost_charge(sandbox)
    page, key = visit(run), run.status().steps["charge"].idempotency_key
    page.get_by_text("Mark charge as not done").click()
    form = page.locator("#resolve-charge-not-done")
    form.get_by_label("Reason").fill("none there")
    form.get_by_label("Use a new idempotency key").check()
    form.get_by_role("button", name="Confirm").click()
    expect(form.get_by_role("alert")).to_contain_text("not settled yet")
    check_fits(page, "admin-refused")
    sandbox.advance(60)
    form.get_by_role("button", name="Confirm").dblclick()
    expect(page.get_by_text("The run is now pending").first).to_be_visible()
    expect(page.get_by_text("Nothing was changed")).to_have_count(0)
    assert run.wait().steps["charge"].idempotency_key != key


def test_waits_children_and_the_other_verbs(visit, sandbox):
    page = visit(incidents.children(sandbox, 2))
    page.get_by_role("link", name="Open its child run").first.click()
    page.get_by_text("Mark charge as done").click()
    form = page.locator("#resolve-charge-done")
    for name, text in {"id": "ch_1", "cents": "499", "Reason": "seen"}.items():
        form.get_by_label(name).fill(text)
    form.get_by_role("button", name="Confirm").click()
    expect(page.get_by_text("The run is now pending")).to_be_visible()

    page = visit(run := incidents.rounds(sandbox))
    expect(page.get_by_text("collect waits for round 2 of 4 until")).to_be_visible()
    for label, state in (("Wake now", "pending"), ("Finish early", "completed")):
        page.get_by_text(label).click()
        page.locator("details[open]").get_by_label("Reason").fill("asked to")
        page.keyboard.press("Enter")
        expect(page.get_by_text(f"The run is now {state}")).to_be_visible()
    assert [each.event for each in run.status().history if each.by] == ["woken", "finished"]


def test_a_form_outlives_its_session(visit, sandbox):
    run = incidents.lost_charge(sandbox)
    page = visit(run)
    page.get_by_text("Mark charge as done").click()
    form = page.locator("#resolve-charge-done")
    for name, text in {"id": "ch_1", "cents": "499", "Reason": "seen"}.items():
        form.get_by_label(name).fill(text)
    [session] = (each for each in page.context.cookies() if each["name"] == "sessionid")
    page.context.clear_cookies()  # and with them the CSRF secret, which a login would replace
    form.get_by_role("button", name="Confirm").click()
    expect(form.get_by_role("alert")).to_contain_text("You are logged out")
    page.context.add_cookies([session])
    form.get_by_role("button", name="Confirm").click()
    expect(page.get_by_text("The run is now pending")).to_be_visible()
    assert [each.detail for each in run.status().history if each.by] == ["seen"]


def test_the_figures_of_steps_are_the_dashboards_and_stay_whole_on_a_phone(visit, sandbox):
    page = visit(incidents.lost_charge(sandbox))
    page.set_viewport_size({"width": 375, "height": 720})
    step = activity.StepActivity(
        "subscription", "charge.compensate", False, 250, 17, 0.004, 0.14, 1
    )
    with patch.object(activity, "steps", return_value=[step]):
        page.goto(f"{LIST}health/")
    cells = page.get_by_role("row", name="subscription").get_by_role("cell")
    expect(cells).to_have_text([step.saga, step.operation, "17.0", "0.4%", "140 ms", "1.0 s"])
    lines = (
        "e => { const r = new Range(); r.selectNodeContents(e); return r.getClientRects().length }"
    )
    assert {each.evaluate(lines) for each in cells.all()} == {1}
