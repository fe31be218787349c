"""A saga's input: its business key, whether two are the same, and reading one field of it."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import date, datetime
from enum import Enum
from hashlib import sha256
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import SchemaValidator

from sagas.core.errors import DefinitionError, InvalidInput, SagaError
from sagas.definition.codec import ValueSettings
from sagas.definition.equality import canonical, is_default, parts
from sagas.definition.fields import Fields
from sagas.definition.generated import generated_paths
from sagas.definition.limits import check_shape
from sagas.definition.marks import UNSET, unwrapped
from sagas.definition.names import suggestion
from sagas.definition.secrets import Keyring, masked
from sagas.definition.validators import Applied, by_name, model_validators

MAX_KEY_BYTES = 512
PRUNED = "$sagas.pruned"
_IGNORED = "$sagas.generated"  # beside digests of values; without it they are of their JSON
_MADE = "$sagas.made"  # digests of the generated parts, for a repeat that sets one itself
_UNPRINTABLE = re.compile("[\x00-\x1f\ud800-\udfff]")


@dataclass(slots=True)
class ValidInput:
    """An input that has been validated and encoded."""

    key: str
    value: BaseModel
    stored: str
    generated: list[str]  # paths of what a default_factory made, and might make otherwise
    locks: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    tenant: int = 0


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

    def accept(self, raw: object, storage: ValueSettings, as_json: bool = False) -> ValidInput:
        value: BaseModel
        if isinstance(raw, self.model):  # validated when it was made
            if type(raw).model_fields.keys() - self.fields:
                raise InvalidInput(
                    f"{self.codec.label} is a {type(raw).__name__}, with fields that {self.name} "
                    "lacks and that no handler could name"
                )
            check_shape(raw, storage.max_bytes, self.codec.label)
            value = raw
        else:
            value = self.codec.validate(raw, storage, as_json)
        stored = self.codec.encode(value, storage)
        key = self.key_text(tuple(getattr(value, name) for name in self.key))
        return ValidInput(key, value, stored, list(generated_paths(value, raw)))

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
        data = unwrapped(json.loads(stored))
        if PRUNED in data:
            return _differences_from_digests(new, data)
        made = set(generated)
        ignored = {path for path in new.generated if _lies_in(path, made)}

        def differs(name: str) -> bool:
            try:
                old = self.field(data, name, keyring)
            except InvalidInput:
                # A field that a deploy has added since is one that the first call did not set.
                return name in data or name in new.value.model_fields_set
            pair = old, getattr(new.value, name)
            return len({canonical(each, f"/{name}", ignored, secrets=True) for each in pair}) > 1

        different = [name for name in self.fields if f"/{name}" not in ignored and differs(name)]
        if new.value.model_extra is not None and self._extras(data) != self._extras(
            unwrapped(json.loads(new.stored))
        ):
            different.append("its extra fields")
        return different

    def digests(self, stored: str, generated: Collection[str], keyring: Keyring) -> str:
        """What pruning leaves: enough to tell a repeated start from a different one."""
        with suppress(SagaError):
            left = _digests(self.codec.decode(stored, keyring), generated, _value_text)
            return json.dumps(left | {_IGNORED: list(generated)})
        return digests_of_json(stored, generated)

    def _extras(self, data: dict[str, Any]) -> dict[str, Any]:
        return {name: data[name] for name in data.keys() - self.fields - {UNSET}}


class Assembler:
    """Makes an input from the values of another run, which that run has validated."""

    def __init__(self, input: InputModel, applied: Mapping[str, Applied]) -> None:
        self._input, self._applied = input, applied
        own = model_validators(input.model)
        seen = {
            name: [each for each in model_validators(source.model) if each in own]
            for name, source in applied.items()
        }
        self._repeated = [each for shared in seen.values() for each in shared]
        self._inherited = [name for name, shared in seen.items() if shared]
        self._once = self._validator(self._repeated)
        # These validators have seen some of the fields and not others.
        self._again = self._validator([]) if 0 < len(self._inherited) < len(applied) else None

    def __call__(self, values: Mapping[str, Any]) -> BaseModel:
        checked = self._input.codec.checked
        model: BaseModel = checked(self._once.validate_python, deepcopy(values))
        if self._again is None:
            return model
        again: BaseModel = checked(self._again.validate_python, values)
        for name in self._inherited:
            if getattr(again, name) != getattr(model, name):
                raise InvalidInput(
                    f"a model validator of {self._input.name} would change {name} a second time; "
                    "make it a validator of that field"
                )
        return again

    def _validator(self, without: list[Any]) -> SchemaValidator:
        form = self._input.codec.form
        return by_name(form.schema, form.forms.definitions, self._applied, without)


def digests_of_json(stored: str = "{}", generated: Collection[str] = ()) -> str:
    """What pruning leaves in a process that cannot read the input as its types."""
    data = masked(stored)
    return json.dumps(_digests(data, _paths_in_json(data, generated), _json_text))


def _digests(
    input: object, generated: Collection[str], text: Callable[[Any, str, set[str]], str]
) -> dict[str, Any]:
    """One for each field without its generated parts, and one for each of those parts."""
    ignored = set(generated)
    fields = {
        name: _digest(text(value, f"/{name}", ignored))
        for name, value in (parts(input) or {}).items()
        if f"/{name}" not in ignored
    }
    made = {path: _digest(text(part, path, set())) for path, part in _parts_at(input, ignored)}
    return {PRUNED: fields, _MADE: made} if made else {PRUNED: fields}


def _differences_from_digests(new: ValidInput, left: dict[str, Any]) -> list[str]:
    made, added = left.get(_MADE, {}), []
    if _IGNORED in left:
        digests, generated = _digests(new.value, left[_IGNORED], _value_text), set(new.generated)
        added = [name for name in digests[PRUNED] if name not in left[PRUNED]]
    else:
        data = masked(new.stored)
        digests, generated = _digests(data, made, _json_text), _paths_in_json(data, new.generated)
    declared = type(new.value).model_fields
    # A field that a deploy has removed makes no difference, but an extra one that is left out does.
    strict = new.value.model_extra is not None
    different = [
        name
        for name, each in left[PRUNED].items()
        if digests[PRUNED].get(name, None if strict else each) != each
    ]
    different += [
        name
        for name in added
        if name in new.value.model_fields_set
        and not (name in declared and is_default(getattr(new.value, name), declared[name]))
    ]
    different += [
        name
        for path, each in made.items()
        if path not in generated and (name := path.split("/")[1]) in declared
        if digests.get(_MADE, {}).get(path) != each
    ]
    return list(dict.fromkeys(different))


def _parts_at(value: object, paths: set[str], path: str = "") -> Iterator[tuple[str, object]]:
    for name, part in (parts(value) or {}).items() if paths else ():
        if (place := f"{path}/{name}") in paths:
            yield place, part
        yield from _parts_at(part, paths, place)


def _paths_in_json(data: object, paths: Collection[str]) -> set[str]:
    """Where JSON spells a path otherwise, its whole field stands for it."""
    found = dict(_parts_at(data, set(paths)))
    return {path if path in found else "/" + path.split("/")[1] for path in paths}


def _value_text(value: object, path: str, ignored: set[str]) -> str:
    return canonical(value, path, ignored, secrets=False)


def _json_text(data: object, path: str, ignored: set[str]) -> str:
    def kept(part: object, place: str) -> object:
        if place in ignored:
            return None
        if isinstance(part, dict):
            return {name: kept(each, f"{place}/{name}") for name, each in part.items()}
        if isinstance(part, list):
            return [kept(each, f"{place}/{index}") for index, each in enumerate(part)]
        return part

    return json.dumps(kept(data, path), sort_keys=True)


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:8]


def _lies_in(path: str, paths: Collection[str]) -> bool:
    steps = path.split("/")
    return any("/".join(steps[:end]) in paths for end in range(2, len(steps) + 1))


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
