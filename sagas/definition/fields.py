"""A stored model, read one field at a time."""

from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator, from_json, to_json

from sagas.core.errors import DefinitionError, InvalidInput
from sagas.definition.codec import Codec
from sagas.definition.secrets import MARKER, Keyring
from sagas.definition.stored_schema import Schema


class Fields:
    def __init__(self, model: type[BaseModel], label: str) -> None:
        if not is_model(model):
            raise DefinitionError(f"{label} must be a pydantic model class, not {model!r}")
        self.model, self.name = model, model.__name__
        self.codec = Codec(model, label)
        self._schemas = _field_schemas(self.codec.schema)
        self._readers: dict[str, SchemaValidator] = {}
        self.fields = self._schemas.keys()

    def is_secret(self, name: str) -> bool:
        return MARKER in repr(self._schemas[name]["schema"])

    def stored(self, data: dict[str, Any], name: str) -> Any:
        """One field as JSON, with its secrets as they are in `data`."""
        if name in data:
            return data[name]
        return from_json(Codec.writer_for(self._schemas[name]).to_json(self._default(name)))

    def field(
        self, data: dict[str, Any], name: str, keyring: Keyring, seen: list[Any] | None = None
    ) -> Any:
        """Restores one field, so that a handler opens no secret that it did not name."""
        if name not in data:
            return self._default(name)
        if name not in self._readers:
            self._readers[name] = Codec.reader_for(self._schemas[name])
        try:
            return self.codec.read(self._readers[name], to_json(data[name]).decode(), keyring, seen)
        except InvalidInput:
            raise InvalidInput(f"the stored field {name} no longer fits its type") from None

    def _default(self, name: str) -> Any:
        info = self.model.model_fields[name]
        if not info.is_required() and not info.default_factory_takes_validated_data:
            default = info.get_default(call_default_factory=True)
            # A factory may make an empty list, but an id or a time would differ between attempts.
            if not (info.default_factory and default):
                return default
        raise InvalidInput(f"the run was started without the input field {name}")


def _field_schemas(schema: Schema) -> dict[str, Schema]:
    definitions = schema.get("definitions", [])
    while schema["type"] != "model-fields":
        if schema["type"] == "definition-ref":
            schema = next(each for each in definitions if each["ref"] == schema["schema_ref"])
        elif schema.get("root_model") or "schema" not in schema:
            raise DefinitionError("an input or event must be a model with named fields")
        else:
            schema = schema["schema"]
    return {
        name: {"type": "definitions", "schema": field["schema"], "definitions": definitions}
        for name, field in schema["fields"].items()
    }


def is_model(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)
