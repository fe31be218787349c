"""Times and lists of operations, as every interface words them."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

MAX_NAMES = 10


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def utc(time: datetime) -> str:
    return f"{moment(time)} UTC"


def named(operations: Iterable[str]) -> str:
    """Several items of one step are counted, and not listed."""
    by_handler = defaultdict(list)
    for name in operations:
        step, _, rest = name.partition("[")  # which is many times faster than `handler_of`
        by_handler[step + rest.partition("]")[2]].append(name)
    names = [
        own[0] if len(own) == 1 else f"{handler} ({len(own):,} items)"
        for handler, own in by_handler.items()
    ]
    more = len(names) - MAX_NAMES
    return ", ".join(names[:MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
