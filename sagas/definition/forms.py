"""The JSON of one type: plain where that reads back the same, and else with the marks it needs."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime, time
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import (
    SchemaSerializer,
    SchemaValidator,
    core_schema,
    from_json,
    to_json,
    to_jsonable_python,
)

from sagas.core.cached import cached_property
from sagas.definition.equality import reads_back, undeclared, zone_of
from sagas.definition.marks import AS, VALUE, is_wrapped, unmarked
from sagas.definition.records import with_derived_attributes
from sagas.definition.schemas import (
    CONFIG,
    RECORDS,
    Definitions,
    Schema,
    children,
    converted,
    joined,
    nodes,
    resolved,
    split,
)
from sagas.definition.stored_schema import bare, is_secret, stored_schema

# What pydantic, a custom type or a hook raises for a value or a text that is not its own.
MISFITS = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, PydanticUserError)
_ANY: Any = {"type": "any"}
_AS = AS.encode()
_UNIONS = ("union", "tagged-union")
_SEQUENCES = {"tuple": tuple, "deque": deque}
_MAPPINGS = {"dict": dict, "ordered-dict": OrderedDict, "counter": Counter}
_PARTS = ""  # no mark of its own, but its parts may have some
# What has failed during one write, by the ids of its form and itself. A nested union would try
# each of its members on each of these again, at every level.
_failed: ContextVar[dict[tuple[int, int], object]] = ContextVar("failed")


class UnknownClass(LookupError):
    pass


class Forms:
    """Those of the types in one annotation."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self._forms: dict[int, tuple[Schema, Form]] = {}

    def of(self, schema: Schema) -> "Form":
        schema = resolved(schema, self.definitions)
        if id(schema) not in self._forms:  # kept beside it, so that its id is not reused
            self._forms[id(schema)] = schema, Form(schema, self)
        return self._forms[id(schema)][1]

    @cached_property
    def stored(self) -> Definitions:
        return {ref: stored_schema(each) for ref, each in self.definitions.items()}


def form_of(schema: Any) -> "Form":
    top, definitions = split(schema)
    return Forms(definitions).of(top)


class _Converter:
    def __init__(self, schema: Schema, forms: Forms) -> None:
        self._schema = joined(schema, forms.stored)

    @cached_property
    def reader(self) -> SchemaValidator:
        return SchemaValidator(self._schema, CONFIG)

    @cached_property
    def writer(self) -> SchemaSerializer:
        return SchemaSerializer(self._schema, CONFIG)


class Form:
    def __init__(self, schema: Schema, forms: Forms) -> None:
        self.schema, self.forms = schema, forms
        self._bare = bare(schema)
        self._has_fields = self._bare["type"] in RECORDS and not self._bare.get("root_model")
        self._converters: dict[str, _Converter | None] = {}

    @cached_property
    def kinds(self) -> set[str]:
        """The types of all its parts, in pydantic's words."""
        found = nodes(self.schema, self.forms.definitions)
        return {"secret" if is_secret(each) else each["type"] for each in found}

    def write(self, value: object) -> bytes:
        """Raises `ValueError` if nothing would read back as this value."""
        try:
            text = self._plain.writer.to_json(value, warnings=False)
            back = self.read(text)
            if reads_back(back, value, True) if self._needs_a_close_look else back == value:
                return text
        except MISFITS:
            pass
        failed, key = _failed.get({}), (id(self), id(value))
        token = _failed.set(failed)
        try:
            if key not in failed and (marked := self._marked(value)):
                return marked
        finally:
            _failed.reset(token)
        failed[key] = self, value  # kept, so that their ids are not reused
        raise ValueError("it would not read back equal")

    def read(self, text: bytes) -> Any:
        if _AS not in text:
            return self._plain.reader.validate_json(text)
        data, kind = from_json(text), self._bare["type"]
        if is_wrapped(data) and (converter := self._converter(str(data[AS]))):
            return converter.reader.validate_json(to_json(data[VALUE]))
        # Another service, or newer code, may read a value as a type that knows nothing of its mark.
        if kind in ("any", *_UNIONS):
            return self._plain.reader.validate_json(to_json(unmarked(data)))
        wraps_another = kind == "definition-ref" or (
            "schema" in self._bare and not self._has_fields
        )
        if is_wrapped(data) and not wraps_another:
            return self.read(to_json(data[VALUE]))
        return self._by_parts.reader.validate_json(text)

    def _marked(self, value: object) -> bytes | None:
        nearest = None
        for word in self._words(value):
            with suppress(*MISFITS):
                text = self._written_as(word, value)
                if reads_back(back := self.read(text), value, exactly=False):
                    if self._bare["type"] not in _UNIONS or reads_back(back, value, exactly=True):
                        return text
                    nearest = nearest or text
        return nearest

    @cached_property
    def _needs_a_close_look(self) -> bool:
        """Elsewhere `==` is enough, and much quicker."""
        overlooked = {"datetime", "time", "dataclass", "function-plain", "definitions", *_UNIONS}
        return not self.kinds.isdisjoint(overlooked)

    @cached_property
    def _plain(self) -> _Converter:
        return _Converter(stored_schema(self.schema), self.forms)

    @cached_property
    def _by_parts(self) -> _Converter:
        return _Converter(self._parts_schema(), self.forms)

    def _parts_schema(self) -> Schema:
        if self._bare["type"] == "definitions":
            return _delegating(form_of(self._bare))
        if self._bare["type"] == "definition-ref":
            return self._part(self._bare)
        return stored_schema(self._bare, self._part)

    def _part(self, schema: Schema) -> Schema:
        return _delegating(self.forms.of(schema))

    def _written_as(self, word: str, value: object) -> bytes:
        if word == _PARTS:
            return self._by_parts.writer.to_json(value, warnings=False)
        converter: Any = self._converter(word)
        data = from_json(converter.writer.to_json(value, warnings=False))
        return to_json({AS: word, VALUE: data})

    def _words(self, value: object) -> Iterator[str]:
        """The marks under which this value might read back, simplest first."""
        schema, kind = self._bare, self._bare["type"]
        if kind in _UNIONS:
            yield from self._choices
        elif kind in RECORDS and type(value) is not schema["cls"]:
            yield _PARTS
            yield f"class {type(value).__module__}.{type(value).__qualname__}"
        else:
            yield _PARTS
        if kind in ("datetime", "time") and isinstance(value, datetime | time):
            yield f"zone {zone_of(value) or ''}".strip()
        elif kind == "list":
            yield from (word for word, each in _SEQUENCES.items() if isinstance(value, each))
        elif kind in _MAPPINGS:
            yield "pairs"
        elif kind == "enum" and isinstance(value, Enum):
            yield f"member {value.name}"
        elif kind in RECORDS and undeclared(value):
            yield "derived"
        elif kind == "default" and "default" in schema and schema["default"] == value:
            yield "default"  # which pydantic does not hold to the field's type
        elif kind == "nullable":
            yield "present"  # though it is written as null
        elif kind == "function-plain":
            yield "validated"

    def _converter(self, word: str) -> _Converter | None:
        if word not in self._converters:
            schema = self._schema_for(*word.partition(" ")[::2])
            self._converters[word] = _Converter(schema, self.forms) if schema else None
        return self._converters[word]

    def _schema_for(self, word: str, name: str) -> Schema | None:
        schema, kind = self._bare, self._bare["type"]
        if kind in _UNIONS and word in self._choices:
            return self._part(self._choices[word])
        if kind == "datetime" and word == "zone":
            return converted({"type": "str"}, lambda text: _in_zone(text, name), datetime.isoformat)
        if kind == "time" and word == "zone":
            return converted({"type": "str"}, lambda text: _time_in(text, name), time.isoformat)
        if kind == "list" and word in _SEQUENCES:
            return converted(self._parts_schema(), _SEQUENCES[word], list)
        if kind in _MAPPINGS and word == "pairs":
            pair: Any = [
                self._part(schema.get(each, _ANY)) for each in ("keys_schema", "values_schema")
            ]
            pairs = core_schema.list_schema(core_schema.tuple_schema(pair))
            make = _MAPPINGS[kind]
            return converted(pairs, lambda found: make(dict(found)), lambda each: [*each.items()])
        if kind == "enum" and word == "member":
            return converted(_ANY, lambda _: schema["cls"][name], to_jsonable_python)
        if self._has_fields and word == "derived":
            return converted(self._parts_schema(), with_derived_attributes, lambda each: each)
        if self._has_fields and word == "class":
            return _delegating(form_of(TypeAdapter(_subclass(schema["cls"], name)).core_schema))
        if kind == "nullable" and word == "present":
            return self._part(schema["schema"])
        if kind == "default" and word == "default":
            return dict(_ANY)
        if kind == "function-plain" and word == "validated":
            return self._part(schema["serialization"]["schema"])
        return None

    @cached_property
    def _choices(self) -> dict[str, Schema]:
        """By a word that stays the same when a deploy reorders them."""
        found: dict[str, Schema] = {}
        for choice in children(self._bare):
            word = _describe(choice)
            while found.setdefault(word, choice) != choice:
                word += "+"
        return found


def _delegating(form: Form) -> Schema:
    return converted(
        _ANY, lambda data: form.read(to_json(data)), lambda value: from_json(form.write(value))
    )


def _in_zone(text: str, name: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if not name:
        return moment
    for fold in (0, 1):  # also for a time that a clock change skips
        local = moment.replace(tzinfo=ZoneInfo(name), fold=fold)
        if local.utcoffset() == moment.utcoffset():
            return local
    return moment.astimezone(ZoneInfo(name))  # the zone's rules have changed, and the instant stays


def _time_in(text: str, zone: str) -> time:
    clock = time.fromisoformat(text)
    return clock.replace(tzinfo=ZoneInfo(zone)) if zone else clock


def _subclass(base: type, name: str) -> type:
    """Only among the classes that are loaded: stored text never causes an import."""
    family = [base]
    for each in family:
        if f"{each.__module__}.{each.__qualname__}" == name:
            return each
        family += reversed(type.__subclasses__(each))
    raise UnknownClass(f"the class {name} is not imported")


def _describe(schema: Schema) -> str:
    schema = bare(schema)
    if reference := schema.get("schema_ref") or schema.get("ref"):
        return str(reference.partition(":")[0].rpartition(".")[2])
    inner = ",".join(map(_describe, children(schema, without=("python_schema", "fields"))))
    return f"<{schema['type']}:{inner}>" if inner else f"<{schema['type']}>"
