"""Times and lists of operations, as every interface words them."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

MAX_NAMES = 10


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def utc(time: datetime) -> str:
    return f"{moment(time)} UTC"


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    if seconds >= 1:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{max(0, seconds) * 1000:.0f} ms"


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
