"""What stored JSON says about a value where plain JSON would lose it. Part of the stored format.

A model lists the fields that its caller did not set under UNSET. Anything else that needs a word,
such as a time zone or the member of a union, is wrapped: `{AS: word, VALUE: its JSON}`.
So is a fallback's result, which stands for its step's and has a type of its own.
"""

import json
import re
from typing import Any

from pydantic_core import to_json

UNSET = "$sagas.unset"
AS = "$sagas.as"
VALUE = "$sagas.value"
_FALLBACK = f'{{"{AS}":"fallback '
_ITS_VALUE = f'","{VALUE}":'
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")


def ascii_json(data: Any) -> str:
    """Pydantic's JSON, which it cannot itself escape before 2.12."""
    return _BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], to_json(data).decode())


def is_wrapped(data: Any) -> bool:
    return isinstance(data, dict) and AS in data and data.keys() == {AS, VALUE}


def unwrapped(data: Any) -> Any:
    while type(data) is dict and AS in data and is_wrapped(data):
        data = data[VALUE]
    return data


def unmarked(data: Any) -> Any:
    """As plain JSON, for people and for other programs."""
    data = unwrapped(data)
    if isinstance(data, list):
        return [unmarked(each) for each in data]
    if isinstance(data, dict):
        return {key: unmarked(value) for key, value in data.items() if key != UNSET}
    return data


def only_item(data: Any, index: int) -> Any:
    """A stored list, with that item alone."""
    return data | {VALUE: only_item(data[VALUE], index)} if is_wrapped(data) else [data[index]]


def by_fallback(name: str, stored: str) -> str:
    return f"{_FALLBACK}{name}{_ITS_VALUE}{stored}}}"


def fallback_of(stored: str) -> tuple[str | None, str]:
    """The fallback whose result this is, if any, and the result without that mark."""
    if not stored.startswith(_FALLBACK):
        return None, stored
    name, _, value = stored[len(_FALLBACK) : -1].partition(_ITS_VALUE)
    return name, value


def without_fallback(data: Any) -> Any:
    return data[VALUE] if is_wrapped(data) and data[AS].startswith("fallback ") else data
