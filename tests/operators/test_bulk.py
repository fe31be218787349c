"""Repairing many runs, and pausing, from the pages, the API and the command line."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from sagas.console import bulk
from sagas.console.admin_service import AdminService
from sagas.store.queries import Filter
from tests.apps import incidents
from tests.operators.conftest import HOSTILE, TOKENS, Dashboard, cli, fill
from tests.support.chromium import check_fits, new_page
from tests.support.cluster import reaches
from tests.support.forms import form_in

FORM = {"Content_Type": "application/x-www-form-urlencoded"}


def start_many(cluster, count):
    return cluster.sagas["plain"].start_many({"order_id": f"o-{n}"} for n in range(count))


def confirm(page, button):
    page.get_by_label("Reason").fill("the outage is over")
    page.get_by_label("Your name").fill("ann")
    page.get_by_role("button", name=button).dblclick()


def test_a_count_on_the_overview_leads_to_retrying_those_runs(make_cluster):
    cluster = make_cluster()
    runs, site = fill(cluster), Dashboard(cluster)
    with new_page() as page:
        page.goto(site.url)
        page.get_by_role("link", name="4 parked").click()
        page.get_by_role("link", name="Retry these 4").click()
        expect(page.get_by_text("2 of 4 runs would be retried")).to_be_visible()
        expect(page.locator("#refused a")).to_have_text([HOSTILE, "lost-1"])
        assert runs["stuck-1"].status().state == "manual_intervention"
        check_fits(page, "preview")
        confirm(page, "Retry 2 runs")
        expect(page.get_by_role("status")).to_have_text("2 of 4 runs were retried.")
        expect(page.locator("#refused a")).to_have_text([HOSTILE, "lost-1"])
        check_fits(page, "repaired")
    [entry] = (each for each in reaches(runs["stuck-1"], "failed").history if each.by)
    assert (entry.by, entry.detail) == ("ann (token)", "the outage is over")


def test_a_long_repair_shows_progress_and_takes_only_what_it_counted(make_cluster):
    cluster = make_cluster()
    counted, site = start_many(cluster, 2 * bulk.BATCH + 5), Dashboard(cluster)
    with new_page() as page:
        page.goto(site.url)
        page.get_by_role("link", name="Runs", exact=True).click()
        expect(page.get_by_role("link", name="Retry")).to_have_count(0)
        page.get_by_role("link", name="Cancel these 205").click()
        expect(page.get_by_role("heading", name="Cancel 205 runs?")).to_be_visible()
        later = cluster.start("plain", "later")
        for run in (counted[0], counted[-1]):
            run.cancel()
        posts = []
        page.on("request", lambda request: posts.append(request.method == "POST"))
        confirm(page, "Cancel 205 runs")
        expect(page.get_by_role("status")).to_have_text("203 of 205 runs were cancelled.")
        assert set(page.locator("#refused a").all_inner_texts()) == {"o-0", "o-204"}
        assert sum(posts) == 3
    assert cluster.sql("SELECT id FROM sagas_runs WHERE state <> 'failed'") == [(later.id,)]


def test_a_run_that_was_previewed_as_refusing_is_left_alone(sandbox):
    run, service = incidents.lost_charge(sandbox), AdminService()
    saga = incidents.new("sleepy")
    saga.signal("go")
    incidents.add(saga, "later", delay=500)
    asleep, awake = (incidents.settled(sandbox, saga, key) for key in ("asleep", "awake"))
    asleep.send("go", None)
    sandbox.advance(0)
    found = bulk.preview_matching(service, "wake", Filter())
    assert (found.ids, found.title) == ([asleep.id], "Wake 1 run?")
    progress = bulk.Progress.after(found, service)
    awake.send("go", None)
    sandbox.advance(0)
    progress = progress.advance(service, "early")
    assert (progress.changed, progress.refused.keys()) == (1, {run.id, awake.id})
    assert "woken" not in {each.event for each in awake.status().history}


def test_a_reload_repeats_no_repair_and_gives_the_same_count(make_cluster):
    cluster = make_cluster()
    cluster.provider.script("ship", "o-1", "reject")
    cluster.provider.script("refund", "o-1", "reject", "reject")
    cluster.worker(pool="threads")
    run, site = cluster.start("plain"), Dashboard(cluster)
    reaches(run, "manual_intervention")
    with new_page() as page:
        page.goto(site.url)
        page.get_by_role("link", name="1 parked").click()
        page.get_by_role("link", name="Cancel this run").click()
        expect(page.get_by_role("heading", name="No run would be cancelled")).to_be_visible()
        expect(page.get_by_label("Reason")).to_have_count(0)
        page.get_by_role("link", name="Back to the list").click()
        page.get_by_role("link", name="Retry this run").click()
        confirm(page, "Retry 1 run")
        expect(page.get_by_role("status")).to_have_text("1 of 1 runs were retried.")
        reaches(run, "manual_intervention")
        page.reload()
        expect(page.get_by_role("status")).to_have_text("1 of 1 runs were retried.")
    assert [each.event for each in run.status().history if each.by] == ["retried"]


def test_the_forms_need_the_right_a_reason_and_what_was_counted(make_cluster):
    cluster = make_cluster("sqlite", "folder", **TOKENS)
    start_many(cluster, bulk.BATCH + 1)
    site = Dashboard(cluster)
    for path in ("/repairs/cancel", "/api/repairs/cancel", "/pause"):
        assert site(path, token="reading-token").status == 403
    assert "/repairs/" not in site("/runs", token="reading-token").text
    assert "/pause" not in site("/", token="reading-token").text
    counted = form_in(site("/repairs/cancel").text.rpartition("</header>")[2])["counted"]

    def post(verb="cancel", token="repair-token", **fields):
        form = {"counted": counted, "reason": "recall"} | fields
        return site(f"/repairs/{verb}", urlencode(form), token, **FORM)

    assert post(token="reading-token").status == 403
    for refused in (post(reason=" "), post(counted=counted[4:]), post(counted=""), post("finish")):
        assert refused.status == 422
    assert cluster.sql("SELECT DISTINCT state FROM sagas_runs") == [("started",)]
    assert "100 of 101 runs were cancelled. Still to come: 1." in (first := post().text)
    assert '<progress max="101" value="100"' in first


@pytest.mark.parametrize("verb", bulk.VERBS)
def test_the_api_previews_and_then_takes_ids(make_cluster, verb):
    cluster = make_cluster("sqlite", "folder", **TOKENS)
    (one, other), api = start_many(cluster, 2), Dashboard(cluster)
    path = f"/api/repairs/{verb}"
    assert [api(f"{path}?{bad}").status for bad in ("sga=plain", "saga=")] == [422, 422]
    preview = api(f"{path}?state=started&key=o-0").json
    assert (preview["ids"], preview["more"]) == ([one.id] * preview["tried"][0]["changed"], False)
    assert api(path, {"ids": [one.id], "dry_run": True}).json == preview["tried"]
    assert one.status().state == "started"
    assert api(path, {"reason": "no ids"}).status == 422
    done, unknown = api(path, {"ids": [one.id, one.id, "o-1"], "reason": "recall"}).json
    assert (done, done["key"]) == (preview["tried"][0], "o-0")
    assert unknown["refused"] == "there is no run with this id"
    assert done["changed"] == (one.status().state != "started")
    assert other.status().state == "started"


def test_a_preview_says_what_it_left_out(make_cluster, monkeypatch):
    start_many(make_cluster("sqlite", "folder"), 4)
    monkeypatch.setattr(bulk, "MAX_RUNS", 3)
    monkeypatch.setattr(bulk, "MAX_TRIED", 2)
    found = bulk.preview_matching(AdminService(), "cancel", Filter())
    assert (len(found.ids), found.more) == (3, True)
    assert "of which 1 had no preview" in found.forecast
    assert "covers the newest 3" in found.forecast


def test_the_command_line_lists_every_refusal_by_key(on_each_database):
    start_many(on_each_database, 60)
    said = cli("retry --state started", code=1)
    assert all(f"plain o-{n}  " in said for n in range(60))


def test_pausing_and_resuming_on_the_pages(make_cluster):
    cluster = make_cluster()
    site = Dashboard(cluster)
    with new_page() as page:
        page.goto(site.url)
        page.get_by_role("link", name="Pause an operation").click()
        page.get_by_label("Operation").select_option("plain.ship")
        check_fits(page, "pause")
        confirm(page, "Pause")
        expect(page.get_by_text("No run is waiting for it yet")).to_be_visible()
        held, other = start_many(cluster, 2), cluster.start("keyed", "other")
        cluster.worker(pool="threads")
        reaches(other, "completed")
        page.get_by_role("link", name="2 runs are waiting for it").click()
        expect(page.locator("td.lead")).to_have_count(2)
        check_fits(page, "held")
        assert len(cli("list --json --waiting-for sagas.plain.ship")["runs"]) == 2
        page.get_by_role("button", name="Resume ship").click()
        expect(page.get_by_role("link", name="3 completed")).to_be_visible()
    assert {run.status().state for run in held} == {"completed"}
