"""Explores the reference shop in the style that is named, and prints how long that took."""

import sys
import time
from collections import Counter
from importlib import import_module
from unittest.mock import patch

from sagas.testing import explore
from workers import providers
from workers.demo.scenes import SAMPLE
from workers.demo.styles import SERVICES, STYLES

HANDLERS = {
    "local": [],
    "remote": ["workers.remote.service"],
    "choreography": [f"workers.choreography.{each}" for each in (*SERVICES, "payments", "orders")],
}


def shop_world():
    ledger = {}

    def request(call, order_id, detail, *, key, card=""):
        return ledger.setdefault((call, key), f"{call}-{len(ledger)}")

    def find(call, *, key):
        return ledger.get((call, key))

    with patch.object(providers, "request", request), patch.object(providers, "find", find):
        yield ledger


def shop_invariant(ledger, status):
    calls = Counter(call for call, _ in ledger)
    undone = {"reserve": "release", "charge": "refund", "ship": "cancel_shipment"}
    assert all(number == 1 for call, number in calls.items() if call != "page")
    if status.state == "completed":
        assert all(calls[call] and not calls[undo] for call, undo in undone.items())
    if status.state == "failed":
        assert all(calls[call] == calls[undo] for call, undo in undone.items())


if __name__ == "__main__":
    for module in HANDLERS[sys.argv[1]]:
        import_module(module)
    order, began = import_module(STYLES[sys.argv[1]].saga).order, time.monotonic()
    explore(order, SAMPLE, world=shop_world, invariant=shop_invariant)
    print(f"{time.monotonic() - began:.1f} s")
