"""Whatever is on the broker either parses or is malformed, and data never becomes an address."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagas.runtime.remote.envelopes import (
    MAX_LIST,
    MAX_LIST_SIZE,
    Address,
    Command,
    Malformed,
    Request,
    Response,
    in_lists,
    parse,
    parse_list,
)

ADDRESS = {
    "run_id": "00000000-0000-7000-8000-000000000001",
    "saga": "order",
    "operation": "room[1].compensate",
    "lookup": False,
    "number": 1,
}
SAID = {"outcome": "done", "reason": "", "value": "1", "after": None, "emits": ""}
REPORT = {"kind": "report", "address": ADDRESS, "token": "0" * 16, "key": 0, "said": SAID}
REQUEST = {"id": "0" * 16, "respond_to": "sagas.responses." + "0" * 16, "body": REPORT}
names = st.sampled_from([*ADDRESS, "address", "data", "__type__", "__value__"]) | st.text()
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
)


def places(data, path=()):
    yield path
    for name, value in data.items() if isinstance(data, dict) else ():
        yield from places(value, (*path, name))


def replaced(data, path, value):
    return data | {path[0]: replaced(data[path[0]], path[1:], value)} if path else value


@given(st.dictionaries(names, anything))
def test_data_crosses_unchanged_and_cannot_overwrite_the_address(data):
    command = parse(Command, Command(address=Address(**ADDRESS), data=data).model_dump_json())
    assert (dict(command.address), json.dumps(command.data)) == (ADDRESS, json.dumps(data))


@given(st.sampled_from(list(places(REQUEST))), anything)
def test_a_request_with_any_part_replaced_is_malformed_or_within_bounds(path, value):
    with suppress(Malformed):
        request = parse(Request, json.dumps(replaced(REQUEST, path, value)))
        assert request.respond_to.startswith("sagas.responses.")
        assert 0 <= (request.body.said.answer.after or 0) < 1e9
        assert parse(Request, request.model_dump_json()) == request


@given(st.sampled_from([Command, Request, Response]), st.binary() | st.text() | st.none())
def test_noise_is_malformed_and_is_not_quoted(kind, noise):
    with pytest.raises(Malformed) as refusal:
        parse(kind, noise)
    assert (refusal.value.args, refusal.value.__context__) == ((), None)


@given(st.dictionaries(names, anything), st.binary().filter(lambda noise: b"\n" not in noise))
def test_a_malformed_item_spoils_no_other(data, noise):
    line = Command(address=Address(**ADDRESS), data=data).model_dump_json().encode()
    commands, malformed = parse_list(Command, b"\n".join([line, noise, line]))
    assert ([json.dumps(each.data) for each in commands], malformed) == ([json.dumps(data)] * 2, 1)


@given(st.lists(st.sampled_from([1, 1, 1, 100_000, 300_000]), max_size=20), st.integers(0, 250))
def test_a_list_is_bounded_and_a_large_item_goes_alone(sizes, small):
    lines = ["x" * size for size in [1] * small + sizes]
    lists = list(in_lists(lines))
    assert [line for each in lists for line in each] == lines
    assert all(0 < len(each) <= MAX_LIST for each in lists)
    assert all(len("\n".join(each)) <= MAX_LIST_SIZE for each in lists if len(each) > 1)
