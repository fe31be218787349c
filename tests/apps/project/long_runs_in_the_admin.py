"""The admin's pages of steps, progress, and health, in Chromium, under pytest-django."""

from playwright.sync_api import expect

from tests.apps import incidents, long_runs
from tests.apps.project.in_the_admin import LIST
from tests.apps.project.on_the_admins_run_page import visit  # noqa: F401

# ruff: noqa: F811  # the fixture above


def test_steps_have_pages_and_show_their_progress(visit, sandbox):
    page = visit(long_runs.many_steps(sandbox))
    pager = page.locator(".pager").first
    expect(pager).to_contain_text("1 to 50 of 60")
    pager.get_by_role("link", name="Next").click()
    expect(pager).to_contain_text("51 to 60 of 60")
    expect(visit(long_runs.progressing(sandbox)).get_by_text("1,200 of 5,000")).to_be_visible()


def test_a_form_promises_only_what_will_happen(visit, sandbox):
    page = visit(incidents.lost_charge(sandbox))
    page.get_by_text("Mark charge as rejected").click()
    expect(page.locator("details[open]")).to_contain_text("email cannot be undone")


def test_queues_and_steps_at_a_glance(visit, sandbox):
    long_runs.counted_attempts(sandbox)
    page = visit(incidents.rounds(sandbox))
    page.goto(f"{LIST}health/")
    expect(page.get_by_role("row").filter(has_text="celery")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="call").first).to_contain_text(long_runs.FIGURES)
