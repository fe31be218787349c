"""Values on their way into and out of the database: validated once, stored as ASCII JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from math import isnan
from typing import Any, get_args

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator, core_schema, from_json, to_json

from sagas.core.cached import cached_property
from sagas.core.errors import DefinitionError, InvalidInput
from sagas.definition.equality import descendants, parts
from sagas.definition.forms import MISFITS, Form, UnknownClass, form_of
from sagas.definition.json_numbers import check_not_rounded, with_exact_decimals
from sagas.definition.limits import bounded, check_shape, check_size, everything_in
from sagas.definition.marks import UNSET, ascii_json, unmarked
from sagas.definition.records import field_schemas, lost_attributes
from sagas.definition.schemas import RECORDS, Schema, joined, nodes, resolved
from sagas.definition.secrets import MARKER, Keyring
from sagas.definition.stored_schema import bare, field_names, unstorable_part
from sagas.definition.validators import Applied, sparing_instances

MAX_PROBLEMS = 10
_UNSET, _SECRET = UNSET.encode(), MARKER.encode()
_PYDANTIC_ERRORS = frozenset(get_args(core_schema.ErrorType))
# Pydantic words these from the schema alone. Other messages may quote the value.
_SAFE_TO_QUOTE = {
    *("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "actual_length"),
    *("field_type", "expected", "pattern", "class_name", "class", "max_digits", "decimal_places"),
    *("whole_digits", "expected_schemes", "expected_version", "discriminator", "encoding"),
}
_UNTYPED = {"any", "dict", "ordered-dict", "counter", "typed-dict"}
# These may be given an object of any class, and read it in a way of their own.
_TAKE_OBJECTS = {"function-before", "function-wrap", "function-plain", "is-instance"}
_LARGE_EXPONENT = re.compile(rb"E[+-][0-9]{4}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DATE, _TIME = "a date such as 2030-12-31", "a date and time such as 2030-12-31T23:59:00Z"
_EXPECTED = {
    **dict.fromkeys(("date_parsing", "date_from_datetime_parsing"), _DATE),
    **dict.fromkeys(("datetime_parsing", "datetime_from_date_parsing"), _TIME),
    "time_parsing": "a time such as 23:59:00",
    "time_delta_parsing": "a duration, as seconds or such as P1DT12H",
    "uuid_parsing": "a UUID: 32 hexadecimal digits",
    **dict.fromkeys(("url_parsing", "url_syntax_violation"), "a URL with its scheme"),
    "json_invalid": "JSON",
    "string_unicode": "valid Unicode: UTF-8, with no lone surrogate",
}


@dataclass(frozen=True)
class ValueSettings:
    """The settings under which values are stored."""

    keyring: Keyring
    max_bytes: int


@dataclass(frozen=True)
class Validated:
    """A result that the service which made it has validated."""

    value: object


class Codec:
    def __init__(self, annotation: Any, label: str) -> None:
        self.label = label
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self._adapter.rebuild()
            self.form = form_of(self._adapter.core_schema)
            part = unstorable_part(self.form.schema, self.form.forms.definitions)
        except NameError as error:
            raise DefinitionError(
                f"{label} refers to {error.name}, which is not defined yet; define or import it "
                "first"
            ) from None
        except PydanticUserError:
            part = f"annotated {annotation!r}"
        if part:
            raise DefinitionError(
                f"{label} is {part}, which pydantic cannot store; use a model, a dataclass or "
                "plain types"
            )

    def validate(self, value: object, storage: ValueSettings, as_json: bool = False) -> Any:
        """`as_json` applies pydantic's rules for JSON, under which a strict date is text."""
        if isinstance(value, Validated):
            check_shape(value.value, storage.max_bytes, self.label)
            return self.checked(self._constraints.validate_python, value.value)
        value = bounded(value, storage.max_bytes, self.label, self._lazy)
        if not as_json:
            return self.parse(value)
        if any(map(_has_a_surrogate, everything_in(value))):
            raise InvalidInput(f"{self.label} cannot be stored, because {self._obstacle(value)}")
        read = self._adapter.validate_json
        text = (
            with_exact_decimals(value, read) if "decimal" in self.form.kinds else json.dumps(value)
        )
        valid = self.checked(read, text)
        check_shape(valid, storage.max_bytes, self.label)
        check_not_rounded(value, valid, self.label)
        return valid

    def parse(self, value: object) -> Any:
        return self.checked(self._validator.validate_python, value)

    def encode(self, value: object, storage: ValueSettings) -> str:
        if "json" in self.form.kinds:  # which was only text when it was measured
            check_shape(value, storage.max_bytes, self.label)
        try:
            text = self.form.write(value)
        except ValueError:
            text = b""
        if "decimal" in self.form.kinds and _LARGE_EXPONENT.search(text):  # and so may this be
            check_shape(value, storage.max_bytes, self.label)
        if not text or (_UNSET in text and self._holds_marks(self.form, value)):
            check_shape(value, storage.max_bytes, self.label)  # a validator may have changed it
            raise InvalidInput(f"{self.label} cannot be stored, because {self._obstacle(value)}")
        if len(text) > storage.max_bytes:  # our own marks do not count
            check_size(len(to_json(unmarked(from_json(text)))), storage.max_bytes, self.label)
        if text.isascii() and _SECRET not in text:
            return text.decode()
        return ascii_json(storage.keyring.seal(from_json(text)))

    def decode(self, stored: str, keyring: Keyring, seen: list[Any] | None = None) -> Any:
        return self.read(self.form, stored, keyring, seen)

    def read(self, form: Form, stored: str, keyring: Keyring, seen: list[Any] | None) -> Any:
        try:
            return self._read(form, stored, keyring, seen)
        except InvalidInput:
            raise
        except MISFITS as error:
            kind = type(error).__name__  # its text may quote the value
        raise InvalidInput(
            f"{self.label} cannot be read: it is damaged, or of another type ({kind})"
        )

    def _read(self, form: Form, stored: str, keyring: Keyring, seen: list[Any] | None) -> Any:
        opened = MARKER in stored
        text = to_json(keyring.unseal(from_json(stored), seen)) if opened else stored.encode()
        if _UNSET in text and not form.kinds.isdisjoint(_UNTYPED):
            with suppress(*MISFITS):
                if not self._holds_marks(form, value := form.read(text)):
                    return value
            # Another service, or newer code, reads a model as a dictionary.
            text = to_json(unmarked(from_json(text)))
        return self.checked(form.read, text)

    @property
    def holds_secrets(self) -> bool:
        return "secret" in self.form.kinds

    @cached_property
    def record(self) -> Schema | None:
        """The schema of the model or dataclass, if that is what this holds."""
        schema, definitions = self.form.schema, self.form.forms.definitions
        while (inner := resolved(bare(schema), definitions)) is not schema:
            schema = inner
        return schema if schema["type"] in RECORDS and not schema.get("root_model") else None

    @cached_property
    def _lazy(self) -> type:
        """What pydantic could only take for a list of items."""
        found = nodes(self.form.schema, self.form.forms.definitions)
        reads_attributes = any(each.get("config", {}).get("from_attributes") for each in found)
        return Iterator if reads_attributes or self.form.kinds & _TAKE_OBJECTS else Iterable

    @cached_property
    def _validator(self) -> SchemaValidator:
        return self._validator_for(self.form.schema)

    @cached_property
    def _constraints(self) -> SchemaValidator:
        form = self.form
        return self._validator_for(Applied.by([form]).left_of(form.schema, form.forms.definitions))

    def _validator_for(self, schema: Schema) -> SchemaValidator:
        return SchemaValidator(sparing_instances(joined(schema, self.form.forms.definitions)))

    @staticmethod
    def _holds_marks(form: Form, value: object) -> bool:
        return not form.kinds.isdisjoint(_UNTYPED) and any(
            isinstance(each, dict) and UNSET in each for each in descendants(value)
        )

    def _obstacle(self, value: object) -> str:
        for each in everything_in(value):
            if _has_a_surrogate(each):
                return "it holds text with a lone surrogate, which is not valid Unicode"
            if (isinstance(each, float) and isnan(each)) or (
                isinstance(each, Decimal) and each.is_nan()
            ):
                return "it holds NaN, which would not read back equal"
        if lost := {name: 1 for each in descendants(value) for name in lost_attributes(each)}:
            return (
                f"only fields are kept, and {', '.join(list(lost)[:MAX_PROBLEMS])} would be lost; "
                "make it a field, or derive it from the fields in model_post_init or __post_init__"
            )
        return (
            f"{self._culprits(value)} would not read back equal; annotate its exact type, or use "
            "plain JSON"
        )

    def _culprits(self, value: object) -> str:
        schemas, names = field_schemas(self.record) if self.record else {}, []
        for name, each in (parts(value) or {}).items() if schemas else ():
            try:
                self.form.forms.of(schemas.get(name, {"type": "any"})).write(each)
            except ValueError:
                names.append(name if name in schemas else "an extra field")
        return ", ".join(names[:MAX_PROBLEMS]) or f"a {type(value).__name__}"

    def checked(self, convert: Callable[[Any], Any], given: object) -> Any:
        try:
            return convert(given)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
        except UnknownClass as error:
            raise InvalidInput(f"{self.label} cannot be read: {error}") from None
        # Raised out here, so that the error which holds the input is not chained to it.
        described = [self._describe(problem) for problem in problems[:MAX_PROBLEMS]]
        if len(problems) > MAX_PROBLEMS:
            described.append(f"and {len(problems) - MAX_PROBLEMS} more")
        raise InvalidInput(f"{self.label} is invalid: {'; '.join(described)}")

    def _describe(self, problem: ErrorDetails) -> str:
        kind, message = problem["type"], problem["msg"]
        if kind in ("value_error", "assertion_error"):
            message = "Refused by its validator"
        elif kind in _EXPECTED:
            message = f"Input should be {_EXPECTED[kind]}"
        elif kind == "union_tag_invalid":
            message = "{discriminator} should be one of {expected_tags}".format_map(problem["ctx"])
        elif kind not in _PYDANTIC_ERRORS or problem.get("ctx", {}).keys() - _SAFE_TO_QUOTE:
            message = f"Not valid ({kind})"
        place = self._place(problem)
        return f"{place}: {message}" if place else message

    def _place(self, problem: ErrorDetails) -> str:
        # Field names and list positions are shown. A dictionary's keys are data.
        parts = [
            str(part) if part in self._names or (isinstance(part, int) and part < 10_000) else "*"
            for part in problem["loc"]
        ]
        if problem["type"] == "extra_forbidden" and str(problem["loc"][-1]).isidentifier():
            parts[-1] = str(problem["loc"][-1])[:64]
        return ".".join(parts)

    @cached_property
    def _names(self) -> set[str]:
        return field_names(self._adapter.core_schema)


def _has_a_surrogate(value: object) -> bool:
    return isinstance(value, str) and not value.isascii() and bool(_SURROGATE.search(value))
