"""Whatever type a value is annotated with, it is stored and comes back as it was."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from itertools import count
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, Union
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
import pytz
from dateutil import tz
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    PrivateAttr,
    RootModel,
    SecretStr,
    SerializeAsAny,
    Tag,
    create_model,
)
from typing_extensions import TypedDict

from sagas import DefinitionError, InvalidInput
from sagas.definition.codec import Codec
from sagas.definition.secrets import masked
from tests.definition.test_values import STORAGE, round_trip

BERLIN = ZoneInfo("Europe/Berlin")
Kind = Enum("Kind", {"CARD": "card", "BANK": "bank"})
Level = Enum("Level", {"LOW": 1, "PAIR": (1, 2), "RATE": Decimal("0.19")})
Word = StrEnum("Word", ["A", "B"])
Rank = IntEnum("Rank", ["FIRST", "SECOND"])
Rights = Flag("Rights", ["READ", "WRITE"])
T = TypeVar("T")


def spelled(value):
    """All that a handler could observe, written without the code under test."""
    if isinstance(value, BaseModel):
        fields = {name: spelled(each) for name, each in value}
        return type(value), fields, value.model_fields_set, value.__pydantic_private__
    if dataclasses.is_dataclass(value):
        return type(value), spelled(vars(value))
    if isinstance(value, SecretStr):
        return SecretStr, value.get_secret_value()
    if isinstance(value, datetime):
        return value.isoformat(), str(value.tzinfo)
    if isinstance(value, dict):
        return type(value), [(spelled(key), spelled(each)) for key, each in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(spelled(each)) for each in value)
    if isinstance(value, list | tuple | deque):
        return type(value), [spelled(each) for each in value]
    return repr(value)


ZONES = [None, UTC, BERLIN, ZoneInfo("Australia/Lord_Howe"), ZoneInfo("Africa/Monrovia")]
HASHABLE = [
    (int, st.integers()),
    (bool, st.booleans()),
    (float, st.floats(allow_nan=False)),
    (str, st.sampled_from(["", "a", "1", "1.50", "card", "2030-01-01", "é\0"])),
    (bytes, st.binary(max_size=3)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False, places=2)),
    (UUID, st.uuids()),
    (date, st.dates()),
    (time, st.times().map(lambda each: each.replace(fold=0))),
    (timedelta, st.timedeltas(timedelta(days=-9999), timedelta(days=9999))),
    (
        datetime,
        st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1), timezones=st.sampled_from(ZONES)),
    ),
    *((each, st.sampled_from(list(each))) for each in (Kind, Level, Word, Rank, Rights)),
    (Literal[Kind.CARD, 1, None], st.sampled_from([Kind.CARD, 1, None])),
    (tuple[int, Kind], st.tuples(st.integers(), st.sampled_from(list(Kind)))),
]
numbers = count()


def many(values):
    return st.lists(values, max_size=2)


def collections_of(pair):
    kind, values = pair
    return st.sampled_from(
        [
            (list[kind], many(values)),
            (tuple[kind, ...], many(values).map(tuple)),
            (deque[kind], many(values).map(deque)),
            (Sequence[kind], many(values) | many(values).map(tuple)),
            (kind | None, values | st.none()),
            (RootModel[kind], values.map(RootModel[kind])),
        ]
    )


def keyed(key, item):
    found = st.dictionaries(key[1], item[1], max_size=2)
    return st.sampled_from(
        [
            (dict[key[0], item[0]], found),
            (OrderedDict[key[0], item[0]], found.map(OrderedDict)),
            (frozenset[key[0]], st.frozensets(key[1], max_size=2)),
        ]
    )


def pairs_of(one, other):
    name, (a, first), (b, second) = f"Made{next(numbers)}", one, other
    model = create_model(name, a=(a, Field(alias="A")), b=(b, None))
    plain = dataclasses.make_dataclass(name, [("a", a), ("b", b)])
    row = NamedTuple(name, [("a", a), ("b", b)])  # noqa: UP014
    card = create_model(f"{name}Card", kind=(Literal[Kind.CARD], Kind.CARD), a=a)
    bank = create_model(f"{name}Bank", kind=(Literal[Kind.BANK], Kind.BANK), a=b)
    return st.sampled_from(
        [
            (Union[a, b], first | second),  # noqa: UP007
            (tuple[a, b], st.tuples(first, second)),
            (model, st.builds(model, A=first) | st.builds(model, A=first, b=second)),
            (plain, st.builds(plain, first, second)),
            (row, st.builds(row, first, second)),
            (TypedDict(name, {"a": a}), st.fixed_dictionaries({"a": first})),
            (
                Annotated[card | bank, Field(discriminator="kind")],
                st.builds(card, a=first) | st.builds(bank, a=second),
            ),
        ]
    )


TYPES = st.recursive(
    st.sampled_from([*HASHABLE, (SecretStr, st.text(max_size=2).map(SecretStr))]),
    lambda inner: st.one_of(
        inner.flatmap(collections_of),
        st.tuples(st.sampled_from(HASHABLE), inner).flatmap(lambda both: keyed(*both)),
        st.tuples(inner, inner).flatmap(lambda both: pairs_of(*both)),
    ),
    max_leaves=6,
)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(TYPES, st.data())
def test_any_value_of_a_generated_type_comes_back_as_it_was(typed, data):
    kind, values = typed
    codec = Codec(kind, "it")
    for drawn in data.draw(st.lists(values, min_size=1, max_size=3)):
        stored = codec.encode(value := codec.validate(drawn, STORAGE), STORAGE)
        # Another process has another codec.
        assert spelled(Codec(kind, "it").decode(stored, STORAGE.keyring)) == spelled(value)
        assert "$sagas" not in str(masked(stored))


@pytest.mark.parametrize(
    "moment",
    [
        datetime(2027, 3, 27, 9, tzinfo=BERLIN),
        datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN),
        datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN, fold=1),
        datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN),  # which the clocks skip
        pytz.timezone("Europe/Berlin").localize(datetime(2027, 10, 31, 2, 30), is_dst=False),
        datetime(2027, 3, 27, 9, tzinfo=tz.gettz("Europe/Berlin")),
    ],
)
def test_a_datetime_keeps_its_zone_and_its_instant(moment):
    back, stored = round_trip(list[datetime], [moment])
    assert (back[0].tzinfo, back[0].timestamp()) == (BERLIN, moment.timestamp())
    assert masked(stored) == [moment.isoformat()]


class Payment(BaseModel):
    cents: int


class CardPayment(Payment):
    last4: str = ""


class Box(BaseModel, Generic[T]):
    item: T


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow", use_enum_values=True)

    kind: Kind
    note: str = None
    tags: list[str] = ()


class Priced(BaseModel):
    euros: int
    _cents: int = PrivateAttr()

    def model_post_init(self, _):
        self._cents = self.euros * 100


@dataclasses.dataclass
class Line:
    price: int
    tax: dataclasses.InitVar[int] = 0
    total: Decimal = dataclasses.field(init=False)

    def __post_init__(self, tax):
        self.price *= 100
        self.total = Decimal(self.price + tax)


@dataclasses.dataclass(eq=False)
class Labelled:
    code: str

    def __post_init__(self):
        self.label = self.code.upper()


class Node(BaseModel):
    at: datetime
    next: "Node | None" = None


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Payment, CardPayment(cents=1)),
        (list[SerializeAsAny[Payment]], [Payment(cents=1), CardPayment(cents=2, last4="1")]),
        (Box[Decimal], Box[Decimal](item=1)),
        (Loose, Loose(kind=Kind.CARD, more=[1])),
        (Priced, Priced(euros=5)),
        (Line, Line(5, 3)),
        (Labelled, Labelled("a")),
        (Node, Node(at=datetime.now(UTC), next=Node(at=datetime.now(BERLIN)))),
        (Rights, Rights.READ | Rights.WRITE),
        (str | Word, Word.A),
        (Counter[Level], Counter([Level.LOW])),
        (defaultdict[Level, int], defaultdict(int, {Level.LOW: 1})),
        (
            Annotated[
                Annotated[Payment, Tag("paid")] | Annotated[Loose, Tag("loose")],
                Discriminator(lambda value: "paid" if isinstance(value, Payment) else "loose"),
            ],
            Payment(cents=1),
        ),
    ],
)
def test_ordinary_python_comes_back_as_it_was(annotation, value):
    assert spelled(round_trip(annotation, value)[0]) == spelled(value)


def test_a_plain_validator_is_not_applied_again():
    assert round_trip(Annotated[int, PlainValidator(lambda euros: euros * 100)], 5)[0] == 500


class Client:
    pass


class HoldsAClient(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    client: Client | None = None


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Iterable[int], "an iterator"),
        (dict[str, Callable], "a callable"),
        (type[int], "a class"),
        (list[HoldsAClient], "a Client .* field client"),
        (Client, "Client"),
    ],
)
def test_a_type_that_cannot_be_stored_is_refused_at_import(annotation, message):
    with pytest.raises(DefinitionError, match=message):
        Codec(annotation, "it")


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, str | None], list | dict[str, Any]])
def test_a_service_that_reads_a_model_as_a_dictionary_gets_plain_json(annotation):
    _, stored = round_trip(Node, Node(at=datetime(2030, 1, 1, tzinfo=BERLIN)))
    found = Codec(annotation, "it").decode(stored, STORAGE.keyring)
    assert found == {"at": "2030-01-01T00:00:00+01:00", "next": None}


@pytest.mark.parametrize("data", [{"$sagas.unset": []}, {"$sagas.as": "a", "$sagas.value": 1}])
def test_data_that_looks_like_a_mark_is_refused(data):
    with pytest.raises(InvalidInput, match="cannot be stored"):
        round_trip(Any, [data])


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [(date, "2030-12-31"), (datetime, "2030-12-31T23:59:00Z"), (time, "23:59"), (UUID, "32 hex")],
)
def test_an_error_gives_the_expected_format(annotation, expected):
    with pytest.raises(InvalidInput, match=expected) as caught:
        round_trip(annotation, "31.12.x")
    assert "31.12" not in str(caught.value)
