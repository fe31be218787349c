"""A saga's input: its business key, whether two are the same, and reading one field of it."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from enum import Enum
from functools import cache
from hashlib import sha256
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from sagas.core.errors import DefinitionError, InvalidInput
from sagas.definition.codec import Storage
from sagas.definition.fields import Fields
from sagas.definition.limits import check_shape
from sagas.definition.names import suggestion
from sagas.definition.secrets import Keyring, masked

MAX_KEY_BYTES = 512
PRUNED = "$sagas.pruned"
_PLAIN = {str, int, float, bool, type(None)}
_UNPRINTABLE = re.compile("[\x00-\x1f\ud800-\udfff]")


@dataclass(slots=True)
class ValidInput:
    """An input that has been validated and encoded."""

    key: str
    value: BaseModel
    stored: str
    generated: list[str]  # paths of the default_factory fields that the caller did not set
    locks: tuple[str, ...] = ()


class InputModel(Fields):
    def __init__(self, saga: str, model: type[BaseModel], key: str | tuple[str, ...]) -> None:
        super().__init__(model, f"the input of {saga}")
        self.key = tuple(key) if isinstance(key, tuple | list) else (key,)
        for name in self.key or ("",):
            if name not in self.fields:
                raise DefinitionError(
                    f"{saga}: the key {name!r} is not a field of {model.__name__}. "
                    + suggestion(str(name), self.fields)
                )
            if self.is_secret(name):
                raise DefinitionError(f"{saga}: the key {name!r} is a secret, and keys are shown")

    def accept(self, raw: object, storage: Storage, as_json: bool = False) -> ValidInput:
        value: BaseModel
        if isinstance(raw, self.model):  # validated when it was made
            check_shape(raw, storage.max_bytes, self.codec.label)
            value = raw
        else:
            value = self.codec.validate(raw, storage, as_json)
        stored = self.codec.encode(value, storage)
        key = self.key_text(tuple(getattr(value, name) for name in self.key))
        return ValidInput(key, value, stored, list(_generated(value, "")))

    def wanted(self, offered: Collection[str]) -> list[str]:
        """The fields to fill in by name: the required ones, and any other that is on offer."""
        fields = self.model.model_fields.items()
        return [name for name, info in fields if info.is_required() or name in offered]

    def key_text(self, key: object) -> str:
        values = key if isinstance(key, tuple) else (key,)
        label = f"the key ({', '.join(self.key)})"
        if len(values) != len(self.key):
            raise InvalidInput(f"{label} has {len(self.key)} parts, not {len(values)}")
        parts = [key_part(value, label) for value in values]
        text = parts[0] if len(parts) == 1 else json.dumps(parts, ensure_ascii=False)
        if len(text.encode()) > MAX_KEY_BYTES:
            raise InvalidInput(f"{label} is longer than the limit of {MAX_KEY_BYTES} bytes")
        return text

    def differences(
        self, new: ValidInput, stored: str, generated: list[str], keyring: Keyring
    ) -> list[str]:
        """The fields in which a repeated start differs from the run's input."""
        if new.stored == stored:
            return []
        data = json.loads(stored)
        if PRUNED in data:
            digests = _digests(new.stored, new.generated)
            return [name for name, each in data[PRUNED].items() if digests.get(name, each) != each]
        # A field that a deploy has added since is one that the first call did not set.
        unset = {*generated, *(f"/{name}" for name in self.fields - data.keys())}
        ignored = unset & set(new.generated)

        def differs(name: str) -> bool:
            try:
                old = self.field(data, name, keyring)
            except InvalidInput:
                return True
            return not _same(old, getattr(new.value, name), f"/{name}", ignored)

        different = [name for name in self.fields if f"/{name}" not in ignored and differs(name)]
        extras = new.value.model_extra
        if extras is not None and extras != {
            name: data[name] for name in data.keys() - self.fields
        }:
            different.append("its extra fields")
        return different


def what_pruning_leaves(stored: str = "{}", generated: Collection[str] = ()) -> str:
    """Enough to tell a repeated start from a different one."""
    return json.dumps({PRUNED: _digests(stored, generated)})


def _digests(stored: str, generated: Collection[str]) -> dict[str, str]:
    made = {path.split("/")[1] for path in generated}
    return {
        name: sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
        for name, value in masked(stored).items()
        if name not in made
    }


def key_part(value: object, label: str) -> str:
    value = value.value if isinstance(value, Enum) else value
    # Equal floats, decimals and times can be spelled in several ways, which would be several keys.
    if not isinstance(value, str | int | UUID | date) or isinstance(value, datetime):
        kind = type(value).__name__
        raise InvalidInput(f"{label} must be text, an integer, a UUID or a date, not {kind}")
    text = str(value)
    if not text.strip() or _UNPRINTABLE.search(text):
        raise InvalidInput(f"{label} must not be blank or hold control characters")
    return text


def _parts(value: object) -> dict[Any, Any] | None:
    if isinstance(value, BaseModel):
        return dict(iter(value))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


@cache
def _made_by_factories(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(name for name, info in model.model_fields.items() if info.default_factory)


def _generated(value: object, path: str) -> Iterator[str]:
    unset = frozenset[str]()
    if isinstance(value, BaseModel):
        unset = _made_by_factories(type(value)) - value.model_fields_set
    for name, part in (_parts(value) or {}).items():
        if name in unset:
            yield f"{path}/{name}"
        elif type(part) not in _PLAIN:
            yield from _generated(part, f"{path}/{name}")


def _same(old: object, new: object, path: str, ignored: set[str]) -> bool:
    if path in ignored or old == new:
        return True
    old_parts, new_parts = _parts(old), _parts(new)
    if type(old) is not type(new) or old_parts is None or new_parts is None:
        return False
    return old_parts.keys() == new_parts.keys() and all(
        _same(part, new_parts[name], f"{path}/{name}", ignored) for name, part in old_parts.items()
    )
