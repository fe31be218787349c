"""A repair reaches the attempt and the runs that the operator saw, and no others."""

import os
import pty
import select
import shlex
import subprocess
import sys
from urllib.parse import quote, urlencode

import pytest
from flask import Flask

import sagas
from sagas.contrib.flask import Access, dashboard
from tests.apps import shapes
from tests.operators.conftest import TOKENS, Dashboard, cli, not_done_until_parked_again, parked
from tests.support.cluster import ROOT, SHIPPED, reaches
from tests.support.forms import form_in
from tests.support.waiting import until

KEYS = ["a", "a/", "/a", "a//b", "a/cancel", "a/signals", "a/signals/b", "a%2Fcancel", "x?y#z é+ "]


@pytest.fixture
def embedded(make_cluster):
    return make_cluster("sqlite", "folder", **TOKENS)


def states(*runs):
    return [run.status().state for run in runs]


def test_no_interface_sends_a_third_charge_on_an_answer_about_the_first(cluster):
    run, site = parked(cluster), Dashboard(cluster)
    page = f"/runs/{run.id}"

    def command():
        ways = cli("show --json o-1")["parked"][0]["ways_out"]
        [found] = (way["command"] for way in ways if way["outcome"] == "not-done")
        return shlex.join(shlex.split(found)[1:])

    def submit(form):
        return site(page, urlencode(form), Content_Type="application/x-www-form-urlencoded")

    printed, form = command(), form_in(site(page).text, outcome="not-done")
    not_done_until_parked_again(run)

    assert "is 2, not 1" in cli(printed, code=1)
    assert "--attempt 2" in cli("resolve o-1 charge not-done", code=1)
    for more in ({"reason": "none there"}, {"reason": " "}, {"reason": "x", "value": "{"}):
        assert "is 2, not 1" in submit(form | more).text
    assert "not the number" in submit(form | {"reason": "x", "attempt": ""}).text
    body = {"operation": "charge", "outcome": "not-done"}
    for more, status in (({}, 409), ({"attempt": 1}, 409), ({"attempt": "2"}, 422)):
        assert site(f"/api{page}/resolve", body | more).status == status
    assert (
        "attempt"
        in site("/api/openapi.json").json["components"]["schemas"]["Resolution"]["properties"]
    )
    with pytest.raises(sagas.Refused, match="is 2, not 1"):
        run.resolve("charge", sagas.Rejected("none there"), "why", "ann", attempt=1)
    with pytest.raises(sagas.InvalidInput):
        run.resolve("charge", sagas.NotDone(), attempt="2")
    assert len(cluster.provider.requests("o-1", "charge")) == 2

    assert command().endswith("not-done --attempt 2")
    fresh = form_in(site(page).text, outcome="not-done") | {"reason": "none there either"}
    assert "another reason" in submit(fresh | {"cause": "failed"}).text
    until(lambda: submit(fresh).status == 303)
    reaches(run, "completed")
    assert cluster.provider.ledger("o-1") == SHIPPED


@pytest.mark.parametrize(
    ("typed", "state"), [("y\n", "failed"), ("\n", "started"), ("\x04", "started")]
)
def test_a_bulk_cancel_asks_and_takes_only_what_it_counted(embedded, typed, state):
    counted = [embedded.start("plain", key) for key in ("o-1", "o-2")]
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "sagas", "-A", embedded.module, "cancel", "--saga", "plain"]
    options = {"stdin": terminal, "stderr": subprocess.PIPE, "cwd": ROOT, "env": embedded.env()}
    with subprocess.Popen(command, **options) as process:
        try:
            assert select.select([process.stderr], [], [], 60)[0]
            assert b"Cancel 2 runs?" in process.stderr.read1()
            later = embedded.start("plain", "later")
            os.write(keyboard, typed.encode())
            assert process.wait(60) == (state == "started")
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert states(*counted, later) == [state, state, "started"]


def test_without_a_terminal_a_bulk_cancel_needs_yes(embedded):
    run = embedded.start("plain")
    for line in ("cancel --saga plain", "cancel --all", "cancel --older-than 0s"):
        assert "would cancel 1 run, and there is no terminal" in cli(line, code=1)
    assert "1 of 1 runs would be cancelled" in cli("cancel --all --dry-run")
    assert states(run) == ["started"]
    assert "1 of 1 runs were cancelled" in cli("cancel --saga plain --yes")


def test_an_empty_value_never_stands_for_any(embedded):
    run, site = embedded.start("plain"), Dashboard(embedded)
    take_a_run = ("cancel --saga plain --yes", "retry --saga plain", "show", "erase", "diagram")
    take_a_value = [
        *("subscribers", "list --before", "show o-1 --saga", "cancel o-1 --saga"),
        *(
            f"{command} --{name}"
            for command in ("list", "retry --all", "cancel --state started --yes")
            for name in ("saga", "step", "search")
        ),
    ]
    filters = ("state", "saga", "step", "key", "search", "older_than", "newer_than")
    for blank in ("", " "):
        for line in take_a_run:
            assert "the run must not be empty" in cli(line, blank, code=1)
        for line in take_a_value:
            assert "must not be empty" in cli(line, blank, code=2)
        # The port is wrong too, so that nothing can ever listen on every interface.
        assert "must not be empty" in cli("dashboard --host", blank, "--port", "-1", code=2)
        for line in ("prune --older-than", "cancel --all --yes --newer-than", "pause plain"):
            cli(line, blank, code=1)
        for name in (*filters, "before"):
            assert site(f"/api/runs?{urlencode({name: blank})}").status == 422, name
        assert site(f"/api/groups?saga=plain&saga={quote(blank)}").status == 422
        assert site(f"/api/runs/{quote(blank)}").status == 422
        assert site(f"/api/runs/{quote(blank)}/cancel", {}).status == 422
        assert run.id in site(f"/runs?{urlencode(dict.fromkeys(filters, blank))}").text
    assert run.id in site("/runs/").text
    assert states(run) == ["started"]


def test_a_run_argument_names_one_run_or_none(embedded):
    plain, keyed = (embedded.start(saga, "o-1") for saga in ("plain", "keyed"))
    about_plain = embedded.start("keyed", plain.id)
    assert "several runs" in cli("cancel o-1", code=1)
    assert "no run has" in cli("cancel o-", code=1)
    assert "no run of plain has" in cli(f"cancel {keyed.id} --saga plain", code=1)
    assert "give either RUN" in cli(f"cancel {plain.id} --newer-than 0s", code=2)
    cli(f"cancel {plain.id} --saga keyed")
    assert states(plain, keyed, about_plain) == ["started", "started", "failed"]

    cli("cancel o-1 --saga plain")
    cli(f"erase {plain.id}")
    assert "several runs" in cli("cancel o-1", code=1)
    assert states(keyed) == ["started"]


def test_a_key_may_hold_any_character_of_a_url(embedded):
    runs, site = {key: embedded.start("plain", key) for key in KEYS}, Dashboard(embedded)
    assert site("/api/runs/a%2Fcancel", {}).status == 405
    for key, run in runs.items():
        path = f"/runs/{quote(key, safe='')}"
        assert (
            site(f"/api{path}").json["id"] == site(f"/api/runs/{quote(key)}").json["id"] == run.id
        )
        assert f"Run <code>{run.id}" in site(path).text
        assert form_in(site(path, token=None).text)["next"] == path
        assert site(f"/api{path}/cancel", {}).json["id"] == run.id
        assert site(f"/api{path}/erase", {}).status == 200
        assert run.status().pruned


def test_a_path_that_arrives_decoded_and_fits_two_runs_is_refused(embedded):
    saga = shapes.saga("asks", shapes.step("first"))
    saga.signal("cancel")
    short, app = saga.start({"order_id": "a"}), Flask(__name__)
    long, other = (saga.start({"order_id": key}) for key in ("a/signals", "a//b/"))
    app.register_blueprint(dashboard(lambda: Access("ann")), url_prefix="/ops")

    def post(path):
        return app.test_client().post(
            f"/ops/api/runs/{path}",
            headers={"Authorization": "Bearer repair-token"},
            environ_overrides={"RAW_URI": "", "REQUEST_URI": ""},
        )

    assert post("a%2Fsignals/cancel").status_code == 409
    assert not any(each.by for run in (short, long) for each in run.status().history)
    assert post(f"{short.id}/signals/cancel").json["changed"]
    assert post("a%2F%2Fb%2F/cancel").json["id"] == other.id
