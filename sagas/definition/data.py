"""Values that no annotation describes: the data of a rejection or an acceptance, and a carry."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import Any
from uuid import UUID

from pydantic import RootModel, SecretBytes, SecretStr
from typing_extensions import TypeAliasType

from sagas.core.errors import InvalidInput
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.equality import SECRETS, parts
from sagas.definition.limits import check_shape
from sagas.definition.public import excluded_names
from sagas.definition.secrets import Keyring, scrubbed

_Text = str | bytes | SecretStr | SecretBytes
_Scalar = _Text | bool | int | float | Decimal | datetime | date | timedelta | UUID | None
_Data = TypeAliasType("_Data", "dict[str, _Data] | list[_Data] | _Scalar")


def encode(
    value: object,
    storage: ValueSettings,
    label: str,
    secrets: Sequence[Any] = (),
    *,
    private: bool = False,
) -> str | None:
    """Text in it that spells one of the `secrets` is masked.

    A model becomes a dictionary, which forgets `exclude=True`. So such a field is dropped now,
    unless the value is `private`, which means that no status page shows it.
    """
    if value is None:
        return None
    check_shape(value, storage.max_bytes, label)
    try:
        valid = _codec().parse(_plain(value, secrets, private))
    except (ValueError, TypeError):
        raise InvalidInput(
            f"{label} cannot be stored: it may hold only JSON, models, SecretStr, Decimal, UUID, "
            "bytes, dates, datetimes and timedeltas"
        ) from None
    return _codec(label).encode(valid, storage)


def decode(stored: str | None, keyring: Keyring, seen: list[Any] | None = None) -> Any:
    return None if stored is None else _codec().decode(stored, keyring, seen)


@cache
def _codec(label: str = "the data") -> Codec:
    return Codec(_Data, label)


def _plain(value: object, secrets: Sequence[Any], private: bool) -> object:
    """A model is read field by field, since its own serializers may reveal a secret."""
    if isinstance(value, Enum | RootModel):
        return _plain(value.value if isinstance(value, Enum) else value.root, secrets, private)
    if isinstance(value, str):
        return scrubbed(value, secrets) if secrets else value
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(each, secrets, private) for each in value]
    if isinstance(value, _Scalar):
        return value
    named = value if isinstance(value, Mapping) else parts(value)
    if named is None or isinstance(value, SECRETS):
        raise TypeError
    kind: type = type(value)
    return {
        _plain(name, secrets, private): _plain(each, secrets, private)
        for name, each in named.items()
        if private or name not in excluded_names(kind)
    }
