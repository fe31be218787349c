"""The outside world: a ledger in a SQLite file that all processes share and a fixture restores."""

import os
import sqlite3
import threading
from contextlib import closing, contextmanager

import sagas

# Also the business table of the barrier and of the atomic step, so that all are judged alike.
ENTRIES = (
    "CREATE TABLE entries (ref text, call text, key text, action_key text, data text, "
    "effect integer)"
)
ENTER = "INSERT INTO entries VALUES (:ref, :call, :key, :action_key, :data, :effect)"
WITHOUT_EFFECT = ("reject", "busy", "drop", "hang_before")


class Provider:
    def __init__(self, path=None):
        self.path = path or os.environ["UPGRADE_PROVIDER"]

    @contextmanager
    def transaction(self):
        with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def create(self, entries=()):
        with self.transaction() as connection:
            connection.execute(ENTRIES)
            connection.execute("CREATE TABLE script (ref, call, behaviour)")
            connection.executemany(ENTER, entries)

    def entries(self):
        with self.transaction() as connection:
            return [dict(row) for row in connection.execute("SELECT * FROM entries")]

    def script(self, ref, calls):
        """For each call, how its next requests go. Any further ones succeed."""
        rows = [(ref, call, each) for call, words in calls.items() for each in words.split()]
        with self.transaction() as connection:
            connection.executemany("INSERT INTO script VALUES (?, ?, ?)", rows)

    def has_played(self, ref):
        with self.transaction() as connection:
            return not connection.execute("SELECT 1 FROM script WHERE ref = ?", [ref]).fetchall()

    def behaviour(self, ref, call):
        with self.transaction() as connection:
            return _next_behaviour(connection, ref, call)

    def has(self, key):
        return any(each["key"] == key and each["effect"] for each in self.entries())

    def request(self, ctx, ref, call, data, keyed):
        with self.transaction() as connection:
            behaviour = _next_behaviour(connection, ref, call)
            earlier = "SELECT 1 FROM entries WHERE key = ? AND effect"
            repeat = keyed and connection.execute(earlier, [ctx.idempotency_key]).fetchall()
            effect = behaviour not in WITHOUT_EFFECT and not repeat
            connection.execute(ENTER, entry(ctx, ref, call, data, effect))
        return behaviour


def _next_behaviour(connection, ref, call):
    first = "SELECT min(rowid) FROM script WHERE ref = ? AND call = ?"
    take = f"DELETE FROM script WHERE rowid = ({first}) RETURNING behaviour"
    rows = connection.execute(take, [ref, call]).fetchall()
    return rows[0][0] if rows else "ok"


def entry(ctx, ref, call, data=None, effect=True):
    return {
        "ref": ref,
        "call": call,
        "key": ctx.idempotency_key,
        "action_key": ctx.action_key if call.startswith("undo_") else None,
        "data": data,
        "effect": int(effect),
    }


def hang():
    """Until the recording kills the worker."""
    threading.Event().wait()


def call(ctx, ref, name, data=None, keyed=True):
    """Without `keyed`, a repeated request is a second effect."""
    match Provider().request(ctx, ref, name, data, keyed):
        case "reject":
            raise sagas.Rejected(f"{name} refusé")
        case "busy":
            raise sagas.TryAgain(after=240)
        case "drop" | "lose_reply":
            raise TimeoutError
        case "hang_before" | "hang_after":
            hang()
        case "accept":
            return sagas.Accepted(within=86400)
    return f"{name} of {ref}"
