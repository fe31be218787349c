"""Fills in the dashboard's templates."""

from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic_core import to_json
from werkzeug.wrappers import Response

from sagas.console import render
from sagas.console.web.request_context import RequestContext
from sagas.core.state import State


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return (
        f"{seconds:.0f} s"
        if seconds >= 10
        else f"{seconds:.1f} s"
        if seconds >= 1
        else f"{max(0, seconds) * 1000:.0f} ms"
    )


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "span": _span,
    "moment": render.moment,
    "number": "{:,}".format,
    "label": lambda state: (
        "parked" if state == State.MANUAL_INTERVENTION else state.replace("_", " ")
    ),
    "json": lambda data: to_json(data, indent=2).decode(),
    "query": lambda fields: urlencode({name: value for name, value in fields.items() if value}),
}


def page(context: RequestContext, name: str, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(f"{name}.html").render(
        context=context, base=context.base, page=name, **values
    )
    return Response(html.encode(errors="replace"), status, mimetype="text/html")
