"""What people type: names, JSON, durations and attempts."""

import json
import re
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from sagas.core.errors import InvalidInput
from sagas.definition.json_numbers import json_float
from sagas.definition.labels import wanted_text
from sagas.definition.limits import MAX_DEPTH
from sagas.store.queries import Cause

# Indentation and escapes make a text larger than its value, which has the real limit.
SLACK = 8
_SPELLINGS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w wk wks week weeks",
}
_UNITS = {word: seconds for seconds, words in _SPELLINGS.items() for word in words.split()}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,6})?"
_AMOUNT = rf"({_NUMBER}) *({'|'.join(sorted(_UNITS, key=len, reverse=True))})"


def not_blank(text: str, label: str) -> str:
    """A variable that is not set gives an empty value, which must never stand for "any"."""
    if not text.strip():
        raise InvalidInput(f"{label} must not be empty")
    return text


def duration(text: str) -> float:
    """Such as `90`, `15m`, `15 min`, `1h30m` or `2 days ago`."""
    typed = " ".join(text.lower().split()).removesuffix(" ago")
    if re.fullmatch(_NUMBER, typed):
        return float(typed)
    if not re.fullmatch(rf"(?:{_AMOUNT},? ?(?:and )?){{0,4}}{_AMOUNT}", typed):
        raise InvalidInput(f"{text[:40]!r} is not a duration, such as 90s, 15m, 2h or 30d")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, typed))


def moment(text: str) -> datetime:
    """Without a zone it is UTC, as is every time that is shown."""
    try:
        found = datetime.fromisoformat(text.strip().removesuffix("UTC").strip())
    except ValueError:
        raise InvalidInput(
            f"{text[:40]!r} is not a time, such as 2030-12-31 or 2030-12-31T23:59Z"
        ) from None
    return found if found.tzinfo else found.replace(tzinfo=UTC)


def label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise InvalidInput(f"{text[:40]!r} is not a label with its value, such as customer_id=7")
    return name.strip(), wanted_text(name.strip()[:40], value)


def cause(text: str) -> Cause:
    parts = json_value(text, "the cause")
    if not (isinstance(parts, list) and parts and all(isinstance(each, str) for each in parts)):
        raise InvalidInput(f"{text[:40]!r} is not the `cause` of a group of runs")
    return Cause(tuple(parts[:-1]), parts[-1])


def attempt(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise InvalidInput(f"{text[:40]!r} is not the number of an attempt")
    return int(text)


def json_value(text: str | bytes, label: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).most_common(1):
            if count > 1:
                raise InvalidInput(f"{label} gives {name!r} twice")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_float=json_float)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{label} is not valid JSON: {error}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{label} is not valid JSON: save it as UTF-8") from None
    except RecursionError:
        raise InvalidInput(
            f"{label} is nested deeper than the limit of {MAX_DEPTH} levels"
        ) from None
    except InvalidInput:
        raise
    except ValueError:
        raise InvalidInput(f"{label} holds a number that is too long") from None
