"""Refuses a value that is too large or too deep before anything walks all of it."""

import sys
from collections import UserString, deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from io import IOBase
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from sagas.core.errors import InvalidInput
from sagas.definition.equality import SECRETS, parts

MAX_DEPTH = 64
MAX_DIGITS = 4300  # Python's own limit for turning an integer into text
_TOO_LONG = 10**MAX_DIGITS
_SMALL = {bool, float, type(None), date, datetime, timedelta, UUID}
_SEQUENCES = {list, tuple, set, frozenset}
_TEXTS = (str, bytes, bytearray, memoryview, UserString)


class _HoldsIterator(InvalidInput):
    pass


def check_size(size: int, max_bytes: int, label: str) -> None:
    if size > max_bytes:
        raise InvalidInput(
            f"{label} is larger than the limit of {max_bytes:,} bytes (saga_max_value_bytes); "
            "store it elsewhere and pass its id"
        )


def check_shape(
    value: object, max_bytes: int, label: str, lazy: type = Iterator, depth: int = 0, size: int = 0
) -> int:
    """Adds no more to `size` than the value's JSON would hold, and stops at the limit."""
    level: list[Any] = [value]
    for _ in range(depth, MAX_DEPTH + 1):
        below: list[object] = []
        for each in level:
            kind = type(each)
            if kind is str:  # the usual types come first, and cost no call
                size += len(each)
            elif kind not in _SMALL and (kind is not int or each.bit_length() > 64):
                if kind is dict:
                    size += len(each)
                    below += each
                    below += each.values()
                elif kind in _SEQUENCES:
                    size += len(each)
                    below += each
                else:
                    own, inside = _opened(each, label, lazy)
                    size += own
                    if size <= max_bytes:
                        below += inside
                if size > max_bytes:
                    break
        if size > max_bytes:
            check_size(size, max_bytes, label)
        if not below:
            return size
        level = below
    raise InvalidInput(f"{label} is nested deeper than the limit of {MAX_DEPTH} levels")


def bounded(value: object, max_bytes: int, label: str, lazy: type) -> object:
    """Checks a value that is yet to be validated, and reads each `lazy` part of it into a tuple.

    Pydantic would read an endless iterator for ever, and lose the items on which it tried another
    member of a union. It takes a tuple where it takes an iterator, and `Any` stores neither.
    """
    try:
        check_shape(value, max_bytes, label, lazy)
    except _HoldsIterator:
        return _Reader(max_bytes, label, lazy).read(value, 0)
    return value


def everything_in(value: object) -> Iterator[object]:
    """Itself, its parts and its keys, with secrets opened. It must be within the limits."""
    pending = [value]
    for each in pending:
        yield each
        pending += _opened(each, "the value", Iterator)[1]


class _Reader:
    def __init__(self, max_bytes: int, label: str, lazy: type) -> None:
        self._max_bytes, self._label, self._lazy, self._size = max_bytes, label, lazy, 0

    def read(self, value: Any, depth: int) -> object:
        try:
            self._size = check_shape(
                value, self._max_bytes, self._label, self._lazy, depth, self._size
            )
            return value
        except _HoldsIterator as error:
            is_container = isinstance(value, Mapping | list | tuple | deque)
            if not (is_container or _is_lazy(value, self._lazy)):
                raise InvalidInput(str(error)) from None  # such as a model, which is made already
        if isinstance(value, Mapping):
            pairs = self._counted(value.items())
            return {self.read(key, depth + 1): self.read(each, depth + 1) for key, each in pairs}
        items = [self.read(each, depth + 1) for each in self._counted(value)]
        return items if isinstance(value, list) else tuple(items)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        try:
            for each in items:
                self._size += 1
                yield each
        except Exception as error:  # whose text may quote the value
            kind = type(error).__name__
            raise InvalidInput(f"{self._label} holds an iterator that raised {kind}") from None


def _opened(value: Any, label: str, lazy: type) -> tuple[int, Iterable[object]]:
    """Its own size, and its parts."""
    if isinstance(value, Decimal):
        # Only an exponent lets a few characters stand for a number that takes hours to work out.
        if "E" in (text := str(value)).upper() and abs(value.adjusted()) > MAX_DIGITS:
            raise _too_long(label)
        return len(text), ()
    if isinstance(value, SECRETS):
        return _opened(value.get_secret_value(), label, lazy)
    if isinstance(value, Enum):
        return _opened(value.value, label, lazy)
    if isinstance(value, _TEXTS):
        return len(value), ()
    if isinstance(value, int):
        if abs(value) >= _TOO_LONG:
            raise _too_long(label)
        return value.bit_length() // 4, ()
    if isinstance(value, PurePath):
        return len(str(value)), ()
    if not isinstance(value, BaseModel):
        if isinstance(value, Mapping):
            return len(value), [*value, *value.values()]
        if _is_lazy(value, lazy):
            raise _HoldsIterator(f"{label} holds an iterator, which cannot be stored; use a list")
    if (named := parts(value)) is not None:
        return len(named), named.values()
    try:
        return len(value), value if isinstance(value, Iterable) else ()
    except OverflowError:  # a range
        return sys.maxsize, ()
    except Exception:  # it has no length, or will not tell it
        return 0, ()


def _is_lazy(value: object, lazy: type) -> bool:
    """Whether it can be measured only by reading it. A file is left for a validator to read."""
    return (
        isinstance(value, lazy)
        and (isinstance(value, Iterator) or not isinstance(value, Sized))
        and not isinstance(value, IOBase)
        and parts(value) is None
    )


def _too_long(label: str) -> InvalidInput:
    return InvalidInput(f"{label} holds a number longer than the limit of {MAX_DIGITS:,} digits")
