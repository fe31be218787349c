"""Values are validated once, read back equal, and keep their secrets."""

import dataclasses
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import pytest
from cryptography.fernet import Fernet
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FutureDatetime,
    HttpUrl,
    Json,
    PlainSerializer,
    PrivateAttr,
    Secret,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic_core import core_schema, from_json

from sagas import ConfigurationError, InvalidInput
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.inputs import InputModel
from sagas.definition.secrets import Keyring, masked, scrubbed

KEY = Fernet.generate_key()
STORAGE = ValueSettings(Keyring([KEY]), 1024 * 1024)


def round_trip(annotation, value):
    codec = Codec(annotation, "it")
    stored = codec.encode(codec.validate(value, STORAGE), STORAGE)
    assert stored.isascii()
    return codec.decode(stored, STORAGE.keyring), stored


class Colour(Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: Decimal


@dataclasses.dataclass
class Doubled:
    n: int

    def __post_init__(self):
        self.n *= 2


class Tree(BaseModel):
    children: list["Tree"] = []
    _cache: dict = PrivateAttr(default_factory=dict)


class Cat(BaseModel):
    kind: Literal["cat"] = Field(alias="Kind")


class Dog(BaseModel):
    kind: Literal["dog"] = Field(alias="Kind")


@dataclasses.dataclass
class Sku:
    code: str

    @classmethod
    def parse(cls, value):
        return value if isinstance(value, cls) else cls(value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        written = core_schema.plain_serializer_function_ser_schema(lambda sku: sku.code)
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=written)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Decimal, Decimal("0.10")),
        (datetime, datetime(2030, 1, 1, 1, 1, 1, 999999, UTC)),
        (dict[date, timedelta], {date(2030, 1, 1): timedelta(days=-1, microseconds=1)}),
        (tuple[UUID, Colour], (UUID(int=5), Colour.RED)),
        (frozenset[int], frozenset({1, 2})),
        (deque[int], deque([1])),
        (Sequence[Decimal], [Decimal(1)]),
        (bytes, b"\xff\x00"),
        (float, float("inf")),
        (float, 1e22),
        (int, 10**40),
        (str, "\x00é😀"),
        (Path, Path("/a")),
        (IPv4Address, IPv4Address("127.0.0.1")),
        (HttpUrl, HttpUrl("https://example.com/a")),
        (
            Annotated[HttpUrl, PlainSerializer(lambda url: str(url))],
            HttpUrl("https://example.com/"),
        ),
        (Annotated[Decimal, PlainSerializer(lambda d: f"{d:.1f}")], Decimal("1.25")),
        (Point, Point(1, Decimal("2.5"))),
        (Doubled, Doubled(1)),
        (Sku, Sku("a")),
        (Tree, Tree(children=[Tree()])),
        (Annotated[Cat | Dog, Field(discriminator="kind")], Dog(Kind="dog")),
        (Any, {"__type__": "datetime", "__value__": "x"}),
        (Any, {"$sagas.secret": [1]}),
    ],
)
def test_types_are_restored(annotation, value):
    back, _ = round_trip(annotation, value)
    assert (back, type(back)) == (value, type(value))


TYPED = [
    int,
    float,
    str,
    bytes,
    Decimal,
    UUID,
    date,
    datetime,
    timedelta,
    set[int],
    tuple[str, int],
]


@given(st.sampled_from(TYPED), st.data())
def test_a_typed_value_comes_back_equal_or_is_refused(kind, data):
    value = data.draw(
        st.dictionaries(st.text(), st.lists(st.from_type(kind), max_size=3), max_size=2)
    )
    codec = Codec(dict[str, list[kind]], "the value")
    with suppress(InvalidInput):
        stored = codec.encode(value, STORAGE)
        assert stored.isascii()
        assert codec.decode(stored, STORAGE.keyring) == value


@given(st.text(), st.binary())
def test_a_secret_comes_back_and_is_never_stored_in_clear(text, data):
    codec = Codec(tuple[SecretStr, SecretBytes], "the value")
    value = SecretStr(f"in clear {text}"), SecretBytes(data)
    stored = codec.encode(value, STORAGE)
    assert "in clear" not in stored
    assert codec.decode(stored, STORAGE.keyring) == value


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )
)
def test_plain_json_comes_back_exactly(value):
    assert repr(round_trip(Any, value)[0]) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *(
            (Any, each)
            for each in [(1,), {1: 2}, Decimal(1), b"a", object(), SecretStr("s"), Tree()]
        ),
        (float, float("nan")),
        (str, "\ud800"),
    ],
)
def test_what_does_not_read_back_equal_is_refused(annotation, value):
    with pytest.raises(InvalidInput):
        round_trip(annotation, value)


class Payment(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", str_to_upper=True)

    ref: str = Field(alias="Ref")
    cents: int
    tip: Annotated[int, BeforeValidator(lambda v: v + 1), AfterValidator(lambda v: v * 2)]
    due: FutureDatetime
    note: str = Field(exclude=True)
    lines: Json[list[int]]
    blob: Base64Bytes
    fees: int = 0

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, value):
        return value * 100

    @model_validator(mode="after")
    def add_fee(self):
        self.fees += 1
        return self

    def model_post_init(self, _):
        self.fees += 10

    @computed_field
    def total(self) -> int:
        return self.cents + self.fees


def test_validators_run_once_and_never_on_reading():
    model = InputModel("s", Payment, "ref")
    raw = {"Ref": "a", "cents": 5, "tip": 1, "note": "n", "lines": "[1]", "blob": b"YQ=="}
    accepted = model.accept(raw | {"due": datetime(2999, 1, 1, tzinfo=UTC)}, STORAGE)
    assert model.accept(accepted.value, STORAGE).stored == accepted.stored
    data = from_json(accepted.stored.replace("2999", "1999"))
    assert {name: model.field(data, name, STORAGE.keyring) for name in model.fields} == {
        "ref": "A",
        "cents": 500,
        "tip": 4,
        "due": datetime(1999, 1, 1, tzinfo=UTC),
        "note": "N",
        "lines": [1],
        "blob": b"a",
        "fees": 11,
    }


class Revealing(BaseModel):
    card: SecretStr = Field(min_length=3)

    @field_serializer("card")
    def reveal(self, card):
        return card.get_secret_value()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (SecretStr, SecretStr("4242")),
        (SecretBytes, SecretBytes(b"4242\xff")),
        (Secret[int], Secret[int](4242)),
        (Secret[Point], Secret[Point](Point(4242, Decimal(1)))),
        (dict[str, list[SecretStr | None]], {"a": [None, SecretStr("4242")]}),
        (list[SecretStr | int], [1, SecretStr("4242")]),
        (Sequence[SecretStr], [SecretStr("4242")]),
        (Revealing, Revealing(card="4242")),
    ],
)
def test_secrets_are_encrypted_wherever_they_are(annotation, value):
    back, stored = round_trip(annotation, value)
    assert back == value
    assert "gAAAA" in stored
    assert "4242" not in str(masked(stored))


def test_the_newest_key_encrypts_and_any_key_decrypts():
    codec, newer = Codec(SecretStr, "it"), Fernet.generate_key()
    old = codec.encode(SecretStr("s"), STORAGE)
    new = codec.encode(SecretStr("s"), ValueSettings(Keyring([newer, KEY]), 100))
    assert codec.decode(old, Keyring([newer, KEY])) == codec.decode(new, Keyring([newer]))
    with pytest.raises(ConfigurationError, match="saga_secret_keys"):
        codec.decode(new, STORAGE.keyring)
    with pytest.raises(ConfigurationError, match="saga_secret_keys"):
        codec.encode(SecretStr("s"), ValueSettings(Keyring([]), 100))


def test_a_reason_is_scrubbed_of_the_secrets_that_its_handler_saw():
    assert (
        scrubbed("tok_1 and 77 declined", ["tok_1", {"cvc": 77}, ""])
        == "********** and ********** declined"
    )


def test_an_error_names_fields_and_holds_no_values():
    def quoting(value):
        raise ValueError(f"bad card {value}")

    model = create_model(
        "Model",
        ref=str,
        cents=Annotated[int, Field(gt=0)],
        card=Annotated[str, AfterValidator(quoting)],
        limits=dict[str, int],
        pets=list[Annotated[Cat | Dog, Field(discriminator="kind")]],
    )
    token = "tok" + "_private"
    raw = {"cents": token, "card": token, "limits": {token: token}, "pets": [{"Kind": token}]}
    with pytest.raises(InvalidInput) as caught:
        InputModel("s", model, "ref").accept(raw, STORAGE)
    for place in ("ref: Field required", "cents: ", "card: ", "limits.*: ", "pets.0: "):
        assert place in str(caught.value)
    assert token not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_size_and_nesting_limits():
    def nested(levels):
        return [nested(levels - 1)] if levels else 1

    cycle, bomb = [], [1]
    cycle.append(cycle)
    for _ in range(50):
        bomb = [bomb, bomb]
    for fits in (nested(64), "é" * 500_000):
        assert round_trip(Any, fits)[0] == fits
    for value in (nested(65), cycle):
        with pytest.raises(InvalidInput, match="limit of 64 levels"):
            round_trip(Any, value)
    for value in ("x" * 2**20, [10**9] * 200_000, bomb):
        with pytest.raises(InvalidInput, match="limit of 1,048,576 bytes"):
            round_trip(Any, value)


class Line(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    price: Decimal


class Basket(BaseModel):
    ref: str
    card: SecretStr = SecretStr("a")
    token: UUID = Field(default_factory=uuid4)
    tags: dict[str, int] = {}
    lines: list[Line] = []


@pytest.mark.parametrize(
    ("first", "second", "different"),
    [
        ({}, {"card": "a"}, []),
        ({"tags": {"a": 1, "b": 2}}, {"tags": {"b": 2, "a": 1}}, []),
        ({"lines": [{"price": "1.0"}]}, {"lines": [{"price": "1.00"}]}, []),
        ({"lines": [{"price": 1}]}, {"lines": [{"price": 2}]}, ["lines"]),
        ({}, {"card": "b"}, ["card"]),
        ({}, {"token": UUID(int=1)}, ["token"]),
        ({"token": UUID(int=1)}, {}, ["token"]),
    ],
)
def test_when_two_inputs_are_the_same(first, second, different):
    model = InputModel("s", Basket, "ref")
    old, new = (model.accept({"ref": "r", **each}, STORAGE) for each in (first, second))
    assert model.differences(new, old.stored, old.generated, STORAGE.keyring) == different


def test_a_field_added_by_a_deploy_gets_only_a_default_that_never_changes():
    model = InputModel("s", Basket, "ref")
    assert model.field({}, "tags", STORAGE.keyring) == {}
    for name in ("token", "ref"):
        with pytest.raises(InvalidInput, match=f"without the input field {name}"):
            model.field({}, name, STORAGE.keyring)


@pytest.mark.parametrize("key", ["", " ", "a\x00", "x" * 513, 1.0, None, ("a", "b")])
def test_keys_that_could_not_name_one_run(key):
    with pytest.raises(InvalidInput, match="the key"):
        InputModel("s", Basket, "ref").key_text(key)


def test_the_parts_of_a_key_do_not_run_together():
    model = InputModel("s", Basket, ("ref", "token"))
    assert model.key_text(('a", "b', "c")) != model.key_text(("a", 'b", "c'))
