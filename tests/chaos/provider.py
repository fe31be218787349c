"""The outside world, whose ledger judges each run. It is unreliable within the outcome rules."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf
from random import Random
from threading import Lock

from tests.chaos.shop import CLIENT_TIMEOUT, SETTLE, TIMEOUT

FATES = {"ok": 92, "busy": 2, "lose the request": 2, "lose the reply": 2, "lag": 2}
BOOKING_SECONDS = 0.2  # long enough that bookings would overlap but for their limit


@dataclass
class Entry:
    effect: str
    at: float  # in the future while a request lags or waits for the customer
    key: str = ""


class Provider:
    def __init__(self, orders, seed, send_webhook):
        self.ledgers = defaultdict(list)
        self.bookings, self.quotes = [], []  # for the limits: when each ran, and was claimed
        self.checked_in = set()
        self._orders, self._seed, self._send_webhook = orders, seed, send_webhook
        self._requests, self._voided, self._lock = Counter(), set(), Lock()

    def perform(self, honours_key, **request):
        def apply(entries, now, lag, random):
            if self._orders[request["ref"]].declines(request["effect"]):
                return "declined"
            if honours_key and entries:
                entries[0].at = min(entries[0].at, now + lag)
            else:
                self._enter(request, now + lag)
            return "done"

        answer = self._serve(apply, **request)
        if request["effect"] == "quote":
            self.quotes.append((request["ref"], request["deadline"] - TIMEOUT))
        if request["effect"] == "book":
            time.sleep(BOOKING_SECONDS)
            waits_until = min(request["sent_at"] + CLIENT_TIMEOUT, request["deadline"])
            self.bookings.append(
                (request["ref"], request["sent_at"], min(time.time(), waits_until))
            )
        return answer

    def look_up(self, **request):
        def find(entries, now, lag, random):
            return "done" if any(each.at <= now for each in entries) else "not done"

        return self._serve(find, **request)

    def request_payment(self, **request):
        """The customer pays a little later, or never. The webhook may be lost or doubled."""

        def apply(entries, now, lag, random):
            order = self._orders[request["ref"]]
            if entries:
                return "done" if entries[0].at <= now else "open"
            if order.declines("pay") or request["key"] in self._voided:
                return "declined"
            wait = inf if order.option and order.shape == "voids" else random.uniform(0, 1)
            entry = self._enter(request, now + wait)
            for _ in range(random.choice([0, 1, 1, 1, 2]) if wait < inf else 0):
                self._send_webhook(wait, entry.key, lambda: entry.key not in self._voided)
            return "open"

        return self._serve(apply, **request)

    def void(self, **request):
        def apply(entries, now, lag, random):
            if any(each.at <= now for each in entries):
                return "declined"
            self._voided.add(request["key"])
            for each in entries:
                self.ledgers[request["ref"]].remove(each)
            return "done"

        return self._serve(apply, **request)

    def check_in(self, name):
        self.checked_in.add(name)

    def _enter(self, request, at):
        self.ledgers[request["ref"]].append(entry := Entry(request["effect"], at, request["key"]))
        return entry

    def _serve(self, apply, ref, effect, key, sent_at, deadline):
        with self._lock:
            self._requests[ref, effect] += 1
            random = Random(f"{self._seed} {ref} {effect} {self._requests[ref, effect]}")
            [fate], now = random.choices(list(FATES), FATES.values()), time.time()
            # The rules rely on this: nothing takes effect later than `settle` after its attempt.
            last_moment = min(sent_at, deadline) + 0.8 * SETTLE
            if fate == "lose the request" or now > last_moment:
                return "no reply"
            if fate == "busy":
                return "busy"
            lag = random.uniform(0, last_moment - now) if fate == "lag" else 0
            same = [each for each in self.ledgers[ref] if (each.effect, each.key) == (effect, key)]
            answer = apply(same, now, lag, random)
            return answer if fate == "ok" else "no reply"
