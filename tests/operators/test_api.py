import re
from urllib.parse import quote, urlencode

from flask import Flask, request
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from sagas.contrib.flask import Access, dashboard
from tests.across.conftest import Services
from tests.operators.conftest import HOSTILE, TOKENS, Dashboard, fill
from tests.support.cluster import ROOT, reaches
from tests.support.waiting import until

FORM = {"Content_Type": "application/x-www-form-urlencoded"}


def test_another_language_starts_reads_replies_and_repairs(make_cluster):
    cluster = make_cluster(kind=Services, **TOKENS)
    api, start = Dashboard(cluster), {"saga": "webhook", "input": {"order_id": "o-1"}}
    assert api("/health", token=None).status == 503
    cluster.worker(pool="threads")
    created, again = api("/api/runs", start), api("/api/runs", start)
    assert (created.status, again.status, again.json["id"]) == (201, 200, created.json["id"])
    path = f"/api/runs/{created.json['id']}"
    until(lambda: api(path).json["steps"][0]["state"] == "accepted")
    reply = {"key": api(path).json["steps"][0]["idempotency_key"], "outcome": "done", "result": 7}
    assert api("/api/replies", reply | {"result": "x"}).status == 422
    assert [api("/api/replies", reply).json["changed"] for _ in range(2)] == [True, False]
    until(lambda: api("/api/runs/o-1").json["state"] == "completed")
    assert api(f"{path}?payloads=true").json["payloads"]["results"]["charge"] == 7
    assert api(f"{path}/cancel", {}).json == {
        "error": "Refused",
        "message": "the run has already completed",
    }
    assert api("/api/sagas/webhook/operations/ship/pause", {"by": "ann"}).status == 200
    assert api("/api/overview").json["paused"]["sagas.webhook.ship"]["by"] == "ann (token)"
    assert api("/api/sagas/webhook/operations/ship/resume", "").status == 200
    until(lambda: api("/health", token=None).status == 200)

    for where, body, status in (
        ("/api/runs", start | {"input": {"order_id": "o-1", "cents": 1}}, 409),
        ("/api/runs", start | {"input": {"order_id": "o-2", "cents": "tok_4242"}}, 422),
        ("/api/runs", start | {"saga": "none"}, 404),
        ("/api/runs", {"input": {}}, 422),
        ("/api/runs", "tok_4242", 400),
        ("/api/runs", "[" * 100_000, 400),
        ("/api/runs", '{"saga": ' + "1" * 5000 + "}", 400),
        (f"{path}/signals/none", {}, 409),
        ("/api/runs/%00%ff", None, 404),
        ("/api/runs?limit=0", None, 422),
        ("/api/runs?state=parked", None, 422),
        ("/api/runs?search=%00&before=%00&saga=%00", None, 200),
        ("/api/none", None, 404),
    ):
        answer = api(where, body)
        assert (answer.status, "tok_4242" in answer.text) == (status, False), (where, answer.text)
    assert api("/api/runs", "", Content_Length="9000000").status == 413
    assert len(api("/api/runs").json["runs"]) == 1
    document = api("/api/openapi.json").json
    validate(document)
    assert "/api/runs/{run}/resolve" in document["paths"]


def test_who_may_do_what(cluster):
    runs, site = fill(cluster), Dashboard(cluster)
    path = f"/runs/{runs['stuck-1'].id}"
    assert site.url.startswith("http://127.0.0.1:")
    for where in ("/", "/runs", path, f"/api{path}", "/api/runs", "/metrics", "/api/openapi.json"):
        statuses = [site(where, token=token).status for token in (None, "wrong", "reading-token")]
        assert statuses == [401, 401, 200], where
    assert site(f"/api{path}/retry", {}, "reading-token").status == 403
    for where in (path, f"/api{path}"):
        assert "Private Lane" not in site(where).text
        assert site(f"{where}?payloads=1", token="reading-token").status == 403
        shown = site(f"{where}?payloads=1").text
        assert ("Private Lane" in shown, "tok_4242" in shown) == (True, False)
    assert "<dialog" not in site(path, token="reading-token").text
    for where in (
        "/",
        f"/runs?search={quote(HOSTILE)}",
        f"/runs/{runs[HOSTILE].id}",
        f"/runs/x{quote(HOSTILE)}",
    ):
        assert ("<img src=x" in site(where).text, "&lt;img src=x" in site(where).text) == (
            False,
            True,
        )

    login = site("/login", "token=repair-token&next=//elsewhere", None, **FORM)
    assert login.headers["Location"] == "/"
    cookies = "; ".join(each.partition(";")[0] for each in login.headers.get_all("Set-Cookie"))
    assert "repair-token" not in cookies
    csrf = re.search(r'name="csrf" value="(\w+)"', site(path, token=None, Cookie=cookies).text)[1]

    def retry(csrf, reason="fixed", **headers):
        form = urlencode({"verb": "retry", "reason": reason, "csrf": csrf})
        return site(path, form, None, Cookie=cookies, **FORM, **headers).status

    assert retry("") == retry("wrong") == retry(csrf, Origin="http://127.0.0.1:1") == 403
    assert retry(csrf, Sec_Fetch_Site="same-site") == 403
    assert site(f"/api{path}/retry", {}, None, Cookie=cookies).status == 403
    assert (retry(csrf, reason=" "), runs["stuck-1"].status().state) == (409, "manual_intervention")
    assert retry(csrf) == 303
    reaches(runs["stuck-1"], "failed")
    assert "repair-token" not in site.process.output


def test_metrics_and_the_alerts_that_use_them(cluster):
    fill(cluster)
    site = Dashboard(cluster)

    def samples():
        families = text_string_to_metric_families(site("/metrics").text)
        return {
            (each.name, *sorted(each.labels.values())): each.value
            for family in families
            for each in family.samples
        }

    until(lambda: samples().get(("sagas_attempt_duration_seconds_count", "charge", "plain")) == 6)
    found = samples()
    assert found["sagas_attempts_total", "charge", "plain", "unknown"] == 2
    assert found["sagas_runs", "manual_intervention"] == 4
    assert found["sagas_oldest_parked_seconds",] > 0
    assert found["sagas_last_sweep_seconds",] < float("inf")
    alerted = set(re.findall(r"sagas_\w+", (ROOT / "examples/alerts.yml").read_text()))
    assert len(alerted) >= 4
    assert all(f"# TYPE {name} " in site("/metrics").text for name in alerted)


def test_mounted_in_flask_behind_the_apps_own_login(cluster):
    run, app = cluster.start("plain"), Flask(__name__)
    users = {"ann": Access("ann", may_repair=True), "bo": Access("bo")}
    app.register_blueprint(
        dashboard(lambda: users.get(request.headers.get("X-User"))), url_prefix="/ops/sagas"
    )
    client, path = app.test_client(), f"/ops/sagas/runs/{run.id}"
    assert client.get("/ops/sagas/").status_code == 401
    assert client.post("/ops/sagas/login", data={"token": "repair-token"}).status_code == 401
    assert client.get(
        "/ops/sagas/api/runs", headers={"Authorization": "Bearer reading-token"}
    ).json["runs"]
    assert f'href="{path}"' in client.get("/ops/sagas/runs", headers={"X-User": "bo"}).text
    csrf = client.get_cookie("sagas_csrf", path="/ops/sagas").value
    form = {"verb": "cancel", "reason": "typo", "csrf": csrf, "by": "someone else"}
    assert client.post(path, data=form, headers={"X-User": "bo"}).status_code == 403
    assert client.post(path, data=form, headers={"X-User": "ann"}).location == path
    assert [each.by for each in run.status().history if each.by] == ["ann"]
