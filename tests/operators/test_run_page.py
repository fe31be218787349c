"""The dashboard's page of one run, in Chromium. SAGAS_SCREENSHOTS names a folder for pictures."""

from decimal import Decimal
from threading import Thread

import pytest
from flask import Flask, request
from playwright.sync_api import expect
from werkzeug.serving import make_server

from sagas.contrib.flask import Access, dashboard
from tests.apps import incidents
from tests.apps.incidents import HOSTILE
from tests.support.chromium import check_fits, launched


@pytest.fixture
def root(sandbox):
    app = Flask(__name__, static_folder=None)
    app.register_blueprint(dashboard(lambda: Access("ann", "reader" not in request.cookies)))
    server = make_server("127.0.0.1", 0, app, threaded=True)
    Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    server.server_close()


@pytest.fixture
def page(root):
    with launched() as browser:
        page, errors = browser.new_page(base_url=root), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        yield page
        assert errors == []


def opened(page, label):
    page.get_by_role("button", name=label).click()
    return page.get_by_role("dialog")


def confirm(page, label, **typed):
    dialog = opened(page, label)
    for name, text in {**typed, "Reason": "checked"}.items():
        dialog.get_by_label(name).fill(text)
    with page.expect_navigation():
        dialog.get_by_role("button", name="Confirm").click()


def test_a_large_fan_out_has_true_counts_and_pages(sandbox, page, root):
    run = incidents.fan_out(sandbox, best_effort=True)
    page.goto(f"/runs/{run.id}")
    items = page.locator("#items-room")
    expect(page.locator(".graph")).to_contain_text("1 failed, 199 done")
    expect(items.locator("tbody tr").first).to_contain_text(f'room[187] guest="{HOSTILE}"')
    assert page.evaluate("document.body.scrollHeight") < 5000
    check_fits(page, "fan-out")
    items.get_by_role("link", name="Last").click()
    expect(items).to_contain_text("181 to 200 of 200")
    page.get_by_role("link", name="Oldest").click()
    expect(page.locator("#history tbody tr").first).to_contain_text("started")
    with page.expect_request(lambda each: each.resource_type == "fetch") as update:
        pass
    assert "items_page=10&history_page=" in update.value.url

    api = f"/api/runs/{run.id}"
    assert page.request.get(f"{api}?items_page=2").json()["fan_outs"][0]["paging"]["first"] == 21
    assert page.request.get(f"{api}?history_page=0").status == 422
    page.context.add_cookies([{"name": "reader", "value": "1", "url": root}])
    for path in (f"/runs/{run.id}", api):
        assert "guest-" not in page.request.get(path).text()


def test_every_child_is_linked_and_a_reason_stays_in_sight(sandbox, page):
    run = incidents.children(sandbox)
    page.goto(f"/runs/{run.id}")
    check_fits(page, "children")
    expect(page.get_by_text("key at the provider")).to_have_count(0)
    confirm(page, "Cancel run")
    sandbox.advance(0)
    linked = set()
    for number in (1, 2):
        page.goto(f"/runs/{run.id}?items_page={number}&history_page=9")
        linked |= {e.get_attribute("href") for e in page.get_by_role("link", name="Its run").all()}
        expect(page.locator("#interventions")).to_contain_text("checked by ann")
    assert len(linked) == 30
    page.get_by_role("link", name="Open its child run").first.click()
    expect(page.get_by_text("key at the provider")).to_be_visible()


def test_a_refused_result_keeps_its_dialog_and_its_text(sandbox, page):
    run = incidents.lost_charge(sandbox)
    page.goto(f"/runs/{run.id}")
    check_fits(page, "parked")
    confirm(page, "Mark charge as done", id=HOSTILE, cents="-5")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("alert")).to_contain_text("cents: Input should be greater than 0")
    expect(dialog.get_by_label("id")).to_have_value(HOSTILE)
    expect(dialog.get_by_label("Reason")).to_have_value("checked")
    check_fits(page, "refused")
    dialog.get_by_label("cents").fill("499")
    dialog.get_by_role("button", name="Confirm").click()
    expect(page.locator("h1 .badge")).to_have_text("pending")
    assert run.wait().result("charge") == incidents.Charge(id=HOSTILE, cents=499)


def test_a_signals_form_comes_from_its_type(sandbox, page):
    run = incidents.approval(sandbox)
    page.goto(f"/runs/{run.id}")
    for said in ("Priority 1.", "Unwinds unless it has ended by", "Waits for the signal approval"):
        expect(page.get_by_text(said)).to_be_visible()
    dialog = opened(page, "Send approval")
    typed = {"by": "7", "cents": "many", "rate": "0.10", "pin": "s3cret", "address.city": "Oslo"}
    for name, text in typed.items():
        dialog.locator(f'[name="field.{name}"]').fill(text)
    dialog.get_by_label("urgent").select_option("no")
    dialog.get_by_label("desk").select_option("risk")
    dialog.get_by_role("button", name="Confirm").click()
    expect(dialog.get_by_role("alert")).to_contain_text("cents must be a number")
    assert "s3cret" not in page.content()
    check_fits(page, "signal")
    dialog.get_by_label("cents").fill("12")
    dialog.get_by_label("pin").fill("s3cret")
    dialog.get_by_role("button", name="Confirm").click()
    expect(page.get_by_text("signalled")).to_be_visible()
    got = run.wait().result("approval")
    assert (got.by, got.cents, got.rate, got.urgent) == ("7", 12, Decimal("0.10"), False)
    assert (got.pin.get_secret_value(), got.address.city, got.note) == ("s3cret", "Oslo", None)


def test_a_double_click_is_one_repair_and_no_error(sandbox, page):
    run, posts = incidents.rounds(sandbox), []
    page.on("request", lambda each: each.method == "POST" and posts.append(each.post_data))
    page.goto(f"/runs/{run.id}")
    dialog = opened(page, "Cancel run")
    dialog.get_by_label("Reason").fill("twice")
    dialog.get_by_role("button", name="Confirm").dblclick()
    expect(page.locator("h1 .badge")).to_have_text("failed")
    expect(page.get_by_text("Nothing was changed")).to_have_count(0)

    def again(body):
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        return page.request.post(page.url, data=body, headers=headers)

    [body] = posts
    assert again(body).ok  # as from a browser without scripts
    other = again(body.replace("twice", "someone+else")).text()
    assert ("Nothing was changed" in other, "Your reason was: someone else" in other) == (
        True,
        True,
    )
    assert sum(each.event == "cancelled" for each in run.status().history) == 1


def test_selected_text_pauses_the_updates_and_says_so(sandbox, page):
    run = incidents.rounds(sandbox)
    page.goto(f"/runs/{run.id}")
    page.locator("h1").select_text()
    expect(page.get_by_role("status")).to_have_text(
        "Live updates are paused while text is selected."
    )
    run.cancel()
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.get_by_role("status")).to_be_hidden()
    expect(page.locator("h1 .badge")).to_have_text("failed")


def test_wake_finish_and_erase(sandbox, page):
    run = incidents.rounds(sandbox)
    page.goto(f"/runs/{run.id}")
    expect(page.locator(".graph")).to_contain_text("round 2 of 4")
    confirm(page, "Wake now")
    sandbox.advance(0)
    expect(page.get_by_text("collect waits for round 3 of 4 until")).to_be_visible()
    confirm(page, "Finish early")
    expect(page.locator(".graph .skipped")).to_have_count(2)
    run.erase("request 7", "bo")
    expect(page.locator("h1 .badge")).to_have_text(["completed", "erased"])
    expect(page.get_by_text("Erased by bo at")).to_be_visible()
    check_fits(page, "erased")


def test_a_round_is_resolved_as_ended_or_as_the_end_of_the_run(sandbox, page):
    run = incidents.unknown_round(sandbox)
    page.goto(f"/runs/{run.id}")
    confirm(page, "as ended, for this round", Wait="10m")
    expect(page.get_by_text("poll waits for round 2 of 3")).to_be_visible()
    sandbox.advance(601)
    page.reload()
    confirm(page, "and finish the run", Result="paid")
    assert (run.status().output, run.status().finished_early) == ("paid", True)


def test_fallbacks_voids_locks_and_flows_are_drawn(sandbox, page):
    run = incidents.accepted(sandbox)
    page.goto(f"/runs/{run.id}")
    expect(page.locator(".graph .otherwise")).to_have_count(1)
    confirm(page, "Cancel run")
    expect(page.locator(".graph")).to_contain_text("fallback, void waiting")
    check_fits(page, "void")

    _, waiter = incidents.locked(sandbox)
    page.goto(f"/runs/{waiter.id}")
    check_fits(page, "lock")
    page.get_by_role("link", name="Open that run").click()
    expect(page.locator("h1")).to_contain_text("first")

    run = incidents.flow(sandbox)
    page.goto(f"/runs/{run.id}")
    check_fits(page, "flow")
    confirm(page, "Mark ship as done", tracking="T-1")
    assert run.wait().state == "completed"
