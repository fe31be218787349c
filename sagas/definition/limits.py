"""Refuses a value that is too large or too deep before anything walks all of it."""

from collections import deque

from sagas.core.errors import InvalidInput
from sagas.definition.equality import SECRETS, parts

MAX_DEPTH = 64
_TEXTS = (str, bytes)
_SIZED = (*_TEXTS, list, tuple, set, frozenset, deque)
_SMALL = (int, float, type(None))


def check_size(size: int, max_bytes: int, label: str) -> None:
    if size > max_bytes:
        raise InvalidInput(
            f"{label} is larger than the limit of {max_bytes:,} bytes (saga_max_value_bytes); "
            "store it elsewhere and pass its id"
        )


def check_shape(value: object, max_bytes: int, label: str) -> None:
    """Counts no more than the value's JSON would hold, and stops at the limit."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for each in level:
            if type(each) is str:  # most values, at less cost
                size += len(each)
                continue
            if isinstance(each, SECRETS):
                each = each.get_secret_value()
            if isinstance(each, _SMALL):
                continue
            inside = each if isinstance(each, _SIZED) else tuple((parts(each) or {}).values())
            size += len(inside)
            check_size(size, max_bytes, label)
            if not isinstance(inside, _TEXTS):
                below += inside
        check_size(size, max_bytes, label)
        if not below:
            return
        level = below
    raise InvalidInput(f"{label} is nested deeper than the limit of {MAX_DEPTH} levels")
