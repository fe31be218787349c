"""Keeps a validator from running on a value that has been through it.

Run twice, one that turns euros into cents would multiply the amount by ten thousand.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator, core_schema

from sagas.definition.forms import Form
from sagas.definition.records import restored
from sagas.definition.schemas import (
    RECORDS,
    VALIDATORS,
    Definitions,
    Schema,
    joined,
    nodes,
    resolved,
    with_children,
)

_NOT_RULES = ("metadata", "ref", "serialization", "field_name", "json_schema_input_schema")


@dataclass(frozen=True)
class Applied:
    """The validators that a value has been through."""

    rules: tuple[Any, ...] = ()  # each with all that it wraps
    functions: tuple[Any, ...] = ()
    model: type[BaseModel] | None = None  # of which the value is a field

    @classmethod
    def by(cls, forms: Iterable[Form], model: type[BaseModel] | None = None) -> "Applied":
        below = (each for form in forms for each in nodes(form.schema, form.forms.definitions))
        found = [each for each in below if _is_rule(each)]
        functions = tuple(_function(each) for each in found if "function" in each)
        return cls(tuple(map(_outline, found)), functions, model)

    def left_of(self, schema: Schema, definitions: Definitions) -> Schema:
        """The schema without these."""
        if schema["type"] in RECORDS:
            return schema
        if _is_rule(target := resolved(schema, definitions)):
            if _outline(target) in self.rules:
                return {"type": "any"}
            if target["type"] in VALIDATORS and _function(target) in self.functions:
                return self.left_of(target["schema"], definitions)
        return with_children(schema, lambda _, child: self.left_of(child, definitions))


def sparing_instances(schema: Schema) -> Schema:
    """An instance was validated when it was made, yet pydantic runs its model validators again."""
    record = schema
    while record["type"] in VALIDATORS and _is_own_validator(record):
        record = record["schema"]
    if record["type"] not in RECORDS:
        return with_children(schema, lambda _, child: sparing_instances(child))
    if record is schema and "revalidate_instances" not in record:
        return schema
    inner: Any = {key: value for key, value in schema.items() if key != "ref"}
    return dict(
        core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if isinstance(value, record["cls"]) else validate(value),
            inner,
            ref=schema.get("ref"),
        )
    )


def model_validators(model: type[BaseModel] | None) -> list[Any]:
    """Those that see a whole model, its hooks included."""
    if model is None:
        return []
    decorated = [each.func for each in model.__pydantic_decorators__.model_validators.values()]
    hooks = [getattr(model, name) for name in ("model_post_init", "__init__")]
    own = (each for each in hooks if each not in (BaseModel.model_post_init, BaseModel.__init__))
    return [_identity(each) for each in (*decorated, *own)]


def by_name(
    schema: Schema, definitions: Definitions, applied: Mapping[str, Applied], without: list[Any]
) -> SchemaValidator:
    """Makes a model from fields that have been through `applied`, `without` those of the whole."""

    def rewritten(node: Schema) -> Schema:
        node = {key: value for key, value in resolved(node, definitions).items() if key != "ref"}
        if node["type"] in VALIDATORS:
            inner = rewritten(node["schema"])
            return inner if _function(node) in without else node | {"schema": inner}
        if node.get("custom_init") and node["cls"].__init__ not in without:
            return node
        if node["type"] == "model":
            config.update(node.get("config", {}), validate_by_name=True)
            make = partial(_made, node["cls"], without)
            inner = rewritten(node["schema"])
            return dict(core_schema.no_info_after_validator_function(make, inner))
        fields = {
            name: {
                "type": field["type"],
                "schema": applied.get(name, Applied()).left_of(field["schema"], definitions),
            }
            for name, field in node["fields"].items()
        }
        return sparing_instances(node | {"fields": fields})

    config: Any = {}
    top = rewritten(schema)
    below = {ref: sparing_instances(each) for ref, each in definitions.items()}
    return SchemaValidator(joined(top, below), config)


def _made(cls: type[BaseModel], without: list[Any], found: Any) -> BaseModel:
    model: BaseModel = restored(cls, found)
    if _identity(cls.model_post_init) not in without:
        model.model_post_init(None)
    return model


def _is_rule(node: Schema) -> bool:
    return node["type"] in (*VALIDATORS, "function-plain", "json") or "now_op" in node


def _is_own_validator(node: Schema) -> bool:
    record = node
    while record["type"] in VALIDATORS:
        record = record["schema"]
    decorators = getattr(record.get("cls"), "__pydantic_decorators__", None)
    own = decorators.model_validators.values() if decorators else ()
    return _function(node) in [_identity(each.func) for each in own]


def _function(node: Schema) -> Any:
    return _identity(node["function"]["function"])


def _identity(function: Any) -> Any:
    """The same for a method and for a subclass's inherited one."""
    function = getattr(function, "__wrapped__", function)
    is_inherited = isinstance(getattr(function, "__self__", None), type)
    return getattr(function, "__func__", function) if is_inherited else function


def _outline(part: Any) -> Any:
    if isinstance(part, dict):
        if part.get("type") in RECORDS:
            return part["cls"]
        return {key: _outline(each) for key, each in part.items() if key not in _NOT_RULES}
    if isinstance(part, partial):
        return _outline([part.func, part.args, part.keywords])
    return [*map(_outline, part)] if isinstance(part, list | tuple) else _identity(part)
