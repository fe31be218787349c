"""Commands that run until they are stopped."""

import signal
import sys
from contextlib import suppress

import click

from sagas.console.commands.shared import NOT_BLANK, open_service

PORT = 8555


@click.command()
@click.option(
    "--concurrency", "-c", default=4, type=click.IntRange(1), help="The number of worker processes."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The dashboard's port. The default is {PORT}, or a free one if that is taken.",
)
def dev(concurrency: int, port: int | None) -> None:
    """Run a worker, beat and the dashboard, for development.

    It migrates the database first, and runs until Ctrl-C.
    """
    from sagas.console.dev import serve

    sys.exit(serve(open_service().engine, concurrency, [PORT, 0] if port is None else [port]))


@click.command()
@click.option("--port", default=PORT, show_default=True, type=click.IntRange(0, 65535))
@click.option(
    "--host",
    type=NOT_BLANK,
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. To expose it, put a TLS proxy in front.",
)
@click.option("--prefix", default="", help="The path that a proxy serves it at, such as /sagas.")
def dashboard(port: int, host: str, prefix: str) -> None:
    """Serve the dashboard, the HTTP API, /metrics and /health."""
    from sagas.console.web.server import Server

    engine = open_service().engine
    engine.store  # noqa: B018  # a wrong schema is better heard of now
    server = Server(engine, host, [port], prefix)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # lets a repair in flight finish
    with suppress(KeyboardInterrupt):
        click.echo(f"Dashboard: {server.address}")
        server.run()
