"""A message from the broker is obeyed or dropped, and costs no other message or run anything."""

import json
import math
from decimal import Decimal
from secrets import token_hex

import pytest
from celery import Celery
from hypothesis import strategies as st

from sagas import InvalidInput
from sagas.core.keys import task_name
from sagas.runtime import headers
from sagas.runtime.messages import WAKE_TASK
from sagas.runtime.remote.batch import Batch
from sagas.runtime.remote.envelopes import Command, Request, Response, parse, parse_list
from tests.across.test_envelopes import ADDRESS, REQUEST, SAID
from tests.fuzz.inputs import damaged, fuzzed, nested, with_a_part_replaced

ENVELOPES = [
    (Command, {"address": ADDRESS, "data": {"a": [1]}, "headers": "{}", "carry": "1"}),
    (Request, REQUEST),
    (Response, {"id": "0" * 16, "changed": True, "error": ["NotFound", "no run"]}),
]


@fuzzed(80, sample=st.sampled_from(ENVELOPES), data=st.data())
def test_a_damaged_line_is_counted_and_its_neighbours_are_read(sample, data):
    kind, good = sample[0], json.dumps(sample[1])
    line = data.draw(damaged(good))
    items, malformed = parse_list(kind, "\n".join([good, line, good]))
    assert items[0] == items[-1] == kind.model_validate_json(good)
    assert len(items) + malformed == 3 + line.count("\n")
    for written in (each.model_dump_json() for each in items):
        assert parse(kind, written).model_dump_json() == written


def test_a_message_of_nothing_but_noise_is_dropped():
    for noise in ("[" * 10**6, '{"a":' * 10**5, "9" * 10**6, b"\xff" * 10**6):
        assert parse_list(Request, noise) == ([], 1)
    assert parse_list(Request, "\n" * 10**4) == ([], 10**4 + 1)


@fuzzed(30, is_a_wakeup=st.booleans(), data=st.data())
def test_a_task_message_with_other_arguments_repeats_and_loses_no_step(shop, is_a_wakeup, data):
    run, task = shop.saga.start({"key": shop.new_key()}), task_name("basket", "charge")
    good = ["celery", task, 300, True, 0] if is_a_wakeup else ["RUN", "charge", 1]
    odd = data.draw(with_a_part_replaced(good).filter(lambda each: isinstance(each, list)))
    args = [run.id if each == "RUN" else each for each in odd]
    shop.receive(WAKE_TASK if is_a_wakeup else task, args)
    shop.work()
    assert run.status().steps["charge"].attempts == 1


def test_a_wakeup_with_impossible_numbers_is_dropped_and_not_passed_on(shop, caplog):
    for timeout, hops in [(10**400, 0), (math.nan, 0), (1, math.inf), (1, -(10**9))]:
        caplog.clear()
        shop.receive(WAKE_TASK, ["celery", "sagas.other.step", timeout, True, hops])
        assert caplog.messages == [f"dropped a malformed message for {WAKE_TASK}"]
        assert shop.cluster.backlog() == 0


def test_task_headers_past_a_limit_are_refused():
    app = Celery(set_as_current=False, fixups=[])
    for value in (nested(60, lambda each: [each, each]), nested(5000)):
        with pytest.raises(InvalidInput, match="limit of 16,384 bytes and 64 levels"):
            headers.capture(app, "task", "id", "celery", {"tenant": value})


RESULT = json.dumps({"ref": "r-1", "amount": "0.10", "cents": 10})
DONE = SAID | {"value": RESULT, "reason": "", "code": "", "data": None, "error": ""}
REJECTED = DONE | {"outcome": "rejected", "value": None, "data": '{"why":[1]}'}
reports = st.one_of(
    damaged(RESULT).map(lambda value: DONE | {"value": value}),
    damaged(REJECTED["data"]).map(lambda data: REJECTED | {"data": data}),
    with_a_part_replaced(DONE),
    with_a_part_replaced(REJECTED),
)


def answered(shop, request):
    batch = Batch(shop.cluster.engine, [request])
    batch.decide()
    return batch.responses[request.id]


@fuzzed(50, said=reports)
def test_a_services_report_keeps_its_outcome_whatever_it_carries(shop, said):
    run = shop.remote.start({"key": shop.new_key()})
    address = ADDRESS | {"run_id": run.id, "saga": "billed", "operation": "bill"}
    claim = {"kind": "claim", "address": address, "token": token_hex(8), "guarded": False}
    assert answered(shop, parse(Request, json.dumps(REQUEST | {"body": claim}))).grant
    report = claim | {"kind": "report", "key": 0, "said": said}
    requests, _ = parse_list(Request, json.dumps(REQUEST | {"body": report}))
    for request in requests:
        assert answered(shop, request).error is None
    status = run.status()
    if not requests:
        assert status.state == "pending"
    elif said["outcome"] == "rejected":
        assert status.state == "failed"
    elif status.parked:
        assert [each.cause for each in status.parked] == ["unstorable"]
        assert said["value"] != RESULT or said["data"] is not None
    else:
        sent = json.loads(said["value"])
        assert status.result("bill").ref == sent["ref"]
        assert status.result("bill").amount == Decimal(str(sent["amount"]))
