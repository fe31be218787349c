import json
import re
import shlex
from contextlib import suppress
from http.client import HTTPConnection
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from sagas import NotDone, Refused
from sagas.console.cli import hosted
from sagas.runtime import registry
from tests.support.cluster import reaches
from tests.support.waiting import until

TOKENS = {"saga_dashboard_token": "repair-token", "saga_dashboard_read_token": "reading-token"}
HOSTILE = "<img src=x onerror=alert(1)>'\"%_"


def cli(line, *more, code=0):
    """In this process, on the installed app. With --json it gives the data."""
    runner = CliRunner()
    runner.mix_stderr = "--json" not in line  # for click 8.1; later versions keep both
    result = runner.invoke(hosted(), [*shlex.split(line), *more], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def fill(cluster):
    """Runs that have completed, failed and parked in two ways. Returns them by key."""
    provider = cluster.provider
    for order in ("lost-1", HOSTILE):
        provider.script("charge", order, "lose_reply")
    for order in ("stuck-1", "stuck-2", "declined"):
        provider.script("ship", order, "reject")
    for order in ("stuck-1", "stuck-2"):
        provider.script("refund", order, "reject")
    orders = ("good", "declined", "lost-1", HOSTILE, "stuck-1", "stuck-2")
    runs = {order: cluster.start("plain", order) for order in orders}
    cluster.worker(pool="threads")
    until(lambda: cluster.sql("SELECT count(*) FROM sagas_runs WHERE due_at IS NULL") == [(6,)])
    return runs


def parked(cluster):
    """A run whose first two charges never reach the provider. It is parked after the first."""
    cluster.provider.script("charge", "o-1", "drop", "drop")
    cluster.worker(pool="threads")
    run = cluster.start("plain")
    reaches(run, "manual_intervention")
    return run


def not_done_until_parked_again(run):
    def accepted():
        with suppress(Refused):  # until it is quiet
            return run.resolve("charge", NotDone(), attempt=1)

    until(accepted)
    assert reaches(run, "manual_intervention").parked[0].attempt == 2


class Client:
    """Asks the site at `url`."""

    def __call__(self, path, body=None, token="repair-token", **headers):
        root = urlsplit(self.url)
        connection, path = HTTPConnection(root.netloc, timeout=30), root.path.rstrip("/") + path
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = "json" in response.headers.get("Content-Type", "")
        data = json.loads(text) if is_json else None
        return SimpleNamespace(
            status=response.status, text=text, headers=response.headers, json=data
        )


class Dashboard(Client):
    def __init__(self, cluster):
        process = cluster.spawn("sagas", "dashboard", "--port", 0)
        until(lambda: process.said("Dashboard: "))
        self.process, self.url = process, re.search(r"http://\S+", process.output)[0]


@pytest.fixture
def browser():
    from tests.support.chromium import launched  # `make test-floors` lacks playwright

    with launched() as chromium:
        yield chromium


@pytest.fixture(autouse=True)
def no_other_tests_sagas():
    with patch.dict(registry.sagas, clear=True):
        yield


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(**TOKENS)


@pytest.fixture
def on_each_database(make_cluster, database):
    return make_cluster(database, **TOKENS)
