"""In headless Chromium. SAGAS_SCREENSHOTS names a folder for pictures of each page."""

import os

from playwright.sync_api import expect

from tests.operators.conftest import HOSTILE, Dashboard, fill, not_done_until_parked_again, parked
from tests.support.cluster import reaches


def test_an_operator_repairs_a_run_by_keyboard_and_on_a_phone(make_cluster, browser):
    cluster = make_cluster()
    runs, site = fill(cluster), Dashboard(cluster)
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)

    page.goto(site.url)  # with the token that was made, as none is set
    assert "token" not in page.url
    expect(page.get_by_role("link", name="4 parked")).to_be_visible()
    expect(page.get_by_role("link", name=HOSTILE)).to_be_visible()
    cluster.start("plain", "another")
    expect(page.get_by_role("link", name="2 completed")).to_be_visible()  # without a reload

    page.keyboard.press("/")
    page.keyboard.type("lost\n")
    expect(page.get_by_role("row")).to_have_count(2)
    page.get_by_role("link", name="lost-1").press("Enter")
    expect(page.locator(".graph .unknown")).to_contain_text("charge")
    flower = f"http://127.0.0.1:5555/task/{runs['lost-1'].id}:charge:1"
    expect(page.get_by_role("link", name="charge #1")).to_have_attribute("href", flower)
    page.get_by_role("button", name="Mark charge as done").press("Enter")
    for text in ("ch_1", "seen at the provider", "ann"):
        page.keyboard.type(text)
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("h1 .badge")).to_have_text("completed")
    expect(page.get_by_text("seen at the provider by ann (token)")).to_be_visible()
    assert reaches(runs["lost-1"], "completed").result("charge") == "ch_1"

    backgrounds, root = set(), site.url.partition("?")[0]
    pages = {
        "overview": "",
        "runs": "runs",
        "run": f"runs/{runs['stuck-1'].id}",
        "hostile": f"runs/{runs[HOSTILE].id}",
    }
    for scheme, width in (("light", 1280), ("dark", 375)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 720})
        for name, path in pages.items():
            page.goto(root + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, name
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("SAGAS_SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True)
    assert len(backgrounds) == 2
    assert complaints == []
    assert all(url.startswith(root) for url in requests)
    site.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")


def test_a_page_that_updates_itself_never_aims_its_forms_at_a_newer_attempt(make_cluster, browser):
    cluster = make_cluster()
    run, site, page = parked(cluster), Dashboard(cluster), browser.new_page()
    page.goto(site.url)
    page.get_by_role("link", name="o-1").click()
    expect(page.get_by_role("button", name="not done (attempt 1)")).to_be_visible()
    not_done_until_parked_again(run)
    expect(page.get_by_role("alert")).to_contain_text("another attempt since you opened")
    expect(page.get_by_role("button", name="(attempt 2)")).to_have_count(0)
    page.get_by_role("link", name="Load it again").click()
    expect(page.get_by_role("button", name="not done (attempt 2)")).to_be_visible()
