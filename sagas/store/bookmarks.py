"""Where to begin reading an index that is in order of time, and whose early rows have gone.

PostgreSQL keeps the entries of such rows until a vacuum, and for as long as any transaction holds
an older snapshot. A scan from the start reads them all, so one begins where the last found its
first row. A row that commits late lies behind that. Scans that go further back find it, and each
runs as often as its own cost allows, which is every time unless dead entries have piled up.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

from sqlalchemy import Double, bindparam, select

from sagas.store.database import Database

SINCE = bindparam("since", type_=Double)
LOOKBACKS = (inf, 60)  # furthest first, in the units of the key: seconds, or eras
OVERLAP = 1  # how far every scan goes back, for the commits that were under way
# Takes the server about 2 ms. Entries that no snapshot needs are passed over, and do not count.
ENTRIES_PER_SECOND = 5000
AFTER_A_FAILURE = 10  # times as long as it took, since the scan may be too long to finish
_EARLIEST = -1e15  # finite, so that it can be compared as an integer


class Bookmark:
    def __init__(self, database: Database, index: str, first: Any, end: Any) -> None:
        """`first` selects the least key from `SINCE` up to `end`, by way of that index."""
        self._database, read = database, database.dialect.count_read("tuples_returned", index)
        self._find = select(read.label("before"), end, first.scalar_subquery(), read.label("after"))
        self._place = -inf
        self._allowed_at = dict.fromkeys(LOOKBACKS, -inf)

    def first(self, values: Mapping[str, Any]) -> float | None:
        """The key of the first row, if there is one."""
        now, allowed_at = self._database.timer(), self._allowed_at
        back = next((each for each in LOOKBACKS if allowed_at[each] <= now), OVERLAP)
        since = max(self._place - back, _EARLIEST)
        try:
            [row] = self._database.execute(self._find, {**values, "since": since})
        except Exception:
            allowed_at[back] = now + AFTER_A_FAILURE * (self._database.timer() - now)
            raise
        before, end, first, after = row
        pause = (after - before) / ENTRIES_PER_SECOND
        allowed_at[back] = now + pause if pause > 1 else -inf
        self._place = end if first is None else first
        return None if first is None else float(first)
