"""The dashboard under real servers, behind nginx, and beside Flower."""

import logging
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from sagas import ConfigurationError
from sagas.console.web.server import _without_address
from sagas.contrib.wsgi import dashboard
from tests.operators.conftest import TOKENS, Dashboard
from tests.operators.hosts import MOUNTED, STANDALONE, TOKEN, Host, cancel
from tests.support.processes import free_port
from tests.support.servers import Nginx
from tests.support.waiting import until
from tests.support.web import fetch

KEYS = ["a", "INV/2027/1", "a/", "/a", "a//b", "a/cancel", "5%30?# +", "é", "заказ/注文 🧾"]


@pytest.mark.parametrize("kind", STANDALONE + MOUNTED)
def test_behind_a_proxy_with_a_prefix(cluster, browser, kind):
    host, page = Host(cluster, kind, prefix="/ops"), browser.new_page()
    with Nginx("/ops", host.port, strips=kind == "django-asgi") as proxy:
        host.reach_at(proxy.port)
        runs = {key: host.start(key) for key in KEYS}
        assert host("/api/runs/a%2Fcancel", {}).status == 405  # not the run `a`, and a verb
        for key, run in runs.items():
            name = quote(key, safe="")
            assert host(f"/api/runs/{name}").json["id"] == run
            assert host(f"/api/runs/{quote(key)}").json["id"] == run
            assert host(f"/api/runs?key={name}").json["runs"][0]["id"] == run
            assert run in host(f"/runs/{name}").text
        assert host(f"/api/runs/{quote('é')}/cancel", {}).json["id"] == runs["é"]
        assert host(f"/runs/{quote('нет')}").status == host("/runs/%FF%0A").status == 404
        assert host("/api/openapi.json").json["servers"] == [{"url": host.base}]
        assert host("/metrics").status == 200

        page.goto(f"{host.url}runs/{quote(KEYS[-1], safe='')}")
        host.log_in(page)
        expect(page.get_by_role("heading", level=1)).to_contain_text(KEYS[-1])
        answers = []
        page.on("response", answers.append)
        cancel(page, "recalled")
        expect(page.locator("h1 .badge")).to_have_text("failed")
        page.get_by_role("link", name="Overview").click()
        page.get_by_role("button", name="Log out").click()
        expect(page).to_have_url(f"{host.url}login")
        assert [each.url for each in answers if each.status >= 400] == []
        assert all(each.url.startswith(host.url) for each in answers)
        ours = [each for each in page.context.cookies() if each["name"].startswith("sagas_")]
        assert [(each["name"], each["path"]) for each in ours] == [("sagas_csrf", host.base)]


def test_the_server_is_waitress_which_logs_no_address_and_stops_when_told(make_cluster):
    site = Dashboard(make_cluster("sqlite", "folder", **TOKENS))
    answer = site(f"/?token={TOKEN}", token=None, X_Forwarded_Proto="https")
    assert answer.headers["Server"] == "waitress"
    assert "Secure" in answer.headers["Set-Cookie"]
    assert site("/runs/a-private-key").status == 404
    assert site.process.stop() == 0
    assert site.process.output == f"Dashboard: {site.url}\n"
    record = logging.makeLogRecord({"msg": "Client disconnected while serving /runs/a-private-key"})
    assert (_without_address(record), record.getMessage()) == (True, "Client disconnected")


def test_the_wsgi_app_needs_a_token(make_cluster):
    with pytest.raises(ConfigurationError, match="set saga_dashboard_token"):
        dashboard(make_cluster("sqlite", "folder").app)


def test_the_django_shop_has_the_admin(cluster, browser):
    host, page, answers = Host(cluster, "django-wsgi"), browser.new_page(), []
    host.start("o-1")
    page.on("response", answers.append)
    page.goto(f"http://127.0.0.1:{host.port}/admin/sagas/run/")
    host.log_in(page)
    expect(page.get_by_role("link", name="o-1")).to_be_visible()
    assert {each.status for each in answers if "/static/admin/" in each.url} <= {200, 304}
    assert any(each.url.endswith("/base.css") for each in answers)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_each_attempt_links_to_its_page_in_flower(make_cluster, browser, broker):
    port = free_port()
    cluster = make_cluster(broker=broker, saga_flower_url=f"http://127.0.0.1:{port}/flower/")
    cluster.provider.script("charge", "o-1", "lose_reply")
    cluster.provider.script("ship", "o-1", "reject")
    options = ("--address=127.0.0.1", f"--port={port}", "--url-prefix=flower")
    cluster.celery("flower", *options, FLOWER_UNAUTHENTICATED_API="1")
    cluster.worker("--task-events", pool="threads")
    until(lambda: any((fetch(port, "/flower/api/workers?status=1")[1] or {}).values()))
    run, site, page = cluster.start("reconciled"), Dashboard(cluster), browser.new_page()
    assert run.wait(60).state == "failed"

    page.goto(site.url)
    page.goto(f"{site.url.partition('?')[0]}runs/{run.id}")
    links = set(page.locator("a[href*='/task/']").evaluate_all("all => all.map(a => a.href)"))
    assert len(links) == 6  # three steps, a lookup and two compensations
    for link in links:
        until(lambda: page.request.get(link).ok)  # noqa: B023
        page.goto(link)
        operation = re.fullmatch(rf".*/{run.id}:(.*):1", link)[1]
        expect(page.locator("body")).to_contain_text(f"sagas.reconciled.{operation}")
