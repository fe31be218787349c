"""The three ways to run the shop, and the workers that each needs."""

from dataclasses import dataclass

SERVICES = ("inventory", "shipping", "notifications")
Command = tuple[str, ...]


@dataclass(frozen=True)
class Style:
    about: str
    app: str  # for beat and the command line
    saga: str  # the module that has `order`
    payments: Command  # the worker that is killed
    others: list[Command]


def _participant(queue: str) -> Command:
    return ("-A", "workers.remote.service", "worker", "-Q", queue)


def _subscriber(module: str, queue: str | None = None) -> Command:
    include = ("-I", f"workers.choreography.{module}")
    return ("-A", "workers.choreography.events", "worker", *include, "-Q", queue or module)


STYLES = {
    "local": Style(
        "one saga, whose steps run on workers that reach its database",
        "workers",
        "workers.order",
        ("-A", "workers", "worker", "-Q", "payments"),
        [("-A", "workers", "worker", "-X", "payments")],
    ),
    "remote": Style(
        "one saga, which commands services that share only the broker",
        "workers.remote.order",
        "workers.remote.order",
        _participant("payments"),
        [("-A", "workers.remote.order", "worker"), *map(_participant, SERVICES)],
    ),
    "choreography": Style(
        "no list of steps: services subscribe to events and emit events",
        "workers.choreography.events",
        "workers.choreography.events",
        _subscriber("payments"),
        [_subscriber("orders", "celery"), *map(_subscriber, SERVICES)],
    ),
}
