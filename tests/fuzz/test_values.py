"""Inputs and results: a good one reads back equal, and a bad one is refused for its cause."""

# ruff: noqa: PT017

import dataclasses
import json
import re
from collections import UserList, deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from functools import cache
from io import BytesIO
from ipaddress import IPv4Network
from itertools import count, repeat
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from cryptography.fernet import Fernet
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator, Json, SecretBytes, SecretStr, TypeAdapter

from sagas import InvalidInput, Rejected, Saga
from sagas.console.parsing import json_value
from sagas.definition import data as untyped
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.equality import reads_back
from sagas.definition.secrets import Keyring
from sagas.testing import Sandbox
from tests.fuzz.inputs import any_json, any_text, fuzzed, json_of, nested, text

STORAGE = ValueSettings(Keyring([Fernet.generate_key()]), 20_000)
TOO_LARGE, TOO_DEEP, TOO_LONG = "limit of 20,000 bytes", "limit of 64 levels", "limit of 4,300 dig"
PARIS = ZoneInfo("Europe/Paris")


class Access(Flag):
    READ = 1
    WRITE = 2


class Colour(Enum):
    RED = "red"


class Note(BaseModel):
    about: Any = None
    replies: list["Note"] = []


@dataclasses.dataclass
class Price:
    amount: Decimal


class Endless:
    def __iter__(self):
        return count()


_codecs = cache(lambda kind, _: Codec(kind, "it"))


def codec_of(kind):
    return _codecs(kind, repr(kind))  # unions in another order are equal, but validate otherwise


def read_back(kind, value, as_json=False):
    codec = codec_of(kind)
    stored = codec.encode(codec.validate(value, STORAGE, as_json), STORAGE)
    assert stored.isascii()
    assert not re.search("[\0\n\t]", stored)  # which PostgreSQL or our own lines cannot hold
    return codec.decode(stored, STORAGE.keyring)


def cycle():
    found = []
    found.append(found)
    return found


def generators():
    yield generators()


def doubling():
    return nested(60, lambda inner: [inner, inner])


floats, zones = st.floats(allow_nan=False), st.sampled_from([None, UTC, PARIS])
decimals = st.decimals(allow_nan=False, allow_infinity=False)
keys = text.filter(lambda each: not each.startswith("$sagas."))
plain = json_of(st.none() | st.booleans() | st.integers() | floats | text, keys)
LEAVES = {
    Any: plain,
    int: st.integers() | st.just(10**4300 - 1),
    float: floats,
    bool: st.booleans(),
    str: text,
    bytes: st.binary(max_size=8),
    Decimal: decimals | st.just(Decimal("1E+4300")),
    UUID: st.uuids(),
    date: st.dates(),
    time: st.times(timezones=zones),
    datetime: st.datetimes(timezones=zones),
    timedelta: st.timedeltas(),
    Colour: st.sampled_from(Colour),
    Access: st.sampled_from([Access.READ, Access.READ | Access.WRITE]),
    IPv4Network: st.just(IPv4Network("10.0.0.0/8")),
    SecretStr: text.map(SecretStr),
    SecretBytes: st.binary(max_size=8).map(SecretBytes),
    Price: st.builds(Price, decimals),
    Note: st.builds(Note, about=plain, replies=st.lists(st.builds(Note), max_size=2)),
}
leaves = st.sampled_from(list(LEAVES.items()))


def _containers(typed):
    kind, values = typed
    some = st.lists(values, max_size=3)
    return st.sampled_from(
        [
            (list[kind], some),
            (tuple[kind, ...], some.map(tuple)),
            (deque[kind], some.map(deque)),
            (dict[str, kind], st.dictionaries(keys, values, max_size=3)),
            (dict[int, kind], st.dictionaries(st.integers(), values, max_size=3)),
        ]
    )


def _union(one, other):
    return one if Any in (one[0], other[0]) else (one[0] | other[0], one[1] | other[1])


either = leaves | st.builds(_union, leaves, leaves)
types = either | either.flatmap(_containers) | either.flatmap(_containers).flatmap(_containers)


@fuzzed(120, typed=types, data=st.data())
def test_a_value_of_any_type_reads_back_equal(typed, data):
    kind, value = typed[0], data.draw(typed[1])
    validated = TypeAdapter(kind).validate_python(value)  # a union may take it as another member
    try:
        assert reads_back(read_back(kind, value), validated, exactly=True)
    except InvalidInput as error:
        assert TOO_LARGE in str(error)
        assert len(repr(value)) > STORAGE.max_bytes


# Each is made anew, since reading may use it up.
PAST_A_LIMIT = {
    "an endless iterator": (count, TOO_LARGE),
    "an endless generator of iterators": (lambda: (repeat("a") for _ in count()), TOO_LARGE),
    "a generator of large texts": (lambda: ("x" * 5000 for _ in count()), TOO_LARGE),
    "a generator of itself": (generators, TOO_DEEP),
    "a range": (lambda: range(10**12), TOO_LARGE),
    "a range without a len": (lambda: range(10**30), TOO_LARGE),
    "a cycle": (cycle, TOO_DEEP),
    "deep lists": (lambda: nested(5000), TOO_DEEP),
    "deep iterators": (lambda: nested(500, lambda inner: iter([inner])), TOO_DEEP),
    "shared lists": (doubling, TOO_LARGE),
    "shared lists in a view": (lambda: {1: doubling()}.values(), TOO_LARGE),
    "shared lists in a UserList": (lambda: UserList([doubling()]), TOO_LARGE),
    "shared lists in an iterator": (lambda: iter([doubling()]), TOO_LARGE),
    "shared keys": (lambda: [{"k" * 10**6: 1}] * 5000, TOO_LARGE),
    "shared integers": (lambda: [10**4000] * 15_000, TOO_LARGE),
    "shared decimals": (lambda: [Decimal("1" * 10**5)] * 5000, TOO_LARGE),
    "shared bytes": (lambda: [bytearray(10**6)] * 5000, TOO_LARGE),
    "shared paths": (lambda: [Path("p" * 10**6)] * 5000, TOO_LARGE),
    "shared secrets": (lambda: [SecretStr("s" * 10**6)] * 5000, TOO_LARGE),
    "a long integer": (lambda: -(10**4300), TOO_LONG),
    "a huge integer": (lambda: 1 << 10**8, TOO_LONG),
    "a huge decimal": (lambda: Decimal("1e99999999"), TOO_LONG),
    "a tiny decimal": (lambda: Decimal("1e-99999999"), TOO_LONG),
}
WRAPPERS = [
    lambda inner: [0, inner],
    lambda inner: (inner,),
    lambda inner: {"about": inner},
    lambda inner: MappingProxyType({"about": inner}),
    lambda inner: iter([inner]),
]


@fuzzed(10, kind=types.map(lambda typed: typed[0]), wrap=st.sampled_from([lambda x: x, *WRAPPERS]))
def test_a_value_past_a_limit_is_refused_whatever_its_type(kind, wrap):
    for name, (make, limit) in PAST_A_LIMIT.items():
        with pytest.raises(InvalidInput) as refusal:
            codec_of(kind).validate(wrap(make()), STORAGE)
        assert re.search(limit, str(refusal.value)), name


def test_a_value_past_a_limit_is_refused_in_a_model_and_as_data():
    for make, limit in PAST_A_LIMIT.values():
        with pytest.raises(InvalidInput, match=f"{limit}|holds an iterator"):
            read_back(Note, Note(about=make()))
        with pytest.raises(InvalidInput, match=f"{limit}|holds an iterator"):
            untyped.encode({"about": make()}, STORAGE, "the data")


@fuzzed(150, typed=types, value=any_json, as_json=st.booleans())
def test_a_value_of_another_type_is_refused_or_is_stored_as_it_was_validated(typed, value, as_json):
    codec = codec_of(typed[0])
    try:
        valid = codec.validate(value, STORAGE, as_json)
        stored = codec.encode(valid, STORAGE)
    except InvalidInput as error:
        causes = "is invalid: |the limit of|surrogate|NaN|would not read back equal"
        assert re.match(f"it .*({causes})", str(error).encode().decode())
    else:
        assert reads_back(codec.decode(stored, STORAGE.keyring), valid, exactly=False)


@fuzzed(
    60,
    items=st.lists(st.integers(), max_size=4) | st.lists(st.just("a"), min_size=1, max_size=4),
    lazily=st.sampled_from([iter, lambda items: (each for each in items), UserList]),
    kind=st.sampled_from([list[int] | list[str], tuple[Price, Price] | list[int | str]]),
)
def test_an_iterator_loses_no_item_to_a_union(items, lazily, kind):
    assert read_back(kind, lazily(items)) == items
    assert read_back(dict[str, kind], {"a": lazily(items)}) == {"a": items}


@fuzzed(80, given=any_text, kind=st.sampled_from([str, Any, int | str, Decimal | date | str]))
def test_text_stays_text(given, kind):
    if re.search("[\ud800-\udfff]", given):
        with pytest.raises(InvalidInput, match=r"lone surrogate"):
            read_back(kind, given)
    elif len(given) < STORAGE.max_bytes:
        assert read_back(kind, given) == given


@fuzzed(
    60,
    number=st.from_regex(r"-?[1-9][0-9]{0,24}(\.[0-9]{1,22})?(e-?[0-9]{1,4})?", fullmatch=True),
    kind=st.sampled_from([Decimal, int, float]),
)
def test_a_json_number_keeps_its_value_or_is_refused(number, kind):
    try:
        back = read_back(kind, json_value(number, "it"), as_json=True)
    except InvalidInput as error:
        if kind is Decimal:
            assert abs(Decimal(number).adjusted()) > 4300
        elif kind is float:
            assert "too large for a float" in str(error)
    else:
        assert back == (float(number) if kind is float else Decimal(number))
        assert abs(back) != float("inf")


@pytest.mark.parametrize(
    ("kind", "make", "cause"),
    [
        (list[int], Endless, TOO_LARGE),
        (Any, lambda: iter([1]), "would not read back equal"),
        (list[int], lambda: (1 // n for n in (1, 0)), "iterator that raised ZeroDivisionError"),
        (Json[Any], lambda: json.dumps(nested(150)), TOO_DEEP),
        (Decimal, lambda: "1e999999999", TOO_LONG),
        (float, lambda: float("nan"), "holds NaN"),
    ],
)
def test_a_refusal_names_its_cause(kind, make, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_back(kind, make())


def test_a_json_number_is_never_rounded_or_made_infinite():
    for kind, number, cause in [
        (int, "9007199254740993.0", "would be rounded"),
        (int, "1.00000000000000000001", "would be rounded"),
        (Any, "1e999", "too large for a float"),
        (tuple[Decimal, float], "[0, 1e-9999999999999999999999]", "would be rounded"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            read_back(kind, json_value(number, "it"), as_json=True)


def test_a_validator_still_gets_its_own_object():
    assert read_back(Annotated[bytes, BeforeValidator(BytesIO.read)], BytesIO(b"a\nb")) == b"a\nb"
    first = BeforeValidator(lambda given: next(iter(given)))
    assert read_back(Annotated[int, first], Endless()) == 0


def test_a_misfit_deep_in_a_union_is_refused_without_trying_every_path():
    with pytest.raises(InvalidInput, match="holds NaN"):
        untyped.encode(nested(30, value=float("nan")), STORAGE, "the data")


class Case(BaseModel):
    name: str
    given: Any = None


def test_a_run_stores_nothing_of_a_refused_value():
    saga = Saga("fuzzed", input=Case, key="name")

    @saga.step
    def act(name: str):
        if name == "rejects":
            raise Rejected("no", data={"why": count()})
        return {"ids": doubling() if name == "doubles" else repeat("x" * 100)}

    with Sandbox() as sandbox:
        with pytest.raises(InvalidInput, match="holds an iterator"):
            saga.start(Case(name="a", given=count()))
        with pytest.raises(InvalidInput, match="limit of 1,048,576 bytes"):
            saga.start({"name": "a", "given": repeat("x" * 100)})
        assert list(saga.runs()) == []
        for name in ("endless", "doubles"):
            [parked] = sandbox.run(saga, {"name": name}).parked
            assert (parked.cause, "limit of 1,048,576" in parked.reason) == ("unstorable", True)
        failure = sandbox.run(saga, {"name": "rejects"}).failure
        assert (failure.reason, failure.data) == ("no", None)
