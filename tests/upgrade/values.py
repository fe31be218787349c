"""Values that JSON alone would not bring back."""

from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from hashlib import sha256
from typing import Annotated, Literal
from uuid import UUID, uuid4

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, SecretBytes, SecretStr

# Validating it a second time would show.
Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]
TEXT = 'Zoë\'s 注文 "🧾" \\ 100% :name\n\x00'
LARGE = "0123456789abcdef" * 2100


class Tier(Enum):
    PLAIN = "plain"
    GOLD = "gold"


class Speed(IntEnum):
    SLOW = 1
    FAST = 2


@dataclass(frozen=True)
class Parcel:
    grams: int
    sides: tuple[float, float]
    fragile: bool = False


class Address(BaseModel):
    street: str
    post_code: str = Field(alias="postCode")
    country: str = "FR"
    phone: str | None = None


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: SecretStr


class Voucher(BaseModel):
    kind: Literal["voucher"] = "voucher"
    worth: Cents


class Details(BaseModel):
    address: Address
    payments: list[Annotated[Card | Voucher, Field(discriminator="kind")]]
    either: list[int | str | None]
    tier: Tier
    speed: Speed
    parcel: Parcel
    rates: dict[str, Decimal]
    day: date
    within: timedelta
    blob: bytes
    pin: SecretBytes
    text: str


class Profile(BaseModel):
    ref: str
    details: Details
    price: Cents
    amount: Decimal
    at: AwareDatetime
    sizes: set[int]
    password: SecretStr
    nickname: str = Field("none", alias="nickName")
    currency: str = "EUR"
    token: UUID = Field(default_factory=uuid4)
    notes: list[str] = Field(default_factory=list)


class Receipt(BaseModel):
    details: Details
    price: Cents
    amount: Decimal
    at: datetime
    tags: frozenset[str]
    id: UUID = Field(default_factory=uuid4)
    lines: list[str] = Field(default_factory=list)


PROFILE = {
    "details": {
        "address": {"street": "12 rue de l'Été", "postCode": "75001"},
        "payments": [{"kind": "card", "number": "4242-secret"}, {"kind": "voucher", "worth": 3}],
        "either": [1, "1", None],
        "tier": "gold",
        "speed": 2,
        "parcel": {"grams": 250, "sides": [0.1, 1e22]},
        "rates": {"vat": "0.200"},
        "day": "2024-02-29",
        "within": timedelta(days=1, microseconds=5),
        "blob": b"\x00\xff\xfe",
        "pin": b"\xff1234",
        "text": TEXT,
    },
    "price": 5,
    "amount": "12345678901234567890.10",
    "at": "2024-10-27T02:30:00.000001+05:30",
    "sizes": [44, 2, 38],
    "password": "hunter2-sécret",
    "nickName": "Zoë",
}


def described(value):
    """As JSON that tells types apart and opens secrets, and that owes nothing to the library."""
    kind = type(value).__name__
    if isinstance(value, BaseModel):
        return {kind: described(dict(value))}
    if is_dataclass(value):
        return {kind: {each.name: described(getattr(value, each.name)) for each in fields(value)}}
    if isinstance(value, SecretStr | SecretBytes):
        return {kind: described(value.get_secret_value())}
    if isinstance(value, Enum):
        return {kind: value.name}
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    if isinstance(value, list):
        return [described(each) for each in value]
    if isinstance(value, tuple | set | frozenset):
        return {kind: described(list(value) if isinstance(value, tuple) else sorted(value))}
    if isinstance(value, str) and len(value) > 1000:
        return {"sha256": sha256(value.encode()).hexdigest()}
    if value is None or isinstance(value, str | int):
        return value
    return {kind: value.hex() if isinstance(value, bytes) else str(value)}
