"""Finds a request's endpoint, in a path where a business key may hold any character."""

from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from werkzeug.routing import BaseConverter, Map, Rule
from werkzeug.wrappers import Response

View = Callable[..., Response]


class _Run(BaseConverter):
    """An id or a key, with its slashes. An empty one matches too, so that it can be refused."""

    regex = ".*"
    part_isolating = False


class Router:
    def __init__(self, routes: Iterable[tuple[str, str, View]]) -> None:
        rules = (
            Rule(path.replace("<run>", "<run:run>"), methods=[method], endpoint=view)
            for method, path, view in routes
        )
        options: dict[str, Any] = {"strict_slashes": False, "merge_slashes": False}
        self._rules = Map(rules, converters={"run": _Run}, **options).bind("")

    def match(self, environ: dict[str, Any], path: str) -> tuple[View, dict[str, str]]:
        view, arguments = self._rules.match(encoded(environ, path), environ["REQUEST_METHOD"])
        return view, {name: unquote(value) for name, value in arguments.items()}


def encoded(environ: dict[str, Any], path: str) -> str:
    """The path as a URL has it.

    WSGI decodes `%2F`, after which the key `a/cancel` looks like the key `a` and a verb. Most
    servers also pass on the address as it was sent, and its end says which slashes are a key's.
    """
    sent = (environ.get("RAW_URI") or environ.get("REQUEST_URI") or "").partition("?")[0]
    unread, parts, length = sent.encode("latin-1", "replace").split(b"/"), [], 0
    while unread and length < len(path):
        parts.append(unquote_to_bytes(unread.pop()).decode(errors="replace"))
        length += len(parts[-1]) + 1
    parts = ["", *reversed(parts)]
    if "/".join(parts) != path:
        parts = path.split("/")
    return "/".join(quote(part, safe="", errors="replace") for part in parts)
