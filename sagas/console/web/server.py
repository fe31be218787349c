"""The site by itself, behind a token."""

import socket
from collections.abc import Iterable, Sequence
from contextlib import closing
from secrets import token_urlsafe
from typing import Any

from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server, select_address_family

from sagas.console.web.access import Tokens
from sagas.console.web.site import Site
from sagas.core.errors import ConfigurationError
from sagas.runtime.engine import Engine
from sagas.runtime.framework import framework_of


class _Handler(WSGIRequestHandler):
    timeout = 30

    def log(self, type: str, message: str, *args: Any) -> None:
        """An address may hold the token, or a business key."""


def listen(engine: Engine, host: str, ports: Sequence[int]) -> tuple[BaseWSGIServer, str]:
    """On the first free port. The address logs its reader in, if the token was made here."""
    settings = engine.settings
    token = settings.token or token_urlsafe(24)
    site = Site(Tokens(token, settings.read_token))

    def application(environ: Any, start_response: Any) -> Iterable[bytes]:
        path = environ["PATH_INFO"].encode("latin-1").decode(errors="replace")
        with framework_of(engine).around_request():
            return site.respond(environ, "", path)(environ, start_response)

    for port in ports:
        try:
            listener = socket.create_server((host, port), family=select_address_family(host, port))
        except OSError as error:
            cause = error.strerror
            continue
        with closing(listener):
            server = make_server(
                host,
                port,
                application,
                threaded=True,
                request_handler=_Handler,
                fd=listener.fileno(),
            )
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        return server, address if settings.token else f"{address}?token={token}"
    raise ConfigurationError(f"cannot listen on {host}:{ports[0]} ({cause}); give another --port")
