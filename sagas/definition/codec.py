"""Values on their way into and out of the database: validated once, stored as ASCII JSON."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast, get_args

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import (
    CoreSchema,
    ErrorDetails,
    SchemaSerializer,
    SchemaValidator,
    core_schema,
    from_json,
    to_json,
)

from sagas.core.cached import cached_property
from sagas.core.errors import DefinitionError, InvalidInput
from sagas.definition.limits import check_shape, check_size
from sagas.definition.secrets import MARKER, Keyring
from sagas.definition.stored_schema import CONFIG, Schema, field_names, stored_schema

MAX_PROBLEMS = 10
_PYDANTIC_ERRORS = frozenset(get_args(core_schema.ErrorType))
# Pydantic words these from the schema alone. Other messages may quote the value.
_SAFE_TO_QUOTE = {
    *("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "actual_length"),
    *("field_type", "expected", "pattern", "class_name", "class", "max_digits", "decimal_places"),
    *("whole_digits", "expected_schemes", "expected_version"),
}


@dataclass(frozen=True)
class Storage:
    """The settings under which values are stored."""

    keyring: Keyring
    max_bytes: int


class Codec:
    def __init__(self, annotation: Any, label: str) -> None:
        self.label = label
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self._adapter.rebuild()
        except (PydanticUserError, NameError):
            raise DefinitionError(
                f"{label} is annotated {annotation!r}, which pydantic cannot store; use a model, "
                "a dataclass or plain types"
            ) from None
        self.schema = stored_schema(dict(self._adapter.core_schema))

    def validate(self, value: object, storage: Storage, as_json: bool = False) -> Any:
        """`as_json` applies pydantic's rules for JSON, under which a strict date is text."""
        check_shape(value, storage.max_bytes, self.label)
        if as_json:
            return self._checked(self._adapter.validate_json, json.dumps(value))
        return self.parse(value)

    def parse(self, value: object) -> Any:
        return self._checked(self._adapter.validator.validate_python, value)

    def encode(self, value: object, storage: Storage) -> str:
        plain = self._plain(value)
        if plain is None:
            raise InvalidInput(
                f"{self.label} cannot be stored, because {self._culprits(value)} would not read "
                "back equal; annotate its exact type, or use plain JSON"
            )
        check_size(len(plain), storage.max_bytes, self.label)
        if plain.isascii() and MARKER.encode() not in plain:
            return plain.decode()
        return to_json(storage.keyring.seal(from_json(plain)), ensure_ascii=True).decode()

    def decode(self, stored: str, keyring: Keyring, seen: list[Any] | None = None) -> Any:
        return self.read(self._reader, stored, keyring, seen)

    def read(
        self, reader: SchemaValidator, stored: str, keyring: Keyring, seen: list[Any] | None
    ) -> Any:
        plain = to_json(keyring.unseal(from_json(stored), seen)) if MARKER in stored else stored
        return self._checked(reader.validate_json, plain)

    @staticmethod
    def reader_for(schema: Schema) -> SchemaValidator:
        # Without the private flag, a model's class lends its own validator, rules and all.
        return SchemaValidator(cast(CoreSchema, schema), CONFIG, _use_prebuilt=False)

    @staticmethod
    def writer_for(schema: Schema) -> SchemaSerializer:
        return SchemaSerializer(cast(CoreSchema, schema), CONFIG, _use_prebuilt=False)

    @property
    def holds_secrets(self) -> bool:
        return MARKER in repr(self.schema)

    @cached_property
    def _reader(self) -> SchemaValidator:
        return self.reader_for(self.schema)

    @cached_property
    def _writer(self) -> SchemaSerializer:
        return self.writer_for(self.schema)

    def _plain(self, value: object) -> bytes | None:
        try:
            plain = self._writer.to_json(value, warnings=False)
            return plain if self._reader.validate_json(plain) == value else None
        except (ValueError, TypeError):
            return None

    def _culprits(self, value: object) -> str:
        try:
            back = self._reader.validate_json(self._writer.to_json(value, warnings=False))
            names = [name for name, each in vars(back).items() if each != getattr(value, name)]
        except ValidationError as error:
            names = [self._place(problem) for problem in error.errors(include_input=False)]
        except (ValueError, TypeError, AttributeError):
            names = []
        return ", ".join(filter(None, names[:MAX_PROBLEMS])) or f"a {type(value).__name__}"

    def _checked(self, convert: Callable[[Any], Any], given: object) -> Any:
        try:
            return convert(given)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
        # Raised out here, so that the error which holds the input is not chained to it.
        described = [self._describe(problem) for problem in problems[:MAX_PROBLEMS]]
        if len(problems) > MAX_PROBLEMS:
            described.append(f"and {len(problems) - MAX_PROBLEMS} more")
        raise InvalidInput(f"{self.label} is invalid: {'; '.join(described)}")

    def _describe(self, problem: ErrorDetails) -> str:
        kind, message = problem["type"], problem["msg"]
        if kind in ("value_error", "assertion_error"):
            message = "Refused by its validator"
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
