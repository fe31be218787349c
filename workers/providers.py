"""Stand-ins for the warehouse, card processor, carrier and mailer.

They share one ledger, a SQLite file that outlives any worker. Like real providers they answer a
repeated idempotency key with the first result. Unlike real ones, they can be told to fail.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

from workers import data_folder

Fault = Literal["refuse", "busy", "lose_reply", "hang"]

DECLINED_CARD = "tok_declined"

_TABLES = """
    CREATE TABLE IF NOT EXISTS effects (
        id INTEGER PRIMARY KEY, order_id, call, detail, key, UNIQUE (call, key));
    CREATE TABLE IF NOT EXISTS faults (order_id, call, fault, PRIMARY KEY (order_id, call));
"""


class Declined(Exception):
    """The provider will not do it, and did nothing."""


class Busy(Exception):
    """The provider turned the request away before looking at it."""


class Effect(NamedTuple):
    order_id: str
    call: str
    detail: str


def request(call: str, order_id: str, detail: str, *, key: str, card: str = "") -> str:
    """Makes the effect, once for each key, and returns its reference."""
    with _ledger() as ledger:
        query = "SELECT fault FROM faults WHERE order_id = ? AND call = ?"
        [fault] = ledger.execute(query, (order_id, call)).fetchone() or [None]
        if _reference(ledger, call, key) is None:
            if card == DECLINED_CARD:
                raise Declined
            if fault in ("refuse", "busy"):
                raise Declined if fault == "refuse" else Busy
            insert = "INSERT INTO effects (order_id, call, detail, key) VALUES (?, ?, ?, ?)"
            ledger.execute(insert, (order_id, call, detail, key))
        reference = _reference(ledger, call, key)
    if fault == "hang":
        time.sleep(60)
    if fault in ("hang", "lose_reply") or reference is None:
        raise TimeoutError("no reply from the provider")
    return reference


def find(call: str, *, key: str) -> str | None:
    with _ledger() as ledger:
        return _reference(ledger, call, key)


def set_fault(call: str, order_id: str, fault: Fault | None) -> None:
    """Makes this call fail for this order, until it is set to None."""
    with _ledger() as ledger:
        ledger.execute("INSERT OR REPLACE INTO faults VALUES (?, ?, ?)", (order_id, call, fault))


def effects(order_id: str) -> list[Effect]:
    with _ledger() as ledger:
        query = "SELECT order_id, call, detail FROM effects WHERE order_id = ? ORDER BY id"
        return [Effect(*row) for row in ledger.execute(query, (order_id,))]


def _reference(ledger: sqlite3.Connection, call: str, key: str) -> str | None:
    row = ledger.execute(
        "SELECT id FROM effects WHERE call = ? AND key = ?", (call, key)
    ).fetchone()
    return f"{call}-{row[0]}" if row else None


@contextmanager
def _ledger() -> Iterator[sqlite3.Connection]:
    data_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(sqlite3.connect(data_folder() / "ledger.sqlite3", timeout=30)) as ledger, ledger:
        ledger.executescript(f"BEGIN IMMEDIATE; {_TABLES}")
        yield ledger
