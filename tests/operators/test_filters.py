"""Filters and keys, as people type them."""

import re
from html import unescape
from math import inf
from urllib.parse import urlencode
from uuid import UUID

import pytest
from flask import Flask
from pydantic import BaseModel

import sagas
from sagas.contrib.flask import Access, dashboard
from tests.operators.conftest import TOKENS, Dashboard, cli

CUSTOMER = UUID("0af7651a-16cd-43dd-8448-eb211c80319c")


class Invoice(BaseModel):
    tenant: str = "acme"
    number: str = "o-1"
    customer: UUID | None = None
    limit: float = 0


def invoices(name="invoice", key=("tenant", "number")):
    saga = sagas.Saga(name, input=Invoice, key=key, labels=["customer"])
    saga.step(name="post")(lambda: None)
    return saga


def listed(*options):
    return {each["id"] for each in cli("list --json", *options)["runs"]}


@pytest.fixture
def embedded(make_cluster):
    return make_cluster("sqlite", "folder", **TOKENS)


def test_a_misspelt_filter_is_refused_and_never_means_every_run(embedded):
    run, site = embedded.start("plain"), Dashboard(embedded)
    for path in ("/api/runs", "/api/groups", "/api/repairs/cancel", "/repairs/cancel"):
        answer = site(f"{path}?state=started&sga=keyed")
        assert answer.status == 422, path
        assert re.search("'sga' is not a parameter.*saga, search", unescape(answer.text)), path
    link = re.search(r'href="(/repairs/cancel[^"]*)"', site("/runs?sga=keyed").text)
    assert link is None or site(unescape(link[1])).status == 422
    assert site("/api/repairs/cancel?saga=keyed", {"ids": [run.id]}).status == 422
    assert site("/api/runs/o-1/cancel?dry_run=1", {}).status == 422
    assert run.status().state == "started"


def test_a_label_is_read_as_it_was_stored_and_must_not_be_empty(embedded):
    saga = invoices()
    run, app = saga.start({"customer": CUSTOMER}), flask_client()
    typed = f"customer={str(CUSTOMER).upper()}"
    assert listed("--label", typed) == {run.id}
    assert app.get(f"/api/runs?{urlencode({'label': typed})}").json["total"] == 1
    for blank in ("", " "):
        said = "the label customer must not be empty"
        assert said in cli("list --label", f"customer={blank}", code=1)
        assert app.get(f"/api/runs?label=customer%3D{blank}").json["message"] == said
        with pytest.raises(sagas.InvalidInput, match=said):
            saga.runs(customer=blank)


def test_a_composite_key_is_found_by_its_parts(on_each_database):
    saga = invoices()
    first, _, slashed = saga.start_many({"number": n} for n in ("o-1", "o-17", "INV/7"))
    for typed in ("acme/o-1", "acme, o-1", "acme o-1", '["acme", "o-1"]'):
        assert listed("--key", typed) == {first.id}
        assert cli("show --json", typed)["id"] == first.id
    assert listed("--key", "acme/INV/7") == listed("--search", "acme/INV/") == {slashed.id}
    assert listed("--key", "acme") == listed("--key", "acme/o-") == set()
    assert flask_client().get("/api/runs?key=acme/o-1").json["total"] == 1

    plain = on_each_database.start("plain", "acme/o-1")
    assert listed("--key", "acme/o-1") == {first.id, plain.id}
    assert "several runs" in cli("cancel acme/o-1", code=1)


def test_every_filter_minds_case_on_both_databases(on_each_database):
    run = invoices().start({})
    typed = {"--step": "post", "--key": "acme/o-1", "--search": "o-1", "--saga": "invoice"}
    for option, text in typed.items():
        assert (listed(option, text), listed(option, text.upper())) == ({run.id}, set()), option
    assert listed("--label", "tenant=ACME") == listed("--step", "p_st") == set()
    assert listed("--search", run.id.upper()) == {run.id}


def test_the_saga_tells_two_runs_of_one_key_apart(embedded):
    plain, keyed = (embedded.start(saga, "o-1") for saga in ("plain", "keyed"))
    for line in ("signal o-1 go", "resolve o-1 ship done"):
        assert "several runs" in cli(line, code=1)
        assert "several runs" not in cli(f"{line} --saga keyed", code=1)
    cli("cancel --all --yes")
    assert "several runs" in cli("erase o-1", code=1)
    cli("erase o-1 --saga keyed")
    assert (plain.status().pruned, keyed.status().pruned) == (False, True)


def test_the_command_lines_json_is_strict(embedded):
    run = invoices().start({"limit": inf})
    assert cli(f"show {run.id} --payloads --json")["payloads"]["input"]["limit"] == "Infinity"


def flask_client():
    """The site in this process, which has the sagas that a test defines."""
    app = Flask(__name__)
    app.register_blueprint(dashboard(lambda: Access("ann")))
    return app.test_client()
