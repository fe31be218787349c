"""The load: orders, and the signals, cancels and webhooks that follow them."""

import time
from contextlib import suppress
from itertools import count
from threading import Event, Thread, Timer

from tests.chaos import rpc
from tests.chaos.orders import Order

MAX_UNFINISHED = 150  # so that a slow machine gets fewer orders, and no backlog
BURSTS = (1, 1, 1, 1, 2, 5)  # orders of one shape; more than one go through `start_many`
PATIENCE = 10


class Customers:
    def __init__(self, deployment, random):
        self.orders = {}
        self._deployment, self._random = deployment, random
        self._enough, self._gone, self._pending = Event(), Event(), set()

    def begin(self, rate, most):
        Thread(target=self._place_orders, args=(rate, most), daemon=True).start()

    def stop_ordering(self):
        self._enough.set()

    def close(self):
        self._enough.set()
        self._gone.set()

    @property
    def are_served(self):
        return not self._pending

    def send_webhook(self, delay, key, is_due):
        self._later(delay, lambda: is_due() and self._request("webhook", key=key))

    def _place_orders(self, rate, most):
        numbers, shapes, random = count(), [], self._random
        while len(self.orders) < most and not self._enough.is_set():
            unfinished = self._deployment.unfinished()
            if unfinished is None or unfinished + len(self._pending) > MAX_UNFINISHED:
                self._enough.wait(0.3)
                continue
            shapes = shapes or random.sample(every := self._deployment.shapes, len(every))
            shape, size = shapes.pop(), random.choice(BURSTS)
            burst = [Order.draw(f"o-{next(numbers)}", shape, random) for _ in range(size)]
            self.orders |= {each.ref: each for each in burst}
            self._later(0, self._start, burst, random.uniform(0, 2))
            self._enough.wait(size / rate)

    def _start(self, burst, approve_after):
        inputs = [each.input for each in burst]
        is_started = self._request("start", shape=burst[0].shape, inputs=inputs)
        for order in burst if is_started else ():
            order.is_started = True
            if order.shape == "signals":
                self._later(approve_after, self._approve, order)
            if order.cancel_after is not None:
                self._later(order.cancel_after, self._cancel, order)

    def _approve(self, order):
        order.approved_at = time.time()
        self._request("approve", ref=order.ref)

    def _cancel(self, order):
        order.is_cancelled = self._request("cancel", shape=order.shape, ref=order.ref)

    def _request(self, view, **arguments):
        """Repeats it until it is answered, and never after. Returns whether it was accepted."""
        while not self._gone.is_set():
            with suppress(OSError):
                answer = rpc.call(self._deployment.web, "handle", PATIENCE, view=view, **arguments)
                if answer != "failed":
                    return answer == "ok"
            self._gone.wait(0.5)
        return False

    def _later(self, delay, action, *arguments):
        def act():
            action(*arguments)
            self._pending.discard(timer)

        self._pending.add(timer := Timer(delay, act))
        timer.daemon = True
        timer.start()
