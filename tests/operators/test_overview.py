"""The overview, and the lists that it leads to."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

import sagas
from sagas.console import activity, admin_service, parsing
from sagas.console.admin_service import AdminService
from sagas.core.state import State
from sagas.store import queries
from sagas.store.queries import Filter
from tests.operators.conftest import HOSTILE, Dashboard, cli, fill
from tests.support.chromium import check_fits, new_page


class Invoice(BaseModel):
    tenant: str
    number: str


def start_many(cluster, count):
    return cluster.sagas["plain"].start_many({"order_id": f"o-{n}"} for n in range(count))


def test_each_cause_opens_exactly_its_runs_and_none_is_left_out_in_silence(make_cluster):
    cluster = make_cluster()
    start_many(cluster, 16)
    causes = [("charge", "down\nagain & 100%")] * 4 + [("charge.compensate", "down")] * 3
    causes += [("charge", "down")] * 2 + [("", "")] + [("ship", f"e{n}") for n in range(6)]
    for n, (step, error) in enumerate(causes):
        cluster.sql(
            f"UPDATE sagas_runs SET state = 'manual_intervention', steps = ',{step},', "
            f"error = '{error}' WHERE key = 'o-{n}'"
        )
    with new_page() as page:
        page.goto(Dashboard(cluster).url)
        expect(page.get_by_text("4 more runs have other causes")).to_be_in_viewport()
        page.get_by_role("link", name="Show more causes").click()
        expect(page.locator(".causes tbody tr")).to_have_count(10)
        address = page.url
        for place, total in enumerate(("4 runs", "3 runs", "2 runs", "1 run"), 1):
            page.goto(address)
            page.locator(f"#group-{place}", has_text=total).click()
            expect(page.locator("#total")).to_have_text(total)
            with page.expect_navigation():
                page.get_by_role("button", name="Search").click()
            expect(page.locator("#total")).to_have_text(total)
        check_fits(page, "cause")
        page.get_by_role("link", name="Show the others too").click()
        expect(page.locator("#total")).to_have_text("16 runs")
    largest = cli("list --group --json")[0]
    assert cli("list --json --cause", largest["cause"])["total"] == 4
    assert cli("list --json --step charge")["total"] == 9


def test_parents_of_children_that_parked_alike_share_a_cause(sandbox):
    child = sagas.Saga("inner", input=Invoice, key="number")
    parent = sagas.Saga("outer", input=Invoice, key="number")

    @child.step
    def post() -> None:
        raise TimeoutError

    parent.add(child)
    for number in "123":
        parent.start({"tenant": "acme", "number": number}).wait()
    [group] = AdminService().causes(Filter(saga="outer")).groups
    assert (group.count, group.error.startswith("its child run is parked at post")) == (3, True)


def test_queues_and_steps_at_a_glance(make_cluster):
    cluster = make_cluster()
    fill(cluster)
    saga = sagas.Saga("invoice", input=Invoice, key="number")  # which no worker has
    saga.step(name="post", queue="ledger")(lambda: None)
    saga.start({"tenant": "acme", "number": "x" * 150})
    with new_page() as page:
        page.goto(Dashboard(cluster).url)
        cells = page.locator("#queues tr", has_text="ledger").locator("td")
        expect(cells).to_contain_text(["ledger", "1", "s", "none"])
        expect(page.locator("#queues tr", has_text="celery").locator("td").last).to_have_text("1")
        expect(page.locator("#steps-plain tr", has_text="charge").first).to_contain_text("33.3%")
        check_fits(page, "overview")
        page.get_by_role("link", name="Pause plain.charge", exact=True).click()
        expect(page.get_by_label("Operation")).to_have_value("plain.charge")
        page.get_by_role("link", name="Runs", exact=True).click()
        expect(page.get_by_role("link", name="Retry the 4 parked")).to_be_visible()
        expect(page.get_by_role("link", name=HOSTILE)).to_be_visible()
        check_fits(page, "runs")


def test_rates_forget_what_is_older_than_their_window(on_each_database):
    cluster, task = on_each_database, "sagas.plain.ship"
    counts = {"done": 15, "rejected": 5, "seconds": 10, "0.25": 19, "30": 1}

    def add_and_read():
        cluster.engine.store.counters.add({(task, name): n for name, n in counts.items()})
        [ship] = (each for each in activity.steps(AdminService()) if each.attempts)
        return ship.attempts, ship.error_rate, ship.mean_seconds, ship.p95_seconds

    assert add_and_read() == (20, 0.25, 0.5, 0.25)
    assert add_and_read() == (40, 0.25, 0.5, 0.25)
    cluster.sql("UPDATE sagas_recent_counters SET minute = minute - 15")
    assert add_and_read() == (20, 0.25, 0.5, 0.25)
    assert cluster.engine.store.counters.read()[task]["done"] == 45


def test_only_many_finished_runs_are_estimated(on_each_database, database, monkeypatch):
    cluster = on_each_database
    start_many(cluster, 40)
    cluster.sql("UPDATE sagas_runs SET state = 'completed' WHERE key > 'o-2'")
    cluster.sql("UPDATE sagas_runs SET state = 'failed' WHERE key = 'o-0'")
    cluster.sql("ANALYZE sagas_runs")
    monkeypatch.setattr(queries, "MAX_COUNTED", 5)
    found = AdminService().overview()
    assert {state: n for state, n in found.counts.items() if n} == {
        "completed": 27,
        "started": 12,
        "failed": 1,
    }
    assert found.estimated == ([State.COMPLETED] if database == "postgresql" else [])


def test_a_list_has_a_total_and_says_when_that_is_capped(on_each_database, monkeypatch):
    start_many(on_each_database, 5)
    first = cli("list --json --limit 3")
    last = cli(f"list --json --limit 3 --before {first['next']}")
    assert [(each["total"], each["total_is_capped"]) for each in (first, last)] == [(5, False)] * 2
    monkeypatch.setattr(admin_service, "MAX_TOTAL", 4)
    assert "over 4 in all" in cli("list --limit 3")


@pytest.mark.parametrize("most_sorted", [1, 5000])
def test_a_search_finds_the_same_however_many_match(on_each_database, monkeypatch, most_sorted):
    monkeypatch.setattr(queries, "MAX_SORTED", most_sorted)
    saga = sagas.Saga("invoice", input=Invoice, key=("tenant", "number"))
    saga.step(name="post")(lambda: None)
    both = saga.start({"tenant": "acme", "number": "17"})
    lower, upper = (on_each_database.start("plain", key) for key in ("acme ltd", "Acme"))
    expected = {"acme": {both, lower}, "Ac": {upper}, "17": {both}, "acme/1": {both}}
    for text, runs in (expected | {"acme l": {lower}, "cme": (), upper.id: {upper}}).items():
        found = AdminService().runs(Filter(search=text), 10).runs
        assert {each.id for each in found} == {each.id for each in runs}, text


def test_the_filters_are_in_the_form_and_so_are_their_errors(make_cluster):
    cluster = make_cluster()
    start_many(cluster, 12)
    site = Dashboard(cluster)
    with new_page() as page:
        page.goto(site.url)
        page.get_by_role("link", name="Runs", exact=True).click()
        expect(page.get_by_text("the beginning of a key")).to_be_visible()
        page.get_by_text("More filters").click()

        def search(label, text):
            page.get_by_label(label).fill(text)
            with page.expect_navigation():
                page.keyboard.press("Enter")

        search("Newer than", "15 min")
        expect(page.locator("#total")).to_have_text("12 runs")
        search("Whole key", "o-1")
        expect(page.locator("#total")).to_have_text("1 run")
        search("Started before", "2020-01-01")
        expect(page.get_by_text("No run matches")).to_be_visible()
        search("Started since", "soon")
        search("Label", "region=north")
        expect(page.locator("#error-since")).to_contain_text("'soon' is not a time")
        expect(page.locator("#error-label")).to_contain_text("there is no label 'region'")
        expect(page.get_by_label("Started since")).to_have_value("soon")
        expect(page.get_by_role("link", name="Cancel")).to_have_count(0)
        check_fits(page, "filters")
        root = page.url.partition("?")[0]
        for bad in ({"state": "lost"}, {"cause": "[1]"}, {"saga": "none", "label": "a=b"}):
            page.goto(f"{root}?{urlencode(bad)}")
            expect(page.locator("form [role=alert]")).to_be_visible()


def test_an_age_may_be_written_as_people_say_it():
    for text in ("900", "15m", "15 min", "15 Minutes", " 15  mins ago", "0.25 hr", "14m60s"):
        assert parsing.duration(text) == 900, text
    assert parsing.duration("1 day, 2 hours and 30 min") == 95400
    for text in ("", "15 ms", "1 month", "min", "-1h", "1h 30", "1h and", "٣h"):
        with pytest.raises(sagas.InvalidInput, match="not a duration"):
            parsing.duration(text)
