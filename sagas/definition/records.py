"""How a model or a dataclass is stored: as its fields, from which it is put together directly.

A core schema that names the class would borrow the class's own validator, rules and all.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any, cast, get_type_hints

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from sagas.definition.equality import parts, undeclared
from sagas.definition.marks import UNSET
from sagas.definition.schemas import CONFIG, Schema, converted, fields_node

Validated = tuple[dict[str, Any], dict[str, Any] | None, set[str]]  # fields, extras, names set


def record_schema(schema: Schema, stored: Callable[[Schema], Schema]) -> Schema:
    """`stored` gives the schema of each field."""
    cls = schema["cls"]

    def checked(value: Any) -> Any:
        if type(value) not in (cls, schema.get("generic_origin")):
            raise PydanticSerializationUnexpectedValue("another type")
        return value

    if schema.get("root_model"):
        return converted(
            stored(schema["schema"]),
            lambda root: restored(cls, ({"root": root}, None, {"root"})),
            lambda value: checked(value).root,
        )
    node = fields_node(schema)
    own: dict[str, Any] = {name: stored(each) for name, each in field_schemas(schema).items()}
    own[UNSET] = core_schema.with_default_schema(core_schema.any_schema(), default=())
    extras: dict[str, Any] = {"extra_behavior": "ignore"}
    if schema.get("config", {}).get("extra_fields_behavior") == "allow" and not is_dataclass(cls):
        extras = {"extra_behavior": "allow"}
        if "extras_schema" in node:
            extras["extras_schema"] = stored(node["extras_schema"])
    reader = core_schema.model_fields_schema(
        {name: core_schema.model_field(each) for name, each in own.items()}, **extras
    )
    writer = core_schema.typed_dict_schema(
        {name: core_schema.typed_dict_field(each, required=False) for name, each in own.items()},
        config=CONFIG,
        **extras,
    )
    return converted(
        dict(reader),
        lambda found: restored(cls, found),
        lambda value: _written(checked(value)),
        dict(writer),
    )


def field_schemas(schema: Schema) -> dict[str, Schema]:
    listed = fields_node(schema)["fields"]
    if isinstance(listed, dict):
        return {name: each["schema"] for name, each in listed.items()}
    own = {each["name"]: each["schema"] for each in listed}
    # Pydantic leaves out a field that `__post_init__` sets.
    cls = schema["cls"]
    return {each.name: own.get(each.name) or _schema_of(cls, each.name) for each in fields(cls)}


def restored(cls: Any, found: Validated) -> Any:
    values, extras, names = found
    unset = values.pop(UNSET, ())
    record = cls.__new__(cls)
    if not isinstance(record, BaseModel):
        for name, value in values.items():
            object.__setattr__(record, name, value)
        return record
    record.__setstate__(
        {
            "__dict__": values,
            "__pydantic_fields_set__": names - {UNSET, *unset},
            "__pydantic_extra__": extras,
            "__pydantic_private__": None,
        }
    )
    if getattr(cls.model_post_init, "__name__", "") == "init_private_attributes":
        record.model_post_init(None)
    return record


def with_derived_attributes(record: Any) -> Any:
    """Only a hook can make them. It runs on a copy, since it may also convert the fields again."""
    twin = deepcopy(record)
    if isinstance(twin, BaseModel):
        twin.model_post_init(None)
        object.__setattr__(record, "__pydantic_private__", undeclared(twin))
    else:
        twin.__post_init__()
        vars(record).update(undeclared(twin))
    return record


def lost_attributes(value: object) -> list[str]:
    """Those beside a record's fields that reading it back would not make again."""
    if not (isinstance(value, BaseModel) or is_dataclass(value)) or not undeclared(value):
        return []
    twin = restored(type(value), (dict(parts(value) or {}), None, set()))
    with suppress(Exception):  # it may have no hook, or one that needs arguments
        if undeclared(twin) != undeclared(value):
            with_derived_attributes(twin)
    kept = undeclared(twin)
    return [
        f"{type(value).__name__}.{name}"
        for name, each in undeclared(value).items()
        if name not in kept or kept[name] != each
    ]


def _schema_of(cls: type, field: str) -> Schema:
    return dict(TypeAdapter(get_type_hints(cls, include_extras=True)[field]).core_schema)


def _written(record: object) -> dict[str, Any]:
    values = dict(cast(Any, parts(record)))
    if isinstance(record, BaseModel):
        if unset := [name for name in values if name not in record.model_fields_set]:
            values[UNSET] = unset
    return values
