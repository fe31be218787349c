"""Calls between the driver and its processes: one line of JSON each way."""

import json
import socket
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Server(ThreadingTCPServer):
    """Serves the methods of an object."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 512

    def __init__(self, address, target):
        super().__init__(tuple(address), _Handler)
        self.target = target


class _Handler(StreamRequestHandler):
    timeout = 60

    def handle(self):
        try:
            method, arguments = json.loads(self.rfile.readline())
        except (OSError, ValueError):  # the caller was killed or cut off
            return
        self.request.sendall(json.dumps(getattr(self.server.target, method)(**arguments)).encode())


def call(address, method, timeout, **arguments):
    """Raises `OSError` unless the whole answer comes."""
    with socket.create_connection(tuple(address), timeout) as connection:
        connection.sendall(json.dumps([method, arguments]).encode() + b"\n")
        with connection.makefile("rb") as answer:
            try:
                return json.load(answer)
            except ValueError:
                raise ConnectionResetError from None
