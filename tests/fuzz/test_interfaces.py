"""The API, the forms and the commands do what was asked, or say why not and change nothing."""

import json
import zlib
from base64 import urlsafe_b64encode
from decimal import Decimal
from urllib.parse import quote, urlencode

from click.testing import CliRunner
from hypothesis import strategies as st
from markupsafe import escape

from sagas.console.cli import hosted
from tests.fuzz.inputs import any_text, damaged, fuzzed, text, with_a_splice
from tests.fuzz.shop import Receipt

RECEIPT = {"ref": "r-1", "amount": 12.5, "cents": 1250}
RESOLUTION = {"operation": "charge", "outcome": "done", "reason": "paid", "by": "ann", "attempt": 1}
REPLY = {"key": "KEY", "reason": "", "id": "evt-1"}
BODIES = [
    ("/api/runs", {"saga": "basket", "input": {"key": "NEW", "customer": "c", "note": 1}}),
    ("/api/runs/RUN/resolve", RESOLUTION | {"result": RECEIPT}),
    ("/api/runs/RUN/signals/approved", {"value": RECEIPT, "by": "ann"}),
    ("/api/runs/RUN/cancel", {"reason": "asked", "by": "ann"}),
    ("/api/repairs/cancel", {"ids": ["RUN"], "reason": "asked", "dry_run": True}),
    ("/api/replies", REPLY | {"outcome": "done", "result": RECEIPT}),
    ("/api/replies", REPLY | {"outcome": "rejected", "code": "no", "data": {"why": [1]}}),
    ("/api/replies", REPLY | {"outcome": "try-again", "after": 0}),
]
requests = st.sampled_from(BODIES).flatmap(
    lambda each: st.tuples(st.just(each[0]), damaged(json.dumps(each[1])))
)
FILTERS = {
    "state": "pending",
    "saga": "basket",
    "step": "charge",
    "label": "customer=c-1",
    "older_than": "1h",
    "newer_than": "2d",
    "since": "2030-12-31",
    "cause": '["charge",""]',
    "until": "2030-12-31T23:59Z",
    "limit": "5",
    "search": "wait",
    "key": "waiting-0",
    **dict.fromkeys(("before", "waiting_for"), "sagas.basket.charge"),
}
some_filters = st.lists(
    st.sampled_from(list(FILTERS)).flatmap(
        lambda name: st.tuples(st.just(name), any_text | with_a_splice(FILTERS[name]))
    ),
    max_size=2,
)


def in_bytes(given):
    return given.encode(errors="surrogatepass")


def command(*arguments, input=None):
    """Any error but click's own, which prints a message, is raised."""
    return CliRunner().invoke(hosted(), arguments, input, catch_exceptions=False)


def check_is_a_refusal(response):
    assert response.status_code in (400, 404, 409, 413, 422), response.text
    assert not response.is_json or response.json["message"]


@fuzzed(45, sent=requests)
def test_api_bodies_and_webhook_replies(shop, sent):
    path, body = sent
    run = shop.run("parked" if "resolve" in path else "waiting")
    key, before = run.status().steps["charge"].idempotency_key, shop.stored()
    body = body.replace("RUN", run.id).replace("KEY", key).replace("NEW", shop.new_key())
    response = shop.ask(path.replace("RUN", run.id), data=in_bytes(body))
    if response.status_code >= 300:
        check_is_a_refusal(response)
        assert shop.stored() == before
    elif path == "/api/runs":
        given = json.loads(in_bytes(body))["input"]
        status = shop.cluster.run(response.json["id"]).status()
        assert {name: getattr(status.input, name, given[name]) for name in given} == given
    elif "dry_run" not in body:
        assert shop.stored() != before
        assert shop.ask(f"/api/runs/{run.id}?payloads=1").json["id"] == run.id


@fuzzed(40, given=some_filters, path=st.sampled_from(["/api/runs", "/api/groups", "/runs"]))
def test_filters_and_cursors_are_taken_or_refused(shop, given, path):
    query = urlencode([(name, in_bytes(value)) for name, value in given])
    response = shop.ask(f"{path}?{query}")
    if response.status_code != 200:
        check_is_a_refusal(response)
    assert "<b>bold" not in response.text or response.is_json


def test_a_filter_is_never_dropped_and_is_never_too_much_work(shop):
    for query, cause in [
        ("saga=basket&saga=other", "give saga only once"),
        ("&".join(f"label=customer={n}" for n in range(5000)), "limit of 20 labels"),
    ]:
        response = shop.ask(f"/api/runs?{query}")
        assert (response.status_code, cause in response.text) == (422, True), response.text
    run, spaced = shop.run("parked"), "a" + "%20" * 100_000 + "b"
    for query in (f"search={spaced}", f"key={spaced}"):
        assert shop.ask(f"/api/runs?{query}").json["runs"] == []
    assert shop.ask(f"/api/runs/{spaced}").status_code == 404
    [found] = shop.ask("/api/repairs/cancel?" + "state=manual_intervention&" * 5000).json["ids"]
    assert found == run.id


@fuzzed(10, key=text.filter(lambda key: key.strip() and key.isprintable()), customer=text)
def test_a_key_and_a_label_stay_text_and_find_their_run(shop, key, customer):
    key = f"{shop.new_key()}{key}"
    body = {"saga": "basket", "input": {"key": key, "customer": customer}}
    run_id = shop.ask("/api/runs", data=json.dumps(body)).json["id"]
    assert shop.cluster.run(run_id).status().input.customer == customer
    found = {"key": key} | ({"label": f"customer={customer}"} if customer.strip() else {})
    assert [each["id"] for each in shop.ask(f"/api/runs?{urlencode(found)}").json["runs"]] == [
        run_id
    ]
    assert shop.ask(f"/api/runs/{quote(key, safe='')}").json["key"] == key
    assert str(escape(key)) in shop.ask(f"/runs/{run_id}").text


FORM_TYPE = "application/x-www-form-urlencoded"
FORM = {
    "verb": "resolve",
    "operation": "charge",
    "outcome": "done",
    "attempt": "1",
    "seen": "0",
    "reason": "paid",
    "field.ref": "007",
    "field.amount": "0.10",
    "field.cents": "10",
}


@fuzzed(15, name=st.sampled_from([*FORM, "after", "by", "cause"]), value=any_text)
def test_a_form_with_any_field_changed(shop, name, value):
    run, form = shop.run("parked"), FORM | {name: value}
    before, sent = shop.stored(), urlencode({name: in_bytes(form[name]) for name in form})
    response = shop.ask(f"/runs/{run.id}", data=sent, content_type=FORM_TYPE)
    assert "<b>bold" not in response.text
    if response.status_code != 303:
        check_is_a_refusal(response)
        assert shop.stored() == before
    elif in_bytes(value) == value.encode(errors="replace"):
        typed = {name: form[f"field.{name}"] for name in Receipt.model_fields}
        cents = int(typed["cents"].strip().strip("\ufeff") or 0) if typed["cents"] != "true" else 1
        expected = Receipt(ref=typed["ref"], amount=Decimal(typed["amount"]), cents=cents)
        assert run.status().result("charge") == expected


PROGRESS = {
    "verb": "cancel",
    "left": ["RUN"],
    "changed": 0,
    "refused": {"a": ""},
    "previewed_at": 1,
}


@fuzzed(15, progress=damaged(json.dumps(PROGRESS)))
def test_the_form_of_a_bulk_repair_changes_only_the_runs_that_it_lists(shop, progress):
    run = shop.saga.start({"key": shop.new_key()})
    packed = zlib.compress(in_bytes(progress.replace("RUN", run.id)))
    form, before = {"reason": "asked", "counted": urlsafe_b64encode(packed).decode()}, shop.stored()
    response = shop.ask("/repairs/cancel", data=form)
    if response.status_code != 200:
        assert (response.status_code, "the form is damaged" in response.text) == (422, True)
    if response.status_code == 200 and "RUN" in json.loads(progress)["left"]:
        assert run.status().state == "failed"
    else:
        assert shop.stored() == before


PATHS = [
    *("/api/sagas/{}/operations/charge/pause", "/api/sagas/{}/operations/charge/resume"),
    *("/api/sagas/basket/operations/{}/pause", "/api/sagas/basket/operations/{}/resume"),
    *("/api/runs/{}/cancel", "/api/runs/RUN/signals/{}", "/resume/{}/charge"),
]


@fuzzed(4, name=st.just("\0") | any_text)
def test_an_unknown_name_in_a_path_is_refused(shop, name):
    run_id = shop.saga.start({"key": shop.new_key()}).id
    before, name = shop.stored(), quote(in_bytes(f"no{name}"), safe="")
    for path in PATHS:
        check_is_a_refusal(shop.ask(path.replace("RUN", run_id).format(name), data="{}"))
    assert shop.stored() == before


def test_a_command_is_refused_before_it_changes_or_looks_up_anything(shop):
    for words, cause in [
        (("start", "basket", '{"key": "k"}', "--timeout", "nan"), "--timeout must be between"),
        (("pause", "\udcff", "charge"), "there is no saga"),
        (("resume", "basket", "\udcff"), "has no paused operation"),
        (("subscribers", "flow", "--remove", "\udcff"), "has no subscriber"),
    ]:
        assert cause in command(*words).output
    assert list(shop.saga.runs()) == []


COMMANDS = [
    ("start", "basket", '{"key": "NEW"}', "--priority", "2"),
    ("start", "basket", '{"key": "NEW"}', "--timeout", "0"),
    ("list", "--search", "w", "--since", "2030-01-01", "--older-than", "1h", "--before", "RUN"),
    ("list", "--saga", "basket", "--label", "customer=c", "--key", "k", "--cause", '[""]'),
    ("show", "RUN", "--saga", "basket", "--history-page", "1"),
    ("resolve", "RUN", "charge", "done", "--result", json.dumps(RECEIPT), "--attempt", "1"),
    ("signal", "RUN", "approved", json.dumps(RECEIPT), "--by", "ann"),
    ("cancel", "RUN", "--reason", "asked"),
    ("resume", "basket", "charge"),
    ("pause", "basket", "nothing"),
    ("subscribers", "flow", "--remove", "old"),
    ("diagram", "basket"),
    ("prune", "--older-than", "90d", "--dry-run"),
]
PLACES = [(each, n) for each in COMMANDS for n in range(1, len(each)) if each[n][:2] != "--"]


@fuzzed(40, place=st.sampled_from(PLACES), data=st.data())
def test_a_command_with_any_argument_changed(shop, place, data):
    (words, index), run = place, shop.run("parked")
    if words[0] == "start" and index == 2:  # anything else would name a file
        new = data.draw(damaged(words[index]).filter(lambda given: given[:1] in ("{", "[")))
    elif words[index - 1] == "--timeout":  # a longer one would be waited out
        new = data.draw(st.sampled_from(["nan", "inf", "1e99", "-1", "soon"]))
    else:
        new = data.draw(any_text | with_a_splice(words[index]))
    new = new.replace("\0", "").replace("\ud800", "\udcff")  # as a process can be given them
    words = [*words[:index], new, *words[index + 1 :]]
    before = shop.stored()
    result = command(*(e.replace("RUN", run.id).replace("NEW", shop.new_key()) for e in words))
    assert "\x1b" not in result.output
    if result.exit_code and "has not ended" not in result.output:
        assert "Error: " in result.output
        assert shop.stored() == before


INPUT = '{"key": "NEW", "note": ["é", 0.1]}'


@fuzzed(
    20,
    content=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]).flatmap(
        lambda encoding: st.tuples(st.just(encoding), st.just(INPUT) | damaged(INPUT))
    ),
    piped=st.booleans(),
)
def test_an_input_file(shop, content, piped):
    (encoding, given), file = content, shop.cluster.folder / "input.json"
    given, before = given.replace("NEW", shop.new_key()), shop.stored()
    file.write_bytes(saved := given.encode(encoding, errors="replace"))
    result = command("start", "basket", *([] if piped else [str(file)]), input=saved)
    if result.exit_code:
        assert (
            "the input" in result.output or "the key" in result.output or "already" in result.output
        )
        assert shop.stored() == before
        assert content[1] != INPUT or "save it as UTF-8" in result.output
    else:
        status = shop.cluster.run(result.output.strip()).status()
        assert status.input.note == json.loads(saved.decode(encoding).removeprefix("\ufeff")).get(
            "note"
        )
