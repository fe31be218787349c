"""Values that no annotation describes: the data of a rejection or an acceptance, and a carry."""

from datetime import date, datetime
from decimal import Decimal
from functools import cache
from typing import Any, Union
from uuid import UUID

from pydantic import SecretStr, TypeAdapter
from typing_extensions import TypeAliasType

from sagas.core.errors import InvalidInput
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.limits import check_shape
from sagas.definition.secrets import Keyring

_Scalar = Union[str, bool, int, float, None, SecretStr, Decimal, datetime, date, UUID]  # noqa: UP007
_Data = TypeAliasType("_Data", "dict[str, _Data] | list[_Data] | _Scalar")


def encode(value: object, storage: ValueSettings, label: str) -> str | None:
    """A model or a dataclass is stored as a dictionary."""
    if value is None:
        return None
    check_shape(value, storage.max_bytes, label)
    try:
        valid = _codec().parse(_plain().dump_python(value))
    except (ValueError, TypeError):
        raise InvalidInput(
            f"{label} cannot be stored: it may hold only JSON, models, SecretStr, Decimal, UUID, "
            "dates and datetimes"
        ) from None
    return _codec(label).encode(valid, storage)


def decode(stored: str | None, keyring: Keyring, seen: list[Any] | None = None) -> Any:
    return None if stored is None else _codec().decode(stored, keyring, seen)


@cache
def _codec(label: str = "the data") -> Codec:
    return Codec(_Data, label)


@cache
def _plain() -> TypeAdapter[Any]:
    return TypeAdapter(Any)
