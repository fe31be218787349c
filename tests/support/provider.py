"""The outside world: an HTTP server in the test's process, whose ledger judges each run."""

import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat


class Gate:
    """Holds a request, before or after its effect, until it is opened."""

    def __init__(self, when="before", then="ok"):
        self.when, self.then = when, then
        self._reached, self._opened = threading.Event(), threading.Event()

    def reached(self):
        assert self._reached.wait(60), "no request reached the gate"

    def open(self):
        self._opened.set()

    def hold(self):
        self._reached.set()
        self._opened.wait(170)


@dataclass
class Request:
    call: str
    order: str
    key: str
    pid: int
    attempt: int
    data: object
    honours_key: bool
    at: float = 0


# What the client is told to do. The first three come after the effect.
WITH_EFFECT = ("ok", "lose_reply", "die_after")
WITHOUT_EFFECT = ("reject", "busy", "drop", "die_before")


class Provider(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key_ttl = float("inf")
        self._requests, self._effects = defaultdict(list), defaultdict(list)
        self._scripts, self._gates = {}, []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def script(self, call, order, *first, then="ok"):
        """How this call behaves for this order, or with "*" for any."""
        assert all(isinstance(each, Gate) or each in WITH_EFFECT + WITHOUT_EFFECT for each in first)
        self._scripts[call, order] = chain(first, repeat(then))
        self._gates += [each for each in (*first, then) if isinstance(each, Gate)]

    def gate(self, call, order, when="before", then="ok"):
        gate = Gate(when, then)
        self.script(call, order, gate)
        return gate

    def ledger(self, order):
        return [effect.call for effect in self._effects[order]]

    def requests(self, order, call):
        return [each for each in self._requests[order] if each.call == call]

    def close(self):
        for gate in self._gates:
            gate.open()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""

    def answer(self, request):
        with self._lock:
            request.at = time.monotonic()
            self._requests[request.order].append(request)
            script = self._scripts.get((request.call, request.order))
            behaviour = next(script or self._scripts.get((request.call, "*")) or repeat("ok"))
        gate = behaviour if isinstance(behaviour, Gate) else None
        if gate and gate.when == "before":
            gate.hold()
        behaviour, reference = self._apply(request, gate.then if gate else behaviour)
        if gate and gate.when == "after":
            gate.hold()
        return {"behaviour": behaviour, "reference": reference}

    def _apply(self, request, behaviour):
        with self._lock:
            effects, call = self._effects[request.order], request.call.removeprefix("find_")
            same = [each for each in effects if (each.call, each.key) == (call, request.key)]
            if call != request.call:
                return behaviour, f"{call}-{request.order}" if same else None
            if request.honours_key and same and time.monotonic() - same[0].at < self.key_ttl:
                behaviour = "ok" if behaviour == "reject" else behaviour
            elif behaviour in WITH_EFFECT:
                effects.append(request)
            return behaviour, f"{call}-{request.order}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = Request(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        body = json.dumps(self.server.answer(request)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
