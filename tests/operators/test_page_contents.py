"""What the dashboard draws of long, slow and failed runs, in Chromium."""

import re

from playwright.sync_api import expect

from sagas.console.admin_service import AdminService
from sagas.console.metrics import exposition
from sagas.runtime import registry
from sagas.store import queries
from tests.apps import incidents, long_runs
from tests.business.conftest import JOB
from tests.business.test_stored import Business
from tests.operators.conftest import Dashboard, cli
from tests.operators.test_run_page import opened, page, root  # noqa: F401
from tests.support.chromium import check_fits, new_page

# ruff: noqa: F811  # the fixtures above


def test_steps_have_pages_with_the_parked_one_first(sandbox, page):
    run = long_runs.many_steps(sandbox)
    page.goto(f"/runs/{run.id}")
    table = page.locator("#operations")
    names = table.locator("td.lead")
    expect(table).to_contain_text("1 to 50 of 60")
    expect(names.first).to_have_text("step-59")
    first = names.all_inner_texts()
    check_fits(page, "steps")
    table.get_by_role("link", name="Next").click()
    expect(table).to_contain_text("51 to 60 of 60")
    assert sorted(first + names.all_inner_texts()) == sorted(run.status().steps)
    shown = page.request.get(f"/api/runs/{run.id}?steps_page=2").json()["operations"]
    assert [each["name"] for each in shown["rows"]] == names.all_inner_texts()


def test_show_has_pages_of_steps(sandbox, monkeypatch):
    monkeypatch.setattr(registry, "installed", registry.current)
    long_runs.many_steps(sandbox)
    assert "1 to 50 of 60. Add --steps-page 2 or --all for more." in cli("show o-1")
    assert "51 to 60 of 60" in cli("show o-1 --steps-page 2")
    assert len(cli("show o-1 --all --json")["operations"]["rows"]) == 60


def test_a_missing_worker_and_then_a_running_attempts_progress_are_drawn(make_cluster):
    cluster = make_cluster(kind=Business)
    run, site = cluster.sagas["dunning"].start(JOB), Dashboard(cluster)
    with new_page() as page:
        page.goto(site.url)
        page.goto(f"{site.url.partition('?')[0]}runs/{run.id}")
        expect(page.get_by_text("no live worker reads that queue").first).to_be_visible()
        cluster.worker(pool="threads")
        try:
            expect(page.locator(".graph .running .detail")).to_contain_text("progress 1 of 4")
            expect(page.locator("#operations")).to_contain_text("progress 1 of 4")
        finally:
            (cluster.folder / "go").touch()


def test_progress_stays_after_its_attempt(sandbox, page):
    page.goto(f"/runs/{long_runs.progressing(sandbox).id}")
    expect(page.locator(".graph .detail").first).to_have_text("progress 1,200 of 5,000")
    expect(page.locator("#operations")).to_contain_text("progress 1,200 of 5,000")


def test_a_fan_out_that_unwound_counts_only_what_was_compensated(sandbox, page):
    run = incidents.fan_out(sandbox)
    undone = sum(each.state == "compensated" for each in run.status().steps["room"].items)
    page.goto(f"/runs/{run.id}")
    said = f"1 failed, {undone} compensated, {199 - undone} skipped."
    expect(page.locator("#items-room")).to_contain_text(said)
    expect(page.locator(".graph .skipped")).to_contain_text("pay")


def test_a_dialog_promises_only_what_will_happen(sandbox, page):
    run = incidents.lost_charge(sandbox)
    page.goto(f"/runs/{run.id}")
    expect(opened(page, "as rejected")).to_contain_text("email cannot be undone")
    run.cancel()
    page.reload()
    expect(opened(page, "as not done")).to_contain_text("charge will not be sent again")


def test_runs_are_found_by_label_then_woken_and_finished(sandbox, page):
    north, south = long_runs.sleeping_by_guest(sandbox, "north", "south")
    for verb, said in (("Wake", "woken"), ("Finish", "finished")):
        page.goto("/runs")
        page.get_by_text("More filters").click()
        page.get_by_label("Label").fill("guests=north")
        page.keyboard.press("Enter")
        page.get_by_role("link", name=f"{verb} this run").click()
        page.get_by_label("Reason").fill("asked to")
        page.get_by_role("button", name=f"{verb} 1 run").click()
        expect(page.get_by_role("status")).to_have_text(f"1 of 1 runs were {said}.")
        sandbox.advance(0)
    assert (north.status().finished_early, south.status().steps["first"].state) == (True, "waiting")


def test_a_steps_rate_errors_and_latency_are_drawn(sandbox, page):
    long_runs.counted_attempts(sandbox)
    page.goto("/")
    expect(page.locator("#steps-counted tr", has_text="call")).to_contain_text(long_runs.FIGURES)


def test_the_metrics_do_not_count_every_finished_run(make_cluster, monkeypatch):
    cluster = make_cluster("postgresql")
    cluster.sagas["plain"].start_many({"order_id": f"o-{n}"} for n in range(40))
    cluster.sql("ALTER TABLE sagas_runs SET (autovacuum_enabled = false)")
    cluster.sql("UPDATE sagas_runs SET state = 'completed' WHERE key > 'o-2'")
    cluster.sql("ANALYZE sagas_runs")
    cluster.sql("UPDATE sagas_runs SET state = 'completed'")  # which only a count would see
    monkeypatch.setattr(queries, "MAX_COUNTED", 5)
    text = exposition(AdminService()).decode()
    assert 5 <= float(re.search(r'sagas_runs{state="completed"} (\S+)', text)[1]) < 40
