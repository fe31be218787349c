"""What a run is found and ordered by: its `labels`, the parts of its key, and its `fair_by`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from enum import Enum
from typing import Any
from uuid import UUID
from zlib import crc32

from pydantic import BaseModel

from sagas.core.errors import DefinitionError, InvalidInput
from sagas.core.keys import key_label
from sagas.definition.inputs import MAX_KEY_BYTES, InputModel
from sagas.definition.kinds import may_take
from sagas.definition.names import suggestion

MAX_LABELS = 1000
FILTERS = ("state", "key", "search", "step", "since", "until", "older_than", "newer_than")
_VALUE: Any = str | int | UUID | date | Enum
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LISTS = (list, tuple, set, frozenset)


class Labels:
    def __init__(
        self, saga: str, input: InputModel, names: Sequence[str], fair_by: str | None
    ) -> None:
        self._saga, self._input, self._fair_by = saga, input, fair_by
        self.names = (names,) if isinstance(names, str) else tuple(names)
        for name in self.names:
            self._check_field("labels", name, _VALUE | list[_VALUE] | tuple | set | frozenset)
            if name in FILTERS:
                raise DefinitionError(f"{saga}: {name!r} cannot be a label, since runs() takes it")
        if fair_by is not None:
            self._check_field("fair_by", fair_by, _VALUE)
        key = input.key if len(input.key) > 1 else ()
        self._key_parts = {name: key_label(place) for place, name in enumerate(key)}
        self.stored_names = self._key_parts | {name: name for name in self.names}  # by field

    def __bool__(self) -> bool:
        return bool(self.names or self._key_parts or self._fair_by)

    def of(self, input: BaseModel) -> tuple[tuple[str, str], ...]:
        """A list gives one label for each of its items. None and blank text give none."""
        fields = [*zip(self.names, self.names, strict=True), *self._key_parts.items()]
        found = {
            (label, text) for name, label in fields for text in _texts(name, getattr(input, name))
        }
        if len(found) > MAX_LABELS:
            raise InvalidInput(f"the input has more than the limit of {MAX_LABELS:,} labels")
        return tuple(sorted(found))

    def tenant_of(self, input: BaseModel) -> int:
        """A hash, which erasing need not remove. 0 without `fair_by`."""
        if self._fair_by is None:
            return 0
        value = getattr(input, self._fair_by)
        return 1 + crc32(repr(list(_texts(self._fair_by, value))).encode()) % (2**31 - 1)

    def wanted(self, given: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
        """The stored labels for these fields and values."""
        known = self.stored_names
        for name in given.keys() - known:
            raise InvalidInput(
                f"{self._saga} has no label {name!r}; see labels=. "
                + suggestion(name, [*known, *FILTERS])
            )
        return tuple((known[name], wanted_text(name, value)) for name, value in given.items())

    def _check_field(self, option: str, name: str, kind: Any) -> None:
        where, input = f"{self._saga}: {option} names {name!r}", self._input
        if not isinstance(name, str) or name not in input.fields:
            raise DefinitionError(
                f"{where}, which is not an input field. {suggestion(str(name), input.fields)}"
            )
        if input.is_secret(name):
            raise DefinitionError(f"{where}, which is a secret")
        annotation = input.annotation(name)
        if not may_take(kind, annotation) or annotation in (datetime, datetime | None):
            raise DefinitionError(f"{where}, which is not text, an integer, a UUID or a date")


def text_of(name: str, value: object) -> str:
    value = value.value if isinstance(value, Enum) else value
    if not isinstance(value, _VALUE) or isinstance(value, datetime):
        kind = type(value).__name__
        raise InvalidInput(f"{name} must be text, an integer, a UUID or a date, not {kind}")
    text = str(value)
    if isinstance(value, bool) or _UUID.fullmatch(text):
        text = text.lower()
    if len(text.encode(errors="replace")) > MAX_KEY_BYTES:
        raise InvalidInput(f"the label {name} is longer than the limit of {MAX_KEY_BYTES} bytes")
    return text


def wanted_text(name: str, value: object) -> str:
    """What to look for. Blank text is never stored, so it would match nothing in silence."""
    if not (text := text_of(name, value)).strip():
        raise InvalidInput(f"the label {name} must not be empty")
    return text


def _texts(name: str, value: object) -> Iterator[str]:
    for each in value if isinstance(value, _LISTS) else [value]:
        if each is not None and (text := text_of(name, each)).strip():
            yield text
