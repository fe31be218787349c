"""Keeps the digits of a JSON number for a `Decimal`, which pydantic would read through a float."""

import json
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from math import isinf
from typing import Any

from pydantic import ValidationError

from sagas.core.errors import InvalidInput
from sagas.definition.equality import descendants
from sagas.definition.limits import everything_in

EXACT = 2**53  # a float holds every whole number below this


class Spelled(float):
    """A number that is written otherwise than its float would be, or is too large to be exact."""

    text: str


def json_float(text: str) -> float:
    if repr(float(text)) == text and abs(float(text)) < EXACT:
        return float(text)
    number = Spelled(text)
    number.text = text
    return number


def with_exact_decimals(data: object, validate: Callable[[str], object]) -> str:
    """As JSON, with text in place of each such number that `validate` reads as a decimal."""
    numbers = {_stand_in(each): each for each in _spelled(data)}
    decimals: set[str] = set()
    # Pydantic knows the aliases and unions, and complains of a stand-in where it wants a decimal.
    with suppress(Exception):  # a validator may raise anything for one
        try:
            if numbers:
                validate(json.dumps(_replaced(data, _stand_in)))
        except ValidationError as error:
            problems = error.errors()
            decimals = {each["input"] for each in problems if each["type"] == "decimal_parsing"}
    exact = _replaced(data, lambda each: each.text if _stand_in(each) in decimals else each)
    return json.dumps(exact)


def check_not_rounded(data: object, value: object, label: str) -> None:
    """For a decimal, an integer or an infinity that was made from the float all the same."""
    if not (numbers := _spelled(data)):
        return
    found = list(everything_in(value))
    decimals = {each for each in found if isinstance(each, Decimal) and each.is_finite()}
    integers: set[float] = {each for each in found if type(each) is int}
    infinities = {each for each in found if isinstance(each, float) and isinf(each)}
    for number in numbers:
        if number in infinities:
            raise InvalidInput(f"{label} has a number that is too large for a float")
        rounded = Decimal(number) if number in integers else Decimal(repr(number))
        if (number in integers or rounded in decimals) and not _spells(number.text, rounded):
            raise InvalidInput(f"{label} has a number that would be rounded; put it in quotes")


def _spells(text: str, number: Decimal) -> bool:
    try:
        return Decimal(text) == number
    except InvalidOperation:  # its exponent is too large
        return False


def _spelled(data: object) -> list[Spelled]:
    return [each for each in descendants(data) if isinstance(each, Spelled)]


def _stand_in(number: Spelled) -> str:
    return f"number {id(number)}"


def _replaced(data: Any, change: Callable[[Spelled], object]) -> Any:
    if isinstance(data, dict):
        return {name: _replaced(each, change) for name, each in data.items()}
    if isinstance(data, list):
        return [_replaced(each, change) for each in data]
    return change(data) if isinstance(data, Spelled) else data
