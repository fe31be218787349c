"""A PostgreSQL URL that lists several hosts, of which one at a time is the primary."""

import re
from typing import Any
from urllib.parse import unquote

from sqlalchemy import URL, Engine, event, make_url

_LISTED = re.compile(r"(postgres[\w+]*://(?:[^@/]*@)?)([^@/?]*,[^@/?]*)((?:[/?].*)?)")
_ADDRESS = re.compile(r"\[?(.*?)\]?(?::(\d*))?")
_PER_HOST = ("host", "hostaddr", "port")


def parse_url(url: str) -> URL:
    """Also reads libpq's `host1:port1,host2:port2`, which SQLAlchemy does not."""
    if not (isinstance(url, str) and (listed := _LISTED.fullmatch(url))):
        return make_url(url)
    addresses = [_ADDRESS.fullmatch(each) for each in listed[2].split(",")]
    query = {"host": ",".join(unquote(each[1]) for each in addresses if each)}
    if any(ports := [each[2] or "" for each in addresses if each]):
        # One port at the end is for all, as when Django's HOST is a list.
        ports = ports if any(ports[:-1]) else ports[-1:] * len(ports)
        query["port"] = ",".join(each or "5432" for each in ports)
    return make_url(listed[1] + listed[3]).update_query_dict(query)


class PrimaryFinder:
    """Connects only to a host that takes writes, and begins with the one that last did.

    libpq always begins with the first. If that is silent, each connection waits out its timeout.
    """

    def __init__(self) -> None:
        self._first = 0

    def serve(self, engine: Engine) -> None:
        event.listen(engine, "do_connect", self._connect)

    def _connect(self, dialect: Any, _: object, arguments: Any, options: dict[str, Any]) -> Any:
        lists = {name: str(options.get(name) or "").split(",") for name in _PER_HOST}
        lists = {name: values for name, values in lists.items() if len(values) > 1}
        if not lists.keys() - {"port"}:
            return None
        first = self._first
        reordered = {name: ",".join(each[first:] + each[:first]) for name, each in lists.items()}
        options = {"target_session_attrs": "read-write"} | options | reordered
        connection = dialect.connect(*arguments, **options)
        reached = [str(getattr(connection.info, name, "")) for name in lists]
        for index, address in enumerate(zip(*lists.values(), strict=False)):
            if all(given in ("", found) for given, found in zip(address, reached, strict=True)):
                self._first = index
                break
        return connection
