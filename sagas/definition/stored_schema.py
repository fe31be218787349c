"""Turns a pydantic core schema into the one by which values are stored and read back.

A value is validated once. Reading must only restore types: run again, a validator that converts
dollars to cents would multiply, and a date that had to be in the future would stop loading.
"""

from operator import attrgetter
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import CoreConfig, PydanticSerializationUnexpectedValue, core_schema

from sagas.definition.secrets import MARKER

Schema = dict[str, Any]

CONFIG = CoreConfig(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")

_CHILDREN = {
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "steps"),
    *("choices", "fields", "definitions", "json_schema", "python_schema", "arguments_schema"),
}
_DROPPED = {
    *("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "allow_inf_nan"),
    *("min_length", "max_length", "pattern", "now_op", "tz_constraint", "strict"),
    *("to_lower", "to_upper", "strip_whitespace", "coerce_numbers_to_str", "validate_default"),
    *("validation_alias", "serialization_alias", "alias", "metadata", "computed_fields"),
    *("serialization_exclude", "serialization_exclude_if", "custom_init", "init"),
}
_VALIDATORS = ("function-before", "function-after", "function-wrap")
_OWN_REPRESENTATION = (*_VALIDATORS, "function-plain", "json-or-python", "is-instance", "union")


def stored_schema(schema: Schema) -> Schema:
    kind = schema.get("type")
    if kind == "lax-or-strict":
        return _replaced(schema, schema["lax_schema"])
    if kind == "json" and "schema" in schema:
        return _replaced(schema, schema["schema"])
    if kind in _VALIDATORS and not _belongs_to_a_type(schema["function"]["function"]):
        return _replaced(schema, schema["schema"])
    if kind == "json-or-python" and _builds_a_secret(schema["json_schema"]):
        return _marked_secret(schema)
    stored = {
        key: _children(key, value) if key in _CHILDREN else value
        for key, value in schema.items()
        if key not in _DROPPED
    }
    if kind in ("model", "dataclass", "typed-dict"):
        allows = schema.get("config", {}).get("extra_fields_behavior") == "allow"
        stored["config"] = {**CONFIG, "extra_fields_behavior": "allow" if allows else "ignore"}
        hook = getattr(schema.get("cls"), "model_post_init", None)
        if getattr(hook, "__name__", "") != "init_private_attributes":
            stored.pop("post_init", None)
    if stored.get("extra_behavior") == "forbid":
        del stored["extra_behavior"]
    serializer = stored.get("serialization", {})
    if "function" in serializer and not _belongs_to_a_type(serializer["function"]):
        # A user's serializer is kept only where it has displaced the type's own.
        if kind not in _OWN_REPRESENTATION:
            del stored["serialization"]
    elif "schema" in serializer:
        stored["serialization"] = {**serializer, "schema": stored_schema(serializer["schema"])}
    return stored


def field_names(schema: object) -> set[str]:
    """Every name and alias of a field: the parts of an error's location that are not data."""
    if isinstance(schema, list | tuple):
        return set().union(*map(field_names, schema))
    if not isinstance(schema, dict):
        return set()
    fields, alias = schema.get("fields"), schema.get("validation_alias")
    names = {name for name in fields or () if isinstance(name, str)}
    if isinstance(alias, str):
        names.add(alias)
    return names | field_names([value for key, value in schema.items() if key != "default"])


def _children(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        if key in ("fields", "choices"):
            return {name: _children("", child) for name, child in value.items()}
        return stored_schema(value)
    if isinstance(value, list | tuple):
        return type(value)(_children("", child) for child in value)
    return value


def _replaced(outer: Schema, inner: Schema) -> Schema:
    carried = {"ref": outer["ref"]} if "ref" in outer else {}
    if outer["type"] == "lax-or-strict" and "serialization" in outer:
        carried["serialization"] = outer["serialization"]
    return stored_schema({**inner, **carried})


def _belongs_to_a_type(function: Any) -> bool:
    """Whether it is how a type such as Path or HttpUrl is built or written, rather than a rule."""
    name = getattr(function, "__qualname__", "")
    owner = getattr(function, "__self__", None)
    if isinstance(function, type | attrgetter):
        return True
    if name.startswith("PathType.") or name.endswith(".val_func"):
        return False  # pydantic's own rules: the file exists, a predicate holds
    if isinstance(owner, type) and issubclass(owner, BaseModel):
        return False
    return (
        (getattr(function, "__module__", None) or "").startswith(("pydantic.", "pydantic_"))
        or "__get_pydantic_core_schema__" in name
        or hasattr(owner, "__get_pydantic_core_schema__")
    )


def _builds_a_secret(schema: Schema) -> bool:
    build = schema["function"]["function"] if schema["type"] == "function-after" else None
    if isinstance(build, type):
        return issubclass(build, SecretStr | SecretBytes)
    return getattr(build, "__qualname__", "").startswith("Secret.")


def _marked_secret(schema: Schema) -> Schema:
    """Writes a secret as {MARKER: value}, for `Keyring.seal` to find without knowing types."""
    build = schema["json_schema"]["function"]["function"]
    inner: Any = stored_schema(schema["json_schema"]["schema"])
    marked = core_schema.typed_dict_schema(
        {MARKER: core_schema.typed_dict_field(inner)}, config=CONFIG
    )

    def mark(secret: object) -> dict[str, object]:
        if not isinstance(secret, SecretStr | SecretBytes | Secret):
            raise PydanticSerializationUnexpectedValue("not a secret")
        return {MARKER: secret.get_secret_value()}

    return dict(
        core_schema.no_info_after_validator_function(
            lambda value: build(value[MARKER]),
            marked,
            ref=schema.get("ref"),
            serialization=core_schema.plain_serializer_function_ser_schema(
                mark, return_schema=marked
            ),
        )
    )
