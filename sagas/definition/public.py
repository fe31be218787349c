"""Stored values as an application may show them to its customers."""

import json
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, get_type_hints

from pydantic import RootModel
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from sagas.definition.codec import Codec
from sagas.definition.equality import parts
from sagas.definition.schemas import nodes
from sagas.definition.secrets import masked


def strict_json(data: object) -> Any:
    """Infinity and NaN become text. `to_jsonable_python` would keep them as floats."""
    return json.loads(to_json(data, inf_nan_mode="strings"))


def public(stored: str, restore: Callable[[], object], codecs: Iterable[Codec]) -> Any:
    """Plain JSON, with secrets masked and without the fields that are marked `exclude=True`.

    Only the restored value tells which class each part has. Without it, nothing is shown if one
    of the `codecs` excludes a field.
    """
    try:
        value = restore()
    except Exception:  # a key is missing, or its type has changed and may raise anything
        return None if any(map(_excludes_a_field, codecs)) else masked(stored)
    return _without_excluded(masked(stored), value)


def _without_excluded(data: Any, value: Any) -> Any:
    """It edits the stored JSON, since a model's own serializers may reveal a secret."""
    if not isinstance(data, dict | list):
        return data
    if isinstance(value, RootModel):
        return _without_excluded(data, value.root)
    if isinstance(value, Set):  # which has lost its order, so any member may be any entry
        for member in {type(each): each for each in value}.values():
            data = [_without_excluded(each, member) for each in data]
        return data
    found = parts(value) or {}
    if isinstance(data, list):
        if isinstance(value, Mapping):  # stored as pairs
            found = dict(enumerate(value.items()))
        return [_without_excluded(each, found.get(index)) for index, each in enumerate(data)]
    if isinstance(value, Mapping) and found.keys() != data.keys() and len(found) == len(data):
        found = dict(zip(data, found.values(), strict=True))  # JSON spells every key as text
    kind: type = type(value)
    return {
        name: _without_excluded(each, found.get(name))
        for name, each in data.items()
        if name not in excluded_names(kind)
    }


@cache
def excluded_names(kind: Any) -> set[str]:
    declared = list(getattr(kind, "__pydantic_fields__", {}).items())
    if not declared and is_dataclass(kind):
        declared = [(each.name, each.default) for each in fields(kind)]
        with suppress(NameError):
            for name, hint in get_type_hints(kind, include_extras=True).items():
                declared += ((name, each) for each in getattr(hint, "__metadata__", ()))
    return {name for name, info in declared if isinstance(info, FieldInfo) and info.exclude}


def _excludes_a_field(codec: Codec) -> bool:
    found = nodes(codec.form.schema, codec.form.forms.definitions)
    return any(each.get("serialization_exclude") for each in found)
