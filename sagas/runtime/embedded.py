"""Refuses half an embedded set-up: with the other half on a server, each host would get its own."""

import os
import socket
from collections.abc import Iterator, Mapping
from configparser import ConfigParser
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from celery import Celery
from sqlalchemy.exc import ArgumentError

from sagas.core.errors import ConfigurationError
from sagas.runtime import folder
from sagas.store.hosts import parse_url

# With no host in their URL, these mean the provider's servers rather than this machine.
_HOSTED_BROKERS = ("sqs", "slmq", "gcpubsub", "azureservicebus", "azurestoragequeues")
_UNKNOWN = "unknown.invalid"


def check_broker_is_near(app: Celery, is_the_projects: bool) -> None:
    """For a SQLite file that no setting of ours has named."""
    if not all(_is_this_machine(_broker_host(url)) for url in broker_urls(app)):
        cure = "move the project's database to PostgreSQL" if is_the_projects else "set it"
        raise ConfigurationError(
            "saga_database_url is not set, but the broker is on another host, so each host would "
            f"keep its runs in a SQLite file of its own; {cure}. To use SQLite on a single host, "
            "name the file in saga_database_url"
        )


def check_database_is_near(app: Celery, url: str, arguments: Mapping[str, Any]) -> None:
    if any(each.startswith(f"{folder.SCHEME}:") for each in broker_urls(app)):
        if not all(map(_is_this_machine, _database_hosts(url, arguments))):
            raise ConfigurationError(
                "broker_url is not set, but the saga database is on another host, so each host "
                "would keep its messages in an embedded broker of its own; set broker_url"
            )


def broker_urls(app: Celery) -> Iterator[str]:
    for urls in (app.conf.broker_read_url, app.conf.broker_write_url):  # or else broker_url
        yield from filter(None, urls.split(";") if isinstance(urls, str) else urls or ())


def _broker_host(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
    except ValueError:
        return _UNKNOWN
    return unquote(parts.hostname or (_UNKNOWN if parts.scheme in _HOSTED_BROKERS else ""))


def _database_hosts(url: str, arguments: Mapping[str, Any]) -> list[str]:
    """As libpq finds them."""
    try:
        parts = parse_url(url)
    except (ArgumentError, ValueError):
        return []  # `Database` says what is wrong with it
    given = {**({"host": parts.host} if parts.host else {}), **parts.query, **arguments}
    if service := given.get("service") or os.environ.get("PGSERVICE"):
        given = {**_service(service), **given}
    hosts = given.get("hostaddr") or os.environ.get("PGHOSTADDR")
    hosts = hosts or given.get("host") or os.environ.get("PGHOST", "")
    listed = (hosts if isinstance(hosts, str) else ",".join(hosts)).split(",")
    return [each.partition(":")[0] if each.count(":") == 1 else each for each in listed]


def _service(name: str) -> Mapping[str, str]:
    services = ConfigParser(interpolation=None, strict=False)
    services.read(os.environ.get("PGSERVICEFILE") or Path("~/.pg_service.conf").expanduser())
    return services[name] if services.has_section(name) else {"host": _UNKNOWN}


def _is_this_machine(host: str) -> bool:
    """By its name alone, since a name that resolves to this host here may not on the next."""
    host = host.strip().lower().rstrip(".")
    with suppress(ValueError):
        address = ip_address(host.strip("[]"))
        return address.is_loopback or address.is_unspecified
    is_socket = host.startswith(("/", "@"))
    is_own_name = host in ("", "localhost", socket.gethostname().lower())
    return is_socket or is_own_name or host.endswith(".localhost")
