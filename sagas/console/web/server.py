"""The site by itself, behind a token: as a WSGI app, and on a server of its own."""

import logging
import socket
from collections.abc import Iterable, Sequence
from secrets import token_urlsafe
from typing import Any
from urllib.parse import quote
from wsgiref.types import StartResponse, WSGIApplication

from waitress.server import create_server
from werkzeug.wsgi import get_path_info

from sagas.console.web.access import Tokens
from sagas.console.web.site import Site, max_body_bytes
from sagas.core.errors import ConfigurationError
from sagas.runtime.engine import Engine
from sagas.runtime.framework import framework_of

THREADS = 8  # each takes a database connection, and the engine's pool has ten
MAX_CONNECTIONS = 500  # a browser keeps up to six open; below the usual limit of 1,024 files


def application(engine: Engine, tokens: Tokens) -> WSGIApplication:
    site = Site(tokens)

    def serve(environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
        base = quote(environ.get("SCRIPT_NAME", "").rstrip("/"), encoding="latin-1")
        with framework_of(engine).around_request():
            response = site.respond(environ, base, get_path_info(environ) or "/")
        return response(environ, start_response)

    return serve


class Server:
    """Listens at once, on the first free port. It has no thread until `run`, so one may fork."""

    def __init__(self, engine: Engine, host: str, ports: Sequence[int], prefix: str = "") -> None:
        self._engine, self._socket = engine, _listen(host, ports)
        self._prefix = f"/{prefix.strip('/')}".rstrip("/")
        settings = engine.settings
        self._tokens = Tokens(settings.token or token_urlsafe(24), settings.read_token)
        name = f"[{host}]" if ":" in host else host
        self.address = f"http://{name}:{self._socket.getsockname()[1]}{quote(self._prefix)}/"
        if not settings.token:  # it was made here, so the address logs its reader in
            self.address += f"?token={self._tokens.repair}"

    def run(self) -> None:
        """Until KeyboardInterrupt, after which the requests in flight get a few seconds."""
        logging.getLogger("waitress").addFilter(_without_address)
        create_server(
            application(self._engine, self._tokens),
            sockets=[self._socket],
            url_prefix=self._prefix.encode().decode("latin-1"),  # as WSGI spells a path
            threads=THREADS,
            connection_limit=MAX_CONNECTIONS,
            channel_timeout=30,
            max_request_body_size=max_body_bytes(self._engine),
            asyncore_use_poll=True,  # select() fails in a process with many open files
            # The site reads only X-Forwarded-Proto, and only to make its cookies stricter.
            clear_untrusted_proxy_headers=False,
        ).run()


def _listen(host: str, ports: Sequence[int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            cause = error.strerror
    raise ConfigurationError(f"cannot listen on {host}:{ports[0]} ({cause}); give another --port")


def _without_address(record: logging.LogRecord) -> bool:
    """Waitress names the path of a request that broke off, and a path may hold a business key."""
    record.msg, record.args = record.getMessage().partition(" while serving ")[0], None
    return True
