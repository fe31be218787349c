"""The fields of a form for a step's result or a signal's value, made from its type."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, get_args

from pydantic import PydanticUserError, TypeAdapter

from sagas.api.status import Basis
from sagas.console import parsing
from sagas.core.errors import InvalidInput
from sagas.core.plan import handler_of
from sagas.definition.choreography import Subscriber
from sagas.definition.steps import Step

MAX_DEPTH = 3  # of models in models; anything deeper is typed as JSON
_Schema = dict[str, Any]
_EXAMPLES = {
    "date": "2030-12-31",
    "date-time": "2030-12-31T23:59:00Z",
    "time": "23:59:00",
    "duration": "P1DT12H",
    "array": "[…]",
    "object": "{…}",
}


@dataclass(frozen=True)
class Input:
    """One field. It is for the whole value if its `path` is empty."""

    name: str
    path: tuple[str, ...]
    label: str
    kind: Literal["text", "secret", "number", "choice", "json"]
    required: bool
    null_if_blank: bool = False  # and otherwise it is left out, for its default
    choices: tuple[tuple[str, str], ...] = ()  # each as JSON, with its label
    example: str = ""
    about: str = ""


def step_for(basis: Basis, operation: str) -> Step[..., Any] | None:
    """The code of a step or an item, if this process has it."""
    saga = basis.engine.sagas.get(basis.run.plan.saga)
    known = basis.engine.names(basis.run, operation)[1]
    return saga.steps.get(handler_of(known)) if saga else None


@lru_cache(maxsize=256)
def inputs_for(step: Step[..., Any], label: str) -> tuple[Input, ...]:
    if isinstance(step, Subscriber) and len(step.events) > 1:
        example = " or ".join(f'{{"{name}": {{…}}}}' for name in step.events)
        return (Input("value", (), f"{label}, as JSON", "json", False, True, example=example),)
    kind = step.result_type
    if isinstance(step, Subscriber) and step.failure and step.events:
        # Its failure event is given by resolving it as rejected.
        [event] = step.events.values()
        kind = event.model | None if type(None) in get_args(kind) else event.model
    try:
        schema = TypeAdapter(kind).json_schema()
    except PydanticUserError:  # it can be stored, but not described
        schema = {}
    return tuple(_inputs(schema, schema.get("$defs", {}), (), label, required=True))


def value_from(inputs: Sequence[Input], form: Mapping[str, str]) -> Any:
    """As JSON would give it, for the step's own type to check."""
    record: dict[str, Any] = {}
    for each in inputs:
        text = form.get(each.name, "")
        value = _read(each, text) if text.strip() else None
        if not each.path:
            return value
        parent = record
        for part in each.path[:-1]:
            parent = parent.setdefault(part, {})
        if text.strip() or each.null_if_blank:
            parent[each.path[-1]] = value
    return record if inputs else None


def _read(field: Input, text: str) -> Any:
    if field.kind in ("text", "secret"):
        return text
    try:
        return parsing.json_value(text, field.label)
    except InvalidInput:
        if field.kind == "number":
            raise InvalidInput(f"{field.label} must be a number, such as 12 or 0.5") from None
        raise


def _inputs(
    schema: _Schema, known: _Schema, path: tuple[str, ...], label: str, required: bool
) -> Iterator[Input]:
    options = [_resolved(each, known) for each in schema.get("anyOf", [schema])]
    others = [each for each in options if each.get("type") != "null"]
    if not others and not path:
        return
    nullable, kinds = len(others) < len(options), [each.get("type") for each in others]
    # A decimal is a number or a string, and only the string is exact.
    own = others[-1] if len(others) == 1 or kinds == ["number", "string"] else {}
    # A model that may be absent is typed as JSON, where blank can mean that.
    if own.get("properties") and required and not nullable and len(path) < MAX_DEPTH:
        for name, part in own["properties"].items():
            inner = (*path, name)
            yield from _inputs(part, known, inner, ".".join(inner), name in own.get("required", ()))
        return
    field = Input(
        ".".join(("field", *path)),
        path,
        label,
        "text",
        required=required and not nullable and bool(own),
        null_if_blank=required and (nullable or not own),
        example=_EXAMPLES.get(str(own.get("format", own.get("type"))), ""),
        about=schema.get("description", "") if path else "",
    )
    yield _typed(field, own)


def _typed(field: Input, schema: _Schema) -> Input:
    kind = schema.get("type")
    if kind == "boolean":
        return replace(field, kind="choice", choices=(("true", "yes"), ("false", "no")))
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        choices = tuple((json.dumps(each), str(each)) for each in values)
        return replace(field, kind="choice", choices=choices)
    if kind in ("integer", "number"):
        return replace(field, kind="number", example="a number")
    if kind == "string":
        return replace(field, kind="secret" if schema.get("writeOnly") else "text")
    if names := schema.get("properties"):
        field = replace(field, example="{" + ", ".join(f'"{name}": …' for name in names) + "}")
    name = field.name if field.path else "value"
    return replace(field, name=name, kind="json", label=f"{field.label}, as JSON")


def _resolved(schema: _Schema, known: _Schema) -> _Schema:
    return dict(known[schema["$ref"].rpartition("/")[2]]) if "$ref" in schema else schema
